//! Steps that combine many elements, both as primitives and spelled out for the rewrites to find.

use corten_formats::layers::recurrent::{self, Cell, Layer};
use corten_formats::layers::{norms, shapes, transposed, windows};
use corten_ir::{Binary, DType, Dim, Math, Reduction, Result, Unary, Value, Window, ensure};

use super::builder::{Builder, Known, Step};

pub const STEPS: &[Step] =
    &[linear, linear, packed, product, conv, conv, conv, pool, reduce, norm, softmax, attention, recur];

const WIDTHS: [usize; 8] = [16, 1, 3, 8, 17, 32, 48, 70];

/// Weights for sums of `depth` terms, which keep their input's magnitude.
fn weights(builder: &mut Builder, shape: &[usize], depth: usize) -> Result<Value> {
    builder.weights(shape, (depth.max(1) as f64).sqrt().recip())
}

fn linear(builder: &mut Builder, x: Known) -> Result<Known> {
    let (depth, width) = (builder.depth(x), builder.choices.pick(&WIDTHS));
    let matrix = match builder.choices.flip() {
        true => weights(builder, &[width, depth], depth).and_then(|rows| builder.graph.transpose(rows, &[1, 0]))?,
        false => weights(builder, &[depth, width], depth)?,
    };
    Ok(Known::computed(shapes::matmul(builder.graph, x.value, matrix)?, x.gain * 3.0))
}

/// A product with weights that are packed in blocks.
fn packed(builder: &mut Builder, x: Known) -> Result<Known> {
    let (depth, width) = (builder.depth(x), builder.choices.pick(&WIDTHS));
    let (bits, block) = (builder.choices.pick(&[4, 8, 2]), builder.choices.pick(&[16, 32, 8]));
    ensure!(depth < 200, Model, "it is too deep");
    let (blocks, graph) = (depth.div_ceil(block), &mut *builder.graph);
    let codes = graph.table(DType::U8, &[width, blocks, block * bits / 8], |index| (index as i64 * 89 % 251).into())?;
    let scale = |index| ((1 + index % 3) as f64 / f64::from(8 << bits)).into();
    let (scales, middle) =
        (graph.table(DType::F32, &[width, blocks], scale)?, graph.scalar(DType::F32, 1i64 << (bits - 1))?);
    let rows = graph.unpack(bits, codes, scales, middle).and_then(|real| shapes::join_axes(graph, real, 1))?;
    let matrix = graph.slice(rows, 1, 0, depth, 1).and_then(|rows| graph.transpose(rows, &[1, 0]))?;
    Ok(Known::computed(shapes::matmul(graph, x.value, matrix)?, x.gain * 8.0))
}

fn product(builder: &mut Builder, x: Known) -> Result<Known> {
    let (other, depth) = (builder.operand()?, builder.depth(x).max(1));
    let graph = &mut *builder.graph;
    let sums = shapes::transpose_matrices(graph, other.value).and_then(|columns| graph.matmul(x.value, columns))?;
    Ok(Known::computed(graph.compute(sums / depth as f64)?, 2.0 * x.gain * other.gain))
}

/// No padding is as wide as the window, so none lies wholly outside the image unless it is dilated.
fn window(builder: &mut Builder, x: Known, dilations: &[usize]) -> Result<Window> {
    let (rank, choices) = (builder.graph.rank(x.value), &mut builder.choices);
    ensure!((3..6).contains(&rank), Model, "it is no image");
    let (mut window, is_square) = (Window::new(&vec![1; rank - 2]), !choices.flip());
    let mut along = || {
        let size = choices.pick(&[3, 1, 2, 5]);
        let padding = [(); 2].map(|()| Dim::from(choices.pick(&[size / 2, 0, size - 1])));
        (size, choices.pick(&[1, 1, 2, 3]), choices.pick(dilations), padding)
    };
    let first = along();
    for axis in 0..rank - 2 {
        let Window { kernel, strides, dilations, before, after } = &mut window;
        (kernel[axis], strides[axis], dilations[axis], [before[axis], after[axis]]) =
            if is_square || axis == 0 { first.clone() } else { along() };
    }
    Ok(window)
}

fn conv(builder: &mut Builder, x: Known) -> Result<Known> {
    let (window, channels) = (window(builder, x, &[1, 1, 2])?, builder.depth(x));
    let groups = builder.choices.pick(&[1, 1, channels.max(1), 2]);
    let each = builder.choices.pick(if groups > 2 { &[1, 1, 2][..] } else { &WIDTHS });
    let terms = window.kernel.iter().product::<usize>() * channels / groups;
    let value = if builder.choices.below(6) == 5 {
        let weights = weights(builder, &[&window.kernel[..], &[channels, each]].concat(), terms)?;
        transposed::conv_transpose(builder.graph, [x.value, weights], None, &window, groups)?
    } else {
        let weights = weights(builder, &[&window.kernel[..], &[channels / groups, each * groups]].concat(), terms)?;
        builder.graph.conv(x.value, weights, window, groups)?
    };
    Ok(Known::computed(value, x.gain * 4.0))
}

fn pool(builder: &mut Builder, x: Known) -> Result<Known> {
    let (window, graph) = (window(builder, x, &[1])?, &mut *builder.graph);
    ensure!(!graph.is_empty(x.value), Model, "a window would be empty");
    match builder.choices.below(3) {
        0 => Ok(x.moved(graph.pool(Reduction::Max, x.value, window)?)),
        kind => Ok(Known::computed(windows::average_pool(graph, x.value, window, kind == 1, false)?, x.gain)),
    }
}

fn reduce(builder: &mut Builder, x: Known) -> Result<Known> {
    let (axes, graph) = ([builder.axis(x)?, builder.axis(x)?], &mut *builder.graph);
    ensure!(!graph.is_empty(x.value), Model, "there is nothing to reduce");
    let len = graph.shape(x.value)[axes[0]].clone();
    Ok(match builder.choices.below(5) {
        0 => x.moved(graph.reduce(Reduction::Max, x.value, &axes)?),
        1 => x.moved(graph.reduce(Reduction::Min, x.value, &axes)?),
        2 => Known::computed(graph.reduce(Reduction::Mean, x.value, &axes)?, x.gain * 2.0),
        kind => {
            let sums = match kind {
                3 => graph.reduce(Reduction::Sum, x.value, &axes[..1])?,
                _ => graph.accumulate(Binary::Add, x.value, axes[0])?,
            };
            Known::computed(graph.compute(sums / len)?, x.gain * 4.0)
        }
    })
}

fn norm(builder: &mut Builder, Known { value: x, gain, .. }: Known) -> Result<Known> {
    const EPSILON: f64 = 0.25;
    let (axis, centered) = (builder.axis(Known::computed(x, gain))?, builder.choices.flip());
    let graph = &mut *builder.graph;
    if builder.choices.flip() {
        return Ok(Known::computed(norms::norm_from(graph, x, axis, centered, EPSILON)?, gain * 4.0));
    }
    let x =
        if centered { graph.reduce(Reduction::Mean, x, &[axis]).and_then(|mean| graph.compute(x - mean))? } else { x };
    let variance = graph.compute(x * x).and_then(|squares| graph.reduce(Reduction::Mean, squares, &[axis]))?;
    Ok(Known::computed(graph.compute(x / (variance + EPSILON).apply(Unary::Sqrt))?, gain * 4.0))
}

fn softmax(builder: &mut Builder, x: Known) -> Result<Known> {
    let (axis, graph) = (builder.axis(x)?, &mut *builder.graph);
    Ok(match builder.choices.flip() {
        true => Known::computed(norms::log_softmax(graph, x.value, axis)?, x.gain * 2.0 + 8.0),
        false => Known::computed(graph.softmax(x.value, axis)?, x.gain * 2.0),
    })
}

fn attention(builder: &mut Builder, x: Known) -> Result<Known> {
    let (other, scale) = (builder.operand()?, (builder.depth(x).max(1) as f64).recip());
    let (is_causal, graph) = (builder.choices.flip(), &mut *builder.graph);
    let (q, k) = (graph.unary(Unary::Tanh, x.value)?, graph.unary(Unary::Tanh, other.value)?);
    let is_whole = graph.rank(q) == 4 && graph.rank(k) == 4 && builder.choices.flip();
    let len =
        |x: Value| shapes::axis(if is_whole { 1 } else { -2 }, graph.rank(x)).map(|axis| graph.shape(x)[axis].clone());
    let (queries, keys) = (len(q)?, len(k)?);
    let (rows, columns) = (graph.iota(queries).and_then(|rows| graph.unsqueeze(rows, 1))?, graph.iota(keys)?);
    let mask = is_causal
        .then(|| graph.compute(rows.below(columns).pick(f64::NEG_INFINITY, 0.0).to(DType::F32)))
        .transpose()?;
    let value = if is_whole {
        graph.attention([q, k, other.value], mask, scale, false)?
    } else {
        let scores = shapes::transpose_matrices(graph, k).and_then(|k| graph.matmul(q, k))? * scale;
        let scores = graph.compute(mask.map_or(scores.clone(), |mask| scores + mask))?;
        graph.softmax(scores, graph.rank(scores) - 1).and_then(|weights| graph.matmul(weights, other.value))?
    };
    Ok(Known::computed(value, 2.0 * other.gain * (x.gain + other.gain)))
}

fn recur(builder: &mut Builder, x: Known) -> Result<Known> {
    let (sigmoid, tanh) = (&|x: Value| x.apply(Unary::Sigmoid), &|x: Value| x.apply(Unary::Tanh));
    let (cell, gates, states) = match builder.choices.below(3) {
        0 => (Cell::Plain(tanh), 1, 1),
        1 => (Cell::Gru { gate: sigmoid, candidate: tanh, late_reset: None }, 3, 1),
        _ => {
            let (gate, candidate, output) = (sigmoid, tanh, tanh);
            (Cell::Lstm { gate, candidate, output, peepholes: None, coupled: false, memory_clip: None }, 4, 2)
        }
    };
    let ([_, batch, depth], width) = (shapes::sizes(builder.graph, x.value)?, builder.choices.pick(&WIDTHS));
    let depth = builder.graph.guards.pin(&depth) as usize;
    let forward = weights(builder, &[depth, gates * width], depth)?;
    let (weights, graph) = (weights(builder, &[width, gates * width], 4 * width)?, &mut *builder.graph);
    let (projected, states) =
        (graph.matmul(x.value, forward)?, vec![graph.full(DType::F32, &[batch, width.into()], 0.25)?; states]);
    let layer = Layer { cell, projected, weights, states, lengths: None, clip: None, reverse: builder.choices.flip() };
    Ok(Known::computed(recurrent::run(graph, layer)?.0, x.gain * 8.0))
}
