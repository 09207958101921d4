//! Tensors to and from other libraries by DLPack, without copying. Here are its types.

mod export;
mod import;

use std::ffi::{CStr, c_int, c_void};

use corten::DType;
use pyo3::ffi;

pub(crate) use self::export::DeviceArray;
pub(crate) use self::import::to_tensor;

const VERSION: [u32; 2] = [1, 1];

const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_PINNED: i32 = 3;
const CUDA_MANAGED: i32 = 13;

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

/// DLPack packs the types of under eight bits, and Corten does not.
fn code_of(dtype: DType) -> Option<u8> {
    Some(match dtype {
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => 0,
        DType::U8 | DType::U16 | DType::U32 | DType::U64 => 1,
        DType::F16 | DType::F32 | DType::F64 => 2,
        DType::BF16 => 4,
        DType::Bool => 6,
        DType::F8E4M3 => 10,
        DType::F8E4M3Uz => 11,
        DType::F8E5M2 => 12,
        DType::F8E5M2Uz => 13,
        DType::F8E8M0 => 14,
        _ => return None,
    })
}
