//! Matmul, and convolution as a matmul whose left operand is a view of overlapping windows.

use std::ops::Range;
use std::sync::Arc;

use corten_ir::{Dim, Layout, Result, Strided, Value, Window};

use super::epilogue::{Corner, Epilogue, Sink};
use super::pack::{Matrix, Packed};
use super::tile::{self, Left, Panel, Prefetch, TILE_ROWS};
use super::{Frame, Kernel, with_adjacent_columns};
use crate::axes::{Axes, Split, chunks};
use crate::lowering::Lowering;
use crate::program::Operand;
use crate::simd::Simd;

/// A longer sum is taken in passes, so that the part of a panel in use and the next both stay in the second cache.
const PASS_DEPTH: usize = 768;
const PASS_TAPS: usize = 64;
const MOST_ROWS: usize = 264;
/// The interpreted part of an epilogue follows after this many rows, while they are in the first cache.
const EPILOGUE_ROWS: usize = 48;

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

/// The operands of a product, by the part that their axes play.
struct Factors {
    left: Operand,
    left_groups: Layout,
    rows: Layout,
    left_depth: Layout,
    /// The node whose elements the right operand's axes address.
    right: Value,
    right_offset: Dim,
    right_groups: Layout,
    right_depth: Layout,
    columns: Layout,
}

pub(super) fn lower_matmul<S: Simd>(lowering: &mut Lowering<S>, value: Value, epilogue: Option<Value>) -> Result<()> {
    let graph = lowering.graph;
    let left = lowering.operand_fitting(graph[value].inputs[0], with_adjacent_columns)?;
    let (right, layout) = graph.viewed(graph[value].inputs[1]);
    let rank = layout.rank();
    // Leading axes over which the right operand only repeats are just more rows.
    let groups = layout.strides[..rank - 2].iter().rposition(|stride| !stride.is(0)).map_or(0, |last| last + 1);
    let factors = Factors {
        left_groups: part(&left.layout, 0..groups),
        rows: part(&left.layout, groups..rank - 1),
        left_depth: part(&left.layout, rank - 1..rank),
        left,
        right,
        right_groups: part(&layout, 0..groups),
        right_depth: part(&layout, rank - 2..rank - 1),
        columns: part(&layout, rank - 1..rank),
        right_offset: layout.offset,
    };
    let shape = [&factors.left_groups, &factors.rows, &factors.columns].map(|axes| axes.shape.iter().product());
    emit(lowering, "matmul", value, factors, epilogue, |layout| layout.reshape(&shape, &graph.guards))
}

pub(super) fn lower_conv<S: Simd>(
    lowering: &mut Lowering<S>,
    value: Value,
    window: &Window,
    groups: usize,
    epilogue: Option<Value>,
) -> Result<()> {
    let graph = lowering.graph;
    let left = lowering.operand_fitting(graph[value].inputs[0], with_adjacent_columns)?;
    let ((right, layout), shape) = (graph.viewed(graph[value].inputs[1]), graph.shape(value));
    let last = shape.len() - 1;
    let (depth, filters) = (&layout.shape[last - 1], &shape[last] / groups);
    let spaced = |by: &[usize]| left.layout.strides[1..last].iter().zip(by).map(|(stride, &by)| stride * by).collect();
    let pixels = Layout::new(shape[1..last].to_vec(), spaced(&window.strides), Dim::ZERO);
    let taps = Layout::new(corten_ir::dims(&window.kernel), spaced(&window.dilations), Dim::ZERO);
    let factors = Factors {
        left_groups: axis(groups, depth),
        rows: join(&[&part(&left.layout, 0..1), &pixels], &Dim::ZERO),
        left_depth: join(&[&taps, &axis(depth, 1)], &Dim::ZERO),
        left,
        right,
        right_groups: axis(groups, &filters * &layout.strides[last]),
        right_depth: part(&layout, 0..last),
        columns: axis(&filters, &layout.strides[last]),
        right_offset: layout.offset,
    };
    let split = [shape[..last].iter().product(), groups.into(), filters];
    let name = format!("conv {:?}", window.kernel);
    emit(lowering, &name, value, factors, epilogue, |layout| {
        Some(layout.reshape(&split, &graph.guards)?.permute(&[1, 0, 2]))
    })
}

fn emit<S: Simd>(
    lowering: &mut Lowering<S>,
    name: &str,
    value: Value,
    factors: Factors,
    epilogue: Option<Value>,
    arrange: impl Fn(&Layout) -> Option<Layout>,
) -> Result<()> {
    let Factors { left, left_groups, right, right_groups, .. } = &factors;
    let rows = factors.rows.coalesce();
    let depth = Some(factors.left_depth.coalesce()).filter(|depth| depth.rank() > 0).unwrap_or_else(|| axis(1, 0));
    let layout = join(&[left_groups, &rows, &depth], &left.layout.offset);
    let mut operands = vec![Operand { store: left.store, layout }];

    let layout = join(&[right_groups, &factors.right_depth.coalesce(), &factors.columns], &factors.right_offset);
    let is_fixed =
        layout.shape.iter().chain(&layout.strides).chain([&layout.offset]).all(|size| size.as_fixed().is_some());
    let packed = if lowering.graph[*right].is_constant && is_fixed {
        Some(Packed::of_constant(lowering, *right, &layout, right_groups.rank())?)
    } else {
        operands.push(Operand { store: lowering.stored(*right)?, layout });
        None
    };
    let epilogue = Epilogue::fuse(lowering, value, epilogue, arrange, &mut operands)?;
    let (group_rank, row_rank) = (left_groups.rank(), rows.rank());
    lowering.emit(
        Some(value),
        operands,
        Product { simd: lowering.simd, name: name.to_owned(), group_rank, row_rank, packed, epilogue },
    );
    Ok(())
}

/// Operands: the result `[groups, rows, columns]`, the left `[groups.., rows.., taps.., depth]`, the right
/// `[groups.., taps and depth.., columns]` unless it is packed, and the epilogue's.
struct Product<S> {
    simd: S,
    name: String,
    group_rank: usize,
    row_rank: usize,
    packed: Option<Arc<Packed>>,
    epilogue: Epilogue,
}

/// How one call's work is cut. Only the passes affect rounding, and they do not depend on the number of threads.
struct Schedule {
    rows: Split,
    panels: usize,
    taps: Split,
    depth: Split,
}

impl<S: Simd> Product<S> {
    fn taps<'a>(&self, left: &'a Strided) -> Axes<'a> {
        Axes::of(left, self.group_rank + self.row_rank..left.shape.len() - 1)
    }

    fn schedule(&self, frame: &Frame) -> Schedule {
        let ([groups, rows, columns], left) = (frame.shape(0), &frame.layouts[1]);
        let (depth, panels, threads) =
            (left.shape[left.shape.len() - 1], columns.div_ceil(S::PANEL), frame.team.size());
        let mut bands = rows.div_ceil(MOST_ROWS);
        // Threads share out whichever operand is larger, and each reads all of the other.
        let by_columns = columns * 2 > rows && (groups * panels % threads == 0 || groups * panels >= 8 * threads);
        if (bands > 1 || !by_columns) && rows >= 2 * TILE_ROWS {
            bands = bands.next_multiple_of(threads / gcd(threads, if by_columns { groups * panels } else { groups }));
        }
        Schedule {
            rows: Split::new(rows, TILE_ROWS, bands),
            panels,
            taps: Split::at_most(self.taps(left).count(), 1, (PASS_DEPTH / depth).min(PASS_TAPS)),
            depth: Split::at_most(depth, 16, PASS_DEPTH),
        }
    }

    /// Computes one panel's columns of one band of rows, whose offsets are `rows`.
    unsafe fn block(
        &self,
        frame: &Frame,
        schedule: &Schedule,
        corner: Corner,
        rows: &[isize],
        next: Option<Panel>,
        worker: usize,
    ) {
        let (layout, [_, _, columns]) = (&frame.layouts[1], frame.shape(0));
        let (depth, stride) = (layout.shape[layout.shape.len() - 1], layout.strides[layout.shape.len() - 1]);
        let start = frame.first::<f32>(1).offset(Axes::of(layout, ..self.group_rank).offset(corner.group));
        let columns = corner.column..columns.min(corner.column + S::PANEL);
        let (passes, mut table) = (schedule.taps.parts * schedule.depth.parts, [0; PASS_TAPS]);
        for pass in 0..passes {
            let (taps, steps) =
                (schedule.taps.part(pass / schedule.depth.parts), schedule.depth.part(pass % schedule.depth.parts));
            let (first, is_last) = (taps.start * depth + steps.start, pass + 1 == passes);
            let summed = first..first + taps.len() * steps.len();
            let taps = self.taps(layout).offsets(taps, &mut table);
            // SAFETY: the caller's promise; the scratch memory holds one pass of a panel.
            unsafe {
                let (panel, mut prefetch) = match &self.packed {
                    Some(packed) => {
                        let whole = packed.panel::<S>(corner.group, corner.column / S::PANEL);
                        let next = next.filter(|_| is_last).unwrap_or(whole.skip::<S>(summed.end));
                        (whole.skip::<S>(first), Prefetch::panel::<S>(next, rows.len()))
                    }
                    None => {
                        let matrix = Matrix::of(frame.first(2), &frame.layouts[2], self.group_rank, corner.group);
                        let panel = matrix.pack(self.simd, summed, columns.clone(), frame.scratch(worker));
                        (panel, Prefetch::nothing(panel))
                    }
                };
                for band in
                    chunks(0..rows.len(), if is_last && self.epilogue.has_rest() { EPILOGUE_ROWS } else { MOST_ROWS })
                {
                    let corner = Corner { row: corner.row + band.start, ..corner };
                    let whole = self.epilogue.sink(frame, corner);
                    let sums = if pass == 0 {
                        whole
                    } else {
                        Sink { addend: Some(whole.result), ..Sink::plain(whole.result) }
                    };
                    let left = Left {
                        start: start.offset(steps.start as isize * stride),
                        rows: &rows[band],
                        taps,
                        depth: steps.len(),
                        stride,
                    };
                    tile::multiply(
                        self.simd,
                        &left,
                        panel,
                        &Sink { clamp: whole.clamp.filter(|_| is_last), ..sums },
                        &mut prefetch,
                    );
                    if is_last {
                        self.epilogue.finish(self.simd, frame, corner, whole.result, left.rows.len(), columns.len());
                    }
                }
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

    fn scratch(&self, _: &[Strided]) -> usize {
        if self.packed.is_some() { 0 } else { PASS_DEPTH * S::PANEL }
    }

    fn may_overwrite(&self, operand: usize) -> bool {
        self.epilogue.may_overwrite(operand)
    }

    unsafe fn run(&self, frame: &Frame) -> Result<()> {
        let (schedule, left, [groups, rows, columns]) = (self.schedule(frame), &frame.layouts[1], frame.shape(0));
        let depth = Axes::of(left, self.group_rank + self.row_rank..).count();
        let cycles =
            groups * rows.max(TILE_ROWS) * columns.div_ceil(S::LANES) * (depth / 2 + 2 + self.epilogue.cycles());
        frame.team.share(groups * schedule.rows.parts * schedule.panels, cycles, &|tasks| {
            let (worker, mut table, mut listed) = (tasks.worker, [0; MOST_ROWS], 0..0);
            for task in tasks {
                let (band, panel) = (task / schedule.panels, task % schedule.panels);
                let (group, rows) = (band / schedule.rows.parts, schedule.rows.part(band % schedule.rows.parts));
                if listed != rows {
                    Axes::of(left, self.group_rank..self.group_rank + self.row_rank).offsets(rows.clone(), &mut table);
                    listed = rows.clone();
                }
                // After a band's last panel comes the next band's first; after the last band's, whatever was packed next.
                let wraps = panel + 1 == schedule.panels && (band + 1) % schedule.rows.parts != 0;
                let next = self.packed.as_ref().filter(|_| wraps).map(|packed| packed.panel::<S>(group, 0));
                let corner = Corner { group, row: rows.start, column: panel * S::PANEL };
                // SAFETY: the caller's promise; each task has its own block of the result.
                unsafe { self.block(frame, &schedule, corner, &table[..rows.len()], next, worker) };
            }
        });
        Ok(())
    }
}
