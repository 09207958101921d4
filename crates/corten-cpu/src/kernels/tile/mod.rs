//! The register-tile microkernel behind matmul, convolution, Winograd and attention.
//!
//! The left operand is never packed: each of its elements is broadcast from where it lies. The right operand is a
//! panel a few vectors wide, read front to back.

mod left;
mod panel;
mod prefetch;

use half::{bf16, f16};

pub(super) use self::left::{Left, Padding};
use self::panel::Stored;
pub(super) use self::panel::{Format, Panel};
pub(super) use self::prefetch::Prefetch;
use self::prefetch::turns;
use super::sink::Sink;
use crate::ptr::Ptr;
use crate::simd::{MOST_LANES, Simd, lanes};

/// Rows in a tile of the full panel width. Callers cut their rows at multiples of this.
pub(super) const TILE_ROWS: usize = 6;

/// A longer sum is taken in passes, so that the part of a panel in use and the next both stay in the second cache.
pub(super) const PASS_DEPTH: usize = 768;

/// Columns in the widest panel of any instruction set.
pub(super) const WIDEST_PANEL: usize = 64;

static ZEROS: [f32; PASS_DEPTH] = [0.0; PASS_DEPTH];

/// Stores `left × panel` into `sink`, and moves `prefetch` on.
///
/// # Safety
/// Every element of both operands may be read, and the block that their product fills is this thread's to write.
pub(super) unsafe fn multiply<S: Simd>(simd: S, left: &Left, panel: Panel, sink: &Sink, prefetch: &mut Prefetch) {
    let product = Product { left, panel, sink };
    // SAFETY: the caller's promise.
    unsafe {
        match panel.format {
            Format::F32 => product.by_width::<S, f32>(simd, prefetch),
            Format::BF16 if const { !S::IS_FALLBACK } => product.by_width::<S, bf16>(simd, prefetch),
            Format::F16 if const { !S::IS_FALLBACK } => product.by_width::<S, f16>(simd, prefetch),
            Format::Pairs if const { S::LANES == MOST_LANES } => product.by_width::<S, [bf16; 2]>(simd, prefetch),
            format => unreachable!("weights are not packed as {format:?} for this kernel"),
        }
    }
}

#[derive(Clone, Copy)]
struct Product<'a> {
    left: &'a Left<'a>,
    panel: Panel,
    sink: &'a Sink,
}

impl Product<'_> {
    #[inline(always)]
    unsafe fn by_width<S: Simd, T: Stored>(&self, simd: S, prefetch: &mut Prefetch) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.panel.columns.div_ceil(S::LANES) {
                1 => self.by_height::<S, T, 8, 1>(simd, prefetch),
                _ if const { S::PANEL_VECTORS == 2 } => self.by_height::<S, T, TILE_ROWS, 2>(simd, prefetch),
                2 if const { S::PANEL_VECTORS > 2 } => self.by_height::<S, T, 8, 2>(simd, prefetch),
                3 if const { S::BY_LANE } => self.by_height::<S, T, TILE_ROWS, 3>(simd, prefetch),
                3 if const { S::PANEL_VECTORS > 2 && !S::BY_LANE } => self.by_height::<S, T, 8, 3>(simd, prefetch),
                _ if const { S::PANEL_VECTORS > 2 } => self.by_height::<S, T, TILE_ROWS, 4>(simd, prefetch),
                _ => unreachable!(),
            }
        }
    }

    #[inline(always)]
    unsafe fn by_height<S: Simd, T: Stored, const R: usize, const N: usize>(&self, simd: S, prefetch: &mut Prefetch) {
        // SAFETY: the caller's promise.
        unsafe {
            if self.left.is_lone && self.left.taps.len() == 1 && self.left.padding.masks.is_empty() {
                return self.lone_row::<S, T, N>(simd, prefetch);
            }
            let row = self.tiles::<S, T, R, N>(simd, 0, prefetch);
            let row = self.tiles::<S, T, 4, N>(simd, row, prefetch);
            let row = self.tiles::<S, T, 2, N>(simd, row, prefetch);
            self.tiles::<S, T, 1, N>(simd, row, prefetch);
        }
    }

    /// One row has too few sums to hide their latency, so it takes alternate steps into several sets of them.
    #[inline(always)]
    unsafe fn lone_row<S: Simd, T: Stored, const N: usize>(&self, simd: S, prefetch: &mut Prefetch) {
        const SETS: usize = 4;
        simd.enter(
            #[inline(always)]
            // SAFETY: the caller's promise.
            move || unsafe {
                let (Left { start, rows, taps, depth, stride, .. }, mut ahead) = (*self.left, *prefetch);
                let (row, weights) = (start.offset(rows[0] + taps[0]), self.panel.start.cast::<T>());
                let mut sets = [[simd.splat(0.0); N]; SETS];
                for first in (0..depth.div_ceil(SETS)).map(|round| round * SETS) {
                    for (step, sums) in (first..).zip(&mut sets) {
                        if step < depth {
                            let a = simd.splat(row.offset(step as isize * stride).read());
                            for (vector, sum) in sums.iter_mut().enumerate() {
                                *sum = T::accumulate(
                                    simd,
                                    *sum,
                                    a,
                                    T::load(simd, weights.add((step * N + vector) * S::LANES)),
                                );
                            }
                            ahead.advance(turns(1, N * S::LANES * size_of::<T>()));
                        }
                    }
                }
                let [mut sums, b, c, d] = sets;
                for (vector, sum) in sums.iter_mut().enumerate() {
                    *sum = (*sum + b[vector]) + (c[vector] + d[vector]);
                }
                self.sink.store(simd, [sums], (0, 0), (1, self.panel.columns - (N - 1) * S::LANES));
                *prefetch = ahead;
            },
        );
    }

    /// Computes as many tiles of `R` rows as fit from `first` on, and returns the first row left.
    #[inline(always)]
    unsafe fn tiles<S: Simd, T: Stored, const R: usize, const N: usize>(
        &self,
        simd: S,
        first: usize,
        prefetch: &mut Prefetch,
    ) -> usize {
        if self.left.rows.len() - first < R {
            return first;
        }
        simd.enter(
            #[inline(always)]
            move || {
                let mut ahead = prefetch.paced(R, turns(R, N * S::LANES * size_of::<T>()));
                let (left, mut row) = (*self.left, first);
                let lanes = self.panel.columns - (N - 1) * S::LANES;
                for offsets in left.rows[first..].as_chunks::<R>().0 {
                    let mut sums = [[simd.splat(0.0); N]; R];
                    let mut weights = self.panel.start.cast::<T>();
                    self.sink.prefetch::<S, R, N>((row, 0));
                    // SAFETY: the caller's promise.
                    unsafe {
                        for (tap, &distance) in left.taps.iter().enumerate() {
                            let (mut runs, mut along) = (offsets.map(|offset| left.start.offset(offset + distance)), 0);
                            if !left.padding.masks.is_empty() {
                                for (index, run) in runs.iter_mut().enumerate() {
                                    let is_padding = left.padding.covers(row + index, tap);
                                    *run = std::hint::select_unpredictable(is_padding, Ptr::of(&ZEROS), *run);
                                }
                            }
                            let leaps = if S::BY_LANE && left.stride == 1 { left.depth / lanes::STEPS } else { 0 };
                            for _ in 0..leaps {
                                let rows = runs.map(|run| simd.load(run.offset(along)));
                                lanes::accumulate::<S, R, N>(&mut sums, rows, |at| {
                                    T::load(simd, weights.add(at * S::LANES))
                                });
                                ahead.leap(
                                    lanes::STEPS * turns(R, N * S::LANES * size_of::<T>()),
                                    if R > 4 { 2 } else { 4 },
                                );
                                (along, weights) =
                                    (along + lanes::STEPS as isize, weights.add(lanes::STEPS * N * S::LANES));
                            }
                            for _ in leaps * lanes::STEPS..left.depth {
                                let mut b = [simd.splat(0.0); N];
                                for (vector, b) in b.iter_mut().enumerate() {
                                    *b = T::load(simd, weights.add(vector * S::LANES));
                                }
                                for (sums, run) in sums.iter_mut().zip(runs) {
                                    let a = simd.splat(run.offset(along).read());
                                    for (sum, &b) in sums.iter_mut().zip(&b) {
                                        *sum = T::accumulate(simd, *sum, a, b);
                                    }
                                }
                                ahead.advance(turns(R, N * S::LANES * size_of::<T>()));
                                (along, weights) = (along + left.stride, weights.add(N * S::LANES));
                            }
                        }
                        self.sink.store(simd, sums, (row, 0), (R, lanes));
                    }
                    row += R;
                }
                *prefetch = ahead;
                row
            },
        )
    }
}
