//! Recasts pools for the kernel, which slides over at most two axes with a channel in each lane.

use corten_ir::{DType, Dim, Expr, Graph, PadMode, Reduction, Result, Term, Value, Window};

/// With no more channels than this, most lanes would idle.
const FEW_CHANNELS: i64 = 3;
/// A map takes only so many inputs.
const MOST_SHIFTS: usize = 15;

pub(crate) fn pool(graph: &mut Graph, reduction: Reduction, image: Value, window: Window) -> Result<Value> {
    let &[rows, columns] = &window.kernel[..] else {
        return if window.kernel.len() == 1 {
            graph.pool(reduction, image, window)
        } else {
            in_planes(graph, reduction, image, window)
        };
    };
    let overlaps = window.strides == [1, 1] && window.is_padded() && graph.dtype(image) == DType::F32;
    let is_thin = graph.shape(image)[3].as_fixed().is_some_and(|channels| channels <= FEW_CHANNELS);
    if overlaps && is_thin && rows.max(columns) <= MOST_SHIFTS {
        return (0..2).try_fold(image, |image, axis| by_shifts(graph, reduction, image, &window, axis));
    }
    if !(overlaps && rows * columns >= 2 * (rows + columns) + 8) {
        return graph.pool(reduction, image, window);
    }
    // Large windows share most of their work if one axis is pooled first.
    (0..2).try_fold(image, |image, other| {
        let mut line = window.clone();
        (line.kernel[other], line.before[other], line.after[other]) = (1, Dim::ZERO, Dim::ZERO);
        graph.pool(reduction, image, line)
    })
}

/// Pools one axis, with no stride, as a map of shifted copies. That has a pixel in each lane.
fn by_shifts(graph: &mut Graph, reduction: Reduction, image: Value, window: &Window, axis: usize) -> Result<Value> {
    let along = |amounts: &[Dim]| [0, 1, 2, 3].map(|at| if at == axis + 1 { amounts[axis].clone() } else { Dim::ZERO });
    let border = PadMode::Constant(reduction.identity(DType::F32));
    let padded = graph.pad(image, &along(&window.before), &along(&window.after), border)?;
    let len = &graph.shape(padded)[axis + 1] - (window.span(axis) - 1);
    let (mut expr, mut shifted, mut total) = (Expr::default(), Vec::new(), None);
    for tap in 0..window.kernel[axis] {
        shifted.push(graph.slice(padded, axis + 1, tap * window.dilations[axis], &len, 1)?);
        let next = expr.push(Term::Input(tap), DType::F32);
        total = Some(total.map_or(next, |total| expr.push(Term::Binary(reduction.combine(), total, next), DType::F32)));
    }
    let shape = graph.shape(shifted[0]).to_vec();
    graph.map(&expr, &shifted, &shape)
}

/// Pools the first of more than two spatial axes on its own, with the others taken as channels.
fn in_planes(graph: &mut Graph, reduction: Reduction, image: Value, window: Window) -> Result<Value> {
    let shape = graph.shape(image).to_vec();
    let slices = graph.reshape(image, &[&[&shape[0] * &shape[1]], &shape[2..]].concat())?;
    let slices = pool(graph, reduction, slices, window.axes(1..window.kernel.len()))?;
    let slice = graph.shape(slices)[1..].to_vec();
    let line = graph.reshape(slices, &[shape[0].clone(), shape[1].clone(), slice.iter().product()])?;
    let pooled = graph.pool(reduction, line, window.axes(0..1))?;
    let shape = [&graph.shape(pooled)[..2], &slice].concat();
    graph.reshape(pooled, &shape)
}
