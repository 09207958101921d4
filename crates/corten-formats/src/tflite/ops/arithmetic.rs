//! Elementwise arithmetic, comparisons and conversions.

use std::f64::consts::PI;

use corten_ir::{Binary, DType, Formula, Graph, Math, Result, Unary, Value, ensure};

use super::Call;
use super::Field::{Byte, Float, Floats, Int};
use super::activations::{FUSED, fused};
use crate::layers::shapes;
use crate::tflite::{exact, quantized};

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
    71 "EQUAL" => binary(|a, b| a.equals(b)),
    72 "NOT_EQUAL" => binary(|a, b| !a.equals(b)),
    58 "LESS" => binary(|a, b| a.below(b)),
    63 "LESS_EQUAL" => binary(|a, b| a.combine(Binary::LessOrEqual, b)),
    61 "GREATER" => binary(|a, b| a.above(b)),
    62 "GREATER_EQUAL" => binary(|a, b| b.combine(Binary::LessOrEqual, a)),
    86 "LOGICAL_AND" => stored(Binary::And),
    84 "LOGICAL_OR" => stored(Binary::Or),
    87 "LOGICAL_NOT" => unary(|x| !x),
    160 "BITWISE_XOR" => stored(Binary::Xor),
    161 "RIGHT_SHIFT" => stored(Binary::ShiftRight),
    64 "SELECT" => select_rows,
    123 "SELECT_V2" => |graph, op| graph.select(op.input(0)?, op.input(1)?, op.input(2)?),
    147 "BUCKETIZE" [Floats("boundaries")] => bucketize,
    53 "CAST" => cast,
    114 "QUANTIZE" => quantize,
    6 "DEQUANTIZE" => |graph, op| quantized::dequantize(graph, op.input(0)?, op.spec(0)?),
    80 "FAKE_QUANT" [Float("min"), Float("max"), Int("bits"), Byte("narrow")] => fake_quantize,
    // Sparse tensors are made dense as the file is parsed.
    124 "DENSIFY" => |_, op| op.input(0),
    134 "REAL" => |graph, op| Ok(complex_parts(graph, op)?[0]),
    133 "IMAG" => |graph, op| Ok(complex_parts(graph, op)?[1]),
    135 "COMPLEX_ABS" => |graph, op| complex_parts(graph, op).and_then(|[a, b]| graph.compute((a * a + b * b).apply(Unary::Sqrt))),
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

fn arithmetic(combine: Binary) -> impl Fn(&mut Graph, &Call) -> Result<Value> {
    move |graph, op| match combine {
        Binary::Add | Binary::Sub if op.is_exact(graph, 0)? => exact::add(graph, op, combine),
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
        false => graph.compute((a - a.combine(Binary::Mod, b)) / b),
    }
}

fn atan2(y: Value, x: Value) -> Formula {
    let angle = (y.equals(0.0) & x.equals(0.0)).pick(y, (y / x).apply(Unary::Atan));
    x.below(0.0).pick(y.below(0.0).pick(angle.clone() - PI, angle.clone() + PI), angle)
}

/// A condition of lower rank picks whole rows.
fn select_rows(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (mut condition, rank) = (op.input(0)?, graph.rank(op.input(1)?));
    if graph.rank(condition) == 1 && rank > 1 {
        condition = shapes::along_axis(graph, condition, 0, rank)?;
    }
    graph.select(condition, op.input(1)?, op.input(2)?)
}

fn bucketize(graph: &mut Graph, op: &Call) -> Result<Value> {
    let x = op.input(0).and_then(|x| graph.cast(x, DType::F64))?;
    let none = graph.full_like(DType::I32, x, 0i64)?;
    let mut boundaries = op.options.floats("boundaries").iter();
    boundaries.try_fold(none, |passed, &boundary| graph.compute(passed + (!x.below(boundary)).to(DType::I32)))
}

fn cast(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (from, to) = (op.spec(0)?, op.output()?);
    let x = match (from.is_complex, to.is_complex) {
        (true, false) => complex_parts(graph, op)?[0],
        (false, true) => {
            let (x, rank) = (op.input(0)?, graph.rank(op.input(0)?));
            graph.unsqueeze(x, rank).and_then(|real| shapes::fit(graph, real, rank, 2, 0.0))?
        }
        _ => op.input(0)?,
    };
    graph.cast(x, to.dtype)
}

fn quantize(graph: &mut Graph, op: &Call) -> Result<Value> {
    let spec = op.spec(0)?;
    if graph.is_bit_exact && spec.quantization.is_some() {
        return exact::requantize(graph, op, [f64::NEG_INFINITY, f64::INFINITY]);
    }
    op.output_quantization()?;
    quantized::dequantize(graph, op.input(0)?, spec)
}

fn fake_quantize(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (x, bits) = (op.input(0)?, op.options.int("bits"));
    ensure!((2..=16).contains(&bits), Model, "it has {bits} bits");
    let steps = ((1 << bits) - 1 - op.options.int("narrow")) as f32;
    let [least, most] = ["min", "max"].map(|name| op.options.float(name) as f32);
    let scale = (most - least) / steps;
    // The range moves so that it holds zero exactly.
    let zero = (-least / scale).clamp(0.0, steps).round();
    let [least, most, scale] = [-zero * scale, (steps - zero) * scale, scale].map(f64::from);
    let whole = quantized::round(graph, (x.at_least(least).at_most(most) - least) / scale)?;
    graph.compute(whole * scale + least)
}

fn complex_parts(graph: &mut Graph, op: &Call) -> Result<[Value; 2]> {
    let x = op.input(0)?;
    let axis = shapes::axis(-1, graph.rank(x))?;
    Ok([shapes::pick(graph, x, axis, 0)?, shapes::pick(graph, x, axis, 1)?])
}
