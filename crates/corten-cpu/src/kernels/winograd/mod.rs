//! 3×3 convolution by Winograd's F(4×4, 3×3) or F(2×2, 3×3), which need a quarter and four ninths of the multiplies.
//!
//! A task transforms a band of tiles, multiplies it by one panel of weights at each point of the transform, and
//! transforms the products back, all within one thread's cache.

mod weights;

use std::ops::Range;
use std::sync::Arc;

use corten_ir::{Dim, Graph, Op, Result, Strided, Value, Window};

use super::epilogue::{Corner, Epilogue};
use super::fits::with_adjacent_columns;
use super::pack::{Packed, Treatment};
use super::sink::Sink;
use super::tile::{self, Format, Left, Prefetch, TILE_ROWS};
use super::{Frame, Kernel};
use crate::axes::{Split, chunks};
use crate::lowering::Lowering;
use crate::ptr::{Ptr, Rows};
use crate::simd::{MOST_LANES, Simd, Vector};

/// The side of the larger transform.
const SIDE: usize = 6;
/// It interpolates at 0, ±`A`, ±`B` and infinity. These round several times less than the usual 1 and 2.
const A: f32 = 0.625;
const B: f32 = 1.5;
const MOST_TILES: usize = 48;
/// About how many floats a band's transformed input and products may take together.
const BAND_FLOATS: usize = 144 << 10;

/// The side of an output tile, if Winograd suits this convolution.
///
/// The transformed weights are larger than the plain ones, so with few pixels it is memory that sets the pace.
pub(super) fn tile_size<S: Simd>(graph: &Graph, conv: Value) -> Option<usize> {
    let Op::Conv { window, groups } = &graph[conv].op else { return None };
    let weights = graph[conv].inputs[1];
    let (&[3, 3, channels, filters], [batch, height, width, _]) = (&graph.fixed_shape(weights)?[..], graph.shape(conv))
    else {
        return None;
    };
    let filters = filters / groups;
    let is_plain = window.strides == [1, 1] && window.dilations == [1, 1] && graph[weights].is_constant;
    // With fewer channels or filters, the transforms cost more than they save.
    if !is_plain || channels * filters < 8 * (channels + filters) || channels.min(filters) < S::LANES {
        return None;
    }
    let has = |side: usize, pixels: usize| {
        !graph.guards.less(height, side)
            && !graph.guards.less(width, side)
            && !graph.guards.less(batch * height * width, pixels)
    };
    [(4, 7, 140), (2, 2, 36)].into_iter().find(|&(_, side, pixels)| has(side, pixels)).map(|(size, ..)| size)
}

pub(super) fn lower<S: Simd>(
    lowering: &mut Lowering<S>,
    value: Value,
    window: &Window,
    [groups, size]: [usize; 2],
    epilogue: Option<Value>,
) -> Result<()> {
    let (simd, graph) = (lowering.simd, lowering.graph);
    let mut operands = vec![lowering.operand_fitting(graph[value].inputs[0], with_adjacent_columns)?];
    let weights = graph[value].inputs[1];
    // The larger transform would magnify the rounding, and the smaller pays for itself only with enough channels.
    let is_deep = |channels: i64| channels % 2 == 0 && (size == 2 || channels >= 64);
    let rounds = lowering.shared.rounds && graph.shape(weights)[2].as_fixed().is_some_and(is_deep);
    let (size, treatment) = if rounds { (2, Treatment::Rounded) } else { (size, Treatment::None) };
    let pack = || weights::pack(lowering, weights, [groups, size], treatment);
    let packed = lowering.shared.weights.get_or_prepare((graph[weights].fingerprint, groups, size, treatment), pack)?;
    let epilogue = Epilogue::fuse(lowering, value, epilogue, Epilogue::as_rows(&graph.guards), &mut operands)?;
    let shape = graph.shape(value);
    let (before, extent) = ([0, 1].map(|axis| window.before[axis].clone()), [1, 2].map(|axis| shape[axis].clone()));
    match size {
        4 => lowering.emit(Some(value), operands, Winograd::<S, 4> { simd, packed, epilogue, before, extent }),
        _ => lowering.emit(Some(value), operands, Winograd::<S, 2> { simd, packed, epilogue, before, extent }),
    }
    Ok(())
}

/// Operands: the result `[1, pixels, filters]`, the image `[batch, height, width, channels]`, and the epilogue's.
struct Winograd<S, const M: usize> {
    simd: S,
    packed: Arc<Packed>,
    epilogue: Epilogue,
    before: [Dim; 2],
    /// The result's height and width.
    extent: [Dim; 2],
}

/// Where a thread keeps a band, as `[point][tile][channel]` and `[point][tile][filter]`.
#[derive(Clone, Copy)]
struct Band {
    tiles: usize,
    channels: usize,
    input_point: usize,
    /// Of a panel.
    width: usize,
    product_point: usize,
}

/// The tiles of one call.
#[derive(Clone, Copy)]
struct Grid {
    height: usize,
    width: usize,
    down: usize,
    across: usize,
}

impl Grid {
    /// The image, and the row and column among its tiles.
    #[inline(always)]
    fn locate(self, tile: usize) -> (usize, usize, usize) {
        (tile / self.across / self.down, tile / self.across % self.down, tile % self.across)
    }
}

#[inline(always)]
fn column_of<V: Copy, const N: usize>(rows: &[[V; N]; SIDE], column: usize) -> [V; SIDE] {
    let [a, b, c, d, e, f] = rows;
    [a[column], b[column], c[column], d[column], e[column], f[column]]
}

impl<S: Simd, const M: usize> Winograd<S, M> {
    const POINTS: usize = (M + 2) * (M + 2);

    /// How many channels share the place of one float.
    fn density(&self) -> usize {
        if M == 2 && self.packed.format == Format::Pairs { 2 } else { 1 }
    }

    /// The groups, and the channels and filters of each.
    fn sizes(&self) -> [usize; 3] {
        let [groups, depth, filters] = self.packed.shape();
        [groups, depth / Self::POINTS, filters]
    }

    fn band(&self) -> Band {
        let channels = self.sizes()[1].next_multiple_of(S::LANES) / self.density();
        let width = self.sizes()[2].next_multiple_of(S::LANES).min(S::PANEL);
        let tiles = (BAND_FLOATS / Self::POINTS / (channels + S::PANEL))
            .next_multiple_of(TILE_ROWS)
            .clamp(3 * TILE_ROWS, MOST_TILES);
        // An odd number of cache lines apart, the points of a tile do not compete for the same cache sets.
        let spread = |floats: usize| floats.next_multiple_of(2 * MOST_LANES) + MOST_LANES;
        Band { tiles, channels, input_point: spread(tiles * channels), width, product_point: spread(tiles * width) }
    }

    #[inline(always)]
    fn forward(d: [S::V; SIDE]) -> [S::V; SIDE] {
        if M == 2 {
            return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3], d[0], d[0]];
        }
        let (product, sum) = (d[0].like(A * A * B * B), d[0].like(-A * A - B * B));
        let first = d[0].mul_add(product, d[2].mul_add(sum, d[4]));
        let last = d[1].mul_add(product, d[3].mul_add(sum, d[5]));
        let ([plus_a, minus_a], [plus_b, minus_b]) = (Self::opposite_points(d, A, B), Self::opposite_points(d, B, A));
        [first, plus_a, minus_a, plus_b, minus_b, last]
    }

    #[inline(always)]
    fn opposite_points(d: [S::V; SIDE], point: f32, other: f32) -> [S::V; 2] {
        let factor = d[0].like(-other * other);
        let (even, odd) = (d[2].mul_add(factor, d[4]), d[1].mul_add(factor, d[3]));
        [odd.mul_add(odd.like(point), even), odd.mul_add(odd.like(-point), even)]
    }

    #[inline(always)]
    fn backward(m: [S::V; SIDE]) -> [S::V; 4] {
        let (sum, difference) = (m[1] + m[2], m[1] - m[2]);
        if M == 2 {
            return [m[0] + sum, difference - m[3], sum, sum];
        }
        let (far_sum, far_difference) = (m[3] + m[4], m[3] - m[4]);
        [
            m[0] + sum + far_sum,
            far_difference.mul_add(sum.like(B), difference * sum.like(A)),
            far_sum.mul_add(sum.like(B * B), sum * sum.like(A * A)),
            far_difference.mul_add(sum.like(B * B * B), difference.mul_add(sum.like(A * A * A), m[5])),
        ]
    }

    unsafe fn transform_input(
        &self,
        frame: &Frame,
        grid: Grid,
        band: Band,
        (group, tiles): (usize, Range<usize>),
        to: Ptr<f32>,
    ) {
        let (simd, [_, height, width], [per_image, per_row, per_pixel]) = (self.simd, frame.shape(1), frame.strides(1));
        let channels = self.sizes()[1];
        let ([top, left], image) = (
            self.before.each_ref().map(|before| before.evaluate(frame.symbols) as usize),
            frame.first::<f32>(1).add(group * channels),
        );
        let density = self.density();
        simd.enter(
            #[inline(always)]
            move || {
                let zero = simd.splat(0.0);
                for (slot, (index, row, column)) in tiles.map(|tile| grid.locate(tile)).enumerate() {
                    // Positions in the padding wrap around to huge ones.
                    let (y, x) = ((row * M).wrapping_sub(top), (column * M).wrapping_sub(left));
                    let corner =
                        image.offset(index as isize * per_image + y as isize * per_row + x as isize * per_pixel);
                    for lanes in chunks(0..channels, S::LANES) {
                        let mut rows = [[zero; SIDE]; SIDE];
                        for (i, transformed) in rows.iter_mut().enumerate().take(M + 2) {
                            if y.wrapping_add(i) < height {
                                let (mut pixels, line) =
                                    ([zero; SIDE], corner.offset(i as isize * per_row).add(lanes.start));
                                for (j, pixel) in pixels.iter_mut().enumerate().take(M + 2) {
                                    if x.wrapping_add(j) < width {
                                        // SAFETY: the pixel is inside the image.
                                        *pixel = unsafe {
                                            simd.load_first(line.offset(j as isize * per_pixel), lanes.len())
                                        };
                                    }
                                }
                                *transformed = Self::forward(pixels);
                            }
                        }
                        let first = if density == 2 { lanes.start / 2 } else { lanes.start };
                        let to = Rows::dense(to.add(slot * band.channels + first), band.input_point);
                        for j in 0..M + 2 {
                            let points = Self::forward(column_of(&rows, j));
                            for (i, point) in points.iter().enumerate().take(M + 2) {
                                let to = to.at(i * (M + 2) + j, 0);
                                // SAFETY: the band has room for this tile at every point, in the weights' format.
                                unsafe {
                                    if M == 2 && density == 2 {
                                        simd.store_bf16(*point, to.cast())
                                    } else {
                                        point.store(to)
                                    }
                                };
                            }
                        }
                    }
                }
            },
        );
    }

    unsafe fn transform_products(
        &self,
        frame: &Frame,
        grid: Grid,
        band: Band,
        tiles: Range<usize>,
        columns: Range<usize>,
        from: Ptr<f32>,
    ) {
        let (simd, corner) = (self.simd, |row| Corner { group: 0, row, column: columns.start });
        let (sink, end) = (self.epilogue.sink(frame, corner(0)), tiles.end);
        simd.enter(
            #[inline(always)]
            || {
                let (zero, mut unfinished) = (simd.splat(0.0), 0);
                for (slot, tile) in tiles.enumerate() {
                    let (index, row, column) = grid.locate(tile);
                    let pixel = (index * grid.height + row * M) * grid.width + column * M;
                    let (high, wide) = (M.min(grid.height - row * M), M.min(grid.width - column * M));
                    // SAFETY: the band holds this tile's products, and only its pixels inside the result are stored.
                    unsafe {
                        for lanes in chunks(0..columns.len(), S::LANES) {
                            let from = Rows::dense(from.add(slot * band.width + lanes.start), band.product_point);
                            let mut half = [[zero; 4]; SIDE];
                            for (j, transformed) in half.iter_mut().enumerate().take(M + 2) {
                                let mut points = [zero; SIDE];
                                for (i, point) in points.iter_mut().enumerate().take(M + 2) {
                                    *point = simd.load(from.at(i * (M + 2) + j, 0));
                                }
                                *transformed = Self::backward(points);
                            }
                            for i in 0..high {
                                let [a, b, c, d] = Self::backward(column_of(&half, i));
                                sink.store(
                                    simd,
                                    [[a], [b], [c], [d]],
                                    (pixel + i * grid.width, lanes.start),
                                    (wide, lanes.len()),
                                );
                            }
                        }
                        unfinished += wide;
                        if column + 1 == grid.across || tile + 1 == end {
                            for first in (0..high).map(|i| pixel + i * grid.width + wide - unfinished) {
                                self.epilogue.finish(
                                    simd,
                                    frame,
                                    corner(first),
                                    sink.result.from(first, 0),
                                    unfinished,
                                    columns.len(),
                                );
                            }
                            unfinished = 0;
                        }
                    }
                }
            },
        );
    }
}

impl<S: Simd, const M: usize> Kernel for Winograd<S, M> {
    fn describe(&self) -> String {
        self.epilogue.describe(format_args!("winograd {M}x{M}{}", if self.density() == 2 { " bf16" } else { "" }))
    }

    fn weight_bytes(&self) -> Option<usize> {
        Some(self.packed.bytes())
    }

    fn scratch(&self, _: &[Strided]) -> usize {
        let band = self.band();
        Self::POINTS * (band.input_point + band.product_point)
    }

    fn first_weights(&self, _: &[Strided], worker: usize, _: usize) -> Option<Ptr<u8>> {
        (worker == 0).then(|| self.packed.panel::<S>(0, 0).start)
    }

    fn may_overwrite(&self, operand: usize) -> bool {
        self.epilogue.may_overwrite(operand)
    }

    unsafe fn run(&self, frame: &Frame) -> Result<()> {
        let ([batch], [groups, channels, filters]) = (frame.shape(1), self.sizes());
        let [height, width] = self.extent.each_ref().map(|size| size.evaluate(frame.symbols) as usize);
        let (grid, band) = (Grid { height, width, down: height.div_ceil(M), across: width.div_ceil(M) }, self.band());
        let (tiles, panels, threads) = (batch * grid.down * grid.across, filters.div_ceil(S::PANEL), frame.team.size());
        let bands = tiles.div_ceil(band.tiles);
        let bands =
            Split::new(tiles, 2, if bands > 1 || panels < threads { bands.next_multiple_of(threads) } else { 1 });
        let depth = channels / self.density();
        let rows: [isize; MOST_TILES] = std::array::from_fn(|tile| (tile * band.channels) as isize);
        let cycles = groups * Self::POINTS * tiles * channels * filters / S::LANES / 2;
        frame.team.share(bands.parts * groups * panels, cycles, &|tasks| {
            let (inputs, mut transformed) = (frame.scratch(tasks.worker), None);
            let products = inputs.add(Self::POINTS * band.input_point);
            for task in tasks {
                let (tiles, group, index) = (bands.part(task / panels / groups), task / panels % groups, task % panels);
                let (weights, first) = (self.packed.panel::<S>(group, index), group * filters + index * S::PANEL);
                // SAFETY: the caller's promise; the scratch memory holds a band, and each task has its own outputs.
                unsafe {
                    if transformed.replace(task / panels) != Some(task / panels) {
                        self.transform_input(frame, grid, band, (group, tiles.clone()), inputs);
                    }
                    for point in 0..Self::POINTS {
                        let start = inputs.add(point * band.input_point);
                        let left = Left::of_runs(start, &rows[..tiles.len()], depth);
                        let sink = Sink::plain(Rows::dense(products.add(point * band.product_point), band.width));
                        let [panel, next] = [point, point + 1].map(|point| weights.skip::<S>(point * depth));
                        tile::multiply(
                            self.simd,
                            &left,
                            panel,
                            &sink,
                            &mut Prefetch::panel::<S>(panel, next, tiles.len()),
                        );
                    }
                    self.transform_products(frame, grid, band, tiles, first..first + weights.columns, products);
                }
            }
        });
        Ok(())
    }
}
