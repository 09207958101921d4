//! Convolution and pooling.

use corten_ir::{Dim, Graph, Reduction, Result, Value, Window, bail, ensure};

use super::Call;
use crate::layers::shapes::{sides, split_axis};
use crate::layers::transposed::conv_transpose;
use crate::layers::windows::{average_pool, channels_first, channels_last, kernel_first, pad_same, rounded_up, space};

operators! {
    "conv2d conv3d depthwise_conv2d" "X|Input Filter" => |graph, op| {
        on_channels_last(graph, op, op.x()?, |graph, image| conv(graph, op, image))
    },
    "conv2d_transpose depthwise_conv2d_transpose" "X|Input Filter output_size" => |graph, op| {
        on_channels_last(graph, op, op.x()?, |graph, image| transposed(graph, op, image))
    },
    "pool2d pool3d" "X kernel_size|ksize" => |graph, op| {
        on_channels_last(graph, op, op.x()?, |graph, image| pool(graph, op, image))
    },
}

/// Does `work` on an image that may have its channels first.
pub(super) fn on_channels_last(
    graph: &mut Graph,
    op: &Call,
    image: Value,
    work: impl FnOnce(&mut Graph, Value) -> Result<Value>,
) -> Result<Value> {
    ensure!(graph.rank(image) >= 2, Model, "{:?} has no channels", graph.shape(image));
    if op.is_channels_last() {
        return work(graph, image);
    }
    channels_last(graph, image).and_then(|image| work(graph, image)).and_then(|result| channels_first(graph, result))
}

fn window(graph: &mut Graph, op: &Call, image: Value, kernel: &[usize]) -> Result<Window> {
    let (mut window, amounts) = (Window::new(kernel), op.sizes(graph, "paddings")?);
    window.strides = op.counts(graph, "strides")?;
    if op.text("padding_algorithm") != "SAME" && !op.numbers("dilations").is_empty() {
        window.dilations = op.counts(graph, "dilations")?;
    }
    match op.text("padding_algorithm") {
        "SAME" => pad_same(graph, image, &mut window, false)?,
        "VALID" => {}
        _ if amounts.len() == kernel.len() => (window.before, window.after) = (amounts.clone(), amounts),
        _ => [window.before, window.after] = sides(&amounts),
    }
    space(graph, image, &window).map(|_| window)
}

/// The sizes of weights that are `[_, _, kernel..]`.
fn kernel(graph: &Graph, weights: Value) -> Vec<usize> {
    graph.shape(weights).iter().skip(2).map(|size| graph.guards.pin(size) as usize).collect()
}

fn conv(graph: &mut Graph, op: &Call, image: Value) -> Result<Value> {
    let weights = op.input("Filter")?;
    let (window, groups) = (window(graph, op, image, &kernel(graph, weights))?, op.count(graph, "groups")?);
    kernel_first(graph, weights).and_then(|weights| graph.conv(image, weights, window, groups))
}

fn transposed(graph: &mut Graph, op: &Call, image: Value) -> Result<Value> {
    let weights = op.input("Filter")?;
    let mut window = window(graph, op, image, &kernel(graph, weights))?;
    let (wanted, extra) = (op.sizes(graph, "output_size")?, op.sizes(graph, "output_padding")?);
    for (axis, size) in space(graph, image, &window)?.into_iter().enumerate() {
        let full = (size - 1) * window.strides[axis] + window.span(axis) - &window.before[axis];
        let usual = &window.after[axis] - extra.get(axis).unwrap_or(&Dim::ZERO);
        window.after[axis] = wanted.get(axis).map_or(usual, |len| full - len);
    }
    let (weights, groups) = (graph.transpose(weights, &[2, 3, 0, 1])?, op.count(graph, "groups")?);
    conv_transpose(graph, [image, weights], None, &window, groups)
}

fn pool(graph: &mut Graph, op: &Call, image: Value) -> Result<Value> {
    let reduction = match op.text("pooling_type") {
        "avg" => Reduction::Mean,
        "max" => Reduction::Max,
        other => bail!(Unsupported, "pooling by {other:?}"),
    };
    let (kernel, axes) = (op.counts(graph, "kernel_size")?, Vec::from_iter(1..graph.rank(image) - 1));
    if op.flag("global_pooling") || (op.flag("adaptive") && kernel.iter().all(|&cells| cells == 1)) {
        return graph.reduce(reduction, image, &axes);
    }
    if op.flag("adaptive") {
        return axes
            .into_iter()
            .zip(kernel)
            .try_fold(image, |x, (axis, cells)| adapt(graph, reduction, x, axis, cells));
    }
    let (mut window, round_up) = (window(graph, op, image, &kernel)?, op.flag("ceil_mode"));
    // Paddle takes a window that overhangs the whole image, if by less than a stride.
    for (axis, size) in space(graph, image, &window)?.into_iter().enumerate() {
        let room = size + &window.before[axis] + &window.after[axis];
        if graph.guards.less(&room, kernel[axis]) && graph.guards.less(kernel[axis], &room + window.strides[axis]) {
            window.kernel[axis] = graph.guards.pin(&room) as usize;
        }
    }
    match reduction {
        Reduction::Mean => average_pool(graph, image, window, op.float("exclusive", 1.0) == 0.0, round_up),
        _ => graph.pool(reduction, image, if round_up { rounded_up(graph, &window) } else { window }),
    }
}

/// Folds `axis` into `cells` ranges, which overlap where they do not divide it.
fn adapt(graph: &mut Graph, reduction: Reduction, x: Value, axis: usize, cells: usize) -> Result<Value> {
    let size = graph.shape(x)[axis].clone();
    if graph.guards.equal(&size / cells * cells, &size) {
        let folded = split_axis(graph, x, axis, cells).and_then(|x| graph.reduce(reduction, x, &[axis + 1]))?;
        return graph.squeeze(folded, &[axis + 1]);
    }
    ensure!(cells <= 1 << 12, Unsupported, "adaptive pooling to {cells} uneven cells");
    let size = graph.guards.pin(&size) as usize;
    let cell = |number: usize| {
        let (start, end) = (number * size / cells, ((number + 1) * size).div_ceil(cells));
        graph.slice(x, axis, start, end - start, 1).and_then(|range| graph.reduce(reduction, range, &[axis]))
    };
    (0..cells).map(cell).collect::<Result<Vec<_>>>().and_then(|cells| graph.concat(&cells, axis))
}
