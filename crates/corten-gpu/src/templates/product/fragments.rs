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
use crate::lang::{Operation, Val, Var, thread};
use crate::templates::position::Digit;

pub const PACKED_DEPTH: usize = 64;
/// Rows after the last, which a tile that overhangs may read.
const PACKED_SLACK: usize = 256;
/// Columns that are interleaved together.
pub const GROUP: usize = 32;
pub const LANES: usize = 8;

/// The elements of packed weights.
pub fn packed_len(columns: &Dim, depth: &Dim) -> Dim {
    (depth.ceil_div(PACKED_DEPTH) * columns.ceil_div(GROUP) * GROUP + PACKED_SLACK) * PACKED_DEPTH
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
    /// Otherwise the right operand's columns were multiplied in their own order.
    pub is_interleaved: bool,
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
        let values =
            std::array::from_fn(|lane| self.sums[band][group * 16 + lane / 2 * 4 + lower * 2 + lane % 2].get());
        if self.is_interleaved { values } else { trade_pairs(values) }
    }

    fn position(&self, vector: Val) -> [Digit; 3] {
        let ((group, band), lower) = ((vector / 2).div_rem(self.sums.len()), vector % 2);
        let row = self.corner[0] + thread() % WARP / 4 + band * self.band_step + lower * 8;
        let column = self.corner[1] + thread() % 4 * LANES + group * GROUP;
        let (row, column) =
            (Digit::tiled(row, &self.task.rows, self.tile[0]), Digit::tiled(column, &self.task.columns, self.tile[1]));
        self.task.result_at(&self.batch, row, column)
    }

    /// Starts the loads that writing some vectors will need.
    pub fn prefetch<'v>(&self, vectors: impl IntoIterator<Item = &'v Val>) {
        vectors.into_iter().for_each(|&vector| self.task.sink.prefetch(&self.position(vector), LANES));
    }

    pub fn write(&self, vector: Val, values: &[Val]) {
        self.task.sink.write(&self.position(vector), values);
    }
}

/// Interleaves sums after the fact: of four neighbouring threads, each gets the pairs that have its number.
fn trade_pairs(mut values: [Val; LANES]) -> [Val; LANES] {
    for bit in [1, 2] {
        let is_first = (thread() & bit).equals(0);
        for (low, high) in (0..LANES).filter(|lane| (lane / 2) & bit == 0).map(|lane| (lane, lane + 2 * bit)) {
            let traded = is_first.select(values[high], values[low]).apply(Operation::Shuffle(bit));
            (values[low], values[high]) = (is_first.select(values[low], traded), is_first.select(traded, values[high]));
        }
    }
    values
}
