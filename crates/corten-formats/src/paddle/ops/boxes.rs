//! Non-maximum suppression over several classes.

use corten_ir::{DType, Dim, Graph, Math, Reduction, Result, Tensor, Value, ensure};

use super::Call;
use crate::layers::indexing::{coordinates, gather_elements, gather_nd, scatter_elements};
use crate::layers::searching::{true_positions, unravel};
use crate::layers::shapes::{flat, flatten_from, sizes, stack};

operators! {
    "multiclass_nms3" "BBoxes Scores RoisNum" => multiclass,
}

/// Gives rows of a class, a score and a box; each row's place among all boxes; and each image's number of rows.
fn multiclass(graph: &mut Graph, op: &Call) -> Result<Vec<Value>> {
    let (boxes, scores) = (op.input("BBoxes")?, op.input("Scores")?);
    ensure!(graph.rank(scores) == 3, Unsupported, "boxes that differ from class to class");
    ensure!(op.float("nms_eta", 1.0) >= 1.0, Unsupported, "a threshold that adapts (nms_eta below 1)");
    let ([batch, _, count], dtype) = (sizes(graph, scores)?, graph.dtype(scores));
    let mut limit =
        |name, all: &Dim| op.int(graph, name, -1).map(|most| (most >= 0).then(|| graph.guards.min(most, all)));
    let (considered, most) = (limit("nms_top_k", &count)?, limit("keep_top_k", &Dim::fixed(i32::MAX.into()))?);

    let considered = considered.unwrap_or(count.clone());
    let kept = survivors(graph, op, [boxes, scores], &considered, most.clone().unwrap_or(count.clone()))?;
    let shape = graph.shape(kept).to_vec();
    let (classes, background) = (coordinates(graph, &shape, 1)?, op.int(graph, "background_label", 0)?);
    let chosen = graph.compute(kept.above(-1) & !classes.equals(background))?;
    let kept_scores = gather_elements(graph, scores, kept, 2)?;
    let mut chosen = flatten_from(graph, chosen, 1)?;
    if let Some(most) = most.filter(|most| graph.guards.less(most, &graph.shape(chosen)[1])) {
        let all =
            flatten_from(graph, kept_scores, 1).and_then(|all| graph.compute(chosen.pick(all, f64::NEG_INFINITY)))?;
        let best = graph.top(all, 1, most, true)?;
        let none = graph.full(DType::Bool, &[batch.clone(), graph.shape(chosen)[1].clone()], false)?;
        let marks = gather_elements(graph, chosen, best, 1)?;
        chosen = scatter_elements(graph, [none, best, marks], 1, None)?;
    }

    let positions = true_positions(graph, chosen)?;
    let place = unravel(graph, positions, &shape)?;
    let mut at_positions = |all| flat(graph, all).and_then(|all| graph.gather(all, positions, 0));
    let (own, score) = (at_positions(kept)?, at_positions(kept_scores)?);
    let (index, class) = (graph.compute(place[0] * &count + own)?, graph.cast(place[1], dtype)?);
    let corners = graph.reshape(boxes, &[batch * count, 4.into()]).and_then(|all| graph.gather(all, index, 0))?;
    let rows = stack(graph, &[class, score], 1).and_then(|start| graph.concat(&[start, corners], 1))?;
    let index = graph.cast(index, DType::I32).and_then(|index| graph.unsqueeze(index, 1))?;
    let counts = graph.cast(chosen, DType::I32).and_then(|ones| graph.reduce(Reduction::Sum, ones, &[1]))?;
    Ok(vec![rows, index, flat(graph, counts)?])
}

/// For each image and class, at `most` boxes that survive among the `considered` best: best first, then -1.
fn survivors(graph: &mut Graph, op: &Call, [boxes, scores]: [Value; 2], considered: &Dim, most: Dim) -> Result<Value> {
    let ([batch, classes, _], dtype) = (sizes(graph, scores)?, graph.dtype(scores));
    // Corners that count pixels both lie inside the box.
    let growth = if op.float("normalized", 1.0) == 0.0 { 1.0 } else { 0.0 };
    let growth = graph.constant(Tensor::new(&[4], vec![0.0, 0.0, growth, growth])?);
    let boxes = graph.compute(boxes + growth.to(dtype))?;

    let order = graph.top(scores, 2, considered, true)?;
    let (scores, indices) = (gather_elements(graph, scores, order, 2)?, graph.unsqueeze(order, 3)?);
    let (boxes, groups) = (gather_nd(graph, boxes, indices, 1)?, &batch * &classes);
    let boxes = graph.reshape(boxes, &[groups.clone(), considered.clone(), 4.into()])?;
    let scores = graph.reshape(scores, &[groups, Dim::ONE, considered.clone()])?;
    let overlap = graph.scalar(dtype, op.float("nms_threshold", 0.3))?;
    let least_score = graph.scalar(dtype, op.float("score_threshold", 0.0))?;
    let kept = graph.suppress([boxes, scores, overlap, least_score], most)?;
    let kept = graph.reshape(kept, &[batch, classes, graph.shape(kept)[2].clone()])?;
    let original = gather_elements(graph, order, kept, 2)?;
    graph.compute(kept.below(0).pick(kept, original))
}
