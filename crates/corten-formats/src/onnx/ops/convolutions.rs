//! Convolution.

use corten_ir::{Binary, Dim, Graph, Math, PadMode, Result, Unary, Value, bail};

use super::windows::{automatic_padding, stated_window, window};
use super::{Call, activations};
use crate::layers::shapes::{self, flat, sizes};
use crate::layers::transposed;
use crate::layers::windows::{self, channels_first, channels_last, patches};

operators! {
    "CausalConvWithState" => causal_conv,
    "Col2Im" => columns_to_image,
    "Conv" => conv,
    "ConvTranspose" => conv_transpose,
    "com.microsoft.FusedConv" => fused_conv,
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

/// ONNX Runtime's optimiser joins a convolution with the sum and the activation that follow it.
fn fused_conv(graph: &mut Graph, op: &Call) -> Result<Value> {
    let x = conv(graph, op).and_then(|product| graph.compute(product + op.input_or(3, 0.0)))?;
    let Some(name) = op.text("activation").filter(|name| !name.is_empty()) else { return Ok(x) };
    let mut parameters = op.floats("activation_params").unwrap_or_default().iter();
    graph.compute(activations::named(name, |_| parameters.next().map(|&own| own.into()))?(x))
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
    let block = graph.read_sizes(op.input(2)?)?;
    let window = stated_window(op, &Vec::from_iter(block.iter().map(|size| graph.guards.pin(size))));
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
