//! Sums and means of bytes over the pixels of an image, with no `float32` copy of it.

use corten_ir::{DType, Dim, Graph, Layout, Op, Reduction, Result, Term, Value, around};

use crate::axes::chunks;
use crate::kernels::fits::{contiguous_as, with_adjacent_columns};
use crate::kernels::{Frame, Kernel};
use crate::lowering::Lowering;
use crate::ptr::{Ptr, Rows};
use crate::simd::integers::{IntegerSet, Integers, with_integers};
use crate::simd::{Simd, Vector};

/// `int32` holds the sum of this many bytes.
const MOST_ROWS: i64 = 1 << 23;

/// The bytes that `value` sums as `float32`, and their shape as `[outer, summed, inner]`, if it is this kernel's.
pub(super) fn summed_bytes(graph: &Graph, value: Value) -> Option<(Value, [Dim; 3])> {
    let Op::Reduce { reduction: Reduction::Sum | Reduction::Mean, axes } = &graph[value].op else { return None };
    let cast = &graph[graph[value].inputs[0]];
    let Op::Map(expr) = &cast.op else { return None };
    let is_cast = matches!(expr.terms(), [(Term::Input(_), from), (Term::Cast(_), DType::F32)] if from.is_byte());
    let sizes = around(&cast.ty.shape, axes[0]..=axes[axes.len() - 1]);
    (is_cast && !sizes[2].is(1) && graph.guards.less(&sizes[1], MOST_ROWS)).then(|| (cast.inputs[0], sizes))
}

pub(super) fn lower<S: Simd>(
    lowering: &mut Lowering<S>,
    value: Value,
    (bytes, sizes): (Value, [Dim; 3]),
) -> Result<()> {
    let graph = lowering.graph;
    let input = lowering
        .operand_fitting(bytes, |layout: &Layout| with_adjacent_columns(&layout.reshape(&sizes, &graph.guards)?))?;
    let result = lowering.target(value, contiguous_as(&[sizes[0].clone(), sizes[2].clone()]));
    let is_mean = matches!(graph[value].op, Op::Reduce { reduction: Reduction::Mean, .. });
    lowering.emit(
        Some(value),
        vec![result, input],
        Sum { set: super::set_of(lowering), flip: super::flip(graph.dtype(bytes)), is_mean },
    );
    Ok(())
}

/// Operands: the result `[outer, inner]` and the bytes `[outer, summed, inner]`.
struct Sum {
    set: IntegerSet,
    flip: u8,
    is_mean: bool,
}

impl Sum {
    /// Sums some rows of at most one register each.
    unsafe fn columns<I: Integers>(&self, ints: I, from: Rows<u8>, [rows, columns]: [usize; 2], to: Ptr<f32>) {
        // SAFETY: the caller's promise.
        ints.enter(
            #[inline(always)]
            move || unsafe {
                let mut sums = [ints.splat(-i32::from(self.flip) * rows as i32); 4];
                for row in 0..rows {
                    let lanes =
                        ints.unpack(ints.xor(ints.load_first(from.at(row, 0), columns), ints.splat_byte(self.flip)));
                    for (sums, lanes) in sums.iter_mut().zip(lanes) {
                        *sums = ints.add(*sums, lanes);
                    }
                }
                let divisor = ints.floats().splat(if self.is_mean { rows as f32 } else { 1.0 });
                for (lanes, sums) in chunks(0..columns, I::LANES).zip(sums) {
                    (ints.to_floats(sums) / divisor).store_first(to.add(lanes.start), lanes.len());
                }
            },
        );
    }
}

impl Kernel for Sum {
    fn describe(&self) -> String {
        if self.is_mean { "integer mean" } else { "integer total" }.to_owned()
    }

    unsafe fn run(&self, frame: &Frame) -> Result<()> {
        let ([outer, rows, inner], [per_plane, stride], wide) =
            (frame.shape(1), frame.strides(1), 4 * self.set.lanes());
        let parts = inner.div_ceil(wide);
        frame.team.share(outer * parts, outer * rows * parts * 4, &|tasks| {
            for (plane, first) in tasks.map(|task| (task / parts, task % parts * wide)) {
                let from = Rows { start: frame.first::<u8>(1).offset(plane as isize * per_plane).add(first), stride };
                let (size, to) = ([rows, wide.min(inner - first)], frame.first::<f32>(0).add(plane * inner + first));
                // SAFETY: the caller's promise; each task has its own part of the result.
                unsafe { with_integers!(self.set, |ints| self.columns(ints, from, size, to)) };
            }
        });
        Ok(())
    }
}
