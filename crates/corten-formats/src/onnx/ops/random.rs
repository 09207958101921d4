//! Random operators. With a `seed` attribute, a model draws the same numbers call for call after every load.

use corten_ir::{Binary, DType, Dim, Graph, Math, Reduction, Result, Value, dims};

use super::Call;
use crate::layers::random::{normal, scramble, uniform};
use crate::layers::searching::holds;
use crate::layers::shapes::{pick, sizes};

operators! {
    "Bernoulli" => bernoulli,
    "Dropout" => dropout,
    "Multinomial" => multinomial,
    "RandomNormal" => random_normal,
    "RandomNormalLike" => random_normal,
    "RandomUniform" => random_uniform,
    "RandomUniformLike" => random_uniform,
}

/// Differs from call to call and from node to node.
fn key(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (seed, node) = op.seed()?;
    let (call, entropy) = (pick(graph, seed, 0, 0)?, pick(graph, seed, 0, 1)?);
    let given = op.float("seed").map(|seed| i64::from((seed as f32).to_bits()));
    let base = given.map_or(Ok(entropy), |given| graph.scalar(DType::U32, given))?;
    let stream = scramble(graph, base).and_then(|base| graph.compute(base + node as i64))?;
    scramble(graph, stream).and_then(|stream| graph.compute(stream + call))
}

/// The result's shape and type, which are the input's if there is one.
fn wanted(graph: &Graph, op: &Call) -> Result<(Vec<Dim>, DType)> {
    let (shape, dtype) = match op.optional(0) {
        Some(like) => (graph.shape(like).to_vec(), graph.dtype(like)),
        None => (dims(op.required("shape", Call::ints)?), DType::F32),
    };
    Ok((shape, op.dtype("dtype")?.unwrap_or(dtype)))
}

fn random_uniform(graph: &mut Graph, op: &Call) -> Result<Value> {
    let ((shape, dtype), key) = (wanted(graph, op)?, key(graph, op)?);
    let (low, high) = (op.float("low").unwrap_or(0.0), op.float("high").unwrap_or(1.0));
    uniform(graph, key, &shape).and_then(|unit| graph.compute((unit * (high - low) + low).to(dtype)))
}

fn random_normal(graph: &mut Graph, op: &Call) -> Result<Value> {
    let ((shape, dtype), key) = (wanted(graph, op)?, key(graph, op)?);
    let (mean, scale) = (op.float("mean").unwrap_or(0.0), op.float("scale").unwrap_or(1.0));
    normal(graph, key, &shape).and_then(|unit| graph.compute((unit * scale + mean).to(dtype)))
}

fn bernoulli(graph: &mut Graph, op: &Call) -> Result<Value> {
    let ((shape, dtype), key) = (wanted(graph, op)?, key(graph, op)?);
    uniform(graph, key, &shape).and_then(|unit| graph.compute(unit.below(op.input(0)?.to(DType::F32)).to(dtype)))
}

fn dropout(graph: &mut Graph, op: &Call) -> Result<Vec<Value>> {
    let x = op.input(0)?;
    let (shape, dtype) = (graph.shape(x).to_vec(), graph.dtype(x));
    if !op.optional(2).map_or(Ok(false), |training| holds(graph, training))? {
        return Ok(vec![x, graph.full(if op.opset() < 10 { dtype } else { DType::Bool }, &shape, 1i64)?]);
    }
    let (ratio, key) = (op.input_or(1, 0.5).to(DType::F32), key(graph, op)?);
    let kept = uniform(graph, key, &shape).and_then(|unit| graph.compute(unit.above(ratio.clone())))?;
    Ok(vec![graph.compute(kept.pick(x / (1.0 - ratio).to(dtype), 0.0))?, kept])
}

/// A draw's class is the number of running totals that it has passed.
fn multinomial(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (logits, key) = (graph.cast(op.input(0)?, DType::F32)?, key(graph, op)?);
    let [batch, classes] = sizes(graph, logits)?;
    let totals = graph.softmax(logits, 1).and_then(|chances| graph.accumulate(Binary::Add, chances, 1))?;
    let totals = graph.unsqueeze(totals, 1)?;
    let whole = graph.slice(totals, 2, classes - 1, 1, 1)?;
    let draws = uniform(graph, key, &[batch, op.int("sample_size").unwrap_or(1).into(), Dim::ONE])?;
    let passed = graph.compute(totals.below(draws * whole).to(op.dtype("dtype")?.unwrap_or(DType::I32)))?;
    graph.reduce(Reduction::Sum, passed, &[2]).and_then(|classes| graph.squeeze(classes, &[2]))
}
