//! Kernels compute with 32-bit indices. What would not fit is refused before anything is allocated.

use std::collections::HashSet;

use corten_compile::Uses;
use corten_ir::{Dim, Graph, Op, Result, bail, ensure, evaluate_shape};

/// How far a tile may overhang its tensor.
pub const OVERHANG: i64 = 1 << 20;
pub const MOST_ELEMENTS: i64 = (1 << 31) - OVERHANG;

/// Refuses a count, stride or offset that is too large for a kernel.
pub fn check_extent(extent: i64) -> Result<()> {
    let fits = (-MOST_ELEMENTS..=MOST_ELEMENTS).contains(&extent);
    ensure!(fits, Unsupported, "a tensor spans {extent} elements; on a GPU it may span {MOST_ELEMENTS}");
    Ok(())
}

/// The shapes of a graph's tensors, and the most elements that each may have.
#[derive(Default)]
pub struct Shapes(HashSet<(Vec<Dim>, i64)>);

impl Shapes {
    /// A view may be larger than any tensor, as a broadcast mask is. Kernels say which of its extents they count to.
    pub fn of(graph: &Graph, uses: &Uses) -> Self {
        let limited = |value| {
            let is_view = matches!(graph[value].op, Op::View(_)) && !uses.is_result(value);
            (graph.shape(value).to_vec(), if is_view { i64::MAX } else { MOST_ELEMENTS })
        };
        Self(graph.values().filter(|&value| uses.is_result(value) || uses.is_needed(value)).map(limited).collect())
    }

    pub fn check(&self, symbols: &[i64]) -> Result<()> {
        let sized = self.0.iter().map(|(shape, most)| (evaluate_shape(shape, symbols), *most));
        let count = |shape: &[usize]| shape.iter().fold(1, |count: usize, &size| count.saturating_mul(size));
        let Some((shape, _)) = sized.filter(|(shape, most)| count(shape) as u64 > *most as u64).min() else {
            return Ok(());
        };
        bail!(Unsupported, "a tensor has shape {shape:?}; on a GPU it may have {MOST_ELEMENTS} elements")
    }
}
