//! The register-tile microkernel behind matmul, convolution, Winograd and attention.
//!
//! The left operand is never packed: each of its elements is broadcast from where it lies. The right operand is a
//! panel a few vectors wide, read front to back.

use half::{bf16, f16};

use super::epilogue::Sink;
use crate::ptr::{Ptr, Rows};
use crate::simd::{MOST_LANES, Simd, Vector, lanes};

/// Rows in a tile of the full panel width. Callers cut their rows at multiples of this.
pub(super) const TILE_ROWS: usize = 6;

/// A longer sum is taken in passes, so that the part of a panel in use and the next both stay in the second cache.
pub(super) const PASS_DEPTH: usize = 768;

/// Columns in the widest panel of any instruction set.
pub(super) const WIDEST_PANEL: usize = 64;

/// How a panel stores its numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Format {
    F32,
    BF16,
    F16,
    /// Rounded to `bfloat16`, with two steps in the place of each `float32`. The left operand must be so too.
    Pairs,
}

impl Format {
    pub fn size(self) -> usize {
        if matches!(self, Self::F32 | Self::Pairs) { 4 } else { 2 }
    }
}

/// The left operand. Element `step` of tap `tap` in row `row` is at `rows[row] + taps[tap] + step * stride`.
#[derive(Clone, Copy)]
pub(super) struct Left<'a> {
    pub start: Ptr<f32>,
    pub rows: &'a [isize],
    pub taps: &'a [isize],
    pub depth: usize,
    pub stride: isize,
    pub padding: Padding<'a>,
    /// Whether the whole product has one row. It then rounds in a way of its own, which threads must not choose.
    pub is_lone: bool,
}

impl<'a> Left<'a> {
    /// Each row is one run of `depth` elements.
    #[inline(always)]
    pub fn of_runs(start: Ptr<f32>, rows: &'a [isize], depth: usize) -> Self {
        Self { start, rows, taps: &[0], depth, stride: 1, padding: Padding::default(), is_lone: false }
    }
}

/// The taps of each row that are read as zeros, a bit for each. Their steps are adjacent.
#[derive(Clone, Copy, Default)]
pub(super) struct Padding<'a> {
    /// Empty if there are none.
    pub masks: &'a [u64],
    pub first_tap: usize,
}

impl Padding<'_> {
    /// Without the first `rows` and `taps`.
    #[inline(always)]
    pub fn skip(self, rows: usize, taps: usize) -> Self {
        Self { masks: self.masks.get(rows..).unwrap_or_default(), first_tap: self.first_tap + taps }
    }

    #[inline(always)]
    pub fn covers(self, row: usize, tap: usize) -> bool {
        self.masks.get(row).is_some_and(|mask| mask >> (self.first_tap + tap) & 1 == 1)
    }
}

static ZEROS: [f32; PASS_DEPTH] = [0.0; PASS_DEPTH];

/// The right operand: one row per step of each tap, of `columns` numbers padded to whole vectors.
#[derive(Clone, Copy)]
pub(super) struct Panel {
    pub start: Ptr<u8>,
    pub format: Format,
    pub columns: usize,
}

impl Panel {
    #[inline(always)]
    pub fn of(start: Ptr<f32>, columns: usize) -> Self {
        Self { start: start.cast(), format: Format::F32, columns }
    }

    #[inline(always)]
    pub fn row_bytes<S: Simd>(self) -> usize {
        self.columns.next_multiple_of(S::LANES) * self.format.size()
    }

    /// The first `rows` as `float32`: where they are, or else copied to `spare`.
    ///
    /// # Safety
    /// The panel has that many rows, and `spare` has room for them.
    pub unsafe fn widened<S: Simd>(self, simd: S, rows: usize, spare: Ptr<f32>) -> Self {
        unsafe fn widen<S: Simd, T: Stored>(simd: S, from: Ptr<T>, to: Ptr<f32>, vectors: usize) {
            simd.enter(
                #[inline(always)]
                move || {
                    for vector in 0..vectors {
                        // SAFETY: the caller's promise.
                        unsafe { T::load(simd, from.add(vector * S::LANES)).store(to.add(vector * S::LANES)) };
                    }
                },
            );
        }
        let vectors = rows * self.columns.div_ceil(S::LANES);
        // SAFETY: the caller's promise.
        unsafe {
            match self.format {
                Format::F32 | Format::Pairs => return self,
                Format::BF16 => widen::<S, bf16>(simd, self.start.cast(), spare, vectors),
                Format::F16 => widen::<S, f16>(simd, self.start.cast(), spare, vectors),
            }
        }
        Self::of(spare, self.columns)
    }

    /// Rounds the first `rows` of a `float32` panel to [`Format::Pairs`], in place.
    ///
    /// # Safety
    /// The processor multiplies `bfloat16`. The panel has that many rows, and is this thread's to write.
    pub unsafe fn rounded<S: Simd>(self, simd: S, rows: usize) -> Self {
        let width = self.columns.next_multiple_of(S::LANES);
        let numbers = Rows::dense(self.start.cast::<f32>(), width);
        simd.enter(
            #[inline(always)]
            // SAFETY: the caller's promise.
            move || unsafe {
                for pair in 0..rows.div_ceil(2) {
                    for at in (0..width / S::LANES).map(|vector| vector * S::LANES) {
                        let has_second = 2 * pair + 1 < rows;
                        let second = if has_second { simd.load(numbers.at(2 * pair + 1, at)) } else { simd.splat(0.0) };
                        simd.pair_bf16(simd.load(numbers.at(2 * pair, at)), second).store(numbers.at(pair, at));
                    }
                }
            },
        );
        Self { format: Format::Pairs, ..self }
    }

    /// The panel without its first `rows`.
    #[inline(always)]
    pub fn skip<S: Simd>(self, rows: usize) -> Self {
        Self { start: self.start.add(rows * self.row_bytes::<S>()), ..self }
    }
}

/// Memory to bring into cache during a product, `step` bytes at a time.
#[derive(Clone, Copy)]
pub(super) struct Prefetch {
    start: Ptr<u8>,
    step: usize,
}

impl Prefetch {
    /// Advances by `bytes` in every `turns`, or by a cache line each turn if that is less.
    #[inline(always)]
    pub fn spread(start: Ptr<u8>, bytes: usize, turns: usize) -> Self {
        Self { start, step: bytes.div_ceil(turns.max(1)).min(64) }
    }

    /// Spreads a panel like `next` over the tiles of `rows` rows by `current`.
    #[inline(always)]
    pub fn panel<S: Simd>(current: Panel, next: Panel, rows: usize) -> Self {
        match rows.div_ceil(tile_rows::<S>(next.columns)) {
            // A lone tile reads its panel as fast as it can come, which is fastest as one stream a page ahead.
            1 => Self::spread(current.start.add(4096), current.row_bytes::<S>(), turns(rows, current.row_bytes::<S>())),
            tiles => Self::spread(next.start, next.row_bytes::<S>(), turns(TILE_ROWS, 0) * tiles),
        }
    }

    #[inline(always)]
    pub fn advance(&mut self, turns: usize) {
        for _ in 0..turns {
            self.start.prefetch();
            self.start = self.start.add(self.step);
        }
    }

    /// Advances by this many `turns` with fewer `prefetches`.
    #[inline(always)]
    fn leap(&mut self, turns: usize, prefetches: usize) {
        for _ in 0..prefetches {
            self.start.prefetch();
            self.start = self.start.add(turns / prefetches * self.step);
        }
    }

    #[inline(always)]
    pub fn nothing(near: Panel) -> Self {
        Self { start: near.start, step: 0 }
    }
}

/// How often a tile prefetches in each step. A low one must keep up with the lines that it reads.
#[inline(always)]
fn turns(rows: usize, row_bytes: usize) -> usize {
    if rows <= 4 { row_bytes.div_ceil(64) } else { 2 }
}

#[inline(always)]
fn tile_rows<S: Simd>(columns: usize) -> usize {
    if columns.div_ceil(S::LANES) == S::PANEL_VECTORS { TILE_ROWS } else { 8 }
}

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
            Format::BF16 => product.by_width::<S, bf16>(simd, prefetch),
            Format::F16 => product.by_width::<S, f16>(simd, prefetch),
            Format::Pairs if const { S::LANES == MOST_LANES } => product.by_width::<S, [bf16; 2]>(simd, prefetch),
            Format::Pairs => unreachable!("only the widest vectors multiply bfloat16"),
        }
    }
}

trait Stored: Copy {
    unsafe fn load<S: Simd>(simd: S, from: Ptr<Self>) -> S::V;

    #[inline(always)]
    unsafe fn accumulate<S: Simd>(_: S, sum: S::V, a: S::V, b: S::V) -> S::V {
        a.mul_add(b, sum)
    }
}

impl Stored for [bf16; 2] {
    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, from: Ptr<Self>) -> S::V {
        // SAFETY: the caller's promise.
        unsafe { simd.load(from.cast()) }
    }

    #[inline(always)]
    unsafe fn accumulate<S: Simd>(simd: S, sum: S::V, a: S::V, b: S::V) -> S::V {
        // SAFETY: a panel of pairs could be made, so the processor multiplies them.
        unsafe { simd.dot_bf16(sum, a, b) }
    }
}

macro_rules! stored {
    ($($number:ty: $load:ident),+) => {$(
        impl Stored for $number {
            #[inline(always)]
            unsafe fn load<S: Simd>(simd: S, from: Ptr<Self>) -> S::V {
                // SAFETY: the caller's promise.
                unsafe { simd.$load(from) }
            }
        }
    )+};
}

stored!(f32: load, bf16: load_bf16, f16: load_f16);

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
                let (left, mut ahead, mut row) = (*self.left, *prefetch, first);
                let lanes = self.panel.columns - (N - 1) * S::LANES;
                for offsets in left.rows[first..].as_chunks::<R>().0 {
                    let mut sums = [[simd.splat(0.0); N]; R];
                    let mut weights = self.panel.start.cast::<T>();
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
