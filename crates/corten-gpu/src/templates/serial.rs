//! Operations whose steps must happen in order: scatters, running totals and rankings.

use corten_ir::{Binary, DType, Dim};

use super::across::Team;
use super::position::Digit;
use super::scalar::binary;
use super::source::resolve;
use super::{Context, Sink, Source, Template};
use crate::lang::{Geometry, Val, Var, await_inputs, block, index, repeat, thread, when};

/// Walks the middle axis of `shape`, with one thread for each position of the other two.
#[derive(Hash)]
pub struct Walk {
    pub kind: Kind,
    pub shape: [Dim; 3],
    pub source: Source,
    pub sink: Sink,
}

#[derive(Hash)]
pub enum Kind {
    Accumulate(Binary),
    /// Puts each step's row where `indices` says, among the sink's `rows` rows.
    Scatter {
        indices: Box<Source>,
        rows: Dim,
        combine: Option<Binary>,
    },
}

impl Template for Walk {
    type Tiling = usize;

    fn tilings(&self, context: &Context) -> Vec<usize> {
        vec![context.block().min(64)]
    }

    fn trace(&self, &threads: &usize) -> Geometry {
        let ([outer, steps, inner], line) = (&self.shape, block() * threads + thread());
        await_inputs();
        when(line.below(&(outer * inner)), || {
            let at =
                |step: Val| [Digit::new(line / inner, outer), Digit::new(step, steps), Digit::new(line % inner, inner)];
            match &self.kind {
                Kind::Accumulate(op) => {
                    let total = Var::new(self.source.read(&at(index(0))));
                    self.sink.write(&at(index(0)), &[total.get()]);
                    repeat(1, steps, 1, |step| {
                        total.update(|total| binary(*op, total, self.source.read(&at(step))));
                        self.sink.write(&at(step), &[total.get()]);
                    });
                }
                Kind::Scatter { indices, rows, combine } => repeat(0, steps, 1, |step| {
                    let row = resolve(indices.read(&[Digit::new(step, steps)]), rows, Val::TRUE);
                    let (place, new) = ([row, Digit::new(line, inner)], self.source.read(&at(step)));
                    let old = || Source::Stored(self.sink.to).read(&place);
                    self.sink.write(&place, &[combine.map_or(new, |op| binary(op, old(), new))]);
                }),
            }
        });
        Geometry::new(threads, (outer * inner).ceil_div(threads))
    }

    fn sink(&self) -> &Sink {
        &self.sink
    }

    fn describe(&self) -> String {
        let name = if matches!(self.kind, Kind::Accumulate(_)) { "accumulate" } else { "scatter" };
        format!("{name} {:?}", self.shape)
    }
}

/// The positions of the `count` best elements of each row. A block finds one after the other.
#[derive(Hash)]
pub struct Rank {
    pub largest: bool,
    pub rows: Dim,
    pub width: Dim,
    pub count: Dim,
    pub source: Source,
    pub sink: Sink,
}

impl Rank {
    /// A number that is higher for the better of two elements, and for the earlier of equal ones.
    fn merit(&self, element: Val, position: Val) -> Val {
        let ordered = if element.dtype.is_float() {
            let magnitude = element.abs().bitcast(DType::I32);
            element
                .is_nan()
                .select(Val::constant(DType::I32, i64::from(i32::MAX)), element.below(0).select(-magnitude, magnitude))
        } else {
            element.cast(DType::I32)
        };
        let ordered = if self.largest { ordered } else { !ordered };
        (ordered.cast(DType::I64) << 32) | (!position).cast(DType::I64)
    }
}

impl Template for Rank {
    type Tiling = usize;

    fn tilings(&self, context: &Context) -> Vec<usize> {
        vec![context.block().min(context.size(&self.width).next_power_of_two().max(32))]
    }

    fn trace(&self, &threads: &usize) -> Geometry {
        let (row, [lowest, highest]) =
            (Digit::new(block(), &self.rows), [i64::MIN, i64::MAX].map(|bound| Val::constant(DType::I64, bound)));
        await_inputs();
        let ceiling = Var::new(highest);
        repeat(0, &self.count, 1, |place| {
            let best = Var::new(lowest);
            repeat(thread(), &self.width, threads, |column| {
                let merit = self.merit(self.source.read(&[row.clone(), Digit::new(column, &self.width)]), column);
                best.update(|best| merit.at_most(ceiling.get()).select(merit.max(best), best));
            });
            let best = Team { members: threads, stride: 1, block: threads }.combine(Binary::Max, &[best.get()])[0];
            ceiling.set(best - 1);
            let position = (!best.cast(DType::U32)).cast(DType::I64);
            when(thread().equals(0), || {
                drop(self.sink.write(&[row.clone(), Digit::new(place, &self.count)], &[position]))
            });
        });
        Geometry::new(threads, self.rows.clone())
    }

    fn sink(&self) -> &Sink {
        &self.sink
    }

    fn describe(&self) -> String {
        format!("rank {:?} of {:?} × {:?}", self.count, self.rows, self.width)
    }
}
