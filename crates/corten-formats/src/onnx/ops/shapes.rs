//! Operators that read or rearrange a shape.

use corten_ir::{DType, Dim, Graph, PadMode, Result, Scalar, Value, bail, ensure, limits};

use super::Call;
use crate::layers::shapes::{self, pad_axis, rearrange, sizes};

operators! {
    "CenterCropPad" => center_crop_pad,
    "Concat" => concat,
    "DepthToSpace" => depth_to_space,
    "Expand" => expand,
    "Flatten" => flatten,
    "Identity" => |_, op| Ok(op.item(0)),
    "Pad" => pad,
    "Reshape" => reshape,
    "Shape" => shape,
    "Size" => |graph, op| graph.size(DType::I64, graph.count(op.input(0)?)),
    "Slice" => slice,
    "SpaceToDepth" => space_to_depth,
    "Split" => split,
    "Squeeze" => squeeze,
    "Tile" => tile,
    "Transpose" => transpose,
    "Unsqueeze" => unsqueeze,
}

fn concat(graph: &mut Graph, op: &Call) -> Result<Value> {
    let parts = op.variadic()?;
    let rank = parts.iter().map(|&part| graph.rank(part)).max().unwrap_or(0);
    graph.concat(&parts, op.axis(1, rank)?)
}

fn expand(graph: &mut Graph, op: &Call) -> Result<Value> {
    let [x, target] = op.inputs()?;
    let target = graph.read_sizes(target)?;
    let shape = graph.broadcast_shape(graph.shape(x), &target)?;
    graph.broadcast(x, &shape)
}

fn flatten(graph: &mut Graph, op: &Call) -> Result<Value> {
    let x = op.input(0)?;
    let rank = graph.rank(x);
    let axis = if op.int("axis").unwrap_or(1) == rank as i64 { rank } else { op.axis(1, rank)? };
    let (outer, inner) = graph.shape(x).split_at(axis);
    let shape = [outer.iter().product(), inner.iter().product()];
    graph.reshape(x, &shape)
}

fn reshape(graph: &mut Graph, op: &Call) -> Result<Value> {
    let x = op.input(0)?;
    let Some(mut shape) = op.sizes(graph, "shape", 1)? else { bail!(Model, "the shape is missing") };
    if !op.flag("allowzero") {
        let zeros =
            shape.iter_mut().zip(graph.shape(x)).filter(|(size, own)| size != own && graph.guards.equal(&**size, 0));
        zeros.for_each(|(size, own)| *size = own.clone());
    }
    shapes::reshape(graph, x, shape)
}

fn shape(graph: &mut Graph, op: &Call) -> Result<Value> {
    let shape = graph.shape(op.input(0)?);
    let rank = shape.len() as i64;
    let bound = |index: i64| (if index < 0 { index + rank } else { index }).clamp(0, rank) as usize;
    let (start, end) = (bound(op.int("start").unwrap_or(0)), bound(op.int("end").unwrap_or(rank)));
    let sizes = shape[start..end.max(start)].to_vec();
    graph.sizes(DType::I64, &[sizes.len()], sizes)
}

fn slice(graph: &mut Graph, op: &Call) -> Result<Value> {
    let mut x = op.input(0)?;
    let starts = op.sizes(graph, "starts", 1)?.unwrap_or_default();
    let ends = op.sizes(graph, "ends", 2)?.unwrap_or_default();
    let axes = op.pinned(graph, "axes", 3)?.unwrap_or_else(|| (0..starts.len() as i64).collect());
    let steps = op.pinned(graph, "steps", 4)?.unwrap_or_else(|| vec![1; starts.len()]);
    let fits = [ends.len(), axes.len(), steps.len()] == [starts.len(); 3];
    ensure!(fits, Model, "starts {starts:?}, ends {ends:?}, axes {axes:?} and steps {steps:?} differ in length");
    for at in 0..starts.len() {
        x = shapes::slice(graph, x, shapes::axis(axes[at], graph.rank(x))?, &starts[at], &ends[at], steps[at])?;
    }
    Ok(x)
}

fn split(graph: &mut Graph, op: &Call) -> Result<Vec<Value>> {
    let x = op.input(0)?;
    let axis = op.axis(0, graph.rank(x))?;
    let sizes = op.sizes(graph, "split", 1)?.filter(|sizes| !sizes.is_empty()).unwrap_or_else(|| {
        let (whole, count) = (&graph.shape(x)[axis], op.output_count());
        let end = |piece: usize| graph.guards.min(whole, whole.ceil_div(count) * piece);
        (0..count).map(|piece| end(piece + 1) - end(piece)).collect()
    });
    ensure!(sizes.len() == op.output_count(), Model, "the sizes {sizes:?} are not one for each output");
    shapes::split(graph, x, axis, &sizes)
}

fn squeeze(graph: &mut Graph, op: &Call) -> Result<Value> {
    let x = op.input(0)?;
    let is_one = |graph: &Graph, axis: usize| graph.guards.equal(&graph.shape(x)[axis], 1);
    let axes = op.axes(graph, 1, graph.rank(x))?.filter(|axes| !axes.is_empty());
    let axes = axes.unwrap_or_else(|| (0..graph.rank(x)).filter(|&axis| is_one(graph, axis)).collect());
    ensure!(axes.iter().all(|&axis| is_one(graph, axis)), Model, "cannot squeeze {axes:?} of {:?}", graph.shape(x));
    graph.squeeze(x, &axes)
}

fn transpose(graph: &mut Graph, op: &Call) -> Result<Value> {
    let x = op.input(0)?;
    let order = match op.ints("perm") {
        Some(order) => order.iter().map(|&index| shapes::axis(index, graph.rank(x))).collect::<Result<_>>()?,
        None => Vec::from_iter((0..graph.rank(x)).rev()),
    };
    graph.transpose(x, &order)
}

fn unsqueeze(graph: &mut Graph, op: &Call) -> Result<Value> {
    let x = op.input(0)?;
    let indices = op.pinned(graph, "axes", 1)?.unwrap_or_default();
    let rank = graph.rank(x) + indices.len();
    limits::RANK.check(rank)?;
    let mut axes: Vec<usize> = indices.iter().map(|&index| shapes::axis(index, rank)).collect::<Result<_>>()?;
    axes.sort_unstable();
    ensure!(axes.is_sorted_by(|a, b| a < b), Model, "axes {indices:?} name one axis twice");
    let mut shape = graph.shape(x).to_vec();
    axes.into_iter().for_each(|axis| shape.insert(axis, Dim::ONE));
    graph.reshape(x, &shape)
}

fn tile(graph: &mut Graph, op: &Call) -> Result<Value> {
    graph.read_sizes(op.input(1)?).and_then(|times| shapes::tile(graph, op.input(0)?, &times))
}

fn pad(graph: &mut Graph, op: &Call) -> Result<Value> {
    let x = op.input(0)?;
    let (pads, rank) = (op.sizes(graph, "pads", 1)?.unwrap_or_default(), graph.rank(x));
    let axes = op.axes(graph, 3, rank)?.unwrap_or_else(|| (0..rank).collect());
    ensure!(pads.len() == 2 * axes.len(), Model, "pads {pads:?} do not fit shape {:?}", graph.shape(x));
    let mut amounts = [vec![Dim::ZERO; rank], vec![Dim::ZERO; rank]];
    for (at, amount) in pads.into_iter().enumerate() {
        amounts[at / axes.len()][axes[at % axes.len()]] = amount;
    }
    let mode = match op.text("mode").unwrap_or("constant") {
        "constant" => {
            let given = op.optional(2).map(|fill| graph.read_pinned(fill)).transpose()?;
            let fill = given.and_then(|fill| fill.scalars().next()).or(op.float("value").map(Scalar::from));
            PadMode::Constant(fill.unwrap_or(Scalar::Int(0)).cast(graph.dtype(x)))
        }
        "edge" => PadMode::Edge,
        "reflect" => PadMode::Reflect,
        "wrap" => PadMode::Wrap,
        other => bail!(Model, "there is no mode {other:?}"),
    };
    graph.pad(x, &amounts[0], &amounts[1], mode)
}

fn center_crop_pad(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (mut x, wanted) = (op.input(0)?, graph.read_sizes(op.input(1)?)?);
    let axes = op.axes(graph, 2, graph.rank(x))?.unwrap_or_else(|| (0..graph.rank(x)).collect());
    ensure!(axes.len() == wanted.len(), Model, "the shape {wanted:?} does not fit axes {axes:?}");
    for (axis, size) in axes.into_iter().zip(wanted) {
        let growth = size - &graph.shape(x)[axis];
        let before = if graph.guards.less(&growth, 0) { growth.ceil_div(2) } else { &growth / 2 };
        x = pad_axis(graph, x, axis, [before.clone(), growth - before], 0.0)?;
    }
    Ok(x)
}

fn depth_to_space(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (x, block) = (op.input(0)?, &Dim::from(op.required("blocksize", Call::int)?));
    let [batch, channels, height, width] = &sizes(graph, x)?;
    let depth = &(channels / (block * block));
    let (split, order) = match op.is_other("mode", ["DCR", "CRD"])? {
        true => ([batch, depth, block, block, height, width], [0, 1, 4, 2, 5, 3]),
        false => ([batch, block, block, depth, height, width], [0, 3, 4, 1, 5, 2]),
    };
    rearrange(graph, x, &split.map(Dim::clone), &order, &[batch.clone(), depth.clone(), height * block, width * block])
}

fn space_to_depth(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (x, block) = (op.input(0)?, &Dim::from(op.required("blocksize", Call::int)?));
    let [batch, channels, height, width] = &sizes(graph, x)?;
    let (rows, columns) = (&(height / block), &(width / block));
    let order = if op.is_other("mode", ["DCR", "CRD"])? { [0, 1, 3, 5, 2, 4] } else { [0, 3, 5, 1, 2, 4] };
    let joined = [batch, &(channels * block * block), rows, columns].map(Dim::clone);
    rearrange(graph, x, &[batch, channels, rows, block, columns, block].map(Dim::clone), &order, &joined)
}
