//! Elementwise arithmetic and comparisons.

use std::f64::consts::PI;

use corten_ir::{Binary, DType, Dim, Formula, Graph, Math, Result, Unary, Value};

use super::Call;
use super::Field::Floats;
use super::activations::{FUSED, fused};
use crate::layers::division::floored_quotient;
use crate::layers::{complex, shapes};
use crate::tflite::exact;

operators! {
    0 "ADD" FUSED => arithmetic(Binary::Add),
    41 "SUB" FUSED => arithmetic(Binary::Sub),
    18 "MUL" FUSED => arithmetic(Binary::Mul),
    42 "DIV" FUSED => arithmetic(Binary::Div),
    106 "ADD_N" => add_all,
    90 "FLOOR_DIV" => floor_div,
    95 "FLOOR_MOD" => arithmetic(Binary::Mod),
    78 "POW" => arithmetic(Binary::Pow),
    55 "MAXIMUM" => stored(Binary::Max),
    57 "MINIMUM" => stored(Binary::Min),
    99 "SQUARED_DIFFERENCE" => binary(|a, b| (a - b) * (a - b)),
    156 "ATAN2" => binary(atan2),
    101 "ABS" => unary(|x| x.apply(Unary::Abs)),
    59 "NEG" => unary(|x| -x),
    158 "SIGN" => unary(|x| x.apply(Unary::Sign)),
    104 "CEIL" => unary(|x| x.apply(Unary::Ceil)),
    8 "FLOOR" => unary(|x| x.apply(Unary::Floor)),
    116 "ROUND" => unary(|x| x.apply(Unary::Round)),
    47 "EXP" => unary(|x| x.apply(Unary::Exp)),
    73 "LOG" => unary(|x| x.apply(Unary::Log)),
    66 "SIN" => unary(|x| x.apply(Unary::Sin)),
    108 "COS" => unary(|x| x.apply(Unary::Cos)),
    75 "SQRT" => unary(|x| x.apply(Unary::Sqrt)),
    76 "RSQRT" => unary(|x| 1.0 / x.apply(Unary::Sqrt)),
    92 "SQUARE" => unary(|x| x * x),
    71 "EQUAL" => comparison(|a, b| a.equals(b)),
    72 "NOT_EQUAL" => comparison(|a, b| !a.equals(b)),
    58 "LESS" => comparison(|a, b| a.below(b)),
    63 "LESS_EQUAL" => comparison(|a, b| a.combine(Binary::LessOrEqual, b)),
    61 "GREATER" => comparison(|a, b| a.above(b)),
    62 "GREATER_EQUAL" => comparison(|a, b| b.combine(Binary::LessOrEqual, a)),
    86 "LOGICAL_AND" => stored(Binary::And),
    84 "LOGICAL_OR" => stored(Binary::Or),
    87 "LOGICAL_NOT" => unary(|x| !x),
    160 "BITWISE_XOR" => stored(Binary::Xor),
    161 "RIGHT_SHIFT" => shift_right,
    64 "SELECT" => select_rows,
    123 "SELECT_V2" => |graph, op| select(graph, op, op.input(0)?),
    147 "BUCKETIZE" [Floats("boundaries")] => bucketize,
}

pub fn unary(formula: impl Fn(Value) -> Formula) -> impl Fn(&mut Graph, &Call) -> Result<Value> {
    move |graph, op| op.real(graph, 0).and_then(|x| graph.compute(formula(x)))
}

fn binary(formula: impl Fn(Value, Value) -> Formula) -> impl Fn(&mut Graph, &Call) -> Result<Value> {
    move |graph, op| {
        let (a, b) = (op.real(graph, 0)?, op.real(graph, 1)?);
        graph.compute(fused(op, formula(a, b)))
    }
}

fn comparison(formula: impl Fn(Value, Value) -> Formula) -> impl Fn(&mut Graph, &Call) -> Result<Value> {
    move |graph, op| {
        if !(graph.is_bit_exact && op.spec(0)?.is_quantized() && op.spec(0)?.dtype.is_byte()) {
            return binary(&formula)(graph, op);
        }
        let (a, b) = (exact::compared(graph, op, 0)?, exact::compared(graph, op, 1)?);
        graph.compute(formula(a, b))
    }
}

fn arithmetic(combine: Binary) -> impl Fn(&mut Graph, &Call) -> Result<Value> {
    move |graph, op| match combine {
        Binary::Add | Binary::Sub if op.is_exact(graph, 0)? => exact::add(graph, op, combine),
        Binary::Mul if op.spec(0)?.is_complex => complex::multiply(graph, op.input(0)?, op.input(1)?),
        Binary::Mul if op.is_exact(graph, 0)? => exact::mul(graph, op),
        _ => binary(|a, b| a.combine(combine, b))(graph, op),
    }
}

/// An operation that takes no notice of scales.
fn stored(combine: Binary) -> impl Fn(&mut Graph, &Call) -> Result<Value> {
    move |graph, op| graph.binary(combine, op.input(0)?, op.input(1)?)
}

fn add_all(graph: &mut Graph, op: &Call) -> Result<Value> {
    op.variadic(1)?.into_iter().try_fold(op.input(0)?, |total, next| graph.compute(total + next))
}

fn floor_div(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (a, b) = (op.input(0)?, op.input(1)?);
    match graph.dtype(a).is_float() {
        true => graph.compute((a.to(DType::F64) / b.to(DType::F64)).apply(Unary::Floor).to(graph.dtype(a))),
        false => graph.compute(floored_quotient(a, b, graph.dtype(a))),
    }
}

fn shift_right(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (x, bits) = (op.input(0)?, op.input(1)?);
    graph.compute(x.combine(Binary::ShiftRight, bits.at_least(0).at_most(graph.dtype(x).bits() as i64 - 1)))
}

/// As C's, down to the signs of zeros and infinities.
fn atan2(y: Value, x: Value) -> Formula {
    let is_negative = |x: Value| (x + 1.0 / x).below(0.0);
    let slope = y.apply(Unary::Abs).equals(x.apply(Unary::Abs)).pick(y.apply(Unary::Sign), y / x).apply(Unary::Abs);
    let angle = is_negative(x).pick(PI - slope.clone().apply(Unary::Atan), slope.apply(Unary::Atan));
    is_negative(y).pick(-angle.clone(), angle)
}

/// Of single numbers, the result has the shape that the file declares.
fn select(graph: &mut Graph, op: &Call, condition: Value) -> Result<Value> {
    let (picked, declared) = (graph.select(condition, op.input(1)?, op.input(2)?)?, &op.output()?.shape);
    let is_single = graph.count(picked).is(1) && declared.iter().all(|&size| size == Some(1));
    if is_single { graph.reshape(picked, &vec![Dim::ONE; declared.len()]) } else { Ok(picked) }
}

/// A condition of lower rank picks whole rows.
fn select_rows(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (mut condition, rank) = (op.input(0)?, graph.rank(op.input(1)?));
    if graph.rank(condition) == 1 && rank > 1 {
        condition = shapes::along_axis(graph, condition, 0, rank)?;
    }
    select(graph, op, condition)
}

fn bucketize(graph: &mut Graph, op: &Call) -> Result<Value> {
    let x = op.input(0).and_then(|x| graph.cast(x, DType::F64))?;
    let none = graph.full_like(DType::I32, x, 0i64)?;
    let mut boundaries = op.options.floats("boundaries").iter();
    boundaries.try_fold(none, |passed, &boundary| graph.compute(passed + (!x.below(boundary)).to(DType::I32)))
}
