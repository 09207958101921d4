//! Other libraries' tensors as inputs.

use std::ptr::{self, NonNull};
use std::sync::Arc;

use corten::{CudaMemory, DType, Memory, Tensor};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;
use pyo3::{ffi, intern};

use super::{CPU, CUDA, CUDA_MANAGED, CUDA_PINNED, DEFAULT_STREAM, PLAIN, VERSION, VERSIONED};
use super::{Description, Exchange, Plain, Versioned, code_of};
use crate::errors::{InputError, raise};

/// Another library's tensor, which it keeps for us until this is dropped.
enum Borrowed {
    Plain(NonNull<Plain>),
    Versioned(NonNull<Versioned>),
}

// SAFETY: DLPack lets any thread call the deleter, and the description is only read.
unsafe impl Send for Borrowed {}
// SAFETY: as above.
unsafe impl Sync for Borrowed {}

impl Drop for Borrowed {
    fn drop(&mut self) {
        // SAFETY: the tensor was handed over to us, and this is the one call of its deleter, which all versions have.
        unsafe {
            match *self {
                Self::Plain(tensor) => (*tensor.as_ptr()).deleter.map(|delete| delete(tensor.as_ptr())),
                Self::Versioned(tensor) => (*tensor.as_ptr()).deleter.map(|delete| delete(tensor.as_ptr())),
            };
        }
    }
}

impl Borrowed {
    fn description(&self) -> PyResult<&Description> {
        // SAFETY: the tensor lives until it is dropped, and has this layout if it has this major version.
        unsafe {
            match self {
                Self::Plain(tensor) => Ok(&tensor.as_ref().description),
                Self::Versioned(tensor) => match (*tensor.as_ptr()).version {
                    [1, _] => Ok(&tensor.as_ref().description),
                    [major, _] => Err(InputError::new_err(format!("DLPack {major} is not supported"))),
                },
            }
        }
    }

    /// The quick way, which orders no streams, and so serves only a tensor whose library is on the default one.
    fn by_exchange(value: &Bound<PyAny>) -> Option<Self> {
        let capsule = value.get_type().getattr_opt(intern!(value.py(), "__dlpack_c_exchange_api__")).ok()??;
        // SAFETY: a capsule of this name holds the table for objects of this type, and the GIL is held.
        let borrow = || unsafe {
            let table = ffi::PyCapsule_GetPointer(capsule.as_ptr(), c"dlpack_exchange_api".as_ptr());
            let table =
                NonNull::new(table.cast::<Exchange>()).filter(|table| (*table.as_ptr()).version[0] == 1)?.as_ref();
            let (mut tensor, mut stream) = (ptr::null_mut(), 0);
            ((table.export)(value.as_ptr(), &mut tensor) == 0).then_some(())?;
            let borrowed = Self::Versioned(NonNull::new(tensor)?);
            let [kind, card] = borrowed.description().ok()?.device;
            let is_known = kind == CPU || (kind == CUDA && (table.current_stream)(kind, card, &mut stream) == 0);
            (is_known && (0..=DEFAULT_STREAM).contains(&stream)).then_some(borrowed)
        };
        let borrowed = borrow();
        // The other way will raise the same error.
        drop(PyErr::take(value.py()));
        borrowed
    }

    fn by_capsule(value: &Bound<PyAny>, stream: Option<isize>) -> PyResult<Self> {
        let py = value.py();
        let options = [(intern!(py, "stream"), stream)].into_py_dict(py)?;
        let ask = || value.call_method(intern!(py, "__dlpack__"), (), Some(&options));
        options.set_item(intern!(py, "max_version"), (VERSION[0], VERSION[1]))?;
        let capsule = match ask() {
            // The library is from before DLPack had versions.
            Err(cause) if cause.is_instance_of::<PyTypeError>(py) => {
                options.del_item("max_version").and_then(|()| ask())
            }
            answer => answer,
        }?;
        // SAFETY: a capsule's name says which kind of tensor it holds, and renaming it makes that ours.
        unsafe {
            let is_versioned = ffi::PyCapsule_IsValid(capsule.as_ptr(), VERSIONED.as_ptr()) == 1;
            let (name, used) =
                if is_versioned { (VERSIONED, c"used_dltensor_versioned") } else { (PLAIN, c"used_dltensor") };
            let tensor = NonNull::new(ffi::PyCapsule_GetPointer(capsule.as_ptr(), name.as_ptr()));
            let tensor = tensor.ok_or_else(|| PyErr::fetch(py))?;
            ffi::PyCapsule_SetName(capsule.as_ptr(), used.as_ptr());
            Ok(if is_versioned { Self::Versioned(tensor.cast()) } else { Self::Plain(tensor.cast()) })
        }
    }

    /// `None` unless the elements are aligned and in row-major order. If it `is_ordered`, its library frees it in the
    /// order of the default stream.
    fn into_tensor(self, is_ordered: bool) -> PyResult<Option<Tensor>> {
        let &Description { data, device: [kind, card], rank, code, bits, lanes, shape, strides, byte_offset } =
            self.description()?;
        let is_named = |dtype: &DType| (code_of(*dtype), 8 * dtype.size(), 1) == (Some(code), bits.into(), lanes);
        let unknown = || InputError::new_err(format!("DLPack's type {code} of {lanes} × {bits} bits is not supported"));
        let dtype = DType::ALL.iter().copied().find(is_named).ok_or_else(unknown)?;
        let list = |start: *const i64| match rank {
            // SAFETY: each pointer that is not null is to one integer for each axis.
            1.. if !start.is_null() => unsafe { std::slice::from_raw_parts(start, rank as usize) },
            _ => &[],
        };
        let shape: Vec<usize> = list(shape).iter().map(|&size| size as usize).collect();
        let (len, start) =
            (Tensor::byte_len(dtype, &shape).map_err(raise)?, data.wrapping_byte_add(byte_offset as usize));
        let is_dense = |(axis, &stride): (usize, &i64)| {
            shape[axis] == 1 || stride as usize == shape[axis + 1..].iter().product::<usize>()
        };
        if len > 0 && !(list(strides).iter().enumerate().all(is_dense) && start.addr() % dtype.size() == 0) {
            return Ok(None);
        }
        let memory: Arc<dyn Memory> = match kind {
            CUDA | CUDA_MANAGED => {
                // SAFETY: the library keeps these bytes until the deleter is called.
                let memory = unsafe { CudaMemory::new(card as usize, start as u64, len, is_ordered, self) };
                Arc::new(memory.map_err(raise)?)
            }
            CPU | CUDA_PINNED => Arc::new(HostMemory { start: start.expose_provenance(), len, _owner: self }),
            _ => return Err(InputError::new_err(format!("it is on DLPack's device {kind}, which Corten cannot read"))),
        };
        Tensor::from_memory(dtype, &shape, memory, 0).map(Some).map_err(raise)
    }
}

struct HostMemory {
    start: usize,
    len: usize,
    _owner: Borrowed,
}

impl Memory for HostMemory {
    fn bytes(&self) -> &[u8] {
        match self.len {
            0 => &[],
            // SAFETY: the owner keeps these bytes. The caller must not write to them from another thread during the call.
            len => unsafe { std::slice::from_raw_parts(ptr::with_exposed_provenance(self.start), len) },
        }
    }
}

/// `None` unless `value` is dense and somewhere that Corten reads.
fn take(value: &Bound<PyAny>) -> PyResult<Option<Tensor>> {
    if let Some(borrowed) = Borrowed::by_exchange(value) {
        return borrowed.into_tensor(true);
    }
    match device_of(value)? {
        Some(CUDA | CUDA_MANAGED) => Borrowed::by_capsule(value, Some(DEFAULT_STREAM))?.into_tensor(false),
        Some(CPU | CUDA_PINNED) => Borrowed::by_capsule(value, None)?.into_tensor(false),
        _ => Ok(None),
    }
}

fn device_of(value: &Bound<PyAny>) -> PyResult<Option<i32>> {
    let ask = value.getattr_opt(intern!(value.py(), "__dlpack_device__"))?;
    ask.map(|ask| Ok(ask.call0()?.extract::<(i32, i32)>()?.0)).transpose()
}

/// The tensor for the input called `name`, unless it is for NumPy to convert `value`.
pub(crate) fn to_tensor(name: &str, value: &Bound<PyAny>) -> PyResult<Option<Tensor>> {
    let import = || {
        let taken = take(value);
        if let Ok(Some(_)) = taken {
            return taken;
        }
        let Some(device) = device_of(value)? else { return taken };
        if !matches!(device, CUDA | CUDA_MANAGED) {
            // What DLPack cannot describe, `__array__` still may. PyTorch's lacks `bfloat16`.
            return match taken {
                Ok(None) if value.hasattr("contiguous")? => take(&value.call_method0("contiguous")?),
                Err(_) if value.hasattr("__array__")? => Ok(None),
                _ => taken,
            };
        }
        // PyTorch's word for a row-major copy, and CuPy's.
        let dense =
            taken.and_then(|_| value.call_method0(if value.hasattr("contiguous")? { "contiguous" } else { "copy" }))?;
        take(&dense)?.map(Some).ok_or_else(|| InputError::new_err("its elements are not in row-major order"))
    };
    import().map_err(|cause: PyErr| InputError::new_err(format!("input {name:?}: {}", cause.value(value.py()))))
}
