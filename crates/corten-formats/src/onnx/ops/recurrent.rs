//! Recurrent layers.

use corten_ir::{Dim, Graph, Result, Value, bail, ensure};

use super::Call;
use super::activations::{Activation, named};
use super::quantized::dequantize;
use crate::layers::recurrent::{self, Cell, Layer};
use crate::layers::shapes::{fit, pick, sizes, split_axis, stack, transpose_matrices};

operators! {
    "GRU" => |graph, op| layer(graph, op, Kind::Gru, stored),
    "LSTM" => |graph, op| layer(graph, op, Kind::Lstm, stored),
    "RNN" => |graph, op| layer(graph, op, Kind::Plain, stored),
    "com.microsoft.DynamicQuantizeLSTM" => |graph, op| layer(graph, op, Kind::Lstm, dequantized),
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Plain,
    Gru,
    Lstm,
}

/// Gives one direction of the input with this number as a matrix `[inputs, gates * width]`.
type Weights = fn(&mut Graph, &Call, usize, usize) -> Result<Value>;

fn stored(graph: &mut Graph, op: &Call, number: usize, direction: usize) -> Result<Value> {
    pick(graph, op.input(number)?, 0, direction).and_then(|weights| transpose_matrices(graph, weights))
}

/// Only the weights are quantised here. The states keep their precision, which is more exact than the operator asks.
fn dequantized(graph: &mut Graph, op: &Call, number: usize, direction: usize) -> Result<Value> {
    let mut own = |number: usize| pick(graph, op.input(number)?, 0, direction);
    let (weights, scale, zero_point) = (own(number)?, own(6 + 2 * number)?, own(7 + 2 * number)?);
    dequantize(graph, weights, scale, Some(zero_point), 1)
}

/// The activations of all directions. Those that have parameters take them from two shared lists, in order.
fn activations(op: &Call, defaults: &[&str], directions: usize) -> Result<Vec<Activation>> {
    let given = op.texts("activations").map(|names| Vec::from_iter(names.iter().map(String::as_str)));
    let names = given.unwrap_or_else(|| defaults.repeat(directions));
    ensure!(names.len() >= defaults.len() * directions, Model, "{names:?} are too few activations");
    let [mut alphas, mut betas] =
        ["activation_alpha", "activation_beta"].map(|name| op.floats(name).unwrap_or_default().iter());
    let mut next = |parameter: &str| if parameter == "alpha" { alphas.next() } else { betas.next() }.map(|&x| x.into());
    names.into_iter().map(|name| named(name, &mut next)).collect()
}

fn layer(graph: &mut Graph, op: &Call, kind: Kind, weights: Weights) -> Result<Vec<Value>> {
    let reversed: &[bool] = match op.text("direction").unwrap_or("forward") {
        "forward" => &[false],
        "reverse" => &[true],
        "bidirectional" => &[false, true],
        other => bail!(Model, "there is no direction {other:?}"),
    };
    let defaults: &[&str] = match kind {
        Kind::Plain => &["Tanh"],
        Kind::Gru => &["Sigmoid", "Tanh"],
        Kind::Lstm => &["Sigmoid", "Tanh", "Tanh"],
    };
    let functions = activations(op, defaults, reversed.len())?;
    // With a layout of 1, the batch is every tensor's first axis.
    let batch_first = op.flag("layout");
    let x = graph.move_axis(op.input(0)?, usize::from(batch_first), 0)?;
    let [_, batch, _] = sizes(graph, x)?;

    let mut results = vec![Vec::new(); if kind == Kind::Lstm { 3 } else { 2 }];
    for (direction, (&reverse, functions)) in reversed.iter().zip(functions.chunks(defaults.len())).enumerate() {
        let (forward, backward) = (weights(graph, op, 1, direction)?, weights(graph, op, 2, direction)?);
        let ([width, gates], dtype) = (sizes(graph, backward)?, graph.dtype(x));
        let mut own = |number: usize, axis: usize, shape: &[Dim]| match op.optional(number) {
            Some(all) => pick(graph, all, axis, direction).and_then(|own| graph.broadcast(own, shape)),
            None => graph.full(dtype, shape, 0.0),
        };
        let states =
            (1..results.len()).map(|state| own(4 + state, batch_first.into(), &[batch.clone(), width.clone()]));
        let states = states.collect::<Result<_>>()?;
        let peepholes = op.optional(7).map(|_| own(7, 0, &[&width * 3])).transpose()?;
        let biases = own(3, 0, &[gates * 2]).and_then(|biases| split_axis(graph, biases, 0, 2))?;
        let (bias, mut recurrent_bias) = (pick(graph, biases, 0, 0)?, pick(graph, biases, 0, 1)?);

        let cell = match kind {
            Kind::Plain => Cell::Plain(&functions[0]),
            Kind::Gru => {
                let mut late_reset = None;
                if op.flag("linear_before_reset") {
                    late_reset = Some(graph.slice(recurrent_bias, 0, &width * 2, &width, 1)?);
                    let early = graph.slice(recurrent_bias, 0, 0, &width * 2, 1)?;
                    recurrent_bias = fit(graph, early, 0, &width * 3, 0.0)?;
                }
                Cell::Gru { gate: &functions[0], candidate: &functions[1], late_reset }
            }
            Kind::Lstm => {
                let (gate, candidate, output) = (&functions[0], &functions[1], &functions[2]);
                Cell::Lstm { gate, candidate, output, peepholes, coupled: op.flag("input_forget"), memory_clip: None }
            }
        };
        let projected =
            graph.matmul(x, forward).and_then(|product| graph.compute(product + (bias + recurrent_bias)))?;
        let (lengths, clip) = (op.optional(4), op.float("clip"));
        let layer = Layer { cell, projected, weights: backward, states, lengths, clip, reverse };
        let (outputs, last) = recurrent::run(graph, layer)?;
        results.iter_mut().zip([outputs].into_iter().chain(last)).for_each(|(result, value)| result.push(value));
    }
    let join = |parts: &Vec<Value>| {
        let axis = graph.rank(parts[0]) - 2;
        let joined = stack(graph, parts, axis)?;
        if batch_first { graph.move_axis(joined, axis + 1, 0) } else { Ok(joined) }
    };
    results.iter().map(join).collect()
}
