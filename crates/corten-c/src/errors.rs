//! `corten_error`

use std::ffi::{CString, c_char, c_int};

use corten::{ErrorKind, Result};
use corten_compat::ffi::{In, c_string, guarded};

pub struct Failure {
    status: c_int,
    message: CString,
}

/// Null is success.
pub type Outcome = Option<Box<Failure>>;

pub fn attempt(work: impl FnOnce() -> Result<()>) -> Outcome {
    let error = guarded(work).err()?;
    let status = match error.kind() {
        ErrorKind::Io => 1,
        ErrorKind::Model => 2,
        ErrorKind::Unsupported => 3,
        ErrorKind::Input => 4,
        ErrorKind::Memory => 6,
        ErrorKind::Cancelled => 7,
        ErrorKind::TimedOut => 8,
        _ => 5,
    };
    Some(Box::new(Failure { status, message: c_string(error) }))
}

#[unsafe(no_mangle)]
extern "C" fn corten_error_status(error: In<Failure>) -> c_int {
    error.optional().map_or(0, |error| error.status)
}

#[unsafe(no_mangle)]
extern "C" fn corten_error_message(error: In<Failure>) -> *const c_char {
    error.optional().map_or(c"", |error| &error.message).as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn corten_error_free(_error: Outcome) {}
