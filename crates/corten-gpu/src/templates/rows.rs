//! Reductions, norms and softmax: a team of threads works along each row.

use corten_ir::{Binary, DType, Dim, Real, Reduction};

use super::across::Team;
use super::position::Digit;
use super::scalar::binary;
use super::{Context, Sink, Source, Template, lanes_dividing, octaves, ranked};
use crate::lang::{
    Geometry, Operand, Operation, Val, Var, admit_next, await_inputs, block, computed_as, hoist_loads, index,
};
use crate::lang::{math, repeat, thread, when};

/// A thread keeps up to this many elements of its row in registers, and otherwise reads them again.
const MOST_HELD: usize = 64;

#[derive(Clone, Copy, Debug, Hash)]
pub enum Kind {
    Norm { centered: bool, epsilon: Real },
    Softmax,
}

/// Changes each of `rows` rows by statistics of that row.
#[derive(Hash)]
pub struct Normalize {
    pub kind: Kind,
    pub rows: Dim,
    pub width: Dim,
    pub source: Source,
    pub sink: Sink,
}

#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    threads: usize,
    /// Threads that share a row.
    team: usize,
    /// Consecutive elements for each thread.
    lanes: usize,
}

/// Calls `visit` on each multiple of `step` below `end`: in straight code if there are at most `most`, else in a loop.
fn each_step(end: &Dim, step: usize, most: usize, visit: impl Fn(Val)) {
    match end.as_fixed().map(|end| end as usize).filter(|&end| end <= most * step) {
        Some(end) => (0..end).step_by(step).for_each(|start| visit(index(start))),
        None => repeat(0, end, step, visit),
    }
}

impl Template for Normalize {
    type Tiling = Tiling;

    fn tilings(&self, context: &Context) -> Vec<Tiling> {
        let (rows, width) = (context.size(&self.rows), context.size(&self.width));
        let lanes = lanes_dividing(&self.width, 16 / self.source.bytes_read().clamp(2, 4));
        let teams = (0..=context.target.threads.ilog2()).map(|power| 1 << power);
        let teams = teams.filter(|&team| team == 1 || team * lanes < 2 * width);
        let blocks = [32, 128, 256].map(|threads: usize| threads.min(context.target.threads));
        let tilings = teams.flat_map(|team| {
            let sizes = blocks.into_iter().filter(move |&threads| threads > team).chain((team >= 32).then_some(team));
            sizes.map(move |threads| Tiling { threads, team, lanes })
        });
        // A warp needs no barrier, so rows stay with one for as long as they fit its registers.
        let team = width.div_ceil(lanes).min(32).max(width / 32).next_power_of_two();
        let threads = (rows * team / context.target.units).clamp(32, 128);
        ranked(tilings, |tiling| 4.0 * octaves(tiling.team, team) + octaves(tiling.threads, threads))
    }

    fn trace(&self, &Tiling { threads, team, lanes }: &Tiling) -> Geometry {
        let (members, rows_per_block) = (Team { members: team, stride: 1, block: threads }, threads / team);
        let row = Digit::tiled(block() * rows_per_block + thread() / team, &self.rows, rows_per_block);
        let each_run = |visit: &dyn Fn(&[Digit; 2], Vec<Val>)| {
            each_step(&self.width, team * lanes, MOST_HELD / lanes, |start| {
                let first = Digit::tiled(start + members.member() * lanes, &self.width, team * lanes);
                let values = (0..lanes).map(|lane| self.source.read(&[row.clone(), first.step(lane)])).collect();
                visit(&[row.clone(), first], values);
            });
        };
        let fold = |op: Binary, neutral: f64, term: &dyn Fn(Val) -> Val| {
            let total = Var::new(Val::float(neutral));
            each_run(&|[_, first], values| {
                let run = values.into_iter().map(term).reduce(|a, b| a.binary(op, b)).expect("a run has lanes");
                total.update(|total| total.binary(op, first.inside.select(run, neutral)));
            });
            members.combine(op, &[total.get()])[0]
        };
        admit_next();
        hoist_loads(|| each_run(&|at, _| self.sink.prefetch(at, lanes)));
        await_inputs();
        let change: Box<dyn Fn(Val) -> Val> = match self.kind {
            Kind::Norm { centered, epsilon } => {
                let share = Val::float(1.0) / (&self.width).typed(DType::F32);
                let mean = centered.then(|| fold(Binary::Add, 0.0, &|x| x) * share);
                let centre = move |x: Val| mean.map_or(x, |mean| x - mean);
                let squares = fold(Binary::Add, 0.0, &|x| centre(x) * centre(x));
                let scale = squares.mul_add(share, epsilon.0).apply(Operation::ReciprocalSqrt);
                Box::new(move |x| centre(x) * scale)
            }
            Kind::Softmax => {
                let peak = fold(Binary::Max, f64::NEG_INFINITY, &|x| x);
                let scale = math::reciprocal(fold(Binary::Add, 0.0, &|x| math::exp(x - peak)));
                Box::new(move |x| math::exp(x - peak) * scale)
            }
        };
        each_run(&|at, values| drop(self.sink.write(at, &values.into_iter().map(&change).collect::<Vec<_>>())));
        Geometry { spares_l1: true, ..Geometry::new(threads, self.rows.ceil_div(rows_per_block)) }
    }

    fn sink(&self) -> &Sink {
        &self.sink
    }

    fn describe(&self) -> String {
        let name = if matches!(self.kind, Kind::Softmax) { "softmax" } else { "norm" };
        format!("{name} {:?} × {:?}", self.rows, self.width)
    }
}

/// Folds the middle axis of `shape`.
#[derive(Hash)]
pub struct Reduce {
    pub reduction: Reduction,
    pub dtype: DType,
    pub shape: [Dim; 3],
    /// What a mean divides by.
    pub count: Dim,
    pub source: Source,
    pub sink: Sink,
}

impl Reduce {
    /// Into how many parts to cut the middle axis of `shape`, so that the whole device has work.
    pub fn parts(shape: &[Dim; 3], context: &Context) -> usize {
        let [outer, folded, inner] = shape.each_ref().map(|size| context.size(size));
        // The elements of one result that a block should take at a time. Its other threads read across results.
        let along = if inner == 1 { 1024 } else { 16 };
        let parts = (4096 * context.target.units / (outer * inner * along)).min(folded / (8 * along));
        if parts >= 4 { parts } else { 1 }
    }
}

impl Template for Reduce {
    type Tiling = Tiling;

    fn tilings(&self, context: &Context) -> Vec<Tiling> {
        let [outer, folded, inner] = self.shape.each_ref().map(|size| context.size(size));
        let (threads, lanes) = (context.block(), lanes_dividing(&self.shape[2], 4));
        let widest = if inner == 1 { threads } else { threads / (inner / lanes).next_power_of_two().min(4) };
        let tilings = (0..=widest.ilog2()).map(|power| Tiling { threads, team: 1 << power, lanes });
        let to_fill_device = (512 * context.target.units * lanes).div_ceil(outer * inner);
        let team = to_fill_device.max(if inner == 1 { 32 } else { 1 }).min(folded);
        ranked(tilings, |tiling| octaves(tiling.team, team))
    }

    fn trace(&self, &Tiling { threads, team, lanes }: &Tiling) -> Geometry {
        const UNROLL: usize = 4;
        let ([outer, folded, inner], op) = (&self.shape, self.reduction.combine());
        // Neighbouring threads read neighbouring elements: of one row, or of several results.
        let (teams, results) = (threads / team, outer * inner);
        let members = Team { members: team, stride: if inner.is(1) { 1 } else { teams }, block: threads };
        let own = if inner.is(1) { thread() / team } else { thread() % teams };
        let first = Digit::tiled((block() * teams + own) * lanes, &results, teams * lanes);
        let (row, column) = first.value.div_rem(inner);
        let row = Digit { value: row, size: outer.clone(), inside: first.inside };
        let neutral = Val::constant(computed_as(self.dtype), self.reduction.identity(self.dtype));
        let totals: Vec<Var> = (0..lanes).map(|_| Var::new(neutral)).collect();
        await_inputs();
        each_step(folded, team * UNROLL, 4, |start| {
            for step in 0..UNROLL {
                let along = Digit::tiled(start + step * team + members.member(), folded, team * UNROLL);
                for (lane, total) in totals.iter().enumerate() {
                    let at = [row.clone(), along.clone(), Digit::new(column + lane, inner)];
                    let value = (along.inside & row.inside).select(self.source.read(&at), neutral);
                    total.update(|total| binary(op, total, value));
                }
            }
        });
        let mut totals = members.combine(op, &totals.into_iter().map(Var::get).collect::<Vec<_>>());
        if self.reduction == Reduction::Mean {
            totals.iter_mut().for_each(|total| *total = *total / &self.count);
        }
        when(members.member().equals(0), || drop(self.sink.write(&[first], &totals)));
        Geometry::new(threads, results.ceil_div(teams * lanes))
    }

    fn sink(&self) -> &Sink {
        &self.sink
    }

    fn describe(&self) -> String {
        format!("{} of the middle of {:?}", format!("{:?}", self.reduction).to_lowercase(), self.shape)
    }
}
