//! Sorts the axes of a matmul's or a convolution's operands by the part that they play in a product.

use std::ops::Range;

use corten_ir::{Dim, Graph, Layout, Value, Window};

use super::border::Border;
use crate::program::Operand;

/// Some axes of a layout, without its offset.
fn part(layout: &Layout, axes: Range<usize>) -> Layout {
    Layout::new(layout.shape[axes.clone()].to_vec(), layout.strides[axes].to_vec(), Dim::ZERO)
}

fn join(parts: &[&Layout], offset: &Dim) -> Layout {
    let (shape, strides) =
        parts.iter().flat_map(|part| part.shape.iter().cloned().zip(part.strides.iter().cloned())).unzip();
    Layout::new(shape, strides, offset.clone())
}

fn axis(size: impl Into<Dim>, stride: impl Into<Dim>) -> Layout {
    Layout::new(vec![size.into()], vec![stride.into()], Dim::ZERO)
}

pub(super) struct Factors {
    pub left: Operand,
    pub left_groups: Layout,
    pub rows: Layout,
    pub left_depth: Layout,
    /// For windows that hang over the edge of `left`: which taps do, and where the first window starts.
    pub border: Option<(Border, Dim)>,
    /// The node whose elements the right operand's axes address.
    pub right: Value,
    pub right_offset: Dim,
    pub right_groups: Layout,
    pub right_depth: Layout,
    pub columns: Layout,
}

impl Factors {
    pub fn of_matmul(graph: &Graph, value: Value, left: Operand) -> Self {
        let (right, layout) = graph.viewed(graph[value].inputs[1]);
        let rank = layout.rank();
        // Leading axes over which the right operand only repeats are just more rows.
        let groups = layout.strides[..rank - 2].iter().rposition(|stride| !stride.is(0)).map_or(0, |last| last + 1);
        Self {
            left_groups: part(&left.layout, 0..groups),
            rows: part(&left.layout, groups..rank - 1),
            left_depth: part(&left.layout, rank - 1..rank),
            border: None,
            left,
            right,
            right_groups: part(&layout, 0..groups),
            right_depth: part(&layout, rank - 2..rank - 1),
            columns: part(&layout, rank - 1..rank),
            right_offset: layout.offset,
        }
    }

    pub fn of_conv(graph: &Graph, value: Value, left: Operand, window: &Window, groups: usize) -> Self {
        let ((right, layout), shape) = (graph.viewed(graph[value].inputs[1]), graph.shape(value));
        let last = shape.len() - 1;
        let (depth, filters) = (&layout.shape[last - 1], &shape[last] / groups);
        let spaced =
            |by: &[usize]| left.layout.strides[1..last].iter().zip(by).map(|(stride, &by)| stride * by).collect();
        let pixels = Layout::new(shape[1..last].to_vec(), spaced(&window.strides), Dim::ZERO);
        let taps = Layout::new(corten_ir::dims(&window.kernel), spaced(&window.dilations), Dim::ZERO);
        let overhang: Dim =
            window.before.iter().zip(&left.layout.strides[1..]).map(|(before, stride)| before * stride).sum();
        Self {
            border: window.is_padded().then(|| (Border::new(window), &left.layout.offset - overhang)),
            left_groups: axis(groups, depth),
            rows: join(&[&part(&left.layout, 0..1), &pixels], &Dim::ZERO),
            left_depth: join(&[&taps, &axis(depth, 1)], &Dim::ZERO),
            left,
            right,
            right_groups: axis(groups, &filters * &layout.strides[last]),
            right_depth: part(&layout, 0..last),
            columns: axis(&filters, &layout.strides[last]),
            right_offset: layout.offset,
        }
    }

    /// Merges what axes it can, and gives the left operand as `[groups.., rows.., depth..]`.
    pub fn left_layout(&mut self) -> Layout {
        // A border is found from the axes as they are.
        if self.border.is_none() {
            self.rows = self.rows.coalesce();
            self.left_depth =
                Some(self.left_depth.coalesce()).filter(|depth| depth.rank() > 0).unwrap_or_else(|| axis(1, 0));
        }
        let first = self.border.as_ref().map_or(&self.left.layout.offset, |(_, first)| first);
        join(&[&self.left_groups, &self.rows, &self.left_depth], first)
    }

    pub fn right_layout(&self) -> Layout {
        join(&[&self.right_groups, &self.right_depth.coalesce(), &self.columns], &self.right_offset)
    }
}
