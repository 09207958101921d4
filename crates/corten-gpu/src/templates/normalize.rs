//! Norms and softmax.

use corten_ir::{Binary, DType, Dim, Real};

use super::across::Team;
use super::position::Digit;
use super::rows::{Tiling, each_step};
use super::{Context, Sink, Source, Template, lanes_dividing, octaves, ranked};
use crate::lang::{Geometry, Operand, Operation, Val, Var, admit_next, await_inputs, block, hoist_loads, math, thread};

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
