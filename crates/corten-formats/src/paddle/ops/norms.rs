//! Normalisation and softmax.

use corten_ir::{Dim, Formula, Graph, Math, Result, Value, ensure};

use super::Call;
use super::windows::on_channels_last;
use crate::layers::norms::{batch_norm_terms, log_softmax, norm_from};
use crate::layers::shapes::{self, along_axis, split_axis};

operators! {
    "batch_norm sync_batch_norm" "X Mean Variance Scale Bias data_format|data_layout" => |graph, op| {
        on_channels_last(graph, op, op.x()?, |graph, x| batch_norm(graph, op, x))
    },
    "group_norm" "X Scale Bias data_format|data_layout" => |graph, op| {
        op.count(graph, "groups").and_then(|groups| group_norm(graph, op, Some(groups.into())))
    },
    "instance_norm" "X Scale Bias" => |graph, op| group_norm(graph, op, None),
    "layer_norm" "X Scale Bias" => layer_norm,
    "log_softmax" "X" => |graph, op| {
        let x = op.x()?;
        op.axis(graph, -1, graph.rank(x)).and_then(|axis| log_softmax(graph, x, axis))
    },
    "softmax" "X" => |graph, op| {
        let x = op.x()?;
        op.axis(graph, -1, graph.rank(x)).and_then(|axis| graph.softmax(x, axis))
    },
}

fn epsilon(op: &Call) -> f64 {
    op.float("epsilon", 1e-5)
}

/// The scale and the bias, each arranged by `place`, or what stands for an absent one.
fn affine(op: &Call, mut place: impl FnMut(Value) -> Result<Value>) -> Result<[Formula; 2]> {
    let mut term =
        |name, absent: f64| op.optional(name)?.map_or(Ok(absent.into()), |own| place(own).map(Formula::from));
    Ok([term("Scale", 1.0)?, term("Bias", 0.0)?])
}

fn batch_norm(graph: &mut Graph, op: &Call, x: Value) -> Result<Value> {
    let (dtype, statistics) = (graph.dtype(x), [op.input("Mean")?, op.input("Variance")?]);
    let [factor, shift] = batch_norm_terms(graph, affine(op, Ok)?, statistics, epsilon(op), dtype.accumulator())?;
    graph.compute(x * factor.to(dtype) + shift.to(dtype))
}

/// Without `groups`, each channel is one.
fn group_norm(graph: &mut Graph, op: &Call, groups: Option<Dim>) -> Result<Value> {
    let (rank, dtype) = (graph.rank(op.x()?), graph.dtype(op.x()?));
    ensure!(rank >= 2, Model, "its input has no channels");
    let channels = if op.is_channels_last() { rank - 1 } else { 1 };
    let x = graph.move_axis(op.x()?, channels, 1)?;
    let shape = graph.shape(x).to_vec();
    let grouped = split_axis(graph, x, 1, groups.unwrap_or(shape[1].clone()))?;
    let normed = norm_from(graph, grouped, 2, true, epsilon(op)).and_then(|normed| graph.reshape(normed, &shape))?;
    let [scale, bias] = affine(op, |vector| along_axis(graph, vector, 1, rank))?;
    graph.compute(normed * scale.to(dtype) + bias.to(dtype)).and_then(|result| graph.move_axis(result, 1, channels))
}

fn layer_norm(graph: &mut Graph, op: &Call) -> Result<Value> {
    let x = op.x()?;
    let (first, dtype) = (shapes::axis(op.int(graph, "begin_norm_axis", 1)?, graph.rank(x))?, graph.dtype(x));
    let (normed, row) = (norm_from(graph, x, first, true, epsilon(op))?, graph.shape(x)[first..].to_vec());
    let [scale, bias] = affine(op, |vector| graph.reshape(vector, &row))?;
    graph.compute(normed * scale.to(dtype) + bias.to(dtype))
}
