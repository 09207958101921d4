//! Normalisation and softmax.

use corten_ir::{Graph, Math, Reduction, Result, Unary, Value};

use super::Call;
use crate::layers::shapes::{along_axis, flatten_from};

operators! {
    "BatchNormalization" => batch_norm,
    "LayerNormalization" => layer_norm,
    "Softmax" => along_rows(Graph::softmax),
}

fn epsilon(op: &Call) -> f64 {
    op.float("epsilon").unwrap_or(1e-5f32.into())
}

fn batch_norm(graph: &mut Graph, op: &Call) -> Result<Value> {
    let [x, scale, bias, mean, variance] = op.inputs()?;
    let (dtype, rank) = (graph.dtype(x), graph.rank(x));
    let wide = dtype.accumulator();
    let factor = graph.compute(scale.to(wide) / (variance.to(wide) + epsilon(op)).apply(Unary::Sqrt))?;
    let shift = graph.compute((bias.to(wide) - mean.to(wide) * factor).to(dtype))?;
    let factor = graph.cast(factor, dtype)?;
    let (factor, shift) = (along_axis(graph, factor, 1, rank)?, along_axis(graph, shift, 1, rank)?);
    graph.compute(x * factor + shift)
}

/// Normalises the axes from `first` on, taken together.
fn norm_from(graph: &mut Graph, x: Value, first: usize, centered: bool, epsilon: f64) -> Result<Value> {
    let (shape, rows) = (graph.shape(x).to_vec(), flatten_from(graph, x, first)?);
    let normed = graph.norm(rows, centered, epsilon)?;
    graph.reshape(normed, &shape)
}

fn layer_norm(graph: &mut Graph, op: &Call) -> Result<Vec<Value>> {
    let [x, scale] = op.inputs()?;
    let first = op.axis(-1, graph.rank(x))?;
    let normed = norm_from(graph, x, first, true, epsilon(op))?;
    let mut results = vec![graph.compute(normed * scale + op.input_or(2, 0.0))?];
    if op.output_count() > 1 {
        let axes = Vec::from_iter(first..graph.rank(x));
        let x = graph.cast(x, op.dtype("stash_type")?.unwrap_or(corten_ir::DType::F32))?;
        let mean = graph.reduce(Reduction::Mean, x, &axes)?;
        let squares = graph.compute((x - mean) * (x - mean))?;
        let variance = graph.reduce(Reduction::Mean, squares, &axes)?;
        results.extend([mean, graph.compute(1.0 / (variance + epsilon(op)).apply(Unary::Sqrt))?]);
    }
    Ok(results)
}

/// Before opset 13, a row is all axes from the named one on.
fn along_rows(
    apply: impl Fn(&mut Graph, Value, usize) -> Result<Value>,
) -> impl Fn(&mut Graph, &Call) -> Result<Value> {
    move |graph, op| {
        let x = op.input(0)?;
        if op.opset() >= 13 {
            return apply(graph, x, op.axis(-1, graph.rank(x))?);
        }
        let (shape, first) = (graph.shape(x).to_vec(), op.axis(1, graph.rank(x))?);
        let rows = flatten_from(graph, x, first)?;
        let result = apply(graph, rows, first)?;
        graph.reshape(result, &shape)
    }
}
