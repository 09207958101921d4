//! Rankings, such as the largest few of each row.

use corten_ir::{Binary, DType, Dim};

use super::across::Team;
use super::position::Digit;
use super::{Context, Sink, Source, Template};
use crate::lang::{Geometry, Val, Var, await_inputs, block, repeat, thread, when};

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
