//! Writes out a source: elementwise arithmetic, copies, padding, gathers and resizes.

use corten_ir::Dim;

use super::position::{Digit, along_last};
use super::{Context, Sink, Source, Template, lanes_dividing};
use crate::lang::{Geometry, Val, await_inputs, block, thread};

#[derive(Hash)]
pub struct Map {
    pub name: &'static str,
    pub shape: Vec<Dim>,
    pub source: Source,
    pub sink: Sink,
}

#[derive(Clone, Debug)]
pub struct Tiling {
    threads: usize,
    /// Consecutive elements for each thread.
    lanes: usize,
}

impl Template for Map {
    type Tiling = Tiling;

    fn tilings(&self, context: &Context) -> Vec<Tiling> {
        let widest = 16 / self.sink.to.dtype.size().max(2);
        // A run may cross rows of the result, but not those of a part of it.
        let row = self.shape.last().filter(|_| self.sink.part.is_some());
        let lanes = row.map_or(widest, |row| lanes_dividing(row, widest));
        vec![Tiling { threads: context.block(), lanes }]
    }

    fn trace(&self, &Tiling { threads, lanes }: &Tiling) -> Geometry {
        let count: Dim = self.shape.iter().product();
        let first = [Digit::tiled((block() * threads + thread()) * lanes, &count, threads * lanes)];
        await_inputs();
        let values: Vec<Val> = (0..lanes).map(|lane| self.source.read(&along_last(&first, lane))).collect();
        self.sink.write(&first, &values);
        Geometry::new(threads, count.ceil_div(threads * lanes))
    }

    fn sink(&self) -> &Sink {
        &self.sink
    }

    fn describe(&self) -> String {
        format!("{} {:?}", self.name, self.shape)
    }
}
