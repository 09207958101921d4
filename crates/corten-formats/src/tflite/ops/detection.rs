//! Non-maximum suppression, and the decoding of SSD's boxes. Results have a fixed length, and end in zeros.

use corten_ir::{DType, Formula, Graph, Math, Reduction, Result, Unary, Value};

use super::{CUSTOM, Call};
use crate::layers::detection::{count, post_process, survivors};
use crate::layers::shapes::{fit, flat};

operators! {
    120 "NON_MAX_SUPPRESSION_V4" => |graph, op| suppress(graph, op).map(|[positions, _, count]| vec![positions, count]),
    121 "NON_MAX_SUPPRESSION_V5" => |graph, op| suppress(graph, op).map(Vec::from),
    CUSTOM "TFLite_Detection_PostProcess" => |graph, op| {
        let inputs = [op.real(graph, 0)?, op.real(graph, 1)?, op.real(graph, 2)?];
        post_process(graph, inputs, op.options)
    },
}

/// The `float32` number just below `x`, for `x >= 0`: what is above it is at least `x`.
fn just_below(graph: &mut Graph, x: Value) -> Result<Value> {
    graph.compute(x * f64::from(1f32.next_down()) - f64::from(f32::MIN_POSITIVE))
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
