//! Products on Hopper. One thread keeps the copy engine filling a ring of tiles in shared memory, while one or two
//! groups of four warps multiply them.

mod pipeline;

use corten_ir::{Dim, Window};

pub(super) use self::pipeline::trace;
use super::fragments::{GROUP, LANES, PACKED_DEPTH};
use super::{Product, Right, Sizes, overlapped};
use crate::lang::nvidia::{TensorMap, WARP};
use crate::target::Target;
use crate::templates::Source;

/// The rows of one instruction.
const BAND: usize = 64;
const GROUP_THREADS: usize = 4 * WARP;
const ROW_BYTES: usize = 2 * PACKED_DEPTH;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// Groups of four warps, each with its own rows of the tile.
    groups: usize,
    /// The bands of rows for each group, and the columns.
    bands: usize,
    width: usize,
    /// The blocks of a cluster, which share out one tile's depth.
    slices: usize,
    /// Blocks on one multiprocessor. With two, the next kernel also finds room to start early.
    resident: usize,
}

/// How the copy engine reads the left operand, if it can.
fn tensor_map(task: &Product, rows: usize) -> Option<TensorMap<Dim>> {
    let (source, shape, window) = match &task.a {
        Source::Patches { of, image, window, .. } => (&**of, image.clone(), Some(window)),
        a => (a, vec![task.rows.clone(), task.depth.clone()], None),
    };
    let (stored, layout) = source.as_strided(&shape)?;
    let last = shape.len() - 1;
    // An axis of size one has no stride, but the descriptor wants one.
    let stride = |axis: usize| if shape[axis].is(1) { Dim::from(LANES) } else { layout.strides[axis].clone() };
    let strides: Vec<Dim> = (0..last).rev().map(stride).collect();
    let is_aligned = |step: &Dim| step.known_factor().is_multiple_of(LANES as u64);
    let is_forward = |stride: &Dim| stride.as_fixed().is_none_or(|stride| stride > 0);
    let fits = layout.strides[last].is(1)
        && is_aligned(&layout.offset)
        && strides.iter().all(|s| is_aligned(s) && is_forward(s));
    let window = window.map_or(Some(Vec::new()), |window| corners(window, &shape[last]))?;
    let shape = shape.into_iter().rev().collect();
    (fits && Some(stored.dtype) == task.half).then_some(TensorMap {
        operand: stored.operand,
        offset: layout.offset,
        shape,
        strides,
        rows,
        window,
    })
}

fn corners(window: &Window, channels: &Dim) -> Option<Vec<(i32, i32, u32)>> {
    let reach = *[1 << 15, 1 << 7, 1 << 4].get(window.kernel.len() - 1)?;
    let is_one_tap = window.kernel.iter().all(|&taps| taps == 1);
    let corner = |axis: usize| {
        let (before, after, span) =
            (window.before[axis].as_fixed()?, window.after[axis].as_fixed()?, window.span(axis) as i64);
        let fits = before < reach && after < span && span < reach && window.strides[axis] <= 8;
        fits.then_some((-before as i32, (after + 1 - span) as i32, window.strides[axis] as u32))
    };
    let fills_tiles = is_one_tap || channels.known_factor().is_multiple_of(PACKED_DEPTH as u64);
    (0..window.kernel.len()).rev().map(corner).collect::<Option<_>>().filter(|_| fills_tiles)
}

pub(super) fn tilings(task: &Product, sizes: Sizes, target: &Target) -> Vec<Tiling> {
    let is_packed = matches!(task.b, Right::Packed(_)) && task.batch.is(1);
    if !(target.has_wgmma() && is_packed && tensor_map(task, BAND).is_some()) {
        return Vec::new();
    }
    let mut tilings = Vec::new();
    for (groups, slices) in [1, 2, 3, 4, 6, 8].into_iter().flat_map(|slices| [(1, slices), (2, slices)]) {
        for (bands, width) in [32, 64, 96, 128, 160, 192, 256].into_iter().flat_map(|width| [(1, width), (2, width)]) {
            tilings.extend([1, 2].map(|resident| Tiling { groups, bands, width, slices, resident }));
        }
    }
    tilings.retain(|tiling| tiling.suits(sizes, target));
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

    fn stages(&self, steps: usize, target: &Target) -> usize {
        let room = (target.shared_bytes + 1024) / self.resident - 1024 - 512;
        let most = if self.slices > 1 { steps } else { (4 * steps).max(12) };
        (room.saturating_sub(4 * self.inbox_len()) / self.stage_bytes()).min(most).min(16)
    }

    fn tiles(&self, sizes: Sizes) -> usize {
        sizes.rows.div_ceil(self.height()) * sizes.columns.div_ceil(self.width)
    }

    fn suits(&self, sizes: Sizes, target: &Target) -> bool {
        let (all_steps, tiles) = (sizes.depth.div_ceil(PACKED_DEPTH), self.tiles(sizes));
        let steps = all_steps.div_ceil(self.slices);
        let has_registers = self.sums() <= if self.resident == 1 { 128 } else { [96, 32][self.groups - 1] };
        let has_work = self.width < sizes.columns + GROUP && self.height() < 2 * sizes.rows.max(BAND);
        let shares_evenly = (self.sums() / LANES).is_multiple_of(self.slices) && steps * (self.slices - 1) < all_steps;
        let can_split = self.slices == 1 || (shares_evenly && tiles * self.slices <= target.units);
        has_registers && has_work && can_split && self.stages(steps, target) >= steps.min(3)
    }

    pub(super) fn cycles(&self, task: &Product, sizes: Sizes, target: &Target) -> f64 {
        let steps = sizes.depth.div_ceil(PACKED_DEPTH).div_ceil(self.slices) as f64;
        let (height, width, has_room) = (self.height() as f64, self.width as f64, self.resident > 1);
        // A short product ends before its ring runs smoothly, and gains most from starting early.
        let is_short = sizes.rows * sizes.columns * sizes.depth < target.units << 23;
        // Its nearly empty tiles can share a multiprocessor with full ones at little cost.
        let full_tiles = (sizes.rows * sizes.columns).div_ceil(self.height() * self.width);
        let shares = is_short && self.slices == 1 && 4 * full_tiles > 3 * self.tiles(sizes);
        let waves = (if shares { full_tiles } else { self.tiles(sizes) * self.slices }).div_ceil(target.units) as f64;
        let multiplying = height / 64.0 * (2.0 * width).max(64.0 + width);
        let loading = (height + width) * if has_room || is_short { 2.7 } else { 1.85 };
        let main = steps * overlapped(&[multiplying, loading, 100.0]);
        let finishing = 460.0 + (self.bands * BAND) as f64 * width * if task.has_residual() { 0.08 } else { 0.057 };
        let joining = if self.slices > 1 { 90.0 + 0.54 * height * width } else { 0.0 };
        let busy = overlapped(&[waves * (main + finishing), task.memory_cycles(sizes, target)]);
        busy + joining + if has_room { 930.0 } else { 1680.0 }
    }
}
