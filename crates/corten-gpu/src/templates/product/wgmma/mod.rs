//! Products on Hopper. One thread keeps the copy engine filling a ring of tiles in shared memory, while one or two
//! groups of four warps multiply them.

mod feed;
mod pipeline;

use serde::{Deserialize, Serialize};

use self::feed::Feed;
pub(super) use self::pipeline::trace;
use super::fragments::{GROUP, LANES, PACKED_DEPTH};
use super::{Product, Right, Sizes, overlapped};
use crate::lang::nvidia::WARP;
use crate::target::Target;
use crate::templates::Context;

/// The rows of one instruction.
const BAND: usize = 64;
const GROUP_THREADS: usize = 4 * WARP;
const MOST_STAGES: usize = 16;
const ROW_BYTES: usize = 2 * PACKED_DEPTH;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tiling {
    /// Groups of four warps, each with its own rows of the tile.
    groups: usize,
    /// The bands of rows for each group, and the columns.
    bands: usize,
    width: usize,
    /// The blocks of a cluster, which share out one tile's depth.
    slices: usize,
    /// Or else those that take tiles one below the other, and each fetch a part of the right operand for all.
    sharers: usize,
    /// Blocks on one multiprocessor. With two, the next kernel also finds room to start early.
    resident: usize,
}

pub(super) fn tilings(task: &Product, sizes: Sizes, context: &Context) -> Vec<Tiling> {
    // So few rows only stream the weights, which all the warps of `mma` do sooner.
    let is_streaming = sizes.rows <= 16 && matches!(task.b, Right::Packed(_));
    if !context.target.has_wgmma() || sizes.depth == 0 || is_streaming {
        return Vec::new();
    }
    let is_forward = |feed: &Feed| {
        feed.map().is_none_or(|map| map.strides.iter().all(|stride| stride.evaluate(context.symbols) > 0))
    };
    let feeds = Feed::left(task, BAND).zip(Feed::right(task, BAND, 1));
    let Some((_, right)) = feeds.filter(|(left, right)| left.iter().chain([right]).all(is_forward)) else {
        return Vec::new();
    };
    let granule = if right.is_flat() { BAND } else { GROUP };
    let clusters = [(1, 1), (2, 1), (3, 1), (4, 1), (6, 1), (8, 1), (1, 2)];
    let mut tilings = Vec::new();
    for (groups, (slices, sharers)) in clusters.into_iter().flat_map(|cluster| [(1, cluster), (2, cluster)]) {
        let widths = [32, 64, 96, 128, 160, 192, 256].into_iter().filter(|width| {
            width % (granule * if right.is_flat() { sharers } else { 1 }) == 0 && *width < sizes.columns + granule
        });
        for (bands, width) in widths.flat_map(|width| [(1, width), (2, width)]) {
            tilings.extend([1, 2].map(|resident| Tiling { groups, bands, width, slices, sharers, resident }));
        }
    }
    tilings.retain(|tiling| tiling.suits(task, sizes, context.target));
    tilings
}

impl Tiling {
    fn height(&self) -> usize {
        self.bands * BAND * self.groups
    }

    fn sums(&self) -> usize {
        self.bands * self.width / 2
    }

    /// A ninth warp would leave each thread 168 registers, so two groups with many sums refill the ring themselves.
    fn has_producer(&self) -> bool {
        self.groups == 1 || self.sums() <= 64
    }

    /// For how many vectors at once the registers can hold what the epilogue reads. The first are loaded early.
    fn batch(&self, task: &Product) -> usize {
        let registers: usize = match (self.groups, self.resident) {
            (2, 2) => 96,
            (1, 1) => 232,
            _ if !self.has_producer() => 232,
            _ => 168,
        };
        let (vectors, per_vector) =
            (self.sums() / LANES / self.slices, 4 / self.bands + 2 * task.sink.epilogue.bytes_read());
        let most = (registers.saturating_sub(self.sums() + 36) / per_vector).max(2);
        vectors.div_ceil(vectors.div_ceil(most))
    }

    fn stage_bytes(&self) -> usize {
        (self.height() + self.width) * ROW_BYTES
    }

    fn inbox_len(&self) -> usize {
        if self.slices > 1 { self.height() * self.width } else { 0 }
    }

    /// The steps along the depth for each block. An open depth counts as a long one.
    fn steps(&self, task: &Product) -> usize {
        task.depth.as_fixed().map_or(MOST_STAGES, |depth| (depth as usize).div_ceil(PACKED_DEPTH * self.slices))
    }

    fn stages(&self, task: &Product, target: &Target) -> usize {
        let steps = self.steps(task);
        let room = (target.shared_bytes + 1024) / self.resident - 1024 - 512;
        let most = if self.slices > 1 { steps } else { (4 * steps).max(12) };
        (room.saturating_sub(4 * self.inbox_len()) / self.stage_bytes()).min(most).min(MOST_STAGES)
    }

    fn tiles(&self, sizes: Sizes) -> usize {
        sizes.batch
            * sizes.rows.div_ceil(self.height()).next_multiple_of(self.sharers)
            * sizes.columns.div_ceil(self.width)
    }

    fn suits(&self, task: &Product, sizes: Sizes, target: &Target) -> bool {
        let (all_steps, tiles) = (sizes.depth.div_ceil(PACKED_DEPTH), self.tiles(sizes));
        let steps = all_steps.div_ceil(self.slices);
        let has_registers = self.sums() <= if self.resident == 1 { 128 } else { [96, 32][self.groups - 1] };
        let has_work = self.height() < 2 * sizes.rows.max(BAND) && (self.sharers == 1 || tiles > target.units / 2);
        let shares_evenly = (self.sums() / LANES).is_multiple_of(self.slices) && steps * (self.slices - 1) < all_steps;
        let can_split = self.slices == 1 || (shares_evenly && tiles * self.slices <= target.units);
        has_registers && has_work && can_split && self.stages(task, target) >= self.steps(task).min(3)
    }

    pub(super) fn cycles(&self, task: &Product, sizes: Sizes, target: &Target) -> f64 {
        let steps = sizes.depth.div_ceil(PACKED_DEPTH).div_ceil(self.slices) as f64;
        let (height, width, has_room) = (self.height() as f64, self.width as f64, self.resident > 1);
        // A short product ends before its ring runs smoothly, and gains most from starting early.
        let is_short = sizes.batch * sizes.rows * sizes.columns * sizes.depth < target.units << 23;
        // Its nearly empty tiles can share a multiprocessor with full ones at little cost.
        let full_tiles = (sizes.batch * sizes.rows * sizes.columns).div_ceil(self.height() * self.width);
        let shares = is_short && self.slices == 1 && 4 * full_tiles > 3 * self.tiles(sizes);
        let waves = (if shares { full_tiles } else { self.tiles(sizes) * self.slices }).div_ceil(target.units) as f64;
        let multiplying = height / 64.0 * (2.0 * width).max(64.0 + width);
        // With packed weights or small tiles, a long product loses as much by keeping step as sharing saves.
        let is_full_size = !matches!(task.b, Right::Packed(_)) && self.groups * self.sums() == 256;
        let fetched = if is_short || is_full_size { width / self.sharers as f64 } else { width };
        let loading = (height + fetched) * if has_room || is_short { 2.7 } else { 1.85 };
        let main = steps * overlapped(&[multiplying, loading, 100.0]);
        let finishing = 460.0 + (self.bands * BAND) as f64 * width * if task.has_residual() { 0.08 } else { 0.057 };
        let joining = if self.slices > 1 { 90.0 + 0.54 * height * width } else { 0.0 };
        let sharing = if self.sharers > 1 { 600.0 } else { 0.0 };
        let busy = overlapped(&[waves * (main + finishing), task.memory_cycles(sizes, target)]);
        busy + joining + sharing + if has_room { 930.0 } else { 1680.0 }
    }
}
