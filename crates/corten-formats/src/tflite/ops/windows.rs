//! Pooling and resizing, and the windows that convolution shares with them.

use corten_ir::{DType, Graph, Math, Reduction, Result, Tensor, Unary, Value, Window, bail, ensure, limits};

use super::Field::{self, Byte, Int, Unused};
use super::activations::{fused, fused_range};
use super::{CUSTOM, Call};
use crate::layers::resizing;
use crate::layers::shapes::sizes;
use crate::layers::windows::{self, average_pool};
use crate::tflite::{exact, quantized};

const POOL: [Field; 6] =
    [Byte("valid"), Int("stride_w"), Int("stride_h"), Int("kernel_w"), Int("kernel_h"), Byte("activation")];

operators! {
    1 "AVERAGE_POOL_2D" POOL => |graph, op| average(graph, op, plane(graph, op)?),
    17 "MAX_POOL_2D" POOL => |graph, op| maximum(graph, op, plane(graph, op)?),
    12 "L2_POOL_2D" POOL => root_mean_square,
    CUSTOM "AveragePool3D" => |graph, op| average(graph, op, volume(graph, op)?),
    CUSTOM "MaxPool3D" => |graph, op| maximum(graph, op, volume(graph, op)?),
    23 "RESIZE_BILINEAR" [Unused, Unused, Byte("align_corners"), Byte("half_pixel")] => resize_bilinear,
    97 "RESIZE_NEAREST_NEIGHBOR" [Byte("align_corners"), Byte("half_pixel")] => resize_nearest,
}

/// The window that the options describe, without its padding.
pub fn unpadded(op: &Call, kernel: &[usize]) -> Window {
    let (strides, dilations) =
        (op.options.per_axis("stride", kernel.len(), 1), op.options.per_axis("dilation", kernel.len(), 1));
    Window { strides, dilations, ..Window::new(kernel) }
}

pub fn padded(graph: &Graph, image: Value, mut window: Window, is_valid: bool) -> Result<Window> {
    windows::space(graph, image, &window)?;
    if !is_valid {
        windows::pad_same(graph, image, &mut window, false)?;
    }
    Ok(window)
}

fn plane(graph: &Graph, op: &Call) -> Result<Window> {
    padded(graph, op.input(0)?, unpadded(op, &op.options.per_axis("kernel", 2, 1)), op.options.flag("valid"))
}

fn volume(graph: &Graph, op: &Call) -> Result<Window> {
    let space =
        |name: &str| Vec::from_iter(op.options.ints(name).into_iter().skip(1).take(3).map(|size| size as usize));
    let window = Window { strides: space("strides"), ..Window::new(&space("ksize")) };
    padded(graph, op.input(0)?, window, op.options.text("padding") == "VALID")
}

/// The fused activation of a pool's result, which is not yet rounded. Pools keep their input's scale.
fn activate(graph: &mut Graph, op: &Call, pooled: Value) -> Result<Value> {
    let output = op.output()?;
    let Some(own) = output.quantization.as_ref().filter(|_| output.is_quantized()) else {
        return graph.compute(fused(op, pooled));
    };
    if graph.dtype(pooled) == output.dtype && !op.options.flag("activation") {
        return Ok(pooled);
    }
    let [low, high] =
        fused_range(op).map(|limit| f64::from((limit as f32 / own.scale()).round()) + own.zero_point() as f64);
    let whole = quantized::round(graph, pooled.to(DType::F32))?;
    let (least, most) = output.dtype.range().into_inner();
    graph.compute(whole.at_least(low.max(least as f64)).at_most(high.min(most as f64)).to(output.dtype))
}

fn average(graph: &mut Graph, op: &Call, window: Window) -> Result<Value> {
    let image = graph.cast(op.input(0)?, DType::F32)?;
    average_pool(graph, image, window, false, false).and_then(|means| activate(graph, op, means))
}

fn maximum(graph: &mut Graph, op: &Call, window: Window) -> Result<Value> {
    graph.pool(Reduction::Max, op.input(0)?, window).and_then(|peaks| activate(graph, op, peaks))
}

fn root_mean_square(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (x, window) = (op.real(graph, 0)?, plane(graph, op)?);
    let means = graph.compute(x * x).and_then(|squares| average_pool(graph, squares, window, false, false))?;
    graph.compute(fused(op, means.apply(Unary::Sqrt)))
}

fn resize_bilinear(graph: &mut Graph, op: &Call) -> Result<Value> {
    let [height, width] = &op.sizes(graph, 1)?[..] else { bail!(Model, "it needs a height and a width") };
    ensure!(
        graph.guards.less(0, height) && graph.guards.less(0, width),
        Model,
        "cannot resize to {height:?} by {width:?}"
    );
    let dtype = op.spec(0)?.dtype;
    if graph.is_bit_exact && !dtype.is_float() {
        return exact::resize_bilinear(graph, op, [height, width].map(|size| graph.guards.pin(size) as usize));
    }
    let sampling = resizing::sampling(true, op.options.flag("align_corners"), op.options.flag("half_pixel"));
    let image = graph.cast(op.input(0)?, DType::F32)?;
    let resized = graph.resize(image, &[(1, height.clone(), sampling), (2, width.clone(), sampling)])?;
    if dtype.is_float() { Ok(resized) } else { graph.compute(resized.apply(Unary::Round).to(dtype)) }
}

fn resize_nearest(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (mut image, (corners, half)) =
        (op.input(0)?, (op.options.flag("align_corners"), op.options.flag("half_pixel")));
    let [_, height, width, _] = sizes(graph, image)?.map(|size| graph.guards.pin(&size) as usize);
    let (sampling, mut changes) = (resizing::sampling(false, corners, half), Vec::new());
    let [new_height, new_width] = op.pinned(graph, 1)?[..] else { bail!(Model, "it needs a height and a width") };
    for (axis, from, to) in [(1, height, new_height), (2, width, new_width)] {
        ensure!(from > 0 && to > 0, Model, "cannot resize an axis of size {from} to {to}");
        limits::RESIZED_AXIS.check(to)?;
        let (to, corner) = (to as usize, usize::from(corners && to > 1));
        let stride = (from - corner) as f32 / (to - corner) as f32;
        let source = |at: usize| match (at as f32 + if half { 0.5 } else { 0.0 }) * stride {
            position if corners => (position.round() as usize).min(from - 1),
            position => (position as usize).min(from - 1),
        };
        // At some sizes, LiteRT's `float32` positions fall on the other side of a pixel's edge.
        if sampling.taps(from, to)?.sources.into_iter().eq((0..to).map(source)) {
            changes.push((axis, to.into(), sampling));
        } else {
            let sources = graph.constant(Tensor::from_fn(DType::I64, &[to], |at| (source(at) as i64).into())?);
            image = graph.gather(image, sources, axis)?;
        }
    }
    graph.resize(image, &changes)
}
