//! Norms that are not primitives.

use std::ops::Range;

use corten_ir::{Binary, DType, Dim, Formula, Graph, Math, Reduction, Result, Unary, Value, Window, ensure};

use super::shapes::flatten_from;

/// The factor and the shift, of type `wide`, that a batch norm comes to.
pub fn batch_norm_terms(
    graph: &mut Graph,
    [scale, bias]: [Formula; 2],
    [mean, variance]: [Value; 2],
    epsilon: f64,
    wide: DType,
) -> Result<[Value; 2]> {
    let factor = graph.compute(scale.to(wide) / (variance.to(wide) + epsilon).apply(Unary::Sqrt))?;
    Ok([factor, graph.compute(bias.to(wide) - mean.to(wide) * factor)?])
}

/// Normalises the axes from `first` on, taken together.
pub fn norm_from(graph: &mut Graph, x: Value, first: usize, centered: bool, epsilon: f64) -> Result<Value> {
    let (shape, rows) = (graph.shape(x).to_vec(), flatten_from(graph, x, first)?);
    let normed = graph.norm(rows, centered, epsilon)?;
    graph.reshape(normed, &shape)
}

pub fn log_softmax(graph: &mut Graph, x: Value, axis: usize) -> Result<Value> {
    let wide = graph.cast(x, graph.dtype(x).accumulator())?;
    let shifted = graph.reduce(Reduction::Max, wide, &[axis]).and_then(|peak| graph.compute(wide - peak))?;
    let total = graph.unary(Unary::Exp, shifted).and_then(|powers| graph.reduce(Reduction::Sum, powers, &[axis]))?;
    graph.compute((shifted - total.apply(Unary::Log)).to(graph.dtype(x)))
}

/// Divides by `(bias + alpha * near)^beta`, where `near` is the sum of the squares in a window of `size` along `axes`.
pub fn local_response(
    graph: &mut Graph,
    x: Value,
    axes: Range<usize>,
    size: usize,
    [bias, alpha, beta]: [f64; 3],
) -> Result<Value> {
    let (shape, wide) = (graph.shape(x).to_vec(), graph.cast(x, graph.dtype(x).accumulator())?);
    ensure!(axes.end <= shape.len() && size > 0, Model, "cannot normalise {shape:?} in a window of {size}");
    let [outer, inner] = [&shape[..axes.start], &shape[axes.end..]].map(|sizes| [sizes.iter().product()]);
    let [before, after] = [size - 1, size].map(|reach| vec![Dim::from(reach / 2); axes.len()]);
    let window = Window { before, after, ..Window::new(&vec![size; axes.len()]) };
    let squares = graph.compute(wide * wide)?;
    let squares = graph.reshape(squares, &[&outer, &shape[axes], &inner].concat())?;
    let near = graph.pool(Reduction::Sum, squares, window).and_then(|sums| graph.reshape(sums, &shape))?;
    graph.compute((wide * (near * alpha + bias).combine(Binary::Pow, -beta)).to(graph.dtype(x)))
}
