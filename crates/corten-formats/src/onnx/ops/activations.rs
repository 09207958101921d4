//! Activations.

use corten_ir::{Formula, Graph, Math, Result, Unary, Value};

use super::Call;
use super::arithmetic::unary;
use crate::layers::activations::{elu, hard_sigmoid, hard_swish, leaky_relu, mish, softplus, softsign};

operators! {
    "Celu" => of(celu),
    "Elu" => of(|x, op| elu(x, alpha(op, 1.0))),
    "Gelu" => of(|x, op| x.apply(if op.text("approximate") == Some("tanh") { Unary::GeluTanh } else { Unary::Gelu })),
    "HardSigmoid" => of(|x, op| hard_sigmoid(x, alpha(op, 0.2), op.float("beta").unwrap_or(0.5))),
    "HardSwish" => of(|x, _| hard_swish(x)),
    "LeakyRelu" => of(|x, op| leaky_relu(x, alpha(op, 0.01))),
    "Mish" => of(|x, _| mish(x)),
    "PRelu" => |graph, op| graph.compute(leaky_relu(op.input(0)?, op.input(1)?)),
    "Relu" => of(|x, _| x.at_least(0.0)),
    "Selu" => of(|x, op| elu(x, alpha(op, 1.6732632423543772)) * op.float("gamma").unwrap_or(1.0507009873554805)),
    "Sigmoid" => unary(Unary::Sigmoid),
    "Softplus" => of(|x, _| softplus(x)),
    "Softsign" => of(|x, _| softsign(x)),
    "Swish" => of(|x, op| x * (x * alpha(op, 1.0)).apply(Unary::Sigmoid)),
    "Tanh" => unary(Unary::Tanh),
    "ThresholdedRelu" => of(|x, op| x.above(alpha(op, 1.0)).pick(x, 0.0)),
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
