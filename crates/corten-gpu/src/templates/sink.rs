//! What a kernel writes.

use corten_ir::{DType, Dim, Layout};

use super::position::{Digit, all_inside, along_last, flatten, through};
use super::{Source, Stored};
use crate::lang::{Val, Var, hoist_loads};

/// Where results go, and what is done to them first.
#[derive(Clone, Debug, Hash)]
pub struct Sink {
    pub to: Stored,
    pub epilogue: Source,
    /// If the results fill only part of the tensor, which part, and of how many elements.
    pub part: Option<(Layout, Dim)>,
}

impl Sink {
    pub fn plain(to: Stored) -> Self {
        Self { to, epilogue: Source::Computed, part: None }
    }

    /// Writes a run of results along the last digit of `first`, and returns them as the epilogue leaves them.
    pub fn write(&self, first: &[Digit], results: &[Val]) -> Vec<Val> {
        let positions: Vec<Vec<Digit>> = (0..results.len()).map(|lane| along_last(first, lane)).collect();
        let values: Vec<Val> =
            positions.iter().zip(results).map(|(at, &result)| self.epilogue.finish(at, result)).collect();
        let guards: Vec<Val> = positions.iter().map(|at| all_inside(at)).collect();
        let start = self.part.as_ref().map_or(first.to_vec(), |(layout, count)| through(first, layout, count));
        self.to.array().store_guarded(flatten(&start).value, &values, &guards);
        values
    }

    /// Starts the loads that the epilogue will need for such a run of floats.
    pub fn prefetch(&self, first: &[Digit], lanes: usize) {
        hoist_loads(|| self.write(first, &vec![Var::unset(DType::F32).get(); lanes]));
    }
}
