//! Computes a product in blocks of one band of rows by one panel of columns.

use std::ops::Range;
use std::sync::Arc;

use corten_ir::{Result, Strided};

use super::band::{Band, PASS_TAPS, rounded_pitch};
use super::border::Border;
use super::tasks::Grid;
use crate::axes::{Axes, chunks};
use crate::kernels::chain::{MOST_WEIGHTS, Stage, Window};
use crate::kernels::epilogue::{Corner, Epilogue};
use crate::kernels::pack::{Matrix, Packed};
use crate::kernels::paired::{self, Balance, PITCH, RowTerms};
use crate::kernels::sink::Sink;
use crate::kernels::tile::{self, Format, Left, PASS_DEPTH, Padding, Panel, Prefetch, TILE_ROWS};
use crate::kernels::{Frame, Kernel};
use crate::ptr::{Ptr, Rows};
use crate::simd::Simd;

const MOST_ROWS: usize = 264;
/// The interpreted part of an epilogue follows after this many rows, while they are in the first cache.
const EPILOGUE_ROWS: usize = 48;
/// The rows that a chain takes at a time: whole tiles of any height.
const STAGE_ROWS: usize = 5 * EPILOGUE_ROWS;
/// With this many floats of the result for each thread, the epilogue's operands are prefetched.
const DISTANT: usize = 16 << 10;
/// The most floats in a copy of a band.
const BAND_FLOATS: usize = 1 << 20;
/// The operand that is the right matrix, or the image of a convolution that has a border.
const THIRD: usize = 2;

/// Operands: the result `[groups, rows, columns]`; the left `[groups.., rows.., taps.., depth]`; the right
/// `[groups.., taps and depth.., columns]` unless it is packed; the image if there is a border; and the epilogue's.
pub(super) struct Product<S> {
    pub simd: S,
    pub name: String,
    pub group_rank: usize,
    pub row_rank: usize,
    pub border: Option<Border>,
    pub packed: Option<Arc<Packed>>,
    pub epilogue: Epilogue,
}

/// Where a band's rows lie, and which of their taps are padding.
struct RowTable {
    rows: Range<usize>,
    offsets: [isize; MOST_ROWS],
    masks: [u64; MOST_ROWS],
}

impl RowTable {
    const EMPTY: Self = Self { rows: 0..0, offsets: [0; _], masks: [0; _] };
}

impl<S: Simd> Product<S> {
    fn balance(&self, rows: usize) -> Option<&Balance> {
        self.packed.as_ref()?.balance.as_ref().filter(|balance| balance.steps.suit(rows))
    }

    fn is_fixed(&self) -> bool {
        self.packed.as_ref().is_some_and(|packed| packed.format == Format::Shorts)
    }

    /// The floats that each row takes once rounded, if the weights are.
    fn rounded_pitch(&self) -> Option<usize> {
        self.packed
            .as_ref()
            .filter(|packed| packed.format == Format::Pairs)
            .map(|packed| rounded_pitch(packed.shape()[1]))
    }

    /// The scratch memory ahead of a balanced band, which holds a gathered row or one pass of a panel.
    fn spare_floats(depth: usize) -> usize {
        (depth + S::LANES).next_multiple_of(PASS_DEPTH * S::PANEL)
    }

    /// Rows per tile, and the most per band.
    fn band_shape(&self, rows: usize) -> (usize, usize) {
        match (self.balance(rows), self.rounded_pitch()) {
            (Some(balance), _) => (4, (BAND_FLOATS / balance.steps.depth()).clamp(8, MOST_ROWS)),
            (_, Some(pitch)) => (TILE_ROWS, (BAND_FLOATS / pitch).clamp(TILE_ROWS, MOST_ROWS)),
            _ => (TILE_ROWS, MOST_ROWS),
        }
    }

    fn grid(&self, layouts: &[Strided], threads: usize) -> Grid {
        let depth = Axes::of(&layouts[1], self.group_rank + self.row_rank..).count();
        Grid::new::<S>(&layouts[0], depth, self.band_shape(layouts[0].shape[1]), threads)
    }

    fn source<'a>(&self, frame: &'a Frame, group: usize, rows: Range<usize>, table: &'a mut RowTable) -> Band<'a> {
        let (layout, last) = (&frame.layouts[1], frame.layouts[1].shape.len() - 1);
        let (pixels, taps) = (self.group_rank, self.group_rank + self.row_rank);
        if table.rows != rows {
            Axes::of(layout, pixels..taps).offsets(rows.clone(), &mut table.offsets);
            if let Some(border) = &self.border {
                let shapes = [&frame.layouts[THIRD].shape[1..], &layout.shape[pixels + 1..]];
                border.mark(frame.symbols, shapes, rows.clone(), &mut table.masks);
            }
            table.rows = rows.clone();
        }
        Band {
            start: frame.first::<f32>(1).offset(Axes::of(layout, ..self.group_rank).offset(group)),
            rows: &table.offsets[..rows.len()],
            taps: Axes::of(layout, taps..last),
            depth: layout.shape[last],
            stride: layout.strides[last],
            padding: Padding { masks: if self.border.is_some() { &table.masks } else { &[] }, first_tap: 0 },
            balanced: None,
        }
    }

    /// Computes one panel's columns of one band. `next` is what to prefetch, if not the panel packed after it.
    unsafe fn block(&self, frame: &Frame, band: Band, corner: Corner, next: Option<Ptr<u8>>, scratch: Ptr<f32>) {
        let (simd, index, [_, height, columns]) = (self.simd, corner.column / S::PANEL, frame.shape(0));
        let columns = corner.column..columns.min(corner.column + S::PANEL);
        let terms = self.packed.as_ref().and_then(|packed| packed.terms::<S>(corner.group, index));
        let (whole, mut table) = (self.epilogue.sink(frame, corner), [0; PASS_TAPS]);
        let is_distant = frame.windows[0].is_none() && frame.layouts[0].count() >= DISTANT * frame.team.size();
        let distant = if is_distant { self.epilogue.streams(frame, corner) } else { [None; 2] };
        let whole = Sink { scale: terms.map(|terms| Ptr::of(&terms.unscale)), distant, ..whole };
        for table in [whole.scale, whole.bias, terms.map(|terms| Ptr::of(&terms.correction))].into_iter().flatten() {
            chunks(0..columns.len(), 16).for_each(|line| table.add(line.start).prefetch());
        }
        for (pass, (taps, steps)) in band.passes().enumerate() {
            let first = taps.start * band.depth + steps.start;
            let summed = first..first + taps.len() * steps.len();
            let is_last = summed.end == band.taps.count() * band.depth;
            let sink = whole.for_pass(first == 0, is_last);
            let (start, first_tap) = (band.start.offset(steps.start as isize * band.stride), taps.start);
            let taps = band.taps.offsets(taps, &mut table);
            // SAFETY: the caller's promise; the scratch memory holds one pass of a panel.
            unsafe {
                let (panel, upcoming) = match &self.packed {
                    Some(packed) => {
                        let panel = packed.panel::<S>(corner.group, index);
                        let start = next.filter(|_| is_last).unwrap_or(panel.skip::<S>(summed.end).start);
                        (panel.skip::<S>(first), Some(Panel { start, ..panel }))
                    }
                    None => {
                        let matrix =
                            Matrix::of(frame.first(THIRD), &frame.layouts[THIRD], self.group_rank, corner.group);
                        (matrix.pack(simd, summed, columns.clone(), scratch), None)
                    }
                };
                let (panel, mut prefetch) = match (band.balanced, upcoming) {
                    (Some(_), Some(upcoming)) => (
                        panel.widened(simd, steps.len(), scratch),
                        paired::prefetch::<S>(panel, upcoming, band.rows.len()),
                    ),
                    (None, Some(upcoming)) => (panel, Prefetch::panel::<S>(panel, upcoming, band.rows.len())),
                    (_, None) => (panel, Prefetch::nothing(panel)),
                };
                let interval = if is_last && self.epilogue.has_rest() { EPILOGUE_ROWS } else { MOST_ROWS };
                for rows in chunks(0..band.rows.len(), interval) {
                    let (sink, depth) = (sink.below(rows.start), steps.len());
                    match band.balanced {
                        Some((copy, own)) => {
                            let (left, columns) = (copy.at(pass, rows.start * PITCH), terms.filter(|_| first == 0));
                            paired::Pass { left, rows: &own[rows.clone()], depth, panel, columns, sink }
                                .multiply(simd, &mut prefetch);
                        }
                        None => {
                            let (padding, rows) = (band.padding.skip(rows.start, first_tap), &band.rows[rows.clone()]);
                            let left =
                                Left { start, rows, taps, depth, stride: band.stride, padding, is_lone: height == 1 };
                            tile::multiply(simd, &left, panel, &sink, &mut prefetch);
                        }
                    }
                    if is_last {
                        let corner = Corner { row: corner.row + rows.start, ..corner };
                        self.epilogue.finish(simd, frame, corner, sink.result, rows.len(), columns.len());
                    }
                }
            }
        }
    }
}

impl<S: Simd> Stage for Product<S> {
    fn window(&self) -> Option<Window> {
        None
    }

    unsafe fn run_pixels(&self, frame: &Frame, pixels: Range<usize>) {
        let ([_, _, columns], scratch) = (frame.shape(0), frame.scratch(0));
        let (mut table, mut copy_rows) = (RowTable::EMPTY, [0; MOST_ROWS]);
        for rows in chunks(pixels, STAGE_ROWS) {
            let mut band = self.source(frame, 0, rows.clone(), &mut table);
            // SAFETY: the caller's promise; a stage has so few weights that its scratch memory holds these rows.
            unsafe {
                if self.rounded_pitch().is_some() {
                    band = band.rounded(self.simd, scratch, &mut copy_rows);
                }
                for panel in chunks(0..columns, S::PANEL) {
                    self.block(frame, band, Corner { group: 0, row: rows.start, column: panel.start }, None, scratch);
                }
            }
        }
    }
}

impl<S: Simd> Kernel for Product<S> {
    fn describe(&self) -> String {
        self.epilogue.describe(format_args!(
            "{}{}",
            self.name,
            if self.is_fixed() {
                " int16"
            } else if self.rounded_pitch().is_some() {
                " bf16"
            } else {
                ""
            }
        ))
    }

    fn scratch(&self, layouts: &[Strided]) -> usize {
        let rows = layouts[0].shape[1];
        let band_rows = self.band_shape(rows).1.min(rows);
        match (self.balance(rows).map(|balance| balance.steps.depth()), self.rounded_pitch()) {
            (Some(depth), _) => Self::spare_floats(depth) + paired::passes(depth).parts * band_rows * PITCH,
            (_, Some(pitch)) => band_rows * pitch,
            _ => PASS_DEPTH * S::PANEL,
        }
    }

    fn weight_bytes(&self) -> Option<usize> {
        self.packed.as_ref().map(|packed| packed.bytes())
    }

    fn first_weights(&self, layouts: &[Strided], worker: usize, threads: usize) -> Option<Ptr<u8>> {
        let (packed, grid) = (self.packed.as_ref()?, self.grid(layouts, threads));
        let task = grid.task((grid.count() * worker).div_ceil(threads));
        Some(packed.panel::<S>(task.group, task.panel).start)
    }

    fn as_stage(&self) -> Option<&dyn Stage> {
        let packed = self.packed.as_ref().filter(|packed| packed.balance.is_none())?;
        matches!(packed.shape(), [1, depth, columns] if depth * columns <= MOST_WEIGHTS).then_some(self)
    }

    fn overhangs(&self, operand: usize) -> bool {
        operand == 1 && self.border.is_some()
    }

    fn may_overwrite(&self, operand: usize) -> bool {
        self.epilogue.may_overwrite(operand)
    }

    unsafe fn run(&self, frame: &Frame) -> Result<()> {
        let (grid, [groups, rows, columns]) = (self.grid(frame.layouts, frame.team.size()), frame.shape(0));
        let depth = Axes::of(&frame.layouts[1], self.group_rank + self.row_rank..).count();
        let cycles =
            groups * rows.max(TILE_ROWS) * columns.div_ceil(S::LANES) * (depth / 2 + 2 + self.epilogue.cycles());
        frame.team.share(grid.count(), cycles, &|tasks| {
            let (scratch, mut table) = (frame.scratch(tasks.worker), RowTable::EMPTY);
            let (mut copy_rows, mut terms) = ([0; MOST_ROWS], [RowTerms::default(); MOST_ROWS]);
            let (balance, mut next) = (self.balance(rows), tasks.next());
            while let Some(first) = next.map(|number| grid.task(number)) {
                let mut band = self.source(frame, first.group, first.rows.clone(), &mut table);
                let copy = Rows::dense(scratch.add(Self::spare_floats(depth)), band.rows.len() * PITCH);
                // SAFETY: the caller's promise; each task has its own block, and `scratch` made room for the copy.
                unsafe {
                    if let Some(balance) = balance {
                        band.balance(self.simd, &balance.steps, copy, scratch, &mut terms);
                        if self.is_fixed() {
                            band = Band { taps: Axes::NONE, depth: balance.steps.lanes(), ..band };
                        }
                    } else if self.rounded_pitch().is_some() {
                        band = band.rounded(self.simd, scratch, &mut copy_rows);
                    }
                    while let Some(number) = next.filter(|&number| number / grid.panels == first.band) {
                        let (panel, is_last) = (number % grid.panels, number == tasks.last_dealt);
                        let ahead = match &self.packed {
                            Some(_) if is_last => frame.upcoming_weights(tasks.worker),
                            Some(packed) if panel + 1 == grid.panels => {
                                Some(packed.panel::<S>(grid.task(number + 1).group, 0).start)
                            }
                            _ => None,
                        };
                        let pairs = balance.is_some_and(|own| own.panels[first.group * grid.panels + panel].may_pair);
                        let band = Band { balanced: pairs.then_some((copy, &terms)), ..band };
                        let corner = Corner { group: first.group, row: first.rows.start, column: panel * S::PANEL };
                        self.block(frame, band, corner, ahead, scratch);
                        next = tasks.next();
                    }
                }
            }
        });
        Ok(())
    }
}
