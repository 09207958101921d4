//! Layers that move stored elements without looking at them.

use corten_ir::{DType, Dim, Graph, PadMode, Result, Scalar, Value, bail, ensure};

use super::{Call, LAYOUT};
use crate::flatbuffer::Field::{self, Byte, Float, Int, Ints, Unused};
use crate::layers::blocks::{batch_to_space, depth_to_space, space_to_batch, space_to_depth};
use crate::layers::indexing::gather_nd;
use crate::layers::shapes::{self, flip, join_axes, sides, split_axis};
use crate::layers::strided::StridedSlice;

const BLOCKS: [Field; 3] = [Ints("blocks"), Ints("padding"), LAYOUT];
const STRIDED: [Field; 8] =
    [Ints("starts"), Ints("ends"), Ints("steps"), Int("begin"), Int("end"), Int("shrink"), Int("ellipsis"), Int("new")];

layers! {
    3 "BatchToSpaceNd" BLOCKS => |graph, op| op.on_channels_last(graph, op.stored(0)?, |graph, x| {
        batch_to_space(graph, x, &op.sizes("blocks"), sides(&op.sizes("padding")))
    }),
    65 "ChannelShuffle" [Int("axis"), Int("groups")] => |graph, op| {
        let (x, axis) = op.stored(0).and_then(|x| Ok((x, op.axis(0, graph.rank(x))?)))?;
        let grouped = split_axis(graph, x, axis, op.options.int("groups"))?;
        graph.move_axis(grouped, axis, axis + 1).and_then(|mixed| join_axes(graph, mixed, axis))
    },
    41 "Concat" [Int("axis")] => concat,
    5 "Constant" => |_, op| op.stored(0),
    50 "DepthToSpace" [Int("block"), LAYOUT] => |graph, op| op.on_channels_last(graph, op.stored(0)?, |graph, x| {
        depth_to_space(graph, x, [op.options.int("block"); 2])
    }),
    58 "Fill" [Float("value")] => |graph, op| graph.full(DType::F32, &op.output_shape(0)?, op.options.float("value")),
    29 "Gather" [Int("axis")] => |graph, op| {
        graph.gather(op.stored(0)?, op.stored(1)?, op.axis(0, graph.rank(op.stored(0)?))?)
    },
    68 "GatherNd" => |graph, op| gather_nd(graph, op.stored(0)?, op.stored(1)?, 0),
    9 "Input" => |_, _| -> Result<Value> { bail!(Model, "it is not among the model's inputs") },
    31 "Merger" [Int("axis")] => concat,
    22 "Pad" [Ints("padding"), Float("value"), Byte("mode")] => pad,
    12 "Permute" [Ints("targets")] => |graph, op| {
        let (x, targets) = (op.stored(0)?, op.options.ints("targets"));
        let mut order = Vec::from_iter(0..targets.len());
        order.sort_by_key(|&axis| targets[axis]);
        graph.transpose(x, &order)
    },
    59 "Rank" => |graph, op| graph.scalar(DType::I32, graph.rank(op.stored(0)?) as i64),
    14 "Reshape" [Ints("shape")] => |graph, op| {
        shapes::reshape(graph, op.stored(0)?, op.output_shape(0).unwrap_or(op.sizes("shape")))
    },
    71 "ReverseV2" => |graph, op| {
        let (x, axes) = (op.stored(0)?, graph.read_pinned(op.stored(1)?)?);
        axes.scalars().try_fold(x, |x, axis| flip(graph, x, shapes::axis(axis.int() as i64, graph.rank(x))?))
    },
    63 "Shape" => |graph, op| {
        let shape = graph.shape(op.stored(0)?).to_vec();
        graph.sizes(DType::I32, &[shape.len()], shape)
    },
    49 "Slice" [Ints("starts"), Ints("sizes")] => |graph, op| part(graph, op, op.sizes("starts"), op.sizes("sizes")),
    16 "SpaceToBatchNd" BLOCKS => |graph, op| op.on_channels_last(graph, op.stored(0)?, |graph, x| {
        space_to_batch(graph, x, &op.sizes("blocks"), sides(&op.sizes("padding")), op.inputs[0].1.zero())
    }),
    42 "SpaceToDepth" [Int("block"), LAYOUT] => |graph, op| op.on_channels_last(graph, op.stored(0)?, |graph, x| {
        space_to_depth(graph, x, op.options.int("block"))
    }),
    33 "Splitter" [Unused] => |graph, op| {
        let starts = op.layer.origins.iter().map(|origin| origin.iter().map(|&at| i64::from(at).into()).collect());
        (0..).zip(starts).map(|(number, starts)| part(graph, op, starts, op.output_shape(number)?)).collect::<Result<Vec<_>>>()
    },
    46 "Stack" [Int("axis")] => |graph, op| {
        op.parts(graph).and_then(|parts| shapes::stack(graph, &parts, op.options.int("axis") as usize))
    },
    28 "StridedSlice" STRIDED => strided_slice,
    72 "Tile" [Ints("times")] => |graph, op| shapes::tile(graph, op.stored(0)?, &op.sizes("times")),
    56 "Transpose" [Ints("order")] => |graph, op| {
        graph.transpose(op.stored(0)?, &op.axes("order", graph.rank(op.stored(0)?))?)
    },
}

/// The parts' origins tell the axis; the descriptor's own is often left unset.
fn concat(graph: &mut Graph, op: &Call) -> Result<Value> {
    let origins = &op.layer.origins;
    let axis = origins.get(1).and_then(|second| second.iter().position(|&start| start > 0)).unwrap_or(0);
    let is_a_row = origins.iter().all(|origin| (0..).zip(origin).all(|(at, &start)| at == axis || start == 0));
    ensure!(is_a_row && origins.is_sorted(), Unsupported, "parts that do not follow each other along one axis");
    op.parts(graph).and_then(|parts| graph.concat(&parts, axis))
}

/// The value is a stored number, not a real one.
fn pad(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (x, [before, after]) = (op.stored(0)?, sides(&op.sizes("padding")));
    let mode = match op.options.int("mode") {
        0 => PadMode::Constant(Scalar::from(op.options.float("value")).cast(graph.dtype(x))),
        1 => PadMode::Reflect,
        _ => PadMode::Symmetric,
    };
    graph.pad(x, &before, &after, mode)
}

fn part(graph: &mut Graph, op: &Call, starts: Vec<Dim>, sizes: Vec<Dim>) -> Result<Value> {
    let mut ranges = starts.into_iter().zip(sizes).enumerate();
    ranges.try_fold(op.stored(0)?, |x, (axis, (start, len))| graph.slice(x, axis, start, len, 1))
}

fn strided_slice(graph: &mut Graph, op: &Call) -> Result<Value> {
    let masks = ["begin", "end", "ellipsis", "new", "shrink"].map(|name| op.options.int(name));
    let bounds = [op.sizes("starts"), op.sizes("ends")];
    StridedSlice { bounds, steps: op.options.ints("steps"), masks, ends_are_lengths: false }.of(graph, op.stored(0)?, 0)
}
