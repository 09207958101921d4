//! 3×3 convolution of bytes by Winograd's F(4×4, 3×3), in integers and exactly.
//!
//! It takes a quarter of the products, each of 16 bits. With the transforms scaled to whole numbers, a sum comes out
//! 576 times too large and modulo 2³². As 576 is 64 times an odd number, its low 26 bits can be had back, and packing
//! checks that no sum can need more.

mod filters;

use std::ops::Range;
use std::sync::Arc;

use corten_ir::{Dim, Result, Strided, Value, Window};

use self::filters::Filters;
use super::epilogue::Epilogue;
use super::image::{Image, repeat};
use super::sink::Sink;
use super::tile::TILE_ROWS;
use super::weights;
use crate::axes::{Split, chunks};
use crate::kernels::slide::{Slide, as_image};
use crate::kernels::{Frame, Kernel};
use crate::lowering::Lowering;
use crate::ptr::Ptr;
use crate::simd::Simd;
use crate::simd::integers::{IntegerSet, Integers, with_integers};

/// The positions of a tile of the image.
const POINTS: usize = 36;
/// How many tiles are transformed and multiplied together, and how many are then stored together.
const BLOCK: usize = 4 * TILE_ROWS + 1;
const RUN: usize = 8;
/// With fewer tiles or more weights, reading weights that are eight times as large costs more than is saved.
const FEWEST_TILES: usize = 36;
const MOST_FILTERS: usize = 256 * 256;
const INVERSE_OF_NINE: i32 = 0x38e3_8e39;

/// Computes the convolution, unless another way is faster or it would not be exact.
pub(super) fn lower<S: Simd>(
    lowering: &mut Lowering<S>,
    value: Value,
    window: &Window,
    maps: &[Value],
) -> Result<bool> {
    let (graph, set) = (lowering.graph, super::set_of(lowering));
    let (input, shape) = (graph[value].inputs[0], graph.shape(value));
    let Some(&[3, 3, channels, filters]) = graph.fixed_shape(graph[value].inputs[1]).as_deref() else {
        return Ok(false);
    };
    let (tiles, guards) = (&shape[0] * shape[1].ceil_div(4) * shape[2].ceil_div(4), &graph.guards);
    let pays = (set.winograd_pays() && graph.dtype(input).is_byte())
        && window.strides.iter().chain(&window.dilations).all(|&step| step == 1)
        && (channels >= 32 && channels * filters <= MOST_FILTERS)
        && !guards.less(&tiles, FEWEST_TILES)
        && guards.less(&tiles * (11 * filters.next_multiple_of(set.panel())), graph.count(value));
    if !pays {
        return Ok(false);
    }
    let filters = weights::prepare(lowering, value, 3, (), |matrix| Filters::pack(lowering, matrix, channels))?;
    if !filters.is_exact {
        return Ok(false);
    }
    let mut operands = vec![lowering.operand_fitting(input, as_image)?, lowering.operand(graph[value].inputs[2])?];
    let epilogue = Epilogue::fuse(lowering, value, maps, f64::from(1 << 26), &mut operands)?;
    let (slides, flip) = (Slide::both(graph, value, window), super::flip(graph.dtype(input)));
    lowering.emit(Some(value), operands, Winograd { set, slides, flip, channels, filters, epilogue });
    Ok(true)
}

/// Operands: the result `[pixels, filters]`, the image, its zero point, and the epilogue's.
struct Winograd {
    set: IntegerSet,
    slides: [Slide<Dim>; 2],
    flip: u8,
    channels: usize,
    filters: Arc<Filters>,
    epilogue: Epilogue,
}

/// A thread's scratch memory.
#[derive(Clone, Copy)]
struct Scratch {
    /// One pixel of padding.
    border: Ptr<u8>,
    /// `int16 [points][BLOCK][channels]`, with this many bytes for each tile.
    inputs: Ptr<u8>,
    pitch: usize,
    /// `int32 [BLOCK][points][panel]`.
    products: Ptr<u8>,
    /// `int32 [4][4 * RUN][panel]`.
    sums: Ptr<u8>,
    epilogue: Ptr<u8>,
}

#[inline(always)]
fn transform_input<I: Integers>(ints: I, d: [I::W; 6]) -> [I::W; 6] {
    macro_rules! plus {
        ($a:expr, $factor:literal * $b:expr) => {
            ints.add_shorts($a, ints.mul_shorts($b, $factor))
        };
    }
    let (even, odd) = (plus!(d[4], -1 * d[2]), plus!(d[3], -1 * d[1]));
    let (p, q) = (plus!(d[4], -4 * d[2]), plus!(d[3], -4 * d[1]));
    let (first, last) = (plus!(even, 4 * plus!(d[0], -1 * d[2])), plus!(plus!(d[5], -1 * d[3]), -4 * odd));
    [first, plus!(p, 1 * q), plus!(p, -1 * q), plus!(even, 2 * odd), plus!(even, -2 * odd), last]
}

#[inline(always)]
fn transform_output<I: Integers>(ints: I, m: [I::W; 6]) -> [I::W; 4] {
    macro_rules! plus {
        ($a:expr, $factor:literal * $b:expr) => {
            ints.add($a, ints.mul($b, ints.splat($factor)))
        };
    }
    let (even, odd) =
        ((plus!(m[1], 1 * m[2]), plus!(m[3], 1 * m[4])), (plus!(m[1], -1 * m[2]), plus!(m[3], -1 * m[4])));
    let last = plus!(plus!(odd.0, 8 * odd.1), 4 * m[5]);
    [plus!(plus!(m[0], 1 * even.0), 1 * even.1), plus!(odd.0, 2 * odd.1), plus!(even.0, 4 * even.1), last]
}

#[inline(always)]
fn column_of<T: Copy, const N: usize>(rows: &[[T; N]; 6], x: usize) -> [T; 6] {
    [rows[0][x], rows[1][x], rows[2][x], rows[3][x], rows[4][x], rows[5][x]]
}

/// A tile's image, and its first row and column in the result.
fn locate(image: &Image, tile: usize) -> (usize, usize, usize) {
    let (down, across) = (image.down.outputs.div_ceil(4), image.across.outputs.div_ceil(4));
    (tile / across / down, tile / across % down * 4, tile % across * 4)
}

/// # Safety
/// For all methods: the memory is this thread's, the tiles are the image's and at most a block, and the weights a panel.
impl Scratch {
    unsafe fn transform_tiles<I: Integers>(self, ints: I, image: &Image, tiles: Range<usize>, zero_point: u8) {
        // SAFETY: the caller's promise; only pixels inside the image are read.
        ints.enter(
            #[inline(always)]
            move || unsafe {
                repeat(ints, ints.splat_byte(zero_point), self.border, image.channels);
                let flip = ints.splat_byte(image.flip);
                for (index, (number, top, left)) in tiles.map(|tile| locate(image, tile)).enumerate() {
                    let mut pixels = [[self.border; 6]; 6];
                    for (row, pixels) in pixels.iter_mut().enumerate() {
                        for (column, pixel) in pixels.iter_mut().enumerate() {
                            let (y, x) = (
                                (top + row).wrapping_sub(image.down.before),
                                (left + column).wrapping_sub(image.across.before),
                            );
                            if y < image.height && x < image.width {
                                *pixel = image.pixel(number, y, x);
                            }
                        }
                    }
                    for channels in chunks(0..image.channels, I::BYTES / 2) {
                        let mut rows = [[flip; 6]; 6];
                        for (row, pixels) in rows.iter_mut().zip(&pixels) {
                            for (value, pixel) in row.iter_mut().zip(pixels) {
                                *value = ints.to_shorts(
                                    ints.xor(ints.load_first(pixel.add(channels.start), channels.len()), flip),
                                );
                            }
                            *row = transform_input(ints, *row);
                        }
                        for x in 0..6 {
                            let column = transform_input(ints, column_of(&rows, x));
                            for (y, value) in column.into_iter().enumerate() {
                                ints.store(
                                    self.inputs.add(((6 * y + x) * BLOCK + index) * self.pitch + 2 * channels.start),
                                    value,
                                );
                            }
                        }
                    }
                }
            },
        );
    }

    /// Multiplies `tiles` tiles by a panel.
    unsafe fn multiply<I: Integers, const N: usize>(self, ints: I, tiles: usize, panel: Ptr<u8>, pairs: usize) {
        // SAFETY: the caller's promise.
        ints.enter(
            #[inline(always)]
            move || unsafe {
                let step = (N * I::BYTES).div_ceil(tiles.div_ceil(TILE_ROWS)).min(64);
                for point in 0..POINTS {
                    let weights = panel.add(point * pairs * N * I::BYTES);
                    let (mut tile, mut ahead) = (0, (weights.add(pairs * N * I::BYTES), step));
                    while I::HAS_DOT && tile + TILE_ROWS <= tiles {
                        tile += self.multiply_point::<I, TILE_ROWS, N>(ints, (point, tile), weights, pairs, &mut ahead);
                    }
                    while tile + 4 <= tiles {
                        tile += self.multiply_point::<I, 4, N>(ints, (point, tile), weights, pairs, &mut ahead);
                    }
                    while tile < tiles {
                        tile += self.multiply_point::<I, 1, N>(ints, (point, tile), weights, pairs, &mut ahead);
                    }
                }
            },
        );
    }

    #[inline(always)]
    unsafe fn multiply_point<I: Integers, const R: usize, const N: usize>(
        self,
        ints: I,
        (point, first): (usize, usize),
        mut weights: Ptr<u8>,
        pairs: usize,
        (ahead, step): &mut (Ptr<u8>, usize),
    ) -> usize {
        let (mut sums, mut along) = ([[ints.splat(0); N]; R], self.inputs.add((point * BLOCK + first) * self.pitch));
        // SAFETY: the caller's promise.
        unsafe {
            for _ in 0..pairs {
                let mut b = [ints.splat(0); N];
                for (vector, b) in b.iter_mut().enumerate() {
                    *b = ints.load(weights.add(vector * I::BYTES));
                }
                for (tile, sums) in sums.iter_mut().enumerate() {
                    let a = ints.splat(along.add(tile * self.pitch).cast::<i32>().read());
                    for (sum, &b) in sums.iter_mut().zip(&b) {
                        *sum = ints.dot_shorts(*sum, a, b);
                    }
                }
                ahead.prefetch();
                (along, weights, *ahead) = (along.add(4), weights.add(N * I::BYTES), ahead.add(*step));
            }
            for (tile, sums) in sums.into_iter().enumerate() {
                for (vector, sum) in sums.into_iter().enumerate() {
                    ints.store(self.products.add((((first + tile) * POINTS + point) * N + vector) * I::BYTES), sum);
                }
            }
        }
        R
    }

    /// Turns the products of a run of the block's tiles into four lines of sums.
    unsafe fn finish_tiles<I: Integers>(self, ints: I, tiles: Range<usize>, totals: Ptr<i32>, zero_point: u8) {
        let pixel = I::PANEL_VECTORS * I::BYTES;
        // SAFETY: the caller's promise.
        ints.enter(
            #[inline(always)]
            move || unsafe {
                for (index, tile) in tiles.enumerate() {
                    for vector in 0..I::PANEL_VECTORS {
                        let start = ints
                            .mul(ints.load(totals.add(vector * I::LANES).cast()), ints.splat(-i32::from(zero_point)));
                        let (products, mut rows) =
                            (self.products.add(tile * POINTS * pixel + vector * I::BYTES), [[start; 4]; 6]);
                        for (y, row) in rows.iter_mut().enumerate() {
                            let mut six = [start; 6];
                            for (x, product) in six.iter_mut().enumerate() {
                                *product = ints.load(products.add((6 * y + x) * pixel));
                            }
                            *row = transform_output(ints, six);
                        }
                        for x in 0..4 {
                            let column = transform_output(ints, column_of(&rows, x));
                            for (y, scaled) in column.into_iter().enumerate() {
                                let sums =
                                    ints.add(ints.shift_right(ints.mul(scaled, ints.splat(INVERSE_OF_NINE)), 6), start);
                                ints.store(
                                    self.sums.add((4 * (y * RUN + index) + x) * pixel + vector * I::BYTES),
                                    sums,
                                );
                            }
                        }
                    }
                }
            },
        );
    }

    /// Stores the first `pixels` and `columns` of one line of sums.
    unsafe fn store_line<I: Integers, const N: usize>(
        self,
        ints: I,
        line: usize,
        [pixels, columns]: [usize; 2],
        sink: &Sink,
    ) {
        let sums = self.sums.cast::<[I::W; N]>().add(4 * RUN * line);
        // SAFETY: the caller's promise.
        ints.enter(
            #[inline(always)]
            move || unsafe {
                if columns > (N - 1) * I::LANES {
                    let columns = sink.columns::<I, N>(ints, 0, columns);
                    for pixel in 0..pixels {
                        columns.store(&[sums.add(pixel).read()], pixel, 1);
                    }
                    return;
                }
                for lanes in chunks(0..columns, I::LANES) {
                    let columns = sink.columns::<I, 1>(ints, lanes.start, lanes.len());
                    for pixel in 0..pixels {
                        columns.store(&[[ints.load(sums.add(pixel).cast::<u8>().add(4 * lanes.start))]], pixel, 1);
                    }
                }
            },
        );
    }
}

impl Winograd {
    /// The bytes of each part of [`Scratch`].
    fn scratch_sizes(&self) -> ([usize; 5], usize) {
        let (pitch, pixel) = ((2 * self.channels).next_multiple_of(64), 4 * self.set.panel());
        (
            [
                pitch,
                POINTS * BLOCK * pitch,
                POINTS * BLOCK * pixel,
                16 * RUN * pixel,
                self.epilogue.scratch(RUN * pixel),
            ],
            pitch,
        )
    }

    fn carve(&self, mut next: Ptr<u8>) -> Scratch {
        let (sizes, pitch) = self.scratch_sizes();
        let [border, inputs, products, sums, epilogue] = sizes.map(|size| {
            let end = next.add(size);
            std::mem::replace(&mut next, end)
        });
        Scratch { border, inputs, pitch, products, sums, epilogue }
    }

    /// Computes one panel's columns, from `first` on, of a block whose tiles have been transformed.
    unsafe fn panel<I: Integers, const N: usize>(
        &self,
        ints: I,
        frame: &Frame,
        image: &Image,
        (tiles, first): (Range<usize>, usize),
        scratch: Scratch,
    ) {
        let Filters { pages, totals, .. } = &*self.filters;
        let (pairs, [_, filters], width) = (self.channels.div_ceil(2), frame.shape(0), image.across.outputs);
        let (columns, mut tile) = (first..filters.min(first + N * I::LANES), tiles.start);
        // SAFETY: the caller's promise.
        unsafe {
            let zero_point = frame.first::<u8>(2).read() ^ self.flip;
            scratch.multiply::<I, N>(ints, tiles.len(), pages.start::<u8>().add(first * POINTS * pairs * 4), pairs);
            while tile < tiles.end {
                let (number, top, left) = locate(image, tile);
                let (run, index) = (RUN.min(tiles.end - tile).min((width - left).div_ceil(4)), tile - tiles.start);
                scratch.finish_tiles(ints, index..index + run, Ptr::of(totals).add(first), zero_point);
                for line in 0..4.min(image.down.outputs - top) {
                    let (start, pixels) =
                        ((number * image.down.outputs + top + line) * width + left, (4 * run).min(width - left));
                    self.epilogue.block(frame, start..start + pixels, columns.clone(), scratch.epilogue, |sink| {
                        scratch.store_line::<I, N>(ints, line, [pixels, columns.len()], sink);
                    });
                }
                tile += run;
            }
        }
    }

    #[inline]
    unsafe fn by_width<I: Integers>(
        &self,
        ints: I,
        frame: &Frame,
        image: &Image,
        task: (Range<usize>, usize),
        scratch: Scratch,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            if const { I::PANEL_VECTORS == 4 } {
                self.panel::<I, 4>(ints, frame, image, task, scratch)
            } else {
                self.panel::<I, 2>(ints, frame, image, task, scratch)
            }
        }
    }
}

impl Kernel for Winograd {
    fn describe(&self) -> String {
        self.epilogue.describe("winograd")
    }

    fn scratch(&self, _: &[Strided]) -> usize {
        self.scratch_sizes().0.iter().sum::<usize>() / 4
    }

    fn may_overwrite(&self, operand: usize) -> bool {
        self.epilogue.may_overwrite(operand)
    }

    unsafe fn run(&self, frame: &Frame) -> Result<()> {
        let (image, [_, filters], threads) =
            (Image::of(frame, &self.slides, self.flip), frame.shape(0), frame.team.size());
        let (tiles, panels) = (
            image.batch * image.down.outputs.div_ceil(4) * image.across.outputs.div_ceil(4),
            filters.div_ceil(self.set.panel()),
        );
        let blocks = tiles.div_ceil(BLOCK);
        let blocks = Split::new(
            tiles,
            1,
            if blocks * 2 > threads || panels < threads { blocks.next_multiple_of(threads) } else { blocks },
        );
        frame.team.share(blocks.parts * panels, tiles * filters / self.set.lanes() * 9 * self.channels, &|tasks| {
            let (scratch, mut transformed) = (self.carve(frame.scratch(tasks.worker).cast()), None);
            for (tiles, first) in tasks.map(|task| (blocks.part(task / panels), task % panels * self.set.panel())) {
                // SAFETY: the caller's promise; each task has its own part of the result.
                unsafe {
                    with_integers!(self.set, |ints| {
                        if transformed.replace(tiles.start) != Some(tiles.start) {
                            scratch.transform_tiles(ints, &image, tiles.clone(), frame.first::<u8>(2).read());
                        }
                        self.by_width(ints, frame, &image, (tiles, first), scratch);
                    });
                }
            }
        });
        Ok(())
    }
}
