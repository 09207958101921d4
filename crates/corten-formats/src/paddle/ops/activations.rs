//! Activations, and dropout as it works in inference.

use corten_ir::{Formula, Graph, Math, Result, Unary, Value};

use super::Call;
use super::arithmetic::unary;
use crate::layers::activations::{elu, hard_sigmoid, hard_swish, leaky_relu, mish, softplus, softsign};
use crate::layers::shapes::along_axis;

operators! {
    "dropout" "X Seed p|dropout_prob mode|dropout_implementation" => dropout,
    "elu" "X" => of(|x, op| elu(x, op.float("alpha", 1.0))),
    "gelu" "X" => of(|x, op| x.apply(if op.flag("approximate") { Unary::GeluTanh } else { Unary::Gelu })),
    "hardsigmoid hard_sigmoid" "X" => of(|x, op| hard_sigmoid(x, op.float("slope", 0.2), op.float("offset", 0.5))),
    "hardswish hard_swish" "X" => of(|x, _| hard_swish(x)),
    "leaky_relu" "X negative_slope|alpha" => of(|x, op| leaky_relu(x, op.float("negative_slope", 0.02))),
    "mish" "X" => of(|x, _| mish(x)),
    "prelu" "X Alpha" => prelu,
    "relu" "X" => of(|x, _| x.at_least(0.0)),
    "relu6" "X" => of(|x, op| x.at_least(0.0).at_most(op.float("threshold", 6.0))),
    "selu" "X" => of(|x, op| elu(x, op.float("alpha", 1.673_263_24)) * op.float("scale", 1.050_700_98)),
    "sigmoid" "X" => unary(Unary::Sigmoid),
    "softplus" "X" => scaled_softplus,
    "softsign" "X" => of(|x, _| softsign(x)),
    "swish silu" "X" => unary(Unary::Silu),
    "tanh" "X" => unary(Unary::Tanh),
}

/// The operator that computes a formula of its first operand.
pub(super) fn of(formula: impl Fn(Value, &Call) -> Formula) -> impl Fn(&mut Graph, &Call) -> Result<Value> {
    move |graph, op| graph.compute(formula(op.x()?, op))
}

fn dropout(graph: &mut Graph, op: &Call) -> Result<Value> {
    let x = op.x()?;
    if op.text("mode") == "upscale_in_train" {
        return Ok(x);
    }
    let dropped = op.number(graph, "p", graph.dtype(x), 0.5)?;
    graph.compute(x * (1.0 - dropped))
}

fn prelu(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (x, alpha) = (op.x()?, op.input("Alpha")?);
    let slope = match op.text("mode") {
        "element" => alpha,
        "channel" if !op.is_channels_last() => along_axis(graph, alpha, 1, graph.rank(x))?,
        "channel" => along_axis(graph, alpha, 0, 1)?,
        _ => graph.reshape(alpha, &[])?,
    };
    graph.compute(leaky_relu(x, slope))
}

fn scaled_softplus(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (x, beta) = (op.x()?, op.float("beta", 1.0));
    let scaled = graph.compute(x * beta)?;
    graph.compute(scaled.above(op.float("threshold", 20.0)).pick(x, softplus(scaled) / beta))
}
