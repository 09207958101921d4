//! Convolution and pooling.

use corten_ir::{Dim, Graph, Reduction, Result, Value, Window, bail, dims};

use super::Call;
use crate::layers::windows::{self, channels_first, channels_last};

operators! {
    "AveragePool" => average_pool,
    "Conv" => conv,
    "GlobalAveragePool" => global(Reduction::Mean),
    "GlobalMaxPool" => global(Reduction::Max),
    "MaxPool" => max_pool,
}

/// The window that the attributes describe, over an image that is already channels last.
fn window(graph: &Graph, op: &Call, image: Value, kernel: &[i64]) -> Result<Window> {
    let unsigned = |values: &[i64]| values.iter().map(|&value| value as usize).collect::<Vec<_>>();
    let given = |name| op.ints(name).filter(|values| !values.is_empty());
    let mut window = Window::new(&unsigned(kernel));
    window.strides = given("strides").map_or(window.strides, unsigned);
    window.dilations = given("dilations").map_or(window.dilations, unsigned);
    match (op.text("auto_pad").unwrap_or("NOTSET"), given("pads")) {
        ("NOTSET" | "", Some(pads)) => {
            let (before, after) = pads.split_at(pads.len() / 2);
            (window.before, window.after) = (dims(before), dims(after));
        }
        ("NOTSET" | "" | "VALID", _) => {}
        ("SAME_UPPER", _) => windows::pad_same(graph, image, &mut window, false)?,
        ("SAME_LOWER", _) => windows::pad_same(graph, image, &mut window, true)?,
        (other, _) => bail!(Model, "there is no auto_pad {other:?}"),
    }
    windows::space(graph, image, &window)?;
    Ok(window)
}

fn kernel_of(graph: &Graph, weights: Value) -> Vec<i64> {
    graph.shape(weights).iter().skip(2).map(|size: &Dim| graph.guards.pin(size)).collect()
}

/// The convolution of channels-first operands, channels last and without its bias.
pub(super) fn convolve(graph: &mut Graph, op: &Call, image: Value, weights: Value) -> Result<Value> {
    let image = channels_last(graph, image)?;
    let window = window(graph, op, image, &kernel_of(graph, weights))?;
    let weights = windows::kernel_first(graph, weights)?;
    graph.conv(image, weights, window, op.int("group").unwrap_or(1).max(0) as usize)
}

fn conv(graph: &mut Graph, op: &Call) -> Result<Value> {
    let product = convolve(graph, op, op.input(0)?, op.input(1)?)?;
    let biased = graph.compute(product + op.input_or(2, 0.0))?;
    channels_first(graph, biased)
}

/// A pool's image, channels last, and its window.
fn pooled(graph: &mut Graph, op: &Call) -> Result<(Value, Window)> {
    let image = channels_last(graph, op.input(0)?)?;
    Ok((image, window(graph, op, image, op.required("kernel_shape", Call::ints)?)?))
}

/// Automatic padding decides the result's size by itself.
fn rounds_up(op: &Call) -> bool {
    op.flag("ceil_mode") && !op.text("auto_pad").is_some_and(|rule| rule.starts_with("SAME"))
}

fn average_pool(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (image, window) = pooled(graph, op)?;
    let means = windows::average_pool(graph, image, window, op.flag("count_include_pad"), rounds_up(op))?;
    channels_first(graph, means)
}

fn max_pool(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (image, window) = pooled(graph, op)?;
    let window = if rounds_up(op) { windows::rounded_up(graph, &window) } else { window };
    let peaks = graph.pool(Reduction::Max, image, window)?;
    channels_first(graph, peaks)
}

fn global(reduction: Reduction) -> impl Fn(&mut Graph, &Call) -> Result<Value> {
    move |graph, op| graph.reduce(reduction, op.input(0)?, &Vec::from_iter(2..graph.rank(op.input(0)?)))
}
