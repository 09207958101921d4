//! Depthwise convolution of bytes.
//!
//! Four rows of the image are interleaved so that each channel's lane holds one byte of each. A dot product then takes
//! a whole column of the window at once, and rows that are left over serve the next row of the result.

use std::ops::Range;
use std::sync::Arc;

use corten_ir::{Dim, Graph, Layout, Result, Strided, Value, Window};

use super::epilogue::Epilogue;
use super::image::{Image, repeat};
use super::sink::Sink;
use super::weights::{self, Matrix};
use crate::axes::{Split, chunks};
use crate::kernels::chain::{self, Stage};
use crate::kernels::slide::{Slide, as_image};
use crate::kernels::{Frame, Kernel};
use crate::lowering::Lowering;
use crate::pages::Pages;
use crate::ptr::Ptr;
use crate::simd::integers::{IntegerSet, Integers, with_integers};
use crate::simd::{MOST_LANES, Simd};

/// About how many bytes of interleaved rows a thread works on at a time.
const PIECE: usize = 24 << 10;

pub(super) fn has_one_filter_each(graph: &Graph, conv: Value, groups: usize) -> bool {
    [conv, graph[conv].inputs[0]]
        .iter()
        .all(|&value| graph.shape(value).last().is_some_and(|size| size.is(groups as i64)))
}

/// How the window's rows lie in sets of four.
#[derive(Clone, Copy)]
struct Quads {
    count: usize,
    /// How many rows of the result they serve.
    band: usize,
}

impl Quads {
    fn of<T>(down: &Slide<T>) -> Self {
        let count = down.taps.div_ceil(4);
        let band = if down.dilation == 1 && down.taps > 1 { (4 * count - down.taps) / down.stride + 1 } else { 1 };
        Self { count, band }
    }
}

struct Filters {
    /// As `[band][channels / lanes][layers, quads, columns][lanes][4]`.
    pages: Pages,
    /// A weight less its zero point may not fit a byte, and is then the sum of several.
    layers: usize,
    totals: Vec<i32>,
}

impl Filters {
    fn pack<S: Simd>(lowering: &Lowering<S>, matrix: &Matrix, [down, across]: &[Slide<Dim>; 2]) -> Result<Self> {
        let (quads, lanes, channels) = (Quads::of(down), super::set_of(lowering).lanes(), matrix.columns());
        let own = |channel: usize| (0..down.taps * across.taps).map(move |tap| matrix.centered(tap, channel));
        let needed = |weight: i32| if weight < 0 { (127 - weight) / 128 } else { (weight + 126) / 127 };
        let layers = (0..channels).flat_map(own).map(needed).fold(1, i32::max) as usize;
        let (taps, vectors) = (layers * quads.count * across.taps, channels.div_ceil(lanes));
        let pages = lowering.shared.slab.take(quads.band * vectors * taps * lanes * 4)?;
        // SAFETY: the pages are new.
        let bytes = unsafe { std::slice::from_raw_parts_mut(pages.start::<i8>().span(pages.len()), pages.len()) };
        for (shift, channel) in (0..quads.band).flat_map(|shift| (0..channels).map(move |channel| (shift, channel))) {
            for (tap, mut rest) in own(channel).enumerate() {
                let (row, column) = (tap / across.taps + shift * down.stride, tap % across.taps);
                for layer in 0..layers {
                    let vector = (shift * vectors + channel / lanes) * taps
                        + (layer * quads.count + row / 4) * across.taps
                        + column;
                    let part = rest.clamp(-128, 127);
                    (bytes[(vector * lanes + channel % lanes) * 4 + row % 4], rest) = (part as i8, rest - part);
                }
            }
        }
        let totals = (0..channels).map(|channel| own(channel).sum()).chain([0; MOST_LANES]).collect();
        Ok(Self { pages, layers, totals })
    }
}

pub(super) fn lower<S: Simd>(lowering: &mut Lowering<S>, value: Value, window: &Window, maps: &[Value]) -> Result<()> {
    let graph = lowering.graph;
    let (input, slides) = (graph[value].inputs[0], Slide::both(graph, value, window));
    let with_adjacent_pixels =
        |layout: &Layout| as_image(layout).filter(|image| image.shape[2].is(1) || image.strides[2] == image.shape[3]);
    let mut operands =
        vec![lowering.operand_fitting(input, with_adjacent_pixels)?, lowering.operand(graph[value].inputs[2])?];
    let (rank, key) = (window.kernel.len() + 1, (slides[0].stride, slides[0].dilation));
    let filters = weights::prepare(lowering, value, rank, key, |matrix| Filters::pack(lowering, matrix, &slides))?;
    let reach = (slides[0].taps * slides[1].taps) as f64 * 255.0 * 255.0;
    let epilogue = Epilogue::fuse(lowering, value, maps, reach, &mut operands)?;

    let (quads, across, channels) = (Quads::of(&slides[0]), &slides[1], filters.totals.len() - MOST_LANES);
    let pixels = (PIECE / (4 * channels * quads.count * across.stride)).max(8);
    let quad_bytes = (4 * channels * across.span(pixels) + 16 * MOST_LANES).next_multiple_of(64);
    let offset =
        |tap: usize| tap / across.taps % quads.count * quad_bytes + tap % across.taps * across.dilation * 4 * channels;
    let taps = (0..filters.layers * quads.count * across.taps).map(offset).collect();
    let set = super::set_of(lowering);
    let flip = super::flip_for_dot(set, graph.dtype(input));
    lowering.emit(
        Some(value),
        operands,
        Depthwise { set, slides, flip, quads, pixels, quad_bytes, taps, filters, epilogue },
    );
    Ok(())
}

/// Operands: the result `[pixels, channels]`, the image, its zero point, and the epilogue's.
struct Depthwise {
    set: IntegerSet,
    slides: [Slide<Dim>; 2],
    flip: u8,
    quads: Quads,
    /// The most pixels of a row of the result in one task, and the bytes that four rows of the image then take.
    pixels: usize,
    quad_bytes: usize,
    /// Where each dot product of the first pixel reads the interleaved rows.
    taps: Vec<usize>,
    filters: Arc<Filters>,
    epilogue: Epilogue,
}

/// Writes the columns from `x` on, which may start in the padding, of four rows. A row that is `None` is all padding.
unsafe fn interleave<I: Integers>(
    ints: I,
    image: &Image,
    rows: [Option<Ptr<u8>>; 4],
    (x, columns): (isize, usize),
    fill: u8,
    to: Ptr<u8>,
) {
    let inside = |column: isize| (column - x).clamp(0, columns as isize) as usize * image.channels;
    let (first, end, skipped) = (inside(0), inside(image.width as isize), x.max(0) as usize * image.channels);
    let (all, flip) = (columns * image.channels, image.flip);
    // SAFETY: the caller's promise; only pixels inside the image are read.
    ints.enter(
        #[inline(always)]
        move || unsafe {
            let (fill, flip) = (ints.splat_byte(fill), ints.splat_byte(flip));
            repeat(ints, fill, to, 4 * first);
            for part in chunks(0..end - first, I::BYTES) {
                let (at, count) = (part.start, part.len());
                let mut bytes = [fill; 4];
                for (bytes, row) in bytes.iter_mut().zip(rows) {
                    if let Some(row) = row {
                        *bytes = ints.xor(ints.load_first(row.add(skipped + at), count), flip);
                    }
                }
                for (part, lanes) in ints.interleave(bytes).into_iter().enumerate() {
                    ints.store(to.add(4 * (first + at) + part * I::BYTES), lanes);
                }
            }
            repeat(ints, fill, to.add(4 * end), 4 * (all - end));
        },
    );
}

/// Part of one row of the result.
#[derive(Clone, Copy)]
struct Line<'a> {
    rows: Ptr<u8>,
    /// Bytes of `rows` from one pixel of the result to the next.
    step: usize,
    taps: &'a [usize],
    pixels: usize,
    channels: usize,
    weights: Ptr<u8>,
    totals: Ptr<i32>,
    zero_point: u8,
}

impl Line<'_> {
    unsafe fn run<I: Integers>(&self, ints: I, sink: &Sink) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.taps.len() {
                3 => self.by_width::<I, 3, 1>(ints, sink),
                _ => self.by_width::<I, 0, 4>(ints, sink),
            }
        }
    }

    #[inline(always)]
    unsafe fn by_width<I: Integers, const TAPS: usize, const R: usize>(&self, ints: I, sink: &Sink) {
        let (line, sink) = (*self, *sink);
        // SAFETY: the caller's promise.
        ints.enter(
            #[inline(always)]
            move || unsafe {
                for channels in chunks(0..line.channels, I::PANEL_VECTORS * I::LANES) {
                    match channels.len().div_ceil(I::LANES) {
                        1 => line.channels::<I, TAPS, R, 1>(ints, &sink, channels),
                        3 if const { I::PANEL_VECTORS > 2 } => line.channels::<I, TAPS, R, 3>(ints, &sink, channels),
                        4 if const { I::PANEL_VECTORS > 2 } => line.channels::<I, TAPS, R, 4>(ints, &sink, channels),
                        _ => line.channels::<I, TAPS, R, 2>(ints, &sink, channels),
                    }
                }
            },
        );
    }

    /// With `TAPS` above zero, there are that many, and their weights stay in registers. Otherwise each is loaded once
    /// for `R` pixels.
    #[inline(always)]
    unsafe fn channels<I: Integers, const TAPS: usize, const R: usize, const N: usize>(
        &self,
        ints: I,
        sink: &Sink,
        channels: Range<usize>,
    ) {
        let (rows, count) = (self.rows.add(4 * channels.start), self.taps.len());
        let (mut start, mut kept, mut offsets) = ([ints.splat(0); N], [[ints.splat(0); N]; TAPS], [0; TAPS]);
        offsets.copy_from_slice(&self.taps[..TAPS]);
        // SAFETY: the caller's promise; the rows and the weights are padded to whole vectors.
        unsafe {
            let columns = sink.columns::<I, N>(ints, channels.start, channels.len());
            let weights = |tap: usize, vector: usize| {
                self.weights.add(4 * channels.start * count + (vector * count + tap) * I::BYTES)
            };
            for (vector, start) in start.iter_mut().enumerate() {
                let totals = ints.load(self.totals.add(channels.start + vector * I::LANES).cast());
                *start = ints.mul(totals, ints.splat(-ints.value(self.zero_point)));
                for (tap, kept) in kept.iter_mut().enumerate() {
                    kept[vector] = ints.load(weights(tap, vector));
                }
            }
            for pixels in chunks(0..self.pixels, R) {
                let mut sums = [start; R];
                for (tap, &offset) in if TAPS > 0 { &offsets[..] } else { self.taps }.iter().enumerate() {
                    for vector in 0..N {
                        let factors = if TAPS > 0 { kept[tap][vector] } else { ints.load(weights(tap, vector)) };
                        for (index, sums) in sums.iter_mut().enumerate() {
                            let pixel =
                                if index == 0 { pixels.start } else { (pixels.start + index).min(self.pixels - 1) };
                            sums[vector] = ints.dot(
                                sums[vector],
                                ints.load(rows.add(pixel * self.step + offset + vector * I::BYTES)),
                                factors,
                            );
                        }
                    }
                }
                columns.store(&sums, pixels.start, if R == 1 { 1 } else { pixels.len() });
            }
        }
    }
}

impl Depthwise {
    /// Computes the same `pixels` of some `lines` of one image's result.
    unsafe fn piece(
        &self,
        frame: &Frame,
        image: &Image,
        (number, lines, pixels): (usize, Range<usize>, Range<usize>),
        rows: Ptr<u8>,
    ) {
        let Image { down, across, channels, .. } = *image;
        let (weights, totals, per_shift) = (
            self.filters.pages.start::<u8>(),
            Ptr::of(&self.filters.totals),
            self.filters.pages.len() / self.quads.band,
        );
        // Small layers would otherwise spend most of their time waiting for these, one line after another.
        (0..self.filters.pages.len().min(PIECE) / 64).for_each(|line| weights.add(64 * line).prefetch());
        let (columns, scratch) = (
            (across.position(pixels.start, 0) as isize, across.span(pixels.len())),
            rows.add(self.quads.count * self.quad_bytes),
        );
        // SAFETY: the caller's promise.
        unsafe {
            let (zero_point, step) = (frame.first::<u8>(2).read() ^ self.flip, 4 * channels * across.stride);
            let line =
                Line { rows, step, taps: &self.taps, pixels: pixels.len(), channels, weights, totals, zero_point };
            for band in chunks(lines, self.quads.band) {
                let row = |tap: usize| {
                    let (y, used) = (down.position(band.start, tap), (band.len() - 1) * down.stride + down.taps);
                    (tap < used && y < image.height).then(|| image.pixel(number, y, 0))
                };
                for quad in 0..self.quads.count {
                    let (four, to) = (std::array::from_fn(|at| row(4 * quad + at)), rows.add(quad * self.quad_bytes));
                    with_integers!(self.set, |ints| interleave(ints, image, four, columns, zero_point, to));
                }
                for (shift, first) in
                    band.map(|y| (number * down.outputs + y) * across.outputs + pixels.start).enumerate()
                {
                    let line = Line { weights: weights.add(shift * per_shift), ..line };
                    self.epilogue.block(frame, first..first + line.pixels, 0..channels, scratch, |sink| {
                        with_integers!(self.set, |ints| line.run(ints, sink));
                    });
                }
            }
        }
    }

    /// A small image is cut as evenly as the products around it cut theirs, so that each thread keeps its pixels.
    fn bands(&self, lines: usize, threads: usize) -> Split {
        let unit = if lines < 8 * threads { 1 } else { self.quads.band };
        Split::new(lines, unit, lines.div_ceil(16).next_multiple_of(threads))
    }
}

impl Kernel for Depthwise {
    fn describe(&self) -> String {
        self.epilogue.describe(format_args!("depthwise {:?}", [self.slides[0].taps, self.slides[1].taps]))
    }

    fn scratch(&self, layouts: &[Strided]) -> usize {
        (self.quads.count * self.quad_bytes + self.epilogue.scratch(self.pixels * layouts[0].shape[1])) / 4
    }

    fn may_overwrite(&self, operand: usize) -> bool {
        self.epilogue.may_overwrite(operand)
    }

    fn as_stage(&self) -> Option<&dyn Stage> {
        Some(self)
    }

    unsafe fn run(&self, frame: &Frame) -> Result<()> {
        let image = Image::of(frame, &self.slides, self.flip);
        let (bands, pieces) =
            (self.bands(image.down.outputs, frame.team.size()), Split::at_most(image.across.outputs, 1, self.pixels));
        let cycles = frame.layouts[0].count() / self.set.lanes() * (self.taps.len() + self.epilogue.cycles());
        frame.team.share(image.batch * bands.parts * pieces.parts, cycles, &|tasks| {
            let scratch = frame.scratch(tasks.worker).cast();
            for (band, pixels) in tasks.map(|task| (task / pieces.parts, pieces.part(task % pieces.parts))) {
                // SAFETY: the caller's promise; each task has its own pixels of the result.
                unsafe {
                    self.piece(frame, &image, (band / bands.parts, bands.part(band % bands.parts), pixels), scratch)
                };
            }
        });
        Ok(())
    }
}

impl Stage for Depthwise {
    fn window(&self) -> Option<chain::Window> {
        Some(chain::Window::of(self.slides.each_ref()))
    }

    unsafe fn run_pixels(&self, frame: &Frame, pixels: Range<usize>) {
        let image = Image::of(frame, &self.slides, self.flip);
        let (height, width) = (image.down.outputs, image.across.outputs);
        let (number, top) = (pixels.start / width / height, pixels.start / width % height);
        for piece in Split::at_most(width, 1, self.pixels).iter() {
            // SAFETY: the caller's promise.
            unsafe {
                self.piece(frame, &image, (number, top..top + pixels.len() / width, piece), frame.scratch(0).cast())
            };
        }
    }
}
