//! Takes apart norms whose rows run across memory, as those of instance and group norms do in a channels-last image.
//!
//! A kernel on such a row would use one element of each line that it loads. Reductions and maps can be done in the order
//! of memory instead, and then the transposes around the norm cancel.

use corten_ir::{Binary, DType, Dim, Expr, Graph, Math, Op, Reduction, Result, Term, Unary, Value};

use super::{optimize, rewrite, unreshaped};

/// With some transposes gone, a norm further on may turn out to run across memory too.
const MOST_ROUNDS: usize = 8;

/// The new graph, if there was such a norm of at least so many `elements`.
pub fn split_strided_norms(graph: &Graph, elements: i64) -> Result<Option<Graph>> {
    let find = |graph: &Graph, value: Value| {
        let &Op::Norm { centered, epsilon } = &graph[value].op else { return None };
        let is_large = graph.count(value).evaluate(graph.call_symbols()) >= elements;
        Some((Groups::of(graph, value).filter(|_| is_large)?, centered, epsilon.0))
    };
    let mut split = None;
    for _ in 0..MOST_ROUNDS {
        let graph = split.as_ref().unwrap_or(graph);
        let needed = graph.needed_by(graph.results());
        if graph.values().all(|value| !needed[value.index()] || find(graph, value).is_none()) {
            break;
        }
        split = Some(optimize(rewrite(graph, |new, _, value| {
            let Some((groups, centered, epsilon)) = find(new, value) else { return Ok(value) };
            let result = new.shape(value).to_vec();
            groups.norm(new, centered, epsilon).and_then(|normed| new.reshape(normed, &result))
        })?)?);
    }
    Ok(split)
}

/// A norm's input as one strided view. Each row is `size` positions of the axis `channels`, and all of the later axes.
struct Groups {
    x: Value,
    channels: usize,
    count: Dim,
    size: Dim,
}

impl Groups {
    fn of(graph: &Graph, norm: Value) -> Option<Self> {
        let (x, mut size) = (unreshaped(graph, graph[norm].inputs[0]), graph.shape(norm).last()?.clone());
        let layout = graph.viewed(x).1;
        let innermost = layout.shape.iter().rposition(|size| !size.is(1))?;
        if layout.strides[innermost].is(1) || layout.is_broadcast() || graph[norm].is_constant {
            return None;
        }
        for (channels, len) in layout.shape.iter().enumerate().rev() {
            match size.exact_div(len) {
                Some(fewer) if channels > 0 && !(fewer.is(1) && layout.strides[channels].is(1)) => size = fewer,
                _ => return Some(Self { x, channels, count: len.exact_div(&size)?, size }),
            }
        }
        None
    }

    /// The mean of each group of `values`, for each of its channels.
    fn mean(&self, graph: &mut Graph, values: Value) -> Result<Value> {
        let later = Vec::from_iter(self.channels + 1..graph.rank(values));
        let of_channels = graph.reduce(Reduction::Mean, values, &later)?;
        let shape = graph.shape(of_channels).to_vec();
        let grouped = [&shape[..self.channels], &[self.count.clone(), self.size.clone()]].concat();
        let apart = graph.reshape(of_channels, &grouped)?;
        let of_groups = graph.reduce(Reduction::Mean, apart, &[self.channels + 1])?;
        graph.broadcast(of_groups, &grouped).and_then(|repeated| graph.reshape(repeated, &shape))
    }

    /// Each map converts and centres `x` for itself. A step that they shared would be stored.
    fn norm(&self, graph: &mut Graph, centered: bool, epsilon: f64) -> Result<Value> {
        let (x, dtype, shape) = (self.x, graph.dtype(self.x), graph.shape(self.x).to_vec());
        let wide = dtype.accumulator();
        let mean = match centered {
            true => graph.cast(x, wide).and_then(|x| self.mean(graph, x))?,
            false => graph.full(wide, &[], 0.0)?,
        };
        let convert =
            |expr: &mut Expr, term, to: DType| if dtype == wide { term } else { expr.push(Term::Cast(term), to) };
        let mut expr = Expr::default();
        let [given, centre] = [(0, dtype), (1, wide)].map(|(input, dtype)| expr.push(Term::Input(input), dtype));
        let widened = convert(&mut expr, given, wide);
        let offset = expr.push(Term::Binary(Binary::Sub, widened, centre), wide);

        let mut squared = expr.clone();
        squared.push(Term::Binary(Binary::Mul, offset, offset), wide);
        let variance = graph.map(&squared, &[x, mean], &shape).and_then(|squares| self.mean(graph, squares))?;
        let scale = graph.compute(1.0 / (variance + epsilon).apply(Unary::Sqrt))?;

        let factor = expr.push(Term::Input(2), wide);
        let scaled = expr.push(Term::Binary(Binary::Mul, offset, factor), wide);
        convert(&mut expr, scaled, dtype);
        graph.map(&expr, &[x, mean, scale], &shape)
    }
}
