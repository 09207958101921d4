//! Matmul and convolution of bytes. A 16-bit image is taken as bytes too, until it is multiplied.
//!
//! Each thread copies the patches of a band of pixels into rows of its own, padded and of the right sign. That costs little
//! beside the band's product, and leaves the microkernel one plain case. Rows that are already so are read in place.

use std::ops::Range;
use std::sync::Arc;

use corten_ir::{Dim, Layout, Result, Strided, Value, Window};

use super::epilogue::Epilogue;
use super::image::{Image, copy_flipped};
use super::tile::{Block, Correction, NARROW_TILE_ROWS, TILE_ROWS};
use super::weights::{self, Packed};
use crate::axes::{Split, chunks};
use crate::kernels::chain::{self, Stage};
use crate::kernels::slide::{Slide, as_image};
use crate::kernels::{Frame, Kernel};
use crate::lowering::Lowering;
use crate::ptr::{Ptr, Rows};
use crate::simd::integers::{IntegerSet, Integers, with_integers};
use crate::simd::{MOST_LANES, Simd};

/// Whole tiles of either height.
const FEWEST_ROWS: usize = 24;
const MOST_ROWS: usize = 384;
/// An epilogue's stages follow after this many rows, while they are in the first cache.
const STAGE_ROWS: usize = 48;
/// Weights of at most this many bytes stay in the second cache, so that a band's patches can be few enough for the first.
const SMALL_WEIGHTS: usize = 256 << 10;
const NEAR_PATCHES: usize = 24 << 10;
const MOST_PATCHES: usize = 256 << 10;

pub(super) fn lower<S: Simd>(
    lowering: &mut Lowering<S>,
    value: Value,
    window: Option<&Window>,
    groups: usize,
    maps: &[Value],
) -> Result<()> {
    let graph = lowering.graph;
    let (input, zero_points) = (graph[value].inputs[0], graph[value].inputs[2]);
    let (channels, outer) = graph.shape(input).split_last().expect("a product's input has axes");
    let line = [Dim::ONE, Dim::ONE, outer.iter().product(), channels.clone()];
    let as_line = |layout: &Layout| as_image(&layout.reshape(&line, &graph.guards)?);
    let slides =
        |window: &&Window| window.is_padded() || window.kernel.iter().chain(&window.strides).any(|&size| size > 1);
    let is_pointwise = window.filter(slides).is_none() && groups == 1;
    let (image, slides) = match window.filter(slides) {
        Some(window) => (lowering.operand_fitting(input, as_image)?, Slide::both(graph, value, window)),
        None => (lowering.operand_fitting(input, as_line)?, [Slide::single(Dim::ONE), Slide::single(line[2].clone())]),
    };
    let per_row = |layout: &Layout| layout.reshape(&line[2..], &graph.guards);
    let mut operands = vec![image, lowering.operand_fitting(zero_points, per_row)?];

    let size = graph.dtype(input).size();
    let depth_rank = window.map_or(1, |window| window.kernel.len() + 1);
    let packed =
        weights::prepare(lowering, value, depth_rank, (groups, size), |matrix| matrix.panels(lowering, groups, size))?;
    let depth = slides[0].taps * slides[1].taps * graph.guards.pin(channels) as usize / groups * size;
    let reach = if size == 1 { depth as f64 * 255.0 * 255.0 } else { i32::MAX.into() };
    let epilogue = Epilogue::fuse(lowering, value, maps, reach, &mut operands)?;
    let name = window.map_or("matmul".to_owned(), |window| format!("conv {:?}", window.kernel));
    let set = super::set_of(lowering);
    let flip = super::flip_for_dot(set, graph.dtype(input));
    lowering.emit(
        Some(value),
        operands,
        Product { set, name, slides, is_pointwise, groups, size, depth, flip, packed, epilogue },
    );
    Ok(())
}

/// Operands: the result `[pixels, columns]`, the image, its zero points `[input pixels, channels]`, and the epilogue's.
struct Product {
    set: IntegerSet,
    name: String,
    slides: [Slide<Dim>; 2],
    is_pointwise: bool,
    groups: usize,
    /// Bytes per activation, and per patch.
    size: usize,
    depth: usize,
    flip: u8,
    packed: Arc<Packed>,
    epilogue: Epilogue,
}

impl Product {
    fn pitch(&self) -> usize {
        self.depth.next_multiple_of(self.set.run())
    }

    /// The most rows in a band, for a group of this many columns.
    fn band_rows(&self, columns: usize) -> usize {
        let patches = if self.pitch() * columns <= SMALL_WEIGHTS { NEAR_PATCHES } else { MOST_PATCHES };
        (patches / self.pitch()).clamp(FEWEST_ROWS, MOST_ROWS)
    }

    fn bands(&self, rows: usize, columns: usize, threads: usize) -> Split {
        let unit = if 2 * columns <= self.set.panel() { NARROW_TILE_ROWS } else { TILE_ROWS };
        let (bands, tasks) = (
            Split::at_most(rows, unit, self.band_rows(columns)).parts,
            self.groups * columns.div_ceil(self.set.panel()),
        );
        // A thread that keeps to its own rows finds them in its cache, but must read all the weights.
        let is_uneven = tasks % threads != 0 && tasks < 8 * threads;
        let by_rows =
            rows >= threads * if self.pitch() * columns <= SMALL_WEIGHTS || is_uneven { 2 * unit } else { 8 * unit };
        Split::new(rows, unit, if by_rows || tasks < threads { bands.next_multiple_of(threads) } else { bands })
    }

    /// Where the numbers per row start in a thread's scratch memory, and the patches after them.
    fn scratch_offsets(&self) -> [usize; 3] {
        let sums = self.epilogue.scratch(STAGE_ROWS * self.set.panel());
        [sums, sums + 4 * MOST_ROWS, sums + 8 * MOST_ROWS]
    }

    /// A band's patches, with the numbers that correct its rows for the zero points.
    unsafe fn prepare_band(&self, frame: &Frame, image: Image, rows: Range<usize>, scratch: Ptr<u8>) -> Rows<u8> {
        let [sums, zero_points, patches] = self.scratch_offsets().map(|offset| scratch.add(offset));
        let is_line =
            [image.batch, image.height, image.down.outputs, image.down.taps, image.across.taps, image.across.stride]
                == [1; 6]
                && image.across.outputs == image.width
                && self.depth == self.pitch();
        let in_place = Rows { start: image.pixel(0, 0, rows.start), stride: image.strides[2] };
        let (zero_point, [per_row]) = (frame.first_byte(2, self.size), frame.strides(2));
        let mut left = Rows::dense(patches, self.pitch());
        // SAFETY: the caller's promise; the scratch memory holds a band.
        unsafe {
            with_integers!(self.set, |ints| {
                match is_line {
                    true if self.flip == 0 => left = in_place,
                    true if in_place.stride == left.stride => {
                        flip_run(ints, in_place.start, patches, rows.len() * self.depth)
                    }
                    _ => image.copy_patches(ints, rows.clone(), zero_point.read() ^ self.flip, left),
                }
                if self.packed.shifts.is_some() {
                    sum_rows(ints, left, [rows.len(), self.depth], sums.cast());
                }
            });
            for (index, row) in rows.enumerate().filter(|_| per_row != 0) {
                let own = zero_point.offset(row as isize * per_row).read() ^ self.flip;
                zero_points.cast::<i32>().add(index).write(-with_integers!(self.set, |ints| ints.value(own)));
            }
        }
        left
    }

    /// Computes some `columns` of one group in a band.
    unsafe fn panels(
        &self,
        frame: &Frame,
        left: Rows<u8>,
        rows: Range<usize>,
        (group, columns): (usize, Range<usize>),
        scratch: Ptr<u8>,
    ) {
        let each = frame.layouts[0].shape[1] / self.groups;
        for own in chunks(columns, self.set.panel()) {
            let panel = self
                .packed
                .pages
                .start::<u8>()
                .add((group * each.next_multiple_of(self.set.lanes()) + own.start) * self.pitch());
            // SAFETY: the caller's promise.
            unsafe {
                self.panel(
                    frame,
                    left,
                    rows.clone(),
                    (panel, group * each + own.start..group * each + own.end),
                    scratch,
                )
            };
        }
    }

    /// Computes one panel's `columns` of a band.
    unsafe fn panel(
        &self,
        frame: &Frame,
        left: Rows<u8>,
        rows: Range<usize>,
        (panel, columns): (Ptr<u8>, Range<usize>),
        scratch: Ptr<u8>,
    ) {
        let [sums, zero_points, _] = self.scratch_offsets().map(|offset| scratch.add(offset).cast::<i32>());
        let (totals, is_per_row) = (Ptr::of(&self.packed.totals).add(columns.start), frame.strides(2) != [0]);
        let width = columns.len().next_multiple_of(self.set.lanes());
        // What lies after this panel is what is needed next, be it this step's or the next one's.
        let mut ahead = (
            panel.add(width * self.pitch()),
            (self.set.run() * width).div_ceil(rows.len().div_ceil(TILE_ROWS)).min(64),
        );
        for part in chunks(0..rows.len(), if self.epilogue.has_stages() { STAGE_ROWS } else { MOST_ROWS }) {
            let shifts = self.packed.shifts.as_ref().map(|shifts| Ptr::of(shifts).add(columns.start));
            let correction = |rows: Ptr<i32>, columns| Correction { rows: rows.add(part.start), columns };
            // SAFETY: the caller's promise.
            unsafe {
                let mut block = Block {
                    left: left.from(part.start, 0),
                    rows: part.len(),
                    depth: self.pitch(),
                    is_shorts: self.size == 2,
                    panel,
                    columns: columns.len(),
                    zero_point: if is_per_row { 0 } else { frame.first_byte(2, self.size).read() ^ self.flip },
                    totals,
                    corrections: [
                        shifts.map(|shifts| correction(sums, shifts)),
                        is_per_row.then(|| correction(zero_points, totals)),
                    ],
                    ahead,
                };
                self.epilogue.block(
                    frame,
                    rows.start + part.start..rows.start + part.end,
                    columns.clone(),
                    scratch,
                    |sink| {
                        with_integers!(self.set, |ints| block.multiply(ints, sink));
                    },
                );
                ahead = block.ahead;
            }
        }
    }
}

unsafe fn flip_run<I: Integers>(ints: I, from: Ptr<u8>, to: Ptr<u8>, len: usize) {
    // SAFETY: the caller's promise.
    ints.enter(
        #[inline(always)]
        move || unsafe { copy_flipped(ints, from, to, len, ints.splat_byte(0x80)) },
    );
}

unsafe fn sum_rows<I: Integers>(ints: I, left: Rows<u8>, [rows, depth]: [usize; 2], to: Ptr<i32>) {
    // SAFETY: the caller's promise; the array has room for a register.
    ints.enter(
        #[inline(always)]
        move || unsafe {
            for row in 0..rows {
                let (mut sums, mut lanes) = (ints.splat(0), [0; MOST_LANES]);
                for part in chunks(0..depth, I::BYTES) {
                    sums = ints.dot(sums, ints.load_first(left.at(row, part.start), part.len()), ints.splat_byte(1));
                }
                ints.store(Ptr::of_mut(&mut lanes).cast(), sums);
                to.add(row).write(lanes.into_iter().fold(0, i32::wrapping_add));
            }
        },
    );
}

impl Stage for Product {
    fn window(&self) -> Option<chain::Window> {
        None
    }

    unsafe fn run_pixels(&self, frame: &Frame, pixels: Range<usize>) {
        let (image, [_, columns], scratch) =
            (Image::of_size(frame, &self.slides, self.flip, self.size), frame.shape(0), frame.scratch(0).cast());
        for rows in chunks(pixels, self.band_rows(columns) / FEWEST_ROWS * FEWEST_ROWS) {
            // SAFETY: the caller's promise.
            unsafe {
                self.panels(
                    frame,
                    self.prepare_band(frame, image, rows.clone(), scratch),
                    rows,
                    (0, 0..columns),
                    scratch,
                )
            };
        }
    }
}

impl Kernel for Product {
    fn as_stage(&self) -> Option<&dyn Stage> {
        (self.is_pointwise && self.packed.pages.len() <= SMALL_WEIGHTS).then_some(self)
    }

    fn describe(&self) -> String {
        self.epilogue.describe(format_args!("{}{}", self.name, if self.size == 2 { " of int16" } else { "" }))
    }

    fn scratch(&self, layouts: &[Strided]) -> usize {
        let rows = self.band_rows(layouts[0].shape[1] / self.groups).min(layouts[0].shape[0]);
        (self.scratch_offsets()[2] + rows * self.pitch()) / 4 + MOST_LANES
    }

    fn may_overwrite(&self, operand: usize) -> bool {
        self.epilogue.may_overwrite(operand)
    }

    unsafe fn run(&self, frame: &Frame) -> Result<()> {
        let ([rows, all_columns], whole) = (frame.shape(0), Image::of_size(frame, &self.slides, self.flip, self.size));
        let (columns, channels, wide) = (all_columns / self.groups, whole.channels / self.groups, self.set.panel());
        let (bands, panels) = (self.bands(rows, columns, frame.team.size()), columns.div_ceil(wide));
        let padded = columns.next_multiple_of(self.set.lanes());
        let cycles =
            self.groups * rows.max(TILE_ROWS) * padded / self.set.lanes() * (self.depth / 8 + self.epilogue.cycles());
        // With bands enough to share out, a task is all panels of one.
        let pieces = if bands.parts * self.groups >= 8 * frame.team.size() { 1 } else { panels };
        frame.team.share(bands.parts * self.groups * pieces, cycles, &|tasks| {
            let (scratch, mut prepared) = (frame.scratch(tasks.worker).cast::<u8>(), None);
            for (band, first) in tasks.map(|task| (task / pieces, task % pieces * wide)) {
                let (group, rows) = (band % self.groups, bands.part(band / self.groups));
                let image = Image { start: whole.start.add(group * channels), channels, ..whole };
                // SAFETY: the caller's promise; each task has its own block of the result.
                unsafe {
                    let left = match prepared {
                        Some((known, left)) if known == band => left,
                        _ => prepared.insert((band, self.prepare_band(frame, image, rows.clone(), scratch))).1,
                    };
                    let own = first..if pieces == 1 { columns } else { columns.min(first + wide) };
                    self.panels(frame, left, rows, (group, own), scratch);
                }
            }
        });
        Ok(())
    }
}
