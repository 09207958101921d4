//! Steps that move elements.

use corten_formats::layers::{indexing, searching, shapes};
use corten_ir::{Alignment, Binary, DType, Dim, Filter, Math, PadMode, Real, Result, Rounding, Sampling, ensure};

use super::builder::{Builder, Known, Step};

pub const STEPS: &[Step] =
    &[transpose, transpose, reshape, slice, repeat, concat, pad, gather, scatter, select, resize];

fn transpose(builder: &mut Builder, x: Known) -> Result<Known> {
    let (from, to) = (builder.axis(x)?, builder.axis(x)?);
    Ok(x.moved(builder.graph.move_axis(x.value, from, to)?))
}

fn reshape(builder: &mut Builder, x: Known) -> Result<Known> {
    let axis = builder.axis(x)?;
    Ok(x.moved(match builder.choices.below(5) {
        parts @ 1.. if builder.graph.rank(x.value) < 6 => shapes::split_axis(builder.graph, x.value, axis, parts)?,
        _ => shapes::join_axes(builder.graph, x.value, axis)?,
    }))
}

fn slice(builder: &mut Builder, x: Known) -> Result<Known> {
    let (axis, step) = (builder.axis(x)?, builder.choices.pick(&[1, 1, 2, 3, -1, -2]));
    let bounds = [builder.choices.pick(&[0, 1, 2, -3]), builder.choices.pick(&[99, -1, 4, 16])].map(Dim::fixed);
    let [start, end] = if step > 0 { [&bounds[0], &bounds[1]] } else { [&bounds[1], &bounds[0]] };
    Ok(x.moved(shapes::slice(builder.graph, x.value, axis, start, end, step)?))
}

fn repeat(builder: &mut Builder, x: Known) -> Result<Known> {
    let (axis, times) = (builder.axis(x)?, builder.choices.pick(&[2, 3, 8]));
    Ok(x.moved(shapes::repeat(builder.graph, x.value, axis, times)?))
}

fn concat(builder: &mut Builder, x: Known) -> Result<Known> {
    let (axis, other) = (builder.axis(x)?, builder.operand()?);
    let parts = &[x.value, other.value, x.value][builder.choices.below(2)..];
    let value = builder.graph.concat(parts, axis)?;
    Ok(Known { value, gain: x.gain.max(other.gain), is_exact: x.is_exact && other.is_exact })
}

fn pad(builder: &mut Builder, x: Known) -> Result<Known> {
    let [zeros, halves] = [0.0, 0.5].map(|fill| PadMode::Constant(fill.into()));
    let mode =
        builder.choices.pick(&[zeros, halves, PadMode::Edge, PadMode::Reflect, PadMode::Symmetric, PadMode::Wrap]);
    let mut amount = |_| Dim::fixed(builder.choices.pick(&[0, 0, 0, 1, 1, 2, 5, -1]));
    let [before, after] = [(); 2].map(|()| Vec::from_iter((0..builder.graph.rank(x.value)).map(&mut amount)));
    Ok(x.moved(builder.graph.pad(x.value, &before, &after, mode)?))
}

/// Some positions on `axis`, from either end.
fn indices(builder: &mut Builder, x: Known, axis: usize) -> Result<corten_ir::Value> {
    let size = builder.graph.shape(x.value)[axis].clone();
    ensure!(!size.is(0), Model, "there is nothing to pick");
    let steps = builder.graph.iota(builder.choices.pick(&[1, 2, 5, 19]))?;
    builder.graph.compute((steps * 7).combine(Binary::Mod, &size * 2) - size)
}

fn gather(builder: &mut Builder, x: Known) -> Result<Known> {
    let axis = builder.axis(x)?;
    let indices = indices(builder, x, axis)?;
    Ok(x.moved(builder.graph.gather(x.value, indices, axis)?))
}

fn scatter(builder: &mut Builder, x: Known) -> Result<Known> {
    let combine = builder.choices.pick(&[None, Some(Binary::Add), Some(Binary::Max)]);
    let indices = builder.axis(x).and_then(|_| indices(builder, x, 0))?;
    let graph = &mut *builder.graph;
    let updates = graph.gather(x.value, indices, 0).and_then(|rows| graph.compute(0.25 - rows))?;
    Ok(Known::computed(graph.scatter(x.value, indices, updates, combine)?, x.gain * 20.0))
}

/// The largest elements, or a number of them that depends on the data.
fn select(builder: &mut Builder, x: Known) -> Result<Known> {
    ensure!(x.is_exact, Model, "rounding could change the order");
    let (axis, count, graph) = (builder.axis(x)?, builder.choices.below(4), &mut *builder.graph);
    if count > 0 {
        let positions = graph.top(x.value, axis, count, builder.choices.flip())?;
        return Ok(x.moved(indexing::gather_elements(graph, x.value, positions, axis)?));
    }
    let all = shapes::flat(graph, x.value)?;
    let positions =
        graph.compute(all.above(0.9).to(DType::U8)).and_then(|large| searching::true_positions(graph, large))?;
    Ok(x.moved(graph.gather(all, positions, 0)?))
}

fn resize(builder: &mut Builder, x: Known) -> Result<Known> {
    let (axis, choices) = (builder.axis(x)?, &mut builder.choices);
    let filter = choices.pick(&[Filter::Nearest(Rounding::Down), Filter::Linear, Filter::Cubic(Real(-0.75))]);
    let alignment = choices.pick(&[Alignment::Origin, Alignment::HalfPixel, Alignment::Corners]);
    let sampling = Sampling { antialias: choices.flip(), ..Sampling::new(filter, alignment) };
    let size = &builder.graph.shape(x.value)[axis] * choices.pick(&[4, 1, 3]) / 2;
    Ok(Known::computed(builder.graph.resize(x.value, &[(axis, size, sampling)])?, x.gain * 2.0))
}
