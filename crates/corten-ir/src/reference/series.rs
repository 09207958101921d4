//! The meaning of the primitives that walk along an axis.

use alloc::vec::Vec;
use core::cmp::Ordering;

use super::{binary, evaluate_expr, floats};
use crate::{Binary, CellStep, DType, Result, Sampling, Scalar, Tensor, fallible, host};

pub(super) fn resize(x: &Tensor, axes: &[Option<Sampling>], shape: &[usize]) -> Result<Tensor> {
    let (mut values, mut inner) = (fallible::collect(x.scalars())?, 1);
    for axis in (0..shape.len()).rev() {
        let (inputs, outputs) = (x.shape()[axis], shape[axis]);
        if let Some(taps) = axes[axis].map(|sampling| sampling.taps(inputs, outputs)).transpose()? {
            let element = |index: usize| {
                let (outer, output) = (index / inner / outputs, index / inner % outputs);
                let source = |tap: usize| values[(outer * inputs + taps.sources[tap]) * inner + index % inner];
                let own = output * taps.width..(output + 1) * taps.width;
                match taps.width {
                    1 => source(output),
                    _ => own.map(|tap| taps.weights[tap] * source(tap).float()).sum::<f64>().into(),
                }
            };
            let count = (values.len() / inputs).saturating_mul(outputs);
            let mut next = fallible::with_room(count)?;
            host::each(count, |index| next.push(element(index)))?;
            values = next;
        }
        inner *= outputs;
    }
    let dtype = x.dtype();
    Tensor::from_fn(dtype, shape, |index| match values[index] {
        Scalar::Float(mixed) if !dtype.is_float() => {
            Scalar::Int((libm::rint(mixed.0) as i128).clamp(*dtype.range().start(), *dtype.range().end()))
        }
        value => value,
    })
}

pub(super) fn accumulate(combine: Binary, x: &Tensor, axis: usize) -> Result<Tensor> {
    let inner: usize = x.shape()[axis + 1..].iter().product();
    let mut totals = fallible::repeat(Scalar::Int(0), inner)?;
    Tensor::from_fn(x.dtype(), x.shape(), |index| {
        let (total, starts) = (&mut totals[index % inner], (index / inner).is_multiple_of(x.shape()[axis]));
        *total = if starts { x.get(index) } else { binary(combine, *total, x.get(index)) };
        *total
    })
}

/// NaN is above every number.
fn compare(a: Scalar, b: Scalar) -> Ordering {
    match (a, b) {
        (Scalar::Int(a), Scalar::Int(b)) => a.cmp(&b),
        _ => a.float().partial_cmp(&b.float()).unwrap_or(a.float().is_nan().cmp(&b.float().is_nan())),
    }
}

pub(super) fn rank(x: &Tensor, largest: bool, shape: &[usize]) -> Result<Tensor> {
    let (len, count) = (x.shape()[shape.len() - 1], shape[shape.len() - 1]);
    let mut ranked: Vec<(usize, Scalar)> = fallible::with_room(len)?;
    Tensor::from_fn(DType::I64, shape, |index| {
        if index % count == 0 {
            ranked.clear();
            ranked.extend((0..len).map(|position| (position, x.get(index / count * len + position))));
            let by_value = |a, b| if largest { compare(b, a) } else { compare(a, b) };
            ranked.sort_unstable_by(|&(i, a), &(j, b)| by_value(a, b).then(i.cmp(&j)));
        }
        Scalar::Int(ranked[index % count].0 as i128)
    })
}

pub(super) fn recurrent(cell: &[CellStep], inputs: &[Tensor], shape: &[usize]) -> Result<Tensor> {
    let (batch, width) = (shape[1], shape[3]);
    let (given, kept) = (inputs[0].shape()[2] * width, shape[2] * width);
    let floats: Vec<Vec<f64>> = inputs.iter().map(floats).collect::<Result<_>>()?;
    let (mut history, mut terms) = (fallible::with_room((shape[0] + 1) * batch * kept)?, Vec::new());
    history.extend(&floats[1]);
    for row in 0..shape[0] * batch {
        host::tick()?;
        let mut lanes = [&floats[0][row * given..][..given], &history[row * kept..][..kept]].concat();
        let mut weights = floats[2..].iter();
        for step in cell {
            match step {
                CellStep::Multiply(state) => {
                    let matrix = weights.next().expect("the builder counted the weights");
                    let (start, columns) = (given + state * width, matrix.len() / width);
                    for column in 0..columns {
                        lanes.push((0..width).map(|at| lanes[start + at] * matrix[at * columns + column]).sum());
                    }
                }
                CellStep::Update(state, expr) => (0..width).for_each(|at| {
                    let value = evaluate_expr(expr, &mut terms, |lane| lanes[lane * width + at].into());
                    lanes[given + state * width + at] = value.float();
                }),
            }
        }
        history.extend(&lanes[given..][..kept]);
    }
    Tensor::from_fn(inputs[0].dtype(), shape, |index| history[batch * kept + index].into())
}

/// Writes the positions of the boxes that survive, best first, and then -1. Backends may call it as it is.
///
/// It ends early if the call is stopped.
pub fn suppress_group(boxes: &[[f32; 4]], scores: &[f32], overlap: f32, least_score: f32, kept: &mut [i64]) {
    let span = |own: &[f32; 4], axis: usize| (own[axis].min(own[axis + 2]), own[axis].max(own[axis + 2]));
    let shared = |a: &[f32; 4], b: &[f32; 4]| -> f32 {
        let length = |axis| (span(a, axis).1.min(span(b, axis).1) - span(a, axis).0.max(span(b, axis).0)).max(0.0);
        length(0) * length(1)
    };
    let covers = |a, b| shared(a, b) / (shared(a, a) + shared(b, b) - shared(a, b)) > overlap;
    let mut candidates: Vec<usize> = (0..scores.len()).filter(|&at| scores[at] > least_score).collect();
    candidates.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    let mut candidates = candidates.into_iter();
    for count in (0..kept.len()).take_while(|count| count % 64 < 63 || host::check().is_ok()) {
        let clear = |&at: &usize| !kept[..count].iter().any(|&better| covers(&boxes[better as usize], &boxes[at]));
        kept[count] = candidates.find(clear).map_or(-1, |at| at as i64);
    }
}

pub(super) fn suppress(inputs: &[Tensor], shape: &[usize]) -> Result<Tensor> {
    let singles = |x: &Tensor| fallible::collect(x.scalars().map(|x| x.float() as f32));
    let floats: Vec<Vec<f32>> = inputs.iter().map(singles).collect::<Result<_>>()?;
    let (count, mut kept) = (inputs[1].shape()[2], fallible::repeat(0, shape.iter().product())?);
    for (group, (scores, kept)) in floats[1].chunks(count).zip(kept.chunks_mut(shape[2])).enumerate() {
        let boxes = &floats[0].as_chunks().0[group / shape[1] * count..][..count];
        suppress_group(boxes, scores, floats[2][0], floats[3][0], kept);
    }
    Tensor::new(shape, kept)
}

pub(super) fn unpack(bits: usize, [packed, scales, zero_points]: [&Tensor; 3], shape: &[usize]) -> Result<Tensor> {
    let (dtype, len) = (scales.dtype(), shape[shape.len() - 1]);
    Tensor::filled(dtype, shape, |bytes| {
        let blocks = packed.bytes().chunks(len * bits / 8).zip(bytes.chunks_mut(len * dtype.size()));
        for (block, (codes, target)) in blocks.enumerate() {
            let (scale, zero_point) = (scales.get(block).float(), zero_points.get(block).float());
            for at in 0..len {
                let code = u32::from(codes[at * bits / 8]) >> (at * bits % 8) & ((1 << bits) - 1);
                Scalar::from((f64::from(code) - zero_point) * scale).store(dtype, target, at);
            }
        }
        Ok(())
    })
}
