//! Shares a product out among threads.

use std::ops::Range;

use corten_ir::Strided;
use num_integer::gcd;

use crate::axes::Split;
use crate::simd::Simd;

/// With this many rows to itself, a thread can stream all of the weights from memory without waiting for them.
const OWN_ROWS: usize = 48;
/// Fewer will do where the weights are so few that reading them costs less than taking rows from another core.
const FEW_WEIGHTS: usize = 128 << 10;
const OWN_ROWS_OF_FEW: usize = 12;

/// The blocks of a product, in the order in which they are dealt.
#[derive(Clone, Copy)]
pub(super) struct Grid {
    bands: Split,
    groups: usize,
    pub panels: usize,
    /// Whether all groups of some rows come before the next rows.
    is_interleaved: bool,
}

pub(super) struct Task {
    /// Tasks with the same number here have the same left operand.
    pub band: usize,
    pub group: usize,
    pub rows: Range<usize>,
    pub panel: usize,
}

impl Grid {
    /// Threads keep their own rows from step to step if each gets enough; else they share out the weights.
    ///
    /// The result is `[groups, rows, columns]`. Bands are multiples of `unit` rows, and have at `most` so many.
    pub fn new<S: Simd>(result: &Strided, depth: usize, (unit, most): (usize, usize), threads: usize) -> Self {
        let &[groups, rows, columns] = &result.shape[..] else { unreachable!("a product's result has three axes") };
        let (bands, panels) = (Split::at_most(rows, unit, most).parts, columns.div_ceil(S::PANEL));
        let enough = threads * if groups * depth * columns <= FEW_WEIGHTS { OWN_ROWS_OF_FEW } else { OWN_ROWS };
        let is_interleaved = groups > 1 && result.strides[0] < result.strides[1] && rows >= enough;
        let is_even = (groups * panels).is_multiple_of(threads) || groups * panels >= 8 * threads;
        let by_columns = rows < enough && columns * 2 > rows && is_even;
        let bands = match (by_columns, is_interleaved) {
            _ if (by_columns && bands == 1) || rows < 2 * unit => bands,
            (true, _) => bands.next_multiple_of(threads / gcd(threads, groups * panels)),
            (_, true) => bands.next_multiple_of(threads),
            _ => bands.next_multiple_of(threads / gcd(threads, groups)),
        };
        Self { bands: Split::new(rows, unit, bands), groups, panels, is_interleaved }
    }

    pub fn count(self) -> usize {
        self.groups * self.bands.parts * self.panels
    }

    pub fn task(self, number: usize) -> Task {
        let (band, panel) = (number / self.panels, number % self.panels);
        let (group, part) = match self.is_interleaved {
            true => (band % self.groups, band / self.groups),
            false => (band / self.bands.parts, band % self.bands.parts),
        };
        Task { band, group, rows: self.bands.part(part), panel }
    }
}
