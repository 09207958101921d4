//! Elementwise arithmetic, comparison and logic.

use corten_ir::{Binary, DType, Dim, Graph, Math, Result, Unary, Value, bail};

use super::Call;
use crate::layers::shapes;

operators! {
    "Abs" => unary(Unary::Abs),
    "Acos" => unary(Unary::Acos),
    "Acosh" => unary(Unary::Acosh),
    "Add" => fold(Binary::Add),
    "And" => fold(Binary::And),
    "Asin" => unary(Unary::Asin),
    "Asinh" => unary(Unary::Asinh),
    "Atan" => unary(Unary::Atan),
    "Atanh" => unary(Unary::Atanh),
    "BitShift" => bit_shift,
    "BitwiseAnd" => fold(Binary::And),
    "BitwiseNot" => unary(Unary::Not),
    "BitwiseOr" => fold(Binary::Or),
    "BitwiseXor" => fold(Binary::Xor),
    "Ceil" => unary(Unary::Ceil),
    "Clip" => clip,
    "Cos" => unary(Unary::Cos),
    "Cosh" => unary(Unary::Cosh),
    "Div" => fold(Binary::Div),
    "Equal" => fold(Binary::Equal),
    "Erf" => unary(Unary::Erf),
    "Exp" => unary(Unary::Exp),
    "Expm1" => expm1,
    "Floor" => unary(Unary::Floor),
    "Greater" => |graph, op| operands(graph, op).and_then(|[a, b]| graph.compute(a.above(b))),
    "GreaterOrEqual" => |graph, op| graph.binary(Binary::LessOrEqual, op.input(1)?, op.input(0)?),
    "IsInf" => is_inf,
    "IsNaN" => |graph, op| graph.compute(!op.input(0)?.equals(op.input(0)?)),
    "Less" => fold(Binary::Less),
    "LessOrEqual" => fold(Binary::LessOrEqual),
    "Log" => unary(Unary::Log),
    "Log1p" => unary(Unary::Log1p),
    "Max" => fold(Binary::Max),
    "Mean" => mean,
    "Min" => fold(Binary::Min),
    "Mod" => |graph, op| fold(if op.flag("fmod") { Binary::Rem } else { Binary::Mod })(graph, op),
    "Mul" => fold(Binary::Mul),
    "Neg" => unary(Unary::Neg),
    "Not" => unary(Unary::Not),
    "Or" => fold(Binary::Or),
    "Pow" => pow,
    "Reciprocal" => |graph, op| graph.compute(1.0 / op.input(0)?),
    "Round" => unary(Unary::Round),
    "Sign" => unary(Unary::Sign),
    "Sin" => unary(Unary::Sin),
    "Sinh" => unary(Unary::Sinh),
    "Sqrt" => unary(Unary::Sqrt),
    "Sub" => fold(Binary::Sub),
    "Sum" => fold(Binary::Add),
    "Tan" => unary(Unary::Tan),
    "Where" => |graph, op| graph.select(op.input(0)?, op.input(1)?, op.input(2)?),
    "Xor" => fold(Binary::Xor),
}

pub(super) fn unary(function: Unary) -> impl Fn(&mut Graph, &Call) -> Result<Value> {
    move |graph, op| graph.unary(function, op.input(0)?)
}

/// Joins all inputs, from the left.
fn fold(function: Binary) -> impl Fn(&mut Graph, &Call) -> Result<Value> {
    move |graph, op| {
        let join = |total: Value, &next: &Value| {
            let next = aligned(graph, total, next, op.int("axis"))?;
            graph.binary(function, total, next)
        };
        op.variadic()?[1..].iter().try_fold(op.input(0)?, join)
    }
}

fn operands(graph: &mut Graph, op: &Call) -> Result<[Value; 2]> {
    let [a, b] = op.inputs()?;
    Ok([a, aligned(graph, a, b, op.int("axis"))?])
}

/// Before opset 7, a second operand lines up with the first from `axis` on, not from the end.
pub(super) fn aligned(graph: &mut Graph, first: Value, second: Value, axis: Option<i64>) -> Result<Value> {
    let Some(axis) = axis else { return Ok(second) };
    let mut shape = graph.shape(second).to_vec();
    shape.resize(shape.len().max(graph.rank(first) - shapes::axis(axis, graph.rank(first))?), Dim::ONE);
    graph.reshape(second, &shape)
}

/// `tanh(x / 2) * (exp(x) + 1)`, which loses nothing near zero.
fn expm1(graph: &mut Graph, op: &Call) -> Result<Value> {
    let dtype = graph.dtype(op.input(0)?);
    let x = graph.cast(op.input(0)?, dtype.accumulator())?;
    let result = (x / 2.0).apply(Unary::Tanh) * (x.apply(Unary::Exp) + 1.0);
    graph.compute(x.apply(Unary::Abs).below(1e-20).pick(x, result).to(dtype))
}

fn is_inf(graph: &mut Graph, op: &Call) -> Result<Value> {
    let x = graph.cast(op.input(0)?, graph.dtype(op.input(0)?).accumulator())?;
    // Nothing equals NaN.
    let sought = |name, infinity| x.equals(if op.int(name) == Some(0) { f64::NAN } else { infinity });
    graph.compute(sought("detect_positive", f64::INFINITY) | sought("detect_negative", f64::NEG_INFINITY))
}

fn mean(graph: &mut Graph, op: &Call) -> Result<Value> {
    let sum = fold(Binary::Add)(graph, op)?;
    graph.compute(sum / op.variadic()?.len() as f64)
}

fn bit_shift(graph: &mut Graph, op: &Call) -> Result<Value> {
    match op.required("direction", Call::text)? {
        "LEFT" => fold(Binary::ShiftLeft)(graph, op),
        "RIGHT" => fold(Binary::ShiftRight)(graph, op),
        other => bail!(Model, "there is no direction {other:?}"),
    }
}

fn clip(graph: &mut Graph, op: &Call) -> Result<Value> {
    let mut x = op.input(0)?;
    for (number, name, function) in [(1, "min", Binary::Max), (2, "max", Binary::Min)] {
        x = match (op.optional(number), op.float(name)) {
            (Some(bound), _) => graph.binary(function, x, bound)?,
            (None, Some(bound)) => graph.binary_scalar(function, x, bound)?,
            (None, None) => x,
        };
    }
    Ok(x)
}

/// The exponent may have any type; the result has the base's.
fn pow(graph: &mut Graph, op: &Call) -> Result<Value> {
    let [base, exponent] = operands(graph, op)?;
    let dtype = graph.dtype(base);
    let working = match graph.dtype(exponent) {
        own if own == dtype => dtype,
        own if own.is_float() && !dtype.is_float() => DType::F64,
        _ => dtype.accumulator(),
    };
    graph.compute(base.to(working).combine(Binary::Pow, exponent.to(working)).to(dtype))
}
