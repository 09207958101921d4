//! Finds layer norm, RMS norm and softmax where an exporter spelled them out.

use corten_ir::{Binary, Dim, Graph, Math, Op, Reduction, Result, Unary, Value, inverse_order};

use super::matching::{quotient, tensors, unary, unbroadcast, with_number};

/// `x / sqrt(mean(x²) + epsilon)`, where `x` may be `y - mean(y)`. Scale and bias stay behind as maps.
pub(super) fn find_norm(graph: &mut Graph, value: Value) -> Result<Option<Value>> {
    let Some((x, axes, epsilon)) = match_rms(graph, value) else { return Ok(None) };
    let uncentered = match_centered(graph, x, Reduction::Mean, &axes);
    let normed =
        along(graph, uncentered.unwrap_or(x), &axes, |graph, rows| graph.norm(rows, uncentered.is_some(), epsilon));
    normed.map(Some)
}

fn match_rms(graph: &Graph, value: Value) -> Option<(Value, Vec<usize>, f64)> {
    let over_root = || quotient(graph, value).and_then(|(x, root)| Some((x, unary(graph, root, Unary::Sqrt)?)));
    let times_power = || {
        let (a, b) = tensors(graph, value, Binary::Mul)?;
        [(a, b), (b, a)].into_iter().find_map(|(x, power)| {
            match with_number(graph, unbroadcast(graph, power), Binary::Pow)? {
                (variance, -0.5) => Some((x, variance)),
                _ => None,
            }
        })
    };
    let (x, variance) = over_root().or_else(times_power)?;
    let (mean, epsilon) = with_number(graph, variance, Binary::Add).unwrap_or((variance, 0.0));
    let (squares, axes) = reduced(graph, mean, Reduction::Mean)?;
    let is_square = with_number(graph, squares, Binary::Pow) == Some((x, 2.0))
        || tensors(graph, squares, Binary::Mul) == Some((x, x));
    (is_square && graph.dtype(x).is_float()).then(|| (x, axes.to_vec(), epsilon))
}

/// `exp(x - max(x)) / sum(exp(x - max(x)))`.
pub(super) fn find_softmax(graph: &mut Graph, value: Value) -> Result<Option<Value>> {
    let matched = quotient(graph, value).and_then(|(powers, total)| {
        let (_, axes) = reduced(graph, total, Reduction::Sum).filter(|&(summed, _)| summed == powers)?;
        let x = match_centered(graph, unary(graph, powers, Unary::Exp)?, Reduction::Max, axes)?;
        graph.dtype(x).is_float().then(|| (x, axes.to_vec()))
    });
    matched.map(|(x, axes)| along(graph, x, &axes, |graph, rows| graph.softmax(rows, graph.rank(rows) - 1))).transpose()
}

/// `log(sum(exp(x - max(x))))`. The peak's term is one, and rounding would lose small others beside it.
pub(super) fn find_log_sum(graph: &mut Graph, value: Value) -> Result<Option<Value>> {
    let matched = unary(graph, value, Unary::Log).and_then(|total| {
        let (powers, axes) = reduced(graph, total, Reduction::Sum)?;
        let shifted = unary(graph, powers, Unary::Exp)?;
        match_centered(graph, shifted, Reduction::Max, axes)?;
        graph.dtype(value).is_float().then(|| (shifted, axes.to_vec()))
    });
    let Some((shifted, axes)) = matched else { return Ok(None) };
    let (dtype, wide) = (graph.dtype(value), graph.dtype(value).accumulator());
    // One at the peaks and zero elsewhere. A comparison that both maps shared would be stored.
    let peaks = graph.compute(shifted.apply(Unary::Sign).to(wide) + 1.0)?;
    let others = graph.compute(shifted.equals(0.0).pick(0.0, shifted.to(wide).apply(Unary::Exp)))?;
    let (peaks, others) = (graph.reduce(Reduction::Sum, peaks, &axes)?, graph.reduce(Reduction::Sum, others, &axes)?);
    graph.compute((peaks - 1.0 + others).apply(Unary::Log1p).to(dtype)).map(Some)
}

fn reduced(graph: &Graph, value: Value, wanted: Reduction) -> Option<(Value, &[usize])> {
    match &graph[value].op {
        Op::Reduce { reduction, axes } if *reduction == wanted => Some((graph[value].inputs[0], axes)),
        _ => None,
    }
}

/// `x`, if `value` is `x - reduction(x)` over `axes`.
fn match_centered(graph: &Graph, value: Value, reduction: Reduction, axes: &[usize]) -> Option<Value> {
    let (x, center) = tensors(graph, value, Binary::Sub)?;
    (reduced(graph, unbroadcast(graph, center), reduction)? == (x, axes)).then_some(x)
}

/// Applies a row operation to `axes` of `x`, taken together.
fn along(
    graph: &mut Graph,
    x: Value,
    axes: &[usize],
    apply: impl FnOnce(&mut Graph, Value) -> Result<Value>,
) -> Result<Value> {
    let order: Vec<usize> =
        (0..graph.rank(x)).filter(|axis| !axes.contains(axis)).chain(axes.iter().copied()).collect();
    let moved = graph.transpose(x, &order)?;
    let shape = graph.shape(moved).to_vec();
    let (outer, inner) = shape.split_at(shape.len() - axes.len());
    let rows = graph.reshape(moved, &[outer, &[inner.iter().product::<Dim>()]].concat())?;
    let result = apply(graph, rows)?;
    let unflattened = graph.reshape(result, &shape)?;
    graph.transpose(unflattened, &inverse_order(&order))
}
