//! Simplifies the maps between one quantised tensor and the next.

use std::collections::HashMap;

use corten_ir::reference::evaluate_expr;
use corten_ir::{Binary, DType, Expr, Graph, Math, Op, Result, Scalar, Term, Unary, Value};

use super::stored::{Stored, uncast};
use crate::rewrite::matching::{unary, with_number};

const MOST_TERMS: usize = 48;

/// All maps from some byte tensors to the byte tensor `value` as one, or as none if they change nothing.
///
/// What was dequantised for several readers is then never stored, and a function of one tensor, however many
/// operators spell it, can be a table.
pub(super) fn join(graph: &mut Graph, value: Value) -> Result<Option<Value>> {
    if !graph.dtype(value).is_byte() || uncast(graph, value).is_none() {
        return Ok(None);
    }
    let shape = graph.shape(value).to_vec();
    for through_bytes in [true, false] {
        let mut cone = Cone { through_bytes, expr: Expr::default(), leaves: Vec::new(), terms: HashMap::new() };
        let Some(result) = cone.expand(graph, value, MOST_TERMS)? else { continue };
        let (expr, dtype) = (cone.expr.ending_at(result), graph.dtype(value));
        let keeps = |code: i128| evaluate_expr(&expr, &mut Vec::new(), |_| Scalar::Int(code)) == Scalar::Int(code);
        match cone.leaves[..] {
            [only] if graph.dtype(only) == dtype && dtype.range().all(keeps) => return Ok(Some(only)),
            [_, _, ..] if through_bytes => {}
            _ => return graph.map(&expr, &cone.leaves, &shape).map(Some),
        }
    }
    Ok(None)
}

/// The maps above a value, as one expression.
struct Cone {
    /// Whether to go on through a byte tensor that is a function of one other.
    through_bytes: bool,
    expr: Expr,
    leaves: Vec<Value>,
    terms: HashMap<Value, usize>,
}

impl Cone {
    fn term(&mut self, graph: &mut Graph, value: Value, depth: usize) -> Result<Option<usize>> {
        if let Some(&term) = self.terms.get(&value) {
            return Ok(Some(term));
        }
        let node = &graph[value];
        let is_table = matches!((&node.op, &node.inputs[..]), (Op::Map(_), &[only]) if graph.dtype(only).is_byte());
        let term = if node.ty.dtype.is_byte() && !(is_table && self.through_bytes) {
            self.leaves.push(value);
            Some(self.expr.push(Term::Input(self.leaves.len() - 1), node.ty.dtype))
        } else {
            self.expand(graph, value, depth)?
        };
        self.terms.extend(term.map(|term| (value, term)));
        Ok(term)
    }

    /// `None` if the value depends on anything but bytes.
    fn expand(&mut self, graph: &mut Graph, value: Value, depth: usize) -> Result<Option<usize>> {
        let node = graph[value].clone();
        match &node.op {
            _ if depth == 0 || node.is_constant || self.expr.terms().len() > MOST_TERMS || self.leaves.len() > 4 => {
                Ok(None)
            }
            Op::Map(body) => {
                let mut terms = Vec::new();
                for &input in &node.inputs {
                    let Some(term) = self.term(graph, input, depth - 1)? else { return Ok(None) };
                    terms.push(term);
                }
                Ok(Some(self.expr.inline(body, |_, number, _| terms[number])))
            }
            Op::View(layout) if !layout.is_broadcast() && node.ty.dtype == DType::F32 => {
                let Some((codes, zero_point, scale)) = Stored::uniform(graph, value)? else { return Ok(None) };
                let real = graph.compute((codes.to(DType::F32) - zero_point) * scale)?;
                self.term(graph, real, depth - 1)
            }
            _ => Ok(None),
        }
    }
}

/// The rounded steps behind `value`, if it only reads them back from `int16`. Unless a product wants them in that type,
/// they can stay real.
pub(super) fn unstored_steps(graph: &Graph, value: Value) -> Option<Value> {
    let codes = uncast(graph, value).filter(|&codes| graph.dtype(codes) == DType::I16)?;
    let steps = uncast(graph, codes).filter(|&steps| graph.dtype(steps) == graph.dtype(value))?;
    let (floored, high) = with_number(graph, steps, Binary::Min)?;
    let (rounded, low) = with_number(graph, floored, Binary::Max)?;
    unary(graph, rounded, Unary::Round).filter(|_| [low, high] == [i16::MIN, i16::MAX].map(f64::from)).map(|_| steps)
}
