//! Matrix products.

use corten_ir::{Graph, Result, Value};

use super::Call;
use crate::layers::shapes;

operators! {
    "Gemm" => gemm,
    "MatMul" => |graph, op| shapes::matmul(graph, op.input(0)?, op.input(1)?),
}

fn gemm(graph: &mut Graph, op: &Call) -> Result<Value> {
    let mut operand = |number, flag| graph.transpose(op.input(number)?, if op.flag(flag) { &[1, 0] } else { &[0, 1] });
    let (a, b) = (operand(0, "transA")?, operand(1, "transB")?);
    let product = graph.matmul(a, b)? * op.float("alpha").unwrap_or(1.0);
    match (op.optional(2), op.float("beta").unwrap_or(1.0)) {
        (None, _) | (_, 0.0) => graph.compute(product),
        (Some(bias), beta) => graph.compute(product + bias * beta),
    }
}
