//! Convolution and pooling.

use corten_ir::{Binary, Dim, Graph, Math, PadMode, Reduction, Result, Unary, Value, Window, bail, dims};

use super::Call;
use super::reductions::lp_norm;
use crate::layers::indexing::gather_elements;
use crate::layers::shapes::{self, flat, flatten_from, sizes};
use crate::layers::transposed;
use crate::layers::windows::{self, channels_first, channels_last, patches};

operators! {
    "AveragePool" => |graph, op| average(graph, op, op.input(0)?),
    "CausalConvWithState" => causal_conv,
    "Col2Im" => columns_to_image,
    "Conv" => conv,
    "ConvTranspose" => conv_transpose,
    "GlobalAveragePool" => |graph, op| globally(graph, Reduction::Mean, op.input(0)?),
    "GlobalLpPool" => |graph, op| lp_norm(graph, op.input(0)?, order(op), |graph, x| globally(graph, Reduction::Sum, x)),
    "GlobalMaxPool" => |graph, op| globally(graph, Reduction::Max, op.input(0)?),
    "LpPool" => |graph, op| lp_norm(graph, op.input(0)?, order(op), |graph, x| pool(graph, op, Reduction::Sum, x)),
    "MaxPool" => max_pool,
    "MaxUnpool" => max_unpool,
}

/// The window that the attributes describe, without automatic padding.
fn stated_window(op: &Call, kernel: &[i64]) -> Window {
    let unsigned = |values: &[i64]| values.iter().map(|&value| value as usize).collect::<Vec<_>>();
    let given = |name| op.ints(name).filter(|values| !values.is_empty());
    let mut window = Window::new(&unsigned(kernel));
    window.strides = given("strides").map_or(window.strides, unsigned);
    window.dilations = given("dilations").map_or(window.dilations, unsigned);
    if let Some(pads) = given("pads").filter(|_| op.text("auto_pad") != Some("VALID")) {
        let (before, after) = pads.split_at(pads.len() / 2);
        (window.before, window.after) = (dims(before), dims(after));
    }
    window
}

/// Whether an odd unit of padding goes first, if the padding is automatic.
fn automatic_padding(op: &Call) -> Result<Option<bool>> {
    match op.text("auto_pad").unwrap_or_default() {
        "NOTSET" | "VALID" | "" => Ok(None),
        "SAME_UPPER" => Ok(Some(false)),
        "SAME_LOWER" => Ok(Some(true)),
        other => bail!(Model, "there is no auto_pad {other:?}"),
    }
}

/// The window that the attributes describe, over an image that is already channels last.
pub(super) fn window(graph: &Graph, op: &Call, image: Value, kernel: &[i64]) -> Result<Window> {
    let mut window = stated_window(op, kernel);
    windows::space(graph, image, &window)?;
    if let Some(odd_first) = automatic_padding(op)? {
        windows::pad_same(graph, image, &mut window, odd_first)?;
    }
    Ok(window)
}

fn groups(op: &Call) -> usize {
    op.int("group").unwrap_or(1).max(0) as usize
}

pub(super) fn kernel_of(graph: &Graph, weights: Value) -> Vec<i64> {
    graph.shape(weights).iter().skip(2).map(|size: &Dim| graph.guards.pin(size)).collect()
}

/// The convolution of channels-first operands, channels last and without its bias.
pub(super) fn convolve(graph: &mut Graph, op: &Call, image: Value, weights: Value) -> Result<Value> {
    let image = channels_last(graph, image)?;
    let window = window(graph, op, image, &kernel_of(graph, weights))?;
    let weights = windows::kernel_first(graph, weights)?;
    graph.conv(image, weights, window, groups(op))
}

fn conv(graph: &mut Graph, op: &Call) -> Result<Value> {
    let product = convolve(graph, op, op.input(0)?, op.input(1)?)?;
    let biased = graph.compute(product + op.input_or(2, 0.0))?;
    channels_first(graph, biased)
}

fn conv_transpose(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (image, weights) = (channels_last(graph, op.input(0)?)?, op.input(1)?);
    let mut window = stated_window(op, &kernel_of(graph, weights));
    let (space, automatic) = (windows::space(graph, image, &window)?, automatic_padding(op)?);
    // Some exporters give the batch and channels too.
    let wanted = op.ints("output_shape").and_then(|shape| shape.get(shape.len().checked_sub(space.len())?..));
    for (axis, size) in space.iter().enumerate() {
        let extra = op.ints("output_padding").and_then(|extra| extra.get(axis).copied()).unwrap_or(0);
        let stride = window.strides[axis];
        if let Some(len) = wanted.map(|wanted| wanted[axis].into()).or(automatic.map(|_| size * stride)) {
            let total: Dim = (size - 1) * stride + window.span(axis) + extra - len;
            let cut = graph.guards.max(&total, 0);
            window.before[axis] = if automatic == Some(false) { cut / 2 } else { cut.ceil_div(2) };
            window.after[axis] = total - &window.before[axis];
        }
        window.after[axis] = &window.after[axis] - extra;
    }
    let weights = graph.transpose(weights, &Vec::from_iter((2..graph.rank(weights)).chain([0, 1])))?;
    transposed::conv_transpose(graph, [image, weights], op.optional(2), &window, groups(op))
        .and_then(|result| channels_first(graph, result))
}

fn causal_conv(graph: &mut Graph, op: &Call) -> Result<Vec<Value>> {
    let [x, weights] = op.inputs()?;
    let [batch, channels, len] = sizes(graph, x)?;
    let mut window = stated_window(op, &kernel_of(graph, weights));
    window.dilations = vec![op.int("dilation").unwrap_or(1) as usize];
    windows::space(graph, x, &window)?;
    let kept = window.span(0) - 1;
    let past =
        op.optional(3).map_or_else(|| graph.full(graph.dtype(x), &[batch, channels.clone(), kept.into()], 0.0), Ok)?;
    let all = graph.concat(&[past, x], 2)?;
    let present = graph.slice(all, 2, &len, kept, 1)?;
    if graph.is_empty(x) {
        return Ok(vec![x, present]);
    }
    let (image, weights) = (channels_last(graph, all)?, windows::kernel_first(graph, weights)?);
    let biased = graph.conv(image, weights, window, graph.guards.pin(&channels) as usize)? + op.input_or(2, 0.0);
    let result = graph.compute(match op.text("activation").unwrap_or("none") {
        "none" => biased,
        "silu" | "swish" => biased.apply(Unary::Silu),
        other => bail!(Model, "there is no activation {other:?}"),
    })?;
    Ok(vec![channels_first(graph, result)?, present])
}

/// Adds each column's elements to where they would have been taken from. Padding goes to one spare place.
fn columns_to_image(graph: &mut Graph, op: &Call) -> Result<Value> {
    let columns = op.input(0)?;
    let ([batch, rows, _], space) = (sizes(graph, columns)?, graph.read_sizes(op.input(1)?)?);
    let window = stated_window(op, &op.pinned(graph, "", 2)?.unwrap_or_default());
    window.check(space.len() + 2)?;
    let pixels: Dim = space.iter().product();
    let places = graph
        .iota(&pixels)
        .and_then(|places| graph.reshape(places, &[&[Dim::ONE], &space[..], &[Dim::ONE]].concat()))?;
    let places = patches(graph, places, &window, PadMode::Constant((-1i64).into()))?;
    let taps: Dim = window.kernel.iter().copied().product();
    let (channels, windows) = (rows / &taps, graph.count(places) / &taps);

    let planes = &batch * &channels;
    let updates = shapes::rearrange(
        graph,
        columns,
        &[planes.clone(), taps, windows],
        &[2, 1, 0],
        &[graph.count(places), planes.clone()],
    )?;
    let (zeros, places) = (graph.full(graph.dtype(columns), &[&pixels + 1, planes], 0.0)?, flat(graph, places)?);
    let sums = graph.scatter(zeros, places, updates, Some(Binary::Add))?;
    let image = graph.slice(sums, 0, 0, pixels, 1).and_then(|sums| graph.transpose(sums, &[1, 0]))?;
    graph.reshape(image, &[&[batch, channels], &space[..]].concat())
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
    let shape = op.sizes(graph, "", 2)?.unwrap_or(shape);
    let zeros = graph.full(graph.dtype(x), &[shape.iter().product()], 0.0)?;
    let (positions, values) = (flat(graph, positions)?, flat(graph, x)?);
    graph.scatter(zeros, positions, values, None).and_then(|result| graph.reshape(result, &shape))
}
