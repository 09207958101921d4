//! Layer norm, RMS norm and softmax: operations on one row at a time.

use corten_ir::{Op, Result, Value};

use super::epilogue::{Corner, Epilogue};
use super::fits::with_adjacent_columns;
use super::sink::Sink;
use super::{Frame, Kernel};
use crate::axes::{Split, chunks};
use crate::lowering::Lowering;
use crate::ptr::{Ptr, Rows};
use crate::simd::{MOST_LANES, Simd, Vector, math};

const SHORT_ROW: usize = 32;

pub(super) fn lower<S: Simd>(lowering: &mut Lowering<S>, value: Value, epilogue: Option<Value>) -> Result<()> {
    let graph = lowering.graph;
    let as_rows = Epilogue::as_rows(&graph.guards);
    let mut operands =
        vec![lowering.operand_fitting(graph[value].inputs[0], |layout| with_adjacent_columns(&as_rows(layout)?))?];
    let epilogue = Epilogue::fuse(lowering, value, epilogue, as_rows, &mut operands)?;
    let norm =
        if let Op::Norm { centered, epsilon } = graph[value].op { Some((centered, epsilon.0 as f32)) } else { None };
    lowering.emit(Some(value), operands, RowWise { simd: lowering.simd, name: graph[value].op.name(), norm, epilogue });
    Ok(())
}

/// Folds `map` of each vector of a row into one vector. Lanes past the row's end are `start`.
///
/// # Safety
/// The row's `len` elements may be read.
#[inline(always)]
pub(super) unsafe fn fold<S: Simd>(
    simd: S,
    (row, len): (Ptr<f32>, usize),
    start: f32,
    mut map: impl FnMut(usize, usize, S::V) -> S::V,
    combine: impl Fn(S::V, S::V) -> S::V,
) -> S::V {
    const POSITIONS: [f32; 16] = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
    let (mut partial, mut at) = ([simd.splat(start); 4], 0);
    // SAFETY: the caller's promise.
    unsafe {
        while at + 4 * S::LANES <= len {
            for partial in &mut partial {
                *partial = combine(map(at, S::LANES, simd.load(row.add(at))), *partial);
                at += S::LANES;
            }
        }
        for lanes in chunks(at..len, S::LANES) {
            let inside = simd.load(Ptr::of(&POSITIONS)).less(simd.splat(lanes.len() as f32));
            let mapped = map(lanes.start, lanes.len(), simd.load_first(row.add(lanes.start), lanes.len()));
            partial[0] = combine(S::V::select(inside, mapped, simd.splat(start)), partial[0]);
        }
    }
    combine(combine(partial[0], partial[1]), combine(partial[2], partial[3]))
}

/// Combines all of a vector's lanes, and leaves the result in each.
#[inline(always)]
pub(super) fn across_lanes<S: Simd>(mut vector: S::V, combine: impl Fn(S::V, S::V) -> S::V) -> S::V {
    for _ in 0..S::LANES.ilog2() {
        let (low, high) = vector.interleave(vector);
        vector = combine(low, high);
    }
    vector
}

/// Writes `exp(x - max(x))` of a row to `to`, which may be the row itself, and returns the sum.
///
/// # Safety
/// `len` elements may be read from `from`, and written to `to`.
#[inline(always)]
pub(super) unsafe fn exponentiate<S: Simd>(simd: S, from: Ptr<f32>, to: Ptr<f32>, len: usize) -> f32 {
    // SAFETY: the caller's promise.
    unsafe {
        let peaks = fold(
            simd,
            (from, len),
            f32::NEG_INFINITY,
            #[inline(always)]
            |_, _, x| x,
            S::V::max,
        );
        let peak = across_lanes::<S>(peaks, S::V::max);
        let powers = fold(
            simd,
            (from, len),
            0.0,
            #[inline(always)]
            |at, lanes, x| {
                let power = math::exp_negative(x - peak);
                power.store_first(to.add(at), lanes);
                power
            },
            std::ops::Add::add,
        );
        powers.sum()
    }
}

/// Softmax of rows that are short and end inside a vector, where each would wait for the one before. A lane takes a row.
///
/// # Safety
/// `rows` rows of `len` elements may be read from `from`, and written to `to`.
#[inline(always)]
unsafe fn softmax_across<S: Simd>(simd: S, from: Rows, to: Rows, rows: usize, len: usize) {
    let mut columns = [[0.0; MOST_LANES]; SHORT_ROW];
    let columns = &mut columns[..len];
    for band in chunks(0..rows, S::LANES) {
        let (mut peak, mut total) = (simd.splat(f32::NEG_INFINITY), simd.splat(0.0));
        // SAFETY: the caller's promise, and each column has room for a vector.
        unsafe {
            for (at, column) in columns.iter_mut().enumerate() {
                column.iter_mut().zip(band.clone()).for_each(|(x, row)| *x = from.at(row, at).read());
            }
            for column in columns.iter() {
                peak = simd.load(Ptr::of(column)).max(peak);
            }
            for column in columns.iter_mut() {
                let power = math::exp_negative(simd.load(Ptr::of(column)) - peak);
                power.store(Ptr::of_mut(column));
                total = total + power;
            }
            for (at, column) in columns.iter().enumerate() {
                let shares = (simd.load(Ptr::of(column)) / total).to_array();
                shares.into_iter().zip(band.clone()).for_each(|(share, row)| to.at(row, at).write(share));
            }
        }
    }
}

/// Operands: the result and the input, both `[1, rows, columns]`, and the epilogue's.
struct RowWise<S> {
    simd: S,
    name: &'static str,
    /// Whether to subtract the mean, and epsilon. Softmax has neither.
    norm: Option<(bool, f32)>,
    epilogue: Epilogue,
}

impl<S: Simd> RowWise<S> {
    /// What to subtract from a row, and what then to divide it by. For softmax, the row is the one written to `to`.
    #[inline(always)]
    unsafe fn statistics(&self, from: Ptr<f32>, to: Ptr<f32>, len: usize) -> (f32, f32) {
        let (simd, add) = (self.simd, std::ops::Add::add);
        // SAFETY: the caller's promise.
        unsafe {
            let Some((centered, epsilon)) = self.norm else { return (0.0, exponentiate(simd, from, to, len)) };
            let sum = if centered {
                fold(
                    simd,
                    (from, len),
                    0.0,
                    #[inline(always)]
                    |_, _, x| x,
                    add,
                )
                .sum()
            } else {
                0.0
            };
            let mean = simd.splat(sum / len as f32);
            let squares = fold(
                simd,
                (from, len),
                0.0,
                #[inline(always)]
                |_, _, x| (x - mean) * (x - mean),
                add,
            );
            (sum / len as f32, (squares.sum() / len as f32 + epsilon).sqrt())
        }
    }

    #[inline(always)]
    unsafe fn band(&self, input: Rows, sink: &Sink, rows: usize, len: usize) {
        let (simd, source) = (self.simd, if self.norm.is_some() { input } else { sink.result });
        // SAFETY: the caller's promise.
        unsafe {
            if self.norm.is_none() && len <= SHORT_ROW && !len.is_multiple_of(S::LANES) {
                return softmax_across(simd, input, sink.result, rows, len);
            }
            // One row's sums wait for each other. With nothing stored between them, those of several rows overlap.
            let mut statistics = [(0.0, 0.0); 16];
            for rows in chunks(0..rows, (2048 / len).clamp(1, statistics.len())) {
                for (row, own) in rows.clone().zip(&mut statistics) {
                    *own = self.statistics(input.at(row, 0), sink.result.at(row, 0), len);
                }
                for (row, &(center, spread)) in rows.zip(&statistics) {
                    let (center, factor) = (simd.splat(center), simd.splat(1.0 / spread));
                    for lanes in chunks(0..len, S::LANES) {
                        let scaled = (simd.load_first(source.at(row, lanes.start), lanes.len()) - center) * factor;
                        sink.store(simd, [[scaled]], (row, lanes.start), (1, lanes.len()));
                    }
                }
            }
        }
    }
}

impl<S: Simd> Kernel for RowWise<S> {
    fn describe(&self) -> String {
        self.epilogue.describe(self.name)
    }

    fn may_overwrite(&self, operand: usize) -> bool {
        operand == 1
    }

    unsafe fn run(&self, frame: &Frame) -> Result<()> {
        let [_, rows, len] = frame.shape(0);
        let bands = Split::at_most(rows, 1, (4096 / len).max(8).min(rows.div_ceil(frame.team.size())));
        frame.team.share(bands.parts, rows * (60 + len / S::LANES * (6 + self.epilogue.cycles())), &|tasks| {
            for band in tasks.map(|task| bands.part(task)) {
                let corner = Corner { group: 0, row: band.start, column: 0 };
                let (input, sink) = (frame.rows(1).from(band.start, 0), self.epilogue.sink(frame, corner));
                // SAFETY: the caller's promise; each task has its own rows.
                unsafe {
                    self.simd.enter(
                        #[inline(always)]
                        || self.band(input, &sink, band.len(), len),
                    );
                    self.epilogue.finish(self.simd, frame, corner, sink.result, band.len(), len);
                }
            }
        });
        Ok(())
    }
}
