//! Convolutions, matrix products, pooling and resizing.

use corten_ir::{Dim, Graph, Math, Reduction, Result, Unary, Value, Window, ensure};

use super::{Call, LAYOUT, LAYOUT_OR_FIRST};
use crate::flatbuffer::Field::{self, Byte, Int};
use crate::layers::resizing;
use crate::layers::shapes::{self, join_axes, sizes, transpose_matrices};
use crate::layers::transposed::conv_transpose;
use crate::layers::windows::{average_pool, grouped_conv, kernel_of, rounded_up, space};
use crate::tflite::quantized::dequantize;

const PLANE: [Field; 10] = [
    Int("before_w"),
    Int("after_w"),
    Int("before_h"),
    Int("after_h"),
    Int("stride_w"),
    Int("stride_h"),
    Int("dilation_w"),
    Int("dilation_h"),
    Byte("bias"),
    LAYOUT_OR_FIRST,
];
const TRANSPOSED: [Field; 8] = [PLANE[0], PLANE[1], PLANE[2], PLANE[3], PLANE[4], PLANE[5], PLANE[8], PLANE[9]];
const VOLUME: [Field; 14] = [
    PLANE[0],
    PLANE[1],
    PLANE[2],
    PLANE[3],
    Int("before_d"),
    Int("after_d"),
    PLANE[4],
    PLANE[5],
    Int("stride_d"),
    PLANE[6],
    PLANE[7],
    Int("dilation_d"),
    PLANE[8],
    LAYOUT,
];
const POOL: [Field; 12] = [
    Byte("method"),
    PLANE[0],
    PLANE[1],
    PLANE[2],
    PLANE[3],
    Int("kernel_w"),
    Int("kernel_h"),
    PLANE[4],
    PLANE[5],
    Byte("round_up"),
    Byte("exclude_padding"),
    LAYOUT,
];
const VOLUME_POOL: [Field; 16] = [
    POOL[0],
    PLANE[0],
    PLANE[1],
    PLANE[2],
    PLANE[3],
    VOLUME[4],
    VOLUME[5],
    POOL[5],
    POOL[6],
    Int("kernel_d"),
    PLANE[4],
    PLANE[5],
    VOLUME[8],
    POOL[9],
    POOL[10],
    LAYOUT,
];
const BATCHED: [Field; 6] = [
    Byte("transpose_0"),
    Byte("transpose_1"),
    Byte("adjoint_0"),
    Byte("adjoint_1"),
    Byte("layout_0"),
    Byte("layout_1"),
];
const RESIZE: [Field; 6] = [Int("height"), Int("width"), Byte("bilinear"), LAYOUT, Byte("corners"), Byte("half_pixel")];

layers! {
    69 "BatchMatMul" BATCHED => batch_matmul,
    6 "Convolution2d" PLANE => |graph, op| filters_first(graph, op).and_then(|weights| convolve(graph, op, weights)),
    66 "Convolution3d" VOLUME => |graph, op| op.real(graph, 1).and_then(|weights| convolve(graph, op, weights)),
    7 "DepthwiseConvolution2d" PLANE => depthwise,
    8 "FullyConnected" [Byte("bias"), Byte("transposed")] => fully_connected,
    13 "Pooling2d" POOL => |graph, op| on_image(graph, op, pool),
    67 "Pooling3d" VOLUME_POOL => |graph, op| on_image(graph, op, pool),
    45 "Resize" RESIZE => |graph, op| on_image(graph, op, resize),
    26 "ResizeBilinear" [RESIZE[1], RESIZE[0], LAYOUT, RESIZE[4], RESIZE[5]] => |graph, op| on_image(graph, op, resize),
    44 "TransposeConvolution2d" TRANSPOSED => |graph, op| on_image(graph, op, transposed),
}

/// Does `work` on the real numbers of the first input, channels last.
pub(super) fn on_image(
    graph: &mut Graph,
    op: &Call,
    work: impl FnOnce(&mut Graph, &Call, Value) -> Result<Value>,
) -> Result<Value> {
    op.real(graph, 0).and_then(|image| op.on_channels_last(graph, image, |graph, image| work(graph, op, image)))
}

fn window(graph: &Graph, op: &Call, image: Value, kernel: Vec<usize>) -> Result<Window> {
    let each = |name, default| op.options.per_axis(name, kernel.len(), default);
    let [before, after] = ["before", "after"].map(|side| corten_ir::dims(&each(side, 0)));
    let window = Window { strides: each("stride", 0), dilations: each("dilation", 1), before, after, kernel };
    space(graph, image, &window).map(|_| window)
}

/// The weights as `[kernel.., channels, filters]`. The file has the filters first, and then the image's order.
fn filters_first(graph: &mut Graph, op: &Call) -> Result<Value> {
    let weights = op.real(graph, 1)?;
    graph.transpose(weights, if op.is_channels_first() { &[2, 3, 1, 0] } else { &[1, 2, 3, 0] })
}

fn bias(graph: &mut Graph, op: &Call) -> Result<Option<Value>> {
    op.options.flag("bias").then(|| op.real(graph, 2).and_then(|bias| shapes::flat(graph, bias))).transpose()
}

fn biased(graph: &mut Graph, op: &Call, sums: Value) -> Result<Value> {
    bias(graph, op)?.map_or(Ok(sums), |bias| graph.compute(sums + bias))
}

fn convolve(graph: &mut Graph, op: &Call, weights: Value) -> Result<Value> {
    on_image(graph, op, |graph, op, image| {
        let window = window(graph, op, image, kernel_of(graph, weights))?;
        grouped_conv(graph, image, weights, window).and_then(|sums| biased(graph, op, sums))
    })
}

fn depthwise(graph: &mut Graph, op: &Call) -> Result<Value> {
    let mut weights = op.stored(1)?;
    if op.has_old_layout {
        weights = graph.transpose(weights, &[2, 3, 1, 0]).and_then(|weights| join_axes(graph, weights, 2))?;
        weights = graph.unsqueeze(weights, 0)?;
    }
    let weights = dequantize(graph, weights, op.inputs[1].1)?;
    graph.transpose(weights, &[1, 2, 0, 3]).and_then(|weights| convolve(graph, op, weights))
}

/// The declared shape may ask for more than the padding leaves.
fn transposed(graph: &mut Graph, op: &Call, image: Value) -> Result<Value> {
    let (weights, bias) = (filters_first(graph, op)?, bias(graph, op)?);
    let mut window = window(graph, op, image, kernel_of(graph, weights))?;
    let wanted = op.output_shape(0).unwrap_or_default().into_iter().skip(if op.is_channels_first() { 2 } else { 1 });
    for (axis, (size, len)) in space(graph, image, &window)?.into_iter().zip(wanted).enumerate() {
        window.after[axis] = (size - 1) * window.strides[axis] + window.span(axis) - &window.before[axis] - len;
    }
    conv_transpose(graph, [image, weights], bias, &window, 1)
}

fn fully_connected(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (x, weights) = (op.real(graph, 0)?, op.real(graph, 1)?);
    let weights = if op.options.flag("transposed") { transpose_matrices(graph, weights)? } else { weights };
    let [depth, _] = sizes(graph, weights)?;
    let rows = shapes::reshape(graph, x, vec![Dim::fixed(-1), depth])?;
    graph.matmul(rows, weights).and_then(|sums| biased(graph, op, sums))
}

fn batch_matmul(graph: &mut Graph, op: &Call) -> Result<Value> {
    let mut operand = |number: usize| {
        let option = |name: &str, default| op.options.int_or(&format!("{name}_{number}"), default);
        ensure!(option("adjoint", 0) == 0 && option("layout", 1) % 2 == 1, Unsupported, "adjugates, or channels last");
        op.real(graph, number)
            .and_then(|x| if option("transpose", 0) == 0 { Ok(x) } else { transpose_matrices(graph, x) })
    };
    let (a, b) = (operand(0)?, operand(1)?);
    graph.matmul(a, b)
}

fn pool(graph: &mut Graph, op: &Call, image: Value) -> Result<Value> {
    let rank = graph.rank(image).saturating_sub(2);
    let is_global = op.options.per_axis("stride", rank, 0).iter().all(|&stride| stride == 0);
    let (round_up, count_padding) = (op.options.flag("round_up"), !op.options.flag("exclude_padding"));
    let fold = |graph: &mut Graph, reduction, x| {
        if is_global {
            return graph.reduce(reduction, x, &Vec::from_iter(1..=rank));
        }
        let window = window(graph, op, x, op.options.per_axis("kernel", rank, 0))?;
        match reduction {
            Reduction::Mean => average_pool(graph, x, window, count_padding, round_up),
            _ => graph.pool(reduction, x, if round_up { rounded_up(graph, &window) } else { window }),
        }
    };
    match op.options.int("method") {
        0 => fold(graph, Reduction::Max, image),
        1 => fold(graph, Reduction::Mean, image),
        _ => {
            let means = graph.compute(image * image).and_then(|squares| fold(graph, Reduction::Mean, squares))?;
            graph.compute(means.apply(Unary::Sqrt))
        }
    }
}

fn resize(graph: &mut Graph, op: &Call, image: Value) -> Result<Value> {
    let is_bilinear = op.options.flag("bilinear") || op.layer.kind.name == "ResizeBilinear";
    let sampling = resizing::sampling(is_bilinear, op.options.flag("corners"), op.options.flag("half_pixel"));
    let [height, width] = ["height", "width"].map(|name| op.options.int(name).into());
    graph.resize(image, &[(1, height, sampling), (2, width, sampling)])
}
