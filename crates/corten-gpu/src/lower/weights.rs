//! Brings constants to the device, in the order and type in which kernels read them.

use corten_ir::{Buffer, DType, Layout, Result, Tensor, Value, reference};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::{Held, Lowering, storable};
use crate::step::Slot;
use crate::templates::product::{GROUP, PACKED_DEPTH, interleave, packed_len};

#[derive(Clone, Copy, Hash)]
pub enum Packing {
    Dense,
    /// For tensor cores, from `[columns, depth..]`.
    Swizzled,
}

impl Lowering<'_> {
    /// The constant `root`, read through `layout` and then packed.
    pub(super) fn pack(&mut self, root: Value, layout: &Layout, dtype: DType, packing: Packing) -> Result<Held> {
        let (graph, pool, view) = (self.graph, &self.gpu.pool, layout.evaluate(&[]));
        let weights = self.jobs.promise((graph[root].fingerprint, layout, dtype, packing), || {
            let tensor = graph.fold(root)?;
            Ok(move || {
                let ordered = narrowed(reference::view(&tensor, &view)?, dtype)?;
                let swizzled = matches!(packing, Packing::Swizzled).then(|| swizzled(ordered.bytes(), view.shape[0]));
                let swizzled = swizzled.transpose()?;
                let bytes = swizzled.as_deref().unwrap_or(ordered.bytes());
                let buffer = pool.upload(bytes)?;
                tensor.release();
                Ok((buffer, bytes.len()))
            })
        })?;
        Ok(Held { slot: self.slot(Slot::Weights(weights)), dtype: storable(dtype) })
    }
}

/// Floats in 16 bits, if that is asked for. A finite one stays finite.
fn narrowed(tensor: Tensor, dtype: DType) -> Result<Tensor> {
    fn narrow<T: bytemuck::Pod>(floats: &[f32], largest: f32, bytes: &mut [u8])
    where
        [T]: HalfFloatSliceExt,
    {
        let mut bounded = [0.0; 1024];
        for (floats, halves) in
            floats.chunks(bounded.len()).zip(bytemuck::cast_slice_mut::<u8, T>(bytes).chunks_mut(bounded.len()))
        {
            bounded
                .iter_mut()
                .zip(floats)
                .for_each(|(to, &x)| *to = if x.is_finite() { x.clamp(-largest, largest) } else { x });
            halves.convert_from_f32_slice(&bounded[..floats.len()]);
        }
    }
    if tensor.dtype() != DType::F32 || dtype == DType::F32 {
        return Ok(tensor);
    }
    Tensor::filled(dtype, tensor.shape(), |bytes| {
        let narrow = if dtype == DType::F16 { narrow::<f16> } else { narrow::<bf16> };
        narrow(&tensor.values()?, dtype.largest() as f32, bytes);
        Ok(())
    })
}

fn swizzled(halves: &[u8], columns: usize) -> Result<Buffer> {
    const CHUNK_BYTES: usize = 16;
    const ROW_BYTES: usize = 2 * PACKED_DEPTH;
    let (column_bytes, rows) = (halves.len() / columns, columns.next_multiple_of(GROUP));
    let mut packed =
        Buffer::zeroed(2 * packed_len(&columns.into(), &(column_bytes / 2).into()).evaluate(&[]) as usize)?;
    for (row, column) in halves.chunks(column_bytes).enumerate().map(|(number, column)| (interleave(number), column)) {
        for (number, chunk) in column.chunks(CHUNK_BYTES).enumerate() {
            let start = (number / 8 * rows + row) * ROW_BYTES + ((number ^ row) % 8) * CHUNK_BYTES;
            packed[start..][..chunk.len()].copy_from_slice(chunk);
        }
    }
    Ok(packed)
}
