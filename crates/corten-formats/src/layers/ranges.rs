//! Evenly spaced numbers.

use corten_ir::{DType, Dim, Graph, Math, Op, Result, Term, Unary, Value, ensure};

use super::searching::{read_pinned_size, read_size};

/// `start`, `start + step` and so on, short of `limit`.
pub fn range(graph: &mut Graph, [start, limit, step]: [Value; 3]) -> Result<Value> {
    let (dtype, wide) = (graph.dtype(start), graph.dtype(start).accumulator());
    let len = if let (Some(start), Some(limit), Some(step)) =
        (whole(graph, start)?, whole(graph, limit)?, whole(graph, step)?)
    {
        let step = read_pinned_size(graph, step)?;
        ensure!(step != 0, Model, "its step is zero");
        let distance = graph.compute(limit - start).and_then(|distance| read_size(graph, distance))?;
        (distance * step.signum()).ceil_div(step.saturating_abs())
    } else {
        let steps = ((limit.to(wide) - start.to(wide)) / step.to(wide)).apply(Unary::Ceil);
        graph.compute(steps.to(DType::I64)).and_then(|steps| read_size(graph, steps))?
    };
    let steps = graph.iota(graph.guards.max(len, Dim::ZERO))?;
    graph.compute((steps.to(wide) * step.to(wide) + start.to(wide)).to(dtype))
}

/// A scalar that is a whole number by its making, as `int64`. Exporters count in floats that they cast from sizes.
fn whole(graph: &mut Graph, x: Value) -> Result<Option<Value>> {
    let source = match &graph[x].op {
        Op::Map(expr) if matches!(expr.terms(), [(Term::Input(_), _), (Term::Cast(_), _)]) => graph[x].inputs[0],
        _ => x,
    };
    let fits = |x: f64| x.fract() == 0.0 && x.abs() < 2f64.powi(53);
    let is_whole = |x: Value| !graph.dtype(x).is_float() || graph.as_scalar(x).is_some_and(|x| fits(x.float()));
    [x, source].into_iter().find(|&x| is_whole(x)).map(|x| graph.cast(x, DType::I64)).transpose()
}
