//! Activations.

use corten_ir::{DType, Formula, Graph, Math, Result, Unary, Value};

use super::Call;
use super::arithmetic::{aligned, unary};
use crate::layers::activations::{elu, hard_sigmoid, hard_swish, leaky_relu, mish, softplus, softsign};

operators! {
    "Celu" => of(celu),
    "Elu" => of(|x, op| elu(x, alpha(op, 1.0))),
    "GeGLU" => |graph, op| graph.compute(op.input(0)?.apply(gelu(op)?) * op.input(1)?),
    "Gelu" => |graph, op| graph.unary(gelu(op)?, op.input(0)?),
    "HardSigmoid" => of(|x, op| hard_sigmoid(x, alpha(op, 0.2), op.float("beta").unwrap_or(0.5))),
    "HardSwish" => of(|x, _| hard_swish(x)),
    "LeakyRelu" => of(|x, op| leaky_relu(x, alpha(op, 0.01))),
    "Mish" => of(|x, _| mish(x)),
    "PRelu" => prelu,
    "Relu" => of(|x, _| x.at_least(0.0)),
    "Selu" => of(|x, op| elu(x, alpha(op, 1.6732632423543772)) * op.float("gamma").unwrap_or(1.0507009873554805)),
    "Shrink" => shrink,
    "Sigmoid" => unary(Unary::Sigmoid),
    "Softplus" => of(|x, _| softplus(x)),
    "Softsign" => of(|x, _| softsign(x)),
    "SwiGLU" => |graph, op| graph.compute(swish(op.input(0)?, alpha(op, 1.0)) * op.input(1)?),
    "Swish" => of(|x, op| swish(x, alpha(op, 1.0))),
    "Tanh" => unary(Unary::Tanh),
    "ThresholdedRelu" => of(|x, op| x.above(alpha(op, 1.0)).pick(x, 0.0)),
    "com.microsoft.BiasGelu" => of(|x, op| (x + op.input_or(1, 0.0)).apply(Unary::Gelu)),
    "com.microsoft.FastGelu" => of(|x, op| (x + op.input_or(1, 0.0)).apply(Unary::GeluTanh)),
    "com.microsoft.Gelu" => unary(Unary::Gelu),
    "com.microsoft.QuickGelu" => of(|x, op| swish(x, alpha(op, 1.702))),
}

/// The operator that computes a formula of its first input.
fn of(formula: impl Fn(Value, &Call) -> Formula) -> impl Fn(&mut Graph, &Call) -> Result<Value> {
    move |graph, op| graph.compute(formula(op.input(0)?, op))
}

fn alpha(op: &Call, default: f64) -> f64 {
    op.float("alpha").unwrap_or(default)
}

fn celu(x: Value, op: &Call) -> Formula {
    let alpha = alpha(op, 1.0);
    x.at_least(0.0) + (((x / alpha).apply(Unary::Exp) - 1.0) * alpha).at_most(0.0)
}

fn gelu(op: &Call) -> Result<Unary> {
    Ok(if op.is_other("approximate", ["none", "tanh"])? { Unary::GeluTanh } else { Unary::Gelu })
}

fn swish(x: Value, alpha: f64) -> Formula {
    x * (x * alpha).apply(Unary::Sigmoid)
}

fn shrink(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (bias, bound) = (op.float("bias").unwrap_or(0.0), op.float("lambd").unwrap_or(0.5));
    let dtype = graph.dtype(op.input(0)?);
    let x = graph.cast(op.input(0)?, if dtype.is_float() { dtype } else { DType::F64 })?;
    graph.compute(x.below(-bound).pick(x + bias, x.above(bound).pick(x - bias, 0.0)).to(dtype))
}

fn prelu(graph: &mut Graph, op: &Call) -> Result<Value> {
    let [x, slope] = op.inputs()?;
    let per_channel = op.opset() < 7 && graph.rank(slope) == 1 && graph.rank(x) > 1;
    aligned(graph, x, slope, per_channel.then_some(1)).and_then(|slope| graph.compute(leaky_relu(x, slope)))
}
