//! Activations that are not primitives, as formulas for [`Graph::compute`](corten_ir::Graph::compute).

use corten_ir::{Formula, Math, Unary, Value};

pub fn leaky_relu(x: Value, slope: impl Into<Formula>) -> Formula {
    x.below(0.0).pick(x * slope, x)
}

pub fn hard_sigmoid(x: Value, slope: f64, offset: f64) -> Formula {
    (x * slope + offset).at_least(0.0).at_most(1.0)
}

pub fn hard_swish(x: Value) -> Formula {
    x * hard_sigmoid(x, 1.0 / 6.0, 0.5)
}

pub fn elu(x: Value, alpha: f64) -> Formula {
    x.below(0.0).pick((x.apply(Unary::Exp) - 1.0) * alpha, x)
}

/// `log(1 + exp(x))`, written so that it does not overflow.
pub fn softplus(x: Value) -> Formula {
    x.at_least(0.0) + (-x.apply(Unary::Abs)).apply(Unary::Exp).apply(Unary::Log1p)
}

pub fn softsign(x: Value) -> Formula {
    x / (x.apply(Unary::Abs) + 1.0)
}

pub fn mish(x: Value) -> Formula {
    x * softplus(x).apply(Unary::Tanh)
}
