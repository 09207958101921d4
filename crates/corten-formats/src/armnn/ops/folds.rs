//! Reductions, norms and the decoding of boxes.

use corten_ir::{DType, Graph, Math, Reduction, Result, Unary, Value, bail, ensure};

use super::windows::on_image;
use super::{Call, LAYOUT, LAYOUT_OR_FIRST};
use crate::flatbuffer::Field::{self, Byte, Float, Int, Ints};
use crate::layers::detection;
use crate::layers::norms::{self, batch_norm_terms, log_softmax, norm_from};
use crate::layers::shapes::{self, fit};
use crate::layers::windows::{channels_first, channels_last};

const LOCAL: [Field; 7] =
    [Byte("within"), Byte("contrast"), Int("size"), Float("alpha"), Float("beta"), Float("k"), LAYOUT_OR_FIRST];
const DETECTION: [Field; 11] = [
    Int("max_detections"),
    Int("max_classes_per_detection"),
    Int("detections_per_class"),
    Float("nms_score_threshold"),
    Float("nms_iou_threshold"),
    Int("num_classes"),
    Byte("use_regular_nms"),
    Float("x_scale"),
    Float("y_scale"),
    Float("w_scale"),
    Float("h_scale"),
];

layers! {
    48 "ArgMinMax" [Byte("largest"), Int("axis")] => |graph, op| {
        let (x, axis) = op.stored(0).and_then(|x| Ok((x, op.axis(0, graph.rank(x))?)))?;
        graph.top(x, axis, 1, op.options.flag("largest")).and_then(|best| graph.squeeze(best, &[axis]))
    },
    4 "BatchNormalization" [Float("epsilon"), LAYOUT] => |graph, op| on_image(graph, op, batch_norm),
    34 "DetectionPostProcess" DETECTION => detect,
    51 "InstanceNormalization" [Float("gamma"), Float("beta"), Float("epsilon"), LAYOUT] => |graph, op| {
        on_image(graph, op, instance_norm)
    },
    32 "L2Normalization" [LAYOUT_OR_FIRST, Float("epsilon")] => l2_norm,
    52 "LogSoftmax" [Float("beta"), Int("axis")] => |graph, op| {
        sharpened(graph, op, 1.0).and_then(|(x, axis)| log_softmax(graph, x, axis))
    },
    30 "Mean" [Ints("axes"), Byte("keep")] => |graph, op| reduce(graph, op, Reduction::Mean),
    21 "Normalization" LOCAL => |graph, op| on_image(graph, op, local_response),
    61 "Reduce" [Byte("keep"), Ints("axes"), Byte("operation")] => |graph, op| {
        let all = [Reduction::Sum, Reduction::Max, Reduction::Mean, Reduction::Min, Reduction::Product];
        let code = op.options.int("operation");
        let Some(&reduction) = all.get(code as usize) else { bail!(Unsupported, "reduction {code}") };
        reduce(graph, op, reduction)
    },
    15 "Softmax" [Float("beta"), Int("axis")] => |graph, op| {
        sharpened(graph, op, 0.0).and_then(|(x, axis)| graph.softmax(x, axis))
    },
}

fn reduce(graph: &mut Graph, op: &Call, reduction: Reduction) -> Result<Value> {
    let x = op.number(graph, 0)?;
    let named = op.axes("axes", graph.rank(x))?;
    let axes = if named.is_empty() { (0..graph.rank(x)).collect() } else { named };
    let folded = graph.reduce(reduction, x, &axes)?;
    if op.options.flag("keep") { Ok(folded) } else { graph.squeeze(folded, &axes) }
}

/// A softmax's input times its `beta`, and its axis.
fn sharpened(graph: &mut Graph, op: &Call, usual_beta: f64) -> Result<(Value, usize)> {
    let x = op.real(graph, 0)?;
    Ok((graph.compute(x * op.float_or("beta", usual_beta))?, op.axis(-1, graph.rank(x))?))
}

fn batch_norm(graph: &mut Graph, op: &Call, x: Value) -> Result<Value> {
    let [mean, variance, beta, gamma] = [1, 2, 3, 4].map(|number| op.real(graph, number));
    let (affine, epsilon) = ([gamma?.into(), beta?.into()], op.options.float("epsilon"));
    let [factor, shift] = batch_norm_terms(graph, affine, [mean?, variance?], epsilon, DType::F32)?;
    graph.compute(x * factor + shift)
}

fn instance_norm(graph: &mut Graph, op: &Call, image: Value) -> Result<Value> {
    let planes = channels_first(graph, image)?;
    let normed = norm_from(graph, planes, 2, true, op.options.float("epsilon"))?;
    let result = graph.compute(normed * op.options.float("gamma") + op.options.float("beta"))?;
    channels_last(graph, result)
}

/// A tensor of lower rank has the last axes of an image.
fn l2_norm(graph: &mut Graph, op: &Call) -> Result<Value> {
    let x = op.real(graph, 0)?;
    let channels = Vec::from_iter(graph.rank(x).checked_sub(if op.is_channels_first() { 3 } else { 1 }));
    let total = graph.compute(x * x).and_then(|squares| graph.reduce(Reduction::Sum, squares, &channels))?;
    graph.compute(x / total.at_least(op.float_or("epsilon", 1e-12)).apply(Unary::Sqrt))
}

fn local_response(graph: &mut Graph, op: &Call, image: Value) -> Result<Value> {
    ensure!(!op.options.flag("contrast"), Unsupported, "normalising by local contrast");
    shapes::sizes::<4>(graph, image)?;
    // An even size counts as the next odd one.
    let (axes, size) = (if op.options.flag("within") { 1..3 } else { 3..4 }, op.options.int("size") as u32 | 1);
    norms::local_response(graph, image, axes, size as usize, ["k", "alpha", "beta"].map(|name| op.options.float(name)))
}

/// TFLite's operator, with as many rows as the outputs declare.
fn detect(graph: &mut Graph, op: &Call) -> Result<Vec<Value>> {
    let inputs = [op.real(graph, 0)?, op.real(graph, 1)?, op.real(graph, 2)?];
    let mut results = detection::post_process(graph, inputs, op.options)?;
    for (number, result) in results.iter_mut().enumerate().take(3) {
        if let Some(rows) = op.output_shape(number).unwrap_or_default().get(1) {
            *result = fit(graph, *result, 1, rows, 0.0)?;
        }
    }
    Ok(results)
}
