//! The layouts that kernels ask of their operands.

use corten_ir::{Dim, Layout};

use crate::lowering::Fit;

/// Accepts a layout whose last axis is a run of adjacent elements.
pub(super) fn with_adjacent_columns(layout: &Layout) -> Option<Layout> {
    let last = layout.rank().checked_sub(1)?;
    (layout.strides[last].is(1) || layout.shape[last].is(1)).then(|| layout.clone())
}

/// Accepts a layout that is one run of elements, as `shape`.
pub(super) fn contiguous_as(shape: &[Dim]) -> impl Fit {
    move |layout: &Layout| {
        layout.is_contiguous().then(|| Layout { offset: layout.offset.clone(), ..Layout::dense(shape) })
    }
}
