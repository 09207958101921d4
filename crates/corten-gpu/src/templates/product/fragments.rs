//! How tensor cores hold their sums, and the order of packed weights that suits it.
//!
//! Of each eight columns of a product, a thread gets two. Weights are therefore [interleaved](interleave), so that of
//! each 32 it gets eight consecutive ones: a vector that it can finish and store with no help from its neighbours.
//!
//! Packed weights are `[depth / 64, columns, 64]`, padded with zeros. The eight chunks of a row are in the order of the
//! 128-byte swizzle, so that a tile is one plain copy.

use corten_ir::Dim;

use super::Product;
use crate::lang::nvidia::WARP;
use crate::lang::{Val, Var, thread};
use crate::templates::position::Digit;

pub const PACKED_DEPTH: usize = 64;
/// Rows after the last, which a tile that overhangs may read.
pub const PACKED_SLACK: usize = 256;
/// Columns that are interleaved together.
pub const GROUP: usize = 32;
pub const LANES: usize = 8;

pub fn packed_columns(columns: usize) -> usize {
    columns.next_multiple_of(GROUP)
}

/// The column that a tensor core's column stands for. It is its own inverse.
pub fn interleave<T>(column: T) -> T
where
    T: Copy + std::ops::Add<Output = T>,
    T: std::ops::Div<usize, Output = T> + std::ops::Rem<usize, Output = T> + std::ops::Mul<usize, Output = T>,
{
    column / GROUP * GROUP + column / 2 % 4 * 8 + column / 8 % 4 * 2 + column % 2
}

/// Where in packed weights a row starts.
pub fn packed_row(columns: &Dim, block: Val, row: Val) -> Val {
    (block * &(columns.ceil_div(GROUP) * GROUP) + row) * PACKED_DEPTH
}

/// The sums of one warp: some bands of 16 rows, by some groups of columns.
pub struct Fragment<'a> {
    pub task: &'a Product,
    pub batch: Digit,
    pub corner: [Val; 2],
    /// The size to a multiple of which the rows and columns may overhang.
    pub tile: [usize; 2],
    /// From the first row of one band to that of the next.
    pub band_step: usize,
    /// For each band, four sums for each eight columns.
    pub sums: Vec<Vec<Var>>,
}

impl Fragment<'_> {
    /// How many vectors each thread holds. Those of a group of columns follow each other.
    pub fn vectors(&self) -> usize {
        self.sums.len() * self.sums[0].len() / LANES
    }

    pub fn values(&self, vector: usize) -> [Val; LANES] {
        let (group, band, lower) = (vector / 2 / self.sums.len(), vector / 2 % self.sums.len(), vector % 2);
        std::array::from_fn(|lane| self.sums[band][group * 16 + lane / 2 * 4 + lower * 2 + lane % 2].get())
    }

    fn position(&self, vector: Val) -> [Digit; 3] {
        let ((group, band), lower) = ((vector / 2).div_rem(self.sums.len()), vector % 2);
        let row = self.corner[0] + thread() % WARP / 4 + band * self.band_step + lower * 8;
        let column = self.corner[1] + thread() % 4 * LANES + group * GROUP;
        let (row, column) =
            (Digit::tiled(row, &self.task.rows, self.tile[0]), Digit::tiled(column, &self.task.columns, self.tile[1]));
        self.task.result_at(&self.batch, row, column)
    }

    pub fn prefetch(&self, vector: Val) {
        self.task.sink.prefetch(&self.position(vector), LANES);
    }

    pub fn write(&self, vector: Val, values: &[Val]) {
        self.task.sink.write(&self.position(vector), values);
    }
}

/// The elementwise sum of some vectors.
pub fn total(vectors: impl Iterator<Item = Vec<Val>>) -> Vec<Val> {
    vectors.reduce(|a, b| a.into_iter().zip(b).map(|(a, b)| a + b).collect()).unwrap_or_default()
}
