//! Activations, whether fused into another operator or alone, and norms.

use corten_ir::{Formula, Graph, Math, Reduction, Result, Unary, Value, ensure};

use super::Call;
use super::Field::{self, Byte, Float, Int};
use super::arithmetic::unary;
use crate::layers::{activations, norms, shapes};
use crate::tflite::exact;

pub const FUSED: [Field; 1] = [Byte("activation")];
pub const RELU6: i64 = 3;

operators! {
    19 "RELU" => clamp([0.0, f64::INFINITY]),
    21 "RELU6" => clamp([0.0, 6.0]),
    20 "RELU_N1_TO_1" => clamp([-1.0, 1.0]),
    152 "RELU_0_TO_1" => clamp([0.0, 1.0]),
    98 "LEAKY_RELU" [Float("alpha")] => |graph, op| leaky_relu(graph, op, Some(op.options.float("alpha"))),
    54 "PRELU" => |graph, op| leaky_relu(graph, op, None),
    111 "ELU" => unary(|x| activations::elu(x, 1.0)),
    14 "LOGISTIC" => unary(|x| x.apply(Unary::Sigmoid)),
    28 "TANH" => unary(|x| x.apply(Unary::Tanh)),
    117 "HARD_SWISH" => hard_swish,
    150 "GELU" [Byte("approximate")] => gelu,
    25 "SOFTMAX" [Float("beta")] => softmax,
    50 "LOG_SOFTMAX" => |graph, op| rows(graph, op).and_then(|(x, axis)| norms::log_softmax(graph, x, axis)),
    11 "L2_NORMALIZATION" FUSED => l2_normalize,
    13 "LOCAL_RESPONSE_NORMALIZATION" [Int("radius"), Float("bias"), Float("alpha"), Float("beta")] => local_response,
}

/// The limits that the operator's fused activation sets.
pub fn fused_range(op: &Call) -> [f64; 2] {
    match op.options.int("activation") {
        1 => [0.0, f64::INFINITY],
        2 => [-1.0, 1.0],
        RELU6 => [0.0, 6.0],
        _ => [f64::NEG_INFINITY, f64::INFINITY],
    }
}

fn within(x: impl Into<Formula>, [low, high]: [f64; 2]) -> Formula {
    let x = if low.is_finite() { x.into().at_least(low) } else { x.into() };
    if high.is_finite() { x.at_most(high) } else { x }
}

/// The operator's fused activation of `x`.
pub fn fused(op: &Call, x: impl Into<Formula>) -> Formula {
    within(x, fused_range(op))
}

fn clamp(range: [f64; 2]) -> impl Fn(&mut Graph, &Call) -> Result<Value> {
    move |graph, op| match op.is_exact(graph, 0)? {
        true => exact::requantize(graph, op, range),
        false => unary(|x| within(x, range))(graph, op),
    }
}

fn leaky_relu(graph: &mut Graph, op: &Call, slope: Option<f64>) -> Result<Value> {
    if op.is_exact(graph, 0)? {
        return exact::leaky_relu(graph, op, slope);
    }
    let slope = slope.map_or_else(|| op.real(graph, 1).map(Formula::from), |slope| Ok(slope.into()))?;
    op.real(graph, 0).and_then(|x| graph.compute(activations::leaky_relu(x, slope)))
}

fn is_exact_byte(graph: &Graph, op: &Call) -> Result<bool> {
    Ok(op.is_exact(graph, 0)? && op.spec(0)?.dtype.size() == 1)
}

fn hard_swish(graph: &mut Graph, op: &Call) -> Result<Value> {
    if is_exact_byte(graph, op)? { exact::hard_swish(graph, op) } else { unary(activations::hard_swish)(graph, op) }
}

fn gelu(graph: &mut Graph, op: &Call) -> Result<Value> {
    let x = op.real(graph, 0)?;
    graph.unary(if op.options.flag("approximate") { Unary::GeluTanh } else { Unary::Gelu }, x)
}

/// The first input and its last axis.
fn rows(graph: &mut Graph, op: &Call) -> Result<(Value, usize)> {
    let x = op.real(graph, 0)?;
    Ok((x, shapes::axis(-1, graph.rank(x))?))
}

fn softmax(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (x, axis) = rows(graph, op)?;
    if is_exact_byte(graph, op)? {
        return exact::softmax(graph, op, axis);
    }
    graph.compute(x * op.options.float("beta")).and_then(|x| graph.softmax(x, axis))
}

fn l2_normalize(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (x, axis) = rows(graph, op)?;
    let total = graph.compute(x * x).and_then(|squares| graph.reduce(Reduction::Sum, squares, &[axis]))?;
    graph.compute(fused(op, x / total.apply(Unary::Sqrt).at_least(1e-6)))
}

fn local_response(graph: &mut Graph, op: &Call) -> Result<Value> {
    let ((x, axis), radius) = (rows(graph, op)?, op.options.int("radius"));
    ensure!(radius >= 0, Model, "its radius is negative");
    let terms = ["bias", "alpha", "beta"].map(|name| op.options.float(name));
    norms::local_response(graph, x, axis..axis + 1, 2 * radius as usize + 1, terms)
}
