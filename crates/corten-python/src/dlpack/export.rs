//! Results that stay on a card.

use std::any::Any;
use std::ffi::CStr;
use std::ptr;
use std::sync::Arc;

use corten::{CudaMemory, Tensor};
use pyo3::exceptions::{PyBufferError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::{CPU, CUDA, DEFAULT_STREAM, Description, PLAIN, Plain, VERSION, VERSIONED, Versioned, code_of};
use crate::arrays::Owned;
use crate::errors::detached;

const IS_COPIED: u64 = 2;
/// The consumer sees to the order itself.
const NO_STREAM: isize = -1;
/// A thread's own default stream, which is ordered with the process's.
const THREAD_STREAM: isize = 2;

/// A result that is on an NVIDIA card. `torch.from_dlpack` and its like take it without copying.
#[pyclass(frozen, module = "corten")]
pub(crate) struct DeviceArray {
    tensor: Tensor,
    card: usize,
}

/// What a capsule points to: the consumer's part first, then what that refers to.
#[repr(C)]
struct Lent<T> {
    header: T,
    _sizes: Vec<i64>,
    _tensor: Tensor,
}

unsafe extern "C" fn release<T>(header: *mut T) {
    // SAFETY: only `capsule` hands this function out, with a header that starts such a box.
    drop(unsafe { Box::from_raw(header.cast::<Lent<T>>()) });
}

/// Releases a tensor that no consumer has taken.
unsafe extern "C" fn discard(capsule: *mut ffi::PyObject) {
    // SAFETY: while a capsule has its first name, it owns a tensor of that kind.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, PLAIN.as_ptr()) == 1 {
            release::<Plain>(ffi::PyCapsule_GetPointer(capsule, PLAIN.as_ptr()).cast());
        } else if ffi::PyCapsule_IsValid(capsule, VERSIONED.as_ptr()) == 1 {
            release::<Versioned>(ffi::PyCapsule_GetPointer(capsule, VERSIONED.as_ptr()).cast());
        }
    }
}

impl DeviceArray {
    /// Takes a tensor on a card. One that shares its bytes, as with an input, is copied.
    pub(crate) fn new(tensor: Tensor) -> corten::Result<Self> {
        let (card, _) = tensor.cuda_address().expect("the tensor is on a card");
        let array = Self { tensor, card };
        if Arc::strong_count(array.tensor.memory()) == 1 { Ok(array) } else { array.duplicate() }
    }

    fn memory(&self) -> &CudaMemory {
        (&**self.tensor.memory() as &dyn Any).downcast_ref().expect("no other memory is on a card")
    }

    fn duplicate(&self) -> corten::Result<Self> {
        let memory = Arc::new(self.memory().duplicate()?);
        Self::new(Tensor::from_memory(self.tensor.dtype(), self.tensor.shape(), memory, 0)?)
    }

    fn to_host(&self) -> corten::Result<Tensor> {
        Tensor::from_memory(self.tensor.dtype(), self.tensor.shape(), Arc::new(self.memory().to_host()?), 0)
    }
}

fn capsule<'py, T>(
    py: Python<'py>,
    tensor: Tensor,
    name: &'static CStr,
    header: impl FnOnce(Description) -> T,
) -> PyResult<Bound<'py, PyAny>> {
    let (dtype, shape) = (tensor.dtype(), tensor.shape());
    let strides = (1..=shape.len()).map(|axis| shape[axis..].iter().product());
    let sizes: Vec<i64> = shape.iter().copied().chain(strides).map(|size| size as i64).collect();
    let (device, data) = match tensor.cuda_address() {
        Some((card, address)) => ([CUDA, card as i32], address as _),
        None => ([CPU, 0], tensor.bytes().as_ptr().cast_mut().cast()),
    };
    let header = header(Description {
        data: if tensor.is_empty() { ptr::null_mut() } else { data },
        device,
        rank: shape.len() as i32,
        code: code_of(dtype).ok_or_else(|| PyBufferError::new_err(format!("{dtype} cannot pass by DLPack")))?,
        bits: 8 * dtype.size() as u8,
        lanes: 1,
        shape: sizes.as_ptr(),
        strides: sizes[shape.len()..].as_ptr(),
        byte_offset: 0,
    });
    let lent = Box::into_raw(Box::new(Lent { header, _sizes: sizes, _tensor: tensor }));
    // SAFETY: the capsule owns the box, and `discard` tells its type from the name.
    unsafe { Bound::from_owned_ptr_or_err(py, ffi::PyCapsule_New(lent.cast(), name.as_ptr(), Some(discard))) }
}

#[pymethods]
impl DeviceArray {
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.tensor.shape())
    }

    #[getter]
    fn dtype<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        py.import("corten._arrays")?.call_method1("dtype_named", (self.tensor.dtype().name(),))
    }

    /// A copy on the host.
    fn numpy<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        detached(py, || Owned::new(self.to_host()?))?.into_array(py)
    }

    fn __dlpack_device__(&self) -> (i32, usize) {
        (CUDA, self.card)
    }

    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<isize>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, usize)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let moves = dl_device.is_some_and(|device| device != self.__dlpack_device__());
        if moves && (dl_device != Some((CPU, 0)) || copy == Some(false)) {
            return Err(PyBufferError::new_err(format!(
                "the result is on cuda:{}, and can only be copied to the host",
                self.card
            )));
        }
        let stream = stream.unwrap_or(DEFAULT_STREAM);
        if stream < NO_STREAM {
            return Err(PyValueError::new_err(format!("{stream} is not a stream")));
        }
        let tensor = detached(py, || {
            if moves {
                return self.to_host();
            }
            let copied = (copy == Some(true)).then(|| self.duplicate()).transpose()?;
            let array = copied.as_ref().unwrap_or(self);
            if !(0..=THREAD_STREAM).contains(&stream) {
                array.memory().share_with_other_streams();
            }
            if stream > THREAD_STREAM {
                array.memory().wait()?;
            }
            Ok(array.tensor.clone())
        })?;
        let (context, flags) = (ptr::null_mut(), if moves || copy == Some(true) { IS_COPIED } else { 0 });
        match max_version {
            Some((1.., _)) => capsule(py, tensor, VERSIONED, |description| Versioned {
                version: VERSION,
                context,
                deleter: Some(release),
                flags,
                description,
            }),
            _ => capsule(py, tensor, PLAIN, |description| Plain { description, context, deleter: Some(release) }),
        }
    }

    fn __repr__(&self) -> String {
        format!("<corten.DeviceArray {} {:?} on cuda:{}>", self.tensor.dtype(), self.tensor.shape(), self.card)
    }
}
