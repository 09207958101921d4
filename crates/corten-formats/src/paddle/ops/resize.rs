//! Interpolation, on a regular grid or a given one.

use corten_ir::{Alignment, Dim, Filter, Graph, Real, Result, Rounding, Sampling, Value, bail, ensure};

use super::Call;
use super::windows::on_channels_last;
use crate::layers::sampling::{self, Beyond, Interpolation};

operators! {
    "bicubic_interp bicubic_interp_v2 bilinear_interp bilinear_interp_v2 nearest_interp nearest_interp_v2"
        "X OutSize SizeTensor scale|Scale data_format|data_layout" => |graph, op| {
        on_channels_last(graph, op, op.x()?, |graph, image| interpolate(graph, op, image))
    },
    "grid_sample grid_sampler" "X Grid" => |graph, op| {
        on_channels_last(graph, op, op.x()?, |graph, image| grid_sample(graph, op, image))
    },
}

fn interpolate(graph: &mut Graph, op: &Call, image: Value) -> Result<Value> {
    ensure!(graph.rank(image) == 4, Unsupported, "interpolating a tensor of rank {}", graph.rank(image));
    let corners = op.flag("align_corners");
    let (filter, alignment) = match op.text("interp_method") {
        "nearest" => (Filter::Nearest(if corners { Rounding::HalfUp } else { Rounding::Down }), Alignment::Origin),
        "bilinear" if op.flag("align_mode") => (Filter::Linear, Alignment::Origin),
        "bilinear" => (Filter::Linear, Alignment::HalfPixel),
        "bicubic" => (Filter::Cubic(Real(-0.75)), Alignment::HalfPixel),
        other => bail!(Unsupported, "interpolation by {other:?}"),
    };
    let sampling = Sampling::new(filter, if corners { Alignment::Corners } else { alignment });
    let given = [op.sizes(graph, "SizeTensor")?, op.sizes(graph, "OutSize")?].concat();
    let scales = match op.optional("scale")? {
        Some(scales) => graph.read_pinned(scales)?.to_floats(),
        None => op.numbers("scale").iter().map(|scale| scale.float()).collect(),
    };
    let mut changes = Vec::new();
    for (number, name) in ["out_h", "out_w"].into_iter().enumerate() {
        let own = graph.shape(image)[number + 1].clone();
        let (size, scale) = match (given.get(number), scales.get(number).or(scales.first())) {
            (Some(size), _) => (size.clone(), None),
            (None, Some(&scale @ 1.0..1e6)) if scale.fract() == 0.0 => (own * scale as i64, None),
            (None, Some(&scale)) if scale > 0.0 => {
                (Dim::fixed((graph.guards.pin(&own) as f32 * scale as f32) as i64), Some(Real(scale)))
            }
            (None, _) => (op.int(graph, name, -1)?.into(), None),
        };
        // Paddle puts no distance between outputs when there is only one.
        let scale = if graph.guards.equal(&size, 1) { Some(Real(f64::INFINITY)) } else { scale };
        changes.push((number + 1, size, Sampling { scale: scale.filter(|_| !corners), ..sampling }));
    }
    graph.resize(image, &changes)
}

fn grid_sample(graph: &mut Graph, op: &Call, image: Value) -> Result<Value> {
    let corners = op.float("align_corners", 1.0) != 0.0;
    let mode = if op.text("mode") == "nearest" { Interpolation::Nearest } else { Interpolation::Linear };
    sampling::grid_sample(
        graph,
        [image, op.input("Grid")?],
        mode,
        Beyond::named(op.text("padding_mode"), corners)?,
        corners,
    )
}
