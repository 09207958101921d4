//! Computes a model's 16-bit floats in `float32`, for backends that have no 16-bit arithmetic.
//!
//! Inputs, results and weights keep their types. Values between them are rounded less often than the model says.

use corten_ir::{CellStep, DType, Expr, Graph, Node, Op, Result, Term, Type, Value};

use super::matching::single;
use super::rebuild;
use crate::Uses;

fn wide(dtype: DType) -> DType {
    if dtype.is_half() { DType::F32 } else { dtype }
}

pub fn widen_halves(graph: &Graph) -> Result<Graph> {
    let uses = Uses::of(graph);
    let mut widened = rebuild(graph, |new, old, moved| {
        let node = &graph[old];
        let declared = node.inputs.iter().map(|&input| (moved(input), graph.dtype(input)));
        let stays = match &node.op {
            _ if !node.ty.dtype.is_half() && !declared.clone().any(|(_, dtype)| dtype.is_half()) => true,
            Op::Input(_) | Op::Constant(_) | Op::Reinterpret => true,
            // A table is looked up as it is, and a cache is extended as it is.
            Op::View(_) | Op::Gather { .. } | Op::Concat { .. } | Op::Pad { .. } | Op::Scatter { combine: None } => {
                let is_cache = uses.is_result(old) && matches!(node.op, Op::Concat { .. });
                is_cache || declared.clone().all(|(copy, dtype)| new.dtype(copy) == dtype)
            }
            // Casting down and straight back up is a request to round.
            _ => {
                node.ty.dtype.is_half()
                    && is_cast(graph, old)
                    && uses.users(old).iter().any(|&user| is_cast(graph, user))
            }
        };
        let inputs = declared.map(|(copy, dtype)| convert(new, copy, if stays { dtype } else { wide(dtype) }));
        let inputs: Vec<Value> = inputs.collect::<Result<_>>()?;
        if stays { new.add_like(node, &inputs) } else { new.add_like(&widen_node(node), &inputs) }.map(Some)
    })?;
    for (number, &output) in graph.outputs.iter().enumerate() {
        let computed = widened.outputs[number];
        widened.outputs[number] = convert(&mut widened, computed, graph.dtype(output))?;
    }
    Ok(widened)
}

/// Casts beneath any view of the whole, so that a kernel still sees which weights are transposed or repeated.
fn convert(graph: &mut Graph, x: Value, dtype: DType) -> Result<Value> {
    let (root, layout) = graph.viewed(x);
    if root == x || graph.dtype(x) == dtype || graph.guards.less(graph.count(x), graph.count(root)) {
        return graph.cast(x, dtype);
    }
    convert(graph, root, dtype).and_then(|root| graph.view(root, layout))
}

fn is_cast(graph: &Graph, value: Value) -> bool {
    matches!(single(graph, value), Some((Term::Cast(_), _)))
}

fn widen_node(node: &Node) -> Node {
    let op = match &node.op {
        Op::Map(expr) => Op::Map(widen_expr(expr)),
        Op::Recurrent { cell } => Op::Recurrent { cell: cell.iter().map(widen_step).collect() },
        op => op.clone(),
    };
    Node { op, ty: Type { dtype: wide(node.ty.dtype), ..node.ty.clone() }, ..node.clone() }
}

fn widen_expr(expr: &Expr) -> Expr {
    let (mut widened, mut moved) = (Expr::default(), Vec::new());
    for &(term, dtype) in expr.terms() {
        moved.push(match term.map_operands(|operand| moved[operand]) {
            Term::Cast(operand) if widened.dtype(operand) == wide(dtype) => operand,
            term => widened.push(term, wide(dtype)),
        });
    }
    widened.ending_at(moved[expr.result()])
}

fn widen_step(step: &CellStep) -> CellStep {
    if let CellStep::Update(state, expr) = step { CellStep::Update(*state, widen_expr(expr)) } else { step.clone() }
}
