//! Products on the tensor cores of Ampere and later. Operands go straight from global memory to registers.
//!
//! A sum does not care about the order of its terms, so each thread loads eight consecutive elements of depth from
//! both operands, wherever the instruction thinks they belong. That leaves room for any arithmetic on the way.

use corten_ir::DType;
use serde::{Deserialize, Serialize};

use super::fragments::{Fragment, GROUP, LANES, PACKED_DEPTH, interleave, packed_row};
use super::{Product, Right, Sizes, overlapped, total};
use crate::lang::nvidia::{self, WARP};
use crate::lang::{
    Array, Geometry, Val, Var, await_inputs, barrier, block, hoist_loads, index, prefetch_upcoming, repeat, thread,
    when,
};
use crate::target::Target;
use crate::templates::Source;
use crate::templates::position::Digit;

const BAND: usize = 16;
/// The depth of one load by each of four threads.
const STEP: usize = 4 * LANES;
/// Registers that may hold operands which are on their way.
const IN_FLIGHT: usize = 96;

/// Vectors whose epilogues load together.
const BATCH: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tiling {
    /// The bands of rows and the groups of columns that each warp computes.
    bands: usize,
    groups: usize,
    /// A block's warps: along the rows, along the columns, and along the depth.
    warps: [usize; 3],
}

pub(super) fn tilings(sizes: Sizes) -> Vec<Tiling> {
    let mut tilings = Vec::new();
    for (bands, groups) in [(1, 1), (2, 1), (4, 1), (1, 2), (2, 2), (4, 2), (1, 3), (2, 3), (1, 4), (2, 4), (1, 5)] {
        let flat = [[1, 1, 1], [2, 1, 1], [4, 1, 1], [2, 2, 1], [1, 3, 1], [1, 4, 1], [4, 2, 1]];
        let deep = [[1, 1, 2], [2, 1, 2], [1, 1, 4], [2, 1, 4], [1, 1, 8], [1, 1, 16]];
        tilings.extend(flat.into_iter().chain(deep).map(|warps| Tiling { bands, groups, warps }));
    }
    tilings.retain(|tiling| {
        let [height, width] = tiling.tile();
        let slices = tiling.warps[2];
        let fits = height < 2 * sizes.rows.max(BAND) && width < sizes.columns + width.div_ceil(2).max(GROUP);
        fits && (slices == 1 || (slices * STEP < 2 * sizes.depth && slices * height * width <= 12 << 10))
    });
    tilings
}

impl Tiling {
    fn tile(&self) -> [usize; 2] {
        [self.warps[0] * self.bands * BAND, self.warps[1] * self.groups * GROUP]
    }

    /// The registers that one step's operands take.
    fn registers_per_step(&self, task: &Product) -> usize {
        16 * self.groups + self.bands * if matches!(task.a, Source::Map(..)) { 16 } else { 8 }
    }

    /// How many steps are loaded together.
    fn unroll(&self, task: &Product) -> usize {
        let budget = if self.warps[2] == 16 { IN_FLIGHT * 3 / 4 } else { IN_FLIGHT };
        let most = (budget / self.registers_per_step(task)).max(1);
        let steps = task.depth.as_fixed().map_or(most, |depth| (depth as usize).div_ceil(STEP * self.warps[2]));
        steps.div_ceil(steps.div_ceil(most))
    }

    pub(super) fn cycles(&self, task: &Product, sizes: Sizes, target: &Target) -> f64 {
        let ([height, width], warps) = (self.tile(), self.warps.iter().product::<usize>());
        let blocks = sizes.batch * sizes.rows.div_ceil(height) * sizes.columns.div_ceil(width);
        let (waves, is_sliced) = (blocks.div_ceil(target.units) as f64, usize::from(self.warps[2] > 1));
        let (unroll, loaded, products) = (self.unroll(task), self.registers_per_step(task), self.bands * self.groups);
        let rounds = sizes.depth.div_ceil(STEP * self.warps[2] * unroll);
        let per_warp =
            (rounds * unroll * (8 * loaded / 5 + 8 * products) + products * (60 + 26 * is_sliced) + 16) as f64;
        let resident = (2048 / (warps * (16 * products + loaded * unroll + 40))).max(1) as f64;
        let latencies = rounds + usize::from(task.has_residual() && products > 4);
        let waiting = (waves / resident).max(1.0) * ((720 * latencies + 210 * is_sliced) as f64 + 3.7 * per_warp);
        let loading = 0.07 * waves * (sizes.depth * (height + width)) as f64;
        overlapped(&[waves * warps as f64 * per_warp, waiting, loading, task.memory_cycles(sizes, target)]) + 200.0
    }
}

struct Warp<'a> {
    fragment: Fragment<'a>,
    half: DType,
    /// The depth to a multiple of which loads may overhang.
    span: usize,
}

impl Warp<'_> {
    fn depth(&self, step: Val) -> Digit {
        Digit::tiled(step * STEP + thread() % 4 * LANES, &self.fragment.task.depth, self.span)
    }

    fn words(&self, element: impl Fn(usize) -> Val) -> Vec<Val> {
        nvidia::words(self.half, &(0..LANES).map(element).collect::<Vec<_>>())
    }

    fn left(&self, step: Val, below: usize) -> Vec<Val> {
        let Fragment { task, batch, corner, tile, .. } = &self.fragment;
        let row = Digit::tiled(corner[0] + thread() % WARP / 4 + below, &task.rows, tile[0]);
        self.words(|lane| task.a.read_or_zero(&[batch.clone(), row.clone(), self.depth(step).step(lane)], Val::TRUE))
    }

    fn right(&self, step: Val, beyond: usize) -> Vec<Val> {
        let (Fragment { task, batch, corner, tile, .. }, own) = (&self.fragment, thread() % WARP / 4);
        match &task.b {
            Right::Packed(weights) => {
                let (block, chunk) = (step * STEP / PACKED_DEPTH, step % 2 * 4 + thread() % 4);
                let first = packed_row(&task.columns, block, corner[1] + own + beyond) + (chunk ^ own) * LANES;
                self.words(|lane| weights.array().load(first + lane, self.depth(step).inside))
            }
            Right::Source(b) => {
                let column = Digit::tiled(corner[1] + interleave(own + beyond), &task.columns, tile[1]);
                self.words(|lane| {
                    b.read_or_zero(&[batch.clone(), self.depth(step).step(lane), column.clone()], Val::TRUE)
                })
            }
        }
    }

    fn multiply(&self, step: Val) {
        let sums = &self.fragment.sums;
        let right: Vec<Vec<Val>> = (0..sums[0].len() / 4).map(|eighth| self.right(step, 8 * eighth)).collect();
        for (band, sums) in sums.iter().enumerate() {
            let [upper, lower] = [0, 8].map(|below| self.left(step, band * BAND + below));
            for word in [0, 2] {
                let left = [upper[word], lower[word], upper[word + 1], lower[word + 1]];
                for (sums, right) in sums.chunks(4).zip(&right) {
                    nvidia::mma(self.half, sums, left, [right[word], right[word + 1]]);
                }
            }
        }
    }
}

pub(super) fn trace(task: &Product, tiling: &Tiling) -> Geometry {
    let (&Tiling { bands, groups, warps: [tall, wide, slices] }, tile) = (tiling, tiling.tile());
    let tiles = [task.rows.ceil_div(tile[0]), task.columns.ceil_div(tile[1])];
    let ((rest, column_tile), (slice, within)) = (block().div_rem(&tiles[1]), (thread() / WARP).div_rem(tall * wide));
    let (slice, unroll) = (if slices == 1 { index(0) } else { slice }, tiling.unroll(task));
    let fragment = Fragment {
        task,
        batch: Digit::new(if task.batch.is(1) { index(0) } else { rest / &tiles[0] }, &task.batch),
        corner: [
            rest % &tiles[0] * tile[0] + within / wide * (bands * BAND),
            column_tile * tile[1] + within % wide * (groups * GROUP),
        ],
        tile,
        band_step: BAND,
        is_interleaved: true,
        sums: (0..bands).map(|_| (0..16 * groups).map(|_| Var::new(Val::float(0.0))).collect()).collect(),
    };
    let warp = Warp { fragment, half: task.half.expect("the tiling was offered"), span: slices * unroll * STEP };
    let (fragment, rounds) = (&warp.fragment, task.depth.ceil_div(warp.span));
    let round = |number: Val| (0..unroll).for_each(|step| warp.multiply((number * slices + slice) * unroll + step));
    // With several slices, each finishes its share of the vectors.
    let own: Vec<Val> = (0..fragment.vectors()).step_by(slices).map(|first| slice + first).collect();
    let early: Vec<Val> = own.iter().take(BATCH).map(|&vector| vector % fragment.vectors()).collect();
    let prefetch = || {
        hoist_loads(|| round(index(0)));
        if bands * groups <= 4 {
            fragment.prefetch(&early);
        }
    };

    // First the weights, and then the inputs too.
    prefetch();
    when(thread().equals(0), prefetch_upcoming);
    await_inputs();
    prefetch();
    round(index(0));
    repeat(1, &rounds, 1, |number| {
        hoist_loads(|| round(number));
        round(number);
    });

    let threads = tall * wide * slices * WARP;
    if slices == 1 {
        // A load cannot pass a store, so each would otherwise wait for its own.
        for batch in own.chunks(BATCH) {
            fragment.prefetch(batch);
            batch.iter().for_each(|&vector| fragment.write(vector, &fragment.values(vector.bits as usize)));
        }
    } else {
        let partial = Array::shared(DType::F32, threads * fragment.vectors() * LANES);
        let place = |vector: Val, half: usize, thread: Val| ((vector * 2 + half) * threads + thread) * 4;
        for vector in 0..fragment.vectors() {
            let values = fragment.values(vector);
            values
                .chunks(4)
                .enumerate()
                .for_each(|(half, values)| partial.store(place(index(vector), half, thread()), values));
        }
        barrier();
        let (peers, twin) = (threads / slices, thread() % (threads / slices));
        for &vector in &own {
            when(Digit::tiled(vector, fragment.vectors(), slices).inside, || {
                let of =
                    |slice| [0, 1].map(|half| partial.load_run(place(vector, half, twin + slice * peers), 4)).concat();
                fragment.write(vector % fragment.vectors(), &total((0..slices).map(of)));
            });
        }
    }
    Geometry::new(threads, &task.batch * &tiles[0] * &tiles[1])
}
