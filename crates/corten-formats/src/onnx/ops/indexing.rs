//! Gathering and scattering.

use corten_ir::{Graph, Result, Value};

use super::Call;
use crate::layers::indexing;

operators! {
    "Gather" => gather,
    "GatherElements" => gather_elements,
    "GatherND" => gather_nd,
}

fn gather(graph: &mut Graph, op: &Call) -> Result<Value> {
    let [data, indices] = op.inputs()?;
    graph.gather(data, indices, op.axis(0, graph.rank(data))?)
}

fn gather_elements(graph: &mut Graph, op: &Call) -> Result<Value> {
    let [data, indices] = op.inputs()?;
    indexing::gather_elements(graph, data, indices, op.axis(0, graph.rank(data))?)
}

fn gather_nd(graph: &mut Graph, op: &Call) -> Result<Value> {
    indexing::gather_nd(graph, op.input(0)?, op.input(1)?, op.int("batch_dims").unwrap_or(0) as usize)
}
