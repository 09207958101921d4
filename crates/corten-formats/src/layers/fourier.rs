//! The discrete Fourier transform as matrix products, which every backend runs fast.
//!
//! A signal is `[.., length, 1]` if it is real and `[.., length, 2]` if it is complex.

use std::f64::consts::{PI, TAU};

use corten_ir::{Dim, Graph, Result, Value, ensure};

use super::complex::multiply;
use super::shapes::{fit, flatten_from, join_axes, matmul, split_axis};

/// Up to this length one product is quickest. A longer transform is split into shorter ones.
const LONGEST_DIRECT: usize = 512;
/// Tables of about this length are built while lowering.
const LONGEST: usize = 1 << 24;

/// The first `bins` coefficients. The `inverse` transform turns the other way, and is not scaled.
pub fn transform(graph: &mut Graph, signal: Value, bins: usize, inverse: bool) -> Result<Value> {
    let axis = graph.rank(signal) - 2;
    let [len, parts] = [axis, axis + 1].map(|axis| graph.guards.pin(&graph.shape(signal)[axis]) as usize);
    ensure!(matches!(parts, 1 | 2), Model, "a signal's last axis has size 1 or 2, not {parts}");
    ensure!((1..=LONGEST).contains(&len), Unsupported, "a Fourier transform of length {len}");
    let angle = |steps: usize| (if inverse { TAU } else { -TAU }) * (steps % len) as f64 / len as f64;
    if len <= LONGEST_DIRECT {
        let entry = |index: usize| {
            let (row, column) = (index / (2 * bins), index % (2 * bins));
            let (sin, cos) = exact_at_axes(angle(row / parts * (column / 2)));
            [[cos, sin], [-sin, cos]][row % parts][column % 2].into()
        };
        let matrix = graph.table(graph.dtype(signal), &[len * parts, 2 * bins], entry)?;
        let product = flatten_from(graph, signal, axis).and_then(|rows| matmul(graph, rows, matrix))?;
        return split_axis(graph, product, axis, bins);
    }
    let all = match (2..=LONGEST_DIRECT).filter(|&factor| len.is_multiple_of(factor)).min_by_key(|f| f.abs_diff(64)) {
        // Cooley and Tukey: transform the columns, turn each element, transform the rows.
        Some(rows) => {
            let swap = |graph: &mut Graph, x| graph.move_axis(x, axis, axis + 1);
            let columns = split_axis(graph, signal, axis, rows).and_then(|x| swap(graph, x))?;
            let turned = transform(graph, columns, rows, inverse)?;
            let turned = turn(graph, turned, &[len / rows, rows], |index| angle(index / rows * (index % rows)))?;
            let both = swap(graph, turned).and_then(|x| transform(graph, x, len / rows, inverse))?;
            swap(graph, both).and_then(|x| join_axes(graph, x, axis))?
        }
        None => by_chirp(graph, signal, len, inverse)?,
    };
    graph.slice(all, axis, 0, bins, 1)
}

/// Rounding would leave a trace in coefficients that must be real, and its sign would decide their phase.
fn exact_at_axes(angle: f64) -> (f64, f64) {
    let clean = |x: f64| if x.abs() < 1e-15 { 0.0 } else { x };
    (clean(angle.sin()), clean(angle.cos()))
}

/// Complex numbers of length one, as a constant of `like`'s type.
fn phases(graph: &mut Graph, like: Value, shape: &[usize], angle: impl Fn(usize) -> f64) -> Result<Value> {
    let entry = |index: usize| (if index.is_multiple_of(2) { f64::cos } else { f64::sin })(angle(index / 2)).into();
    graph.table(graph.dtype(like), &[shape, &[2]].concat(), entry)
}

fn turn(graph: &mut Graph, x: Value, shape: &[usize], angle: impl Fn(usize) -> f64) -> Result<Value> {
    let phases = phases(graph, x, shape, angle)?;
    multiply(graph, x, phases)
}

/// Bluestein: a transform of any length is a convolution with a chirp, which one of a convenient length computes.
fn by_chirp(graph: &mut Graph, signal: Value, len: usize, inverse: bool) -> Result<Value> {
    let (axis, padded) = (graph.rank(signal) - 2, (2 * len).next_power_of_two());
    let chirp = |index: usize| (if inverse { PI } else { -PI }) * (index * index % (2 * len)) as f64 / len as f64;
    let complex = fit(graph, signal, axis + 1, 2, 0.0)?;
    let chirped = turn(graph, complex, &[len], chirp).and_then(|x| fit(graph, x, axis, padded, 0.0))?;
    let kernel = phases(graph, signal, &[padded], |index| -chirp(index.min(padded - index)))?;
    let spectra = [transform(graph, chirped, padded, false)?, transform(graph, kernel, padded, false)?];
    let convolved = multiply(graph, spectra[0], spectra[1]).and_then(|x| transform(graph, x, len, true))?;
    turn(graph, convolved, &[len], chirp).and_then(|x| graph.compute(x / Dim::from(padded)))
}
