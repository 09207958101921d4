//! Changes to an optimised graph that suit a GPU's kernels.

mod stems;
mod sums;

use corten_compile::{drop_unread_rows, merge_siblings, split_strided_norms};
use corten_ir::{DType, Graph, Result};

use crate::target::Target;

/// For a smaller tensor, one slow kernel beats several quick ones.
const SMALLEST_NORM_TO_SPLIT: i64 = 1 << 19;

/// `narrow` is the type in which `float32` activations will be held, if it is another.
pub fn prepare(graph: &Graph, target: &Target, narrow: Option<DType>) -> Result<Graph> {
    let split = split_strided_norms(graph, SMALLEST_NORM_TO_SPLIT)?;
    let graph = stems::widen_stems(&merge_siblings(split.as_ref().unwrap_or(graph))?)?;
    let graph = drop_unread_rows(&graph)?.unwrap_or(graph);

    if target.has_wgmma() { sums::join_summed_products(&graph, narrow) } else { Ok(graph) }
}
