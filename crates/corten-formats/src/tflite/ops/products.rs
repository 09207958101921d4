//! Convolutions and matrix products, in every number format.

use corten_ir::{DType, Dim, Graph, Math, Result, Value, Window, ensure};

use super::Call;
use super::Field::{self, Byte, Int, Unused};
use super::activations::fused;
use super::windows::{padded, unpadded};
use crate::layers::shapes::{self, sizes, transpose_matrices};
use crate::layers::transposed;
use crate::layers::windows::{self, kernel_of};
use crate::tflite::exact::{self, Rounding};
use crate::tflite::quantized;

const CONV: [Field; 6] =
    [Byte("valid"), Int("stride_w"), Int("stride_h"), Byte("activation"), Int("dilation_w"), Int("dilation_h")];
const DEPTHWISE: [Field; 7] = [CONV[0], CONV[1], CONV[2], Unused, CONV[3], CONV[4], CONV[5]];
const VOLUME: [Field; 8] = [CONV[0], Int("stride_d"), CONV[1], CONV[2], CONV[3], Int("dilation_d"), CONV[4], CONV[5]];

operators! {
    3 "CONV_2D" CONV => conv,
    4 "DEPTHWISE_CONV_2D" DEPTHWISE => depthwise,
    132 "CONV_3D" VOLUME => |graph, op| weighted(graph, op, Layer::PLAIN, |graph, x, w, bias| convolve(graph, op, x, w, bias)),
    67 "TRANSPOSE_CONV" [CONV[0], CONV[1], CONV[2], CONV[3]] => |graph, op| conv_transpose(graph, op, &[1, 2, 3, 0]),
    141 "CONV_3D_TRANSPOSE" VOLUME => |graph, op| conv_transpose(graph, op, &[0, 1, 2, 4, 3]),
    9 "FULLY_CONNECTED" [Byte("activation"), Byte("shuffled"), Byte("keep"), Byte("asymmetric")] => fully_connected,
    126 "BATCH_MATMUL" [Byte("transpose_a"), Byte("transpose_b"), Byte("asymmetric")] => batch_matmul,
}

/// How an operator with weights treats its inputs. The weights are input 1.
#[derive(Clone, Copy)]
struct Layer {
    /// The numbers of the other two.
    x: usize,
    bias: usize,
    rounding: Rounding,
    /// With integer weights and a real input: the first axis that shares the input's scale.
    shared_from: usize,
    asymmetric: bool,
}

impl Layer {
    const PLAIN: Self = Self { x: 0, bias: 2, rounding: Rounding::Twice, shared_from: 1, asymmetric: true };
}

/// Lowers `product`, which is given an input, weights and a bias, on the numbers that the operator's format calls for.
fn weighted(
    graph: &mut Graph,
    op: &Call,
    layer: Layer,
    product: impl Fn(&mut Graph, Value, Value, Option<Value>) -> Result<Value>,
) -> Result<Value> {
    let (x, weights) = (op.spec(layer.x)?, op.spec(1)?);
    let mut bias = op.optional(layer.bias).map(|bias| shapes::flat(graph, bias)).transpose()?;
    if op.is_exact(graph, layer.x)? {
        let is_wide = x.dtype == DType::I16 && bias.is_none_or(|bias| graph.dtype(bias) == DType::I64);
        let rounding = if is_wide && layer.rounding == Rounding::Twice { Rounding::Short } else { layer.rounding };
        let (x, weights) = (exact::centered(graph, op, layer.x)?, exact::centered(graph, op, 1)?);
        let bias = bias.map(|bias| graph.cast(bias, DType::I64)).transpose()?;
        let sums = product(graph, x, weights, bias)?;
        return exact::sums(graph, op, sums, [layer.x, 1], rounding);
    }
    let (mut input, mut factors) = (op.real(graph, layer.x)?, op.real(graph, 1)?);
    if x.is_quantized() {
        // A bias counts in steps of the product, whatever scale it declares.
        let scale = f64::from(op.quantization(layer.x)?.scale());
        let steps = Vec::from_iter(op.quantization(1)?.scales.iter().map(|&own| scale * f64::from(own)));
        let steps = quantized::vector(graph, DType::F32, &steps)?;
        bias = bias.map(|bias| graph.compute(bias.to(DType::F32) * steps)).transpose()?;
    } else if weights.is_quantized() {
        input = quantized::dynamic(graph, input, layer.shared_from, layer.asymmetric)?;
        factors = op.weights(graph, 1, op.input(1)?)?;
    }
    let bias = bias.map(|bias| graph.cast(bias, graph.dtype(input))).transpose()?;
    product(graph, input, factors, bias).and_then(|sums| graph.compute(fused(op, sums)))
}

fn biased(graph: &mut Graph, x: Value, bias: Option<Value>) -> Result<Value> {
    bias.map_or(Ok(x), |bias| graph.compute(x + bias))
}

/// `weights` are `[kernel.., channels / groups, filters]`.
fn convolve(graph: &mut Graph, op: &Call, image: Value, weights: Value, bias: Option<Value>) -> Result<Value> {
    let window = padded(graph, image, unpadded(op, &kernel_of(graph, weights)), op.options.flag("valid"))?;
    windows::grouped_conv(graph, image, weights, window).and_then(|sums| biased(graph, sums, bias))
}

fn conv(graph: &mut Graph, op: &Call) -> Result<Value> {
    let ([.., channels], [.., depth]) = (sizes::<4>(graph, op.input(0)?)?, sizes::<4>(graph, op.input(1)?)?);
    let per_channel = op.quantization(1).is_ok_and(|own| own.scales.iter().any(|&scale| scale != own.scale()));
    let layer = Layer { asymmetric: per_channel || !graph.guards.equal(channels, depth), ..Layer::PLAIN };
    weighted(graph, op, layer, |graph, image, weights, bias| {
        graph.transpose(weights, &[1, 2, 3, 0]).and_then(|weights| convolve(graph, op, image, weights, bias))
    })
}

fn depthwise(graph: &mut Graph, op: &Call) -> Result<Value> {
    weighted(graph, op, Layer::PLAIN, |graph, image, weights, bias| {
        graph.transpose(weights, &[1, 2, 0, 3]).and_then(|weights| convolve(graph, op, image, weights, bias))
    })
}

/// The transposed convolution whose result has the spatial sizes `space`. `weights` are `[kernel.., channels, filters]`.
pub fn upconvolve(
    graph: &mut Graph,
    op: &Call,
    [image, weights]: [Value; 2],
    bias: Option<Value>,
    (space, is_valid): (&[Dim], bool),
) -> Result<Value> {
    let mut window: Window = unpadded(op, &kernel_of(graph, weights));
    let inputs = windows::space(graph, image, &window)?;
    ensure!(inputs.len() == space.len(), Model, "an image of size {inputs:?} cannot become one of size {space:?}");
    for (axis, (input, output)) in inputs.iter().zip(space).enumerate() {
        let reach = |positions: &Dim| (positions - 1) * window.strides[axis] + window.span(axis);
        let total = if is_valid { Dim::ZERO } else { reach(&output.ceil_div(window.strides[axis])) - output };
        let before = Dim::from(graph.guards.pin(&total).max(0) / 2);
        (window.after[axis], window.before[axis]) = (reach(input) - &before - output, before);
    }
    transposed::conv_transpose(graph, [image, weights], bias, &window, 1)
}

/// `order` puts the weights' axes as [`upconvolve`] takes them.
fn conv_transpose(graph: &mut Graph, op: &Call, order: &[usize]) -> Result<Value> {
    let shape = op.sizes(graph, 0)?;
    ensure!(shape.len() == order.len(), Model, "{shape:?} is not the shape of its result");
    weighted(graph, op, Layer { x: 2, bias: 3, ..Layer::PLAIN }, |graph, image, weights, bias| {
        let weights = graph.transpose(weights, order)?;
        upconvolve(graph, op, [image, weights], bias, (&shape[1..shape.len() - 1], op.options.flag("valid")))
    })
}

fn fully_connected(graph: &mut Graph, op: &Call) -> Result<Value> {
    ensure!(!op.options.flag("shuffled"), Unsupported, "shuffled weights are not supported");
    let (mut shape, [units, depth]) = (graph.shape(op.input(0)?).to_vec(), sizes(graph, op.input(1)?)?);
    let mut inputs = op.inputs.clone();
    let rows = if depth.is(0) { shape.iter().rev().skip(1).product() } else { (-1).into() };
    inputs[0] = Some(shapes::reshape(graph, op.input(0)?, vec![rows, depth])?);
    let layer = Layer { rounding: Rounding::Real, asymmetric: op.options.flag("asymmetric"), ..Layer::PLAIN };
    let rows = weighted(graph, &Call { inputs, ..*op }, layer, |graph, rows, weights, bias| {
        let weights = transpose_matrices(graph, weights)?;
        graph.matmul(rows, weights).and_then(|sums| biased(graph, sums, bias))
    })?;
    let Some(last) = shape.last_mut().filter(|_| op.options.flag("keep")) else { return Ok(rows) };
    *last = units;
    graph.reshape(rows, &shape)
}

fn batch_matmul(graph: &mut Graph, op: &Call) -> Result<Value> {
    let oriented =
        |graph: &mut Graph, x, flag| if op.options.flag(flag) { transpose_matrices(graph, x) } else { Ok(x) };
    let mut inputs = op.inputs.clone();
    inputs[0] = Some(oriented(graph, op.input(0)?, "transpose_a")?);
    let (op, shared_from) = (&Call { inputs, ..*op }, graph.rank(op.input(0)?).saturating_sub(1));
    let product = |graph: &mut Graph, a, b| oriented(graph, b, "transpose_b").and_then(|b| graph.matmul(a, b));
    if op.output()?.dtype == DType::I32 {
        // LiteRT multiplies the stored numbers, whatever their zero points.
        let (a, b) = (graph.cast(op.input(0)?, DType::I32)?, graph.cast(op.input(1)?, DType::I32)?);
        return product(graph, a, b);
    }
    let layer = Layer { shared_from, asymmetric: op.options.flag("asymmetric"), ..Layer::PLAIN };
    weighted(graph, op, layer, |graph, a, b, _| product(graph, a, b))
}
