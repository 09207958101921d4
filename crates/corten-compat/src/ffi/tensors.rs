//! Types, shapes and bytes as C has them.

use std::ffi::{CString, c_void};
use std::fmt::Debug;
use std::ptr::NonNull;
use std::sync::Arc;

use corten::{DType, Extent, Memory, Port, Result, Tensor};
use corten_ir::error;

use super::c_string;

/// The element type that ONNX gives this number.
pub fn dtype(code: i32) -> Result<DType> {
    corten_formats::onnx::dtype(code.into()).map_err(|error| error.within("Corten lacks this type"))
}

/// The inverse of [`dtype`].
pub fn dtype_code(wanted: DType) -> i32 {
    // Strings and complex numbers are skipped, as their errors would cost more than a small model's run.
    let mut codes = (1..=7).chain(9..=13).chain(16..64);
    codes.find(|&code| dtype(code).is_ok_and(|dtype| dtype == wanted)).unwrap_or(0)
}

pub fn shape<T: Copy + Debug + TryInto<usize>>(sizes: &[T]) -> Result<Vec<usize>> {
    let size = |&size: &T| size.try_into().map_err(|_| error!(Input, "the shape {sizes:?} has a negative size"));
    sizes.iter().map(size).collect()
}

/// The inverse of [`shape`].
pub fn sizes(tensor: &Tensor) -> Vec<i64> {
    tensor.shape().iter().map(|&size| size as i64).collect()
}

/// Each of a port's sizes, which is -1 if it is open, and its name, which may be empty.
pub fn axes(port: &Port) -> impl Iterator<Item = (i64, CString)> {
    port.shape.iter().flatten().map(|extent| match extent {
        Extent::Fixed(size) => (*size as i64, CString::default()),
        Extent::Named(name) => (-1, c_string(name)),
        Extent::Unknown => (-1, CString::default()),
    })
}

/// Bytes that another program owns.
pub struct Borrowed(NonNull<[u8]>);

// SAFETY: the bytes belong to no thread.
unsafe impl Send for Borrowed {}
// SAFETY: the bytes are only read.
unsafe impl Sync for Borrowed {}

impl Borrowed {
    /// A null `start` has no bytes.
    ///
    /// # Safety
    /// The bytes must be valid, and not be written, for as long as anything reads the result.
    pub unsafe fn memory(start: *const c_void, len: usize) -> Arc<dyn Memory> {
        let (start, len) = NonNull::new(start.cast_mut().cast()).map_or((NonNull::dangling(), 0), |start| (start, len));
        Arc::new(Self(NonNull::slice_from_raw_parts(start, len)))
    }
}

impl Memory for Borrowed {
    fn bytes(&self) -> &[u8] {
        // SAFETY: as promised to `memory`.
        unsafe { self.0.as_ref() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_type_has_its_own_number() {
        DType::ALL.iter().for_each(|&own| assert_eq!(dtype(dtype_code(own)).unwrap(), own));
    }
}
