//! MediaPipe's custom operators. The three that work with an affine matrix are in their second version.

use corten_ir::{DType, Dim, Formula, Graph, Math, PadMode, Reduction, Result, Tensor, Unary, Value, ensure};

use super::Field::{self, Int};
use super::windows::{padded, unpadded};
use super::{CUSTOM, Call, products};
use crate::layers::blocks::depth_to_space;
use crate::layers::sampling::{self, Beyond, Interpolation};
use crate::layers::shapes::{self, along_axis, pick, sizes, stack};
use crate::layers::windows;

const WINDOW: [Field; 5] = [Int("padding"), Int("stride_w"), Int("stride_h"), Int("kernel_w"), Int("kernel_h")];

operators! {
    CUSTOM "Convolution2DTransposeBias" [WINDOW[0], WINDOW[1], WINDOW[2]] => conv_transpose,
    CUSTOM "MaxPoolingWithArgmax2D" WINDOW => pool_with_positions,
    CUSTOM "MaxUnpooling2D" WINDOW => unpool,
    CUSTOM "Landmarks2TransformMatrix" => crop_matrix,
    CUSTOM "TransformLandmarks" => transform_landmarks,
    CUSTOM "TransformTensorBilinear" => transform_image,
}

fn is_valid(op: &Call) -> bool {
    op.options.int("padding") == 2
}

fn conv_transpose(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (image, weights) = (op.input(0)?, graph.transpose(op.input(1)?, &[1, 2, 3, 0])?);
    let (inputs, kernel, strides) =
        (sizes::<4>(graph, image)?, sizes::<4>(graph, weights)?, op.options.per_axis("stride", 2, 1));
    let last_step = |axis: usize| if is_valid(op) { kernel[axis].clone() } else { strides[axis].into() };
    let space = [0, 1].map(|axis| (&inputs[axis + 1] - 1) * strides[axis] + last_step(axis));
    products::upconvolve(graph, op, [image, weights], op.optional(2), (&space, is_valid(op)))
}

/// Each window's maximum, and its row-major position within the window.
fn pool_with_positions(graph: &mut Graph, op: &Call) -> Result<Vec<Value>> {
    let image = op.input(0)?;
    let window = padded(graph, image, unpadded(op, &op.options.per_axis("kernel", 2, 1)), is_valid(op))?;
    let patches = windows::patches(graph, image, &window, PadMode::Constant(f64::NEG_INFINITY.into()))?;
    let positions = shapes::join_axes(graph, patches, 3).and_then(|taps| graph.top(taps, 3, 1, true))?;
    Ok(vec![graph.pool(Reduction::Max, image, window)?, graph.squeeze(positions, &[3])?])
}

fn unpool(graph: &mut Graph, op: &Call) -> Result<Value> {
    let kernel = op.options.per_axis("kernel", 2, 1);
    let tiles = kernel == op.options.per_axis("stride", 2, 1) && kernel.iter().all(|size| (1..1 << 15).contains(size));
    ensure!(tiles, Unsupported, "its windows must be as large as their strides");
    let (values, positions) = (graph.unsqueeze(op.input(0)?, 3)?, graph.unsqueeze(op.input(1)?, 3)?);
    let taps = graph.iota(kernel[0] * kernel[1]).and_then(|taps| graph.unsqueeze(taps, 1))?;
    let spread =
        graph.compute(positions.to(DType::F32).apply(Unary::Floor).equals(taps.to(DType::F32)).pick(values, 0.0))?;
    shapes::join_axes(graph, spread, 3).and_then(|x| depth_to_space(graph, x, [kernel[0] as i64, kernel[1] as i64]))
}

/// The matrix `[1, 4, 4]` from a crop's pixels to the image's. The crop holds some of the landmarks, and is turned so
/// that the line between two others has a given angle.
fn crop_matrix(graph: &mut Graph, op: &Call) -> Result<Value> {
    let points = shapes::reshape(graph, op.input(0)?, vec![(-1).into(), 3.into()])?;
    let points = graph.compute(points * op.options.floats("multiplier").first().copied().unwrap_or(1.0))?;
    let mut coordinates = |indices: Vec<i64>| -> Result<[Value; 2]> {
        let indices = graph.constant(Tensor::new(&[indices.len()], indices)?);
        let picked = graph.gather(points, indices, 0)?;
        Ok([pick(graph, picked, 1, 0)?, pick(graph, picked, 1, 1)?])
    };
    let [x, y] = coordinates(op.options.ints("subset_idxs"))?;
    let [left, right] = ["left_rotation_idx", "right_rotation_idx"].map(|name| coordinates(vec![op.options.int(name)]));
    let (left, right) = (left?, right?);
    let (dx, dy) = (graph.compute(right[0] - left[0])?, graph.compute(right[1] - left[1])?);
    let length = graph.compute((dx * dx + dy * dy).apply(Unary::Sqrt))?;
    let (dx, dy) = (length.equals(0.0).pick(1.0, dx / length), length.equals(0.0).pick(0.0, dy / length));
    let (sin, cos) = op.options.float("target_rotation_radians").sin_cos();
    let (cos, sin) = (graph.compute(dx.clone() * cos + dy.clone() * sin)?, graph.compute(dy * cos - dx * sin)?);

    // Along one of the crop's axes: the size of its pixels, and where it starts.
    let mut measure = |along: Formula, scale: &str, pixels: &str| -> Result<[Value; 2]> {
        let (along, scale) = (graph.compute(along)?, op.options.float(scale));
        let (least, most) = (graph.reduce(Reduction::Min, along, &[0])?, graph.reduce(Reduction::Max, along, &[0])?);
        let size = graph.compute((most - least) * scale)?;
        Ok([graph.compute(size / op.options.float(pixels))?, graph.compute((least + most - size) * 0.5)?])
    };
    let [width, u] = measure(x * cos + y * sin, "scale_x", "output_width")?;
    let [height, v] = measure(y * cos - x * sin, "scale_y", "output_height")?;
    let zero = Formula::from(graph.full(DType::F32, &[Dim::ONE], 0.0)?);
    let rows = [
        cos * width,
        -sin * height,
        zero.clone(),
        cos * u - sin * v,
        sin * width,
        cos * height,
        zero,
        sin * u + cos * v,
    ];
    let mut entries = rows.into_iter().map(|entry| graph.compute(entry)).collect::<Result<Vec<_>>>()?;
    entries.push(graph.constant(Tensor::new(&[8], vec![0f32, 0.0, 1.0, 0.0, 0.0, 0.0, 0.0, 1.0])?));
    graph.concat(&entries, 0).and_then(|entries| graph.reshape(entries, &corten_ir::dims(&[1, 4, 4])))
}

/// The points `(x, y)` under the matrix that is the second input.
fn transformed(graph: &mut Graph, op: &Call, x: Value, y: Value) -> Result<[Value; 2]> {
    let matrix = graph.reshape(op.input(1)?, &[16.into()])?;
    let mut row = |first: usize| {
        let mut entry = |column: usize| pick(graph, matrix, 0, first + column);
        let formula = x * entry(0)? + y * entry(1)? + entry(3)?;
        graph.compute(formula)
    };
    Ok([row(0)?, row(4)?])
}

fn transform_landmarks(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (points, [.., depth]) = (op.input(0)?, sizes::<3>(graph, op.input(0)?)?);
    let (x, y) = (pick(graph, points, 2, 0)?, pick(graph, points, 2, 1)?);
    let plane = transformed(graph, op, x, y).and_then(|moved| stack(graph, &moved, 2))?;
    let rest = graph.slice(points, 2, 2, depth - 2, 1)?;
    graph.concat(&[plane, rest], 2)
}

/// A sample outside the image is zero.
fn transform_image(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (image, [_, height, width, _]) = (op.input(0)?, sizes(graph, op.input(0)?)?);
    let mut pixels = |name: &str, axis: usize| {
        let steps = graph.iota(op.options.int(name)).and_then(|steps| graph.cast(steps, DType::F32))?;
        along_axis(graph, steps, axis, 3)
    };
    let (x, y) = (pixels("output_width", 2)?, pixels("output_height", 1)?);
    let [x, y] = transformed(graph, op, x, y)?;
    let (x, y) = (graph.unsqueeze(x, 0)?, graph.unsqueeze(y, 0)?);
    let samples = sampling::sample(graph, image, &[y, x], Interpolation::Linear, Beyond::Border)?;
    let (x, y) = (graph.unsqueeze(x, 3)?, graph.unsqueeze(y, 3)?);
    graph.compute((x.below(0.0) | x.above(width - 1) | y.below(0.0) | y.above(height - 1)).pick(0.0, samples))
}
