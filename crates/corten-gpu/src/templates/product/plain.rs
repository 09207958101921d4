//! Products by multiply-adds, for any type and any device: tiles in shared memory, and a patch of sums per thread.

use corten_ir::Dim;

use super::{Product, Right, Sizes};
use crate::lang::{Array, Geometry, Val, Var, await_inputs, barrier, block, computed_as, index, repeat, thread, when};
use crate::target::Target;
use crate::templates::Source;
use crate::templates::position::Digit;

const LANES: usize = 4;

/// Pairs hold the rows, then the columns.
#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    /// The sums that each thread holds.
    patch: [usize; 2],
    /// The threads that cover a tile.
    grid: [usize; 2],
    /// How many such grids share out the depth.
    slices: usize,
    /// The depth that each slice takes from one tile.
    step: usize,
}

pub(super) fn tilings(task: &Product, sizes: Sizes, target: &Target) -> Vec<Tiling> {
    let mut tilings = Vec::new();
    for patch in [[8, 8], [8, 4], [4, 8], [4, 4], [1, 4], [4, 1], [2, 2]] {
        for grid in
            [[16, 16], [8, 16], [16, 8], [8, 8], [4, 8], [8, 4], [4, 4], [2, 4], [4, 2], [1, 8], [8, 1], [1, 2], [2, 1]]
        {
            let threads = [64, 128, 256].into_iter().filter(|&threads| threads >= grid[0] * grid[1]);
            for (threads, step) in threads.flat_map(|threads| [4, 8, 16].map(|step| (threads, step))) {
                tilings.push(Tiling { patch, grid, slices: threads / (grid[0] * grid[1]), step });
            }
        }
    }
    tilings.retain(|tiling| {
        let elements = tiling.depth() * (tiling.pitch(0) + tiling.pitch(1));
        let fetched = tiling.depth() * (tiling.tile(0) + tiling.tile(1)) / tiling.threads();
        let is_useful = tiling.slices == 1 || (tiling.depth() <= 2 * sizes.depth && tiling.patch != [8, 8]);
        let fits =
            elements.max(tiling.partial_sums()) * computed_as(task.dtype).size() <= target.shared_bytes.min(48 << 10);
        tiling.threads() <= target.threads && fits && fetched <= 40 && is_useful
    });
    tilings
}

impl Tiling {
    fn threads(&self) -> usize {
        self.grid[0] * self.grid[1] * self.slices
    }

    fn tile(&self, side: usize) -> usize {
        self.patch[side] * self.grid[side]
    }

    fn pitch(&self, side: usize) -> usize {
        self.tile(side) + if self.tile(side) < 16 { 0 } else { LANES }
    }

    fn depth(&self) -> usize {
        self.slices * self.step
    }

    /// The elements of shared memory through which slices add up their sums.
    fn partial_sums(&self) -> usize {
        if self.slices == 1 { 0 } else { self.slices * self.tile(0) * self.tile(1) }
    }

    pub(super) fn cycles(&self, sizes: Sizes, target: &Target) -> f64 {
        let blocks = sizes.batch * sizes.rows.div_ceil(self.tile(0)) * sizes.columns.div_ceil(self.tile(1));
        let [rows, columns] = self.patch;
        let (waves, rounds) = (blocks.div_ceil(target.units) as f64, sizes.depth.div_ceil(self.depth()) as f64);
        let fetched = self.depth() * (self.tile(0) + self.tile(1));
        let per_thread = self.step * (rows * columns + 2 * (rows + columns)) + 6 * fetched / self.threads() + 30;
        let busy = ((per_thread * self.threads()) as f64 / 128.0).max(fetched as f64 / 8.0);
        let resident = (65536 / (self.threads() * (rows * columns + 64))).max(1) as f64;
        let waiting = (waves / resident).ceil() * (per_thread as f64 + 100.0).max(700.0);
        (rounds + 1.0) * (waves * busy).hypot(waiting)
    }
}

/// One operand's tile, `[depth, rows or columns]`, on its way from global through registers to shared memory.
struct Panel<'a> {
    task: &'a Product,
    tiling: &'a Tiling,
    side: usize,
    source: &'a Source,
    batch: &'a Digit,
    first: Val,
    shared: Array,
    start: usize,
    held: Vec<Var>,
}

impl Panel<'_> {
    fn size(&self) -> &Dim {
        [&self.task.rows, &self.task.columns][self.side]
    }

    /// For each run of elements that this thread moves: its depth and its position in the tile, and whether it exists.
    fn runs(&self) -> (usize, Vec<(Val, Val, Val)>) {
        let (tile, depth, threads) = (self.tiling.tile(self.side), self.tiling.depth(), self.tiling.threads());
        let runs_deep = self.task.runs_deep[self.side];
        let lanes = if runs_deep { LANES } else { LANES.min(tile) };
        let (count, per_line) = (tile * depth / lanes, if runs_deep { depth } else { tile } / lanes);
        let run = |first: usize| {
            let (line, within) = match threads % per_line {
                0 => (thread() / per_line + first / per_line, thread() % per_line),
                _ => (thread() + first).div_rem(per_line),
            };
            let exists = Digit::tiled(thread() + first, count, threads).inside;
            if runs_deep { (within * lanes, line, exists) } else { (line, within * lanes, exists) }
        };
        (lanes, (0..count).step_by(threads).map(run).collect())
    }

    fn fetch(&self, start: Val) -> Vec<Val> {
        let ((lanes, runs), runs_deep) = (self.runs(), self.task.runs_deep[self.side]);
        let element = |(depth, position, exists): (Val, Val, Val), lane: usize| {
            let (depth, position) = if runs_deep { (depth + lane, position) } else { (depth, position + lane) };
            let depth = Digit::checked(start + depth, &self.task.depth);
            let position = Digit::tiled(self.first + position, self.size(), self.tiling.tile(self.side));
            let [outer, inner] = if self.side == 0 { [position, depth] } else { [depth, position] };
            self.source.read_or_zero(&[self.batch.clone(), outer, inner], exists)
        };
        runs.into_iter()
            .flat_map(|run| (0..lanes).map(move |lane| (run, lane)))
            .map(|(run, lane)| element(run, lane))
            .collect()
    }

    fn deposit(&self) {
        let ((lanes, runs), pitch) = (self.runs(), self.tiling.pitch(self.side));
        for ((depth, position, exists), held) in runs.into_iter().zip(self.held.chunks(lanes)) {
            let (place, values) = (depth * pitch + position + self.start, held.iter().map(|held| held.get()));
            if self.task.runs_deep[self.side] {
                values
                    .enumerate()
                    .for_each(|(lane, value)| self.shared.store_guarded(place + lane * pitch, &[value], &[exists]));
            } else {
                self.shared.store_guarded(place, &values.collect::<Vec<_>>(), &vec![exists; lanes]);
            }
        }
    }

    /// Where in the tile a thread's element `at` lies. Its runs are spread out, so that threads read neighbouring ones.
    fn position(&self, own: Val, at: usize) -> Val {
        let lanes = LANES.min(self.tiling.patch[self.side]);
        (own + at / lanes * self.tiling.grid[self.side]) * lanes + at % lanes
    }

    fn read(&self, depth: Val, own: Val) -> Vec<Val> {
        let (patch, line) = (self.tiling.patch[self.side], depth * self.tiling.pitch(self.side) + self.start);
        (0..patch)
            .step_by(LANES)
            .flat_map(|at| self.shared.load_run(line + self.position(own, at), LANES.min(patch)))
            .collect()
    }
}

pub(super) fn trace(task: &Product, tiling: &Tiling) -> Geometry {
    let Right::Source(b) = &task.b else { unreachable!("weights are packed only for tensor cores") };
    let (dtype, [height, width], threads) =
        (computed_as(task.dtype), [0, 1].map(|side| tiling.tile(side)), tiling.threads());
    let tiles = [task.rows.ceil_div(height), task.columns.ceil_div(width)];
    let (rest, column_tile) = block().div_rem(&tiles[1]);
    let (batch, corner) = (Digit::new(rest / &tiles[0], &task.batch), [rest % &tiles[0] * height, column_tile * width]);
    let starts = [0, tiling.depth() * tiling.pitch(0)];
    let shared = Array::shared(dtype, (starts[1] + tiling.depth() * tiling.pitch(1)).max(tiling.partial_sums()));
    await_inputs();
    let panels = [0, 1].map(|side| {
        let (source, first, start) = ([&task.a, b][side], corner[side], starts[side]);
        let panel = Panel { task, tiling, side, source, batch: &batch, first, shared, start, held: Vec::new() };
        Panel { held: panel.fetch(index(0)).into_iter().map(Var::new).collect(), ..panel }
    });
    let (slice, within) = thread().div_rem(tiling.grid[0] * tiling.grid[1]);
    let own = [within / tiling.grid[1], within % tiling.grid[1]];
    let zeros = |_| (0..tiling.patch[1]).map(|_| Var::new(Val::zero(dtype))).collect();
    let sums: Vec<Vec<Var>> = (0..tiling.patch[0]).map(zeros).collect();
    repeat(0, &task.depth, tiling.depth(), |start| {
        panels.iter().for_each(Panel::deposit);
        barrier();
        let next = panels.each_ref().map(|panel| panel.fetch(start + tiling.depth()));
        for step in 0..tiling.step {
            let [a, b] = [0, 1].map(|side| panels[side].read(slice + step * tiling.slices, own[side]));
            for (a, sums) in a.iter().zip(&sums) {
                b.iter().zip(sums).for_each(|(&b, sum)| sum.update(|sum| a.mul_add(b, sum)));
            }
        }
        barrier();
        panels
            .iter()
            .zip(next)
            .for_each(|(panel, next)| panel.held.iter().zip(next).for_each(|(held, next)| held.set(next)));
    });

    let write = |row: Val, column: Val, values: &[Val]| {
        let (row, column) =
            (Digit::tiled(corner[0] + row, &task.rows, height), Digit::tiled(corner[1] + column, &task.columns, width));
        task.sink.write(&task.result_at(&batch, row, column), values);
    };
    for (at, sums) in sums.iter().enumerate() {
        for (run, sums) in sums.chunks(LANES).enumerate() {
            let (row, column) = (panels[0].position(own[0], at), panels[1].position(own[1], run * LANES));
            let values: Vec<Val> = sums.iter().map(|sum| sum.get()).collect();
            if tiling.slices == 1 {
                write(row, column, &values)
            } else {
                shared.store((slice * height + row) * width + column, &values)
            }
        }
    }
    if tiling.slices > 1 {
        barrier();
        for first in (0..height * width).step_by(threads) {
            let element = thread() + first;
            when(Digit::tiled(element, height * width, threads).inside, || {
                let of = |slice: usize| shared.load_run(element + slice * height * width, 1)[0];
                let sum = (1..tiling.slices).fold(of(0), |sum, slice| sum + of(slice));
                write(element / width, element % width, &[sum]);
            });
        }
    }
    Geometry { resident: 512 / threads.max(128), ..Geometry::new(threads, &task.batch * &tiles[0] * &tiles[1]) }
}
