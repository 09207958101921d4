//! Elementwise arithmetic, comparison and logic.

use corten_ir::{Binary, DType, Graph, Math, Result, Unary, Value, bail};

use super::Call;

operators! {
    "Abs" => unary(Unary::Abs),
    "Acos" => unary(Unary::Acos),
    "Acosh" => unary(Unary::Acosh),
    "Asin" => unary(Unary::Asin),
    "Asinh" => unary(Unary::Asinh),
    "Atan" => unary(Unary::Atan),
    "Atanh" => unary(Unary::Atanh),
    "BitwiseNot" => unary(Unary::Not),
    "Ceil" => unary(Unary::Ceil),
    "Cos" => unary(Unary::Cos),
    "Cosh" => unary(Unary::Cosh),
    "Erf" => unary(Unary::Erf),
    "Exp" => unary(Unary::Exp),
    "Floor" => unary(Unary::Floor),
    "Log" => unary(Unary::Log),
    "Neg" => unary(Unary::Neg),
    "Not" => unary(Unary::Not),
    "Round" => unary(Unary::Round),
    "Sign" => unary(Unary::Sign),
    "Sin" => unary(Unary::Sin),
    "Sinh" => unary(Unary::Sinh),
    "Sqrt" => unary(Unary::Sqrt),
    "Tan" => unary(Unary::Tan),
    "Add" => fold(Binary::Add),
    "And" => fold(Binary::And),
    "BitwiseAnd" => fold(Binary::And),
    "BitwiseOr" => fold(Binary::Or),
    "BitwiseXor" => fold(Binary::Xor),
    "Div" => fold(Binary::Div),
    "Equal" => fold(Binary::Equal),
    "Less" => fold(Binary::Less),
    "LessOrEqual" => fold(Binary::LessOrEqual),
    "Max" => fold(Binary::Max),
    "Min" => fold(Binary::Min),
    "Mul" => fold(Binary::Mul),
    "Or" => fold(Binary::Or),
    "Sub" => fold(Binary::Sub),
    "Sum" => fold(Binary::Add),
    "Xor" => fold(Binary::Xor),
    "BitShift" => bit_shift,
    "Cast" => cast,
    "Clip" => clip,
    "Greater" => |graph, op| graph.binary(Binary::Less, op.input(1)?, op.input(0)?),
    "GreaterOrEqual" => |graph, op| graph.binary(Binary::LessOrEqual, op.input(1)?, op.input(0)?),
    "IsNaN" => |graph, op| graph.compute(!op.input(0)?.equals(op.input(0)?)),
    "Mean" => mean,
    "Mod" => |graph, op| fold(if op.flag("fmod") { Binary::Rem } else { Binary::Mod })(graph, op),
    "Pow" => pow,
    "Reciprocal" => |graph, op| graph.compute(1.0 / op.input(0)?),
    "Where" => |graph, op| graph.select(op.input(0)?, op.input(1)?, op.input(2)?),
}

pub(super) fn unary(function: Unary) -> impl Fn(&mut Graph, &Call) -> Result<Value> {
    move |graph, op| graph.unary(function, op.input(0)?)
}

/// Joins all inputs, from the left.
fn fold(function: Binary) -> impl Fn(&mut Graph, &Call) -> Result<Value> {
    move |graph, op| {
        op.variadic()?[1..].iter().try_fold(op.input(0)?, |total, &next| graph.binary(function, total, next))
    }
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

fn cast(graph: &mut Graph, op: &Call) -> Result<Value> {
    let Some(dtype) = op.dtype("to")? else { bail!(Model, "the attribute to is missing") };
    graph.cast(op.input(0)?, dtype)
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
    let [base, exponent] = op.inputs()?;
    let dtype = graph.dtype(base);
    let working = if !dtype.is_float() && graph.dtype(exponent).is_float() { DType::F64 } else { dtype };
    graph.compute(base.to(working).combine(Binary::Pow, exponent.to(working)).to(dtype))
}
