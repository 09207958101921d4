//! Resizing, one axis at a time.

use std::sync::Arc;

use corten_host::Lock;
use corten_ir::{DType, Filter, Graph, Result, Sampling, Value, around, fallible};

use super::fits::contiguous_as;
use super::{Frame, Kernel};
use crate::axes::{Split, chunks};
use crate::lowering::Lowering;
use crate::ptr::Ptr;
use crate::simd::{Simd, Vector};

/// Bytes are [mixed](mixes) as floats.
pub(super) fn supports(graph: &Graph, value: Value, axes: &[Option<Sampling>]) -> bool {
    graph.dtype(value) == DType::F32 || graph.dtype(value).is_byte() && !graph[value].is_constant || !mixes(axes)
}

/// Picking the nearest element only moves it, whatever its type.
pub(crate) fn mixes(axes: &[Option<Sampling>]) -> bool {
    axes.iter().flatten().any(|axis| !matches!(axis.filter, Filter::Nearest(_)))
}

pub(super) fn lower<S: Simd>(lowering: &mut Lowering<S>, value: Value, axes: &[Option<Sampling>]) -> Result<()> {
    let graph = lowering.graph;
    let (input, dtype) = (graph[value].inputs[0], graph.dtype(value));
    let mut shape = graph.shape(input).to_vec();
    let mut source = lowering.operand_fitting(input, contiguous_as(&shape))?;
    let mut changes = Vec::from_iter(axes.iter().enumerate().filter_map(|(axis, own)| Some((axis, (*own)?))));
    // The inner axes are the slow ones, and so come while the tensor is smallest.
    if !graph.guards.less(graph.count(value), graph.count(input)) {
        changes.reverse();
    }
    let mut changes = changes.into_iter().peekable();
    while let Some((axis, sampling)) = changes.next() {
        let from = source.fitted(contiguous_as(&around(&shape, axis..=axis)));
        shape[axis] = graph.shape(value)[axis].clone();
        let planes = around(&shape, axis..=axis);
        source = match changes.peek() {
            Some(_) => lowering.temporary(dtype, &planes),
            None => lowering.target(value, contiguous_as(&planes)),
        };
        let kernel = Resize { simd: lowering.simd, sampling, size: dtype.size(), table: Lock::default() };
        lowering.emit(Some(value), vec![source.clone(), from], kernel);
    }
    Ok(())
}

#[derive(Default)]
struct Table {
    /// The numbers of inputs and outputs that it is for.
    sizes: (usize, usize),
    width: usize,
    taps: Vec<(usize, f32)>,
}

/// Operands: the result `[outer, outputs, inner]` and the input `[outer, inputs, inner]`.
struct Resize<S> {
    simd: S,
    sampling: Sampling,
    size: usize,
    /// The latest call's.
    table: Lock<Arc<Table>>,
}

impl<S: Simd> Resize<S> {
    fn table(&self, sizes: (usize, usize)) -> Result<Arc<Table>> {
        let mut table = self.table.lock();
        if table.sizes != sizes {
            let taps = self.sampling.taps(sizes.0, sizes.1)?;
            let weights = taps.weights.iter().map(|&weight| weight as f32);
            *table = Arc::new(Table {
                sizes,
                width: taps.width,
                taps: fallible::collect(taps.sources.into_iter().zip(weights))?,
            });
        }
        Ok(table.clone())
    }

    /// Writes one row of `inner` elements from the rows of `plane` that `taps` name.
    #[inline(always)]
    unsafe fn row(&self, plane: Ptr<u8>, taps: &[(usize, f32)], inner: usize, to: Ptr<u8>) {
        let (simd, floats) = (self.simd, plane.cast::<f32>());
        // SAFETY: the caller's promise.
        unsafe {
            match (taps, inner) {
                (&[(source, _)], 1) if self.size == 4 => to.copy_from(plane.add(source * 4), 4),
                (&[(source, _)], _) => to.copy_from(plane.add(source * inner * self.size), inner * self.size),
                (_, 1) => to.cast().write(taps.iter().map(|&(at, weight)| floats.add(at).read() * weight).sum::<f32>()),
                _ => {
                    for lanes in chunks(0..inner, S::LANES) {
                        let mut sum = simd.splat(0.0);
                        for &(source, weight) in taps {
                            let from = floats.add(source * inner + lanes.start);
                            sum = simd.load_first(from, lanes.len()).mul_add(simd.splat(weight), sum);
                        }
                        sum.store_first(to.cast::<f32>().add(lanes.start), lanes.len());
                    }
                }
            }
        }
    }
}

impl<S: Simd> Kernel for Resize<S> {
    fn describe(&self) -> String {
        "resize".to_owned()
    }

    unsafe fn run(&self, frame: &Frame) -> Result<()> {
        let ([outer, outputs, inner], [_, inputs, _]) = (frame.shape(0), frame.shape(1));
        let (table, width) = (self.table((inputs, outputs))?, inner * self.size);
        let (result, input) = (frame.first_byte(0, self.size), frame.first_byte(1, self.size));
        let rows = Split::at_most(outer * outputs, 1, (32 << 10) / width);
        frame.team.share(rows.parts, outer * outputs * table.width * (width / 32 + 2), &|tasks| {
            for rows in tasks.map(|task| rows.part(task)) {
                self.simd.enter(
                    #[inline(always)]
                    || {
                        let (mut plane, mut output) = (rows.start / outputs, rows.start % outputs);
                        for row in rows {
                            let taps = &table.taps[output * table.width..][..table.width];
                            // SAFETY: the taps name rows of the plane, and each row of the result belongs to one task.
                            unsafe {
                                self.row(input.add(plane * inputs * width), taps, inner, result.add(row * width))
                            };
                            (plane, output) = if output + 1 == outputs { (plane + 1, 0) } else { (plane, output + 1) };
                        }
                    },
                );
            }
        });
        Ok(())
    }
}
