//! Strided copies of any type. Views, concatenations and padding are all made of them.

use corten_compile::memory_order;
use corten_ir::{Dim, Layout, Result, Scalar, Value};

use super::blocks::{Blocks, merge_axes};
use super::{Frame, Kernel};
use crate::axes::{Axes, chunks};
use crate::lowering::Lowering;
use crate::placement;
use crate::program::Operand;
use crate::ptr::{Ptr, Rows};
use crate::simd::{Simd, Vector};

pub(crate) fn copy<S: Simd>(lowering: &mut Lowering<S>, source: Operand, target: Operand) {
    let size = lowering.dtype(&target).size();
    let mut operands = vec![target, source];
    if operands[0].layout.shape.contains(&Dim::ZERO) {
        return;
    }
    // The target is written front to back.
    let order = memory_order(lowering.graph, &operands[0].layout);
    operands.iter_mut().for_each(|operand| operand.layout = operand.layout.permute(&order));
    merge_axes(&mut operands);
    // The axis along which the source is adjacent goes next to last, so that a transposition works on blocks.
    let (rank, strides) = (operands[1].layout.rank(), &operands[1].layout.strides);
    if let Some(adjacent) = strides[..rank - 1].iter().position(|stride| stride.is(1)) {
        let mut order: Vec<usize> = (0..rank).filter(|&axis| axis != adjacent).collect();
        order.insert(rank - 2, adjacent);
        operands.iter_mut().for_each(|operand| operand.layout = operand.layout.permute(&order));
    }
    lowering.emit(None, operands, Copy { simd: lowering.simd, size });
}

/// Copies each input that is not in its place yet.
pub(super) fn lower_concat<S: Simd>(lowering: &mut Lowering<S>, whole: Value) -> Result<()> {
    let (graph, Operand { store, layout }) = (lowering.graph, lowering.room(whole));
    for (number, &part) in graph[whole].inputs.iter().enumerate() {
        let slot = Operand { store, layout: placement::slot(graph, whole, &layout, number, graph.shape(part)) };
        if lowering.claim(&slot) {
            let source = lowering.operand(part)?;
            copy(lowering, source, slot);
        }
    }
    lowering.mark_done(whole);
    Ok(())
}

pub(super) fn lower_pad<S: Simd>(lowering: &mut Lowering<S>, whole: Value, before: &[Dim], fill: Scalar) -> Result<()> {
    lower_concat(lowering, whole)?;
    let graph = lowering.graph;
    let Operand { store, layout: mut inside } = lowering.room(whole);
    for (axis, (before, len)) in before.iter().zip(graph.shape(graph[whole].inputs[0])).enumerate() {
        let band = |start: &Dim, len: Dim| {
            let mut band = Layout { offset: &inside.offset + start * &inside.strides[axis], ..inside.clone() };
            band.shape[axis] = len;
            band
        };
        for layout in [band(&Dim::ZERO, before.clone()), band(&(before + len), &inside.shape[axis] - before - len)] {
            let source = lowering.repeated(graph.dtype(whole), fill, &layout.shape)?;
            copy(lowering, source, Operand { store, layout });
        }
        inside = band(before, len.clone());
    }
    Ok(())
}

struct Copy<S> {
    simd: S,
    /// Bytes per element.
    size: usize,
}

impl<S: Simd> Kernel for Copy<S> {
    fn describe(&self) -> String {
        "copy".to_owned()
    }

    unsafe fn run(&self, frame: &Frame) -> Result<()> {
        // SAFETY: the caller's promise; each type is as long as the operands' elements.
        unsafe {
            match self.size {
                1 => self.run_as::<u8>(frame),
                2 => self.run_as::<u16>(frame),
                4 => self.run_as::<u32>(frame),
                _ => self.run_as::<u64>(frame),
            }
        }
        Ok(())
    }
}

impl<S: Simd> Copy<S> {
    unsafe fn run_as<T: std::marker::Copy>(&self, frame: &Frame) {
        let (simd, shape) = (self.simd, &frame.layouts[0].shape);
        let (blocks, outer) = (Blocks::of(shape, S::LANES, frame.team.size()), shape.len() - 2);
        let steps = |operand: usize| (frame.layouts[operand].strides[outer], frame.layouts[operand].strides[outer + 1]);
        let ((to_down, to_across), (from_down, from_across)) = (steps(0), steps(1));
        let cycles = frame.layouts[0].count() / shape[outer + 1] * (shape[outer + 1] / 4 + 8);
        frame.team.share(blocks.count, cycles, &|tasks| {
            for (plane, rows, columns) in tasks.map(|task| blocks.get(task)) {
                let start = |operand: usize| -> Ptr<T> {
                    frame.first(operand).offset(Axes::of(&frame.layouts[operand], ..outer).offset(plane))
                };
                let (to, from) = (start(0), start(1));
                let to = |row: usize, column: usize| to.offset(row as isize * to_down + column as isize * to_across);
                let from =
                    |row: usize, column: usize| from.offset(row as isize * from_down + column as isize * from_across);
                // SAFETY: blocks lie inside both operands, and no two tasks write the same block.
                unsafe {
                    match (to_across, from_across) {
                        (1, 1) => rows
                            .for_each(|row| to(row, columns.start).copy_from(from(row, columns.start), columns.len())),
                        (1, _) if from_down == 1 && to_down == 2 && columns.len() == 2 && size_of::<T>() == 4 => {
                            let planes = Rows { start: from(rows.start, 0).cast(), stride: from_across };
                            weave_two(simd, planes, to(rows.start, 0).cast(), rows.len());
                        }
                        (1, _) if from_down == 1 && to_down == 3 && columns.len() == 3 => {
                            let planes = Rows { start: from(rows.start, 0), stride: from_across };
                            weave_three(simd, planes, to(rows.start, 0).cast(), rows.len());
                        }
                        (1, 0) if size_of::<T>() == size_of::<f32>() => simd.enter(
                            #[inline(always)]
                            || {
                                for row in rows {
                                    let elements = simd.splat(from(row, 0).cast::<f32>().read());
                                    for lanes in chunks(columns.clone(), S::LANES) {
                                        elements.store_first(to(row, lanes.start).cast(), lanes.len());
                                    }
                                }
                            },
                        ),
                        (1, 0) => rows.for_each(|row| {
                            let element = from(row, 0).read();
                            columns.clone().for_each(|column| to(row, 0).add(column).write(element));
                        }),
                        (1, _) if from_down == 1 && size_of::<T>() == size_of::<f32>() => simd.enter(
                            #[inline(always)]
                            || {
                                for rows in chunks(rows, S::LANES) {
                                    for columns in chunks(columns.clone(), S::LANES) {
                                        let from =
                                            Rows { start: from(rows.start, columns.start).cast(), stride: from_across };
                                        let to = Rows { start: to(rows.start, columns.start).cast(), stride: to_down };
                                        simd.transpose(from, to, columns.len(), rows.len());
                                    }
                                }
                            },
                        ),
                        _ => rows.for_each(|row| {
                            columns.clone().for_each(|column| to(row, column).write(from(row, column).read()))
                        }),
                    }
                }
            }
        });
    }
}

/// Interleaves two planes, as a channel shuffle does.
///
/// # Safety
/// `len` elements of each plane may be read, and twice as many written.
unsafe fn weave_two<S: Simd>(simd: S, planes: Rows, to: Ptr<f32>, len: usize) {
    simd.enter(
        #[inline(always)]
        move || {
            for lanes in chunks(0..len, S::LANES) {
                let (at, count) = (lanes.start, lanes.len());
                // SAFETY: the caller's promise.
                unsafe {
                    let first = simd.load_first(planes.at(0, at), count);
                    let (low, high) = first.interleave(simd.load_first(planes.at(1, at), count));
                    low.store_first(to.add(2 * at), S::LANES.min(2 * count));
                    if 2 * count > S::LANES {
                        high.store_first(to.add(2 * at + S::LANES), 2 * count - S::LANES);
                    }
                }
            }
        },
    );
}

/// Interleaves a picture's three planes. Spelled out, the compiler turns this into a few shuffles.
///
/// # Safety
/// `len` elements of each plane may be read, and as many pixels written.
unsafe fn weave_three<S: Simd, T: std::marker::Copy>(simd: S, planes: Rows<T>, pixels: Ptr<[T; 3]>, len: usize) {
    simd.enter(
        #[inline(always)]
        move || {
            for at in 0..len {
                // SAFETY: the caller's promise.
                unsafe {
                    pixels.add(at).write([planes.at(0, at).read(), planes.at(1, at).read(), planes.at(2, at).read()])
                };
            }
        },
    );
}
