//! Decides whether a batch runs layer by layer, or one entry at a time through all layers.
//!
//! An entry's activations stay in cache where a batch's would not, and a thread that has an entry to itself never waits
//! for another. The price is that each entry reads all of the weights.

use corten_compile::{Uses, one_entry};
use corten_ir::{Dim, Graph, Op, Value};

/// With no tensor this large, an entry has too few rows for the kernels.
const FEWEST_ELEMENTS: usize = 32 << 10;

/// The graph of one entry and the number of entries, if that is the faster way.
pub(crate) fn by_entry(graph: &Graph) -> Option<(Graph, Dim)> {
    let (entry, entries) = one_entry(graph)?;
    let uses = Uses::of(&entry);
    let computed = entry.values().filter(|&value| uses.is_needed(value) && !entry[value].is_constant);
    let (mut stored, mut weights) = (Vec::new(), Dim::ZERO);
    for value in computed.filter(|&value| !matches!(entry[value].op, Op::View(_))) {
        let is_product = matches!(entry[value].op, Op::Conv { .. } | Op::MatMul | Op::IntegerProduct(_));
        let matrix = is_product.then(|| entry.root(entry[value].inputs[1]));
        weights =
            weights + matrix.filter(|&matrix| entry[matrix].is_constant).map_or(Dim::ZERO, |own| entry.count(own));
        stored.extend((!is_product || uses.epilogue(&entry, value).is_none()).then_some(value));
    }
    let count = |&value: &Value| entry.count(value);
    let largest = stored.iter().map(count).max_by_key(|count| count.evaluate(entry.call_symbols()))?;
    // Activations are written and then read, and weights only read.
    let traffic = stored.iter().map(count).sum::<Dim>() * 2;
    (!entry.guards.less(traffic, weights) && !entry.guards.less(largest, FEWEST_ELEMENTS)).then_some((entry, entries))
}
