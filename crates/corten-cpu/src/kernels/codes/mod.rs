//! Weights that stay in 2, 4 or 8 bits, with a scale for each block. Products with them are computed in `float32`.

mod product;
mod weights;

use corten_ir::{Dim, Graph, Layout, Op, Result, Value};

use self::product::Product;
use self::weights::Weights;
use super::epilogue::Epilogue;
use super::fits::{contiguous_as, with_adjacent_columns};
use super::{Frame, Kernel};
use crate::lowering::Lowering;
use crate::simd::Simd;

/// The constant `[columns, blocks, block]` that `matmul` multiplies by, if it is unpacked from whole words.
pub(super) fn packed_operand(graph: &Graph, matmul: Value) -> Option<Value> {
    let (root, layout) = graph.viewed(graph[matmul].inputs[1]);
    let (Op::Unpack { bits }, true) = (&graph[root].op, graph[root].is_constant) else { return None };
    let shape = graph.fixed_shape(root)?;
    let (&[columns, blocks, block], (outer, [down, across])) = (&shape[..], layout.strides.split_last_chunk()?) else {
        return None;
    };
    let is_transposed = down.is(1) && across.is((blocks * block) as i64) && outer.iter().all(|stride| stride.is(0));
    let is_whole = layout.offset.is(0) && layout.shape[layout.rank() - 1].is(columns as i64);
    (is_transposed && is_whole && (block * bits).is_multiple_of(32) && block <= product::PASS).then_some(root)
}

pub(super) fn lower_matmul<S: Simd>(
    lowering: &mut Lowering<S>,
    value: Value,
    unpacked: Value,
    epilogue: Option<Value>,
) -> Result<()> {
    let graph = lowering.graph;
    let as_rows = Epilogue::as_rows(&graph.guards);
    let left = lowering.operand_fitting(graph[value].inputs[0], |layout| with_adjacent_columns(&as_rows(layout)?))?;
    let weights =
        lowering.shared.weights.get_or_prepare(graph[unpacked].fingerprint, || Weights::pack(lowering, unpacked))?;
    let mut operands = vec![left];
    let epilogue = Epilogue::fuse(lowering, value, epilogue, as_rows, &mut operands)?;
    lowering.emit(Some(value), operands, Product { simd: lowering.simd, weights, epilogue });
    Ok(())
}

/// Unpacks at run time, as after a look-up in a quantised table.
pub(super) fn lower_unpack<S: Simd>(lowering: &mut Lowering<S>, value: Value, bits: usize) -> Result<()> {
    let graph = lowering.graph;
    let blocks = graph.count(graph[value].inputs[1]);
    let rows = |value: Value| [blocks.clone(), graph.count(value) / &blocks];
    let mut operands = Vec::new();
    for &input in &graph[value].inputs {
        let shape: [Dim; 2] = rows(input);
        operands.push(lowering.operand_fitting(input, |layout: &Layout| layout.reshape(&shape, &graph.guards))?);
    }
    operands.insert(0, lowering.target(value, contiguous_as(&rows(value))));
    lowering.emit(Some(value), operands, Unpack { bits });
    Ok(())
}

/// Operands: the result `[blocks, codes]`, the bytes `[blocks, bytes]`, and the scales and zero points `[blocks, 1]`.
struct Unpack {
    bits: usize,
}

impl Kernel for Unpack {
    fn describe(&self) -> String {
        "unpack".to_owned()
    }

    unsafe fn run(&self, frame: &Frame) -> Result<()> {
        let ([blocks, len], [down, across], bits) = (frame.shape(0), frame.strides(1), self.bits);
        for block in 0..blocks {
            // SAFETY: the caller's promise; these are the block's elements.
            unsafe {
                let (scale, zero_point) = (frame.rows(2).at(block, 0).read(), frame.rows(3).at(block, 0).read());
                for at in 0..len {
                    let byte =
                        frame.first::<u8>(1).offset(block as isize * down + (at * bits / 8) as isize * across).read();
                    let code = u32::from(byte) >> (at * bits % 8) & ((1 << bits) - 1);
                    frame.rows(0).at(block, at).write((code as f32 - zero_point) * scale);
                }
            }
        }
        Ok(())
    }
}
