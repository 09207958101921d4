//! Reductions.

use corten_ir::{Graph, Reduction, Result, Value};

use super::Call;

operators! {
    "ReduceMax" => plain(Reduction::Max),
    "ReduceMean" => plain(Reduction::Mean),
    "ReduceMin" => plain(Reduction::Min),
    "ReduceProd" => plain(Reduction::Product),
    "ReduceSum" => plain(Reduction::Sum),
}

fn plain(reduction: Reduction) -> impl Fn(&mut Graph, &Call) -> Result<Value> {
    over_axes(move |graph, x, axes| graph.reduce(reduction, x, axes))
}

/// The operator that applies `reduce` to the axes that it names, and drops them unless told to keep them.
fn over_axes(
    reduce: impl Fn(&mut Graph, Value, &[usize]) -> Result<Value>,
) -> impl Fn(&mut Graph, &Call) -> Result<Value> {
    move |graph, op| {
        let x = op.input(0)?;
        let mut axes = op.axes(graph, 1, graph.rank(x))?.unwrap_or_default();
        if axes.is_empty() && !op.flag("noop_with_empty_axes") {
            axes.extend(0..graph.rank(x));
        }
        let reduced = reduce(graph, x, &axes)?;
        if op.int("keepdims") == Some(0) { graph.squeeze(reduced, &axes) } else { Ok(reduced) }
    }
}
