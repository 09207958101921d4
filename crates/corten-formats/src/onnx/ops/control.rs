//! Branches and loops.

use corten_ir::{Graph, Result, bail};

use super::Call;
use crate::onnx::call::Item;

operators! {
    "If" => branch,
}

/// Only the branch that this call takes is lowered; the condition becomes a guard.
fn branch(graph: &mut Graph, op: &Call) -> Result<Vec<Item>> {
    let [condition] = &graph.read_sizes(op.input(0)?)?[..] else { bail!(Model, "the condition is not one value") };
    op.run(graph, if graph.guards.equal(condition, 0) { "else_branch" } else { "then_branch" }, Vec::new())
}
