//! Small questions about a node, from which patterns are put together.

use corten_ir::{Binary, Expr, Graph, Layout, Op, Term, Unary, Value};

/// What a map's term reads.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Operand {
    Tensor(Value),
    Number(f64),
}

/// The one operation of a map that has no other, and its operands.
pub(super) fn single(graph: &Graph, value: Value) -> Option<(Term, Vec<Operand>)> {
    let Op::Map(expr) = &graph[value].op else { return None };
    let term = expr.term(expr.result());
    Some((term, term.operands().map(|position| operand(graph, value, expr, position)).collect::<Option<_>>()?))
}

fn operand(graph: &Graph, map: Value, expr: &Expr, position: usize) -> Option<Operand> {
    match expr.term(position) {
        Term::Input(number) => Some(Operand::Tensor(graph[map].inputs[number])),
        _ => expr.constant(position).map(Operand::Number),
    }
}

pub(super) fn unary(graph: &Graph, value: Value, wanted: Unary) -> Option<Value> {
    match single(graph, value)? {
        (Term::Unary(op, _), _) if op == wanted => Some(graph[value].inputs[0]),
        _ => None,
    }
}

/// The operands of `a wanted b`. If the order does not matter, a number comes second.
pub(super) fn binary(graph: &Graph, value: Value, wanted: Binary) -> Option<(Operand, Operand)> {
    let Op::Map(expr) = &graph[value].op else { return None };
    let Term::Binary(op, a, b) = expr.term(expr.result()) else { return None };
    let (a, b) = (op == wanted).then(|| operand(graph, value, expr, a).zip(operand(graph, value, expr, b)))??;
    Some(if op.commutes() && matches!(a, Operand::Number(_)) { (b, a) } else { (a, b) })
}

pub(super) fn tensors(graph: &Graph, value: Value, wanted: Binary) -> Option<(Value, Value)> {
    let (Operand::Tensor(a), Operand::Tensor(b)) = binary(graph, value, wanted)? else { return None };
    Some((a, b))
}

pub(super) fn with_number(graph: &Graph, value: Value, wanted: Binary) -> Option<(Value, f64)> {
    let (Operand::Tensor(x), Operand::Number(number)) = binary(graph, value, wanted)? else { return None };
    Some((x, number))
}

/// `x` and `factor`, if `value` is `x * factor` or `x / (1 / factor)`.
pub(super) fn scaled(graph: &Graph, value: Value) -> Option<(Value, f64)> {
    let divided = || with_number(graph, value, Binary::Div).map(|(x, divisor)| (x, 1.0 / divisor));
    with_number(graph, value, Binary::Mul).or_else(divided).filter(|(_, factor)| factor.is_normal())
}

/// `a` and `b`, if `value` is `a / b` or `a` times the reciprocal of a broadcast `b`; `b` comes without the broadcast.
pub(super) fn quotient(graph: &Graph, value: Value) -> Option<(Value, Value)> {
    if let Some((a, b)) = tensors(graph, value, Binary::Div) {
        return Some((a, unbroadcast(graph, b)));
    }
    let (a, b) = tensors(graph, value, Binary::Mul)?;
    [(a, b), (b, a)].into_iter().find_map(|(a, reciprocal)| {
        match binary(graph, unbroadcast(graph, reciprocal), Binary::Div)? {
            (Operand::Number(1.0), Operand::Tensor(b)) => Some((a, b)),
            _ => None,
        }
    })
}

/// What `value` repeats, if it is a view that only stretches axes of size one; else `value`.
pub(super) fn unbroadcast(graph: &Graph, value: Value) -> Value {
    let (root, layout) = graph.viewed(value);
    let source = corten_ir::Layout::dense(graph.shape(root));
    let stretches = |(from, to): (&corten_ir::Dim, _)| from.is(1) || from == to;
    let only_stretches = layout.strides == source.strides && source.shape.iter().zip(&layout.shape).all(stretches);
    if only_stretches && layout.offset.is(0) { root } else { value }
}

/// The node under any views that only change its shape.
pub fn unreshaped(graph: &Graph, mut value: Value) -> Value {
    while let (root, layout) = graph.viewed(value)
        && root != value
        && layout.is_contiguous()
        && graph.count(root) == graph.count(value)
    {
        value = root;
    }
    value
}

/// If `value` is a constant of rank `rank`, repeated along any axes before those: its root, and its layout.
pub fn repeated_constant(graph: &Graph, value: Value, rank: usize) -> Option<(Value, Layout)> {
    let (root, Layout { shape, strides, offset }) = graph.viewed(value);
    let outer = shape.len() - rank;
    let is_fixed = shape[outer..].iter().chain(&strides).chain([&offset]).all(|dim| dim.as_fixed().is_some());
    let fits = graph[root].is_constant && is_fixed && strides[..outer].iter().all(|stride| stride.is(0));
    fits.then(|| (root, Layout { shape: shape[outer..].to_vec(), strides: strides[outer..].to_vec(), offset }))
}
