//! The descriptors by which Hopper's copy engine reads tensors.

use corten_ir::Result;
use cudarc::driver::sys::{self, CUtensorMap};

use super::driver::output;
use crate::lang::nvidia::TensorMap;

/// For a tensor of halves in the memory that begins at `start`.
pub fn encode(start: u64, map: &TensorMap<usize>, driver_version: i32) -> Result<CUtensorMap> {
    let (start, rank) = ((start + 2 * map.offset as u64) as *mut _, map.shape.len() as u32);
    let shape: Vec<u64> = map.shape.iter().map(|&size| size as u64).collect();
    let strides: Vec<u64> = map.strides.iter().map(|&stride| (stride as u64).wrapping_mul(2)).collect();
    let (lower, upper): (Vec<i32>, Vec<i32>) = map.window.iter().map(|&(lower, upper, _)| (lower, upper)).unzip();
    let (mut steps, extent) = ([1; 5], [64, map.rows as u32, 1]);
    steps[1..].iter_mut().zip(&map.window).for_each(|(step, window)| *step = window.2);
    let dtype = sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16;
    let interleave = sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE;
    let swizzle = sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B;
    let promotion = sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
    let fill = sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
    let (sizes, pitches, steps, sides) = (shape.as_ptr(), strides.as_ptr(), steps.as_ptr(), extent.as_ptr());
    // SAFETY: matrices have up to three axes and images up to five, so each array is as long as the rank implies.
    let mut encoded = output(CUtensorMap { opaque: [0; 16] }, |to| unsafe {
        if map.window.is_empty() {
            return sys::cuTensorMapEncodeTiled(
                to, dtype, rank, start, sizes, pitches, sides, steps, interleave, swizzle, promotion, fill,
            );
        }
        let (lower, upper, [channels, pixels, _]) = (lower.as_ptr(), upper.as_ptr(), extent);
        sys::cuTensorMapEncodeIm2col(
            to, dtype, rank, start, sizes, pitches, lower, upper, channels, pixels, steps, interleave, swizzle,
            promotion, fill,
        )
    })?;
    // Drivers up to 13.1 set a flag that is wrong for tensors under 128 KiB; NVIDIA's own libraries clear it too.
    let bytes = 2 * shape[0] + shape[1..].iter().zip(&strides).map(|(size, stride)| (size - 1) * stride).sum::<u64>();
    if driver_version <= 13_010 && bytes < 128 << 10 {
        encoded.opaque[1] &= !(1 << 21);
    }
    Ok(encoded)
}
