//! Operators that read an image where their inputs say: grids, regions and boxes.

use corten_ir::{DType, Dim, Formula, Graph, Math, Reduction, Result, Unary, Value, bail, ensure};

use super::Call;
use super::convolutions::kernel_of;
use super::windows::window;
use crate::layers::indexing::{coordinates, resolved};
use crate::layers::sampling::{self, Beyond, Interpolation, weighted_pixels};
use crate::layers::searching::{read_size, true_positions, unravel};
use crate::layers::shapes::{self, along_axis, flat, pick, sizes, stack};
use crate::layers::windows::{channels_first, channels_last};

operators! {
    "AffineGrid" => affine_grid,
    "DeformConv" => deform_conv,
    "GridSample" => grid_sample,
    "MaxRoiPool" => max_roi_pool,
    "NonMaxSuppression" => non_max_suppression,
    "RoiAlign" => roi_align,
}

fn affine_grid(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (theta, size) = (op.input(0)?, graph.read_sizes(op.input(1)?)?);
    let ([batch, _, space @ ..], dtype) = (&size[..], graph.dtype(theta)) else {
        bail!(Model, "{size:?} is no image's size")
    };
    let mut points = Vec::new();
    for (axis, len) in space.iter().enumerate().rev() {
        let doubled = coordinates(graph, space, axis)?.to(dtype.accumulator()) * 2.0;
        let centered =
            if op.flag("align_corners") { doubled / graph.guards.max(len - 1, 1) } else { (doubled + 1.0) / len };
        points.push(graph.compute((centered - 1.0).to(dtype)).and_then(|along| graph.broadcast(along, space))?);
    }
    points.push(graph.full(dtype, space, 1.0)?);
    let points = stack(graph, &points, space.len())?;
    let points = graph.reshape(points, &[space.iter().product(), (space.len() + 1).into()])?;
    let moved = shapes::transpose_matrices(graph, theta).and_then(|theta| graph.matmul(points, theta))?;
    graph.reshape(moved, &[std::slice::from_ref(batch), space, &[space.len().into()]].concat())
}

fn grid_sample(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (image, grid) = (channels_last(graph, op.input(0)?)?, op.input(1)?);
    let mode = match op.text("mode").unwrap_or("linear") {
        "nearest" => Interpolation::Nearest,
        "linear" | "bilinear" => Interpolation::Linear,
        "cubic" | "bicubic" => Interpolation::Cubic,
        other => bail!(Model, "there is no mode {other:?}"),
    };
    let corners = op.flag("align_corners");
    let beyond = Beyond::named(op.text("padding_mode").unwrap_or("zeros"), corners)?;
    sampling::grid_sample(graph, [image, grid], mode, beyond, corners)
        .and_then(|samples| channels_first(graph, samples))
}

/// Samples each tap where its offset says, then multiplies the samples by the weights.
fn deform_conv(graph: &mut Graph, op: &Call) -> Result<Value> {
    let [x, weights, offsets] = op.inputs()?;
    let image = channels_last(graph, x)?;
    let window = window(graph, op, image, &kernel_of(graph, weights))?;
    let (rank, sets, groups) = (window.kernel.len(), op.int("offset_group").unwrap_or(1), op.int("group").unwrap_or(1));
    let fits = rank > 0 && graph.rank(offsets) == rank + 2;
    ensure!(fits, Model, "the offsets {:?} do not fit the input", graph.shape(offsets));
    let (batch, space, kernel) =
        (graph.shape(x)[0].clone(), graph.shape(offsets)[2..].to_vec(), corten_ir::dims(&window.kernel));

    // Each set of channels that shares offsets becomes an image of its own.
    let images = shapes::split_axis(graph, x, 1, sets).and_then(|x| shapes::join_axes(graph, x, 0))?;
    let shape = [&[&batch * sets], &kernel[..], &space].concat();
    let offsets = graph.reshape(offsets, &[&shape[..=rank], &[rank.into()], &space].concat())?;
    let mut positions = Vec::new();
    for axis in 0..rank {
        let tap = coordinates(graph, &shape, 1 + axis)? * window.dilations[axis] as i64;
        let regular =
            coordinates(graph, &shape, 1 + rank + axis)? * window.strides[axis] as i64 + tap - &window.before[axis];
        let (offset, wide) = (pick(graph, offsets, rank + 1, axis)?, graph.dtype(offsets).accumulator());
        positions.push(graph.compute(regular.to(wide) + offset.to(wide))?);
    }
    let images = channels_last(graph, images)?;
    let samples = sampling::sample(graph, images, &positions, Interpolation::Linear, Beyond::Zeros)?;
    let mut samples = channels_first(graph, samples)?;
    if let Some(mask) = op.optional(4) {
        let mask = graph.reshape(mask, &shape).and_then(|mask| graph.unsqueeze(mask, 1))?;
        samples = graph.compute(samples * mask)?;
    }

    let filters = graph.shape(weights)[0].clone();
    let weights =
        shapes::flatten_from(graph, weights, 1).and_then(|weights| shapes::split_axis(graph, weights, 0, groups))?;
    let columns = [batch.clone(), groups.into(), graph.shape(weights)[2].clone(), space.iter().product()];
    let product = graph.reshape(samples, &columns).and_then(|columns| graph.matmul(weights, columns))?;
    let product = graph.reshape(product, &[&[batch, filters], &space[..]].concat())?;
    let bias = op.optional(3).map(|bias| along_axis(graph, bias, 1, rank + 2)).transpose()?;
    bias.map_or(Ok(product), |bias| graph.compute(product + bias))
}

/// Regions are read as `[regions, rows, samples per row, columns, samples per column]`.
const REGION_RANK: usize = 5;

/// A column of the regions' table, ready to broadcast.
fn column(graph: &mut Graph, regions: Value, number: usize) -> Result<Value> {
    let column = pick(graph, regions, 1, number)?;
    graph.cast(column, graph.dtype(column).accumulator()).and_then(|column| along_axis(graph, column, 0, REGION_RANK))
}

/// `0, 1, ..` along one of a region's axes.
fn steps(graph: &mut Graph, axis: usize, len: impl Into<Dim>, dtype: DType) -> Result<Value> {
    let steps = graph.iota(len).and_then(|steps| graph.cast(steps, dtype))?;
    along_axis(graph, steps, axis, REGION_RANK)
}

/// The largest of `counts`, and at least one.
fn most(graph: &mut Graph, counts: Value) -> Result<Dim> {
    let most = flat(graph, counts).and_then(|counts| graph.reduce(Reduction::Max, counts, &[0]))?;
    graph.compute(most.at_least(1.0).to(DType::I64)).and_then(|most| read_size(graph, most))
}

/// Folds each bin's samples, giving `[regions, channels, rows, columns]`.
fn fold_bins(graph: &mut Graph, reduction: Reduction, samples: Value) -> Result<Value> {
    let folded = graph.reduce(reduction, samples, &[2, 4])?;
    graph.squeeze(folded, &[2, 4]).and_then(|folded| channels_first(graph, folded))
}

fn roi_align(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (image, regions) = (channels_last(graph, op.input(0)?)?, op.input(1)?);
    let ([images, height, width, _], dtype) = (sizes(graph, image)?, graph.dtype(image));
    let centered =
        op.opset() >= 16 && !op.is_other("coordinate_transformation_mode", ["half_pixel", "output_half_pixel"])?;
    let (scale, takes_max) = (op.float("spatial_scale").unwrap_or(1.0), op.is_other("mode", ["avg", "max"])?);
    let mut axes = Vec::new();
    for (axis, size, name) in [(0, height, "output_height"), (1, width, "output_width")] {
        let edge = |x: Value| x * scale - if centered { 0.5 } else { 0.0 };
        let (start, end) = (edge(column(graph, regions, 1 - axis)?), edge(column(graph, regions, 3 - axis)?));
        let (len, bins) = (end - start.clone(), op.int(name).unwrap_or(1));
        let bin = graph.compute(if centered { len } else { len.at_least(1.0) } / bins)?;
        let wide = graph.dtype(bin);
        let count = match op.int("sampling_ratio") {
            Some(count @ 1..) => graph.scalar(wide, count)?,
            _ => graph.unary(Unary::Ceil, bin)?,
        };
        // Regions differ in their number of samples, so the spare ones repeat the last, or weigh nothing.
        let samples = most(graph, count).and_then(|most| steps(graph, 2 + 2 * axis, most, wide))?;
        let within = (samples.at_most(count - 1.0) + 0.5) * bin / count;
        let position =
            steps(graph, 1 + 2 * axis, bins, wide).and_then(|bins| graph.compute(start + bins * bin + within))?;
        let inside = !position.below(-1.0) & !position.above(&size);
        let share = match takes_max {
            true => (inside & count.above(0.0)).to(wide),
            false => (inside & samples.below(count)).pick(1.0 / count, 0.0),
        };
        let position = graph.compute(Beyond::Border.fold(position, &size))?;
        let taps = sampling::taps(graph, position, &size, Interpolation::Linear, Beyond::Border)?;
        let weigh = |(pixel, weight): (Value, Value)| Ok((pixel, graph.compute(weight * share.clone())?));
        axes.push(taps.into_iter().map(weigh).collect::<Result<_>>()?);
    }
    let batch = resolved(graph, op.input(2)?, &images).and_then(|batch| along_axis(graph, batch, 0, REGION_RANK))?;
    let pixels = weighted_pixels(graph, image, batch, &axes)?;
    let reduction = if takes_max { Reduction::Max } else { Reduction::Sum };
    let samples = pixels
        .into_iter()
        .fold(Formula::from(reduction.identity(dtype)), |all, pixel| all.combine(reduction.combine(), pixel));
    graph.compute(samples).and_then(|samples| fold_bins(graph, reduction, samples))
}

fn max_roi_pool(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (image, regions) = (channels_last(graph, op.input(0)?)?, op.input(1)?);
    let ([images, height, width, _], scale) = (sizes(graph, image)?, op.float("spatial_scale").unwrap_or(1.0));
    let &[rows, columns] = op.required("pooled_shape", Call::ints)? else {
        bail!(Model, "pooled_shape is not two sizes")
    };
    let mut axes = Vec::new();
    for (axis, size, bins) in [(0, height, rows), (1, width, columns)] {
        let edge = |x: Value| ((x * scale).apply(Unary::Abs) + 0.5).apply(Unary::Floor) * x.apply(Unary::Sign);
        let (start, end) = (edge(column(graph, regions, 2 - axis)?), edge(column(graph, regions, 4 - axis)?));
        let bin = graph.compute((end - start.clone() + 1.0).at_least(1.0) / bins)?;
        let (wide, clamp) = (graph.dtype(bin), |x: Formula| (x + start.clone()).at_least(0.0).at_most(&size));
        let bins = steps(graph, 1 + 2 * axis, bins, wide)?;
        let first = graph.compute(clamp((bins * bin).apply(Unary::Floor)))?;
        let count = graph.compute(clamp(((bins + 1.0) * bin).apply(Unary::Ceil)) - first)?;
        let samples = most(graph, count).and_then(|most| steps(graph, 2 + 2 * axis, most, wide))?;
        let pixel = graph.compute(count.above(0.0).pick(first + samples.at_most(count - 1.0), 0.0))?;
        axes.push(vec![(pixel, graph.compute(count.above(0.0).to(wide))?)]);
    }
    let batch = column(graph, regions, 0).and_then(|batch| graph.cast(batch, DType::I64))?;
    let batch = resolved(graph, batch, &images)?;
    let pixels = weighted_pixels(graph, image, batch, &axes)?;
    fold_bins(graph, Reduction::Max, pixels[0])
}

fn non_max_suppression(graph: &mut Graph, op: &Call) -> Result<Value> {
    let [mut boxes, scores] = op.inputs()?;
    if op.flag("center_point_box") {
        let (center, size) = (graph.slice(boxes, 2, 0, 2, 1)?, graph.slice(boxes, 2, 2, 2, 1)?);
        let corners = [graph.compute(center - size / 2.0)?, graph.compute(center + size / 2.0)?];
        boxes = graph.concat(&corners, 2)?;
    }
    let most = op.optional(2).map_or(Ok(Dim::ZERO), |most| read_size(graph, most))?;
    let overlap = graph.compute(op.input_or(3, 0.0).to(DType::F32))?;
    let least_score = graph.compute(op.input_or(4, f64::NEG_INFINITY).to(DType::F32))?;
    let kept = graph.suppress([boxes, scores, overlap, least_score], most)?;

    let (shape, found) = (graph.shape(kept).to_vec(), graph.compute(kept.above(-1))?);
    let positions = true_positions(graph, found)?;
    let mut columns = unravel(graph, positions, &shape)?;
    columns[2] = flat(graph, kept).and_then(|kept| graph.gather(kept, positions, 0))?;
    stack(graph, &columns, 1)
}
