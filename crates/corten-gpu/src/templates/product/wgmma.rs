//! Products on Hopper. One thread keeps the copy engine filling a ring of tiles in shared memory, while one or two
//! groups of four warps multiply them.

use corten_ir::{DType, Dim, Window};

use super::fragments::{Fragment, GROUP, LANES, PACKED_DEPTH, packed_row, total};
use super::{Product, Right, Sizes};
use crate::lang::nvidia::{self, Barrier, Left, TensorMap, WARP};
use crate::lang::{
    Array, Geometry, Val, Var, await_inputs, barrier, blocks, branch, in_order, index, prefetch_upcoming, repeat,
    started_as, target, thread, when,
};
use crate::target::Target;
use crate::templates::position::{Digit, regroup};
use crate::templates::{Source, Stored};

/// The rows of one instruction.
const BAND: usize = 64;
const GROUP_THREADS: usize = 4 * WARP;
const ROW_BYTES: usize = 2 * PACKED_DEPTH;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Crew {
    /// One group of warps.
    Solo,
    /// Two groups, each with half of a tile's rows.
    Together,
    /// Two groups with tiles of their own: one multiplies while the other finishes and stores.
    InTurns,
}

#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    crew: Crew,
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
    for (crew, slices) in [1, 2, 3, 4, 6, 8]
        .into_iter()
        .flat_map(|slices| [Crew::Solo, Crew::Together, Crew::InTurns].map(|crew| (crew, slices)))
    {
        for (bands, width) in [32, 64, 96, 128, 160, 192, 256].into_iter().flat_map(|width| [(1, width), (2, width)]) {
            tilings.extend([1, 2].map(|resident| Tiling { crew, bands, width, slices, resident }));
        }
    }
    tilings.retain(|tiling| tiling.suits(sizes, target));
    tilings
}

impl Tiling {
    fn groups(&self) -> usize {
        if self.crew == Crew::Solo { 1 } else { 2 }
    }

    fn height(&self) -> usize {
        self.bands * BAND * if self.crew == Crew::Together { 2 } else { 1 }
    }

    fn sums(&self) -> usize {
        self.bands * self.width / 2
    }

    /// Two groups with many sums need the registers that a third, which only copies, can give up.
    fn trades_registers(&self) -> bool {
        self.groups() == 2 && self.sums() > 64
    }

    /// For how many vectors at once the registers can hold what the epilogue reads. The first are loaded early.
    fn batch(&self, task: &Product) -> usize {
        let registers: usize = match (self.groups(), self.resident) {
            (2, 2) => 96,
            (1, 1) => 232,
            _ if self.trades_registers() => 232,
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
        let has_registers = self.sums() <= if self.resident == 1 { 128 } else { [96, 32][self.groups() - 1] };
        let has_work = self.width < sizes.columns + GROUP && self.height() < 2 * sizes.rows.max(BAND);
        let shares_evenly = (self.sums() / LANES).is_multiple_of(self.slices) && steps * (self.slices - 1) < all_steps;
        let crew_suits = match (self.crew, self.slices) {
            (Crew::InTurns, slices) => slices == 1 && tiles > target.units,
            (_, slices) => slices == 1 || (shares_evenly && tiles * slices <= target.units),
        };
        has_registers && has_work && crew_suits && self.stages(steps, target) >= steps.min(3)
    }

    pub(super) fn cycles(&self, task: &Product, sizes: Sizes, target: &Target) -> f64 {
        let steps = sizes.depth.div_ceil(PACKED_DEPTH).div_ceil(self.slices) as f64;
        let waves = (self.tiles(sizes) * self.slices).div_ceil(target.units) as f64;
        let (height, width) = (self.height() as f64, self.width as f64);
        let multiplying = height / 64.0 * (2.0 * width).max(64.0 + width);
        let loading = (height + width) * ROW_BYTES as f64 / 56.0;
        let finishing = height * width * (2 + task.sink.epilogue.bytes_read()) as f64 / 24.0;
        let (main, overlaps) = (steps * multiplying.max(loading), self.crew == Crew::InTurns || self.resident > 1);
        let per_tile = if overlaps { main.max(finishing) + 100.0 } else { main + finishing + 200.0 };
        let joining = if self.slices > 1 { 700.0 } else { 0.0 } + if self.resident == 1 { 600.0 } else { 0.0 };
        (waves - 1.0) * per_tile + main + finishing + joining + 2000.0
    }
}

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

/// What the threads of a block agree on.
struct Pipeline<'a> {
    task: &'a Product,
    tiling: &'a Tiling,
    weights: Stored,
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

    /// Lets a group multiply, if they take turns.
    fn turn(&self, group: Val) -> Barrier {
        self.barrier(group + 2 * self.stages)
    }

    fn delivered(&self) -> Barrier {
        self.barrier(index(2 * self.stages + 2))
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

    fn each_tile(&self, first: Val, step: Val, visit: impl FnOnce(Val)) {
        if self.tiling.slices > 1 {
            visit(first)
        } else {
            repeat(first, &(&self.tiles[0] * &self.tiles[1]), step, visit)
        }
    }

    fn initialize(&self) {
        let readers = 4 * if self.tiling.crew == Crew::Together { 2 } else { 1 };
        when(thread().below(self.stages), || {
            self.filled(thread()).init(1);
            self.emptied(thread()).init(readers);
            when(thread().equals(0), || {
                (0..2).for_each(|group| self.turn(index(group)).init(4));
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
    fn load_weights(&self, stage: Val, step: Val, column: Val) {
        self.filled(stage).arrive_expecting(self.tiling.stage_bytes());
        self.filled(stage).load_bytes(
            self.stage(stage).1,
            self.weights_at(step, column),
            self.tiling.width * ROW_BYTES,
        );
    }

    /// Starts to fill a stage's left tile.
    fn load_inputs(&self, map: Val, stage: Val, step: Val, pixel: &[Val]) {
        let depth = (self.first_step + step) * PACKED_DEPTH;
        let (channel, taps) = match &self.task.a {
            Source::Patches { image, window, .. } => {
                let shape = [corten_ir::dims(&window.kernel), vec![image[image.len() - 1].clone()]].concat();
                let at = regroup(&[Digit::new(depth, &self.task.depth)], &shape);
                let taps = at.iter().zip(&window.dilations).map(|(tap, &dilation)| tap.value * dilation);
                (at[at.len() - 1].value, taps.rev().collect())
            }
            _ => (depth, Vec::new()),
        };
        self.filled(stage).load_box(self.stage(stage).0, map, &[&[channel], pixel].concat(), &taps);
    }

    /// The coordinates of a row for the copy engine, innermost first.
    fn pixel(&self, row: Val) -> Vec<Val> {
        let Source::Patches { output, window, .. } = &self.task.a else { return vec![row] };
        let (image, within) = row.div_rem(&output[1..output.len() - 1].iter().product::<Dim>());
        let at = regroup(&[Digit::new(within, &self.task.rows / &output[0])], &output[1..output.len() - 1]);
        let along = |axis: usize| at[axis].value * window.strides[axis] - &window.before[axis];
        (0..at.len()).rev().map(along).chain([image]).collect()
    }

    fn produce(&self) {
        let map = tensor_map(self.task, self.tiling.height()).expect("the tiling was offered").address();
        // Weights do not depend on the previous kernel, so the ring is filled with them while that ends.
        let ([row, column], early) = (self.corner(self.first_tile), self.steps.min(self.stages));
        repeat(0, early, 1, |step| self.load_weights(step, step, column));
        let pixel = self.pixel(row);
        await_inputs();
        repeat(0, early, 1, |step| self.load_inputs(map, step, step, &pixel));
        let (cursor, begin) = (Cursor::at(early, self.stages), Var::new(early));
        self.each_tile(self.first_tile, self.tile_step, |tile| {
            let [row, column] = self.corner(tile);
            let pixel = self.pixel(row);
            repeat(begin.get(), self.steps, 1, |step| {
                let stage = cursor.stage.get();
                self.emptied(stage).wait(cursor.parity.get() ^ 1);
                self.load_weights(stage, step, column);
                self.load_inputs(map, stage, step, &pixel);
                cursor.advance();
            });
            begin.set(0);
        });
        // The copy engine works in order, so this comes last.
        prefetch_upcoming();
    }

    fn release(&self, stage: Val, guard: Val) {
        self.emptied(stage).arrive(guard & (thread() % WARP).equals(0));
    }

    /// Multiplies the stages from the block's step number `start` on, and runs `then` once the last is under way.
    fn multiply(&self, sums: &[Vec<Var>], first_row: Val, start: Val, then: impl FnOnce()) {
        let half = self.task.half.expect("the tiling was offered");
        let depth = self.task.depth.as_fixed().map_or(PACKED_DEPTH, |depth| PACKED_DEPTH.min(depth as usize));
        let (cursor, previous) = (Cursor::at(start, self.stages), Var::new(index(0)));
        repeat(0, self.steps, 1, |step| {
            let (stage, is_later) = (cursor.stage.get(), index(0).below(step));
            let (left, right) = self.stage(stage);
            self.filled(stage).wait(cursor.parity.get());
            nvidia::wgmma_group(|| {
                for (along, (band, sums)) in
                    (0..depth).step_by(16).flat_map(|along| sums.iter().enumerate().map(move |band| (along, band)))
                {
                    let left = left + (first_row + band * BAND) * ROW_BYTES + 2 * along;
                    nvidia::wgmma(
                        half,
                        sums,
                        Left::At(left),
                        nvidia::Right::Columns(right + 2 * along),
                        if along == 0 { is_later } else { Val::TRUE },
                    );
                }
            });
            nvidia::await_wgmma(1);
            self.release(previous.get(), is_later);
            previous.set(stage);
            cursor.advance();
        });
        then();
        nvidia::await_wgmma(0);
        self.release(previous.get(), Val::TRUE);
    }

    fn consume(&self, warp: Val) {
        let Tiling { crew, bands, width, .. } = *self.tiling;
        let (group, in_turns) = (warp / 4, crew == Crew::InTurns);
        let first_row = if crew == Crew::Together { group * (bands * BAND) } else { index(0) };
        let (turns, own_turn) = if in_turns { (2, group) } else { (1, index(0)) };
        let count = Var::new(index(0));
        await_inputs();
        self.each_tile(self.first_tile + own_turn * self.tile_step, self.tile_step * turns, |tile| {
            let ([row, column], done) = (self.corner(tile), count.get());
            let fragment = Fragment {
                task: self.task,
                batch: Digit::new(index(0), 1),
                corner: [row + first_row + warp % 4 * 16, column],
                tile: [self.tiling.height(), width],
                band_step: BAND,
                sums: (0..bands).map(|_| (0..width / 2).map(|_| Var::unset(DType::F32)).collect()).collect(),
            };
            let slices = self.tiling.slices;
            let own_slice = if slices > 1 { self.rank } else { index(0) };
            let own: Vec<Val> = (0..fragment.vectors()).step_by(slices).map(|first| own_slice + first).collect();
            let batch = self.tiling.batch(self.task);
            own.iter().take(batch).for_each(|&vector| fragment.prefetch(vector));
            if in_turns {
                self.turn(group).wait((done + group + 1) % 2);
            }
            self.multiply(&fragment.sums, first_row, (done * turns + own_turn) * self.steps, || {
                if in_turns {
                    self.turn(group ^ 1).arrive((thread() % WARP).equals(0));
                }
            });
            let joined = (slices > 1).then(|| self.exchange(&fragment));
            for (number, &vector) in own.iter().enumerate() {
                if number % batch == 0 {
                    own[number..].iter().take(batch).for_each(|&vector| fragment.prefetch(vector));
                }
                fragment.write(
                    vector,
                    &joined.as_ref().map_or_else(|| fragment.values(number).to_vec(), |joined| joined[number].clone()),
                );
            }
            count.set(done + 1);
        });
    }

    /// Sends each vector to the block that finishes it, and returns the sums of those that come here.
    fn exchange(&self, fragment: &Fragment) -> Vec<Vec<Val>> {
        let (slices, threads) = (self.tiling.slices, self.tiling.groups() * GROUP_THREADS);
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

pub(super) fn trace(task: &Product, tiling: &Tiling) -> Geometry {
    let Right::Packed(weights) = task.b else { unreachable!("the tiling was offered") };
    let all_steps = (task.depth.as_fixed().expect("weights have fixed sizes") as usize).div_ceil(PACKED_DEPTH);
    let (steps, cluster, target) = (all_steps.div_ceil(tiling.slices), tiling.slices, target());
    let (stages, rank) = (tiling.stages(steps, &target), started_as() % cluster);
    let first_step = if tiling.slices > 1 { rank * steps } else { index(0) };
    let pipeline = Pipeline {
        task,
        tiling,
        weights,
        stages,
        ring: Array::shared(DType::U8, stages * tiling.stage_bytes()),
        inbox: Array::shared(DType::F32, tiling.inbox_len()),
        barriers: Array::shared(DType::U64, 2 * stages + 3),
        rank,
        first_tile: started_as() / cluster,
        tile_step: blocks() / cluster,
        tiles: [task.rows.ceil_div(tiling.height()), task.columns.ceil_div(tiling.width)],
        first_step,
        steps: if all_steps.is_multiple_of(steps) { index(steps) } else { (index(all_steps) - first_step).min(steps) },
    };
    pipeline.initialize();
    let (consumers, trades_registers) = (tiling.groups() * GROUP_THREADS, tiling.trades_registers());
    let warp = nvidia::warp();
    let trade = |count, grows| trades_registers.then(|| nvidia::set_registers(count, grows));
    branch(
        warp.below(consumers / WARP),
        || {
            trade(232, true);
            pipeline.consume(warp);
        },
        || {
            trade(40, false);
            when(warp.equals(consumers / WARP), || when(nvidia::elect(), || pipeline.produce()));
        },
    );
    Geometry {
        threads: consumers + if trades_registers { GROUP_THREADS } else { WARP },
        blocks: &pipeline.tiles[0] * &pipeline.tiles[1] * cluster,
        most_blocks: if tiling.slices > 1 { usize::MAX } else { target.units * tiling.resident },
        cluster,
        resident: tiling.resident,
        spares_l1: true,
    }
}
