//! Rewrites nodes into the forms that the kernels take.

use corten_compile::{drop_unread_rows, rewrite, split_strided_norms};
use corten_ir::{
    Binary, DType, Dim, Graph, Layout, Math, Node, Op, PadMode, Reduction, Result, Term, Type, Unary, Value, Window,
};

use crate::kernels::{Method, method, mixes, pads_itself};
use crate::recast::{self, recast_convolutions};
use crate::simd::Simd;
use crate::subnormals;

/// A smaller tensor is transposed for its norm sooner than the several steps of a split one are taken.
const SPLIT_NORM: i64 = 48 << 10;

pub(crate) fn prepare<S: Simd>(simd: S, graph: &Graph) -> Result<Graph> {
    let split = split_strided_norms(graph, SPLIT_NORM)?;
    let graph = recast_convolutions::<S>(split.as_ref().unwrap_or(graph))?;
    rewrite(&drop_unread_rows(&graph)?.unwrap_or(graph), |graph, _, value| {
        match graph[value].op {
            _ if graph[value].is_constant => return Ok(value),
            Op::View(_) => return Ok(value),
            Op::Map(_) => return subnormals::flush_in_map(simd, graph, value),
            _ => {}
        }
        let node = graph[value].clone();
        match node.op {
            Op::Conv { window, groups }
                if window.is_padded()
                    && method::<S>(graph, value) == Method::Product
                    && !pads_itself(graph, &window, node.inputs[1]) =>
            {
                let amounts = |space: &[Dim]| [&[Dim::ZERO], space, &[Dim::ZERO]].concat();
                let zeros = PadMode::Constant(0.0.into());
                let padded = graph.pad(node.inputs[0], &amounts(&window.before), &amounts(&window.after), zeros)?;
                let unpadded =
                    Window { strides: window.strides, dilations: window.dilations, ..Window::new(&window.kernel) };
                graph.conv(padded, node.inputs[1], unpadded, groups)
            }
            Op::Conv { groups: 1, window } if !window.is_padded() && method::<S>(graph, value) == Method::Product => {
                Ok(gate_the_weights(graph, value)?.unwrap_or(value))
            }
            Op::MatMul if node.ty.dtype == DType::F32 => Ok(dot_products(graph, value)?.unwrap_or(value)),
            Op::Resize { ref axes } if node.ty.dtype.is_byte() && mixes(axes) => resize_as_floats(graph, &node),
            Op::Pool { reduction, window } => recast::pool(graph, reduction, node.inputs[0], window),
            Op::Reduce { reduction, axes } => {
                let runs = axes.chunk_by(|&a, &b| graph.shape(node.inputs[0])[a + 1..b].iter().all(|size| size.is(1)));
                let runs: Vec<Vec<usize>> = runs.map(<[usize]>::to_vec).collect();
                runs.iter().try_fold(node.inputs[0], |x, adjacent| graph.reduce(reduction, x, adjacent))
            }
            Op::Pad { before, mode } if !matches!(mode, PadMode::Constant(_)) => {
                let mut axes = before.iter().zip(&node.ty.shape).enumerate();
                axes.try_fold(node.inputs[0], |x, (axis, (before, size))| {
                    pad_by_concat(graph, x, axis, before, size, mode)
                })
            }
            _ => Ok(value),
        }
    })
}

/// A matrix times one vector as sums along its rows. As a product, it would fill one lane of each register.
fn dot_products(graph: &mut Graph, product: Value) -> Result<Option<Value>> {
    let (&[a, b], shape) = (&graph[product].inputs[..], graph.shape(product).to_vec()) else { return Ok(None) };
    let last = shape.len() - 1;
    let is_vector_last = match (shape[last - 1].is(1), shape[last].is(1)) {
        (_, true) => true,
        // Constant weights are packed for the other kernel, which then needs no sums across lanes.
        (true, _) if !graph[b].is_constant => false,
        _ => return Ok(None),
    };
    let columns = graph.move_axis(b, last - 1, last)?;
    let (matrix, vector) = if is_vector_last { (a, columns) } else { (columns, a) };
    let [rows, repeated] = [matrix, vector].map(|operand| graph.viewed(operand).1);
    let is_long = rows.shape[last].as_fixed().is_none_or(|depth| depth >= 32);
    let is_one_vector = repeated.strides[..last].iter().all(|stride| stride.is(0));
    if !(is_long && is_one_vector && rows.strides[last].is(1) && repeated.strides[last].is(1)) {
        return Ok(None);
    }
    let sums =
        graph.binary(Binary::Mul, matrix, vector).and_then(|terms| graph.reduce(Reduction::Sum, terms, &[last]))?;
    graph.reshape(sums, &shape).map(Some)
}

/// Moves a factor per channel, as from squeeze-and-excite, from a large image onto the few weights that read it.
fn gate_the_weights(graph: &mut Graph, conv: Value) -> Result<Option<Value>> {
    let (node, last) = (graph[conv].clone(), graph.rank(conv) - 1);
    let (gated, weights) = (&graph[node.inputs[0]], node.inputs[1]);
    let (Op::Map(expr), &[a, b]) = (&gated.op, &gated.inputs[..]) else { return Ok(None) };
    let per_channel = |gate: Value| graph.viewed(gate).1.strides[..last].iter().all(|stride| stride.is(0));
    let is_product =
        matches!(expr.terms(), [(Term::Input(_), _), (Term::Input(_), _), (Term::Binary(Binary::Mul, ..), _)]);
    let Some((image, gate)) = [(a, b), (b, a)].into_iter().find(|&(_, gate)| is_product && per_channel(gate)) else {
        return Ok(None);
    };
    // An open size is taken to be that of a middling picture: a guard per layer would make a new plan for most sizes.
    if graph.count(weights).as_fixed().is_none_or(|count| 8 * count > graph.count(image).as_fixed().unwrap_or(1 << 16))
    {
        return Ok(None);
    }
    let channels = graph.shape(gate)[last].clone();
    let column = graph.view(gate, Layout::dense(&[channels, Dim::ONE]))?;
    let weights = graph.binary(Binary::Mul, weights, column)?;
    graph.add_like(&node, &[image, weights]).map(Some)
}

fn resize_as_floats(graph: &mut Graph, resize: &Node) -> Result<Value> {
    let (Type { dtype, shape }, floats) = (&resize.ty, graph.cast(resize.inputs[0], DType::F32)?);
    let mixed = graph.add(resize.op.clone(), &[floats], Type::new(DType::F32, shape.clone()))?;
    let mut scalar = graph.sibling();
    let (x, (least, most)) = (scalar.input(0, Type::new(DType::F32, Vec::new())), dtype.range().into_inner());
    let byte = scalar.compute(x.apply(Unary::Round).at_least(least as f64).at_most(most as f64).to(*dtype))?;
    graph.map(&scalar.as_expr(byte)?, &[mixed], shape)
}

/// Pads one axis to `size` with slices of `x` itself.
fn pad_by_concat(graph: &mut Graph, x: Value, axis: usize, before: &Dim, size: &Dim, mode: PadMode) -> Result<Value> {
    let len = graph.shape(x)[axis].clone();
    let after = size - &len - before;
    // Where the two borders start in `x`, and which way they run.
    let (head, tail, step) = match mode {
        PadMode::Reflect => (before.clone(), &len - 2, -1),
        PadMode::Symmetric => (before - 1, &len - 1, -1),
        PadMode::Wrap => (&len - before, Dim::ZERO, 1),
        PadMode::Edge | PadMode::Constant(_) => (Dim::ZERO, &len - 1, 0),
    };
    let parts = [graph.slice(x, axis, head, before, step)?, x, graph.slice(x, axis, tail, after, step)?];
    graph.concat(&parts, axis)
}
