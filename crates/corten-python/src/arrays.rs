//! NumPy arrays as tensors and back, without copying.

use std::ptr::{self, NonNull};
use std::sync::Arc;

use corten::{Buffer, DType, Item, Memory, Port, Tensor};
use numpy::npyffi::{NPY_ARRAY_WRITEABLE, NpyTypes, PY_ARRAY_API, get_type_object, npy_intp};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyList, PyTuple};

use crate::errors::{InputError, UnsupportedError, raise};

/// NumPy's object for each of `DType::ALL`, once it has been needed.
static DESCRIPTORS: [PyOnceLock<Py<PyArrayDescr>>; DType::ALL.len()] = [const { PyOnceLock::new() }; _];

fn descriptor(py: Python<'_>, dtype: DType) -> PyResult<&Bound<'_, PyArrayDescr>> {
    let by_name = || -> PyResult<_> {
        if let Ok(own) = PyArrayDescr::new(py, dtype.name()) {
            return Ok(own.unbind());
        }
        let found = py.import("corten._arrays")?.call_method1("dtype_named", (dtype.name(),))?;
        Ok(found.cast_into::<PyArrayDescr>()?.unbind())
    };
    Ok(DESCRIPTORS[dtype as usize].get_or_try_init(py, by_name)?.bind(py))
}

/// What `value` gives the input called `name`.
pub(crate) fn to_item(name: &str, value: &Bound<PyAny>, ports: &[Port]) -> PyResult<Item<Tensor>> {
    let port = || ports.iter().find(|port| port.name == name);
    if value.is_none() && port().is_some_and(|port| port.is_optional) {
        return Ok(Item::Absent);
    }
    let is_list = value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>();
    if is_list && port().is_some_and(|port| port.is_sequence) {
        let tensors = value.try_iter()?.map(|element| to_tensor(name, &element?, ports));
        return tensors.collect::<PyResult<_>>().map(Item::Sequence);
    }
    to_tensor(name, value, ports).map(Item::Tensor)
}

/// The tensor for the input called `name`. It points into `value` if that is a dense array.
pub(crate) fn to_tensor(name: &str, value: &Bound<PyAny>, ports: &[Port]) -> PyResult<Tensor> {
    static DENSE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    if let Some(tensor) = value.cast().ok().and_then(borrow) {
        return tensor;
    }
    let (py, port) = (value.py(), ports.iter().find(|port| port.name == name));
    // A first call would otherwise spend a millisecond on the slow paths, only to learn the usual type.
    if port.is_some_and(|port| descriptor(py, port.dtype).is_ok())
        && let Some(tensor) = value.cast().ok().and_then(borrow)
    {
        return tensor;
    }
    if !value.is_instance_of::<PyUntypedArray>()
        && let Some(tensor) = crate::dlpack::to_tensor(name, value)?
    {
        return Ok(tensor);
    }
    let wanted = port.map(|port| port.dtype.name());
    let dense = DENSE.import(py, "corten._arrays", "dense")?.call1((name, value, wanted))?;
    let array = dense.cast::<PyUntypedArray>()?;
    if let Some(tensor) = borrow(array) {
        return tensor;
    }
    let found = array.dtype();
    match DType::from_name(found.getattr("name")?.extract()?) {
        Some(dtype) => borrow(array.call_method1("view", (descriptor(py, dtype)?,))?.cast()?),
        None => None,
    }
    .unwrap_or_else(|| {
        let expected = port.map_or("an array of numbers".to_owned(), Port::to_string);
        Err(InputError::new_err(format!("input {name:?}: expected {expected}, got {found} {:?}", array.shape())))
    })
}

/// `None` unless the array is dense and its type is one of the `DESCRIPTORS`, which makes it native-endian too.
fn borrow(array: &Bound<PyUntypedArray>) -> Option<PyResult<Tensor>> {
    let (py, found) = (array.py(), array.dtype());
    let index = DESCRIPTORS.iter().position(|known| known.get(py).is_some_and(|known| found.is(known)))?;
    let dtype = DType::ALL[index];
    (array.is_c_contiguous() && array.is_aligned()).then(|| {
        // SAFETY: the pointer is to a live array object.
        let data = unsafe { (*array.as_array_ptr()).fields.data };
        let start = NonNull::new(data.cast()).unwrap_or(NonNull::dangling());
        let bytes = NonNull::slice_from_raw_parts(start, array.len() * dtype.size());
        let memory = Arc::new(ArrayMemory { bytes, _array: array.clone().unbind() });
        Tensor::from_memory(dtype, array.shape(), memory, 0).map_err(raise)
    })
}

/// A caller's array, kept alive for as long as a tensor points into it.
struct ArrayMemory {
    bytes: NonNull<[u8]>,
    _array: Py<PyUntypedArray>,
}

// SAFETY: the bytes belong to no thread, and `Py` may be dropped on any.
unsafe impl Send for ArrayMemory {}
// SAFETY: the bytes are only read.
unsafe impl Sync for ArrayMemory {}

impl Memory for ArrayMemory {
    fn bytes(&self) -> &[u8] {
        // SAFETY: these are a dense array's elements, which NumPy neither frees nor moves while it is referred to. As
        // with NumPy's own functions, the caller must not write to them from another thread during the call.
        unsafe { self.bytes.as_ref() }
    }
}

/// A result that shares its bytes with nothing, and so can be handed over for writing.
pub(crate) struct Owned {
    dtype: DType,
    shape: Vec<npy_intp>,
    buffer: Buffer,
}

/// The `base` of a result, which frees its bytes.
#[pyclass(frozen, module = "corten._core")]
struct Allocation {
    _buffer: Buffer,
}

impl Owned {
    pub(crate) fn new(tensor: Tensor) -> corten::Result<Self> {
        let shape = tensor.shape().iter().map(|&size| size as npy_intp).collect();
        Ok(Self { dtype: tensor.dtype(), shape, buffer: tensor.into_buffer()? })
    }

    pub(crate) fn into_array(mut self, py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        let (descriptor, data) = (descriptor(py, self.dtype)?.clone(), self.buffer.as_mut_ptr());
        let base = Bound::new(py, Allocation { _buffer: self.buffer })?;
        // SAFETY: `data` holds the elements of this type and shape, in the row-major order that null strides stand
        // for. It lives as long as `base`, which the array keeps. Each call takes over the reference that it is given.
        unsafe {
            let array = PY_ARRAY_API.PyArray_NewFromDescr(
                py,
                get_type_object(py, NpyTypes::PyArray_Type),
                descriptor.into_dtype_ptr(),
                self.shape.len() as _,
                self.shape.as_mut_ptr(),
                ptr::null_mut(),
                data.cast(),
                NPY_ARRAY_WRITEABLE,
                ptr::null_mut(),
            );
            let array = Bound::from_owned_ptr_or_err(py, array)
                .map_err(|cause| UnsupportedError::new_err(format!("NumPy cannot hold a result: {cause}")))?;
            match PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_ptr().cast(), base.into_ptr()) {
                0 => Ok(array),
                _ => Err(PyErr::fetch(py)),
            }
        }
    }
}
