//! Operators that find or order elements.

use corten_ir::{Dim, Graph, Result, Value, bail};

use super::Call;
use crate::layers::indexing::gather_elements;
use crate::layers::searching::{self, Distinct, true_positions};
use crate::layers::shapes::{flat, flatten_from, flip};

operators! {
    "ArgMax" => |graph, op| extreme(graph, op, true),
    "ArgMin" => |graph, op| extreme(graph, op, false),
    "Compress" => compress,
    "NonZero" => |graph, op| searching::nonzero(graph, op.input(0)?),
    "TopK" => top_k,
    "Unique" => unique,
}

fn extreme(graph: &mut Graph, op: &Call, largest: bool) -> Result<Value> {
    let x = op.input(0)?;
    let axis = op.axis(0, graph.rank(x))?;
    let position = if op.flag("select_last_index") {
        let from_end = flip(graph, x, axis).and_then(|x| graph.top(x, axis, 1, largest))?;
        graph.compute(-from_end + (&graph.shape(x)[axis] - 1))?
    } else {
        graph.top(x, axis, 1, largest)?
    };
    if op.int("keepdims") == Some(0) { graph.squeeze(position, &[axis]) } else { Ok(position) }
}

fn top_k(graph: &mut Graph, op: &Call) -> Result<Vec<Value>> {
    let x = op.input(0)?;
    let axis = op.axis(-1, graph.rank(x))?;
    let Some([count]): Option<[Dim; 1]> = op.sizes(graph, "k", 1)?.and_then(|k| k.try_into().ok()) else {
        bail!(Model, "k is not one number")
    };
    let positions = graph.top(x, axis, count, op.int("largest") != Some(0))?;
    Ok(vec![gather_elements(graph, x, positions, axis)?, positions])
}

/// The input and its axis; without an axis, the input as a vector.
fn along_or_flat(graph: &mut Graph, op: &Call) -> Result<(Value, usize)> {
    let x = op.input(0)?;
    Ok(if op.int("axis").is_some() { (x, op.axis(0, graph.rank(x))?) } else { (flat(graph, x)?, 0) })
}

fn compress(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (x, axis) = along_or_flat(graph, op)?;
    true_positions(graph, op.input(1)?).and_then(|kept| graph.gather(x, kept, axis))
}

fn unique(graph: &mut Graph, op: &Call) -> Result<Vec<Value>> {
    let (x, axis) = along_or_flat(graph, op)?;
    let rows = graph.move_axis(x, axis, 0).and_then(|rows| flatten_from(graph, rows, 1))?;
    let Distinct { firsts, inverse, counts } = searching::distinct_rows(graph, rows, op.int("sorted") != Some(0))?;
    Ok(vec![graph.gather(x, firsts, axis)?, firsts, inverse, counts])
}
