//! Products by multiply-adds, for any type and any device: a patch of sums for each thread, and tiles of the operands
//! in shared memory or straight from where they lie.

mod cost;
mod kernel;

use corten_ir::DType;
use serde::{Deserialize, Serialize};

pub(super) use self::kernel::trace;
use super::{Product, Sizes};
use crate::lang::computed_as;
use crate::target::Target;

/// Pairs hold the rows, then the columns. All numbers but `buffers` and `padding` are powers of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tiling {
    /// The sums that each thread holds.
    patch: [usize; 2],
    /// The threads that cover a tile.
    grid: [usize; 2],
    /// How many such grids share out the depth.
    slices: usize,
    /// The depth that each slice takes in a round, in straight code.
    unroll: usize,
    /// The elements in a vector.
    lanes: usize,
    /// Copies of the tiles in shared memory. A second saves a barrier, and with none the threads read the operands.
    buffers: usize,
    /// Vectors after each line of a tile there, which move the next line to other banks.
    padding: usize,
    /// An operand that runs deep is turned on its way there. That takes more stores, and fewer registers.
    transposes: bool,
    /// Blocks go down so many rows of tiles before they move across, so that neighbours share both operands.
    band: usize,
}

pub(super) fn tilings(task: &Product, sizes: Sizes, target: &Target) -> Vec<Tiling> {
    let mut tilings = Vec::new();
    for patch in [[8, 8], [8, 4], [4, 8], [4, 4], [2, 8], [8, 2], [1, 4], [4, 1], [2, 1], [1, 1]] {
        let is_large = patch[0] * patch[1] > 16;
        let stagings: &[(usize, usize)] = match (target.emulates_shared, is_large) {
            // Such devices also have few registers.
            (true, true) => &[],
            (true, false) => &[(0, 4)],
            (false, true) => &[(1, 4), (1, 8), (1, 16), (2, 4), (2, 8), (2, 16)],
            (false, false) => &[(0, 4), (0, 8), (0, 16), (1, 16), (2, 8), (2, 16)],
        };
        let [rows, columns] = [0, 1].map(|side| {
            let needed = [sizes.rows, sizes.columns][side].next_power_of_two().div_ceil(patch[side]);
            [1, 2, 4, 8, 16, 32].into_iter().take_while(move |&threads| threads <= needed)
        });
        for grid in rows.flat_map(|rows| columns.clone().map(move |columns| [rows, columns])) {
            for &(buffers, unroll) in stagings {
                // The threads that a short depth would leave idle are not started.
                let useful = sizes.depth.div_ceil(unroll).next_power_of_two();
                let [few, many] =
                    [128, 256].map(|threads| (target.threads.min(threads) / (grid[0] * grid[1])).min(useful));
                for slices in [few].into_iter().chain((many > few).then_some(many)) {
                    let padding = buffers.min(1);
                    let tiling =
                        Tiling { patch, grid, slices, unroll, lanes: 4, buffers, padding, transposes: false, band: 1 };
                    let may_turn = is_large && slices <= 4 && task.runs_deep.contains(&true);
                    tilings
                        .extend([tiling].into_iter().chain(may_turn.then_some(Tiling { transposes: true, ..tiling })));
                }
            }
        }
    }
    tilings.retain(|tiling| tiling.fits(task, target));
    tilings
}

impl Tiling {
    /// Whether a kernel can be made of it. It may come from a file.
    pub fn fits(&self, task: &Product, target: &Target) -> bool {
        let Self { patch, grid, slices, unroll, lanes, buffers, padding, band, .. } = *self;
        let bounded = [(patch[0], 16), (patch[1], 16), (grid[0], 256), (grid[1], 256), (slices, 256), (unroll, 32)];
        let is_power = |&(number, most): &(usize, usize)| number.is_power_of_two() && number <= most;
        let is_in_range = bounded.iter().chain(&[(lanes, unroll.min(4)), (band, 32)]).all(is_power);
        is_in_range && buffers <= 2 && padding <= 2 && {
            let words = self.dtype(task).size() / 4;
            self.threads() <= target.threads.min(512)
                && self.shared_len(task) * 4 * words <= target.shared_bytes.min(48 << 10)
                && patch[0] * patch[1] * words <= 128
                && self.fetched() * words <= if buffers == 0 { 64 } else { 40 }
        }
    }

    /// The tilings that differ in one choice, or in two that keep the tile or the number of threads.
    pub fn neighbours(&self) -> Vec<Self> {
        const NUMBERS: [fn(&mut Tiling) -> &mut usize; 8] = [
            |tiling| &mut tiling.patch[0],
            |tiling| &mut tiling.patch[1],
            |tiling| &mut tiling.grid[0],
            |tiling| &mut tiling.grid[1],
            |tiling| &mut tiling.slices,
            |tiling| &mut tiling.unroll,
            |tiling| &mut tiling.lanes,
            |tiling| &mut tiling.band,
        ];
        let scaled = |mut tiling: Self, number: usize, is_doubled: bool| {
            let number = NUMBERS[number](&mut tiling);
            *number = if is_doubled { *number * 2 } else { *number / 2 };
            tiling
        };
        let mut found = Vec::new();
        for is_doubled in [true, false] {
            found.extend((0..NUMBERS.len()).map(|number| scaled(*self, number, is_doubled)));
            let trades = [(0, 1), (0, 2), (1, 3), (2, 3), (2, 4), (3, 4), (4, 5)];
            found.extend(trades.map(|(one, other)| scaled(scaled(*self, one, is_doubled), other, !is_doubled)));
        }
        found.extend((0..=2).map(|buffers| Self { buffers, ..*self }));
        if self.buffers > 0 {
            found.extend((0..=2).map(|padding| Self { padding, ..*self }));
            found.push(Self { transposes: !self.transposes, ..*self });
        }
        found.push(Self { band: 8, ..*self });
        found
    }

    fn dtype(&self, task: &Product) -> DType {
        computed_as(task.dtype)
    }

    fn threads(&self) -> usize {
        self.grid[0] * self.grid[1] * self.slices
    }

    fn tile(&self, side: usize) -> usize {
        self.patch[side] * self.grid[side]
    }

    /// The side along which a tile is longer.
    fn larger(&self) -> usize {
        usize::from(self.tile(1) >= self.tile(0))
    }

    /// The depth of a round.
    fn depth(&self) -> usize {
        self.slices * self.unroll
    }

    /// The elements that each thread has on their way from global memory.
    fn fetched(&self) -> usize {
        match self.buffers {
            0 => self.unroll * (self.patch[0] + self.patch[1]),
            _ => (self.depth() * (self.tile(0) + self.tile(1))).div_ceil(self.threads()),
        }
    }

    /// Whether the vectors that threads multiply from run along the depth.
    fn reads_deep(&self, task: &Product, side: usize) -> bool {
        task.runs_deep[side] && (self.buffers == 0 || !self.transposes)
    }

    /// The number of lines of a tile in shared memory, and the room for each.
    fn lines(&self, task: &Product, side: usize) -> (usize, usize) {
        let (tile, depth) = (self.tile(side), self.depth());
        let (lines, len) = if self.reads_deep(task, side) { (tile, depth) } else { (depth, tile) };
        (lines, self.padded(len))
    }

    fn padded(&self, len: usize) -> usize {
        len + if len < 2 * self.lanes { 0 } else { self.padding * self.lanes }
    }

    /// Where the second tile starts in a buffer, and where that ends.
    fn ends(&self, task: &Product) -> [usize; 2] {
        let [a, b] =
            [0, 1].map(|side| self.lines(task, side)).map(|(lines, pitch)| (lines * pitch).next_multiple_of(4));
        [a, a + b]
    }

    /// The room for each slice's sums, when they are added up.
    fn slice_pitch(&self) -> usize {
        let len = self.tile(0) * self.tile(1);
        len + if self.buffers == 0 && len >= 8 { 4 } else { 0 }
    }

    fn shared_len(&self, task: &Product) -> usize {
        (self.buffers * self.ends(task)[1]).max(if self.slices > 1 { self.slices * self.slice_pitch() } else { 0 })
    }
}
