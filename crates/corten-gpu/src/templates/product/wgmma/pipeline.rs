//! The kernel: a ring of stages, each with one barrier that says it is filled and one that says it is emptied.

use corten_ir::{DType, Dim, dims};

use super::{BAND, GROUP_THREADS, ROW_BYTES, Tiling, tensor_map};
use crate::lang::nvidia::{self, Barrier, Left, WARP};
use crate::lang::{Array, Geometry, Val, Var, await_inputs, barrier, blocks, branch, in_order, index};
use crate::lang::{prefetch_upcoming, repeat, started_as, target, thread, when};
use crate::templates::position::{Digit, regroup};
use crate::templates::product::fragments::{Fragment, PACKED_DEPTH, packed_row, total};
use crate::templates::product::{Product, Right};
use crate::templates::{Source, Stored};

/// A place in the ring, and how often the ring has been gone round.
struct Cursor {
    stage: Var,
    parity: Var,
    stages: usize,
}

impl Cursor {
    fn at(step: Val, stages: usize) -> Self {
        Self { stage: Var::new(step % stages), parity: Var::new(step / stages % 2), stages }
    }

    fn advance(&self) {
        let wraps = self.stage.get().equals(self.stages - 1);
        self.stage.update(|stage| wraps.select(index(0), stage + 1));
        self.parity.update(|parity| wraps.select(parity ^ 1, parity));
    }
}

/// Where the tiles of a step along the depth come from.
struct Step {
    exists: Val,
    weights: Val,
    inputs: [Vec<Val>; 2],
}

/// What the threads of a block agree on.
struct Pipeline<'a> {
    task: &'a Product,
    tiling: &'a Tiling,
    weights: Stored,
    map: Val,
    warp: Val,
    stages: usize,
    ring: Array,
    inbox: Array,
    barriers: Array,
    /// The block's number in its cluster.
    rank: Val,
    /// The cluster's first tile, and how far it is to its next.
    first_tile: Val,
    tile_step: Val,
    tiles: [Dim; 2],
    /// The block's steps along the depth: the first, and how many.
    first_step: Val,
    steps: Val,
}

impl Pipeline<'_> {
    fn barrier(&self, number: Val) -> Barrier {
        Barrier(nvidia::shared_address(self.barriers, number))
    }

    fn filled(&self, stage: Val) -> Barrier {
        self.barrier(stage)
    }

    fn emptied(&self, stage: Val) -> Barrier {
        self.barrier(stage + self.stages)
    }

    fn delivered(&self) -> Barrier {
        self.barrier(index(2 * self.stages))
    }

    /// The addresses of a stage's left and right tile.
    fn stage(&self, stage: Val) -> (Val, Val) {
        let left = nvidia::shared_address(self.ring, stage * self.tiling.stage_bytes());
        (left, left + self.tiling.height() * ROW_BYTES)
    }

    fn corner(&self, tile: Val) -> [Val; 2] {
        let (row, column) = in_order(tile, index(&(&self.tiles[0] * &self.tiles[1]))).div_rem(&self.tiles[1]);
        [row * self.tiling.height(), column * self.tiling.width]
    }

    fn each_tile(&self, visit: impl FnOnce(Val)) {
        if self.tiling.slices > 1 {
            visit(self.first_tile)
        } else {
            repeat(self.first_tile, &(&self.tiles[0] * &self.tiles[1]), self.tile_step, visit)
        }
    }

    fn initialize(&self) {
        when(thread().below(self.stages), || {
            self.filled(thread()).init(1);
            self.emptied(thread()).init(4 * self.tiling.groups);
            when(thread().equals(0), || {
                self.delivered().init(1);
                self.delivered().arrive_expecting(4 * self.tiling.inbox_len());
            });
            Barrier::publish();
        });
        if self.tiling.slices == 1 { barrier() } else { nvidia::sync_cluster() }
    }

    fn weights_at(&self, step: Val, column: Val) -> Val {
        nvidia::global_address(self.weights.array(), packed_row(&self.task.columns, self.first_step + step, column))
    }

    /// Claims a stage, and starts to fill its right tile.
    fn load_weights(&self, stage: Val, from: Val) {
        self.filled(stage).arrive_expecting(self.tiling.stage_bytes());
        self.filled(stage).load_bytes(self.stage(stage).1, from, self.tiling.width * ROW_BYTES);
    }

    /// Where a step's left tile starts for the copy engine: its coordinates, and its offsets within the window.
    fn inputs_at(&self, step: Val, pixel: &[Val]) -> [Vec<Val>; 2] {
        let depth = (self.first_step + step) * PACKED_DEPTH;
        let Source::Patches { image, window, .. } = &self.task.a else {
            return [[&[depth], pixel].concat(), Vec::new()];
        };
        let shape = [dims(&window.kernel), vec![image[image.len() - 1].clone()]].concat();
        let at = regroup(&[Digit::new(depth, &self.task.depth)], &shape);
        let taps = at.iter().zip(&window.dilations).map(|(tap, &dilation)| tap.value * dilation);
        [[&[at[at.len() - 1].value], pixel].concat(), taps.rev().collect()]
    }

    /// Starts to fill a stage's left tile.
    fn load_inputs(&self, stage: Val, [corner, taps]: &[Vec<Val>; 2]) {
        self.filled(stage).load_box(self.stage(stage).0, self.map, corner, taps);
    }

    /// The coordinates of a row for the copy engine, innermost first.
    fn pixel(&self, row: Val) -> Vec<Val> {
        let Source::Patches { output, window, .. } = &self.task.a else { return vec![row] };
        let (image, within) = row.div_rem(&output[1..output.len() - 1].iter().product::<Dim>());
        let at = regroup(&[Digit::new(within, &self.task.rows / &output[0])], &output[1..output.len() - 1]);
        let along = |axis: usize| at[axis].value * window.strides[axis] - &window.before[axis];
        (0..at.len()).rev().map(along).chain([image]).collect()
    }

    /// The block's step with this number, counted through all of its tiles.
    fn step(&self, number: Val) -> Step {
        let (turn, step) = number.div_rem(self.steps);
        let tile = self.first_tile + turn * self.tile_step;
        let is_first_of_slice = if self.tiling.slices > 1 { turn.equals(0) } else { Val::TRUE };
        let [row, column] = self.corner(tile);
        Step {
            exists: tile.below(&(&self.tiles[0] * &self.tiles[1])) & is_first_of_slice,
            weights: self.weights_at(step, column),
            inputs: self.inputs_at(step, &self.pixel(row)),
        }
    }

    /// Fills the ring as far as the first tile goes, and returns how far that is.
    fn prime(&self) -> Val {
        nvidia::prefetch_map(self.map);
        // Weights do not depend on the previous kernel, so they come while that ends.
        let ([row, column], early) = (self.corner(self.first_tile), self.steps.min(self.stages));
        repeat(0, early, 1, |step| self.load_weights(step, self.weights_at(step, column)));
        let pixel = self.pixel(row);
        await_inputs();
        repeat(0, early, 1, |step| self.load_inputs(step, &self.inputs_at(step, &pixel)));
        early
    }

    /// All that a warp of its own does.
    fn produce(&self) {
        let early = self.prime();
        let (cursor, begin) = (Cursor::at(early, self.stages), Var::new(early));
        self.each_tile(|tile| {
            let [row, column] = self.corner(tile);
            let pixel = self.pixel(row);
            repeat(begin.get(), self.steps, 1, |step| {
                let stage = cursor.stage.get();
                self.emptied(stage).wait(cursor.parity.get() ^ 1);
                self.load_weights(stage, self.weights_at(step, column));
                self.load_inputs(stage, &self.inputs_at(step, &pixel));
                cursor.advance();
            });
            begin.set(0);
        });
        // The copy engine works in order, so this comes last.
        prefetch_upcoming();
    }

    /// Where there is no such warp, fills the whole ring once.
    fn fill(&self) {
        repeat(self.prime(), self.stages, 1, |number| {
            let step = self.step(number);
            when(step.exists, || self.load(number, &step));
        });
        prefetch_upcoming();
    }

    fn load(&self, stage: Val, step: &Step) {
        self.load_weights(stage, step.weights);
        self.load_inputs(stage, &step.inputs);
    }

    /// Waits for the products of step `number`, if there is one, and frees its stage. `pending` steps follow it.
    fn release(&self, number: Val, exists: Val, stage: Val, pending: usize) {
        let next = (!self.tiling.has_producer()).then(|| self.step(number + self.stages));
        nvidia::await_wgmma(pending);
        self.emptied(stage).arrive(exists & (thread() % WARP).equals(0));
        let Some(next) = next else { return };
        when(exists & next.exists & self.warp.equals(0), || {
            self.emptied(stage).wait(number / self.stages % 2);
            when(nvidia::elect(), || self.load(stage, &next));
            nvidia::sync_warp();
        });
    }

    /// Multiplies the stages from the block's step number `start` on.
    fn multiply(&self, sums: &[Vec<Var>], first_row: Val, start: Val) {
        let half = self.task.half.expect("the tiling was offered");
        let depth = self.task.depth.as_fixed().map_or(PACKED_DEPTH, |depth| PACKED_DEPTH.min(depth as usize));
        let (cursor, previous) = (Cursor::at(start, self.stages), Var::new(index(0)));
        repeat(0, self.steps, 1, |step| {
            let (stage, is_later) = (cursor.stage.get(), index(0).below(step));
            let (left, right) = self.stage(stage);
            self.filled(stage).wait(cursor.parity.get());
            nvidia::wgmma_group(|| {
                for along in (0..depth).step_by(16) {
                    let accumulate = if along == 0 { is_later } else { Val::TRUE };
                    for (band, sums) in sums.iter().enumerate() {
                        let left = Left::At(left + (first_row + band * BAND) * ROW_BYTES + 2 * along);
                        nvidia::wgmma(half, sums, left, nvidia::Right::Columns(right + 2 * along), accumulate);
                    }
                }
            });
            self.release(start + step - 1, is_later, previous.get(), 1);
            previous.set(stage);
            cursor.advance();
        });
        self.release(start + self.steps - 1, Val::TRUE, previous.get(), 0);
    }

    fn consume(&self) {
        let Tiling { groups, bands, width, slices, .. } = *self.tiling;
        let first_row = if groups > 1 { self.warp / 4 * (bands * BAND) } else { index(0) };
        let count = Var::new(index(0));
        await_inputs();
        self.each_tile(|tile| {
            let ([row, column], done) = (self.corner(tile), count.get());
            let fragment = Fragment {
                task: self.task,
                batch: Digit::new(index(0), 1),
                corner: [row + first_row + self.warp % 4 * 16, column],
                tile: [self.tiling.height(), width],
                band_step: BAND,
                sums: (0..bands).map(|_| (0..width / 2).map(|_| Var::unset(DType::F32)).collect()).collect(),
            };
            let own_slice = if slices > 1 { self.rank } else { index(0) };
            let own: Vec<Val> = (0..fragment.vectors()).step_by(slices).map(|first| own_slice + first).collect();
            let batch = self.tiling.batch(self.task);
            own.iter().take(batch).for_each(|&vector| fragment.prefetch(vector));
            self.multiply(&fragment.sums, first_row, done * self.steps);
            let joined = (slices > 1).then(|| self.exchange(&fragment));
            for (number, &vector) in own.iter().enumerate() {
                if number % batch == 0 {
                    own[number..].iter().take(batch).for_each(|&vector| fragment.prefetch(vector));
                }
                let values =
                    joined.as_ref().map_or_else(|| fragment.values(number).to_vec(), |all| all[number].clone());
                fragment.write(vector, &values);
            }
            count.set(done + 1);
        });
    }

    /// Sends each vector to the block that finishes it, and returns the sums of those that come here.
    fn exchange(&self, fragment: &Fragment) -> Vec<Vec<Val>> {
        let (slices, threads) = (self.tiling.slices, self.tiling.groups * GROUP_THREADS);
        let place =
            |number: usize, from: Val, half: usize| (((from + number * slices) * 2 + half) * threads + thread()) * 4;
        for vector in 0..fragment.vectors() {
            for (half, values) in fragment.values(vector).chunks(4).enumerate() {
                let address = nvidia::shared_address(self.inbox, place(vector / slices, self.rank, half));
                self.delivered().send(index(vector % slices), address, values);
            }
        }
        self.delivered().wait(index(0));
        let received =
            |number, from| [0, 1].map(|half| self.inbox.load_run(place(number, index(from), half), 4)).concat();
        (0..fragment.vectors() / slices).map(|number| total((0..slices).map(|from| received(number, from)))).collect()
    }
}

pub fn trace(task: &Product, tiling: &Tiling) -> Geometry {
    let Right::Packed(weights) = task.b else { unreachable!("the tiling was offered") };
    let all_steps = (task.depth.as_fixed().expect("weights have fixed sizes") as usize).div_ceil(PACKED_DEPTH);
    let (steps, cluster, target) = (all_steps.div_ceil(tiling.slices), tiling.slices, target());
    let (stages, rank) = (tiling.stages(steps, &target), started_as() % cluster);
    let first_step = if tiling.slices > 1 { rank * steps } else { index(0) };
    let pipeline = Pipeline {
        task,
        tiling,
        weights,
        map: tensor_map(task, tiling.height()).expect("the tiling was offered").address(),
        warp: nvidia::warp(),
        stages,
        ring: Array::shared(DType::U8, stages * tiling.stage_bytes()),
        inbox: Array::shared(DType::F32, tiling.inbox_len()),
        barriers: Array::shared(DType::U64, 2 * stages + 1),
        rank,
        first_tile: started_as() / cluster,
        tile_step: blocks() / cluster,
        tiles: [task.rows.ceil_div(tiling.height()), task.columns.ceil_div(tiling.width)],
        first_step,
        steps: if all_steps.is_multiple_of(steps) { index(steps) } else { (index(all_steps) - first_step).min(steps) },
    };
    pipeline.initialize();
    let consumers = tiling.groups * GROUP_THREADS;
    if tiling.has_producer() {
        let consumes = pipeline.warp.below(consumers / WARP);
        branch(consumes, || pipeline.consume(), || when(nvidia::elect(), || pipeline.produce()));
    } else {
        when(pipeline.warp.equals(0), || when(nvidia::elect(), || pipeline.fill()));
        nvidia::sync_warp();
        pipeline.consume();
    }
    Geometry {
        threads: consumers + if tiling.has_producer() { WARP } else { 0 },
        blocks: &pipeline.tiles[0] * &pipeline.tiles[1] * cluster,
        most_blocks: if tiling.slices > 1 { usize::MAX } else { target.units * tiling.resident },
        cluster,
        resident: tiling.resident,
        spares_l1: true,
    }
}
