//! Complex tensors, which are real ones with a last axis of two.

use corten_ir::{Graph, Result, Value};

use super::shapes::{axis, pick, stack};

/// The real and the imaginary part.
pub fn parts(graph: &mut Graph, x: Value) -> Result<[Value; 2]> {
    let last = axis(-1, graph.rank(x))?;
    Ok([pick(graph, x, last, 0)?, pick(graph, x, last, 1)?])
}

pub fn multiply(graph: &mut Graph, x: Value, y: Value) -> Result<Value> {
    let ([a, b], [c, d]) = (parts(graph, x)?, parts(graph, y)?);
    let product = [graph.compute(a * c - b * d)?, graph.compute(a * d + b * c)?];
    stack(graph, &product, graph.rank(product[0]))
}
