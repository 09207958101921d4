//! `libcorten`. Each function and struct is documented in `include/corten.h`.
//!
//! Through `corten-compat`, the same library is a TFLite delegate and a stand-in for ONNX Runtime.

mod cancel;
mod errors;
mod model;
mod run;

use std::ffi::{CString, c_char};
use std::sync::LazyLock;

use corten::DType;
use corten_compat::ffi::{self, c_string, guarded};

#[unsafe(no_mangle)]
extern "C" fn corten_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[unsafe(no_mangle)]
extern "C" fn corten_backends() -> *const c_char {
    static NAMES: LazyLock<CString> =
        LazyLock::new(|| c_string(guarded(|| Ok(corten::backends().join(","))).unwrap_or_default()));
    NAMES.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn corten_dtype_size(code: i32) -> usize {
    ffi::dtype(code).map_or(0, DType::size)
}
