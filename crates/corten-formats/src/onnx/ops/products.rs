//! Matrix products and determinants.

use corten_ir::{DType, Dim, Graph, Math, Result, Unary, Value, bail};

use super::{Call, activations};
use crate::layers::einsum::einsum;
use crate::layers::indexing::{coordinates, gather_elements};
use crate::layers::shapes::{self, sizes, transpose_matrices};

operators! {
    "Det" => determinant,
    "Einsum" => |graph, op| einsum(graph, op.required("equation", Call::text)?, &op.variadic()?),
    "Gemm" => gemm,
    "GroupedMatMul" => grouped_matmul,
    "MatMul" => |graph, op| shapes::matmul(graph, op.input(0)?, op.input(1)?),
    "com.microsoft.FusedGemm" => fused_gemm,
    "com.microsoft.FusedMatMul" => gemm,
}

/// `a × b`, each transposed as the attributes say.
pub(super) fn transposed_product(graph: &mut Graph, op: &Call, a: Value, b: Value) -> Result<Value> {
    let mut operand = |x: Value, matrices: &str, batch: &str| {
        let x = if op.flag(batch) { graph.move_axis(x, 0, graph.rank(x).saturating_sub(2))? } else { x };
        if op.flag(matrices) && graph.rank(x) > 1 { transpose_matrices(graph, x) } else { Ok(x) }
    };
    let (a, b) = (operand(a, "transA", "transBatchA")?, operand(b, "transB", "transBatchB")?);
    shapes::matmul(graph, a, b)
}

fn gemm(graph: &mut Graph, op: &Call) -> Result<Value> {
    let product = transposed_product(graph, op, op.input(0)?, op.input(1)?)?;
    let (dtype, alpha) = (graph.dtype(product), op.float("alpha").unwrap_or(1.0));
    let beta = op.optional(2).map_or(0.0, |_| op.float("beta").unwrap_or(1.0));
    let working = if dtype.is_float() || (alpha.fract(), beta.fract()) == (0.0, 0.0) { dtype } else { DType::F64 };
    let bias = if beta == 0.0 { 0.0.into() } else { op.input(2)?.to(working) * beta };
    graph.compute((product.to(working) * alpha + bias).to(dtype))
}

fn fused_gemm(graph: &mut Graph, op: &Call) -> Result<Value> {
    let parameter = |name: &str| op.float(&format!("activation_{name}"));
    let activation = activations::named(op.required("activation", Call::text)?, parameter)?;
    gemm(graph, op).and_then(|product| graph.compute(activation(product)))
}

fn grouped_matmul(graph: &mut Graph, op: &Call) -> Result<Value> {
    let [x, weights, chosen] = op.inputs()?;
    let weights = if op.flag("transB") { transpose_matrices(graph, weights)? } else { weights };
    let ([rows, depth], [groups, _, width], [_, choices]) =
        (sizes(graph, x)?, sizes(graph, weights)?, sizes(graph, chosen)?);
    // A few rows fetch the matrices that they chose; many rows meet every matrix, and keep what they chose.
    let product = if graph.guards.less(&rows * &choices, &groups) {
        let (x, weights) = (graph.reshape(x, &[rows, Dim::ONE, Dim::ONE, depth])?, graph.gather(weights, chosen, 0)?);
        graph.matmul(x, weights).and_then(|product| graph.squeeze(product, &[2]))?
    } else {
        let all = graph.matmul(x, weights).and_then(|all| graph.move_axis(all, 0, 1))?;
        let chosen = graph.unsqueeze(chosen, 2).and_then(|chosen| graph.broadcast(chosen, &[rows, choices, width]))?;
        gather_elements(graph, all, chosen, 1)?
    };
    let bias = op.optional(3).map(|bias| graph.gather(bias, chosen, 0)).transpose()?;
    bias.map_or(Ok(product), |bias| graph.compute(product + bias))
}

/// Gaussian elimination with row pivoting, one column at a time.
fn determinant(graph: &mut Graph, op: &Call) -> Result<Value> {
    let dtype = graph.dtype(op.input(0)?);
    let mut matrix = graph.cast(op.input(0)?, dtype.accumulator())?;
    let (batch, order) = match graph.shape(matrix).split_last_chunk() {
        Some((batch, [rows, columns])) if graph.guards.equal(rows, columns) => (batch.to_vec(), graph.guards.pin(rows)),
        _ => bail!(Model, "{:?} is not square", graph.shape(matrix)),
    };
    let (rows, columns) = (batch.len(), batch.len() + 1);
    let mut product = graph.full(dtype.accumulator(), &[&batch[..], &[Dim::ONE, Dim::ONE]].concat(), 1.0)?;
    for left in (0..order).rev() {
        let shape = graph.shape(matrix).to_vec();
        let magnitudes = graph.slice(matrix, columns, 0, 1, 1).and_then(|column| graph.unary(Unary::Abs, column))?;
        let (best, row) = (graph.top(magnitudes, rows, 1, true)?, coordinates(graph, &shape, rows)?);
        let swapped = graph.compute(row.equals(0).pick(best, row.equals(best).pick(0, row)))?;
        matrix = graph.broadcast(swapped, &shape).and_then(|swapped| gather_elements(graph, matrix, swapped, rows))?;
        let mut block = |down: i64, right: i64| {
            let band = graph.slice(matrix, rows, down, if down == 0 { 1 } else { left }, 1)?;
            graph.slice(band, columns, right, if right == 0 { 1 } else { left }, 1)
        };
        let (pivot, top, side, rest) = (block(0, 0)?, block(0, 1)?, block(1, 0)?, block(1, 1)?);
        product = graph.compute(product * best.equals(0).pick(pivot, -pivot))?;
        matrix = graph.compute(rest - side / pivot.equals(0.0).pick(1.0, pivot) * top)?;
    }
    graph.reshape(product, &batch).and_then(|product| graph.cast(product, dtype))
}
