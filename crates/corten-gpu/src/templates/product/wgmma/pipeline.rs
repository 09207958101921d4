//! The kernel: a ring of stages, each with one barrier that says it is filled and one that says it is emptied.

use corten_ir::{DType, Dim};

use super::feed::{Feed, Origin};
use super::{BAND, GROUP_THREADS, ROW_BYTES, Tiling};
use crate::lang::nvidia::{self, Barrier, Left, WARP};
use crate::lang::{Array, Geometry, Val, Var, await_inputs, barrier, blocks, branch, in_order, index};
use crate::lang::{prefetch_upcoming, repeat, started_as, target, thread, when};
use crate::templates::position::Digit;
use crate::templates::product::fragments::{Fragment, PACKED_DEPTH};
use crate::templates::product::{Product, Right, total};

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
    /// That of the right operand, then those of the left.
    feeds: Vec<Feed<'a>>,
    warp: Val,
    stages: usize,
    ring: Array,
    inbox: Array,
    barriers: Array,
    /// The block's number in its cluster, as one of the slices or of the sharers.
    slice: Val,
    sharer: Val,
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

    /// A tile's product of the batch, and its first row and column.
    fn corner(&self, tile: Val) -> [Val; 3] {
        let (rest, column) = in_order(tile, self.tile_count()).div_rem(&self.tiles[1]);
        let (batch, row) = if self.task.batch.is(1) { (index(0), rest) } else { rest.div_rem(&self.tiles[0]) };
        [batch, (row * self.tiling.sharers + self.sharer) * self.tiling.height(), column * self.tiling.width]
    }

    fn tile_count(&self) -> Val {
        index(&(&self.task.batch * &self.tiles[0] * &self.tiles[1]))
    }

    fn each_tile(&self, visit: impl FnOnce(Val)) {
        if self.tiling.slices > 1 {
            visit(self.first_tile)
        } else {
            repeat(self.first_tile, self.tile_count(), self.tile_step, visit)
        }
    }

    fn initialize(&self) {
        when(thread().below(self.stages), || {
            self.filled(thread()).init(1);
            self.emptied(thread()).init(4 * self.tiling.groups * self.tiling.sharers);
            when(thread().equals(0), || {
                self.delivered().init(1);
                self.delivered().arrive_expecting(4 * self.tiling.inbox_len());
            });
            Barrier::publish();
        });
        if self.tiling.slices * self.tiling.sharers == 1 { barrier() } else { nvidia::sync_cluster() }
    }

    /// The first of the columns that this block fetches.
    fn own_column(&self) -> Val {
        self.sharer * (self.tiling.width / self.tiling.sharers)
    }

    fn lines(&self, tile: Val) -> Vec<Vec<Val>> {
        let [batch, row, column] = self.corner(tile);
        let right = self.feeds[0].line(batch, column + self.own_column());
        [right].into_iter().chain(self.feeds[1..].iter().map(|feed| feed.line(batch, row))).collect()
    }

    fn origins(&self, lines: &[Vec<Val>], step: Val) -> Vec<Origin> {
        self.feeds.iter().zip(lines).map(|(feed, line)| feed.origin(line, self.first_step + step)).collect()
    }

    /// Claims a stage, and starts to fill its right tile.
    fn load_right(&self, stage: Val, origins: &[Origin]) {
        self.filled(stage).arrive_expecting(self.tiling.stage_bytes());
        self.feeds[0].load(self.filled(stage), self.stage(stage).1 + self.own_column() * ROW_BYTES, &origins[0]);
    }

    fn load_left(&self, stage: Val, origins: &[Origin]) {
        let (filled, (left, _)) = (self.filled(stage), self.stage(stage));
        self.feeds.iter().zip(origins).skip(1).for_each(|(feed, origin)| feed.load(filled, left, origin));
    }

    fn load(&self, stage: Val, origins: &[Origin]) {
        self.load_right(stage, origins);
        self.load_left(stage, origins);
    }

    /// Whether the block has a step with this number, counted through all of its tiles, and where that reads.
    fn step(&self, number: Val) -> (Val, Vec<Origin>) {
        let (turn, step) = number.div_rem(self.steps);
        let tile = self.first_tile + turn * self.tile_step;
        let is_first_of_slice = if self.tiling.slices > 1 { turn.equals(0) } else { Val::TRUE };
        (tile.below(self.tile_count()) & is_first_of_slice, self.origins(&self.lines(tile), step))
    }

    /// Fills the ring as far as the first tile goes, and returns how far that is.
    fn prime(&self) -> Val {
        self.feeds.iter().filter_map(Feed::map).for_each(|map| nvidia::prefetch_map(map.address()));
        let (lines, count) = (self.lines(self.first_tile), self.steps.min(self.stages));
        let each_step = |load: fn(&Self, Val, &[Origin])| {
            repeat(0, count, 1, |step| load(self, step, &self.origins(&lines, step)));
        };
        // Weights do not depend on the previous kernel, so they come while that ends.
        let has_weights = matches!(self.task.b, Right::Packed(_));
        if has_weights {
            each_step(Self::load_right);
        }
        await_inputs();
        each_step(if has_weights { Self::load_left } else { Self::load });
        count
    }

    /// All that a warp of its own does.
    fn produce(&self) {
        let early = self.prime();
        let (cursor, begin) = (Cursor::at(early, self.stages), Var::new(early));
        self.each_tile(|tile| {
            let lines = self.lines(tile);
            repeat(begin.get(), self.steps, 1, |step| {
                let stage = cursor.stage.get();
                self.emptied(stage).wait(cursor.parity.get() ^ 1);
                self.load(stage, &self.origins(&lines, step));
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
            let (exists, origins) = self.step(number);
            when(exists, || self.load(number, &origins));
        });
        prefetch_upcoming();
    }

    /// Waits for the products of step `number`, if there is one, and frees its stage. `pending` steps follow it.
    fn release(&self, number: Val, exists: Val, stage: Val, pending: usize) {
        let (lane, next) = (thread() % WARP, (!self.tiling.has_producer()).then(|| self.step(number + self.stages)));
        nvidia::await_wgmma(pending);
        match self.tiling.sharers {
            1 => self.emptied(stage).arrive(exists & lane.equals(0)),
            sharers => self.emptied(stage).arrive_in(lane % sharers, exists & lane.below(sharers)),
        }
        let Some((next_exists, origins)) = next else { return };
        when(exists & next_exists & self.warp.equals(0), || {
            self.emptied(stage).wait(number / self.stages % 2);
            when(nvidia::elect(), || self.load(stage, &origins));
            nvidia::sync_warp();
        });
    }

    /// The first of the rows in a tile that this group multiplies.
    fn first_row(&self) -> Val {
        if self.tiling.groups > 1 { self.warp / 4 * (self.tiling.bands * BAND) } else { index(0) }
    }

    /// Multiplies the stages from the block's step number `start` on.
    fn multiply(&self, sums: &[Vec<Var>], start: Val) {
        let half = self.task.half.expect("the tiling was offered");
        let depth = self.task.depth.as_fixed().map_or(PACKED_DEPTH, |depth| PACKED_DEPTH.min(depth as usize));
        let (cursor, previous) = (Cursor::at(start, self.stages), Var::new(index(0)));
        let (right_feed, left_feed, first_row) = (&self.feeds[0], &self.feeds[1], self.first_row());
        repeat(0, self.steps, 1, |step| {
            let (stage, is_later) = (cursor.stage.get(), index(0).below(step));
            let (left, right) = self.stage(stage);
            self.filled(stage).wait(cursor.parity.get());
            nvidia::wgmma_group(|| {
                for along in (0..depth).step_by(16) {
                    let accumulate = if along == 0 { is_later } else { Val::TRUE };
                    for (band, sums) in sums.iter().enumerate() {
                        let left = left_feed.tile(left + (first_row + band * BAND) * ROW_BYTES, along);
                        nvidia::wgmma(half, sums, Left::At(left), right_feed.tile(right, along), accumulate);
                    }
                }
            });
            self.release(start + step - 1, is_later, previous.get(), 1);
            previous.set(stage);
            cursor.advance();
        });
        self.release(start + self.steps - 1, Val::TRUE, previous.get(), 0);
    }

    /// Multiplies and writes a tile, after so many are `done`.
    fn compute(&self, tile: Val, done: Val) {
        let (Tiling { bands, width, slices, sharers, .. }, [batch, row, column]) = (*self.tiling, self.corner(tile));
        let fragment = Fragment {
            task: self.task,
            batch: Digit::new(batch, &self.task.batch),
            corner: [row + self.first_row() + self.warp % 4 * 16, column],
            tile: [self.tiling.height() * sharers, width],
            band_step: BAND,
            is_interleaved: matches!(self.task.b, Right::Packed(_)),
            sums: (0..bands).map(|_| (0..width / 2).map(|_| Var::unset(DType::F32)).collect()).collect(),
        };
        let own: Vec<Val> = (0..fragment.vectors()).step_by(slices).map(|first| self.slice + first).collect();
        let batch = self.tiling.batch(self.task);
        fragment.prefetch(own.iter().take(batch));
        self.multiply(&fragment.sums, done * self.steps);
        let joined = (slices > 1).then(|| self.exchange(&fragment));
        for (number, &vector) in own.iter().enumerate() {
            if number % batch == 0 {
                fragment.prefetch(own[number..].iter().take(batch));
            }
            let values = joined.as_ref().map_or_else(|| fragment.values(number).to_vec(), |all| all[number].clone());
            fragment.write(vector, &values);
        }
    }

    fn consume(&self) {
        let count = Var::new(index(0));
        await_inputs();
        self.each_tile(|tile| {
            let done = count.get();
            self.compute(tile, done);
            count.set(done + 1);
        });
        if self.tiling.sharers > 1 {
            when(self.warp.equals(0), || self.await_emptied(count.get() * self.steps));
        }
    }

    /// Waits until every sharer has freed the stages of so many `steps`. To arrive at a block that has ended is a fault.
    fn await_emptied(&self, steps: Val) {
        repeat(steps.max(self.stages) - self.stages, steps, 1, |number| {
            self.emptied(number % self.stages).wait(number / self.stages % 2);
        });
    }

    /// Sends each vector to the block that finishes it, and returns the sums of those that come here.
    fn exchange(&self, fragment: &Fragment) -> Vec<Vec<Val>> {
        let (slices, threads) = (self.tiling.slices, self.tiling.groups * GROUP_THREADS);
        let place =
            |number: usize, from: Val, half: usize| (((from + number * slices) * 2 + half) * threads + thread()) * 4;
        for vector in 0..fragment.vectors() {
            for (half, values) in fragment.values(vector).chunks(4).enumerate() {
                let address = nvidia::shared_address(self.inbox, place(vector / slices, self.slice, half));
                self.delivered().send(index(vector % slices), address, values);
            }
        }
        self.delivered().receive();
        let received =
            |number, from| [0, 1].map(|half| self.inbox.load_run(place(number, index(from), half), 4)).concat();
        (0..fragment.vectors() / slices).map(|number| total((0..slices).map(|from| received(number, from)))).collect()
    }
}

pub fn trace(task: &Product, tiling: &Tiling) -> Geometry {
    let (Tiling { slices, sharers, .. }, target) = (*tiling, target());
    let (all_steps, cluster, stages) =
        (task.depth.ceil_div(PACKED_DEPTH), slices * sharers, tiling.stages(task, &target));
    let (steps, slice) = (all_steps.ceil_div(slices), started_as() % slices);
    let first_step = slice * &steps;
    // Past an open depth, the copy engine gives zeros.
    let ends_early = all_steps.as_fixed().is_some() && &steps * slices != all_steps;
    let feeds = Feed::right(task, tiling.width, sharers).zip(Feed::left(task, tiling.height()));
    let (right, left) = feeds.expect("the tiling was offered");
    let pipeline = Pipeline {
        task,
        tiling,
        feeds: [right].into_iter().chain(left).collect(),
        warp: nvidia::warp(),
        stages,
        ring: Array::shared(DType::U8, stages * tiling.stage_bytes()),
        inbox: Array::shared(DType::F32, tiling.inbox_len()),
        barriers: Array::shared(DType::U64, 2 * stages + 1),
        slice,
        sharer: started_as() % sharers,
        first_tile: started_as() / cluster,
        tile_step: blocks() / cluster,
        tiles: [task.rows.ceil_div(tiling.height() * sharers), task.columns.ceil_div(tiling.width)],
        first_step,
        steps: if ends_early { (index(&all_steps) - first_step).min(&steps) } else { index(&steps) },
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
        blocks: &task.batch * &pipeline.tiles[0] * &pipeline.tiles[1] * cluster,
        most_blocks: if slices > 1 { usize::MAX } else { target.units * tiling.resident / sharers * sharers },
        cluster,
        resident: tiling.resident,
        spares_l1: true,
    }
}
