//! Sequences and optionals. They exist only while a model is lowered: a plan sees their tensors.

use corten_ir::{DType, Dim, Graph, Result, Value, bail, ensure, limits};

use super::Call;
use crate::layers::searching::read_pinned_size;
use crate::layers::shapes;
use crate::onnx::call::Item;

operators! {
    "ConcatFromSequence" => concat,
    "Optional" => |_, op| Ok(op.item(0)),
    "OptionalGetElement" => |_, op| match op.item(0) {
        Item::Absent => bail!(Input, "the optional is absent"),
        content => Ok(content),
    },
    "OptionalHasElement" => |graph, op| graph.scalar(DType::Bool, !matches!(op.item(0), Item::Absent)),
    "SequenceAt" => at,
    "SequenceConstruct" => |_, op| op.variadic().map(Item::Sequence),
    "SequenceEmpty" => |_, _| Ok(Item::Sequence(Vec::new())),
    "SequenceErase" => erase,
    "SequenceInsert" => insert,
    "SequenceLength" => |graph, op| graph.size(DType::I64, op.item(0).into_sequence()?.len()),
    "SplitToSequence" => split,
}

/// The place that the input with this number names in a sequence of `len`, out of `places`. By default, the last.
fn place(graph: &mut Graph, op: &Call, number: usize, len: usize, places: usize) -> Result<usize> {
    let index = op.optional(number).map_or(Ok(places as i64 - 1), |index| read_pinned_size(graph, index))?;
    let place = if index < 0 { index + len as i64 } else { index };
    ensure!((0..places as i64).contains(&place), Input, "position {index} is outside a sequence of length {len}");
    Ok(place as usize)
}

fn at(graph: &mut Graph, op: &Call) -> Result<Value> {
    let sequence = op.item(0).into_sequence()?;
    Ok(sequence[place(graph, op, 1, sequence.len(), sequence.len())?])
}

fn erase(graph: &mut Graph, op: &Call) -> Result<Item> {
    let mut sequence = op.item(0).into_sequence()?;
    sequence.remove(place(graph, op, 1, sequence.len(), sequence.len())?);
    Ok(Item::Sequence(sequence))
}

fn insert(graph: &mut Graph, op: &Call) -> Result<Item> {
    let mut sequence = op.item(0).into_sequence()?;
    sequence.insert(place(graph, op, 2, sequence.len(), sequence.len() + 1)?, op.input(1)?);
    Ok(Item::Sequence(sequence))
}

fn concat(graph: &mut Graph, op: &Call) -> Result<Value> {
    let parts = op.item(0).into_sequence()?;
    let Some(rank) = parts.first().map(|&first| graph.rank(first)) else { bail!(Input, "the sequence is empty") };
    if op.flag("new_axis") {
        shapes::stack(graph, &parts, op.axis(0, rank + 1)?)
    } else {
        graph.concat(&parts, op.axis(0, rank)?)
    }
}

fn split(graph: &mut Graph, op: &Call) -> Result<Item> {
    let x = op.input(0)?;
    let axis = op.axis(0, graph.rank(x))?;
    let mut sizes = op.optional_sizes(graph, 1)?.unwrap_or(vec![Dim::ONE]);
    if op.optional(1).is_none_or(|given| graph.rank(given) == 0) {
        let (whole, size, guards) = (&graph.shape(x)[axis], sizes.remove(0), &graph.guards);
        let count = guards.pin(&whole.ceil_div(&size));
        ensure!(guards.less(0, &size), Model, "cannot cut {whole:?} into pieces of {size:?}");
        limits::SIZES.check(count)?;
        sizes = (0..count).map(|piece| if piece + 1 < count { size.clone() } else { whole - &size * piece }).collect();
    }
    let dropped = if op.optional(1).is_none() && op.int("keepdims") == Some(0) { vec![axis] } else { Vec::new() };
    let pieces = shapes::split(graph, x, axis, &sizes)?.into_iter().map(|piece| graph.squeeze(piece, &dropped));
    pieces.collect::<Result<_>>().map(Item::Sequence)
}
