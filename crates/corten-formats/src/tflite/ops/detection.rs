//! Non-maximum suppression, and the decoding of SSD's boxes. Results have a fixed length, and end in zeros.

use corten_ir::{DType, Dim, Formula, Graph, Math, Reduction, Result, Unary, Value, ensure};

use super::{CUSTOM, Call};
use crate::layers::indexing::gather_elements;
use crate::layers::shapes::{fit, flat, pick, sizes, stack};

operators! {
    120 "NON_MAX_SUPPRESSION_V4" => |graph, op| suppress(graph, op).map(|[positions, _, count]| vec![positions, count]),
    121 "NON_MAX_SUPPRESSION_V5" => |graph, op| suppress(graph, op).map(Vec::from),
    CUSTOM "TFLite_Detection_PostProcess" => post_process,
}

/// The `float32` number just below `x`, for `x >= 0`: what is above it is at least `x`.
fn just_below(graph: &mut Graph, x: Value) -> Result<Value> {
    graph.compute(x * f64::from(1f32.next_down()) - f64::from(f32::MIN_POSITIVE))
}

/// For each row of `scores [classes, n]`, `most` positions of `boxes [n, 4]`: the survivors, then -1.
fn survivors(graph: &mut Graph, [boxes, scores, overlap, least]: [Value; 4], most: i64) -> Result<Value> {
    let (boxes, scores) = (graph.unsqueeze(boxes, 0)?, graph.unsqueeze(scores, 0)?);
    let kept = graph.suppress([boxes, scores, overlap, least], most.into())?;
    graph.squeeze(kept, &[0]).and_then(|kept| fit(graph, kept, 1, most, -1.0))
}

/// How many of `positions` are survivors.
fn count(graph: &mut Graph, positions: Value) -> Result<Value> {
    let total =
        graph.compute(positions.above(-1).to(DType::F32)).and_then(|ones| graph.reduce(Reduction::Sum, ones, &[0]))?;
    graph.reshape(total, &[])
}

/// The survivors' positions, their scores and their number.
fn suppress(graph: &mut Graph, op: &Call) -> Result<[Value; 3]> {
    let (boxes, scores, most, least) = (op.input(0)?, op.input(1)?, op.pinned_one(graph, 2)?, op.input(4)?);
    let sigma =
        op.optional(5).map(|sigma| graph.read_pinned(sigma)).transpose()?.and_then(|sigma| sigma.scalars().next());
    let [positions, scores] = match sigma.map_or(0.0, |sigma| sigma.float()) {
        _ if graph.is_empty(scores) || most == 0 => {
            [graph.full(DType::I64, &[most.into()], -1i64)?, graph.full(DType::F32, &[most.into()], 0.0)?]
        }
        sigma if sigma > 0.0 => soften(graph, op, most, sigma)?,
        _ => {
            let (row, overlap) = (graph.unsqueeze(scores, 0)?, just_below(graph, op.input(3)?)?);
            let positions = survivors(graph, [boxes, row, overlap, least], most).and_then(|kept| flat(graph, kept))?;
            [positions, graph.gather(scores, positions, 0)?]
        }
    };
    Ok([
        graph.compute(positions.at_least(0))?,
        graph.compute(positions.below(0).pick(0.0, scores))?,
        count(graph, positions)?,
    ])
}

/// Soft suppression: each survivor lowers the scores of the boxes that it overlaps.
fn soften(graph: &mut Graph, op: &Call, most: i64, sigma: f64) -> Result<[Value; 2]> {
    let (boxes, mut scores, least) = (op.input(0)?, op.input(1)?, op.input(4)?);
    let (first, second) = (graph.slice(boxes, 1, 0, 2, 1)?, graph.slice(boxes, 1, 2, 2, 1)?);
    let (low, high) = (graph.compute(first.at_most(second))?, graph.compute(first.at_least(second))?);
    let area = |graph: &mut Graph, sides: Formula| {
        let sides = graph.compute(sides.at_least(0.0))?;
        graph.reduce(Reduction::Product, sides, &[1]).and_then(|areas| flat(graph, areas))
    };
    let (areas, all) = (area(graph, high - low)?, graph.iota(graph.count(scores))?);
    let (mut positions, mut picked) = (Vec::new(), Vec::new());
    for _ in 0..most.min(graph.guards.pin(&graph.count(scores))) {
        let best = graph.top(scores, 0, 1, true)?;
        let mut own = |x: Value| graph.gather(x, best, 0);
        let (score, own_low, own_high, own_area) = (own(scores)?, own(low)?, own(high)?, own(areas)?);
        positions.push(graph.compute(score.above(least).pick(best, -1))?);
        picked.push(score);
        let shared = area(graph, high.at_most(own_high) - low.at_least(own_low))?;
        let overlap = graph.compute(shared.above(0.0).pick(shared / (areas + own_area - shared), 0.0))?;
        let stays = overlap.below(op.input(3)?) & !all.equals(best) & scores.above(least);
        scores = graph
            .compute(stays.pick(scores * (overlap * overlap * (-0.5 / sigma)).apply(Unary::Exp), f64::NEG_INFINITY))?;
    }
    let mut joined = |parts: &[Value]| graph.concat(parts, 0).and_then(|all| fit(graph, all, 0, most, -1.0));
    Ok([joined(&positions)?, joined(&picked)?])
}

/// Boxes `[n, 4]` by their corners, from their offsets to the anchors' centres and sizes.
fn decode(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (offsets, anchors) = (op.real(graph, 0).and_then(|x| graph.squeeze(x, &[0]))?, op.real(graph, 2)?);
    let (mut low, mut high) = (Vec::new(), Vec::new());
    for (axis, [shift, growth]) in [["y_scale", "h_scale"], ["x_scale", "w_scale"]].into_iter().enumerate() {
        let (anchor, size) = (pick(graph, anchors, 1, axis)?, pick(graph, anchors, 1, axis + 2)?);
        let center = pick(graph, offsets, 1, axis)? / op.options.float(shift) * size + anchor;
        let half = (pick(graph, offsets, 1, axis + 2)? / op.options.float(growth)).apply(Unary::Exp) * size * 0.5;
        low.push(graph.compute(center.clone() - half.clone())?);
        high.push(graph.compute(center + half)?);
    }
    stack(graph, &[low, high].concat(), 1)
}

fn post_process(graph: &mut Graph, op: &Call) -> Result<Vec<Value>> {
    let (boxes, scores) = (decode(graph, op)?, op.real(graph, 1).and_then(|x| graph.squeeze(x, &[0]))?);
    let [classes, most, per_box] =
        ["num_classes", "max_detections", "max_classes_per_detection"].map(|name| op.options.int(name));
    ensure!(classes > 0 && most > 0 && per_box > 0, Model, "its options allow no detection");
    // A background class comes first.
    let [_, columns] = sizes(graph, scores)?;
    let scores = graph.slice(scores, 1, columns - classes, classes, 1)?;
    let overlap = graph.scalar(DType::F32, op.options.float("nms_iou_threshold"))?;
    let least = graph.scalar(DType::F32, f64::from((op.options.float("nms_score_threshold") as f32).next_down()))?;

    // Each detection's box, and the labels and scores that it is reported with, as `[most]` and `[most, _]`.
    let (positions, labels, picked);
    if op.options.flag("use_regular_nms") {
        let (rows, per_class) =
            (graph.transpose(scores, &[1, 0])?, op.options.int_or("detections_per_class", 100).max(1));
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
        if !op.options.flag("use_regular_nms") {
            x = fit(graph, x, 1, per_box, 0.0)?;
        }
        let row = crate::layers::shapes::join_axes(graph, x, 0).and_then(|x| graph.unsqueeze(x, 0))?;
        fit(graph, row, 1, most.saturating_mul(per_box), 0.0)
    };
    Ok(vec![report(corners)?, report(labels)?, report(picked)?, graph.reshape(found, &[Dim::ONE])?])
}
