//! Recasts convolutions and pools that suit no kernel as ones that do.

mod padding;
mod pools;

use corten_compile::{optimize, rewrite};
use corten_ir::{DType, Dim, Graph, Layout, Math, Op, PadMode, Result, Tensor, Value, Window, dims};

pub(crate) use self::pools::pool;
use crate::kernels::{Method, method};
use crate::simd::Simd;

pub(crate) fn recast_convolutions<S: Simd>(graph: &Graph) -> Result<Graph> {
    let mut is_changed = false;
    let recast = rewrite(graph, |graph, _, value| {
        let node = &graph[value];
        if !(matches!(node.op, Op::Conv { .. }) && node.ty.dtype == DType::F32 && graph[node.inputs[1]].is_constant) {
            return Ok(value);
        }
        let trimmed = padding::trim_window(graph, value)?.unwrap_or(value);
        let recast = recast::<S>(graph, trimmed)?.unwrap_or(trimmed);
        is_changed |= recast != value;
        Ok(recast)
    })?;
    // The new reshapes stand between each convolution and its epilogue until they have sunk.
    if is_changed { optimize(recast) } else { Ok(recast) }
}

fn recast<S: Simd>(graph: &mut Graph, conv: Value) -> Result<Option<Value>> {
    let Op::Conv { window, groups } = graph[conv].op.clone() else { return Ok(None) };
    Ok(match groups {
        1 if let Some(wide) = spread(graph, conv, &window, S::LANES)? => Some(wide),
        1 if let Some(sum) = padding::split_taps(graph, conv, &window)? => Some(sum),
        1 => stack_planes::<S>(graph, conv, &window)?,
        _ if let Some(deep) = repeat_channels(graph, conv, window.clone(), groups)? => Some(deep),
        _ => merge_groups(graph, conv, window, groups, S::LANES)?,
    })
}

/// A depthwise convolution with several filters per channel, as one with a copy of the channel for each.
fn repeat_channels(graph: &mut Graph, conv: Value, window: Window, groups: usize) -> Result<Option<Value>> {
    let (image, weights, last) = (graph[conv].inputs[0], graph[conv].inputs[1], window.kernel.len() + 1);
    let filters = graph.guards.pin(&graph.shape(conv)[last]) as usize;
    if last > 3 || !graph.shape(weights)[last - 1].is(1) || !(2..8).contains(&(filters / groups)) {
        return Ok(None);
    }
    let (mut shape, column) = (graph.shape(image).to_vec(), graph.unsqueeze(image, last + 1)?);
    let copies = graph.broadcast(column, &[&shape[..], &[(filters / groups).into()]].concat())?;
    shape[last] = filters.into();
    let repeated = graph.reshape(copies, &shape)?;
    graph.conv(repeated, weights, window, filters).map(Some)
}

/// Groups of a few filters as fewer that fill a vector, each with the weights of its members along its diagonal.
fn merge_groups(graph: &mut Graph, conv: Value, window: Window, groups: usize, lanes: usize) -> Result<Option<Value>> {
    let (image, weights) = (graph[conv].inputs[0], graph[conv].inputs[1]);
    let Some(shape) = graph.fixed_shape(weights) else { return Ok(None) };
    let (taps, &[depth, all_filters]) = shape.split_last_chunk().expect("weights have channels and filters");
    let (filters, count) = (all_filters / groups, taps.iter().product::<usize>());
    let Some(members) = (2..=lanes / filters).rfind(|&members| depth > 1 && groups.is_multiple_of(members)) else {
        return Ok(None);
    };
    let apart = graph.reshape(weights, &dims(&[count, 1, depth, groups / members, members, filters]))?;
    let identity = Tensor::from_fn(DType::Bool, &[members, 1, 1, members, 1], |at| (at % (members + 1) == 0).into())?;
    let identity = graph.constant(identity);
    let diagonal = graph.compute(identity.pick(apart, 0.0))?;
    let merged = graph.reshape(diagonal, &dims(&[taps, &[members * depth, all_filters]].concat()))?;
    graph.conv(image, merged, window, groups / members).map(Some)
}

/// A convolution of a volume as one of images whose channels are a window's planes, if Winograd then takes it.
fn stack_planes<S: Simd>(graph: &mut Graph, conv: Value, window: &Window) -> Result<Option<Value>> {
    let (volume, weights, shape) = (graph[conv].inputs[0], graph[conv].inputs[1], graph.shape(conv).to_vec());
    let &[planes, 3, 3] = &window.kernel[..] else { return Ok(None) };
    let in_depth = |amount: &Dim| [Dim::ZERO, amount.clone(), Dim::ZERO, Dim::ZERO, Dim::ZERO];
    let padded =
        graph.pad(volume, &in_depth(&window.before[0]), &in_depth(&window.after[0]), PadMode::Constant(0.0.into()))?;
    let Layout { shape: mut sizes, mut strides, offset } = Layout::dense(graph.shape(padded));
    sizes.insert(4, planes.into());
    strides.insert(4, &strides[1] * window.dilations[0]);
    (sizes[1], strides[1]) = (shape[1].clone(), &strides[1] * window.strides[0]);
    let depth = &sizes[5] * planes;
    let images = [&shape[0] * &shape[1], sizes[2].clone(), sizes[3].clone(), depth.clone()];
    let stacked =
        graph.view(padded, Layout::new(sizes, strides, offset)).and_then(|windows| graph.reshape(windows, &images))?;
    let weights = graph.move_axis(weights, 0, 2)?;
    let weights = graph.reshape(weights, &[3.into(), 3.into(), depth, shape[4].clone()])?;
    let flat = graph.conv(stacked, weights, window.axes(1..3), 1)?;
    (method::<S>(graph, flat) != Method::Product).then(|| graph.reshape(flat, &shape)).transpose()
}

/// With few filters, most lanes would idle. So each group of adjacent output pixels is made one wide pixel.
///
/// The wide filter is the plain one repeated at each pixel's shift, with zeros around it.
fn spread(graph: &mut Graph, conv: Value, window: &Window, lanes: usize) -> Result<Option<Value>> {
    let (image, weights, axis) = (graph[conv].inputs[0], graph[conv].inputs[1], window.kernel.len() - 1);
    let Some(filters) = graph.shape(conv)[axis + 2].as_fixed().map(|filters| filters as usize) else { return Ok(None) };
    let (taps, stride, width) = (window.kernel[axis], window.strides[axis], graph.shape(conv)[axis + 1].clone());
    let pixels = lanes / filters;
    let wide_taps = taps + pixels.saturating_sub(1) * stride;
    let pays = 3 * wide_taps < 2 * pixels * taps && window.dilations[axis] == 1;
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
