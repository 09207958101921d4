//! Classification losses.

use corten_ir::{DType, Graph, Math, Reduction, Result, Value, bail};

use super::Call;
use crate::layers::indexing::gather_elements;
use crate::layers::norms::log_softmax;
use crate::layers::shapes::flat;

operators! {
    "NegativeLogLikelihoodLoss" => |graph, op| loss(graph, op, op.input(0)?),
    "SoftmaxCrossEntropyLoss" => |graph, op| {
        let log_chances = log_softmax(graph, op.input(0)?, 1)?;
        Ok(vec![loss(graph, op, log_chances)?, log_chances])
    },
}

fn loss(graph: &mut Graph, op: &Call, log_chances: Value) -> Result<Value> {
    let (targets, dtype) = (graph.cast(op.input(1)?, DType::I64)?, graph.dtype(log_chances));
    let ignored = op.int("ignore_index").map_or(targets.below(targets), |ignored| targets.equals(ignored));
    let classes = graph.compute(ignored.clone().pick(0, targets))?;
    let chosen = graph.unsqueeze(classes, 1).and_then(|classes| gather_elements(graph, log_chances, classes, 1))?;
    let weights = match op.optional(2) {
        Some(by_class) => graph.gather(by_class, classes, 0)?,
        None => graph.scalar(dtype, 1.0)?,
    };
    let losses =
        graph.squeeze(chosen, &[1]).and_then(|chosen| graph.compute(ignored.clone().pick(0.0, -chosen * weights)))?;
    let weights = graph.compute(ignored.pick(0.0, weights))?;
    let mut sum = |x: Value| {
        let wide = graph.cast(x, dtype.accumulator()).and_then(|x| flat(graph, x))?;
        graph.reduce(Reduction::Sum, wide, &[0]).and_then(|sum| graph.reshape(sum, &[]))
    };
    let result = match op.text("reduction").unwrap_or("mean") {
        "none" => losses.into(),
        "sum" => sum(losses)?.into(),
        "mean" => sum(losses)? / sum(weights)?,
        other => bail!(Model, "there is no reduction {other:?}"),
    };
    graph.compute(result.to(dtype))
}
