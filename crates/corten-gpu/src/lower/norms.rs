//! Takes apart norms whose rows run across memory, as those of instance and group norms do in a channels-last image.
//!
//! A team of threads on such a row would use one element of each line that it loads. Reductions and maps can be done in
//! the order of memory instead, and then the transposes around the norm cancel.

use corten_compile::{optimize, rewrite};
use corten_ir::{Binary, DType, Dim, Expr, Graph, Math, Op, Reduction, Result, Term, Unary, Value};

use super::storage::unreshaped;

/// For a smaller tensor, one slow kernel beats several quick ones.
const LEAST_ELEMENTS: i64 = 1 << 19;

/// The new graph, if there was such a norm.
pub fn split_strided_norms(graph: &Graph) -> Result<Option<Graph>> {
    if graph.values().all(|value| strided_rows(graph, value).is_none()) {
        return Ok(None);
    }
    let split = rewrite(graph, |new, _, value| match (strided_rows(new, value), &new[value].op) {
        (Some((shape, first)), &Op::Norm { centered, epsilon }) => {
            let (x, result) = (new.reshape(new[value].inputs[0], &shape)?, new.shape(value).to_vec());
            let normed = norm(new, x, first, centered, epsilon.0)?;
            new.reshape(normed, &result)
        }
        _ => Ok(value),
    })?;
    // With these transposes gone, a norm further on may turn out to run across memory too.
    let split = optimize(&split)?;
    Ok(Some(split_strided_norms(&split)?.unwrap_or(split)))
}

/// A shape in which the norm's input is one strided view, and the axis that the rows start in. That axis counts the
/// channels of a group, and may have size one.
fn strided_rows(graph: &Graph, value: Value) -> Option<(Vec<Dim>, usize)> {
    let Op::Norm { .. } = graph[value].op else { return None };
    let (layout, mut rest) =
        (graph.viewed(unreshaped(graph, graph[value].inputs[0])).1, graph.shape(value).last()?.clone());
    let innermost = layout.shape.iter().rposition(|size| !size.is(1))?;
    let is_large = graph.count(value).evaluate(graph.call_symbols()) >= LEAST_ELEMENTS;
    if layout.strides[innermost].is(1) || layout.is_broadcast() || !is_large || graph[value].is_constant {
        return None;
    }
    for (axis, size) in layout.shape.iter().enumerate().rev() {
        match rest.exact_div(size) {
            Some(fewer) if axis > 0 => rest = fewer,
            _ => {
                return Some((
                    [&layout.shape[..axis], &[size.exact_div(&rest)?, rest], &layout.shape[axis + 1..]].concat(),
                    axis + 1,
                ));
            }
        }
    }
    None
}

/// Each map converts and centres `x` for itself. A step that they shared would be stored.
fn norm(graph: &mut Graph, x: Value, first: usize, centered: bool, epsilon: f64) -> Result<Value> {
    let (dtype, shape) = (graph.dtype(x), graph.shape(x).to_vec());
    let mean_of = |graph: &mut Graph, values: Value| {
        let of_channels = graph.reduce(Reduction::Mean, values, &(first + 1..shape.len()).collect::<Vec<_>>())?;
        graph.reduce(Reduction::Mean, of_channels, &[first])
    };
    let mean = match centered {
        true => graph.cast(x, DType::F32).and_then(|wide| mean_of(graph, wide))?,
        false => graph.full(DType::F32, &[], 0.0)?,
    };
    let mut expr = Expr::default();
    let [given, centre] = [(0, dtype), (1, DType::F32)].map(|(input, dtype)| expr.push(Term::Input(input), dtype));
    let wide = expr.push(Term::Cast(given), DType::F32);
    let offset = expr.push(Term::Binary(Binary::Sub, wide, centre), DType::F32);

    let mut squared = expr.clone();
    squared.push(Term::Binary(Binary::Mul, offset, offset), DType::F32);
    let variance = graph.map(&squared, &[x, mean], &shape).and_then(|squares| mean_of(graph, squares))?;
    let scale = graph.compute(1.0 / (variance + epsilon).apply(Unary::Sqrt))?;

    let factor = expr.push(Term::Input(2), DType::F32);
    let scaled = expr.push(Term::Binary(Binary::Mul, offset, factor), DType::F32);
    expr.push(Term::Cast(scaled), dtype);
    graph.map(&expr, &[x, mean, scale], &shape)
}
