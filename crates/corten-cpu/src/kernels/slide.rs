//! A window that slides over an image, axis by axis.

use corten_ir::{Dim, Graph, Layout, Value, Window};

use super::fits::with_adjacent_columns;

/// One spatial axis of a window. `T` is [`Dim`] in a plan and a number in a call.
#[derive(Clone, Copy)]
pub(super) struct Slide<T = usize> {
    pub taps: usize,
    pub stride: usize,
    pub dilation: usize,
    pub before: T,
    pub outputs: T,
}

impl<T> Slide<T> {
    /// How many positions the windows of this many outputs cover.
    pub fn span(&self, outputs: usize) -> usize {
        (outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1
    }
}

impl Slide {
    /// Positions in the padding before the image wrap around to huge ones.
    #[inline(always)]
    pub fn position(&self, output: usize, tap: usize) -> usize {
        (output * self.stride + tap * self.dilation).wrapping_sub(self.before)
    }
}

impl Slide<Dim> {
    pub fn single(outputs: Dim) -> Self {
        Self { taps: 1, stride: 1, dilation: 1, before: Dim::ZERO, outputs }
    }

    /// Down and across. A line is an image of one row.
    pub fn both(graph: &Graph, result: Value, window: &Window) -> [Self; 2] {
        let slide = |axis: usize| Self {
            taps: window.kernel[axis],
            stride: window.strides[axis],
            dilation: window.dilations[axis],
            before: window.before[axis].clone(),
            outputs: graph.shape(result)[axis + 1].clone(),
        };
        if window.kernel.len() == 2 { [slide(0), slide(1)] } else { [Self::single(Dim::ONE), slide(0)] }
    }
}

/// Accepts an image or a line with adjacent channels, as `[batch, height, width, channels]`.
pub(super) fn as_image(layout: &Layout) -> Option<Layout> {
    let mut layout = with_adjacent_columns(layout)?;
    if layout.rank() == 3 {
        layout.shape.insert(1, Dim::ONE);
        layout.strides.insert(1, Dim::ZERO);
    }
    Some(layout)
}
