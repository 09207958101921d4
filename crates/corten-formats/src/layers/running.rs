//! Running totals.

use corten_ir::{Dim, Graph, Reduction, Result, Value};

use super::shapes::{flip, pad_axis};

/// Moves `axis` on by `steps`, with `fill` coming in.
pub fn delayed(graph: &mut Graph, x: Value, axis: usize, steps: i64, fill: f64) -> Result<Value> {
    if graph.is_empty(x) { Ok(x) } else { pad_axis(graph, x, axis, [steps, -steps].map(Dim::from), fill) }
}

/// An `exclusive` total leaves out its own element. In `reverse`, totals run from the end of the axis.
pub fn totals(
    graph: &mut Graph,
    reduction: Reduction,
    x: Value,
    axis: usize,
    [exclusive, reverse]: [bool; 2],
) -> Result<Value> {
    let ordered = |graph: &mut Graph, x: Value| if reverse { flip(graph, x, axis) } else { Ok(x) };
    let mut x = ordered(graph, x)?;
    if exclusive {
        x = delayed(graph, x, axis, 1, reduction.identity(graph.dtype(x)).float())?;
    }
    graph.accumulate(reduction.combine(), x, axis).and_then(|totals| ordered(graph, totals))
}
