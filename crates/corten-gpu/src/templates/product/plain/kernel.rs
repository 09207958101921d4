//! The kernel. Each round fetches the next tiles into registers while it multiplies the present ones.

use corten_ir::Dim;

use super::Tiling;
use crate::lang::{Array, Geometry, Val, Var, await_inputs, barrier, block, index, repeat, thread, when};
use crate::templates::Source;
use crate::templates::position::Digit;
use crate::templates::product::{Product, Right, total};

/// What a block works on, and a thread's place in it.
struct Block<'a> {
    task: &'a Product,
    tiling: &'a Tiling,
    batch: Digit,
    part: Digit,
    corner: [Val; 2],
    slice: Val,
    own: [Val; 2],
    shared: Array,
}

/// One operand, as a block reads it.
struct Side<'a> {
    block: &'a Block<'a>,
    side: usize,
    source: &'a Source,
    size: &'a Dim,
}

/// Consecutive elements that a thread moves: their depth and their position in the tile, and whether they exist.
struct Run {
    depth: Val,
    position: Val,
    exists: Val,
}

impl Side<'_> {
    fn element(&self, depth: Val, position: Val, guard: Val) -> Val {
        let Block { task, tiling, batch, corner, .. } = self.block;
        let depth = Digit::checked(depth, &task.depth);
        let position = Digit::tiled(corner[self.side] + position, self.size, tiling.tile(self.side));
        let [outer, inner] = if self.side == 0 { [position, depth] } else { [depth, position] };
        self.source.read_or_zero(&[batch.clone(), outer, inner], guard)
    }

    /// The length of this thread's runs, which lie as the operand does, and the runs.
    fn runs(&self) -> (usize, Vec<Run>) {
        let (tiling, runs_deep) = (self.block.tiling, self.block.task.runs_deep[self.side]);
        let (tile, depth, threads) = (tiling.tile(self.side), tiling.depth(), tiling.threads());
        let lanes = if runs_deep { tiling.lanes } else { tiling.lanes.min(tile) };
        let (count, per_line) = (tile * depth / lanes, if runs_deep { depth } else { tile } / lanes);
        let run = |first: usize| {
            let (line, within) = match threads % per_line {
                0 => (thread() / per_line + first / per_line, thread() % per_line),
                _ => (index(first / per_line), thread() + first % per_line),
            };
            let (depth, position) = if runs_deep { (within * lanes, line) } else { (line, within * lanes) };
            Run { depth, position, exists: Digit::tiled(thread() + first, count, threads).inside }
        };
        (lanes, (0..count).step_by(threads).map(run).collect())
    }

    /// This thread's share of the tile at depth `start`.
    fn fetch(&self, start: Val, is_wanted: Val) -> Vec<Val> {
        let ((lanes, runs), runs_deep) = (self.runs(), self.block.task.runs_deep[self.side]);
        let element = |run: &Run, lane: usize| {
            let [deeper, further] = if runs_deep { [lane, 0] } else { [0, lane] };
            self.element(start + run.depth + deeper, run.position + further, run.exists & is_wanted)
        };
        runs.iter().flat_map(|run| (0..lanes).map(move |lane| element(run, lane))).collect()
    }

    fn reads_deep(&self) -> bool {
        self.block.tiling.reads_deep(self.block.task, self.side)
    }

    /// Where in shared memory an element of the tile at depth `start` lies.
    fn place(&self, start: Val, depth: Val, position: Val) -> Val {
        let Block { task, tiling, .. } = self.block;
        let ((_, pitch), [second, len]) = (tiling.lines(task, self.side), tiling.ends(task));
        let within = if self.reads_deep() { position * pitch + depth } else { depth * pitch + position };
        within + start / tiling.depth() % tiling.buffers * len + self.side * second
    }

    fn deposit(&self, start: Val, fetched: &[Val]) {
        let ((lanes, runs), shared) = (self.runs(), self.block.shared);
        let is_turned = self.block.task.runs_deep[self.side] && !self.reads_deep();
        for (run, values) in runs.iter().zip(fetched.chunks(lanes)) {
            for (lane, values) in values.chunks(if is_turned { 1 } else { lanes }).enumerate() {
                let place = self.place(start, run.depth + lane, run.position);
                shared.store_guarded(place, values, &vec![run.exists; values.len()]);
            }
        }
    }

    /// How many elements of a patch are neighbours in the tile.
    fn run_len(&self) -> usize {
        if self.reads_deep() { 1 } else { self.block.tiling.lanes.min(self.block.tiling.patch[self.side]) }
    }

    /// Where in the tile a thread's element `at` lies. Its runs are spread out, so that threads read neighbouring ones.
    fn position(&self, at: usize) -> Val {
        let (len, grid) = (self.run_len(), self.block.tiling.grid[self.side]);
        (self.block.own[self.side] + at / len * grid) * len + at % len
    }

    /// The thread's elements at each of so many `steps` from `depth` on, in the tile at depth `start`.
    fn read(&self, start: Val, depth: Val, steps: usize) -> Vec<Vec<Val>> {
        let (patch, shared) = (0..self.block.tiling.patch[self.side], self.block.shared);
        let place = |step: usize, at: usize| self.place(start, depth + step, self.position(at));
        if self.block.tiling.buffers == 0 {
            let element = |step: usize, at: usize| self.element(start + depth + step, self.position(at), Val::TRUE);
            (0..steps).map(|step| patch.clone().map(|at| element(step, at)).collect()).collect()
        } else if self.reads_deep() {
            let lines: Vec<Vec<Val>> = patch.map(|at| shared.load_run(place(0, at), steps)).collect();
            (0..steps).map(|step| lines.iter().map(|line| line[step]).collect()).collect()
        } else {
            let (len, runs) = (self.run_len(), patch.step_by(self.run_len()));
            (0..steps).map(|step| runs.clone().flat_map(|at| shared.load_run(place(step, at), len)).collect()).collect()
        }
    }
}

impl<'a> Block<'a> {
    fn new(task: &'a Product, tiling: &'a Tiling, tiles: &[Dim; 2]) -> Self {
        let (rest, number) = block().div_rem(&(&tiles[0] * &tiles[1]));
        let (batch, part) = rest.div_rem(&task.parts);
        let batch = if task.batch.is(1) { index(0) } else { batch };
        let (band, within) = number.div_rem(&(&tiles[1] * tiling.band));
        let height = if tiling.band == 1 { index(1) } else { (index(&tiles[0]) - band * tiling.band).min(tiling.band) };
        let corner = [(band * tiling.band + within % height) * tiling.tile(0), within / height * tiling.tile(1)];

        // With no shared memory between, neighbouring threads must read neighbouring elements of the larger operand.
        let ([rows, columns], larger) = (tiling.grid, tiling.larger());
        let (slice, within) = match tiling.slices {
            1 => (index(0), thread()),
            slices if tiling.buffers == 0 && task.runs_deep[larger] => (thread() % slices, thread() / slices),
            _ => thread().div_rem(rows * columns),
        };
        // A vector load from shared memory takes half the time if pairs of threads agree, so they work in squares.
        let pair = if tiling.buffers == 0 && larger == 0 { rows } else { rows.min(2) };
        let own = [within / (pair * columns) * pair + within % pair, within / pair % columns];
        let shared = Array::shared(tiling.dtype(task), tiling.shared_len(task));
        let (batch, part) = (Digit::new(batch, &task.batch), Digit::new(part, &task.parts));
        Self { task, tiling, batch, part, corner, slice, own, shared }
    }

    /// Adds the products of the tiles at depth `start` to the sums.
    fn multiply(&self, sides: &[Side; 2], start: Val, sums: &[Vec<Var>]) {
        let Tiling { slices, unroll, lanes, .. } = *self.tiling;
        let steps = if sides.iter().any(Side::reads_deep) { lanes } else { 1 };
        for run in 0..unroll / steps {
            let [a, b] = sides.each_ref().map(|side| side.read(start, (self.slice + run * slices) * steps, steps));
            for (a, b) in a.iter().zip(&b) {
                for (a, sums) in a.iter().zip(sums) {
                    b.iter().zip(sums).for_each(|(&b, sum)| sum.update(|sum| a.mul_add(b, sum)));
                }
            }
        }
    }

    fn accumulate(&self, sides: &[Side; 2], sums: &[Vec<Var>]) {
        let (task, depth) = (self.task, self.tiling.depth());
        let share = task.depth.ceil_div(depth).ceil_div(&task.parts) * depth;
        let first = self.part.value * &share;
        let end = if task.parts.is(1) { index(&task.depth) } else { (first + &share).min(&task.depth) };
        if self.tiling.buffers == 0 {
            return repeat(first, end, depth, |start| self.multiply(sides, start, sums));
        }
        let fetch = |start: Val| {
            let is_wanted = if task.parts.is(1) { Val::TRUE } else { start.below(end) };
            sides.each_ref().map(|side| side.fetch(start, is_wanted))
        };
        let deposit = |start: Val, fetched: [Vec<Val>; 2]| {
            sides.iter().zip(fetched).for_each(|(side, fetched)| side.deposit(start, &fetched));
            barrier();
        };
        deposit(first, fetch(first));
        repeat(first, end, depth, |start| {
            let next = fetch(start + depth);
            self.multiply(sides, start, sums);
            if self.tiling.buffers == 1 {
                barrier();
            }
            deposit(start + depth, next);
        });
    }

    fn write(&self, row: Val, column: Val, values: &[Val]) {
        let Self { task, tiling, batch, part, corner, .. } = self;
        let row = Digit::tiled(corner[0] + row, &task.rows, tiling.tile(0));
        let column = Digit::tiled(corner[1] + column, &task.columns, tiling.tile(1));
        let [outer, middle, inner] = task.result_at(batch, row, column);
        task.sink.write(&[outer, middle, part.clone(), inner], values);
    }

    /// Adds up the slices' sums, which are in shared memory, and writes them.
    fn join_slices(&self) {
        let (tiling, width) = (self.tiling, self.tiling.tile(1));
        let (len, threads) = (tiling.tile(0) * width, tiling.threads());
        let lanes = tiling.lanes.min(width).min(len.div_ceil(threads));
        for first in (0..len).step_by(threads * lanes) {
            let element = thread() * lanes + first;
            when(Digit::tiled(element, len, threads * lanes).inside, || {
                let of = |slice: usize| self.shared.load_run(element + slice * tiling.slice_pitch(), lanes);
                self.write(element / width, element % width, &total((0..tiling.slices).map(of)));
            });
        }
    }
}

pub fn trace(task: &Product, tiling: &Tiling) -> Geometry {
    let Right::Source(b) = &task.b else { unreachable!("weights are packed only for tensor cores") };
    let tiles = [task.rows.ceil_div(tiling.tile(0)), task.columns.ceil_div(tiling.tile(1))];
    let block = &Block::new(task, tiling, &tiles);
    let sides = [(0, &task.a, &task.rows), (1, b, &task.columns)].map(|(side, source, size)| Side {
        block,
        side,
        source,
        size,
    });
    let zeros = |_| (0..tiling.patch[1]).map(|_| Var::new(Val::zero(tiling.dtype(task)))).collect();
    let sums: Vec<Vec<Var>> = (0..tiling.patch[0]).map(zeros).collect();
    await_inputs();
    block.accumulate(&sides, &sums);

    let len = sides[1].run_len();
    for (at, sums) in sums.iter().enumerate() {
        for (run, sums) in sums.chunks(len).enumerate() {
            let (row, column) = (sides[0].position(at), sides[1].position(run * len));
            let values: Vec<Val> = sums.iter().map(|sum| sum.get()).collect();
            match tiling.slices {
                1 => block.write(row, column, &values),
                _ => block.shared.store(block.slice * tiling.slice_pitch() + row * tiling.tile(1) + column, &values),
            }
        }
    }
    if tiling.slices > 1 {
        barrier();
        block.join_slices();
    }
    Geometry::new(tiling.threads(), &task.batch * &task.parts * &tiles[0] * &tiles[1])
}
