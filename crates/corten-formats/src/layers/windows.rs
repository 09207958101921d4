//! Padding rules, average pooling and the channels-first forms of images and weights.

use corten_ir::{Dim, Graph, Layout, Math, PadMode, Reduction, Result, Value, Window};

/// `[batch, channels, space..]` as `[batch, space.., channels]`.
pub fn channels_last(graph: &mut Graph, image: Value) -> Result<Value> {
    graph.move_axis(image, 1, graph.rank(image).saturating_sub(1))
}

pub fn channels_first(graph: &mut Graph, image: Value) -> Result<Value> {
    graph.move_axis(image, graph.rank(image).saturating_sub(1), 1)
}

/// `[filters, depth, kernel..]` as the `[kernel.., depth, filters]` that [`Graph::conv`] takes.
pub fn kernel_first(graph: &mut Graph, weights: Value) -> Result<Value> {
    let order: Vec<usize> = (2..graph.rank(weights)).chain([1, 0]).collect();
    graph.transpose(weights, &order)
}

/// The leading axes of weights that are `[kernel.., _, _]`.
pub fn kernel_of(graph: &Graph, weights: Value) -> Vec<usize> {
    graph.shape(weights).iter().rev().skip(2).rev().map(|size| graph.guards.pin(size) as usize).collect()
}

/// The convolution with as many groups as the depth of the weights calls for.
pub fn grouped_conv(graph: &mut Graph, image: Value, weights: Value, window: Window) -> Result<Value> {
    let depths = graph.shape(image).last().zip(graph.shape(weights).get(window.kernel.len()));
    let groups = depths.map_or(0, |(channels, depth)| graph.guards.pin(&(channels / depth)));
    graph.conv(image, weights, window, groups as usize)
}

/// The spatial sizes of an image, once `window` is known to be safe to compute with and to have their rank.
pub fn space(graph: &Graph, image: Value, window: &Window) -> Result<Vec<Dim>> {
    window.check(graph.rank(image))?;
    Ok(graph.shape(image)[1..=window.kernel.len()].to_vec())
}

/// Pads so that the result has `ceil(size / stride)` positions. An odd unit goes after, or before if `odd_first`.
pub fn pad_same(graph: &Graph, image: Value, window: &mut Window, odd_first: bool) -> Result<()> {
    for (axis, size) in space(graph, image, window)?.iter().enumerate() {
        let stride = window.strides[axis];
        let total = graph.guards.max((size.ceil_div(stride) - 1) * stride + window.span(axis) - size, 0);
        // Kernels want fixed padding, and it has few values.
        let total = graph.guards.pin(&total);
        let before = (total + i64::from(odd_first)) / 2;
        (window.before[axis], window.after[axis]) = (before.into(), (total - before).into());
    }
    Ok(())
}

/// The window that also takes a last, partial position, as long as that starts before the image ends.
pub fn rounded_up(graph: &Graph, window: &Window) -> Window {
    let grown =
        |(axis, after): (usize, &Dim)| graph.guards.min(after + window.strides[axis] - 1, window.span(axis) - 1);
    Window { after: window.after.iter().enumerate().map(grown).collect(), ..window.clone() }
}

/// The mean of each window. With `count_padding`, zeros in the window's padding take part; `round_up` adds none.
pub fn average_pool(
    graph: &mut Graph,
    image: Value,
    window: Window,
    count_padding: bool,
    round_up: bool,
) -> Result<Value> {
    let mut counted = space(graph, image, &window)?;
    let mut sliding = if round_up { rounded_up(graph, &window) } else { window.clone() };
    let dtype = graph.dtype(image);
    // Narrow floats would overflow in the sum.
    let wide = graph.compute(image.to(dtype.accumulator()))?;
    let sums = graph.pool(Reduction::Sum, wide, sliding.clone())?;
    if count_padding {
        for (axis, size) in counted.iter_mut().enumerate() {
            *size = &*size + &window.before[axis] + &window.after[axis];
            (sliding.before[axis], sliding.after[axis]) = (Dim::ZERO, &sliding.after[axis] - &window.after[axis]);
        }
        sliding.after = sliding.after.iter().map(|after| graph.guards.max(after, 0)).collect();
    }
    if !sliding.is_padded() {
        return graph.compute((sums / window.kernel.iter().map(|&size| size as f64).product::<f64>()).to(dtype));
    }
    let ones = graph.full(graph.dtype(wide), &[&[Dim::ONE], &counted[..], &[Dim::ONE]].concat(), 1.0)?;
    let counts = graph.pool(Reduction::Sum, ones, sliding)?;
    graph.compute((sums / counts).to(dtype))
}

/// Every window of an image, as `[batch, positions.., kernel.., channels]`.
pub fn patches(graph: &mut Graph, image: Value, window: &Window, padding: PadMode) -> Result<Value> {
    space(graph, image, window)?;
    let around = |amounts: &[Dim]| [&[Dim::ZERO], amounts, &[Dim::ZERO]].concat();
    let padded = graph.pad(image, &around(&window.before), &around(&window.after), padding)?;
    let Layout { mut shape, mut strides, offset } = Layout::dense(graph.shape(padded));
    for (axis, &taps) in window.kernel.iter().enumerate() {
        shape.insert(shape.len() - 1, taps.into());
        strides.insert(strides.len() - 1, &strides[axis + 1] * window.dilations[axis]);
        shape[axis + 1] = (&shape[axis + 1] - window.span(axis)) / window.strides[axis] + 1;
        strides[axis + 1] = &strides[axis + 1] * window.strides[axis];
    }
    graph.view(padded, Layout::new(shape, strides, offset))
}
