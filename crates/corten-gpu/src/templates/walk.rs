//! Operations whose steps must happen in order: scatters and running totals.

use corten_ir::{Binary, Dim};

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
        check: usize,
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
                Kind::Scatter { indices, rows, combine, check } => repeat(0, steps, 1, |step| {
                    let row = resolve(indices.read(&[Digit::new(step, steps)]), rows, Val::TRUE, *check);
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
