//! Operators that change a tensor's type, scale or form.

use corten_ir::{Binary, DType, Graph, Math, Reduction, Result, Scalar, Unary, Value, ensure};

use super::Call;
use super::Field::{Byte, Float, Int};
use crate::layers::{complex, shapes};
use crate::tflite::{exact, quantized};

operators! {
    53 "CAST" => cast,
    159 "BITCAST" => bitcast,
    114 "QUANTIZE" => quantize,
    6 "DEQUANTIZE" => |graph, op| quantized::dequantize(graph, op.input(0)?, op.spec(0)?),
    80 "FAKE_QUANT" [Float("min"), Float("max"), Int("bits"), Byte("narrow")] => fake_quantize,
    // Sparse tensors are made dense as the file is parsed.
    124 "DENSIFY" => |_, op| op.input(0),
    134 "REAL" => |graph, op| Ok(complex::parts(graph, op.input(0)?)?[0]),
    133 "IMAG" => |graph, op| Ok(complex::parts(graph, op.input(0)?)?[1]),
    135 "COMPLEX_ABS" => |graph, op| complex::parts(graph, op.input(0)?).and_then(|[a, b]| graph.compute((a * a + b * b).apply(Unary::Sqrt))),
}

fn cast(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (from, to) = (op.spec(0)?, op.output()?);
    let x = match (from.is_complex, to.is_complex) {
        (true, false) => complex::parts(graph, op.input(0)?)?[0],
        (false, true) => {
            let (x, rank) = (op.input(0)?, graph.rank(op.input(0)?));
            graph.unsqueeze(x, rank).and_then(|real| shapes::fit(graph, real, rank, 2, 0.0))?
        }
        _ => op.input(0)?,
    };
    let whole = graph.cast(x, to.dtype)?;
    if !graph.dtype(x).is_float() || to.dtype.is_float() || to.dtype == DType::Bool {
        return Ok(whole);
    }
    // Numbers beyond the range, and NaN, become its ends.
    let (x, [least, most]) =
        (x.to(graph.dtype(x).accumulator()), <[i128; 2]>::from(to.dtype.range().into_inner()).map(Scalar::Int));
    graph.compute(x.clone().below(most).pick(x.above(least).pick(whole, least), most))
}

/// A wider element is a last axis of narrower ones, lowest bits first.
fn bitcast(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (x, to) = (op.input(0)?, op.output()?.dtype);
    let (from, rank) = (graph.dtype(x), graph.rank(x));
    if from.size() == to.size() {
        return graph.reinterpret(x, to);
    }
    let unsigned = |dtype: DType| [DType::U8, DType::U16, DType::U32, DType::U64][dtype.size().ilog2() as usize];
    let (narrow, wide) = (from.size().min(to.size()), from.size().max(to.size()));
    let (bits, parts) = (graph.reinterpret(x, unsigned(from))?, graph.iota(wide / narrow)?);
    let shifts = parts * (8 * narrow as i64);
    let bits = if from.size() == wide {
        let bits = graph.unsqueeze(bits, rank)?;
        graph.compute(bits.combine(Binary::ShiftRight, shifts.to(unsigned(from))).to(unsigned(to)))?
    } else {
        let fits = graph.shape(x).last().is_some_and(|size| graph.guards.equal(size, wide / narrow));
        ensure!(fits, Model, "the last axis of {from} {:?} does not make one {to}", graph.shape(x));
        let placed = graph.compute(bits.to(unsigned(to)).combine(Binary::ShiftLeft, shifts.to(unsigned(to))))?;
        graph.reduce(Reduction::Sum, placed, &[rank - 1]).and_then(|sums| graph.squeeze(sums, &[rank - 1]))?
    };
    graph.reinterpret(bits, to)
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
    let steps = ((1 << bits) - 1 - i64::from(op.options.flag("narrow"))) as f32;
    let [least, most] = ["min", "max"].map(|name| op.options.float(name) as f32);
    let scale = (most - least) / steps;
    // The range moves so that it holds zero exactly.
    let zero = (-least / scale).clamp(0.0, steps).round();
    let [least, most, scale] = [-zero * scale, (steps - zero) * scale, scale].map(f64::from);
    let whole = quantized::round(graph, (x.at_least(least).at_most(most) - least) / scale)?;
    graph.compute(whole * scale + least)
}
