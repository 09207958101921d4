//! Finds constants that repeat one number, such as an all-true mask or a bias of zeros.

use corten_ir::{Binary, DType, Graph, Op, Result, Value};

use super::matching::with_number;

/// As a broadcast scalar, the constant costs no memory traffic, and the maps that read it can shrink.
pub(super) fn find(graph: &mut Graph, value: Value) -> Result<Option<Value>> {
    let Op::Constant(tensor) = &graph[value].op else { return Ok(None) };
    // Integer weights stay whole, as the quantised patterns expect them.
    let may_shrink = tensor.dtype().is_float() || tensor.dtype() == DType::Bool;
    if !(may_shrink && tensor.is_small() && tensor.len() > 1) {
        return Ok(None);
    }
    let (bytes, size) = (tensor.bytes(), tensor.dtype().size());
    let (repeats, dtype, first) = (bytes[size..] == bytes[..bytes.len() - size], tensor.dtype(), tensor.get(0));
    repeats.then(|| graph.full_like(dtype, value, first)).transpose()
}

/// `x`, if `value` has thereby become `x + 0` or `x * 1`.
pub(super) fn drop_neutral(graph: &mut Graph, value: Value) -> Result<Option<Value>> {
    let mut neutrals = [(Binary::Add, 0.0), (Binary::Sub, 0.0), (Binary::Mul, 1.0), (Binary::Div, 1.0)].into_iter();
    Ok(neutrals
        .find_map(|(op, neutral)| with_number(graph, value, op).filter(|&(_, number)| number == neutral))
        .map(|(x, _)| x))
}
