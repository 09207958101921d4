//! Shares a product out among threads, in blocks of one band of rows by one panel of columns.

use std::ops::Range;
use std::sync::Arc;

use corten_ir::{Result, Strided};

use crate::axes::{Axes, Split, chunks};
use crate::kernels::chain::{MOST_WEIGHTS, Stage, Window};
use crate::kernels::epilogue::{Corner, Epilogue, Sink};
use crate::kernels::pack::{Matrix, Packed};
use crate::kernels::paired::{self, Balance, PITCH, RowTerms};
use crate::kernels::tile::{self, Left, PASS_DEPTH, Panel, Prefetch, TILE_ROWS};
use crate::kernels::{Frame, Kernel};
use crate::ptr::{Ptr, Rows};
use crate::simd::Simd;

const PASS_TAPS: usize = 64;
const MOST_ROWS: usize = 264;
/// The interpreted part of an epilogue follows after this many rows, while they are in the first cache.
const EPILOGUE_ROWS: usize = 48;
/// With fewer rows, a product waits for its weights however it multiplies.
const FEWEST_PAIRED_ROWS: usize = 12;
/// With this many rows to itself, a thread can stream all of the weights without waiting for them.
const OWN_ROWS: usize = 48;
/// The most floats in a band of balanced rows.
const BAND_FLOATS: usize = 1 << 20;

/// Operands: the result `[groups, rows, columns]`, the left `[groups.., rows.., taps.., depth]`, the right
/// `[groups.., taps and depth.., columns]` unless it is packed, and the epilogue's.
pub(super) struct Product<S> {
    pub simd: S,
    pub name: String,
    pub group_rank: usize,
    pub row_rank: usize,
    pub packed: Option<Arc<Packed>>,
    pub epilogue: Epilogue,
}

/// Some rows of the left operand.
#[derive(Clone, Copy)]
struct Band<'a> {
    start: Ptr<f32>,
    rows: &'a [isize],
    taps: Axes<'a>,
    depth: usize,
    stride: isize,
    /// A balanced copy, with one pass of all rows in each of its own rows.
    balanced: Option<(Rows, &'a [RowTerms])>,
}

impl Band<'_> {
    /// The taps and the steps of each that every pass sums. They affect rounding, so threads have no say in them.
    fn passes(&self) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let (taps, depth) =
            if self.balanced.is_some() { (1, self.taps.count() * self.depth) } else { (self.taps.count(), self.depth) };
        let taps = Split::at_most(taps, 1, (PASS_DEPTH / depth).min(PASS_TAPS)).iter();
        taps.flat_map(move |taps| paired::passes(depth).iter().map(move |steps| (taps.clone(), steps)))
    }

    /// Makes the balanced copy in `passes`. A row that is scattered is first gathered in `spare`.
    unsafe fn balance<S: Simd>(
        &self,
        simd: S,
        strengths: &[f32],
        passes: Rows,
        spare: Ptr<f32>,
        terms: &mut [RowTerms],
    ) {
        let (taps, mut table) = (self.taps.count(), [0; PASS_TAPS]);
        let cuts = paired::passes(strengths.len());
        let listed = self.taps.offsets(0..taps.min(PASS_TAPS), &mut table);
        simd.enter(
            #[inline(always)]
            // SAFETY: the caller's promise that the band may be read, and that a row and the copy fit.
            || unsafe {
                for (row, (&offset, terms)) in self.rows.iter().zip(terms).enumerate() {
                    let mut from = self.start.offset(offset);
                    if taps > 1 || self.stride != 1 {
                        for tap in 0..taps {
                            let (from, to) = (
                                from.offset(listed.get(tap).map_or_else(|| self.taps.offset(tap), |&at| at)),
                                spare.add(tap * self.depth),
                            );
                            match self.stride {
                                1 => simd.copy_scaled(from, to, self.depth, 1.0),
                                _ => (0..self.depth)
                                    .for_each(|at| to.add(at).write(from.offset(at as isize * self.stride).read())),
                            }
                        }
                        from = spare;
                    }
                    *terms = paired::balance_row(simd, from, (passes.from(0, row * PITCH), cuts), strengths);
                }
            },
        );
    }
}

impl<S: Simd> Product<S> {
    fn balance(&self, rows: usize) -> Option<&Balance> {
        self.packed.as_ref()?.balance.as_ref().filter(|balance| rows >= FEWEST_PAIRED_ROWS && balance.pairs_any())
    }

    /// The scratch memory ahead of a balanced band, which holds a gathered row or one pass of a panel.
    fn spare_floats(depth: usize) -> usize {
        depth.next_multiple_of(PASS_DEPTH * S::PANEL)
    }

    /// Rows per tile, and the most per band.
    fn band_shape(&self, rows: usize) -> (usize, usize) {
        match self.balance(rows) {
            Some(balance) => (4, (BAND_FLOATS / balance.strengths.len()).clamp(8, MOST_ROWS)),
            None => (TILE_ROWS, MOST_ROWS),
        }
    }

    /// Threads keep their own rows from step to step if each gets enough; else they share out the weights.
    fn bands(&self, [groups, rows, columns]: [usize; 3], threads: usize) -> Split {
        let ((unit, most), panels) = (self.band_shape(rows), groups * columns.div_ceil(S::PANEL));
        let bands = Split::at_most(rows, unit, most).parts;
        let by_columns =
            rows < OWN_ROWS * threads && columns * 2 > rows && (panels % threads == 0 || panels >= 8 * threads);
        if (bands == 1 && by_columns) || rows < 2 * unit {
            return Split::new(rows, unit, bands);
        }
        Split::new(rows, unit, bands.next_multiple_of(threads / gcd(threads, if by_columns { panels } else { groups })))
    }

    fn rows<'a>(&self, left: &'a Strided) -> Axes<'a> {
        Axes::of(left, self.group_rank..self.group_rank + self.row_rank)
    }

    fn source<'a>(&self, frame: &'a Frame, group: usize, rows: &'a [isize]) -> Band<'a> {
        let (layout, last) = (&frame.layouts[1], frame.layouts[1].shape.len() - 1);
        let start = frame.first::<f32>(1).offset(Axes::of(layout, ..self.group_rank).offset(group));
        let taps = Axes::of(layout, self.group_rank + self.row_rank..last);
        Band { start, rows, taps, depth: layout.shape[last], stride: layout.strides[last], balanced: None }
    }

    /// Computes one panel's columns of one band. `next` is what to prefetch, if not the panel packed after it.
    unsafe fn block(&self, frame: &Frame, band: Band, corner: Corner, next: Option<Ptr<u8>>, scratch: Ptr<f32>) {
        let (simd, index, [_, _, columns]) = (self.simd, corner.column / S::PANEL, frame.shape(0));
        let columns = corner.column..columns.min(corner.column + S::PANEL);
        let terms = self.packed.as_ref().and_then(|packed| packed.terms::<S>(corner.group, index));
        let (whole, mut table) = (self.epilogue.sink(frame, corner), [0; PASS_TAPS]);
        let whole = Sink { scale: terms.map(|terms| Ptr::of(&terms.unscale)), ..whole };
        for table in [whole.scale, whole.bias, terms.map(|terms| Ptr::of(&terms.correction))].into_iter().flatten() {
            chunks(0..columns.len(), 16).for_each(|line| table.add(line.start).prefetch());
        }
        for (pass, (taps, steps)) in band.passes().enumerate() {
            let first = taps.start * band.depth + steps.start;
            let summed = first..first + taps.len() * steps.len();
            let is_last = summed.end == band.taps.count() * band.depth;
            let sink = if first == 0 { whole } else { Sink { bias: None, addend: Some(whole.result), ..whole } };
            let sink = Sink { clamp: whole.clamp.filter(|_| is_last), ..sink };
            let (start, taps) =
                (band.start.offset(steps.start as isize * band.stride), band.taps.offsets(taps, &mut table));
            // SAFETY: the caller's promise; the scratch memory holds one pass of a panel.
            unsafe {
                let (panel, upcoming) = match &self.packed {
                    Some(packed) => {
                        let panel = packed.panel::<S>(corner.group, index);
                        let start = next.filter(|_| is_last).unwrap_or(panel.skip::<S>(summed.end).start);
                        (panel.skip::<S>(first), Some(Panel { start, ..panel }))
                    }
                    None => {
                        let matrix = Matrix::of(frame.first(2), &frame.layouts[2], self.group_rank, corner.group);
                        (matrix.pack(simd, summed, columns.clone(), scratch), None)
                    }
                };
                let (panel, mut prefetch) = match (band.balanced, upcoming) {
                    (Some(_), Some(upcoming)) => {
                        (panel.widened(simd, steps.len(), scratch), paired::prefetch::<S>(upcoming, band.rows.len()))
                    }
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
                            let left = Left { start, rows: &band.rows[rows.clone()], taps, depth, stride: band.stride };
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
        let ([_, _, columns], mut table) = (frame.shape(0), [0; EPILOGUE_ROWS]);
        for rows in chunks(pixels, EPILOGUE_ROWS) {
            let band = self.source(frame, 0, self.rows(&frame.layouts[1]).offsets(rows.clone(), &mut table));
            for panel in chunks(0..columns, S::PANEL) {
                // SAFETY: the caller's promise. Packed weights that are not balanced need no scratch memory.
                unsafe {
                    self.block(
                        frame,
                        band,
                        Corner { group: 0, row: rows.start, column: panel.start },
                        None,
                        Ptr::of(&[]),
                    )
                };
            }
        }
    }
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

impl<S: Simd> Kernel for Product<S> {
    fn describe(&self) -> String {
        self.epilogue.describe(&self.name)
    }

    fn scratch(&self, layouts: &[Strided]) -> usize {
        let rows = layouts[0].shape[1];
        let Some(depth) = self.balance(rows).map(|balance| balance.strengths.len()) else {
            return PASS_DEPTH * S::PANEL;
        };
        Self::spare_floats(depth) + paired::passes(depth).parts * self.band_shape(rows).1.min(rows) * PITCH
    }

    fn weight_bytes(&self) -> Option<usize> {
        self.packed.as_ref().map(|packed| packed.bytes())
    }

    fn first_weights(&self, layouts: &[Strided], worker: usize, threads: usize) -> Option<Ptr<u8>> {
        let (packed, shape @ [groups, _, columns]) = (self.packed.as_ref()?, *layouts[0].shape.first_chunk()?);
        let (bands, panels) = (self.bands(shape, threads).parts, columns.div_ceil(S::PANEL));
        let task = (groups * bands * panels * worker).div_ceil(threads);
        Some(packed.panel::<S>(task / panels / bands, task % panels).start)
    }

    fn as_stage(&self) -> Option<&dyn Stage> {
        let packed = self.packed.as_ref().filter(|packed| packed.balance.is_none())?;
        matches!(packed.shape(), [1, depth, columns] if depth * columns <= MOST_WEIGHTS).then_some(self)
    }

    fn may_overwrite(&self, operand: usize) -> bool {
        self.epilogue.may_overwrite(operand)
    }

    unsafe fn run(&self, frame: &Frame) -> Result<()> {
        let (left, [groups, rows, columns]) = (&frame.layouts[1], frame.shape(0));
        let (bands, panels) = (self.bands([groups, rows, columns], frame.team.size()), columns.div_ceil(S::PANEL));
        let (depth, balance) = (Axes::of(left, self.group_rank + self.row_rank..).count(), self.balance(rows));
        let cycles =
            groups * rows.max(TILE_ROWS) * columns.div_ceil(S::LANES) * (depth / 2 + 2 + self.epilogue.cycles());
        frame.team.share(groups * bands.parts * panels, cycles, &|tasks| {
            let (scratch, mut current) = (frame.scratch(tasks.worker), None);
            let (mut offsets, mut terms) = ([0; MOST_ROWS], [RowTerms::default(); MOST_ROWS]);
            while let Some(task) = tasks.next() {
                let (index, panel) = (task / panels, task % panels);
                let (group, rows) = (index / bands.parts, bands.part(index % bands.parts));
                let is_new = current.replace(index) != Some(index);
                if is_new {
                    self.rows(left).offsets(rows.clone(), &mut offsets);
                }
                let mut band = self.source(frame, group, &offsets[..rows.len()]);
                let next = match &self.packed {
                    Some(_) if task == tasks.last_dealt => frame.upcoming_weights(tasks.worker),
                    Some(packed) if panel + 1 == panels => Some(packed.panel::<S>((index + 1) / bands.parts, 0).start),
                    _ => None,
                };
                // SAFETY: the caller's promise; each task has its own block, and `scratch` made room for the copy.
                unsafe {
                    if let Some(balance) = balance {
                        let copy = Rows::dense(scratch.add(Self::spare_floats(depth)), rows.len() * PITCH);
                        if is_new {
                            band.balance(self.simd, &balance.strengths, copy, scratch, &mut terms);
                        }
                        band.balanced = balance.panels[group * panels + panel].may_pair.then_some((copy, &terms));
                    }
                    self.block(frame, band, Corner { group, row: rows.start, column: panel * S::PANEL }, next, scratch);
                }
            }
        });
        Ok(())
    }
}
