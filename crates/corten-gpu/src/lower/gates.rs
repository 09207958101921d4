//! Finds gates, as in squeeze-and-excitation, and gives each one step.

use corten_compile::unreshaped;
use corten_ir::{DType, Dim, Result, Value};

use super::storage::sole_reader;
use super::weights::Packing;
use super::{Held, Lowering, Operands};
use crate::templates::Source;
use crate::templates::gate::{self, Gate};

/// Every block of a gate reads all weights of its first layer.
const MOST_GATE_WEIGHTS: i64 = 1 << 17;
const WIDEST_GATE: i64 = 4096;
/// Floats of shared memory that a gate needs beside its input and its hidden layer.
const GATE_OVERHEAD: usize = 2560;

/// The stored values of a gate before its last, and the products that give `hidden` and the last.
pub struct Found {
    pub mean: Value,
    pub hidden: Value,
    layers: [Value; 2],
}

impl Lowering<'_> {
    /// If `value` ends a gate: a mean over pixels that only two small dense layers read.
    pub(super) fn gate(&self, value: Value) -> Option<Found> {
        let graph = self.graph;
        let layer = |end: Value| {
            let product = self.storage.host(end);
            let (_, layout) =
                self.matrix(product).filter(|_| self.storage.is_stored(end) && self.is_pointwise(product))?;
            let input = unreshaped(graph, graph[product].inputs[0]);
            let is_small = layout.shape.iter().product::<Dim>().as_fixed()? <= MOST_GATE_WEIGHTS;
            let fits = is_small && layout.shape.iter().all(|size| size.as_fixed() <= Some(WIDEST_GATE));
            (fits && sole_reader(graph, &self.uses, input) == Some(product)).then_some((product, input))
        };
        let (second, hidden) = layer(value)?;
        let (first, mean) = layer(hidden)?;
        let channels = graph.shape(mean).last()?;
        let is_aligned = channels.as_fixed()? % gate::LANES as i64 == 0
            && graph.shape(graph[first].inputs[0]).last() == Some(channels);
        let is_chained = graph.shape(graph[second].inputs[0]).last() == graph.shape(first).last();
        let widths = graph.shape(first).last()?.as_fixed()? + channels.as_fixed()?;
        let has_room = 4 * (widths as usize + GATE_OVERHEAD) <= self.target.shared_bytes;
        let is_float = [first, second].iter().all(|&layer| graph.dtype(layer).accumulator() == DType::F32);
        (self.is_mean_of_pixels(mean) && is_aligned && is_chained && is_float && has_room).then_some(Found {
            mean,
            hidden,
            layers: [first, second],
        })
    }

    pub(super) fn fuse_gate(&mut self, value: Value, &Found { mean, hidden, layers }: &Found, to: Held) -> Result<()> {
        let (graph, mut operands) = (self.graph, Operands::default());
        let (sums, parts, pixels) = match self.partial_sums.get(&mean).cloned() {
            Some((sums, parts)) => (sums, parts, graph.count(graph[mean].inputs[0]) / graph.count(mean)),
            None => (self.hold(mean)?, Dim::ONE, Dim::ONE),
        };
        let mut weights = |layer: Value| -> Result<Source> {
            let (root, layout) = self.matrix(layer).expect("the gate was found");
            let dtype = self.half_for(layer).unwrap_or(graph.dtype(layer));
            let held = self.pack(root, &layout, dtype, Packing::Dense)?;
            Ok(self.read(&mut operands, held))
        };
        let task = Gate {
            images: graph.shape(mean)[0].clone(),
            parts,
            pixels,
            widths: [mean, layers[0], layers[1]]
                .map(|value| graph.guards.pin(&graph.shape(value)[graph.rank(value) - 1]) as usize),
            weights: [weights(layers[0])?, weights(layers[1])?],
            sums: self.read(&mut operands, sums),
            activation: self.epilogue(&mut operands, hidden)?,
            sink: self.sink(&mut operands, value, to)?,
        };
        self.push(task, operands)
    }
}
