//! Depthwise convolution and pooling: one loop that slides a window over each channel on its own.

use std::ops::Range;
use std::sync::Arc;

use corten_ir::{Dim, Graph, Layout, Op, Reduction, Result, Value, Window};

use super::chain::{self, Stage};
use super::epilogue::{Corner, Epilogue, Sink};
use super::pack::Matrix;
use super::{Frame, Kernel, with_adjacent_columns};
use crate::axes::{Split, chunks};
use crate::lowering::Lowering;
use crate::pages::Pages;
use crate::ptr::{Ptr, Rows};
use crate::simd::{Simd, Vector};

/// Output pixels summed in registers at a time, side by side.
const RUN: usize = 8;

pub(super) fn is_depthwise(graph: &Graph, conv: Value) -> bool {
    let (Op::Conv { groups, .. }, weights) = (&graph[conv].op, graph[conv].inputs[1]) else { return false };
    let one_each = matches!(graph.fixed_shape(weights).as_deref(), Some([_, 1, filters] | [_, _, 1, filters]) if filters == groups);
    one_each && *groups > 1 && graph[weights].is_constant
}

/// One spatial axis of a window.
#[derive(Clone)]
struct Slide {
    taps: usize,
    stride: usize,
    dilation: usize,
    before: Dim,
    outputs: Dim,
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
    let (shape, rank) = (graph.shape(value), window.kernel.len());
    let slide = |axis: usize| Slide {
        taps: window.kernel[axis],
        stride: window.strides[axis],
        dilation: window.dilations[axis],
        before: window.before[axis].clone(),
        outputs: shape[axis + 1].clone(),
    };
    // A line is an image of one row.
    let down = if rank == 2 {
        slide(0)
    } else {
        Slide { taps: 1, stride: 1, dilation: 1, before: Dim::ZERO, outputs: Dim::ONE }
    };
    let as_image = |layout: &Layout| {
        let mut layout = with_adjacent_columns(layout)?;
        if rank == 1 {
            layout.shape.insert(1, Dim::ONE);
            layout.strides.insert(1, Dim::ZERO);
        }
        Some(layout)
    };
    let mut operands = vec![lowering.operand_fitting(graph[value].inputs[0], as_image)?];
    let combine = match graph[value].op {
        Op::Pool { reduction: Reduction::Max, .. } => Combine::Max,
        Op::Pool { .. } => Combine::Sum,
        _ => Combine::Weighted(pack_weights(lowering, graph[value].inputs[1])?),
    };
    let epilogue = Epilogue::fuse(lowering, value, epilogue, Epilogue::as_rows(&graph.guards), &mut operands)?;
    lowering.emit(
        Some(value),
        operands,
        Sliding { simd: lowering.simd, down, across: slide(rank - 1), combine, epilogue },
    );
    Ok(())
}

fn pack_weights<S: Simd>(lowering: &Lowering<S>, weights: Value) -> Result<Arc<Pages>> {
    lowering.shared.weights.get_or_prepare((lowering.graph[weights].fingerprint, "depthwise"), || {
        let (root, layout) = lowering.graph.viewed(weights);
        let (tensor, layout) = (lowering.fold(root)?, layout.evaluate(&[]));
        let matrix = Matrix::of(Ptr::of(tensor.bytes()).cast::<f32>().offset(layout.offset), &layout, 0, 0);
        let (taps, channels) = (matrix.rows.count(), layout.shape[layout.shape.len() - 1]);
        let pages = lowering.shared.slab.take(taps * channels.next_multiple_of(S::LANES) * size_of::<f32>())?;
        for lanes in chunks(0..channels, S::LANES) {
            // SAFETY: the graph checked the view against the tensor, and the pages hold a panel for each vector.
            unsafe { matrix.pack(lowering.simd, 0..taps, lanes.clone(), pages.start::<f32>().add(lanes.start * taps)) };
        }
        Ok(pages)
    })
}

/// Operands: the result `[1, pixels, channels]`, the image `[batch, height, width, channels]`, and the epilogue's.
struct Sliding<S> {
    simd: S,
    down: Slide,
    across: Slide,
    combine: Combine,
    epilogue: Epilogue,
}

/// Part of one output row.
struct Line {
    /// The image's first row.
    image: Rows,
    per_pixel: isize,
    height: usize,
    width: usize,
    /// Where the first window starts. Positions in the padding wrap around to huge ones.
    y: usize,
    x: usize,
    pixels: usize,
    channels: usize,
    sink: Sink,
}

const WEIGHTED: u8 = 0;
const SUM: u8 = 1;
const MAX: u8 = 2;

impl<S: Simd> Sliding<S> {
    /// Computes some `pixels` of one row of the result, counting rows through all images.
    unsafe fn piece(&self, frame: &Frame, row: usize, pixels: Range<usize>) {
        let ([_, height, width, channels], [per_image, per_row, per_pixel]) = (frame.shape(1), frame.strides(1));
        let sizes = [&self.down.outputs, &self.across.outputs, &self.down.before, &self.across.before];
        let [rows, columns, top, left] = sizes.map(|size| size.evaluate(frame.symbols) as usize);
        let corner = Corner { group: 0, row: row * columns + pixels.start, column: 0 };
        let line = Line {
            image: Rows { start: frame.first::<f32>(1).offset((row / rows) as isize * per_image), stride: per_row },
            per_pixel,
            height,
            width,
            y: (row % rows * self.down.stride).wrapping_sub(top),
            x: (pixels.start * self.across.stride).wrapping_sub(left),
            pixels: pixels.len(),
            channels,
            sink: self.epilogue.sink(frame, corner),
        };
        // SAFETY: the caller's promise.
        unsafe {
            self.line(&line);
            self.epilogue.finish(self.simd, frame, corner, line.sink.result, pixels.len(), channels);
        }
    }

    unsafe fn line(&self, line: &Line) {
        let Slide { taps, stride, dilation, .. } = self.across;
        // SAFETY: the caller's promise.
        unsafe {
            match (&self.combine, taps, stride, dilation) {
                (Combine::Weighted(_), 3, 1, 1) => self.line_as::<WEIGHTED, 3, 1>(line),
                (Combine::Weighted(_), 3, 2, 1) => self.line_as::<WEIGHTED, 3, 2>(line),
                (Combine::Weighted(_), 5, 1, 1) => self.line_as::<WEIGHTED, 5, 1>(line),
                (Combine::Weighted(_), 5, 2, 1) => self.line_as::<WEIGHTED, 5, 2>(line),
                (Combine::Weighted(_), 7, 1, 1) => self.line_as::<WEIGHTED, 7, 1>(line),
                (Combine::Weighted(_), ..) => self.line_as::<WEIGHTED, 1, 1>(line),
                (Combine::Sum, ..) => self.line_as::<SUM, 1, 1>(line),
                (Combine::Max, ..) => self.line_as::<MAX, 1, 1>(line),
            }
        }
    }

    /// With `TAPS` above one, the window has that width and `STRIDE`, and each pixel is loaded once for all the
    /// outputs that use it. With one, any window is taken a tap at a time.
    #[inline(always)]
    unsafe fn line_as<const COMBINE: u8, const TAPS: usize, const STRIDE: usize>(&self, line: &Line) {
        let (simd, down, across) = (self.simd, &self.down, &self.across);
        let weights = if let Combine::Weighted(pages) = &self.combine { pages.start() } else { line.image.start };
        simd.enter(
            #[inline(always)]
            move || {
                let (groups, spacing) = if TAPS > 1 { (1, 1) } else { (across.taps, across.stride) };
                let step = line.per_pixel * spacing as isize;
                for pixels in chunks(0..line.pixels, RUN) {
                    for lanes in chunks(0..line.channels, S::LANES) {
                        let mut sums = [[simd.splat(if COMBINE == MAX { f32::NEG_INFINITY } else { 0.0 })]; RUN];
                        let weights = weights.add(lanes.start * down.taps * across.taps);
                        for row in 0..down.taps {
                            let y = line.y.wrapping_add(row * down.dilation);
                            for group in 0..if y < line.height { groups } else { 0 } {
                                let x = line.x.wrapping_add(pixels.start * across.stride + group * across.dilation);
                                let from = line.image.at(y, lanes.start).offset(x as isize * line.per_pixel);
                                let weights = weights.add((row * across.taps + group) * S::LANES);
                                let inside = |pixel: usize| x.wrapping_add(pixel * spacing) < line.width;
                                let is_whole =
                                    lanes.len() == S::LANES && inside(0) && inside((RUN - 1) * STRIDE + TAPS - 1);
                                let (whole, part) = ((from, step, S::LANES), (from, step, lanes.len()));
                                // SAFETY: only pixels inside the image are read, and the weights are padded to vectors.
                                unsafe {
                                    if const { S::LACKS_MASKS } && is_whole {
                                        accumulate::<S, COMBINE, TAPS, STRIDE>(
                                            simd,
                                            &mut sums,
                                            whole,
                                            |_| true,
                                            weights,
                                        )
                                    } else {
                                        accumulate::<S, COMBINE, TAPS, STRIDE>(simd, &mut sums, part, inside, weights)
                                    }
                                };
                            }
                        }
                        // SAFETY: the caller's promise.
                        unsafe {
                            line.sink.store(simd, sums, (pixels.start, lanes.start), (pixels.len(), lanes.len()))
                        };
                    }
                }
            },
        );
    }
}

#[inline(always)]
unsafe fn accumulate<S: Simd, const COMBINE: u8, const TAPS: usize, const STRIDE: usize>(
    simd: S,
    sums: &mut [[S::V; 1]; RUN],
    (from, step, lanes): (Ptr<f32>, isize, usize),
    inside: impl Fn(usize) -> bool,
    weights: Ptr<f32>,
) {
    let mut factors = [simd.splat(1.0); TAPS];
    // Spelled out, since the sums stay in registers only if this loop is unrolled.
    macro_rules! pixels {
        ($($pixel:literal)+) => {$(
            if $pixel < (RUN - 1) * STRIDE + TAPS && inside($pixel) {
                let value = simd.load_first(from.offset($pixel * step), lanes);
                for (tap, &factor) in factors.iter().enumerate() {
                    let start = usize::wrapping_sub($pixel, tap);
                    if start % STRIDE == 0 && let Some([sum]) = sums.get_mut(start / STRIDE) {
                        *sum = match COMBINE {
                            WEIGHTED => value.mul_add(factor, *sum),
                            SUM => value + *sum,
                            _ => value.max_or_nan(*sum),
                        };
                    }
                }
            }
        )+};
    }
    // SAFETY: the caller's promise.
    unsafe {
        for (tap, factor) in factors.iter_mut().enumerate().filter(|_| COMBINE == WEIGHTED) {
            *factor = simd.load(weights.add(tap * S::LANES));
        }
        pixels!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18);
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
        let pieces = Split::at_most(width, RUN, 4096 / channels);
        let cycles = pixels * channels / S::LANES * (self.down.taps * self.across.taps + self.epilogue.cycles());
        frame.team.share(pixels / width * pieces.parts, cycles, &|tasks| {
            for task in tasks {
                // SAFETY: the caller's promise; each task has its own pixels of the result.
                unsafe { self.piece(frame, task / pieces.parts, pieces.part(task % pieces.parts)) };
            }
        });
        Ok(())
    }
}

impl<S: Simd> Stage for Sliding<S> {
    fn window(&self) -> Option<chain::Window> {
        let Slide { taps, stride, dilation, before, outputs } = self.down.clone();
        Some(chain::Window {
            span: (taps - 1) * dilation + 1,
            stride,
            before,
            extent: [outputs, self.across.outputs.clone()],
        })
    }

    unsafe fn run_pixels(&self, frame: &Frame, pixels: Range<usize>) {
        let ([_, _, channels], width) = (frame.shape(0), self.across.outputs.evaluate(frame.symbols) as usize);
        for row in pixels.start / width..pixels.end / width {
            // SAFETY: the caller's promise.
            Split::at_most(width, RUN, 4096 / channels)
                .iter()
                .for_each(|piece| unsafe { self.piece(frame, row, piece) });
        }
    }
}
