//! The register-tile microkernel for bytes: a few steps of depth from each row, against a panel of weights.

use super::sink::Sink;
use crate::ptr::{Ptr, Rows};
use crate::simd::integers::Integers;

/// Rows in a tile of the full panel width, and of at most half of it.
pub(super) const TILE_ROWS: usize = 6;
pub(super) const NARROW_TILE_ROWS: usize = 8;

/// A number for each row times a number for each column.
#[derive(Clone, Copy)]
pub(super) struct Correction {
    pub rows: Ptr<i32>,
    pub columns: Ptr<i32>,
}

/// `left × panel - zero_point * totals + corrections`.
#[derive(Clone, Copy)]
pub(super) struct Block {
    pub left: Rows<u8>,
    pub rows: usize,
    /// Whole runs.
    pub depth: usize,
    /// Whether both operands are `int16`, two to a lane. The depth still counts bytes.
    pub is_shorts: bool,
    pub panel: Ptr<u8>,
    pub columns: usize,
    pub zero_point: u8,
    pub totals: Ptr<i32>,
    pub corrections: [Option<Correction>; 2],
    /// Memory to bring into cache, and how many more bytes of it with each run of each tile.
    pub ahead: (Ptr<u8>, usize),
}

impl Block {
    /// Stores the block, and moves `ahead` on.
    ///
    /// # Safety
    /// Every element of the operands may be read, and the sink's block is this thread's to write.
    pub unsafe fn multiply<I: Integers>(&mut self, ints: I, sink: &Sink) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.columns.div_ceil(I::LANES) {
                1 => self.by_height::<I, NARROW_TILE_ROWS, 1>(ints, sink),
                _ if const { I::PANEL_VECTORS == 2 } => self.by_height::<I, TILE_ROWS, 2>(ints, sink),
                2 if const { I::PANEL_VECTORS > 2 } => self.by_height::<I, NARROW_TILE_ROWS, 2>(ints, sink),
                3 if const { I::PANEL_VECTORS > 2 } => self.by_height::<I, TILE_ROWS, 3>(ints, sink),
                _ if const { I::PANEL_VECTORS > 2 } => self.by_height::<I, TILE_ROWS, 4>(ints, sink),
                _ => unreachable!(),
            }
        }
    }

    #[inline(always)]
    unsafe fn by_height<I: Integers, const R: usize, const N: usize>(&mut self, ints: I, sink: &Sink) {
        // SAFETY: the caller's promise.
        unsafe {
            let row = if const { I::HAS_DOT } { self.tiles::<I, R, N>(ints, sink, 0) } else { 0 };
            let row = self.tiles::<I, 4, N>(ints, sink, row);
            self.tiles::<I, 1, N>(ints, sink, row);
        }
    }

    /// Computes as many tiles of `R` rows as fit from `first` on, and returns the first row left.
    #[inline(always)]
    unsafe fn tiles<I: Integers, const R: usize, const N: usize>(
        &mut self,
        ints: I,
        sink: &Sink,
        first: usize,
    ) -> usize {
        if self.rows - first < R {
            return first;
        }
        // SAFETY: the caller's promise.
        ints.enter(
            #[inline(always)]
            move || unsafe {
                let Self { left, rows, depth, panel, ahead: (mut ahead, step), .. } = *self;
                let (columns, mut start) = (sink.columns::<I, N>(ints, 0, self.columns), [ints.splat(0); N]);
                for (vector, start) in start.iter_mut().enumerate() {
                    self.totals.add((2 * N + vector) * I::LANES).prefetch();
                    *start = ints.mul(
                        ints.load(self.totals.add(vector * I::LANES).cast()),
                        ints.splat(-ints.value(self.zero_point)),
                    );
                }
                let (mut row, is_corrected) = (first, self.corrections.iter().any(Option::is_some));
                while row + R <= rows {
                    let mut sums = [start; R];
                    for correction in self.corrections[..2 * usize::from(is_corrected)].iter().flatten() {
                        for (index, sums) in sums.iter_mut().enumerate() {
                            let factor = ints.splat(correction.rows.add(row + index).read());
                            for (vector, sum) in sums.iter_mut().enumerate() {
                                *sum = ints.add(
                                    *sum,
                                    ints.mul(factor, ints.load(correction.columns.add(vector * I::LANES).cast())),
                                );
                            }
                        }
                    }
                    let (mut along, mut weights) = (left.from(row, 0), panel);
                    if self.is_shorts {
                        for _ in 0..depth / 4 {
                            accumulate_shorts(ints, &mut sums, along, weights);
                            (along, weights) = (along.from(0, 4), weights.add(N * I::BYTES));
                        }
                    } else {
                        ints.arrange_sums(&mut sums);
                        for _ in 0..depth / I::RUN {
                            ints.accumulate_run(&mut sums, along, weights);
                            ahead.prefetch();
                            (along, weights) = (along.from(0, I::RUN), weights.add(I::RUN * N * I::LANES));
                            ahead = ahead.add(step);
                        }
                        ints.arrange_sums(&mut sums);
                    }
                    columns.store(&sums, row, R);
                    row += R;
                }
                self.ahead.0 = ahead;
                row
            },
        )
    }
}

#[inline(always)]
unsafe fn accumulate_shorts<I: Integers, const R: usize, const N: usize>(
    ints: I,
    sums: &mut [[I::W; N]; R],
    left: Rows<u8>,
    weights: Ptr<u8>,
) {
    // Spelled out, since the sums stay in registers only if the rows are unrolled.
    macro_rules! rows {
        ($($row:literal)+) => {$(
            if let Some(sums) = sums.get_mut($row) {
                let pair = ints.splat(left.at($row, 0).cast::<i32>().read());
                for (vector, sum) in sums.iter_mut().enumerate() {
                    *sum = ints.dot_shorts(*sum, pair, ints.load(weights.add(vector * I::BYTES)));
                }
            }
        )+};
    }
    const { assert!(R <= 8) };
    // SAFETY: the caller's promise that two steps of both operands may be read.
    unsafe {
        rows!(0 1 2 3 4 5 6 7);
    }
}
