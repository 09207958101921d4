//! Finds `softmax(scale * q·kᵀ + bias)·v`, wherever the exporter put the scale, the masks and the reshapes.

use corten_ir::{Binary, Dim, Graph, Layout, Op, Result, Scalar, Term, Unary, Value};

use super::matching::{Operand, scaled, single, tensors, unary};

/// Something done to the scores between the product and the softmax.
enum Adjustment {
    Scale(f64),
    Add(Value),
    /// Scores where the condition equals `masked_if` become a number so low that it would swallow any score.
    Mask {
        condition: Value,
        masked_if: bool,
        fill: f64,
    },
}

/// Adding this much to a `float32` score gives the same as replacing it.
const SWALLOWS_SCORES: f64 = -1e30;
const MOST_ADJUSTMENTS: usize = 6;

/// Replaces the second product of an attention.
pub(super) fn find(graph: &mut Graph, value: Value) -> Result<Option<Value>> {
    let (Op::MatMul, &[weights, v]) = (&graph[value].op, &graph[value].inputs[..]) else { return Ok(None) };
    let weights = under_batch_reshape(graph, weights);
    let guarded = without_nan_guard(graph, weights);
    let softmax = guarded.map_or(weights, |weights| under_batch_reshape(graph, weights));
    let Op::Softmax = graph[softmax].op else { return Ok(None) };
    let Some((product, adjustments)) = match_scores(graph, graph[softmax].inputs[0], MOST_ADJUSTMENTS) else {
        return Ok(None);
    };

    // Exporters may fold batch and heads into one axis for the products only; the widest shape tells them apart.
    let widest = [product, softmax, value].into_iter().max_by_key(|&value| graph.rank(value)).unwrap_or(value);
    let leading = &graph.shape(widest)[..graph.rank(widest) - 2];
    let (batch, heads): (Dim, Dim) = (leading.iter().take(1).product(), leading.iter().skip(1).product());
    let (batch, heads) = if leading.len() == 1 { (heads, batch) } else { (batch, heads) };
    let per_head = |graph: &mut Graph, x: Value| {
        let matrix = graph.shape(x)[graph.rank(x) - 2..].to_vec();
        graph.reshape(x, &[&[batch.clone(), heads.clone()], &matrix[..]].concat())
    };

    let (q, q_scale) = unscaled(graph, graph[product].inputs[0])?;
    let (k, k_scale) = unscaled(graph, graph[product].inputs[1])?;
    let (dtype, mut scale, mut bias) = (graph.dtype(value), q_scale * k_scale, None);
    for adjustment in adjustments {
        let term = match adjustment {
            Adjustment::Scale(factor) => {
                scale *= factor;
                bias = bias.map(|bias| graph.binary_scalar(Binary::Mul, bias, factor)).transpose()?;
                continue;
            }
            Adjustment::Add(term) => term,
            Adjustment::Mask { condition, masked_if, fill } => {
                let condition = per_head(graph, condition)?;
                let (fill, rest) =
                    (graph.scalar(dtype, fill)?, bias.take().map_or_else(|| graph.scalar(dtype, 0.0), Ok)?);
                if masked_if { graph.select(condition, fill, rest)? } else { graph.select(condition, rest, fill)? }
            }
        };
        let term = per_head(graph, term)?;
        bias = Some(bias.map_or(Ok(term), |bias| graph.binary(Binary::Add, bias, term))?);
    }
    let bias = bias.filter(|&bias| !is_all_zero(graph, bias));

    let mut operands = [q, k, v];
    for (operand, order) in operands.iter_mut().zip([[0, 2, 1, 3], [0, 3, 1, 2], [0, 2, 1, 3]]) {
        let split = per_head(graph, *operand)?;
        *operand = graph.transpose(split, &order)?;
    }
    let attended =
        share_heads(graph, operands).and_then(|operands| graph.attention(operands, bias, scale, guarded.is_some()))?;
    let heads_first = graph.transpose(attended, &[0, 2, 1, 3])?;
    let shape = graph.shape(value).to_vec();
    graph.reshape(heads_first, &shape).map(Some)
}

/// Looks through a reshape that keeps the last two axes.
fn under_batch_reshape(graph: &Graph, value: Value) -> Value {
    let (root, layout) = graph.viewed(value);
    let same_matrices = graph.shape(root).last_chunk::<2>().is_some_and(|matrix| layout.shape.ends_with(matrix));
    if same_matrices && layout.is_contiguous() && graph.count(root) == graph.count(value) { root } else { value }
}

/// `weights`, if `value` is `weights` with each NaN made zero.
fn without_nan_guard(graph: &Graph, value: Value) -> Option<Value> {
    let (Term::Select(..), operands) = single(graph, value)? else { return None };
    let [Operand::Tensor(is_nan), Operand::Number(0.0), Operand::Tensor(weights)] = operands[..] else { return None };
    (tensors(graph, unary(graph, is_nan, Unary::Not)?, Binary::Equal)? == (weights, weights)).then_some(weights)
}

/// The product under `scores`, and what is done to it, in order.
fn match_scores(graph: &Graph, scores: Value, budget: usize) -> Option<(Value, Vec<Adjustment>)> {
    let scores = under_batch_reshape(graph, scores);
    if let Op::MatMul = graph[scores].op {
        return Some((scores, Vec::new()));
    }
    let after = |earlier: Value, adjustment: Adjustment| {
        let (product, mut adjustments) = match_scores(graph, earlier, budget.checked_sub(1)?)?;
        adjustments.push(adjustment);
        Some((product, adjustments))
    };
    if let Some((earlier, factor)) = scaled(graph, scores) {
        return after(earlier, Adjustment::Scale(factor));
    }
    if let Some((a, b)) = tensors(graph, scores, Binary::Add) {
        return after(a, Adjustment::Add(b)).or_else(|| after(b, Adjustment::Add(a)));
    }
    let (Term::Select(..), operands) = single(graph, scores)? else { return None };
    let (condition, masked_if, fill, earlier) = match operands[..] {
        [Operand::Tensor(condition), Operand::Number(fill), Operand::Tensor(earlier)] => {
            (condition, true, fill, earlier)
        }
        [Operand::Tensor(condition), Operand::Tensor(earlier), Operand::Number(fill)] => {
            (condition, false, fill, earlier)
        }
        _ => return None,
    };
    after(earlier, Adjustment::Mask { condition, masked_if, fill }).filter(|_| fill <= SWALLOWS_SCORES)
}

/// `value` without a constant factor, which may lie under views, and that factor.
fn unscaled(graph: &mut Graph, value: Value) -> Result<(Value, f64)> {
    let (root, layout) = graph.viewed(value);
    if root == value {
        return Ok(scaled(graph, value).unwrap_or((value, 1.0)));
    }
    let (plain, factor) = unscaled(graph, root)?;
    Ok((graph.view(plain, layout)?, factor))
}

fn is_all_zero(graph: &Graph, bias: Value) -> bool {
    let root = graph.root(bias);
    // Folding is slow, and nearly every bias has something where the first query meets the last key.
    let corner = graph.fixed_shape(root).and_then(|shape| shape.last()?.checked_sub(1)).unwrap_or(0);
    graph[root].is_constant
        && !graph.element(root, corner).is_some_and(Scalar::is_true)
        && graph.fold(root).is_ok_and(|tensor| tensor.scalars().all(|element| !element.is_true()))
}

/// Undoes the repetition of key and value heads by which exporters write grouped-query attention.
fn share_heads(graph: &mut Graph, [q, k, v]: [Value; 3]) -> Result<[Value; 3]> {
    let heads = graph.shape(k)[2].as_fixed().unwrap_or(1);
    for sharing in (2..=heads).rev().filter(|sharing| heads % sharing == 0) {
        let mut repeats = |x: Value| -> Result<bool> {
            let mut shape = graph.shape(x).to_vec();
            shape.splice(2..3, [Dim::fixed(heads / sharing), Dim::fixed(sharing)]);
            let split = graph.view(x, Layout::dense(&shape))?;
            Ok(graph.viewed(split).1.repeats(3))
        };
        if repeats(k)? && repeats(v)? {
            return Ok([
                q,
                graph.slice(k, 2, 0, heads / sharing, sharing)?,
                graph.slice(v, 2, 0, heads / sharing, sharing)?,
            ]);
        }
    }
    Ok([q, k, v])
}
