//! Between stored integers and the real numbers that they stand for.

use corten_ir::{DType, Dim, Formula, Graph, Math, Reduction, Result, Scalar, Tensor, Unary, Value, ensure};

use super::model::{Quantization, Spec};
use crate::layers::shapes::along_axis;

/// One number if all are equal, else a vector.
pub fn vector<T: Copy + PartialEq + Into<Scalar>>(graph: &mut Graph, dtype: DType, numbers: &[T]) -> Result<Value> {
    let shape = [numbers.len()];
    let shape = if numbers.iter().all(|&number| number == numbers[0]) { &[] } else { &shape[..] };
    Ok(graph.constant(Tensor::from_fn(dtype, shape, |at| numbers[at].into())?))
}

/// Scales or zero points, ready to broadcast over `x`.
fn laid_over<T: Copy + PartialEq + Into<Scalar>>(
    graph: &mut Graph,
    (x, axis): (Value, usize),
    dtype: DType,
    numbers: &[T],
) -> Result<Value> {
    let vector = vector(graph, dtype, numbers)?;
    if graph.rank(vector) == 0 { Ok(vector) } else { along_axis(graph, vector, axis, graph.rank(x)) }
}

fn scales(graph: &mut Graph, x: Value, own: &Quantization) -> Result<Value> {
    laid_over(graph, (x, own.axis), DType::F32, &Vec::from_iter(own.scales.iter().copied().map(f64::from)))
}

/// `x` minus its zero point, as `dtype`.
pub fn centered(graph: &mut Graph, x: Value, own: &Quantization, dtype: DType) -> Result<Value> {
    let zero_points = laid_over(graph, (x, own.axis), dtype, &own.zero_points)?;
    graph.compute(x.to(dtype) - zero_points)
}

pub fn dequantize(graph: &mut Graph, x: Value, spec: &Spec) -> Result<Value> {
    let Some(own) = &spec.quantization else { return graph.cast(x, DType::F32) };
    let (steps, scales) = (centered(graph, x, own, DType::F32)?, scales(graph, x, own)?);
    graph.compute(steps * scales)
}

/// The nearest whole number. LiteRT takes halves away from zero, and vector instructions to the even neighbour.
pub fn round(graph: &mut Graph, x: impl Into<Formula>) -> Result<Value> {
    let x = graph.compute(x)?;
    if !graph.is_bit_exact {
        return graph.unary(Unary::Round, x);
    }
    let magnitude = (x.to(DType::F64).apply(Unary::Abs) + 0.5).apply(Unary::Floor);
    graph.compute(magnitude.to(graph.dtype(x)) * x.apply(Unary::Sign))
}

/// Whole numbers as `dtype`, those beyond its range as its ends.
pub fn saturate(graph: &mut Graph, x: impl Into<Formula>, dtype: DType) -> Result<Value> {
    let mut x = graph.compute(x)?;
    if dtype.size() > 2 && graph.dtype(x).is_float() {
        x = graph.cast(x, DType::F64)?;
    }
    let (least, most) = dtype.range().into_inner();
    graph.compute(x.at_least(Scalar::Int(least)).at_most(Scalar::Int(most)).to(dtype))
}

/// A result in the type that `spec` declares.
pub fn store(graph: &mut Graph, x: Value, spec: &Spec) -> Result<Value> {
    let Some(own) = spec.quantization.as_ref().filter(|_| graph.dtype(x).is_float()) else {
        return graph.cast(x, spec.dtype);
    };
    ensure!(own.scales.iter().all(|&scale| scale > 0.0), Model, "{:?} has a scale of zero", spec.name);
    let (scales, zero_points) =
        (scales(graph, x, own)?, laid_over(graph, (x, own.axis), DType::F32, &own.zero_points)?);
    let steps = round(graph, x.to(DType::F32) / scales)?;
    saturate(graph, steps + zero_points, spec.dtype)
}

/// `x` as a dynamic-range operator sees it: rounded to `int8` with a scale of its own for each position of the axes
/// before `first`, and with a zero point too if it is `asymmetric`.
pub fn dynamic(graph: &mut Graph, x: Value, first: usize, asymmetric: bool) -> Result<Value> {
    let axes = Vec::from_iter(first..graph.rank(x));
    if graph.count(x) == Dim::ZERO {
        return Ok(x);
    }
    let (least, most) = (graph.reduce(Reduction::Min, x, &axes)?, graph.reduce(Reduction::Max, x, &axes)?);
    let (least, most) = (least.at_most(0.0), most.at_least(0.0));
    let scale = graph.compute(if asymmetric {
        (most - least.clone()) / 255.0
    } else {
        most.at_least(-least.clone()) / 127.0
    })?;
    let scale = graph.compute(scale.equals(0.0).pick(1.0, scale))?;
    let zero_point = match asymmetric {
        true => round(graph, -128.0 - least / scale).and_then(|zero_point| saturate(graph, zero_point, DType::I8))?,
        false => graph.scalar(DType::I8, 0i64)?,
    };
    let steps = round(graph, x * (1.0 / scale) + zero_point.to(DType::F32))?;
    let codes = saturate(graph, steps, DType::I8)?;
    graph.compute((codes.to(DType::F32) - zero_point.to(DType::F32)) * scale)
}
