//! Reductions.

use corten_ir::{DType, Dim, Reduction};

use super::across::Team;
use super::position::Digit;
use super::rows::{Tiling, each_step};
use super::scalar::binary;
use super::{Context, Sink, Source, Template, lanes_dividing, octaves, ranked};
use crate::lang::{Geometry, Val, Var, await_inputs, block, computed_as, thread, when};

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
        // Threads that read across results join their sums through memory, which takes longer than a few more loads.
        let team = if inner == 1 { to_fill_device.max(32).min(folded) } else { to_fill_device.min(folded / 6) };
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
