//! The paired microkernel.

use std::ops::Range;

use super::{BLOCK, PITCH, PanelTerms, RUN, RowTerms};
use crate::kernels::sink::Sink;
use crate::kernels::tile::{self, Format, Left, Panel, Prefetch};
use crate::ptr::{Ptr, Rows};
use crate::simd::{Simd, Vector};

/// One pass of a balanced product.
#[derive(Clone, Copy)]
pub(in crate::kernels) struct Pass<'a> {
    /// Rows of `depth` activations, [`PITCH`] apart.
    pub left: Ptr<f32>,
    pub rows: &'a [RowTerms],
    pub depth: usize,
    /// Of `float32`, or in fixed point.
    pub panel: Panel,
    /// The corrections are those of the whole sum, so one pass alone is given this and applies them.
    pub columns: Option<&'a PanelTerms>,
    pub sink: Sink,
}

/// Spreads a panel like `next` over the tiles of `rows` rows, each of which prefetches twice in three steps.
///
/// Fewer than four rows read the `current` panel as fast as it can come, so they run a block ahead in that instead.
pub(in crate::kernels) fn prefetch<S: Simd>(current: Panel, next: Panel, rows: usize) -> Prefetch {
    if rows < 4 {
        return Prefetch::spread(current.skip::<S>(BLOCK).start, 64, 1);
    }
    let tiles = if next.columns > S::PANEL - S::LANES { rows / 4 } else { rows / 8 };
    Prefetch::spread(next.start, 3 * next.row_bytes::<S>(), 2 * tiles)
}

impl Pass<'_> {
    /// # Safety
    /// As for [`tile::multiply`].
    pub unsafe fn multiply<S: Simd>(&self, simd: S, prefetch: &mut Prefetch) {
        if const { S::LANES == RUN } && self.panel.format == Format::Shorts {
            // SAFETY: the caller's promise.
            return unsafe {
                match self.panel.columns.div_ceil(S::LANES) {
                    1 => self.by_height::<S, true, 8, 1, 1>(simd, prefetch),
                    2 => self.by_height::<S, true, 8, 2, 2>(simd, prefetch),
                    3 => self.by_height::<S, true, 6, 3, 3>(simd, prefetch),
                    _ => self.by_height::<S, true, 8, 2, 4>(simd, prefetch),
                }
            };
        }
        let mut first = 0;
        for rows in self.rows.chunk_by(|a, b| a.may_pair() == b.may_pair()) {
            let run = Self { left: self.left.add(first * PITCH), rows, sink: self.sink.below(first), ..*self };
            // SAFETY: the caller's promise.
            unsafe {
                match self.panel.columns.div_ceil(S::LANES) {
                    _ if !rows[0].may_pair() => run.plainly(simd, prefetch),
                    // Narrower registers are too few for a tile that gains, so their kernels are not even compiled.
                    2 if const { S::PANEL_VECTORS == 4 } => run.by_height::<S, false, 8, 2, 2>(simd, prefetch),
                    3 if const { S::PANEL_VECTORS == 4 } => run.by_height::<S, false, 6, 3, 3>(simd, prefetch),
                    4 if const { S::PANEL_VECTORS == 4 } => run.by_height::<S, false, 8, 2, 4>(simd, prefetch),
                    _ => run.plainly(simd, prefetch),
                }
            }
            first += rows.len();
        }
    }

    unsafe fn plainly<S: Simd>(&self, simd: S, prefetch: &mut Prefetch) {
        let offsets: [isize; tile::TILE_ROWS] = std::array::from_fn(|row| (row * PITCH) as isize);
        for rows in crate::axes::chunks(0..self.rows.len(), tile::TILE_ROWS) {
            let start = self.left.add(rows.start * PITCH);
            let left = Left::of_runs(start, &offsets[..rows.len()], self.depth);
            // SAFETY: the caller's promise.
            unsafe { tile::multiply(simd, &left, self.panel, &self.sink.below(rows.start), prefetch) };
        }
    }

    /// Most tiles are `R` rows by `N` of the panel's `WIDTH` vectors. The last few rows take the whole width.
    #[inline(always)]
    unsafe fn by_height<S: Simd, const FIXED: bool, const R: usize, const N: usize, const WIDTH: usize>(
        &self,
        simd: S,
        prefetch: &mut Prefetch,
    ) {
        let [full, four, two] =
            [R, 4, 2].map(|height| move |first: usize| first + (self.rows.len() - first) / height * height);
        let edges = [0, full(0), four(full(0)), two(four(full(0))), self.rows.len()];
        // SAFETY: the caller's promise.
        unsafe {
            self.tiles::<S, FIXED, R, N, WIDTH>(simd, edges[0]..edges[1], prefetch);
            self.tiles::<S, FIXED, 4, WIDTH, WIDTH>(simd, edges[1]..edges[2], prefetch);
            self.tiles::<S, FIXED, 2, WIDTH, WIDTH>(simd, edges[2]..edges[3], prefetch);
            self.tiles::<S, FIXED, 1, WIDTH, WIDTH>(simd, edges[3]..edges[4], prefetch);
        }
    }

    #[inline(always)]
    unsafe fn tiles<S: Simd, const FIXED: bool, const R: usize, const N: usize, const WIDTH: usize>(
        &self,
        simd: S,
        rows: Range<usize>,
        prefetch: &mut Prefetch,
    ) {
        if rows.is_empty() {
            return;
        }
        simd.enter(
            #[inline(always)]
            move || {
                let mut ahead = *prefetch;
                for (index, terms) in self.rows[rows.clone()].as_chunks::<R>().0.iter().enumerate() {
                    for part in 0..WIDTH / N {
                        let (row, column) = (rows.start + index * R, part * N * S::LANES);
                        self.sink.prefetch::<S, R, N>((row, column));
                        let mut tile = Tile::<S, FIXED, R, N> {
                            simd,
                            a: Rows::dense(self.left.add(row * PITCH), PITCH),
                            b: Rows::dense(self.panel.start.cast::<f32>().add(column), WIDTH * S::LANES),
                            sums: [[simd.splat(0.0); N]; R],
                        };
                        // SAFETY: the caller's promise; the corrections are as wide as any panel.
                        unsafe {
                            for block in 0..self.depth / BLOCK {
                                if FIXED || block % 2 == 0 {
                                    tile.block::<false>(&mut ahead)
                                } else {
                                    tile.block::<true>(&mut ahead)
                                }
                            }
                            for _ in 0..self.depth % BLOCK {
                                tile.plain_step(0);
                                tile.advance(1);
                                ahead.advance(1);
                            }
                            for sum in tile.sums.as_flattened_mut().iter_mut().filter(|_| FIXED) {
                                *sum = simd.float_of_ints(*sum);
                            }
                            if let Some(columns) = self.columns {
                                tile.correct(terms, Ptr::of(&columns.correction).add(column));
                            }
                            for (sums, terms) in tile.sums.iter_mut().zip(terms) {
                                for sum in sums {
                                    *sum = *sum * simd.splat(terms.unscale);
                                }
                            }
                            let lanes = (self.panel.columns - column - (N - 1) * S::LANES).min(S::LANES);
                            self.sink.store(simd, tile.sums, (row, column), (R, lanes));
                        }
                    }
                }
                *prefetch = ahead;
            },
        );
    }
}

/// Sums in registers, and the next step of each operand.
struct Tile<S: Simd, const FIXED: bool, const R: usize, const N: usize> {
    simd: S,
    a: Rows,
    b: Rows,
    sums: [[S::V; N]; R],
}

/// For all methods: the steps that they take lie inside the operands.
impl<S: Simd, const FIXED: bool, const R: usize, const N: usize> Tile<S, FIXED, R, N> {
    #[inline(always)]
    unsafe fn accumulate(simd: S, sum: S::V, a: S::V, b: S::V) -> S::V {
        // SAFETY: a panel in fixed point could be made, so the processor multiplies it.
        if FIXED { unsafe { simd.dot_shorts(sum, a, b) } } else { sum.accumulate(a, b) }
    }

    #[inline(always)]
    unsafe fn load(&self, from: Ptr<f32>) -> [S::V; N] {
        let mut vectors = [self.simd.splat(0.0); N];
        for (index, vector) in vectors.iter_mut().enumerate() {
            // SAFETY: the caller's promise.
            *vector = unsafe { self.simd.load(from.add(index * S::LANES)) };
        }
        vectors
    }

    #[inline(always)]
    unsafe fn correct(&mut self, rows: &[RowTerms; R], columns: Ptr<f32>) {
        // SAFETY: the caller's promise.
        let columns = unsafe { self.load(columns) };
        for (sums, row) in self.sums.iter_mut().zip(rows) {
            for (sum, &column) in sums.iter_mut().zip(&columns) {
                *sum = *sum + (column + self.simd.splat(row.correction));
            }
        }
    }

    #[inline(always)]
    fn advance(&mut self, steps: usize) {
        (self.a, self.b) = (self.a.from(0, steps), self.b.from(steps, 0));
    }

    #[inline(always)]
    unsafe fn plain_step(&mut self, step: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            let b = self.load(self.b.at(step, 0));
            for (row, sums) in self.sums.iter_mut().enumerate() {
                let a = self.simd.splat(self.a.at(row, step).read());
                for (sum, &b) in sums.iter_mut().zip(&b) {
                    *sum = Self::accumulate(self.simd, *sum, a, b);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn block<const ODD: bool>(&mut self, ahead: &mut Prefetch) {
        for _ in 0..RUN {
            // SAFETY: the caller's promise.
            unsafe {
                let (b0, b1) = (self.load(self.b.at(0, 0)), self.load(self.b.at(RUN, 0)));
                for (row, sums) in self.sums.iter_mut().enumerate() {
                    let (a0, a1) =
                        (self.simd.splat(self.a.at(row, 0).read()), self.simd.splat(self.a.at(row, RUN).read()));
                    for (vector, sum) in sums.iter_mut().enumerate() {
                        let (b0, b1) = (b0[vector], b1[vector]);
                        let (left, right) = match (FIXED, ODD) {
                            (true, _) => (self.simd.add_shorts(a0, b1), self.simd.add_shorts(a1, b0)),
                            (_, true) => (a0 - b1, b0 - a1),
                            (_, false) => (a0 + b1, a1 + b0),
                        };
                        *sum = Self::accumulate(self.simd, *sum, left, right);
                    }
                }
                self.plain_step(2 * RUN);
            }
            ahead.advance(if FIXED && R < 4 { 3 * N } else { 2 });
            self.advance(1);
        }
        self.advance(2 * RUN);
    }
}
