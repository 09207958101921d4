//! The least and greatest element of a tensor in one pass, for dynamic quantisation.

use corten_host::Lock;
use corten_ir::{DType, Op, Reduction, Result, Value};

use crate::axes::{Split, chunks};
use crate::kernels::fits::contiguous_as;
use crate::kernels::{Frame, Kernel};
use crate::lowering::Lowering;
use crate::simd::{Simd, Vector};

/// Computes `value` if it is one of the two, and the graph wants the other too.
pub(super) fn lower<S: Simd>(lowering: &mut Lowering<S>, value: Value) -> Result<()> {
    let (graph, input) = (lowering.graph, lowering.graph[value].inputs[0]);
    let extreme = |wanted: Reduction| {
        let is_it = |&&user: &&Value| {
            matches!(graph[user].op, Op::Reduce { reduction, .. } if reduction == wanted) && graph.count(user).is(1)
        };
        lowering.uses.users(input).iter().find(is_it).copied().filter(|&user| !lowering.is_done(user))
    };
    let (Some(least), Some(most), DType::F32) = (extreme(Reduction::Min), extreme(Reduction::Max), graph.dtype(value))
    else {
        return Ok(());
    };
    if value == least || value == most {
        let elements = lowering.operand_fitting(input, contiguous_as(&[graph.count(input)]))?;
        let operands =
            vec![lowering.target(least, contiguous_as(&[])), lowering.target(most, contiguous_as(&[])), elements];
        lowering.emit(Some(value), operands, Range { simd: lowering.simd });
    }
    Ok(())
}

/// Operands: the least, the greatest, and the elements.
struct Range<S> {
    simd: S,
}

/// NaN if either is.
fn least(a: f32, b: f32) -> f32 {
    if a < b || a.is_nan() { a } else { b }
}

impl<S: Simd> Kernel for Range<S> {
    fn describe(&self) -> String {
        "range".to_owned()
    }

    unsafe fn run(&self, frame: &Frame) -> Result<()> {
        let (simd, [len], elements) = (self.simd, frame.shape(2), frame.first::<f32>(2));
        // The least element, and the least of their negatives.
        let (parts, found) = (Split::at_most(len, 4 * S::LANES, 8192), Lock::new([f32::INFINITY; 2]));
        frame.team.share(parts.parts, len / S::LANES * 2, &|tasks| {
            // SAFETY: the caller's promise.
            let own = simd.enter(
                #[inline(always)]
                || unsafe {
                    let (mut low, mut high) = ([simd.splat(elements.read()); 4], [simd.splat(elements.read()); 4]);
                    let mut own = [f32::INFINITY; 2];
                    for block in tasks.flat_map(|task| chunks(parts.part(task), 64 * S::LANES)) {
                        let whole = block.len() / (4 * S::LANES);
                        for at in 0..whole {
                            for vector in 0..4 {
                                let x = simd.load(elements.add(block.start + (4 * at + vector) * S::LANES));
                                (low[vector], high[vector]) = (low[vector].min_or_nan(x), high[vector].max(x));
                            }
                        }
                        for at in block.start + whole * 4 * S::LANES..block.end {
                            own = [least(own[0], elements.add(at).read()), least(own[1], -elements.add(at).read())];
                        }
                    }
                    let low = low[0].min_or_nan(low[1]).min_or_nan(low[2].min_or_nan(low[3])).to_array();
                    let high = high[0].max(high[1]).max(high[2].max(high[3])).to_array();
                    (0..S::LANES).fold(own, |own, lane| [least(own[0], low[lane]), least(own[1], -high[lane])])
                },
            );
            let mut found = found.lock();
            *found = [least(found[0], own[0]), least(found[1], own[1])];
        });
        let [low, negated] = found.into_inner();
        // SAFETY: the caller's promise.
        unsafe {
            frame.first::<f32>(0).write(low);
            frame.first::<f32>(1).write(if low.is_nan() { low } else { -negated });
        }
        Ok(())
    }
}
