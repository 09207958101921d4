//! Operators on quantised activations.

use corten_ir::{DType, Dim, Formula, Graph, Math, Reduction, Result, Unary, Value};

use super::Call;
use super::casts::cast;
use super::convolutions::convolve;
use super::pools;
use crate::layers::activations::leaky_relu;
use crate::layers::shapes::{self, along_axis, fit, repeat};
use crate::layers::windows::{channels_first, channels_last};

operators! {
    "ConvInteger" => conv_integer,
    "DequantizeLinear" => dequantize_linear,
    "DynamicQuantizeLinear" => |graph, op| quantize_dynamically(graph, op.input(0)?).map(Vec::from),
    "MatMulInteger" => |graph, op| integer_product(graph, op.inputs()?, [op.optional(2), op.optional(3)]),
    "QLinearConv" => linear_conv,
    "QLinearMatMul" => linear_matmul,
    "QuantizeLinear" => quantize_linear,
    "com.microsoft.DequantizeLinear" => dequantize_linear,
    "com.microsoft.DynamicQuantizeMatMul" => dynamic_matmul,
    "com.microsoft.MatMulIntegerToFloat" => matmul_to_float,
    "com.microsoft.QGemm" => linear_gemm,
    "com.microsoft.QLinearAdd" => binary(|a, b| a + b),
    "com.microsoft.QLinearAveragePool" => pool(pools::average),
    "com.microsoft.QLinearConcat" => linear_concat,
    "com.microsoft.QLinearGlobalAveragePool" => pool(|graph, _, x| pools::globally(graph, Reduction::Mean, x)),
    "com.microsoft.QLinearLeakyRelu" => unary(|graph, op, x| graph.compute(leaky_relu(x, op.float("alpha").unwrap_or(0.01)))),
    "com.microsoft.QLinearMul" => binary(|a, b| a * b),
    "com.microsoft.QLinearSigmoid" => unary(|graph, _, x| graph.unary(Unary::Sigmoid, x)),
    "com.microsoft.QLinearSoftmax" => unary(linear_softmax),
    "com.microsoft.QLinearWhere" => linear_where,
    "com.microsoft.QuantizeLinear" => quantize_linear,
}

/// A scale and zero point as ONNX gives them: one for all, one per position of `axis`, or one per block of it.
struct Parameters {
    scale: Value,
    zero_point: Option<Value>,
    axis: i64,
    block: usize,
}

impl Parameters {
    fn new(scale: Value, zero_point: Option<Value>, axis: i64) -> Self {
        Self { scale, zero_point, axis, block: 0 }
    }

    fn of(op: &Call) -> Result<Self> {
        let block = op.int("block_size").unwrap_or(0).max(0) as usize;
        Ok(Self { block, ..Self::new(op.input(1)?, op.optional(2), op.int("axis").unwrap_or(1)) })
    }

    /// The scale or zero point with `x`'s rank.
    fn aligned(&self, graph: &mut Graph, parameter: Value, x: Value) -> Result<Value> {
        let (rank, mut shape) = (graph.rank(x), vec![Dim::ONE; graph.rank(x)]);
        if graph.rank(parameter) > 1 && graph.rank(parameter) <= rank {
            shape.splice(rank - graph.rank(parameter).., graph.shape(parameter).iter().cloned());
        } else if !graph.guards.equal(graph.count(parameter), 1) {
            shape[shapes::axis(if rank == 1 { 0 } else { self.axis }, rank)?] = graph.count(parameter);
        }
        graph.reshape(parameter, &shape)
    }

    /// The scale and zero point of each element of `x`, in `dtype`.
    fn spread(&self, graph: &mut Graph, x: Value, dtype: DType) -> Result<[Formula; 2]> {
        let mut spread = |parameter: Value| -> Result<_> {
            let mut parameter = self.aligned(graph, parameter, x)?;
            if self.block > 0 {
                let axis = shapes::axis(self.axis, graph.rank(x))?;
                parameter = repeat(graph, parameter, axis, self.block)?;
                parameter = fit(graph, parameter, axis, graph.shape(x)[axis].clone(), 0.0)?;
            }
            Ok(parameter.to(dtype))
        };
        Ok([spread(self.scale)?, self.zero_point.map_or(Ok(0.0.into()), spread)?])
    }

    fn dequantize(&self, graph: &mut Graph, x: Value, dtype: DType) -> Result<Value> {
        let [scale, zero_point] = self.spread(graph, x, dtype.accumulator())?;
        graph.compute(((x.to(dtype.accumulator()) - zero_point) * scale).to(dtype))
    }

    /// The steps of `x` before they are rounded and saturated, divided in `precision`.
    fn steps(&self, graph: &mut Graph, x: Value, precision: DType) -> Result<[Formula; 2]> {
        let [scale, zero_point] = self.spread(graph, x, precision.accumulator())?;
        Ok([(x.to(precision) / scale.to(precision)).to(precision.accumulator()), zero_point])
    }

    /// Quantises to an integer type.
    fn quantize(&self, graph: &mut Graph, x: Value, stored: DType, precision: DType) -> Result<Value> {
        let ([steps, zero_point], (least, most)) = (self.steps(graph, x, precision)?, stored.range().into_inner());
        graph.compute((steps.apply(Unary::Round) + zero_point).at_least(least as f64).at_most(most as f64).to(stored))
    }
}

/// The real numbers that `x` stands for. A vector of parameters lies along `axis`.
pub(super) fn dequantize(
    graph: &mut Graph,
    x: Value,
    scale: Value,
    zero_point: Option<Value>,
    axis: i64,
) -> Result<Value> {
    Parameters::new(scale, zero_point, axis).dequantize(graph, x, graph.dtype(scale).accumulator())
}

/// The real numbers of the input with this number, which its scale and zero point follow.
fn real_input(graph: &mut Graph, op: &Call, number: usize, axis: i64) -> Result<Value> {
    dequantize(graph, op.input(number)?, op.input(number + 1)?, op.optional(number + 2), axis)
}

/// Quantises a result by the scale with this number and the zero point that follows it.
fn quantize_result(graph: &mut Graph, op: &Call, real: Value, number: usize) -> Result<Value> {
    let stored = graph.dtype(op.optional(number + 1).map_or(op.input(0), Ok)?);
    Parameters::new(op.input(number)?, op.optional(number + 1), 0).quantize(graph, real, stored, graph.dtype(real))
}

fn dequantize_linear(graph: &mut Graph, op: &Call) -> Result<Value> {
    let dtype = op.dtype("output_dtype")?.unwrap_or(graph.dtype(op.input(1)?));
    Parameters::of(op)?.dequantize(graph, op.input(0)?, dtype)
}

fn quantize_linear(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (x, parameters) = (op.input(0)?, Parameters::of(op)?);
    let stored = op.optional(2).map(|zero| graph.dtype(zero)).or(op.dtype("output_dtype")?).unwrap_or(DType::U8);
    let precision = op.dtype("precision")?.unwrap_or(graph.dtype(parameters.scale));
    let precision = if precision.is_float() && !precision.is_narrow() { precision } else { DType::F32 };
    if !stored.is_float() {
        return parameters.quantize(graph, x, stored, precision);
    }
    let [steps, zero_point] = parameters.steps(graph, x, precision)?;
    graph.compute(steps + zero_point).and_then(|real| cast(graph, op, real, stored))
}

/// `x` as `uint8`, with the scale and zero point that fit its range.
fn quantize_dynamically(graph: &mut Graph, x: Value) -> Result<[Value; 3]> {
    let axes = Vec::from_iter(0..graph.rank(x));
    let mut extreme = |reduction| graph.reduce(reduction, x, &axes).and_then(|extreme| graph.reshape(extreme, &[]));
    let (least, most) = (extreme(Reduction::Min)?.at_most(0.0), extreme(Reduction::Max)?.at_least(0.0));
    let range = graph.compute(most - least.clone())?;
    let scale = graph.compute(range.equals(0.0).pick(1.0, range / 255.0))?;
    let zero_point = graph.compute((-least / scale).at_most(255.0).apply(Unary::Round).to(DType::U8))?;
    Ok([Parameters::new(scale, Some(zero_point), 0).quantize(graph, x, DType::U8, DType::F32)?, scale, zero_point])
}

/// `x` less its zero point, as `int32`. A vector of zero points lies along `axis`.
fn centered(graph: &mut Graph, x: Value, zero_point: Option<Value>, axis: i64) -> Result<Value> {
    let Some(zero_point) = zero_point else { return graph.cast(x, DType::I32) };
    let zero_point = Parameters::new(zero_point, None, axis).aligned(graph, zero_point, x)?;
    graph.compute(x.to(DType::I32) - zero_point.to(DType::I32))
}

fn integer_product(graph: &mut Graph, [a, b]: [Value; 2], zero_points: [Option<Value>; 2]) -> Result<Value> {
    let (a, b) = (centered(graph, a, zero_points[0], -2)?, centered(graph, b, zero_points[1], -1)?);
    shapes::matmul(graph, a, b)
}

fn conv_integer(graph: &mut Graph, op: &Call) -> Result<Value> {
    let [x, weights] = op.inputs()?;
    let (x, weights) = (centered(graph, x, op.optional(2), 1)?, centered(graph, weights, op.optional(3), 0)?);
    convolve(graph, op, x, weights).and_then(|product| channels_first(graph, product))
}

fn dynamic_matmul(graph: &mut Graph, op: &Call) -> Result<Value> {
    let [a, scale, zero_point] = quantize_dynamically(graph, op.input(0)?)?;
    let product = integer_product(graph, [a, op.input(1)?], [Some(zero_point), op.optional(3)])?;
    graph.compute(product.to(DType::F32) * (scale * op.input(2)?) + op.input_or(4, 0.0))
}

fn matmul_to_float(graph: &mut Graph, op: &Call) -> Result<Value> {
    let [a, b, a_scale, b_scale] = op.inputs()?;
    let product = integer_product(graph, [a, b], [op.optional(4), op.optional(5)])?;
    let real = product.to(DType::F32) * (a_scale.to(DType::F32) * b_scale.to(DType::F32));
    graph.compute(real.to(graph.dtype(a_scale)) + op.input_or(6, 0.0))
}

/// Adds the `int32` bias with this number, whose scale is that of the first two operands together.
fn with_bias(graph: &mut Graph, op: &Call, product: Value, number: usize) -> Result<Value> {
    let Some(bias) = op.optional(number) else { return Ok(product) };
    let scale = graph.compute(op.input(1)? * op.input(4)?).and_then(|scale| along_axis(graph, scale, 0, 1))?;
    let bias = dequantize(graph, bias, scale, None, -1)?;
    graph.compute(product + bias)
}

fn linear_conv(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (x, weights) = (real_input(graph, op, 0, 1)?, real_input(graph, op, 3, 0)?);
    let real = convolve(graph, op, x, weights).and_then(|product| with_bias(graph, op, product, 8))?;
    quantize_result(graph, op, real, 6).and_then(|result| channels_first(graph, result))
}

fn linear_matmul(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (a, b) = (real_input(graph, op, 0, -2)?, real_input(graph, op, 3, -1)?);
    shapes::matmul(graph, a, b).and_then(|real| quantize_result(graph, op, real, 6))
}

fn linear_gemm(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (a, b) = (real_input(graph, op, 0, 0)?, real_input(graph, op, 3, if op.flag("transB") { 0 } else { 1 })?);
    let real =
        super::products::transposed_product(graph, op, a, b).and_then(|product| with_bias(graph, op, product, 6))?;
    let real = graph.compute(real * op.float("alpha").unwrap_or(1.0))?;
    if op.optional(7).is_some() { quantize_result(graph, op, real, 7) } else { Ok(real) }
}

fn unary(apply: impl Fn(&mut Graph, &Call, Value) -> Result<Value>) -> impl Fn(&mut Graph, &Call) -> Result<Value> {
    move |graph, op| {
        let real = real_input(graph, op, 0, 0).and_then(|x| apply(graph, op, x))?;
        quantize_result(graph, op, real, 3)
    }
}

fn binary(apply: impl Fn(Value, Value) -> Formula) -> impl Fn(&mut Graph, &Call) -> Result<Value> {
    move |graph, op| {
        let (a, b) = (real_input(graph, op, 0, 0)?, real_input(graph, op, 3, 0)?);
        graph.compute(apply(a, b)).and_then(|real| quantize_result(graph, op, real, 6))
    }
}

fn pool(apply: impl Fn(&mut Graph, &Call, Value) -> Result<Value>) -> impl Fn(&mut Graph, &Call) -> Result<Value> {
    unary(move |graph, op, x| match op.flag("channels_last") {
        true => channels_first(graph, x).and_then(|x| apply(graph, op, x)).and_then(|x| channels_last(graph, x)),
        false => apply(graph, op, x),
    })
}

fn linear_softmax(graph: &mut Graph, op: &Call, x: Value) -> Result<Value> {
    super::norms::along_rows(graph, x, op.axis(-1, graph.rank(x))?, op.int("opset").unwrap_or(13), Graph::softmax)
}

fn linear_concat(graph: &mut Graph, op: &Call) -> Result<Value> {
    let parts = (2..op.variadic()?.len()).step_by(3).map(|number| real_input(graph, op, number, 0));
    let parts: Vec<Value> = parts.collect::<Result<_>>()?;
    let real = graph.concat(&parts, op.axis(1, graph.rank(op.input(2)?))?)?;
    quantize_result(graph, op, real, 0)
}

fn linear_where(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (a, b) = (real_input(graph, op, 1, 0)?, real_input(graph, op, 4, 0)?);
    graph.select(op.input(0)?, a, b).and_then(|real| quantize_result(graph, op, real, 7))
}
