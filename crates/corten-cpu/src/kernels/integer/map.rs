//! A map of small integers as a step of its own.

use corten_ir::{DType, Expr, Result};

use super::elementwise::{Elementwise, is_small_integer};
use crate::kernels::blocks::Blocks;
use crate::kernels::map::{MOST_INPUTS, Plane};
use crate::kernels::{Frame, Kernel};
use crate::lowering::Lowering;
use crate::program::Operand;
use crate::simd::Simd;
use crate::simd::integers::IntegerSet;

/// The kernel for a map whose operands, the result first, have had their axes merged.
pub(in crate::kernels) fn lower<S: Simd>(
    lowering: &Lowering<S>,
    expr: &Expr,
    operands: &[Operand],
) -> Option<impl Kernel + use<S>> {
    let dtypes = Vec::from_iter(operands.iter().map(|operand| lowering.dtype(operand)));
    if !dtypes.iter().copied().any(is_small_integer) || operands.len() > MOST_INPUTS {
        return None;
    }
    let inputs = Vec::from_iter(dtypes.iter().zip(operands).skip(1).map(|(&dtype, operand)| (dtype, &operand.layout)));
    let map = Elementwise::compile(expr, &inputs)?;
    Some(Map {
        set: super::set_of(lowering),
        description: format!("integer {} ({})", map.name(), expr.summary()),
        map,
        dtypes,
    })
}

/// Operands: the result and the inputs, all of one shape.
struct Map {
    set: IntegerSet,
    map: Elementwise,
    dtypes: Vec<DType>,
    description: String,
}

impl Kernel for Map {
    fn describe(&self) -> String {
        self.description.clone()
    }

    fn may_overwrite(&self, _: usize) -> bool {
        true
    }

    unsafe fn run(&self, frame: &Frame) -> Result<()> {
        let shape = &frame.layouts[0].shape;
        let blocks = Blocks::of(shape, 8, frame.team.size());
        frame.team.share(blocks.count, frame.layouts[0].count() / self.set.lanes() * self.map.cycles(), &|tasks| {
            for (index, rows, columns) in tasks.map(|task| blocks.get(task)) {
                let plane = |operand: usize| {
                    Plane::of_operand(frame, operand, self.dtypes[operand], index).from(rows.start, columns.start)
                };
                let mut planes = [plane(0); MOST_INPUTS];
                (1..self.dtypes.len()).for_each(|operand| planes[operand] = plane(operand));
                // SAFETY: the block lies inside every operand, and no other task writes it.
                unsafe { self.map.run(self.set, &planes[1..self.dtypes.len()], planes[0], rows.len(), columns.len()) };
            }
        });
        Ok(())
    }
}
