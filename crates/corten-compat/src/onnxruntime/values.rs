//! `OrtValue`: tensors that the caller may write to, and sequences of them.

use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use corten::{Buffer, DType, Item, Memory, Result, Tensor};
use corten_ir::{bail, ensure, error};

use super::memory::{Allocator, HOST, Place};
use super::types::{TensorType, Type, dtype, dtype_code};
use super::{Status, release, status};
use crate::ffi::{self, Array, Count, In, Out};

pub type Value = Item<Arc<Dense>>;

pub struct Dense {
    dtype: DType,
    sizes: Vec<i64>,
    bytes: NonNull<[u8]>,
    owner: Owner,
}

enum Owner {
    Corten {
        _buffer: Buffer,
    },
    Caller,
    /// The caller's, until it is given back to this.
    Deleter(*const Allocator),
}

// SAFETY: the bytes belong to no thread, and an allocator may be called from any.
unsafe impl Send for Dense {}
// SAFETY: the API leaves it to the caller not to write a value while another thread uses it.
unsafe impl Sync for Dense {}

impl Drop for Dense {
    fn drop(&mut self) {
        if let Owner::Deleter(deleter) = self.owner {
            // SAFETY: a deleter must outlive its values, and this is the one call for these bytes.
            unsafe { (*deleter).free(self.start()) };
        }
    }
}

impl Memory for Dense {
    fn bytes(&self) -> &[u8] {
        // SAFETY: they are the buffer's, or the caller has promised them for the value's life.
        unsafe { self.bytes.as_ref() }
    }
}

/// Narrower elements share bytes in this API, and do not in Corten.
fn whole_bytes(dtype: DType) -> Result<DType> {
    ensure!(dtype.bits() >= 8, Unsupported, "inputs and outputs of {dtype} are not supported");
    Ok(dtype)
}

/// The type, and the bytes that a tensor of it takes.
fn measure(code: c_int, sizes: &[i64]) -> Result<(DType, usize)> {
    let dtype = whole_bytes(dtype(code)?)?;
    Ok((dtype, Tensor::byte_len(dtype, &ffi::shape(sizes)?)?))
}

impl Dense {
    fn owning(dtype: DType, sizes: Vec<i64>, mut buffer: Buffer) -> Arc<Self> {
        Arc::new(Self { dtype, sizes, bytes: NonNull::from(&mut *buffer), owner: Owner::Corten { _buffer: buffer } })
    }

    fn lent(code: c_int, sizes: &[i64], (start, len): (*mut c_void, usize), owner: Owner) -> Result<Value> {
        let (dtype, needed) = measure(code, sizes)?;
        let held = if start.is_null() { 0 } else { len };
        ensure!(held >= needed, Input, "{dtype} {sizes:?} needs {needed} bytes, but has {held}");
        let bytes = NonNull::slice_from_raw_parts(NonNull::new(start.cast()).unwrap_or(NonNull::dangling()), needed);
        Ok(Value::Tensor(Arc::new(Self { dtype, sizes: sizes.to_vec(), bytes, owner })))
    }

    /// It shares no bytes with anything else.
    pub fn from_tensor(tensor: Tensor) -> Result<Arc<Self>> {
        Ok(Self::owning(whole_bytes(tensor.dtype())?, ffi::sizes(&tensor), tensor.into_buffer()?))
    }

    pub fn into_tensor(self: Arc<Self>) -> Result<Tensor> {
        Tensor::from_memory(self.dtype, &ffi::shape(&self.sizes)?, self, 0)
    }

    pub fn overwrite(&self, result: &Self) -> Result<()> {
        let (Self { dtype, sizes, .. }, Self { dtype: given, sizes: room, .. }) = (result, self);
        ensure!((dtype, sizes) == (given, room), Input, "it is {dtype} {sizes:?}, but its value is {given} {room:?}");
        // SAFETY: both have the same length, and the caller offered this value to be written.
        unsafe { self.bytes.cast::<u8>().copy_from(result.bytes.cast(), self.bytes.len()) };
        Ok(())
    }

    fn start(&self) -> *mut c_void {
        self.bytes.as_ptr().cast()
    }

    fn ty(&self) -> TensorType {
        TensorType::new(dtype_code(self.dtype), &self.sizes)
    }
}

fn dense(value: &In<Value>) -> Result<&Arc<Dense>> {
    if let Item::Tensor(dense) = value.get()? { Ok(dense) } else { bail!(Input, "the value is not a tensor") }
}

fn sequence(value: &In<Value>) -> Result<&[Arc<Dense>]> {
    if let Item::Sequence(all) = value.get()? { Ok(all) } else { bail!(Input, "the value is not a sequence") }
}

fn type_of(value: &Value) -> Type {
    let first = Type::Tensor(value.tensors().first().map(|dense| dense.ty()).unwrap_or_default());
    match value {
        Item::Tensor(_) => first,
        Item::Sequence(_) => Type::Sequence(first.into()),
        Item::Absent => Type::Optional(first.into()),
    }
}

extern "C" fn CreateTensorAsOrtValue(
    allocator: In<Allocator>,
    sizes: Array<i64>,
    rank: Count,
    code: c_int,
    out: Out<Option<Box<Value>>>,
) -> Status {
    let make = || {
        allocator.get()?.place()?.check_is_host()?;
        let (dtype, len) = measure(code, sizes.get(rank)?)?;
        Ok(Dense::owning(dtype, sizes.get(rank)?.to_vec(), Buffer::zeroed(len)?).into())
    };
    status(|| out.give(make))
}

extern "C" fn CreateTensorWithDataAsOrtValue(
    place: In<Place>,
    start: *mut c_void,
    len: usize,
    sizes: Array<i64>,
    rank: Count,
    code: c_int,
    out: Out<Option<Box<Value>>>,
) -> Status {
    let make = || {
        place.get()?.check_is_host()?;
        Dense::lent(code, sizes.get(rank)?, (start, len), Owner::Caller)
    };
    status(|| out.give(make))
}

extern "C" fn CreateTensorWithDataAndDeleterAsOrtValue(
    deleter: In<Allocator>,
    start: *mut c_void,
    len: usize,
    sizes: Array<i64>,
    rank: Count,
    code: c_int,
    out: Out<Option<Box<Value>>>,
) -> Status {
    let make = || {
        deleter.get()?.place()?.check_is_host()?;
        Dense::lent(code, sizes.get(rank)?, (start, len), Owner::Deleter(deleter.get()?))
    };
    status(|| out.give(make))
}

extern "C" fn IsTensor(value: In<Value>, out: Out<c_int>) -> Status {
    status(|| out.set(matches!(value.get()?, Item::Tensor(_)).into()))
}

extern "C" fn IsSparseTensor(_value: In<Value>, out: Out<c_int>) -> Status {
    status(|| out.set(0))
}

extern "C" fn HasValue(value: In<Value>, out: Out<c_int>) -> Status {
    status(|| out.set((!matches!(value.get()?, Item::Absent)).into()))
}

extern "C" fn GetTensorData(value: In<Value>, out: Out<*mut c_void>) -> Status {
    status(|| out.set(dense(&value)?.start()))
}

extern "C" fn GetTensorSizeInBytes(value: In<Value>, out: Out<usize>) -> Status {
    status(|| out.set(dense(&value)?.bytes.len()))
}

extern "C" fn TensorAt(value: In<Value>, position: Array<i64>, rank: Count, out: Out<*mut c_void>) -> Status {
    status(|| {
        let (dense, position) = (dense(&value)?, position.get(rank)?);
        let (sizes, axes) = (&dense.sizes, position.iter().zip(&dense.sizes));
        let is_inside = position.len() == sizes.len() && axes.clone().all(|(at, &size)| (0..size).contains(at));
        ensure!(is_inside, Input, "a tensor of shape {sizes:?} has no element {position:?}");
        let index = axes.fold(0, |index, (at, size)| index * size + at) as usize;
        out.set(dense.start().wrapping_byte_add(index * dense.dtype.size()))
    })
}

extern "C" fn GetTensorMemoryInfo(_value: In<Value>, out: Out<&Place>) -> Status {
    status(|| out.set(&HOST))
}

extern "C" fn GetTensorTypeAndShape(value: In<Value>, out: Out<Option<Box<TensorType>>>) -> Status {
    status(|| out.give(|| Ok(dense(&value)?.ty())))
}

extern "C" fn GetTensorElementTypeAndShapeDataReference(
    value: In<Value>,
    code: Out<c_int>,
    sizes: Out<*const i64>,
    rank: Out<usize>,
) -> Status {
    status(|| {
        let dense = dense(&value)?;
        code.set(dtype_code(dense.dtype))?;
        sizes.set(if dense.sizes.is_empty() { ptr::null() } else { dense.sizes.as_ptr() })?;
        rank.set(dense.sizes.len())
    })
}

extern "C" fn GetTypeInfo(value: In<Value>, out: Out<Option<Box<Type>>>) -> Status {
    status(|| out.give(|| Ok(type_of(value.get()?))))
}

extern "C" fn GetValueType(value: In<Value>, out: Out<c_int>) -> Status {
    status(|| out.set(type_of(value.get()?).kind()))
}

extern "C" fn CreateValue(
    elements: Array<In<Value>>,
    count: Count,
    kind: c_int,
    out: Out<Option<Box<Value>>>,
) -> Status {
    let make = || {
        ensure!(kind == 2, Unsupported, "maps are not supported");
        elements.get(count)?.iter().map(|element| dense(element).cloned()).collect::<Result<_>>().map(Item::Sequence)
    };
    status(|| out.give(make))
}

extern "C" fn GetValueCount(value: In<Value>, out: Out<usize>) -> Status {
    status(|| out.set(sequence(&value)?.len()))
}

extern "C" fn GetValue(
    value: In<Value>,
    index: c_int,
    _allocator: In<Allocator>,
    out: Out<Option<Box<Value>>>,
) -> Status {
    let copy = || {
        let element =
            sequence(&value)?.get(index as usize).ok_or_else(|| error!(Input, "there is no element {index}"))?;
        Dense::from_tensor(element.clone().into_tensor()?).map(Item::Tensor)
    };
    status(|| out.give(copy))
}

slots! {
    CreateTensorAsOrtValue,
    CreateTensorWithDataAsOrtValue,
    CreateTensorWithDataAndDeleterAsOrtValue,
    IsTensor,
    IsSparseTensor,
    HasValue,
    GetTensorData,
    GetTensorMutableData = GetTensorData,
    GetTensorSizeInBytes,
    TensorAt,
    GetTensorMemoryInfo,
    GetTensorTypeAndShape,
    GetTensorElementTypeAndShapeDataReference,
    GetTypeInfo,
    GetValueType,
    CreateValue,
    GetValueCount,
    GetValue,
    ReleaseValue = release::<Value>,
}
