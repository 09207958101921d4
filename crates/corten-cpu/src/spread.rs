//! Gives a convolution with few filters enough to fill its vectors, by computing neighbouring pixels as channels.

use corten_ir::{Dim, Graph, Layout, PadMode, Result, Value, Window};

/// `conv` with each group of adjacent output pixels made one wide pixel, if that takes fewer vector operations.
///
/// The wide filter is the plain one repeated at each pixel's shift, with zeros around it.
pub(crate) fn spread(graph: &mut Graph, conv: Value, window: &Window, lanes: usize) -> Result<Option<Value>> {
    let (image, weights, axis) = (graph[conv].inputs[0], graph[conv].inputs[1], window.kernel.len() - 1);
    let Some(filters) = graph.shape(conv)[axis + 2].as_fixed().map(|filters| filters as usize) else { return Ok(None) };
    let (taps, stride, width) = (window.kernel[axis], window.strides[axis], graph.shape(conv)[axis + 1].clone());
    let pixels = lanes / filters;
    let wide_taps = taps + pixels.saturating_sub(1) * stride;
    let pays = 3 * wide_taps < 2 * pixels * taps && window.dilations[axis] == 1 && graph[weights].is_constant;
    if !pays || graph.guards.less(&width, 4 * pixels) {
        return Ok(None);
    }

    let along =
        |amount: usize| (0..axis + 3).map(|at| Dim::from(if at == axis { amount } else { 0 })).collect::<Vec<_>>();
    let shifted = (0..pixels).map(|pixel| {
        graph.pad(weights, &along(pixel * stride), &along((pixels - 1 - pixel) * stride), PadMode::Constant(0.0.into()))
    });
    let shifted = shifted.collect::<Result<Vec<_>>>()?;
    let wide_weights = graph.concat(&shifted, axis + 2)?;

    let mut wide = window.clone();
    (wide.kernel[axis], wide.strides[axis]) = (wide_taps, pixels * stride);
    wide.after[axis] = &window.after[axis] + (pixels - 1) * stride;
    let grouped = graph.conv(image, wide_weights, wide, 1)?;
    let mut ungrouped = graph.shape(conv).to_vec();
    ungrouped[axis + 1] = &graph.shape(grouped)[axis + 1] * pixels;
    let layout = Layout { shape: graph.shape(conv).to_vec(), ..Layout::dense(&ungrouped) };
    graph.view(grouped, layout).map(Some)
}
