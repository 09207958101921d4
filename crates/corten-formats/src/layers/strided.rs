//! TensorFlow's strided slice.

use corten_ir::{Dim, Graph, Result, Value, bail, ensure};

use super::shapes;

pub struct StridedSlice {
    /// The starts and the ends.
    pub bounds: [Vec<Dim>; 2],
    pub steps: Vec<i64>,
    /// A bit for each entry that has no start, has no end, is an ellipsis, adds an axis, or picks one position.
    pub masks: [i64; 5],
    pub ends_are_lengths: bool,
}

impl StridedSlice {
    /// An ellipsis leaves out the `hidden` last axes of `x`.
    pub fn of(&self, graph: &mut Graph, mut x: Value, hidden: usize) -> Result<Value> {
        let Self { bounds: [starts, ends], steps, masks: [begin, end, ellipsis, new_axis, shrink], ends_are_lengths } =
            self;
        let fits = starts.len() == steps.len() && ends.len() == steps.len() && steps.len() <= 32;
        ensure!(fits, Model, "starts {starts:?}, ends {ends:?} and steps {steps:?} do not fit each other");
        let masked = |mask: i64, entry: usize| mask >> entry & 1 == 1;
        let mut at = 0;
        for (entry, &step) in steps.iter().enumerate() {
            if masked(*ellipsis, entry) {
                let later = (entry + 1..steps.len()).filter(|&later| !masked(*new_axis, later)).count();
                at = graph.rank(x).saturating_sub(later + hidden).max(at);
            } else if masked(*new_axis, entry) {
                (x, at) = (graph.unsqueeze(x, at)?, at + 1);
            } else {
                let Some(size) = graph.shape(x).get(at).cloned() else {
                    bail!(Model, "it slices more axes than there are")
                };
                let (first, last, beyond) = match step > 0 {
                    true => (Dim::ZERO, size.clone(), size.clone()),
                    false => (&size - 1, &size - 1, &size * -1 - 1),
                };
                let start = if masked(*begin, entry) { first } else { starts[entry].clone() };
                let from_front = if graph.guards.less(&start, 0) { &start + &size } else { start.clone() };
                let stop = match masked(*end, entry) {
                    // Going backward from before the first element takes nothing.
                    _ if step < 0 && graph.guards.less(&from_front, 0) => Dim::ZERO,
                    true => beyond,
                    false if *ends_are_lengths => {
                        graph.guards.min(graph.guards.max(&from_front, 0), last) + &ends[entry]
                    }
                    false => ends[entry].clone(),
                };
                (x, at) = match masked(*shrink, entry) {
                    true => (shapes::pick(graph, x, at, from_front)?, at),
                    false => (shapes::slice(graph, x, at, &start, &stop, step)?, at + 1),
                };
            }
        }
        Ok(x)
    }
}
