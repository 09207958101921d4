//! Changes to an optimised graph that suit a GPU's kernels.

mod rows;
mod stems;
mod sums;

use corten_compile::{merge_siblings, split_strided_norms};
use corten_ir::{DType, Dim, Graph, Layout, Result, Value};

use crate::target::Target;

/// For a smaller tensor, one slow kernel beats several quick ones.
const SMALLEST_NORM_TO_SPLIT: i64 = 1 << 19;

/// `narrow` is the type in which `float32` activations will be held, if it is another.
pub fn prepare(graph: &Graph, target: &Target, narrow: Option<DType>) -> Result<Graph> {
    let split = split_strided_norms(graph, SMALLEST_NORM_TO_SPLIT)?;
    let graph = stems::widen_stems(&merge_siblings(split.as_ref().unwrap_or(graph))?)?;
    let graph = rows::drop_unread_rows(&graph)?;

    if target.has_wgmma() { sums::join_summed_products(&graph, narrow) } else { Ok(graph) }
}

/// If `value` is a constant of rank `rank`, repeated along any axes before those: its root, and its layout.
pub fn constant(graph: &Graph, value: Value, rank: usize) -> Option<(Value, Layout)> {
    let (root, Layout { shape, strides, offset }) = graph.viewed(value);
    let outer = shape.len() - rank;
    let is_fixed = shape[outer..].iter().chain(&strides).chain([&offset]).all(|dim: &Dim| dim.as_fixed().is_some());
    let fits = graph[root].is_constant && is_fixed && strides[..outer].iter().all(|stride| stride.is(0));
    fits.then(|| (root, Layout { shape: shape[outer..].to_vec(), strides: strides[outer..].to_vec(), offset }))
}
