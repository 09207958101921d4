//! Reductions.

use corten_ir::{Binary, DType, Graph, Math, Reduction, Result, Unary, Value};

use super::Call;
use crate::layers::searching::read_pinned_size;
use crate::layers::{running, shapes};

operators! {
    "CumProd" => cumulative(Reduction::Product),
    "CumSum" => cumulative(Reduction::Sum),
    "LogCumSumExp" => log_cum_sum_exp,
    "ReduceL1" => over_axes(|graph, x, axes| lp_norm(graph, x, 1.0, |graph, x| graph.reduce(Reduction::Sum, x, axes))),
    "ReduceL2" => over_axes(|graph, x, axes| lp_norm(graph, x, 2.0, |graph, x| graph.reduce(Reduction::Sum, x, axes))),
    "ReduceLogSum" => over_axes(log_sum),
    "ReduceLogSumExp" => over_axes(log_sum_exp),
    "ReduceMax" => plain(Reduction::Max),
    "ReduceMean" => plain(Reduction::Mean),
    "ReduceMin" => plain(Reduction::Min),
    "ReduceProd" => plain(Reduction::Product),
    "ReduceSum" => plain(Reduction::Sum),
    "ReduceSumSquare" => over_axes(sum_square),
}

fn plain(reduction: Reduction) -> impl Fn(&mut Graph, &Call) -> Result<Value> {
    over_axes(move |graph, x, axes| graph.reduce(reduction, x, axes))
}

/// The operator that applies `reduce` to the axes that it names, and drops them unless told to keep them.
fn over_axes(
    reduce: impl Fn(&mut Graph, Value, &[usize]) -> Result<Value>,
) -> impl Fn(&mut Graph, &Call) -> Result<Value> {
    move |graph, op| {
        let x = op.input(0)?;
        let mut axes = op.axes(graph, 1, graph.rank(x))?.unwrap_or_default();
        if axes.is_empty() && !op.flag("noop_with_empty_axes") {
            axes.extend(0..graph.rank(x));
        }
        let reduced = reduce(graph, x, &axes)?;
        if op.int("keepdims") == Some(0) { graph.squeeze(reduced, &axes) } else { Ok(reduced) }
    }
}

/// `x` in a type that can hold its powers, roots and logarithms.
fn real(graph: &mut Graph, x: Value) -> Result<Value> {
    graph.cast(x, if graph.dtype(x).is_float() { graph.dtype(x).accumulator() } else { DType::F64 })
}

/// The `p`th root of what `sum` makes of the magnitudes to the power `p`.
pub(super) fn lp_norm(
    graph: &mut Graph,
    x: Value,
    p: f64,
    sum: impl Fn(&mut Graph, Value) -> Result<Value>,
) -> Result<Value> {
    let wide = if p == 1.0 { x } else { real(graph, x)? };
    let powers = graph.compute(if p == 2.0 { wide * wide } else { wide.apply(Unary::Abs).combine(Binary::Pow, p) })?;
    sum(graph, powers).and_then(|sum| graph.compute(sum.combine(Binary::Pow, p.recip()).to(graph.dtype(x))))
}

fn sum_square(graph: &mut Graph, x: Value, axes: &[usize]) -> Result<Value> {
    let (dtype, wide) = (graph.dtype(x), graph.dtype(x).accumulator());
    let sum = graph.compute(x.to(wide) * x.to(wide)).and_then(|squares| graph.reduce(Reduction::Sum, squares, axes))?;
    graph.cast(sum, dtype)
}

fn log_sum(graph: &mut Graph, x: Value, axes: &[usize]) -> Result<Value> {
    let sum = real(graph, x).and_then(|x| graph.reduce(Reduction::Sum, x, axes))?;
    graph.compute(sum.apply(Unary::Log).to(graph.dtype(x)))
}

fn log_sum_exp(graph: &mut Graph, x: Value, axes: &[usize]) -> Result<Value> {
    let wide = real(graph, x)?;
    let peak = graph.reduce(Reduction::Max, wide, axes)?;
    let shift = graph.compute(peak.apply(Unary::Abs).below(f64::INFINITY).pick(peak, 0.0))?;
    let rest = graph.compute((wide - shift).apply(Unary::Exp)).and_then(|powers| log_sum(graph, powers, axes))?;
    graph.compute((rest + shift).to(graph.dtype(x)))
}

fn cumulative(reduction: Reduction) -> impl Fn(&mut Graph, &Call) -> Result<Value> {
    move |graph, op| {
        let (x, axis) = (op.input(0)?, read_pinned_size(graph, op.input(1)?)?);
        let axis = shapes::axis(axis, graph.rank(x))?;
        running::totals(graph, reduction, x, axis, ["exclusive", "reverse"].map(|name| op.flag(name)))
    }
}

/// Each round doubles how far back an element has looked.
fn log_cum_sum_exp(graph: &mut Graph, op: &Call) -> Result<Value> {
    let x = op.input(0)?;
    let (axis, mut totals, mut reach) = (op.axis(0, graph.rank(x))?, real(graph, x)?, 1);
    while graph.guards.less(reach, &graph.shape(x)[axis]) {
        let earlier = running::delayed(graph, totals, axis, reach, f64::NEG_INFINITY)?;
        // Equal infinities have no difference.
        let gap = totals.equals(earlier).pick(0.0, -(totals - earlier).apply(Unary::Abs));
        totals = graph.compute(totals.at_least(earlier) + gap.apply(Unary::Exp).apply(Unary::Log1p))?;
        reach *= 2;
    }
    graph.cast(totals, graph.dtype(x))
}
