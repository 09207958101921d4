//! Activations.

use corten_ir::{DType, Formula, Graph, Math, Result, Unary, Value, bail};

use super::Call;
use super::arithmetic::{aligned, unary};
use crate::layers::activations::{elu, hard_sigmoid, hard_swish, leaky_relu, mish, softplus, softsign};

operators! {
    "Celu" => alone("Celu"),
    "Elu" => alone("Elu"),
    "GeGLU" => |graph, op| graph.compute(op.input(0)?.apply(gelu(op)?) * op.input(1)?),
    "Gelu" => |graph, op| graph.unary(gelu(op)?, op.input(0)?),
    "HardSigmoid" => alone("HardSigmoid"),
    "HardSwish" => of(|x, _| hard_swish(x)),
    "LeakyRelu" => alone("LeakyRelu"),
    "Mish" => of(|x, _| mish(x)),
    "PRelu" => prelu,
    "Relu" => alone("Relu"),
    "Selu" => alone("Selu"),
    "Shrink" => shrink,
    "Sigmoid" => unary(Unary::Sigmoid),
    "Softplus" => alone("Softplus"),
    "Softsign" => alone("Softsign"),
    "SwiGLU" => |graph, op| graph.compute(swish(op.input(0)?, alpha(op, 1.0)) * op.input(1)?),
    "Swish" => of(|x, op| swish(x, alpha(op, 1.0))),
    "Tanh" => unary(Unary::Tanh),
    "ThresholdedRelu" => alone("ThresholdedRelu"),
    "com.microsoft.BiasGelu" => of(|x, op| (x + op.input_or(1, 0.0)).apply(Unary::Gelu)),
    "com.microsoft.FastGelu" => of(|x, op| (x + op.input_or(1, 0.0)).apply(Unary::GeluTanh)),
    "com.microsoft.Gelu" => unary(Unary::Gelu),
    "com.microsoft.QuickGelu" => of(|x, op| swish(x, alpha(op, 1.702))),
}

pub(super) type Activation = Box<dyn Fn(Value) -> Formula>;

/// An activation that other operators may name. `given` is asked for each of its parameters, in their order.
pub(super) fn named(name: &str, mut given: impl FnMut(&str) -> Option<f64>) -> Result<Activation> {
    let mut get = |parameter: &str, default: f64| given(parameter).unwrap_or(default);
    let with = |a: f64, b: f64, formula: fn(Value, f64, f64) -> Formula| Box::new(move |x| formula(x, a, b));
    Ok(match name.to_ascii_lowercase().as_str() {
        "affine" => with(get("alpha", 1.0), get("beta", 0.0), |x, a, b| x * a + b),
        "celu" => with(get("alpha", 1.0), 0.0, |x, a, _| celu(x, a)),
        "clip" => with(get("min", f64::NEG_INFINITY), get("max", f64::INFINITY), |x, a, b| x.at_least(a).at_most(b)),
        "elu" => with(get("alpha", 1.0), 0.0, |x, a, _| elu(x, a)),
        "hardsigmoid" => with(get("alpha", 0.2), get("beta", 0.5), hard_sigmoid),
        "leakyrelu" => with(get("alpha", 0.01), 0.0, |x, a, _| leaky_relu(x, a)),
        "relu" => Box::new(|x| x.at_least(0.0)),
        "scaledtanh" => with(get("alpha", 1.0), get("beta", 1.0), |x, a, b| (x * b).apply(Unary::Tanh) * a),
        "selu" => with(get("alpha", 1.6732632423543772), get("gamma", 1.0507009873554805), |x, a, b| elu(x, a) * b),
        "sigmoid" => Box::new(|x| x.apply(Unary::Sigmoid)),
        "softplus" => Box::new(softplus),
        "softsign" => Box::new(softsign),
        "tanh" => Box::new(|x| x.apply(Unary::Tanh)),
        "thresholdedrelu" => with(get("alpha", 1.0), 0.0, |x, a, _| x.above(a).pick(x, 0.0)),
        _ => bail!(Unsupported, "the activation {name:?}"),
    })
}

/// One of those as an operator, whose attributes are its parameters.
fn alone(name: &str) -> impl Fn(&mut Graph, &Call) -> Result<Value> {
    move |graph, op| graph.compute(named(name, |parameter| op.float(parameter))?(op.input(0)?))
}

/// The operator that computes a formula of its first input.
fn of(formula: impl Fn(Value, &Call) -> Formula) -> impl Fn(&mut Graph, &Call) -> Result<Value> {
    move |graph, op| graph.compute(formula(op.input(0)?, op))
}

fn alpha(op: &Call, default: f64) -> f64 {
    op.float("alpha").unwrap_or(default)
}

fn celu(x: Value, alpha: f64) -> Formula {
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
