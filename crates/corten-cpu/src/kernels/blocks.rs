//! Cuts the operands of a copy or a map, which all have one shape, into blocks for threads.

use std::ops::Range;

use corten_ir::{Dim, Layout};

use crate::axes::Split;
use crate::program::Operand;

/// About how many elements one task moves.
const TASK_ELEMENTS: usize = 8192;

/// Merges the axes that all of `operands`, which have one shape, can walk as one. At least two are left.
pub(super) fn merge_axes(operands: &mut [Operand]) {
    let mut layouts: Vec<&mut Layout> = operands.iter_mut().map(|operand| &mut operand.layout).collect();
    for axis in (0..layouts[0].rank()).rev() {
        let size = layouts[0].shape[axis].clone();
        let continues = |layout: &&mut Layout| {
            layout.shape.get(axis + 1).is_some_and(|inner| layout.strides[axis] == inner * &layout.strides[axis + 1])
        };
        if size.is(1) || layouts.iter().all(continues) {
            for layout in &mut layouts {
                layout.shape.remove(axis);
                layout.strides.remove(axis);
                layout.shape.iter_mut().skip(axis).take(1).for_each(|inner| *inner = &*inner * &size);
            }
        }
    }
    for layout in layouts {
        while layout.rank() < 2 {
            layout.shape.insert(0, Dim::ONE);
            layout.strides.insert(0, Dim::ZERO);
        }
        // Kernels work on the last two axes at a time, and two or three rows are not worth a visit.
        let rank = layout.rank();
        let is_short = |axis: usize| layout.shape[axis].as_fixed().is_some_and(|size| size < 8);
        if let Some(long) = (0..rank - 2).rfind(|&axis| is_short(rank - 2) && !is_short(axis)) {
            layout.shape[long..rank - 1].rotate_left(1);
            layout.strides[long..rank - 1].rotate_left(1);
        }
    }
}

/// Cuts the last two axes of a shape into blocks, and counts them through all the others.
#[derive(Clone, Copy)]
pub(super) struct Blocks {
    rows: Split,
    columns: Split,
    pub count: usize,
}

impl Blocks {
    pub fn of(shape: &[usize], row_unit: usize, threads: usize) -> Self {
        let (outer, &[height, width]) = shape.split_last_chunk().expect("axes were merged to no fewer than two");
        let mut columns = Split::at_most(width, 256, TASK_ELEMENTS / row_unit.min(height).max(1));
        let mut rows = Split::at_most(height, row_unit, TASK_ELEMENTS / columns.longest().min(width).max(1));
        if outer.iter().product::<usize>() < threads {
            rows = rows.evened(threads);
            columns = columns.evened(threads.div_ceil(rows.parts));
        }
        let count = if shape.contains(&0) { 0 } else { outer.iter().product::<usize>() * rows.parts * columns.parts };
        Self { rows, columns, count }
    }

    /// The position among the outer axes, the rows and the columns.
    #[inline]
    pub fn get(self, index: usize) -> (usize, Range<usize>, Range<usize>) {
        let (band, column) = (index / self.columns.parts, index % self.columns.parts);
        (band / self.rows.parts, self.rows.part(band % self.rows.parts), self.columns.part(column))
    }
}
