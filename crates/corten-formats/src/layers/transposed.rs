//! Transposed convolution as an ordinary one.
//!
//! Outputs that lie a stride apart use the same few taps. So each such phase is a small convolution of the input, and
//! all phases together are one convolution with more filters, whose result is then interleaved.

use corten_ir::{Dim, Graph, Result, Value, Window, ensure};

use super::shapes::{fit, flip, join_axes, rearrange};
use super::windows::space;

/// `image` is `[batch, space.., channels]` and `weights` are `[kernel.., channels, filters / groups]`.
///
/// The window's padding is cut from the result; negative padding extends it.
pub fn conv_transpose(
    graph: &mut Graph,
    [image, mut weights]: [Value; 2],
    bias: Option<Value>,
    window: &Window,
    groups: usize,
) -> Result<Value> {
    let (inputs, rank) = (space(graph, image, window)?, window.kernel.len());
    ensure!(graph.rank(weights) == rank + 2, Model, "weights {:?} do not fit the input", graph.shape(weights));
    let (depth, filters) = (&graph.shape(weights)[rank] / groups, graph.shape(weights)[rank + 1].clone());
    let (mut inner, mut crops) = (Window::new(&window.kernel), Vec::new());
    for (axis, input) in inputs.iter().enumerate() {
        let (stride, dilation) = (window.strides[axis], window.dilations[axis]);
        if stride == 1 {
            inner.dilations[axis] = dilation;
        } else {
            inner.kernel[axis] = window.span(axis).div_ceil(stride);
            let spaced =
                graph.unsqueeze(weights, axis + 1).and_then(|taps| fit(graph, taps, axis + 1, dilation, 0.0))?;
            weights = join_axes(graph, spaced, axis)
                .and_then(|taps| fit(graph, taps, axis, inner.kernel[axis] * stride, 0.0))?;
        }
        let len = (input - 1) * stride + window.span(axis) - &window.before[axis] - &window.after[axis];
        let reach = Dim::from(inner.span(axis) - 1);
        let skipped = graph.guards.min(&window.before[axis] / stride, &reach);
        inner.before[axis] = reach - &skipped;
        inner.after[axis] = graph.guards.max((&window.before[axis] + &len).ceil_div(stride) - input, 0);
        crops.push((&window.before[axis] - skipped * stride, len));
    }

    // [taps, phases].. × groups × depth × filters becomes taps.. × depth × [groups, phases.., filters].
    let pairs = inner.kernel.iter().zip(&window.strides).flat_map(|(&taps, &phases)| [taps.into(), phases.into()]);
    weights = graph.reshape(weights, &Vec::from_iter(pairs.chain([groups.into(), depth.clone(), filters.clone()])))?;
    weights = (0..rank).try_fold(weights, |weights, axis| flip(graph, weights, 2 * axis))?;
    let (taps, phases) = ((0..rank).map(|axis| 2 * axis), (0..rank).map(|axis| 2 * axis + 1));
    let order = Vec::from_iter(taps.chain([2 * rank + 1, 2 * rank]).chain(phases).chain([2 * rank + 2]));
    let phase_count: Dim = window.strides.iter().copied().product();
    let wide = &phase_count * groups * &filters;
    let joined = Vec::from_iter(inner.kernel.iter().map(|&taps| taps.into()).chain([depth, wide.clone()]));
    weights = graph.transpose(weights, &order).and_then(|weights| graph.reshape(weights, &joined))?;

    let mut result = graph.conv(image, weights, inner, groups)?;
    if let Some(bias) = bias {
        let bias = graph.reshape(bias, &[groups.into(), Dim::ONE, filters.clone()])?;
        let bias = graph.broadcast(bias, &[groups.into(), phase_count, filters.clone()])?;
        result = graph.reshape(bias, &[wide]).and_then(|bias| graph.compute(result + bias))?;
    }

    let coarse = graph.shape(result)[..=rank].to_vec();
    let strides = window.strides.iter().map(|&stride| Dim::from(stride));
    let split =
        Vec::from_iter(coarse.iter().cloned().chain([groups.into()]).chain(strides.clone()).chain([filters.clone()]));
    let interleaved = (1..=rank).flat_map(|axis| [axis, rank + 1 + axis]);
    let order = Vec::from_iter([0].into_iter().chain(interleaved).chain([rank + 1, 2 * rank + 2]));
    let fine = coarse.iter().zip([Dim::ONE].into_iter().chain(strides)).map(|(size, stride)| size * stride);
    result = rearrange(graph, result, &split, &order, &Vec::from_iter(fine.chain([filters * groups])))?;
    (1..).zip(crops).try_fold(result, |result, (axis, (start, len))| graph.slice(result, axis, start, len, 1))
}
