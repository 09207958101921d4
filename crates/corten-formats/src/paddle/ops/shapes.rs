//! Operators that only arrange elements.

use corten_ir::{Dim, Graph, PadMode, Result, Scalar, Value, bail, limits};

use super::Call;
use super::windows::on_channels_last;
use crate::layers::shapes::{self, flat, flip, pick, rearrange, sizes};

operators! {
    "assign share_data" "X" => |_, op| op.x(),
    "channel_shuffle" "X" => |graph, op| on_channels_last(graph, op, op.x()?, |graph, x| {
        let (groups, last) = (op.count(graph, "groups")?, graph.rank(x) - 1);
        let grouped = shapes::split_axis(graph, x, last, groups)?;
        shapes::transpose_matrices(graph, grouped).and_then(|mixed| shapes::join_axes(graph, mixed, last))
    }),
    "combine" "X" => |_, op| op.list("X"),
    "concat" "X axis|AxisTensor" => concat,
    "expand expand_v2" "X shape|Shape|expand_shapes_tensor" => expand,
    "flatten flatten_contiguous_range" "X" => flatten,
    "flip" "X" => |graph, op| {
        let x = op.x()?;
        op.axes(graph, "axis", graph.rank(x))?.into_iter().try_fold(x, |x, axis| flip(graph, x, axis))
    },
    "pad" "X pad_value" => |graph, op| op.sizes(graph, "paddings").and_then(|pairs| pad(graph, op, &pairs)),
    "pad3d" "X paddings|Paddings pad_value|value" => pad_volume,
    "pixel_shuffle" "X" => |graph, op| on_channels_last(graph, op, op.x()?, |graph, x| pixel_shuffle(graph, op, x)),
    "reshape reshape2" "X shape|ShapeTensor|Shape" => reshape,
    "split" "X sections|SectionsTensorList axis|AxisTensor" => split,
    "split_with_num" "X axis" => split,
    "squeeze squeeze2" "X axes" => squeeze,
    "stack" "X" => |graph, op| {
        let axis = op.axis(graph, 0, graph.rank(op.x()?) + 1)?;
        shapes::stack(graph, &op.list("X")?, axis)
    },
    "tile" "X repeat_times|RepeatTimes|repeat_times_tensor" => tile,
    "transpose transpose2" "X perm|axis" => |graph, op| {
        let x = op.x()?;
        op.axes(graph, "perm", graph.rank(x)).and_then(|order| graph.transpose(x, &order))
    },
    "unbind unstack" "X" => |graph, op| {
        let x = op.x()?;
        let axis = op.axis(graph, 0, graph.rank(x))?;
        let count = graph.guards.pin(&graph.shape(x)[axis]);
        limits::SIZES.check(count)?;
        (0..count).map(|at| pick(graph, x, axis, at)).collect::<Result<Vec<_>>>()
    },
    "unsqueeze unsqueeze2" "X axes|AxesTensorList|AxesTensor" => |graph, op| {
        let insert = |graph: &mut Graph, x, axis| graph.unsqueeze(x, shapes::axis(axis, graph.rank(x) + 1)?);
        op.ints(graph, "axes")?.into_iter().try_fold(op.x()?, |x, axis| insert(graph, x, axis))
    },
}

/// Before Paddle 2.5 a single number had rank one, and older models join such numbers.
fn concat(graph: &mut Graph, op: &Call) -> Result<Value> {
    let parts = op.list("X")?.into_iter().map(|part| if graph.rank(part) == 0 { flat(graph, part) } else { Ok(part) });
    let parts: Vec<Value> = parts.collect::<Result<_>>()?;
    let axis = op.axis(graph, 0, graph.rank(op.x()?).max(1))?;
    graph.concat(&parts, axis)
}

fn expand(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (x, mut shape) = (op.x()?, op.sizes(graph, "shape")?);
    for (size, own) in shape.iter_mut().rev().zip(graph.shape(x).iter().rev()) {
        if graph.guards.less(&*size, 0) {
            *size = own.clone();
        }
    }
    graph.broadcast(x, &shape)
}

fn flatten(graph: &mut Graph, op: &Call) -> Result<Value> {
    let x = op.x()?;
    let (shape, rank) = (graph.shape(x).to_vec(), graph.rank(x));
    if rank == 0 {
        return flat(graph, x);
    }
    let first = shapes::axis(op.int(graph, "start_axis", 1)?, rank)?;
    let last = shapes::axis(op.int(graph, "stop_axis", 1)?, rank)?.max(first);
    graph.reshape(x, &[&shape[..first], &[shape[first..=last].iter().product()], &shape[last + 1..]].concat())
}

/// `pairs` has each axis's amounts before and after.
fn pad(graph: &mut Graph, op: &Call, pairs: &[Dim]) -> Result<Value> {
    let x = op.x()?;
    let mode = match op.text("mode") {
        "" | "constant" => {
            let fill = op.number(graph, "pad_value", graph.dtype(x), 0.0).and_then(|fill| graph.compute(fill))?;
            PadMode::Constant(graph.read_pinned(fill)?.scalars().next().unwrap_or(Scalar::Int(0)))
        }
        "reflect" => PadMode::Reflect,
        "replicate" => PadMode::Edge,
        "circular" => PadMode::Wrap,
        other => bail!(Model, "there is no mode {other:?}"),
    };
    let [before, after] = shapes::sides(pairs);
    graph.pad(x, &before, &after, mode)
}

/// The file's pairs start with the last spatial axis.
fn pad_volume(graph: &mut Graph, op: &Call) -> Result<Value> {
    let space = Vec::from_iter(op.sizes(graph, "paddings")?.rchunks(2).flatten().cloned());
    let none = [Dim::ZERO, Dim::ZERO];
    let pairs: [&[Dim]; 3] = if op.is_channels_last() { [&none, &space, &none] } else { [&none, &none, &space] };
    pad(graph, op, &pairs.concat())
}

fn pixel_shuffle(graph: &mut Graph, op: &Call, x: Value) -> Result<Value> {
    let ([batch, height, width, channels], side) = (sizes(graph, x)?, op.count(graph, "upscale_factor")?);
    let depth = channels / side / side;
    let joined = [batch.clone(), &height * side, &width * side, depth.clone()];
    rearrange(graph, x, &[batch, height, width, depth, side.into(), side.into()], &[0, 1, 4, 2, 5, 3], &joined)
}

/// A size of zero is the input's own.
fn reshape(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (x, mut shape) = (op.x()?, op.sizes(graph, "shape")?);
    for (size, own) in shape.iter_mut().zip(graph.shape(x)).filter(|_| !graph.is_empty(x)) {
        if graph.guards.equal(&*size, 0) {
            *size = own.clone();
        }
    }
    shapes::reshape(graph, x, shape)
}

fn split(graph: &mut Graph, op: &Call) -> Result<Vec<Value>> {
    let (x, mut sections) = (op.x()?, op.sizes(graph, "sections")?);
    let axis = op.axis(graph, 0, graph.rank(x))?;
    let whole = graph.shape(x)[axis].clone();
    if sections.is_empty() {
        let count = op.count(graph, "num")?;
        limits::SIZES.check(count)?;
        sections = vec![&whole / count; count];
    }
    if let Some(open) = sections.iter().position(|size| graph.guards.less(size, 0)) {
        sections[open] = whole - sections.iter().sum::<Dim>() + &sections[open];
    }
    shapes::split(graph, x, axis, &sections)
}

/// Axes that are longer than one stay.
fn squeeze(graph: &mut Graph, op: &Call) -> Result<Value> {
    let x = op.x()?;
    let named = op.axes(graph, "axes", graph.rank(x).max(1))?;
    let goes =
        |axis: &usize| (named.is_empty() || named.contains(axis)) && graph.guards.equal(&graph.shape(x)[*axis], 1);
    let axes = Vec::from_iter((0..graph.rank(x)).filter(goes));
    graph.squeeze(x, &axes)
}

fn tile(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (x, times) = (op.x()?, op.sizes(graph, "repeat_times")?);
    let rank = times.len().max(graph.rank(x));
    let [shape, times] = [graph.shape(x), &times].map(|own| [&vec![Dim::ONE; rank - own.len()], own].concat());
    graph.reshape(x, &shape).and_then(|x| shapes::tile(graph, x, &times))
}
