//! Normalisation and softmax.

use corten_ir::{DType, Dim, Graph, Math, Reduction, Result, Unary, Value};

use super::Call;
use super::reductions::lp_norm;
use crate::layers::indexing::coordinates;
use crate::layers::norms::{batch_norm_terms, local_response, log_softmax, norm_from};
use crate::layers::shapes::{self, along_axis, flatten_from, repeat, sizes, split_axis};

operators! {
    "BatchNormalization" => batch_norm,
    "GroupNormalization" => |graph, op| group_norm(graph, op, op.required("num_groups", Call::int)?.into()),
    "Hardmax" => of_rows(hardmax),
    "InstanceNormalization" => |graph, op| group_norm(graph, op, graph.count(op.input(1)?)),
    "LRN" => local_response_norm,
    "LayerNormalization" => |graph, op| layer_norm(graph, op, true),
    "LogSoftmax" => of_rows(log_softmax),
    "LpNormalization" => lp_normalization,
    "MeanVarianceNormalization" => mean_variance_norm,
    "RMSNormalization" => |graph, op| layer_norm(graph, op, false),
    "SimplifiedLayerNormalization" => |graph, op| layer_norm(graph, op, false),
    "Softmax" => of_rows(Graph::softmax),
    "com.microsoft.EmbedLayerNormalization" => embed_norm,
    "com.microsoft.SkipLayerNormalization" => |graph, op| skip_norm(graph, op, true),
    "com.microsoft.SkipSimplifiedLayerNormalization" => |graph, op| skip_norm(graph, op, false),
}

fn epsilon(op: &Call) -> f64 {
    op.float("epsilon").unwrap_or(1e-5f32.into())
}

/// The mean, or zero unless `centered`, and the mean square about it, in a type that is wide enough.
fn moments(graph: &mut Graph, x: Value, axes: &[usize], centered: bool) -> Result<[Value; 2]> {
    let x = graph.cast(x, graph.dtype(x).accumulator())?;
    let mean = if centered { graph.reduce(Reduction::Mean, x, axes)? } else { graph.scalar(graph.dtype(x), 0.0)? };
    let squares = graph.compute((x - mean) * (x - mean))?;
    Ok([mean, graph.reduce(Reduction::Mean, squares, axes)?])
}

fn batch_norm(graph: &mut Graph, op: &Call) -> Result<Vec<Value>> {
    let [x, scale, bias, mut mean, mut variance] = op.inputs()?;
    let (dtype, rank) = (graph.dtype(x), graph.rank(x));
    let (wide, mut running) = (dtype.accumulator(), Vec::new());
    if op.flag("training_mode") {
        let axes = Vec::from_iter((0..rank).filter(|&axis| axis != 1));
        let momentum = op.float("momentum").unwrap_or(0.9);
        for (old, new) in [&mut mean, &mut variance].into_iter().zip(moments(graph, x, &axes, true)?) {
            let new = shapes::flat(graph, new)?;
            running.push(graph.compute((old.to(wide) * momentum + new * (1.0 - momentum)).to(graph.dtype(*old)))?);
            *old = new;
        }
    }
    let [factor, shift] = batch_norm_terms(graph, [scale.into(), bias.into()], [mean, variance], epsilon(op), wide)?;
    // Before opset 9 there may be one for each position too.
    let mut placed = |x: Value| if graph.rank(x) > 1 { Ok(x) } else { along_axis(graph, x, 1, rank) };
    let (factor, shift) = (placed(factor)?, placed(shift)?);
    running.insert(0, graph.compute(x * factor.to(dtype) + shift.to(dtype))?);
    Ok(running)
}

/// The mean, if there is one, and the reciprocal of the spread.
fn statistics(graph: &mut Graph, x: Value, first: usize, centered: bool, epsilon: f64) -> Result<[Value; 2]> {
    let [mean, variance] = moments(graph, x, &Vec::from_iter(first..graph.rank(x)), centered)?;
    let inverse = graph.compute((1.0 / (variance + epsilon).apply(Unary::Sqrt)).to(DType::F32))?;
    let (mean, shape) = (graph.cast(mean, DType::F32)?, graph.shape(inverse).to_vec());
    Ok([graph.broadcast(mean, &shape)?, inverse])
}

fn layer_norm(graph: &mut Graph, op: &Call, centered: bool) -> Result<Vec<Value>> {
    let [x, scale] = op.inputs()?;
    let first = op.axis(-1, graph.rank(x))?;
    let normed = norm_from(graph, x, first, centered, epsilon(op))?;
    let mut results = vec![graph.compute(normed.to(graph.dtype(scale)) * scale + op.input_or(2, 0.0))?];
    if op.output_count() > 1 {
        results.extend(&statistics(graph, x, first, centered, epsilon(op))?[usize::from(!centered)..]);
    }
    Ok(results)
}

fn skip_norm(graph: &mut Graph, op: &Call, centered: bool) -> Result<Vec<Value>> {
    let [x, skip, scale] = op.inputs()?;
    let (shift, bias) =
        if centered { (op.input_or(3, 0.0), op.input_or(4, 0.0)) } else { (0.0.into(), op.input_or(3, 0.0)) };
    let (sum, epsilon) = (graph.compute(x + bias + skip)?, op.float("epsilon").unwrap_or(1e-12));
    let normed = graph.norm(sum, centered, epsilon).and_then(|normed| graph.compute(normed * scale + shift))?;
    let [mean, inverse] = match op.wants(1) || op.wants(2) {
        true => statistics(graph, sum, graph.rank(sum) - 1, centered, epsilon)?,
        false => [sum; 2],
    };
    Ok(vec![normed, mean, inverse, sum])
}

fn embed_norm(graph: &mut Graph, op: &Call) -> Result<Vec<Value>> {
    let words = op.input(0)?;
    let [batch, len] = sizes(graph, words)?;
    let positions = op.optional(8).map_or_else(|| graph.iota(len), Ok)?;
    let mut sum = graph.gather(op.input(2)?, words, 0)? + graph.gather(op.input(3)?, positions, 0)?;
    if let Some(segments) = op.optional(1) {
        sum = sum + graph.gather(op.input(4)?, segments, 0)?;
    }
    let sum = graph.compute(sum)?;
    let normed = graph.norm(sum, true, op.float("epsilon").unwrap_or(1e-12))?;
    let lengths = match op.optional(7) {
        Some(mask) => graph.reduce(Reduction::Sum, mask, &[1]).and_then(|lengths| graph.squeeze(lengths, &[1]))?,
        None => graph.full(DType::I32, &[batch], 0i64)?,
    };
    Ok(vec![graph.compute(normed * op.input(5)? + op.input(6)?)?, lengths, sum])
}

fn group_norm(graph: &mut Graph, op: &Call, groups: Dim) -> Result<Value> {
    let [x, scale, bias] = op.inputs()?;
    let (shape, grouped) = (graph.shape(x).to_vec(), split_axis(graph, x, 1, groups)?);
    let normed = norm_from(graph, grouped, 2, true, epsilon(op)).and_then(|normed| graph.reshape(normed, &shape))?;
    // Opset 18 has one for each group, not for each channel.
    let mut per_channel = |x: Value| {
        let x = repeat(graph, x, 0, &shape[1] / graph.count(x))?;
        along_axis(graph, x, 1, shape.len())
    };
    let (scale, bias) = (per_channel(scale)?, per_channel(bias)?);
    graph.compute(normed * scale + bias)
}

fn mean_variance_norm(graph: &mut Graph, op: &Call) -> Result<Value> {
    let x = op.input(0)?;
    let axes = op.axes(graph, 1, graph.rank(x))?.unwrap_or(vec![0, 2, 3]);
    let axes = if axes.is_empty() { (0..graph.rank(x)).collect() } else { axes };
    let [mean, variance] = moments(graph, x, &axes, true)?;
    let spread = variance.apply(Unary::Sqrt) + op.float("epsilon").unwrap_or(1e-9);
    graph.compute(((x.to(graph.dtype(mean)) - mean) / spread).to(graph.dtype(x)))
}

fn lp_normalization(graph: &mut Graph, op: &Call) -> Result<Value> {
    let x = op.input(0)?;
    let axes = [op.axis(-1, graph.rank(x))?];
    let norm = lp_norm(graph, x, op.int("p").unwrap_or(2) as f64, |graph, powers| {
        graph.reduce(Reduction::Sum, powers, &axes)
    })?;
    graph.compute(norm.equals(0.0).pick(0.0, x / norm))
}

fn local_response_norm(graph: &mut Graph, op: &Call) -> Result<Value> {
    let size = op.required("size", Call::int)?.max(0) as usize;
    let (bias, alpha) = (op.float("bias").unwrap_or(1.0), op.float("alpha").unwrap_or(1e-4) / size as f64);
    local_response(graph, op.input(0)?, 1..2, size, [bias, alpha, op.float("beta").unwrap_or(0.75)])
}

fn hardmax(graph: &mut Graph, x: Value, axis: usize) -> Result<Value> {
    if graph.is_empty(x) {
        return Ok(x);
    }
    let (shape, best) = (graph.shape(x).to_vec(), graph.top(x, axis, 1, true)?);
    coordinates(graph, &shape, axis).and_then(|positions| graph.compute(positions.equals(best).to(graph.dtype(x))))
}

type RowOperation = fn(&mut Graph, Value, usize) -> Result<Value>;

fn of_rows(apply: RowOperation) -> impl Fn(&mut Graph, &Call) -> Result<Value> {
    move |graph, op| {
        let x = op.input(0)?;
        along_rows(graph, x, op.axis(if op.opset() < 13 { 1 } else { -1 }, graph.rank(x))?, op.opset(), apply)
    }
}

/// Before opset 13, a row is all axes from the named one on.
pub(super) fn along_rows(graph: &mut Graph, x: Value, axis: usize, opset: i64, apply: RowOperation) -> Result<Value> {
    let shape = graph.shape(x).to_vec();
    let rows = if opset < 13 { flatten_from(graph, x, axis)? } else { x };
    apply(graph, rows, axis).and_then(|result| graph.reshape(result, &shape))
}
