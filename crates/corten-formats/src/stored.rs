//! Tensors that lie in a model's file.

use std::sync::Arc;

use corten_ir::{DType, Memory, Result, Tensor};

/// The tensor that starts at `offset`. A large one stays in the file. A small one is copied, since it is read while
/// graphs are built, when the file may have changed.
pub fn tensor(dtype: DType, shape: &[usize], file: &Arc<dyn Memory>, offset: usize) -> Result<Tensor> {
    let tensor = Tensor::from_memory(dtype, shape, file.clone(), offset)?;
    if tensor.is_small() { tensor.duplicate() } else { Ok(tensor) }
}
