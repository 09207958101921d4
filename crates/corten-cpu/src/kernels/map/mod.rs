//! Elementwise maps. Those on `float32` run on a vector interpreter; the rest, which are mostly masks and indices,
//! on a plainer one.

mod activation;
mod code;
mod general;
mod interpreter;

use corten_ir::{DType, Expr, Layout, Result, Value};

pub(super) use self::code::{Code, MOST_INPUTS};
pub(super) use self::interpreter::Plane;
use super::blocks::{Blocks, merge_axes};
use super::{Frame, Kernel};
use crate::lowering::Lowering;
use crate::ptr::Rows;
use crate::simd::Simd;

pub(super) fn lower<S: Simd>(lowering: &mut Lowering<S>, value: Value, expr: &Expr) -> Result<()> {
    let inputs = lowering.graph[value].inputs.iter().map(|&input| lowering.operand(input));
    let mut operands = inputs.collect::<Result<Vec<_>>>()?;
    let adjacent =
        |layout: &Layout| layout.coalesce().strides.last().is_none_or(|stride| stride.is(1)).then(|| layout.clone());
    operands.insert(0, lowering.target(value, adjacent));
    merge_axes(&mut operands);
    if let Some(kernel) = super::integer::lower_map(lowering, expr, &operands) {
        lowering.emit(Some(value), operands, kernel);
        return Ok(());
    }
    let dtypes = operands.iter().map(|operand| lowering.dtype(operand)).collect();
    lowering.emit(
        Some(value),
        operands,
        Map { simd: lowering.simd, code: Code::compile(expr), expr: expr.clone(), dtypes },
    );
    Ok(())
}

/// Operands: the result and the inputs, all of one shape.
struct Map<S> {
    simd: S,
    code: Option<Code>,
    expr: Expr,
    dtypes: Vec<DType>,
}

impl<S: Simd> Kernel for Map<S> {
    fn describe(&self) -> String {
        format!("{}map ({})", if self.code.is_some() { "" } else { "scalar " }, self.expr.summary())
    }

    fn may_overwrite(&self, _: usize) -> bool {
        true
    }

    unsafe fn run(&self, frame: &Frame) -> Result<()> {
        let shape = &frame.layouts[0].shape;
        let blocks = Blocks::of(shape, interpreter::BLOCK, frame.team.size());
        let cycles = self.code.as_ref().map_or(2 * S::LANES * self.expr.terms().len(), Code::cycles);
        frame.team.share(blocks.count, frame.layouts[0].count().div_ceil(S::LANES) * cycles, &|tasks| {
            for (index, rows, columns) in tasks.map(|task| blocks.get(task)) {
                let plane = |operand: usize| {
                    Plane::of_operand(frame, operand, self.dtypes[operand], index).from(rows.start, columns.start)
                };
                // SAFETY: the block lies inside every operand, and no other task writes it.
                unsafe {
                    match &self.code {
                        Some(code) => {
                            let result = Rows { start: plane(0).start.cast(), stride: plane(0).down };
                            code.run(self.simd, |input| plane(input + 1), result, rows.len(), columns.len());
                        }
                        None => self.simd.enter(
                            #[inline(always)]
                            || general::run(&self.expr, plane, rows.len(), columns.len()),
                        ),
                    }
                }
            }
        });
        Ok(())
    }
}
