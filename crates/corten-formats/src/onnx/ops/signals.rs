//! Fourier transforms, windows and mel filters.

use std::f64::consts::TAU;

use corten_ir::{DType, Dim, Formula, Graph, Layout, Math, Result, Tensor, Unary, Value, bail, ensure};

use super::Call;
use crate::layers::fourier::transform;
use crate::layers::searching::read_size;
use crate::layers::shapes::{self, along_axis, fit, sizes};

operators! {
    "BlackmanWindow" => |graph, op| cosine_window(graph, op, &[0.42, -0.5, 0.08]),
    "DFT" => dft,
    "HammingWindow" => hamming_window,
    "HannWindow" => |graph, op| cosine_window(graph, op, &[0.5, -0.5]),
    "MelWeightMatrix" => mel_weights,
    "STFT" => stft,
}

fn hamming_window(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (alpha, beta) = if op.opset() < 29 { (25.0 / 46.0, 21.0 / 46.0) } else { (0.54, 0.46) };
    cosine_window(graph, op, &[op.float("alpha").unwrap_or(alpha), -op.float("beta").unwrap_or(beta)])
}

/// The sum of harmonics with these amplitudes.
fn cosine_window(graph: &mut Graph, op: &Call, amplitudes: &[f64]) -> Result<Value> {
    let len = read_size(graph, op.input(0)?)?;
    let period = if op.int("periodic") == Some(0) { &len - 1 } else { len.clone() };
    let angle = graph.iota(len)?.to(DType::F64) * TAU / period;
    let harmonic = |(order, &amplitude): (i64, &f64)| (angle.clone() * order).apply(Unary::Cos) * amplitude;
    let window = (0..).zip(amplitudes).map(harmonic).fold(Formula::from(0.0), |sum, term| sum + term);
    graph.compute(window.to(op.dtype("output_datatype")?.unwrap_or(DType::F32)))
}

/// The input with this number, as a length on which the plan depends.
fn length(graph: &mut Graph, op: &Call, number: usize, default: Dim) -> Result<usize> {
    let len = op.optional(number).map_or(Ok(default), |len| read_size(graph, len))?;
    ensure!(graph.guards.less(0, &len), Model, "the length {len:?} is not positive");
    Ok(graph.guards.pin(&len) as usize)
}

fn dft(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (dtype, rank) = (graph.dtype(op.input(0)?), graph.rank(op.input(0)?));
    let axis = op.pinned(graph, "axis", 2)?.and_then(|axis| axis.first().copied());
    let axis = shapes::axis(axis.unwrap_or(if op.opset() < 20 { 1 } else { -2 }), rank)?;
    ensure!(axis + 1 < rank, Model, "the last axis holds the real and imaginary parts");
    let (along, given) = (rank - 2, graph.shape(op.input(0)?)[axis].clone());
    let signal = graph.cast(op.input(0)?, dtype.accumulator()).and_then(|x| graph.move_axis(x, axis, along))?;

    let (inverse, onesided) = (op.flag("inverse"), op.flag("onesided"));
    let len = length(graph, op, 1, if inverse && onesided { (given - 1) * 2 } else { given })?;
    let result = if inverse && onesided {
        // The missing half mirrors this one, so each coefficient that has a mirror image counts twice.
        let counts = |bin: usize| f64::from(u8::from(2 * bin <= len) + u8::from(bin > 0 && 2 * bin < len)).into();
        let counts = graph.table(graph.dtype(signal), &[len, 1], counts)?;
        let half = fit(graph, signal, along, len, 0.0).and_then(|half| graph.compute(half * counts))?;
        transform(graph, half, len, true).and_then(|complex| graph.slice(complex, rank - 1, 0, 1, 1))?
    } else {
        let signal = fit(graph, signal, along, len, 0.0)?;
        transform(graph, signal, if onesided { len / 2 + 1 } else { len }, inverse)?
    };
    let result = graph.compute((result / if inverse { len as f64 } else { 1.0 }).to(dtype))?;
    graph.move_axis(result, along, axis)
}

fn stft(graph: &mut Graph, op: &Call) -> Result<Value> {
    let dtype = graph.dtype(op.input(0)?);
    let signal = graph.cast(op.input(0)?, dtype.accumulator())?;
    // PyTorch leaves out a real signal's last axis.
    let signal = if graph.rank(signal) == 2 { graph.unsqueeze(signal, 2)? } else { signal };
    let [batch, samples, parts] = sizes(graph, signal)?;
    let step = length(graph, op, 1, Dim::ONE)?;
    let len = length(graph, op, 3, op.optional(2).map_or(samples.clone(), |window| graph.count(window)))?;
    ensure!(!graph.guards.less(&samples, len), Input, "{samples:?} samples do not fill a frame of {len}");

    let shape = vec![batch, (&samples - len) / step + 1, len.into(), parts.clone()];
    let strides = vec![samples * &parts, &parts * step, parts, Dim::ONE];
    let mut frames = graph.view(signal, Layout::new(shape, strides, Dim::ZERO))?;
    if let Some(window) = op.optional(2) {
        frames = along_axis(graph, window, 0, 2)
            .and_then(|window| graph.compute(frames * window.to(dtype.accumulator())))?;
    }
    let spectra = transform(graph, frames, if op.int("onesided") == Some(0) { len } else { len / 2 + 1 }, false)?;
    // PyTorch exports `atan2` in a form that gives a negative real number the phase -π, not the π that a vocoder was
    // trained on, and zero the phase NaN. So an imaginary part that is exactly zero becomes the least bit positive.
    let nudge = graph.constant(Tensor::new(&[2], vec![0.0, f32::MIN_POSITIVE])?);
    graph.compute((spectra + nudge.to(dtype.accumulator())).to(dtype))
}

/// Triangles between whole bins that lie evenly on the mel scale.
fn mel_weights(graph: &mut Graph, op: &Call) -> Result<Value> {
    let numbers = op.inputs::<5>()?.into_iter().map(|input| Ok(graph.read_pinned(input)?.to_floats()));
    let [bands, len, rate, low, high] = numbers.collect::<Result<Vec<_>>>()?.concat()[..] else {
        bail!(Model, "it takes five numbers")
    };
    let mel = |hertz: f64| (hertz / 700.0).ln_1p();
    let bin = |edge: usize| {
        let hertz = 700.0 * (mel(low) + (mel(high) - mel(low)) * edge as f64 / (bands + 2.0)).exp_m1();
        ((len + 1.0) * hertz / rate).floor()
    };
    let weight = |index: usize| {
        let (at, band) = ((index / bands as usize) as f64, index % bands as usize);
        let (peak, foot) = (bin(band + 1), bin(if at < bin(band + 1) { band } else { band + 2 }));
        if at == peak { 1.0 } else { (1.0 - ((at - peak) / (foot - peak)).abs()).max(0.0) }.into()
    };
    let dtype = op.dtype("output_datatype")?.unwrap_or(DType::F32);
    graph.table(dtype, &[len as usize / 2 + 1, bands as usize], weight)
}
