//! Operators that move elements without looking at them, and tensors made from sizes.

use corten_ir::{DType, Dim, Graph, Math, PadMode, Result, Value, dims, ensure};

use super::Call;
use super::Field::{self, Byte, Int, Ints, Unused};
use super::activations::fused;
use crate::layers::shapes::{self, axis, sides};
use crate::layers::strided::StridedSlice;
use crate::layers::{blocks, ranges};
use crate::tflite::quantized;

const MASKS: [Field; 6] = [Int("begin"), Int("end"), Int("ellipsis"), Int("new_axis"), Int("shrink"), Byte("offset")];

operators! {
    22 "RESHAPE" [Ints("shape")] => reshape,
    43 "SQUEEZE" [Ints("axes")] => squeeze,
    70 "EXPAND_DIMS" => |graph, op| op.axis(graph, 1, rank(graph, op)? + 1).and_then(|axis| graph.unsqueeze(op.input(0)?, axis)),
    39 "TRANSPOSE" => transpose,
    2 "CONCATENATION" [Int("axis"), Byte("activation")] => concatenate,
    83 "PACK" [Unused, Int("axis")] => |graph, op| shapes::stack(graph, &op.variadic(0)?, axis(op.options.int("axis"), rank(graph, op)? + 1)?),
    88 "UNPACK" [Unused, Int("axis")] => unpack,
    49 "SPLIT" => split,
    102 "SPLIT_V" => split_unevenly,
    65 "SLICE" => slice,
    45 "STRIDED_SLICE" MASKS => strided_slice,
    105 "REVERSE_V2" => |graph, op| op.axes(graph, 1, rank(graph, op)?)?.into_iter().try_fold(op.input(0)?, |x, axis| shapes::flip(graph, x, axis)),
    34 "PAD" => pad_with_constant,
    60 "PADV2" => pad_with_constant,
    100 "MIRROR_PAD" [Byte("symmetric")] => |graph, op| pad(graph, op, if op.options.flag("symmetric") { PadMode::Symmetric } else { PadMode::Reflect }),
    203 "DILATE" => dilate,
    69 "TILE" => tile,
    130 "BROADCAST_TO" => |graph, op| op.sizes(graph, 1).and_then(|shape| graph.broadcast(op.input(0)?, &with_parts(op, 0, shape, 2)?)),
    145 "BROADCAST_ARGS" => broadcast_shapes,
    5 "DEPTH_TO_SPACE" [Int("block")] => |graph, op| blocks::depth_to_space(graph, op.input(0)?, [op.options.int("block"); 2]),
    26 "SPACE_TO_DEPTH" [Int("block")] => |graph, op| blocks::space_to_depth(graph, op.input(0)?, op.options.int("block")),
    37 "BATCH_TO_SPACE_ND" => |graph, op| {
        let (sizes, crops) = (dims(&op.pinned(graph, 1)?), sides(&op.sizes(graph, 2)?));
        blocks::batch_to_space(graph, op.input(0)?, &sizes, crops)
    },
    38 "SPACE_TO_BATCH_ND" => |graph, op| {
        let (sizes, padding) = (dims(&op.pinned(graph, 1)?), sides(&op.sizes(graph, 2)?));
        blocks::space_to_batch(graph, op.input(0)?, &sizes, padding, op.output()?.zero())
    },
    77 "SHAPE" => |graph, op| graph.sizes(op.output()?.dtype, &[rank(graph, op)?], shape(graph, op)?),
    110 "RANK" => |graph, op| graph.scalar(DType::I32, rank(graph, op)? as i64),
    94 "FILL" => fill,
    93 "ZEROS_LIKE" => |graph, op| graph.full_like(op.output()?.dtype, op.input(0)?, op.output()?.zero()),
    96 "RANGE" => |graph, op| ranges::range(graph, [op.input(0)?, op.input(1)?, op.input(2)?]),
}

/// The first input's shape as the file sees it, without the axis that holds a complex number's parts.
fn shape(graph: &Graph, op: &Call) -> Result<Vec<Dim>> {
    let whole = graph.shape(op.input(0)?);
    Ok(whole[..whole.len().saturating_sub(op.spec(0)?.is_complex.into())].to_vec())
}

fn rank(graph: &Graph, op: &Call) -> Result<usize> {
    shape(graph, op).map(|shape| shape.len())
}

/// One number for each axis that the file sees, and `last` for that of the parts if input `number` is complex.
fn with_parts(op: &Call, number: usize, mut sizes: Vec<Dim>, last: i64) -> Result<Vec<Dim>> {
    sizes.extend(op.spec(number)?.is_complex.then(|| last.into()));
    Ok(sizes)
}

fn reshape(graph: &mut Graph, op: &Call) -> Result<Value> {
    let stated = dims(&op.options.ints("shape"));
    let shape = match op.optional(1) {
        Some(given) if graph.rank(given) == 1 && (graph.dtype(given) == DType::I32 || stated.is_empty()) => {
            op.sizes(graph, 1)?
        }
        // Old converters wrote a scalar's shape as [0].
        _ => Some(stated).filter(|shape| *shape != [Dim::ZERO]).unwrap_or_default(),
    };
    shapes::reshape(graph, op.input(0)?, with_parts(op, 0, shape, 2)?)
}

fn squeeze(graph: &mut Graph, op: &Call) -> Result<Value> {
    let shape = shape(graph, op)?;
    let mut axes: Vec<usize> =
        op.options.ints("axes").into_iter().map(|index| axis(index, shape.len())).collect::<Result<_>>()?;
    if axes.is_empty() {
        axes.extend((0..shape.len()).filter(|&axis| graph.guards.equal(&shape[axis], 1)));
    }
    graph.squeeze(op.input(0)?, &axes)
}

fn transpose(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (x, rank) = (op.input(0)?, rank(graph, op)?);
    let order = Vec::from_iter(op.axes(graph, 1, rank)?.into_iter().chain(rank..graph.rank(x)));
    graph.transpose(x, &order)
}

/// Legacy models join tensors of different scales.
fn concatenate(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (mut parts, output) = (op.variadic(0)?, op.output()?);
    for (number, part) in parts.iter_mut().enumerate() {
        if let (true, Some(from), Some(to)) =
            (output.is_quantized(), &op.spec(number)?.quantization, &output.quantization)
            && from != to
        {
            let gain = from.scale() * (1.0 / to.scale());
            let offset = -from.zero_point() as f32 * gain;
            let steps = quantized::round(graph, part.to(DType::F32) * f64::from(gain) + f64::from(offset))?;
            *part = quantized::saturate(graph, steps + to.zero_point(), output.dtype)?;
        }
    }
    let joined = graph.concat(&parts, axis(op.options.int("axis"), rank(graph, op)?)?)?;
    if output.is_quantized() { Ok(joined) } else { graph.compute(fused(op, joined)) }
}

fn unpack(graph: &mut Graph, op: &Call) -> Result<Vec<Value>> {
    let (x, axis) = (op.input(0)?, axis(op.options.int("axis"), rank(graph, op)?)?);
    let (size, count) = (&graph.shape(x)[axis], op.output_count());
    ensure!(graph.guards.equal(size, count), Model, "an axis of size {size:?} does not give {count} outputs");
    (0..count).map(|index| shapes::pick(graph, x, axis, index)).collect()
}

fn split(graph: &mut Graph, op: &Call) -> Result<Vec<Value>> {
    let (x, count) = (op.input(1)?, op.output_count());
    let axis = op.axis(graph, 0, graph.rank(x).saturating_sub(op.spec(1)?.is_complex.into()))?;
    shapes::split(graph, x, axis, &vec![&graph.shape(x)[axis] / count.max(1); count])
}

fn split_unevenly(graph: &mut Graph, op: &Call) -> Result<Vec<Value>> {
    let (x, mut sizes, axis) = (op.input(0)?, op.sizes(graph, 1)?, op.axis(graph, 2, rank(graph, op)?)?);
    if let Some(open) = sizes.iter().position(|size| graph.guards.equal(size, -1)) {
        sizes[open] = &graph.shape(x)[axis] - sizes.iter().sum::<Dim>() - 1;
    }
    shapes::split(graph, x, axis, &sizes)
}

fn slice(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (starts, lens, shape) = (op.sizes(graph, 1)?, op.sizes(graph, 2)?, shape(graph, op)?);
    ensure!(
        starts.len() == shape.len() && lens.len() == shape.len(),
        Model,
        "{starts:?} and {lens:?} do not fit {shape:?}"
    );
    (0..shape.len()).try_fold(op.input(0)?, |x, axis| {
        let len = if graph.guards.equal(&lens[axis], -1) { &shape[axis] - &starts[axis] } else { lens[axis].clone() };
        graph.slice(x, axis, &starts[axis], len, 1)
    })
}

fn strided_slice(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (bounds, steps) = ([op.sizes(graph, 1)?, op.sizes(graph, 2)?], op.pinned(graph, 3)?);
    let masks = ["begin", "end", "ellipsis", "new_axis", "shrink"].map(|name| op.options.int(name));
    let slice = StridedSlice { bounds, steps, masks, ends_are_lengths: op.options.flag("offset") };
    slice.of(graph, op.input(0)?, op.spec(0)?.is_complex.into())
}

fn pad(graph: &mut Graph, op: &Call, mode: PadMode) -> Result<Value> {
    let [before, after] = sides(&op.sizes(graph, 1)?);
    graph.pad(op.input(0)?, &with_parts(op, 0, before, 0)?, &with_parts(op, 0, after, 0)?, mode)
}

fn pad_with_constant(graph: &mut Graph, op: &Call) -> Result<Value> {
    let given = op.optional(2).map(|fill| graph.read_pinned(fill)).transpose()?.and_then(|fill| fill.scalars().next());
    pad(graph, op, PadMode::Constant(given.unwrap_or(op.output()?.zero().into()).cast(op.spec(0)?.dtype)))
}

/// Moves the elements of each axis a step apart, with a number in the gaps.
fn dilate(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (x, steps, fill) = (op.input(0)?, op.sizes(graph, 1)?, op.single(graph, 2)?);
    ensure!(steps.len() == graph.rank(x), Model, "steps {steps:?} do not fit {:?}", graph.shape(x));
    steps.into_iter().enumerate().try_fold(x, |x, (axis, step)| {
        let x = graph.unsqueeze(x, axis + 1)?;
        let mut shape = graph.shape(x).to_vec();
        shape[axis + 1] = &step - 1;
        let spaced = graph.broadcast(fill, &shape).and_then(|gaps| graph.concat(&[x, gaps], axis + 1))?;
        shapes::join_axes(graph, spaced, axis).and_then(|x| graph.slice(x, axis, 0, (&shape[axis] - 1) * step + 1, 1))
    })
}

fn tile(graph: &mut Graph, op: &Call) -> Result<Value> {
    let times = with_parts(op, 0, op.sizes(graph, 1)?, 1)?;
    shapes::tile(graph, op.input(0)?, &times)
}

fn broadcast_shapes(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (a, b) = (op.sizes(graph, 0)?, op.sizes(graph, 1)?);
    let shape = graph.broadcast_shape(&a, &b)?;
    graph.sizes(op.output()?.dtype, &[shape.len()], shape)
}

fn fill(graph: &mut Graph, op: &Call) -> Result<Value> {
    let shape = with_parts(op, 1, op.sizes(graph, 0)?, 2)?;
    let value = graph.reshape(op.input(1)?, &with_parts(op, 1, Vec::new(), 2)?)?;
    graph.broadcast(value, &shape)
}
