//! Gathers, and the integer tensors that follow from a call's sizes alone.

use std::sync::Arc;

use corten_ir::reference::resolve_index;
use corten_ir::{DType, Dim, Op, Result, Scalar, Value};

use super::fits::contiguous_as;
use super::{Frame, Kernel};
use crate::axes::Split;
use crate::lowering::Lowering;
use crate::ptr::Ptr;
use crate::simd::Simd;
use crate::table::Table;

pub(super) fn lower<S: Simd>(lowering: &mut Lowering<S>, value: Value, axis: usize) -> Result<()> {
    let graph = lowering.graph;
    let (data, indices) = (graph[value].inputs[0], graph[value].inputs[1]);
    let shape = graph.shape(data);
    let around = |middle: Dim| [shape[..axis].iter().product(), middle, shape[axis + 1..].iter().product()];
    let table = match &graph[data].op {
        Op::Constant(tensor) if axis == 0 && tensor.len() * tensor.dtype().size() >= Table::FEWEST_BYTES => {
            Some(lowering.shared.weights.get_or_prepare(graph[data].fingerprint, || Table::new(tensor.clone()))?)
        }
        _ => None,
    };
    let data = match &table {
        Some(table) => lowering.weight(table.pages.clone(), graph.dtype(data), &around(shape[axis].clone())),
        None => lowering.operand_fitting(data, contiguous_as(&around(shape[axis].clone())))?,
    };
    let picks = lowering.operand_fitting(indices, contiguous_as(&[graph.count(indices)]))?;
    let result = lowering.target(value, contiguous_as(&around(graph.count(indices))));
    lowering.emit(Some(value), vec![result, data, picks], Gather { size: graph.dtype(value).size(), table });
    Ok(())
}

/// Operands: the result `[outer, picks, inner]`, the data `[outer, choices, inner]` and the indices `[picks]`.
struct Gather {
    size: usize,
    /// Holds the data, if its rows must be loaded first.
    table: Option<Arc<Table>>,
}

impl Kernel for Gather {
    fn describe(&self) -> String {
        "gather".to_owned()
    }

    unsafe fn run(&self, frame: &Frame) -> Result<()> {
        let ([outer, picks, inner], [_, choices, _]) = (frame.shape(0), frame.shape(1));
        let (result, data, width) = (frame.first_byte(0, self.size), frame.first_byte(1, self.size), inner * self.size);
        let indices = frame.first::<i64>(2);
        // SAFETY: there are `picks` indices.
        let index = |pick: usize| unsafe { indices.add(pick).read() };
        if let Some(stray) = (0..picks).map(index).find(|index| !(-(choices as i64)..choices as i64).contains(index)) {
            resolve_index(stray, choices)?;
        }
        // The caller's array may change under us, so each index is kept inside again as it is used.
        let source = |pick: usize| {
            (index(pick).wrapping_add(if index(pick) < 0 { choices as i64 } else { 0 }) as usize).min(choices - 1)
        };
        if let Some(table) = &self.table {
            (0..picks).map(source).try_for_each(|row| table.load(row * width..(row + 1) * width))?;
        }
        let rows = Split::at_most(outer * picks, 1, (32 << 10) / width);
        frame.team.share(rows.parts, outer * picks * (width / 16 + 4), &|tasks| {
            for rows in tasks.map(|task| rows.part(task)) {
                let (mut plane, mut pick) = (rows.start / picks, rows.start % picks);
                for row in rows {
                    let (to, from) = (result.add(row * width), data.add((plane * choices + source(pick)) * width));
                    // SAFETY: the index is inside the data, and each row of the result belongs to one task.
                    unsafe { if width == 4 { to.copy_from(from, 4) } else { to.copy_from(from, width) } };
                    (plane, pick) = if pick + 1 == picks { (plane + 1, 0) } else { (plane, pick + 1) };
                }
            }
        });
        Ok(())
    }
}

pub(super) fn lower_integers<S: Simd>(lowering: &mut Lowering<S>, value: Value) -> Result<()> {
    let graph = lowering.graph;
    let sizes = if let Op::Sizes(sizes) = &graph[value].op { Some(sizes.clone()) } else { None };
    let result = lowering.target(value, contiguous_as(&[graph.count(value)]));
    lowering.emit(Some(value), vec![result], Counting { sizes, dtype: graph.dtype(value) });
    Ok(())
}

/// The given formulas, or else each element's position.
struct Counting {
    sizes: Option<Vec<Dim>>,
    dtype: DType,
}

impl Kernel for Counting {
    fn describe(&self) -> String {
        if self.sizes.is_some() { "sizes" } else { "iota" }.to_owned()
    }

    unsafe fn run(&self, frame: &Frame) -> Result<()> {
        let ([count], size, mut bytes) = (frame.shape(0), self.dtype.size(), [0; 8]);
        let Some(sizes) = &self.sizes else {
            let positions = frame.first::<i64>(0);
            // SAFETY: the result has `count` elements, and positions are `int64`.
            (0..count).for_each(|index| unsafe { positions.add(index).write(index as i64) });
            return Ok(());
        };
        for (index, formula) in sizes[..count].iter().enumerate() {
            Scalar::from(formula.evaluate(frame.symbols)).store(self.dtype, &mut bytes, 0);
            // SAFETY: the result has `count` elements of this size.
            unsafe { frame.first_byte(0, size).add(index * size).copy_from(Ptr::of(&bytes), size) };
        }
        Ok(())
    }
}
