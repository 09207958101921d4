//! Quantised operators that round exactly as LiteRT's reference kernels do. All arithmetic is in `int64`.

mod fixed_point;

use corten_ir::{Binary, DType, Formula, Graph, Math, Reduction, Result, Tensor, Unary, Value, ensure, limits};
use fixed_point::{INT32_MAX, Multiplier, halve, halved, multiply, product};
pub use fixed_point::{Rounding, rescale};

use super::call::Call;
use super::ops::activations::fused_range;
use super::quantized::{self, saturate};
use crate::layers::shapes::{along_axis, sizes};

/// An input minus its zero point.
pub fn centered(graph: &mut Graph, op: &Call, number: usize) -> Result<Value> {
    quantized::centered(graph, op.input(number)?, op.quantization(number)?, DType::I64)
}

/// The output, from its distance to the zero point, within the real `range`.
pub fn finish(graph: &mut Graph, op: &Call, steps: Value, range: [f64; 2]) -> Result<Value> {
    let own = op.output_quantization()?;
    let [low, high] = range.map(|limit| (limit as f32 / own.scale()).round() as i32 as i64);
    saturate(graph, steps.at_least(low).at_most(high) + own.zero_point(), op.output()?.dtype)
}

/// The output, from sums of products of the inputs with these numbers.
pub fn sums(graph: &mut Graph, op: &Call, sums: Value, [x, weights]: [usize; 2], rounding: Rounding) -> Result<Value> {
    let (scale, output) = (op.quantization(x)?.scale(), f64::from(op.output_quantization()?.scale()));
    let is_legacy = op.spec(x)?.dtype == DType::U8 && rounding == Rounding::Twice;
    let factor =
        |&own: &f32| if is_legacy { f64::from(scale * own) } else { f64::from(scale) * f64::from(own) } / output;
    let steps = rescale(graph, sums, &Vec::from_iter(op.quantization(weights)?.scales.iter().map(factor)), rounding)?;
    finish(graph, op, steps, fused_range(op))
}

/// The first input's scale over the output's.
fn gain(op: &Call) -> Result<f64> {
    Ok(f64::from(op.quantization(0)?.scale()) / f64::from(op.output_quantization()?.scale()))
}

/// The first input under the output's scale, within the real `range`.
pub fn requantize(graph: &mut Graph, op: &Call, range: [f64; 2]) -> Result<Value> {
    let x = centered(graph, op, 0)?;
    let steps = rescale(graph, x, &[gain(op)?], Rounding::Twice)?;
    finish(graph, op, steps, range)
}

/// Adds or subtracts on a common scale that is much finer than either operand's.
pub fn add(graph: &mut Graph, op: &Call, combine: Binary) -> Result<Value> {
    let headroom: i64 = if op.output()?.dtype == DType::I16 { 1 << 15 } else { 1 << 20 };
    let common = 2.0 * f64::from(op.quantization(0)?.scale().max(op.quantization(1)?.scale()));
    let mut operand = |number: usize| {
        let fine = centered(graph, op, number).and_then(|x| graph.compute(x * headroom))?;
        rescale(graph, fine, &[f64::from(op.quantization(number)?.scale()) / common], Rounding::Twice)
    };
    let (a, b) = (operand(0)?, operand(1)?);
    let (total, output) = (graph.binary(combine, a, b)?, f64::from(op.output_quantization()?.scale()));
    let steps = rescale(graph, total, &[common / (headroom as f64 * output)], Rounding::Twice)?;
    finish(graph, op, steps, fused_range(op))
}

/// An input as comparisons see it: to eight bits after the point.
pub fn compared(graph: &mut Graph, op: &Call, number: usize) -> Result<Value> {
    let fine = centered(graph, op, number).and_then(|x| graph.compute(x * 256))?;
    rescale(graph, fine, &[op.quantization(number)?.scale().into()], Rounding::Twice)
}

/// The product of the first two inputs, in steps of the output.
fn product_steps(graph: &mut Graph, op: &Call) -> Result<Value> {
    let factor = op.quantization(0)?.scale() * op.quantization(1)?.scale() / op.output_quantization()?.scale();
    let (a, b) = (centered(graph, op, 0)?, centered(graph, op, 1)?);
    graph.compute(a * b).and_then(|both| rescale(graph, both, &[factor.into()], Rounding::Twice))
}

pub fn mul(graph: &mut Graph, op: &Call) -> Result<Value> {
    product_steps(graph, op).and_then(|steps| finish(graph, op, steps, fused_range(op)))
}

/// Leaky ReLU with `slope`, or else with the second input as its slopes.
pub fn leaky_relu(graph: &mut Graph, op: &Call, slope: Option<f64>) -> Result<Value> {
    let (x, from, to) = (centered(graph, op, 0)?, op.quantization(0)?.scale(), op.output_quantization()?.scale());
    let negative = match slope {
        Some(slope) => rescale(graph, x, &[(from * slope as f32 / to).into()], Rounding::Twice)?,
        None => product_steps(graph, op)?,
    };
    let positive = rescale(graph, x, &[(from / to).into()], Rounding::Twice)?;
    let steps = graph.compute(x.below(0).pick(negative, positive))?;
    finish(graph, op, steps, fused_range(op))
}

/// The sum or mean over `axes`. A mean's divisor becomes part of the multiplier.
pub fn sum(graph: &mut Graph, op: &Call, axes: &[usize], reduction: Reduction) -> Result<Value> {
    let x = centered(graph, op, 0)?;
    let total = graph.reduce(Reduction::Sum, x, axes)?;
    let mut multiplier = Multiplier::of(gain(op)?);
    if reduction == Reduction::Mean {
        let count = graph.guards.pin(&(graph.count(x) / graph.count(total))).max(1);
        let shift = i64::from(count.ilog2()).min(32).min(31 + multiplier.exponent);
        multiplier =
            Multiplier { mantissa: (multiplier.mantissa << shift) / count, exponent: multiplier.exponent - shift };
    }
    let steps = fixed_point::apply(graph, total, &[multiplier], Rounding::Twice)?;
    finish(graph, op, steps, fused_range(op))
}

/// `function` of each of `indices`, which lie in `-255..=255`.
fn look_up(graph: &mut Graph, indices: Formula, function: impl Fn(i64) -> i64) -> Result<Value> {
    let table = graph.constant(Tensor::new(&[511], (-255..=255).map(function).collect())?);
    let positions = graph.compute(indices + 255)?;
    graph.gather(table, positions, 0)
}

/// For 8-bit inputs, in 16-bit arithmetic.
pub fn hard_swish(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (x, fine) = (centered(graph, op, 0)?, op.quantization(0)?.scale() / 128.0);
    let [gain, gate] =
        [op.output_quantization()?.scale(), 3.0 / 32768.0].map(|unit| Multiplier::of((fine / unit).into()));
    let short = |x: i64| x.clamp(i16::MIN.into(), i16::MAX.into());
    let steps = look_up(graph, x.into(), |x| {
        let opening = multiply(short((x * 128) << (gate.exponent - 1).max(0)), gate.short(), 15);
        let opening = if gate.exponent > 0 { short(2 * opening) } else { halve(opening, -gate.exponent) };
        let gated = ((opening + (1 << 15)) >> 1) * multiply(x * 128, gain.short(), 15) / (1 << 15);
        halve(gated << gain.exponent.max(0), (-gain.exponent).max(0))
    })?;
    finish(graph, op, steps, fused_range(op))
}

/// For 8-bit inputs. The output's scale is implied: its whole range stands for zero to one.
pub fn softmax(graph: &mut Graph, op: &Call, axis: usize) -> Result<Value> {
    let (x, dtype) = (centered(graph, op, 0)?, op.output()?.dtype);
    let sharpness = op.options.float("beta") * f64::from(op.quantization(0)?.scale()) * f64::from(1 << 26);
    let multiplier = Multiplier::of(sharpness.min(INT32_MAX as f64));
    let reach = (31 << 26) >> multiplier.exponent.max(0);
    let peak = graph.reduce(Reduction::Max, x, &[axis])?;
    let powers =
        look_up(
            graph,
            x - peak,
            |gap| if gap.abs() > reach { 0 } else { fixed_point::exp(multiplier.apply(-gap.abs())) },
        )?;
    // The total has 19 bits after the point.
    let terms = graph.compute((powers + (1 << 11)).combine(Binary::ShiftRight, 12))?;
    let total = graph.reduce(Reduction::Sum, terms, &[axis])?;
    let top_bit = graph.compute(((total.to(DType::F64) + 0.5).apply(Unary::Log) / 2f64.ln()).to(DType::I64))?;
    let raised = total.combine(Binary::ShiftLeft, (Formula::from(30) - top_bit).at_least(0));
    let normal = graph.compute(raised.combine(Binary::ShiftRight, (top_bit - 30).at_least(0)))?;
    let inverse = fixed_point::reciprocal(graph, normal)?;
    let shift = graph.compute(top_bit + (12 - dtype.bits() as i64))?;
    let steps = halved(graph, product(inverse, powers), shift)?;
    saturate(graph, steps + *dtype.range().start() as i64, dtype)
}

/// Bilinear resizing. Signed types place their samples to ten bits after the point, and `uint8` in `float32`.
pub fn resize_bilinear(graph: &mut Graph, op: &Call, size: [usize; 2]) -> Result<Value> {
    let (x, dtype) = (op.input(0)?, op.spec(0)?.dtype);
    let [_, height, width, _] = sizes(graph, x)?.map(|size| graph.guards.pin(&size) as usize);
    ensure!(![height, width, size[0], size[1]].contains(&0), Model, "cannot resize an empty image");
    limits::RESIZED_AXIS.check(size[0].max(size[1]))?;
    let real = if dtype == DType::U8 { DType::F32 } else { DType::F64 };
    let mut taps = |axis: usize, from: usize, to: usize| {
        let corner = usize::from(op.options.flag("align_corners") && to > 1);
        let (span, steps, half) = (from - corner, to - corner, usize::from(op.options.flag("half_pixel")));
        let position = |at: usize| match dtype {
            DType::U8 => f64::from((at as f32 + 0.5 * half as f32) * (span as f32 / steps as f32) - 0.5 * half as f32),
            _ => {
                let stride = (1024 * span + steps / 2) / steps;
                ((at * stride + half * stride / 2) as f64 - 512.0 * half as f64) / 1024.0
            }
        };
        let inside = |index: f64| index.clamp(0.0, (from - 1) as f64);
        let mut list = |dtype, entry: &dyn Fn(f64) -> f64| {
            Tensor::from_fn(dtype, &[to], |at| entry(position(at)).into()).map(|tensor| graph.constant(tensor))
        };
        let (low, high) = (list(DType::I64, &|at| inside(at.floor()))?, list(DType::I64, &|at| inside(at.ceil()))?);
        let share = list(real, &|at| at - inside(at.floor())).and_then(|share| along_axis(graph, share, axis, 4))?;
        Result::<_>::Ok([(low, 1.0 - share), (high, share.into())])
    };
    let (rows, columns, mut mixed) = (taps(1, height, size[0])?, taps(2, width, size[1])?, Formula::from(0.0));
    for (column, across) in columns {
        for (row, down) in rows.clone() {
            let corners = graph.gather(x, row, 1).and_then(|lines| graph.gather(lines, column, 2))?;
            mixed = mixed + corners.to(real) * down * across.clone();
        }
    }
    let whole = if dtype == DType::U8 { graph.compute(mixed + 0.5)? } else { quantized::round(graph, mixed)? };
    graph.cast(whole, dtype)
}
