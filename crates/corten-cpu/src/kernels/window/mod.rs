//! Depthwise convolution and pooling: one loop that slides a window over each channel on its own.

mod lines;

use std::ops::Range;
use std::sync::Arc;

use corten_ir::{Dim, Graph, Op, Reduction, Result, Value, Window};

use self::lines::{Lines, MAX, RUN, SUM, WEIGHTED};
use super::chain::{self, Stage};
use super::epilogue::{Corner, Epilogue};
use super::pack::Weights;
use super::slide::{Slide, as_image};
use super::{Frame, Kernel};
use crate::axes::{Split, chunks};
use crate::lowering::Lowering;
use crate::pages::Pages;
use crate::ptr::Rows;
use crate::simd::Simd;

pub(super) fn is_depthwise(graph: &Graph, conv: Value) -> bool {
    let (Op::Conv { groups, .. }, weights) = (&graph[conv].op, graph[conv].inputs[1]) else { return false };
    let one_each = matches!(graph.fixed_shape(weights).as_deref(), Some([_, 1, filters] | [_, _, 1, filters]) if filters == groups);
    one_each && *groups > 1 && graph[weights].is_constant
}

enum Combine {
    /// As `[channels / lanes][tap][lane]`.
    Weighted(Arc<Pages>),
    Sum,
    Max,
}

pub(super) fn lower<S: Simd>(
    lowering: &mut Lowering<S>,
    value: Value,
    window: &Window,
    epilogue: Option<Value>,
) -> Result<()> {
    let graph = lowering.graph;
    let [down, across] = Slide::both(graph, value, window);
    let mut operands = vec![lowering.operand_fitting(graph[value].inputs[0], as_image)?];
    let combine = match graph[value].op {
        Op::Pool { reduction: Reduction::Max, .. } => Combine::Max,
        Op::Pool { .. } => Combine::Sum,
        _ => Combine::Weighted(pack_weights(lowering, graph[value].inputs[1])?),
    };
    let epilogue = Epilogue::fuse(lowering, value, epilogue, Epilogue::as_rows(&graph.guards), &mut operands)?;
    lowering.emit(Some(value), operands, Sliding { simd: lowering.simd, down, across, combine, epilogue });
    Ok(())
}

fn pack_weights<S: Simd>(lowering: &Lowering<S>, weights: Value) -> Result<Arc<Pages>> {
    lowering.shared.weights.get_or_prepare((lowering.graph[weights].fingerprint, "depthwise"), || {
        let (root, layout) = lowering.graph.viewed(weights);
        let (weights, mut spare) = (Weights::of(lowering, root, &layout, 0)?, Vec::new());
        let [_, taps, channels] = weights.shape();
        let len = taps * channels.next_multiple_of(S::LANES);
        let pages = lowering.shared.slab.take(len * size_of::<f32>())?;
        // SAFETY: the pages are new, and hold that many.
        let panels = unsafe { std::slice::from_raw_parts_mut(pages.start().span(len), len) };
        for (lanes, panel) in chunks(0..channels, S::LANES).zip(panels.chunks_mut(taps * S::LANES)) {
            weights.read(lowering.simd, 0, lanes, panel, &mut spare);
        }
        Ok(pages)
    })
}

/// Operands: the result `[1, pixels, channels]`, the image `[batch, height, width, channels]`, and the epilogue's.
struct Sliding<S> {
    simd: S,
    down: Slide<Dim>,
    across: Slide<Dim>,
    combine: Combine,
    epilogue: Epilogue,
}

impl<S: Simd> Sliding<S> {
    /// How a row of the result is cut, so that an interpreted epilogue finds each piece in the first cache.
    fn pieces(&self, frame: &Frame) -> Split {
        Split::at_most(self.across.outputs.evaluate(frame.symbols) as usize, RUN, 4096 / frame.shape::<3>(0)[2])
    }

    /// Computes some `pixels` of some `rows` of the result, which are counted through all images.
    unsafe fn piece(&self, frame: &Frame, mut rows: Range<usize>, pixels: Range<usize>) {
        let ([_, height, width, channels], [per_image, per_row, per_pixel]) = (frame.shape(1), frame.strides(1));
        let sizes = [&self.down.outputs, &self.across.outputs, &self.down.before, &self.across.before];
        let [down, columns, top, left] = sizes.map(|size| size.evaluate(frame.symbols) as usize);
        while let Some(row) = rows.next() {
            let has_second = self.pairs_rows() && (row + 1) % down > 0 && rows.next().is_some();
            let corner = |row: usize| Corner { group: 0, row: row * columns + pixels.start, column: 0 };
            let sink = self.epilogue.sink(frame, corner(row));
            let lines = Lines {
                image: Rows { start: frame.first::<f32>(1).offset((row / down) as isize * per_image), stride: per_row },
                per_pixel,
                height,
                width,
                y: (row % down * self.down.stride).wrapping_sub(top),
                x: (pixels.start * self.across.stride).wrapping_sub(left),
                pixels: pixels.len(),
                channels,
                sink,
                second: has_second.then_some(columns),
            };
            // SAFETY: the caller's promise.
            unsafe {
                self.lines(&lines);
                for line in 0..=usize::from(has_second) {
                    let result = sink.result.from(line * columns, 0);
                    self.epilogue.finish(self.simd, frame, corner(row + line), result, pixels.len(), channels);
                }
            }
        }
    }

    /// Two rows of the result share most of the pixels that they load, if there are registers for both.
    fn pairs_rows(&self) -> bool {
        S::PANEL_VECTORS == 4 && self.down.dilation == 1 && self.down.stride < self.down.taps
    }

    unsafe fn lines(&self, lines: &Lines) {
        let (simd, slides) = (self.simd, [&self.down, &self.across]);
        let weights = if let Combine::Weighted(pages) = &self.combine { pages.start() } else { lines.image.start };
        let slide = match (&self.combine, self.across.taps, self.across.stride, self.across.dilation) {
            (Combine::Weighted(_), 3, 1, 1) => Lines::slide::<S, WEIGHTED, 3, 1>,
            (Combine::Weighted(_), 3, 2, 1) => Lines::slide::<S, WEIGHTED, 3, 2>,
            (Combine::Weighted(_), 5, 1, 1) if const { !S::IS_FALLBACK } => Lines::slide::<S, WEIGHTED, 5, 1>,
            (Combine::Weighted(_), 5, 2, 1) if const { !S::IS_FALLBACK } => Lines::slide::<S, WEIGHTED, 5, 2>,
            (Combine::Weighted(_), 7, 1, 1) if const { !S::IS_FALLBACK } => Lines::slide::<S, WEIGHTED, 7, 1>,
            (Combine::Weighted(_), ..) => Lines::slide::<S, WEIGHTED, 1, 1>,
            (Combine::Sum, ..) => Lines::slide::<S, SUM, 1, 1>,
            (Combine::Max, ..) => Lines::slide::<S, MAX, 1, 1>,
        };
        // SAFETY: the caller's promise.
        unsafe { slide(lines, simd, slides, weights) }
    }
}

impl<S: Simd> Kernel for Sliding<S> {
    fn describe(&self) -> String {
        let name = match self.combine {
            Combine::Weighted(_) => "depthwise",
            Combine::Sum => "sum pool",
            Combine::Max => "max pool",
        };
        self.epilogue.describe(format_args!("{name} {:?}", [self.down.taps, self.across.taps]))
    }

    fn may_overwrite(&self, operand: usize) -> bool {
        self.epilogue.may_overwrite(operand)
    }

    fn as_stage(&self) -> Option<&dyn Stage> {
        Some(self)
    }

    unsafe fn run(&self, frame: &Frame) -> Result<()> {
        let ([_, pixels, channels], width) = (frame.shape(0), self.across.outputs.evaluate(frame.symbols) as usize);
        let rows = Split::at_most(pixels / width, 1, 1 + usize::from(self.pairs_rows())).evened(frame.team.size());
        let pieces = self.pieces(frame);
        let cycles = pixels * channels / S::LANES * (self.down.taps * self.across.taps + self.epilogue.cycles());
        frame.team.share(rows.parts * pieces.parts, cycles, &|tasks| {
            for task in tasks {
                // SAFETY: the caller's promise; each task has its own pixels of the result.
                unsafe { self.piece(frame, rows.part(task / pieces.parts), pieces.part(task % pieces.parts)) };
            }
        });
        Ok(())
    }
}

impl<S: Simd> Stage for Sliding<S> {
    fn window(&self) -> Option<chain::Window> {
        Some(chain::Window::of([&self.down, &self.across]))
    }

    unsafe fn run_pixels(&self, frame: &Frame, pixels: Range<usize>) {
        let width = self.across.outputs.evaluate(frame.symbols) as usize;
        for piece in self.pieces(frame).iter() {
            // SAFETY: the caller's promise.
            unsafe { self.piece(frame, pixels.start / width..pixels.end / width, piece) };
        }
    }
}
