//! LSTM, RNN and SVDF layers, which keep their states in variables.
//!
//! With integer weights they compute on the real numbers that those stand for, and round their states as declared.

use corten_ir::{DType, Dim, Formula, Graph, Math, Reduction, Result, Unary, Value, bail, ensure};

use super::Call;
use super::Field::{self, Byte, Float, Int, Unused};
use super::activations::fused;
use crate::layers::recurrent::{self, Cell, Layer};
use crate::layers::shapes::{self, flip, pick, sizes, stack, transpose_matrices};
use crate::tflite::exact::{self, Rounding};
use crate::tflite::quantized::{self, dequantize};

const CELL: [Field; 3] = [Byte("activation"), Float("cell_clip"), Float("projection_clip")];
const TANH: i64 = 4;
pub const SIGN_BIT: i64 = 5;

operators! {
    16 "LSTM" [CELL[0], CELL[1], CELL[2], Byte("basic")] => |graph, op| one_step(graph, op, |graph, x| lstm(graph, op, x, ONE_WAY)),
    44 "UNIDIRECTIONAL_SEQUENCE_LSTM" [CELL[0], CELL[1], CELL[2], Byte("time_major"), Unused, Byte("diagonal")] => sequence_lstm,
    52 "BIDIRECTIONAL_SEQUENCE_LSTM" [CELL[0], CELL[1], CELL[2], Byte("merge"), Byte("time_major")] => two_way_lstm,
    24 "RNN" [CELL[0]] => |graph, op| one_step(graph, op, |graph, x| rnn(graph, op, x)),
    35 "UNIDIRECTIONAL_SEQUENCE_RNN" [Byte("time_major"), CELL[0]] => |graph, op| over_time(graph, op, 0, |graph, x| rnn(graph, op, x)),
    27 "SVDF" [Int("rank"), CELL[0]] => svdf,
}

/// The numbers of an LSTM's inputs. Each group is in the order of input, forget, candidate and output gate.
#[derive(Clone, Copy)]
struct Inputs {
    /// Four weights for the input, four for the state, three peepholes, four biases, then the projection and its bias.
    weights: usize,
    /// The output, then the memory.
    states: usize,
    norms: Option<usize>,
}

const ONE_WAY: Inputs = Inputs { weights: 1, states: 18, norms: Some(20) };

/// A layer maps `[steps, batch, _]` to the same.
trait Sequential: Fn(&mut Graph, Value) -> Result<Value> {}

impl<F: Fn(&mut Graph, Value) -> Result<Value>> Sequential for F {}

fn one_step(graph: &mut Graph, op: &Call, layer: impl Sequential) -> Result<Value> {
    ensure!(!op.options.flag("basic"), Unsupported, "the basic LSTM kernel is not supported");
    let steps = op.real(graph, 0).and_then(|x| graph.unsqueeze(x, 0))?;
    layer(graph, steps).and_then(|outputs| graph.squeeze(outputs, &[0]))
}

fn over_time(graph: &mut Graph, op: &Call, major_by_default: i64, layer: impl Sequential) -> Result<Value> {
    let time = usize::from(op.options.int_or("time_major", major_by_default) == 0);
    let steps = op.real(graph, 0).and_then(|x| graph.move_axis(x, time, 0))?;
    layer(graph, steps).and_then(|outputs| graph.move_axis(outputs, 0, time))
}

fn sequence_lstm(graph: &mut Graph, op: &Call) -> Result<Value> {
    ensure!(!op.options.flag("diagonal"), Unsupported, "diagonal recurrent weights are not supported");
    over_time(graph, op, 0, |graph, x| lstm(graph, op, x, ONE_WAY))
}

fn two_way_lstm(graph: &mut Graph, op: &Call) -> Result<Vec<Value>> {
    ensure!(op.optional(39).is_none(), Unsupported, "an auxiliary input is not supported");
    let forward =
        over_time(graph, op, 1, |graph, x| lstm(graph, op, x, Inputs { weights: 1, states: 35, norms: None }))?;
    let backward = over_time(graph, op, 1, |graph, x| {
        let reversed = flip(graph, x, 0)?;
        lstm(graph, op, reversed, Inputs { weights: 18, states: 37, norms: None }).and_then(|y| flip(graph, y, 0))
    })?;
    Ok(if op.options.flag("merge") { vec![graph.concat(&[forward, backward], 2)?] } else { vec![forward, backward] })
}

fn activated(op: &Call, x: impl Into<Formula>) -> Formula {
    match op.options.int("activation") {
        TANH => x.into().apply(Unary::Tanh),
        SIGN_BIT => x.into().below(0.0).to(DType::F32),
        _ => fused(op, x),
    }
}

/// Weights or a bias as real numbers, if the input is there.
fn parameter(graph: &mut Graph, op: &Call, number: usize) -> Result<Option<Value>> {
    let given = op.optional(number).filter(|&value| !graph.is_empty(value));
    given.map(|value| op.weights(graph, number, value)).transpose()
}

/// `x` times weights that are stored `[outputs, inputs]`.
fn times(graph: &mut Graph, x: Value, weights: Value) -> Result<Value> {
    transpose_matrices(graph, weights).and_then(|weights| graph.matmul(x, weights))
}

fn clipped(x: Formula, limit: f64) -> Formula {
    if limit > 0.0 { x.at_least(-limit).at_most(limit) } else { x }
}

/// `x` as the variable in input `number` would hold it.
fn as_kept(graph: &mut Graph, op: &Call, number: usize, x: Formula) -> Result<Value> {
    let stored = graph.compute(x).and_then(|x| quantized::store(graph, x, op.spec(number)?))?;
    dequantize(graph, stored, op.spec(number)?)
}

fn lstm(graph: &mut Graph, op: &Call, x: Value, inputs: Inputs) -> Result<Value> {
    // Joins the gates in the order of `Cell::Lstm`. An input gate that is left out is one minus the forget gate,
    // which is the forget gate with its sum negated.
    let mut joined = |numbers: &[usize], [input, forget]: [usize; 2], sign: f64| -> Result<Option<Value>> {
        let Some(forget) = parameter(graph, op, forget)? else { return Ok(None) };
        let mut gates = vec![parameter(graph, op, input)?.map_or_else(|| graph.compute(forget * sign), Ok)?];
        for &number in numbers {
            gates.push(op.weights(graph, number, op.input(number)?)?);
        }
        graph.concat(&gates, 0).map(Some)
    };
    let first = inputs.weights;
    let peepholes = joined(&[first + 10, first + 9], [first + 8, first + 9], -1.0)?;
    let mut group = |at: usize, sign| joined(&[at + 3, at + 1, at + 2], [at, at + 1], sign);
    let norms = inputs.norms.map(|at| group(at, 1.0)).transpose()?.flatten();
    let (Some(weights), Some(recurrence), Some(bias)) =
        (group(first, -1.0)?, group(first + 4, -1.0)?, group(first + 11, -1.0)?)
    else {
        bail!(Model, "its forget gate has no weights or no bias")
    };
    let (projection, projection_bias) = (parameter(graph, op, first + 15)?, parameter(graph, op, first + 16)?);
    let ([steps, batch, _], [gates, outputs]) = (sizes(graph, x)?, sizes(graph, recurrence)?);
    let (width, cell_clip) = (gates / 4, op.options.float("cell_clip"));
    let mut output = op.state(graph, inputs.states, &[batch.clone(), outputs])?;
    let mut memory = op.state(graph, inputs.states + 1, &[batch.clone(), width.clone()])?;
    let projected = times(graph, x, weights)?;
    let projected = if norms.is_some() { projected } else { graph.compute(projected + bias)? };
    // The integer kernel holds this part of each gate in 16 bits, 12 of them after the point.
    let limit = if norms.is_none() && op.spec(inputs.states)?.is_quantized() { 8.0 } else { 0.0 };
    let projected = graph.compute(clipped(projected.into(), limit))?;
    let (sigmoid, activation) = (|x: Value| x.apply(Unary::Sigmoid), |x: Value| activated(op, x));

    let sequence;
    if projection.is_none() && norms.is_none() && !op.spec(inputs.states)?.is_quantized() {
        let memory_clip = Some(cell_clip).filter(|&limit| limit > 0.0);
        let cell = Cell::Lstm {
            gate: &sigmoid,
            candidate: &activation,
            output: &activation,
            peepholes,
            coupled: false,
            memory_clip,
        };
        let (weights, states) = (transpose_matrices(graph, recurrence)?, vec![output, memory]);
        let layer = Layer { cell, projected, weights, states, lengths: None, clip: None, reverse: false };
        let (all, last) = recurrent::run(graph, layer)?;
        (sequence, output, memory) = (all, last[0], last[1]);
    } else {
        let mut history = Vec::new();
        for step in 0..graph.guards.pin(&steps) {
            let (given, recalled) = (pick(graph, projected, 0, step)?, times(graph, output, recurrence)?);
            let sums = graph.compute(given + recalled)?;
            let gate = |graph: &mut Graph, number: usize, memory: Value| {
                let part =
                    |graph: &mut Graph, all: Value| graph.slice(all, graph.rank(all) - 1, &width * number, &width, 1);
                let mut sum = part(graph, sums)?;
                if let Some(peepholes) = peepholes.filter(|_| number < 3) {
                    sum = part(graph, peepholes).and_then(|peephole| graph.compute(sum + peephole * memory))?;
                }
                let Some(norms) = norms else { return Ok(sum) };
                let (normal, scale, bias) = (graph.norm(sum, true, 1e-8)?, part(graph, norms)?, part(graph, bias)?);
                graph.compute(normal * scale + bias)
            };
            let (input, forget, candidate) =
                (gate(graph, 0, memory)?, gate(graph, 2, memory)?, gate(graph, 3, memory)?);
            let next = sigmoid(forget) * memory + sigmoid(input) * activation(candidate);
            memory = as_kept(graph, op, inputs.states + 1, clipped(next, cell_clip))?;
            let mut next = sigmoid(gate(graph, 1, memory)?) * activation(memory);
            if let Some(projection) = projection {
                let narrow = graph.compute(next).and_then(|hidden| times(graph, hidden, projection))?;
                next = clipped(
                    narrow + projection_bias.map_or(0.0.into(), Formula::from),
                    op.options.float("projection_clip"),
                );
            }
            output = as_kept(graph, op, inputs.states, next)?;
            history.push(output);
        }
        sequence = stack(graph, &history, 0)?;
    }
    op.keep(graph, inputs.states, output)?;
    op.keep(graph, inputs.states + 1, memory).map(|()| sequence)
}

fn rnn(graph: &mut Graph, op: &Call, x: Value) -> Result<Value> {
    let mut read = |number| op.weights(graph, number, op.input(number)?);
    let (weights, recurrence, bias) = (read(1)?, read(2)?, read(3)?);
    let ([_, batch, _], [width, _]) = (sizes(graph, x)?, sizes(graph, weights)?);
    let projected = times(graph, x, weights).and_then(|sums| graph.compute(sums + bias))?;
    let (weights, states) = (transpose_matrices(graph, recurrence)?, vec![op.state(graph, 4, &[batch, width])?]);
    let cell = Cell::Plain(&|x| activated(op, x));
    let (all, last) =
        recurrent::run(graph, Layer { cell, projected, weights, states, lengths: None, clip: None, reverse: false })?;
    op.keep(graph, 4, last[0]).map(|()| all)
}

/// Filters each input once, remembers the last few results, and filters those over time.
fn svdf(graph: &mut Graph, op: &Call) -> Result<Value> {
    let ([batch, _], [filters, span]) = (sizes(graph, op.input(0)?)?, sizes(graph, op.input(2)?)?);
    let (rank, is_exact) = (op.options.int("rank"), op.is_exact(graph, 0)?);
    ensure!(rank > 0, Model, "its rank is {rank}");
    let scale = |number: usize| op.quantization(number).map(|own| own.scale());
    let mut read = |number| {
        if is_exact { exact::centered(graph, op, number) } else { op.weights(graph, number, op.input(number)?) }
    };
    let (x, feature_weights, time_weights) = (read(0)?, read(1)?, read(2)?);

    let mut newest = times(graph, x, feature_weights)?;
    if is_exact {
        let steps = exact::rescale(graph, newest, &[(scale(0)? * scale(1)? / scale(4)?).into()], Rounding::Twice)?;
        newest = quantized::saturate(graph, steps, op.spec(4)?.dtype)?;
    }
    let mut stored = |x: Value| quantized::store(graph, x, op.spec(4)?);
    let newest = stored(newest).and_then(|x| graph.unsqueeze(x, 2))?;
    let past = op.state(graph, 4, &[batch, filters.clone(), span.clone()])?;
    let past =
        quantized::store(graph, past, op.spec(4)?).and_then(|past| graph.slice(past, 2, 1, span - Dim::ONE, 1))?;
    let memory = graph.concat(&[past, newest], 2)?;
    op.keep(graph, 4, memory)?;

    let memory = if is_exact { graph.cast(memory, DType::I64)? } else { dequantize(graph, memory, op.spec(4)?)? };
    let terms =
        graph.compute(memory * time_weights).and_then(|terms| shapes::split_axis(graph, terms, 1, filters / rank))?;
    let sums = graph.reduce(Reduction::Sum, terms, &[2, 3]).and_then(|sums| graph.squeeze(sums, &[2, 3]))?;
    let bias = op.optional(3).map_or(0.0.into(), |bias| bias.to(graph.dtype(sums)));
    // The integer kernel leaves its activation to the output's range.
    match op.output()?.quantization.as_ref() {
        Some(output) if is_exact => {
            let sums = graph.compute(sums + bias)?;
            let steps =
                exact::rescale(graph, sums, &[(scale(4)? * scale(2)? / output.scale()).into()], Rounding::Twice)?;
            exact::finish(graph, op, steps, [f64::NEG_INFINITY, f64::INFINITY])
        }
        Some(_) => graph.compute(sums + bias * f64::from(scale(4)? * scale(2)?)),
        None => graph.compute(activated(op, sums + bias)),
    }
}
