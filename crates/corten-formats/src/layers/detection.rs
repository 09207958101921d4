//! The decoding and suppression of SSD's boxes. Results have a fixed length, and end in zeros.

use corten_ir::{DType, Dim, Graph, Math, Reduction, Result, Unary, Value, ensure};

use super::indexing::gather_elements;
use super::shapes::{fit, flat, join_axes, pick, sizes, stack};
use crate::flatbuffer::Options;

/// For each row of `scores [classes, n]`, `most` positions of `boxes [n, 4]`: the survivors, then -1.
pub fn survivors(graph: &mut Graph, [boxes, scores, overlap, least]: [Value; 4], most: i64) -> Result<Value> {
    let (boxes, scores) = (graph.unsqueeze(boxes, 0)?, graph.unsqueeze(scores, 0)?);
    let kept = graph.suppress([boxes, scores, overlap, least], most.into())?;
    graph.squeeze(kept, &[0]).and_then(|kept| fit(graph, kept, 1, most, -1.0))
}

/// How many of `positions` are survivors.
pub fn count(graph: &mut Graph, positions: Value) -> Result<Value> {
    let total =
        graph.compute(positions.above(-1).to(DType::F32)).and_then(|ones| graph.reduce(Reduction::Sum, ones, &[0]))?;
    graph.reshape(total, &[])
}

/// Boxes `[n, 4]` by their corners, from their offsets to the anchors' centres and sizes.
fn decode(graph: &mut Graph, offsets: Value, anchors: Value, options: &Options) -> Result<Value> {
    let offsets = graph.squeeze(offsets, &[0])?;
    let (mut low, mut high) = (Vec::new(), Vec::new());
    for (axis, [shift, growth]) in [["y_scale", "h_scale"], ["x_scale", "w_scale"]].into_iter().enumerate() {
        let (anchor, size) = (pick(graph, anchors, 1, axis)?, pick(graph, anchors, 1, axis + 2)?);
        let center = pick(graph, offsets, 1, axis)? / options.float(shift) * size + anchor;
        let half = (pick(graph, offsets, 1, axis + 2)? / options.float(growth)).apply(Unary::Exp) * size * 0.5;
        low.push(graph.compute(center.clone() - half.clone())?);
        high.push(graph.compute(center + half)?);
    }
    stack(graph, &[low, high].concat(), 1)
}

/// The boxes, classes, scores and number of the detections. The options have TFLite's names.
pub fn post_process(
    graph: &mut Graph,
    [offsets, scores, anchors]: [Value; 3],
    options: &Options,
) -> Result<Vec<Value>> {
    let (boxes, scores) = (decode(graph, offsets, anchors, options)?, graph.squeeze(scores, &[0])?);
    let [classes, most, per_box] =
        ["num_classes", "max_detections", "max_classes_per_detection"].map(|name| options.int(name));
    ensure!(classes > 0 && most > 0 && per_box > 0, Model, "its options allow no detection");
    // A background class comes first.
    let [_, columns] = sizes(graph, scores)?;
    let scores = graph.slice(scores, 1, columns - classes, classes, 1)?;
    let overlap = graph.scalar(DType::F32, options.float("nms_iou_threshold"))?;
    let least = graph.scalar(DType::F32, f64::from((options.float("nms_score_threshold") as f32).next_down()))?;

    // Each detection's box, and the labels and scores that it is reported with, as `[most]` and `[most, _]`.
    let (positions, labels, picked);
    if options.flag("use_regular_nms") {
        let (rows, per_class) = (graph.transpose(scores, &[1, 0])?, options.int_or("detections_per_class", 100).max(1));
        let kept = survivors(graph, [boxes, rows, overlap, least], per_class)?;
        let own = gather_elements(graph, rows, kept, 1)
            .and_then(|own| graph.compute(kept.below(0).pick(f64::NEG_INFINITY, own)))?;
        let mut listed =
            |x: Value, fill| flat(graph, x).and_then(|x| fit(graph, x, 0, most.max(classes * per_class), fill));
        let (kept, own) = (listed(kept, -1.0)?, listed(own, f64::NEG_INFINITY)?);
        let best = graph.top(own, 0, most, true)?;
        positions = graph.gather(kept, best, 0)?;
        let best = graph.unsqueeze(best, 1)?;
        (labels, picked) = (graph.compute(best / per_class)?, graph.gather(own, best, 0)?);
    } else {
        let peaks = graph.reduce(Reduction::Max, scores, &[1]).and_then(|peaks| graph.transpose(peaks, &[1, 0]))?;
        positions = survivors(graph, [boxes, peaks, overlap, least], most).and_then(|kept| flat(graph, kept))?;
        let rows = graph.gather(scores, positions, 0)?;
        labels = graph.top(rows, 1, per_box.min(classes), true)?;
        picked = gather_elements(graph, rows, labels, 1)?;
    }

    let (found, shape) = (count(graph, positions)?, graph.shape(labels).to_vec());
    let positions = graph.unsqueeze(positions, 1).and_then(|positions| graph.broadcast(positions, &shape))?;
    let corners = graph.gather(boxes, positions, 0)?;
    let mut report = |x: Value| {
        let rest = graph.shape(x)[2..].to_vec();
        let positions = graph.reshape(positions, &[&shape[..], &vec![Dim::ONE; rest.len()]].concat())?;
        let mut x = graph.compute(positions.below(0).pick(0.0, x.to(DType::F32)))?;
        if !options.flag("use_regular_nms") {
            x = fit(graph, x, 1, per_box, 0.0)?;
        }
        let row = join_axes(graph, x, 0).and_then(|x| graph.unsqueeze(x, 0))?;
        fit(graph, row, 1, most.saturating_mul(per_box), 0.0)
    };
    Ok(vec![report(corners)?, report(labels)?, report(picked)?, graph.reshape(found, &[Dim::ONE])?])
}
