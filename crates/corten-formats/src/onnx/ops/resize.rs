//! Resizing.

use corten_ir::{Alignment, DType, Dim, Filter, Formula, Graph, Math, Real, Result, Rounding, Sampling, Value};
use corten_ir::{bail, ensure};

use super::Call;
use crate::layers::searching::read_size;
use crate::layers::shapes::{self, along_axis};

operators! {
    "Resize" => resize,
    "Upsample" => resize,
}

fn filter(op: &Call) -> Result<Filter> {
    Ok(match (op.text("mode").unwrap_or("nearest"), op.text("nearest_mode").unwrap_or("round_prefer_floor")) {
        ("linear" | "bilinear", _) => Filter::Linear,
        ("cubic", _) => Filter::Cubic(Real(op.float("cubic_coeff_a").unwrap_or(-0.75))),
        ("nearest", _) if op.opset() < 11 => Filter::Nearest(Rounding::Down),
        ("nearest", "round_prefer_floor") => Filter::Nearest(Rounding::HalfDown),
        ("nearest", "round_prefer_ceil") => Filter::Nearest(Rounding::HalfUp),
        ("nearest", "floor") => Filter::Nearest(Rounding::Down),
        ("nearest", "ceil") => Filter::Nearest(Rounding::Up),
        (mode, rounding) => bail!(Model, "there is no mode {mode:?} with nearest_mode {rounding:?}"),
    })
}

/// The alignment of each of `count` axes.
fn alignments(graph: &mut Graph, op: &Call, count: usize) -> Result<Vec<Alignment>> {
    let alignment = match op.text("coordinate_transformation_mode").unwrap_or("half_pixel") {
        _ if op.opset() < 11 => Alignment::Origin,
        "asymmetric" => Alignment::Origin,
        "half_pixel" => Alignment::HalfPixel,
        "pytorch_half_pixel" => Alignment::HalfPixelUnlessLone,
        "half_pixel_symmetric" => Alignment::Centered,
        "tf_half_pixel_for_nn" => Alignment::Middles,
        "align_corners" => Alignment::Corners,
        "tf_crop_and_resize" => {
            let region = graph.read_pinned(op.input(1)?)?.to_floats();
            ensure!(region.len() == 2 * count, Model, "the region {region:?} does not fit {count} axes");
            return Ok((0..count).map(|at| Alignment::Crop(Real(region[at]), Real(region[count + at]))).collect());
        }
        other => bail!(Model, "there is no coordinate_transformation_mode {other:?}"),
    };
    Ok(vec![alignment; count])
}

/// `floor(size * scale)`, with the product in `float32`.
fn scaled(graph: &mut Graph, size: &Dim, scale: f64) -> Result<Dim> {
    ensure!(scale > 0.0 && scale.is_finite(), Model, "the scale {scale} is not a positive number");
    // The product is exact for the usual scales, so the size stays a formula.
    if (scale * 64.0).fract() == 0.0 && scale <= 4096.0 {
        return Ok(size * (scale * 64.0) as i64 / 64);
    }
    let product = graph.compute((Formula::from(size).to(DType::F32) * scale).to(DType::I64))?;
    read_size(graph, product)
}

/// The new size of each of `sizes`, and the scale where that is not simply their ratio.
fn targets(graph: &mut Graph, op: &Call, sizes: &[Dim]) -> Result<Vec<(Dim, Option<f64>)>> {
    let Some(wanted) = op.optional(3).filter(|&wanted| !graph.is_empty(wanted)) else {
        let scales = match op.floats("scales") {
            Some(scales) => scales.iter().copied().map(f64::from).collect(),
            None => graph.read_pinned(op.input(if op.opset() < 11 { 1 } else { 2 })?)?.to_floats(),
        };
        ensure!(scales.len() == sizes.len(), Model, "scales {scales:?} do not fit sizes {sizes:?}");
        return sizes.iter().zip(scales).map(|(size, scale)| Ok((scaled(graph, size, scale)?, Some(scale)))).collect();
    };
    let wanted = graph.read_sizes(wanted)?;
    ensure!(wanted.len() == sizes.len(), Model, "sizes {wanted:?} do not fit {sizes:?}");
    let choose = match op.text("keep_aspect_ratio_policy").unwrap_or("stretch") {
        "stretch" => return Ok(wanted.into_iter().map(|size| (size, None)).collect()),
        "not_larger" => f64::min,
        "not_smaller" => f64::max,
        other => bail!(Model, "there is no keep_aspect_ratio_policy {other:?}"),
    };
    let pin = |size: &Dim| graph.guards.pin(size) as f64;
    let scale = wanted.iter().zip(sizes).map(|(wanted, size)| pin(wanted) / pin(size)).fold(f64::NAN, choose);
    Ok(sizes.iter().map(|size| (((pin(size) * scale).round() as i64).into(), Some(scale))).collect())
}

fn resize(graph: &mut Graph, op: &Call) -> Result<Value> {
    let x = op.input(0)?;
    let (shape, rank) = (graph.shape(x).to_vec(), graph.rank(x));
    let axes: Vec<usize> = match op.ints("axes") {
        Some(axes) => axes.iter().map(|&axis| shapes::axis(axis, rank)).collect::<Result<_>>()?,
        None => (0..rank).collect(),
    };
    let targets = targets(graph, op, &Vec::from_iter(axes.iter().map(|&axis| shape[axis].clone())))?;
    let alignments = alignments(graph, op, axes.len())?;
    let mut changes = Vec::new();
    for ((axis, (size, scale)), alignment) in axes.into_iter().zip(targets).zip(alignments) {
        let unmoved = !matches!(alignment, Alignment::Crop(start, end) if (start.0, end.0) != (0.0, 1.0));
        if unmoved && scale.is_none_or(|scale| scale == 1.0) && graph.guards.equal(&size, &shape[axis]) {
            continue;
        }
        let filter = match filter(op)? {
            Filter::Nearest(_) if op.opset() < 11 && scale < Some(1.0) => Filter::Nearest(Rounding::Up),
            filter => filter,
        };
        let (antialias, exclude_outside) = (op.flag("antialias"), op.flag("exclude_outside"));
        changes.push((axis, size, Sampling { filter, alignment, scale: scale.map(Real), antialias, exclude_outside }));
    }

    let mut resized = graph.resize(x, &changes)?;
    for (axis, size, sampling) in
        changes.iter().filter(|(.., sampling)| matches!(sampling.alignment, Alignment::Crop(..)))
    {
        let [inputs, outputs] = [&shape[*axis], size].map(|size| graph.guards.pin(size) as usize);
        let is_inside = |index| (0.0..=inputs as f64 - 1.0).contains(&sampling.position(index, inputs, outputs)).into();
        let inside = graph.table(DType::Bool, &[outputs], is_inside)?;
        let inside = along_axis(graph, inside, *axis, rank)?;
        resized = graph.compute(inside.pick(resized, op.float("extrapolation_value").unwrap_or(0.0)))?;
    }
    Ok(resized)
}
