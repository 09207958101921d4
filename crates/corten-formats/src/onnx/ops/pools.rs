//! Pooling.

use corten_ir::{Graph, Math, PadMode, Reduction, Result, Value, Window};

use super::Call;
use super::reductions::lp_norm;
use super::windows::{automatic_padding, stated_window, window};
use crate::layers::indexing::gather_elements;
use crate::layers::shapes::{flat, flatten_from};
use crate::layers::windows::{self, channels_first, channels_last, patches};

operators! {
    "AveragePool" => |graph, op| average(graph, op, op.input(0)?),
    "GlobalAveragePool" => |graph, op| globally(graph, Reduction::Mean, op.input(0)?),
    "GlobalLpPool" => |graph, op| lp_norm(graph, op.input(0)?, order(op), |graph, x| globally(graph, Reduction::Sum, x)),
    "GlobalMaxPool" => |graph, op| globally(graph, Reduction::Max, op.input(0)?),
    "LpPool" => |graph, op| lp_norm(graph, op.input(0)?, order(op), |graph, x| pool(graph, op, Reduction::Sum, x)),
    "MaxPool" => max_pool,
    "MaxUnpool" => max_unpool,
}

/// Automatic padding decides the result's size by itself.
fn rounds_up(op: &Call) -> Result<bool> {
    Ok(op.flag("ceil_mode") && automatic_padding(op)?.is_none())
}

fn order(op: &Call) -> f64 {
    op.float("p").unwrap_or(2.0)
}

pub(super) fn average(graph: &mut Graph, op: &Call, x: Value) -> Result<Value> {
    let image = channels_last(graph, x)?;
    let window = window(graph, op, image, op.required("kernel_shape", Call::ints)?)?;
    let (count_padding, round_up) = (op.flag("count_include_pad"), rounds_up(op)?);
    // ONNX's reference counts what a last window overhangs as padding. PyTorch does not, and its exports rely on that;
    // but it has no dilated average, so there the reference stands.
    let means = match count_padding && round_up && window.dilations.iter().any(|&dilation| dilation > 1) {
        true => windows::average_pool(graph, image, windows::rounded_up(graph, &window), true, false)?,
        false => windows::average_pool(graph, image, window, count_padding, round_up)?,
    };
    channels_first(graph, means)
}

/// A pool's image, channels last, and its window.
fn pooled(graph: &mut Graph, op: &Call, x: Value) -> Result<(Value, Window)> {
    let image = channels_last(graph, x)?;
    let window = window(graph, op, image, op.required("kernel_shape", Call::ints)?)?;
    Ok((image, if rounds_up(op)? { windows::rounded_up(graph, &window) } else { window }))
}

fn pool(graph: &mut Graph, op: &Call, reduction: Reduction, x: Value) -> Result<Value> {
    let (image, window) = pooled(graph, op, x)?;
    graph.pool(reduction, image, window).and_then(|result| channels_first(graph, result))
}

pub(super) fn globally(graph: &mut Graph, reduction: Reduction, x: Value) -> Result<Value> {
    graph.reduce(reduction, x, &Vec::from_iter(2..graph.rank(x)))
}

fn max_pool(graph: &mut Graph, op: &Call) -> Result<Vec<Value>> {
    let x = op.input(0)?;
    let peaks = pool(graph, op, Reduction::Max, x)?;
    if !op.wants(1) {
        return Ok(vec![peaks]);
    }
    // Each element's position, with the spatial axes in the order that storage_order asks for.
    let mut order = Vec::from_iter(0..graph.rank(x));
    if op.flag("storage_order") {
        order[2..].reverse();
    }
    let stored = Vec::from_iter(order.iter().map(|&axis| graph.shape(x)[axis].clone()));
    let positions = graph.iota(graph.count(x)).and_then(|positions| graph.reshape(positions, &stored))?;
    let positions = graph.transpose(positions, &order)?;

    let mut taps = |x: Value, padding: PadMode| {
        let (image, window) = pooled(graph, op, x)?;
        let all = patches(graph, image, &window, padding).and_then(|all| channels_first(graph, all))?;
        flatten_from(graph, all, order.len())
    };
    let positions = taps(positions, PadMode::Constant((-1i64).into()))?;
    let values = taps(x, PadMode::Edge)?;
    let peak = graph.unsqueeze(peaks, order.len())?;
    let is_peak = graph.compute(positions.above(-1) & (values.equals(peak) | !values.equals(values)))?;
    let first = graph.top(is_peak, order.len(), 1, true)?;
    let found = gather_elements(graph, positions, first, order.len())?;
    Ok(vec![peaks, graph.squeeze(found, &[order.len()])?])
}

fn max_unpool(graph: &mut Graph, op: &Call) -> Result<Value> {
    let [x, positions] = op.inputs()?;
    let window = stated_window(op, op.required("kernel_shape", Call::ints)?);
    windows::space(graph, x, &window)?;
    let mut shape = graph.shape(x).to_vec();
    for (axis, size) in shape[2..].iter_mut().enumerate() {
        *size = (&*size - 1) * window.strides[axis] + window.span(axis) - &window.before[axis] - &window.after[axis];
    }
    let shape = op.optional_sizes(graph, 2)?.unwrap_or(shape);
    let zeros = graph.full(graph.dtype(x), &[shape.iter().product()], 0.0)?;
    let (positions, values) = (flat(graph, positions)?, flat(graph, x)?);
    graph.scatter(zeros, positions, values, None).and_then(|result| graph.reshape(result, &shape))
}
