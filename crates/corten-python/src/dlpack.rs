//! Tensors on a card, to and from other libraries by DLPack, without copying.

use std::any::Any;
use std::ffi::{CStr, c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use corten::{CudaMemory, DType, Memory, Tensor};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyTuple};
use pyo3::{ffi, intern};

use crate::arrays::Owned;
use crate::errors::{InputError, detached, raise};

const CUDA: i32 = 2;
/// The default stream, with which Corten's work is ordered.
const DEFAULT_STREAM: isize = 1;
const PLAIN: &CStr = c"dltensor";
const VERSIONED: &CStr = c"dltensor_versioned";

#[repr(C)]
struct Description {
    data: *mut c_void,
    device: [i32; 2],
    rank: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct Plain {
    description: Description,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Plain)>,
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Versioned)>,
    flags: u64,
    description: Description,
}

/// The functions by which a library hands its tensors over without running any Python.
#[repr(C)]
struct Exchange {
    version: [u32; 2],
    _older: *const c_void,
    _allocate: *const c_void,
    export: unsafe extern "C" fn(*mut ffi::PyObject, *mut *mut Versioned) -> c_int,
    _import: *const c_void,
    _borrow: *const c_void,
    current_stream: unsafe extern "C" fn(i32, i32, *mut isize) -> c_int,
}

fn code_of(dtype: DType) -> Option<u8> {
    match dtype {
        _ if dtype.is_narrow() => None,
        DType::Bool => Some(6),
        DType::BF16 => Some(4),
        _ if dtype.is_float() => Some(2),
        _ => Some(u8::from(*dtype.range().start() == 0)),
    }
}

/// Another library's tensor, which it keeps for us until this is dropped.
enum Borrowed {
    /// From `__dlpack__`.
    Plain(NonNull<Plain>),
    /// From an [`Exchange`].
    Versioned(NonNull<Versioned>),
}

// SAFETY: DLPack lets any thread call the deleter, and the description is only read.
unsafe impl Send for Borrowed {}
// SAFETY: as above.
unsafe impl Sync for Borrowed {}

impl Drop for Borrowed {
    fn drop(&mut self) {
        // SAFETY: the tensor was handed over to us, and this is the one call of its deleter.
        unsafe {
            match *self {
                Self::Plain(tensor) => tensor.as_ref().deleter.inspect(|delete| delete(tensor.as_ptr())).map(drop),
                Self::Versioned(tensor) => tensor.as_ref().deleter.inspect(|delete| delete(tensor.as_ptr())).map(drop),
            };
        }
    }
}

impl Borrowed {
    fn description(&self) -> &Description {
        // SAFETY: the tensor lives until it is dropped.
        unsafe {
            match self {
                Self::Plain(tensor) => &tensor.as_ref().description,
                Self::Versioned(tensor) => &tensor.as_ref().description,
            }
        }
    }

    /// The quick way, which orders no streams, and so serves only a tensor whose library is on the default one.
    fn by_exchange(value: &Bound<PyAny>) -> Option<Self> {
        let capsule = value.get_type().getattr_opt(intern!(value.py(), "__dlpack_c_exchange_api__")).ok()??;
        // SAFETY: a capsule of this name holds the table for objects of this type, and the GIL is held.
        let borrowed = (|| unsafe {
            let table = ffi::PyCapsule_GetPointer(capsule.as_ptr(), c"dlpack_exchange_api".as_ptr());
            let table = table.cast::<Exchange>().as_ref().filter(|table| table.version[0] == 1)?;
            let (mut tensor, mut stream) = (ptr::null_mut(), 0);
            ((table.export)(value.as_ptr(), &mut tensor) == 0).then_some(())?;
            let borrowed = Self::Versioned(NonNull::new(tensor)?);
            let [kind, card] = borrowed.description().device;
            (kind == CUDA && (table.current_stream)(kind, card, &mut stream) == 0 && stream <= DEFAULT_STREAM)
                .then_some(borrowed)
        })();
        // The other way will raise the same error.
        drop(PyErr::take(value.py()));
        borrowed
    }

    /// `None` unless `value` is on an NVIDIA card.
    fn take(value: &Bound<PyAny>) -> PyResult<Option<Self>> {
        let py = value.py();
        if let Some(borrowed) = Self::by_exchange(value) {
            return Ok(Some(borrowed));
        }
        let Some(device) = value.getattr_opt(intern!(py, "__dlpack_device__"))? else { return Ok(None) };
        if device.call0()?.extract::<(i32, i32)>()?.0 != CUDA {
            return Ok(None);
        }
        let stream = [(intern!(py, "stream"), DEFAULT_STREAM)].into_py_dict(py)?;
        let capsule = value.call_method(intern!(py, "__dlpack__"), (), Some(&stream))?;
        // SAFETY: a capsule of this name holds such a tensor, and renaming it makes that ours.
        unsafe {
            let tensor = NonNull::new(ffi::PyCapsule_GetPointer(capsule.as_ptr(), PLAIN.as_ptr()))
                .ok_or_else(|| PyErr::fetch(py))?;
            ffi::PyCapsule_SetName(capsule.as_ptr(), c"used_dltensor".as_ptr());
            Ok(Some(Self::Plain(tensor.cast())))
        }
    }

    /// `None` unless the elements are in row-major order.
    fn into_tensor(self) -> PyResult<Option<Tensor>> {
        let &Description { data, device: [_, card], rank, code, bits, lanes, shape, strides, byte_offset } =
            self.description();
        let is_named = |dtype: &DType| (code_of(*dtype), 8 * dtype.size(), 1) == (Some(code), bits.into(), lanes);
        let unknown = || InputError::new_err(format!("DLPack's type {code} of {bits} bits is not supported"));
        let dtype = DType::ALL.iter().copied().find(is_named).ok_or_else(unknown)?;
        // SAFETY: each pointer that is not null is to one integer for each axis.
        let list =
            |start: *const i64| (!start.is_null()).then(|| unsafe { std::slice::from_raw_parts(start, rank as usize) });
        let shape: Vec<usize> = list(shape).unwrap_or_default().iter().map(|&size| size as usize).collect();
        let (bytes, mut dense) = (Tensor::byte_len(dtype, &shape).map_err(raise)?, 1);
        for (&size, &stride) in shape.iter().zip(list(strides).unwrap_or_default()).rev() {
            if size > 1 && stride != dense && bytes > 0 {
                return Ok(None);
            }
            dense *= size as i64;
        }
        let is_on_default_stream = matches!(self, Self::Versioned(_));
        // SAFETY: the library keeps these bytes until the deleter is called.
        let memory =
            unsafe { CudaMemory::new(card as usize, data as u64 + byte_offset, bytes, is_on_default_stream, self) };
        memory.and_then(|memory| Tensor::from_memory(dtype, &shape, Arc::new(memory), 0)).map(Some).map_err(raise)
    }
}

/// The tensor for the input called `name`, if `value` is on an NVIDIA card.
pub(crate) fn to_tensor(name: &str, value: &Bound<PyAny>) -> PyResult<Option<Tensor>> {
    let import = || {
        let Some(borrowed) = Borrowed::take(value)? else { return Ok(None) };
        if let Some(tensor) = borrowed.into_tensor()? {
            return Ok(Some(tensor));
        }
        // PyTorch's word for a row-major copy, and CuPy's.
        let dense = value.call_method0(if value.hasattr("contiguous")? { "contiguous" } else { "copy" })?;
        let tensor = Borrowed::take(&dense)?.map(Borrowed::into_tensor).transpose()?.flatten();
        tensor.ok_or_else(|| InputError::new_err("its elements are not in row-major order")).map(Some)
    };
    import().map_err(|cause: PyErr| InputError::new_err(format!("input {name:?}: {}", cause.value(value.py()))))
}

/// A result that is on an NVIDIA card. `torch.from_dlpack` and its like take it without copying.
#[pyclass(frozen, module = "corten")]
pub(crate) struct DeviceArray {
    tensor: Tensor,
    card: usize,
    address: u64,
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
        let (card, address) = tensor.cuda_address().expect("the tensor is on a card");
        let array = Self { tensor, card, address };
        if Arc::strong_count(array.tensor.memory()) == 1 { Ok(array) } else { array.duplicate() }
    }

    fn memory(&self) -> &CudaMemory {
        (&**self.tensor.memory() as &dyn Any).downcast_ref().expect("no other memory is on a card")
    }

    fn duplicate(&self) -> corten::Result<Self> {
        Self::new(Tensor::from_memory(
            self.tensor.dtype(),
            self.tensor.shape(),
            Arc::new(self.memory().duplicate()?),
            0,
        )?)
    }

    fn capsule<'py, T>(
        &self,
        py: Python<'py>,
        name: &'static CStr,
        header: impl FnOnce(Description) -> T,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (dtype, shape) = (self.tensor.dtype(), self.tensor.shape());
        let strides = (1..=shape.len()).map(|axis| shape[axis..].iter().product());
        let sizes: Vec<i64> = shape.iter().copied().chain(strides).map(|size| size as i64).collect();
        let header = header(Description {
            data: self.address as _,
            device: [CUDA, self.card as i32],
            rank: shape.len() as i32,
            code: code_of(dtype).ok_or_else(|| PyBufferError::new_err(format!("{dtype} cannot pass by DLPack")))?,
            bits: 8 * dtype.size() as u8,
            lanes: 1,
            shape: sizes.as_ptr(),
            strides: sizes[shape.len()..].as_ptr(),
            byte_offset: 0,
        });
        let lent = Box::into_raw(Box::new(Lent { header, _sizes: sizes, _tensor: self.tensor.clone() }));
        // SAFETY: the capsule owns the box, and `discard` tells its type from the name.
        unsafe { Bound::from_owned_ptr_or_err(py, ffi::PyCapsule_New(lent.cast(), name.as_ptr(), Some(discard))) }
    }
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
        let bytes = || self.memory().to_host().map(|bytes| Arc::new(bytes) as Arc<dyn Memory>);
        detached(py, || Owned::new(Tensor::from_memory(self.tensor.dtype(), self.tensor.shape(), bytes()?, 0)?))?
            .into_array(py)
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
        if dl_device.is_some_and(|device| device != self.__dlpack_device__()) {
            return Err(PyBufferError::new_err("the result is on a GPU: call its numpy() for a copy on the host"));
        }
        let copied = (copy == Some(true)).then(|| detached(py, || self.duplicate())).transpose()?;
        let array = copied.as_ref().unwrap_or(self);
        if stream.is_some_and(|stream| !(0..=DEFAULT_STREAM).contains(&stream)) {
            detached(py, || array.memory().share_with_other_streams())?;
        }
        let (context, flags) = (ptr::null_mut(), if copied.is_some() { 2 } else { 0 });
        match max_version {
            Some((1.., _)) => array.capsule(py, VERSIONED, |description| Versioned {
                version: [1, 0],
                context,
                deleter: Some(release),
                flags,
                description,
            }),
            _ => array.capsule(py, PLAIN, |description| Plain { description, context, deleter: Some(release) }),
        }
    }

    fn __repr__(&self) -> String {
        format!("<corten.DeviceArray {} {:?} on cuda:{}>", self.tensor.dtype(), self.tensor.shape(), self.card)
    }
}
