//! Turns whatever goes wrong in the engine into a subclass of `corten.Error`.

use std::panic::{AssertUnwindSafe, catch_unwind};

use corten::ErrorKind;
use pyo3::import_exception;
use pyo3::prelude::*;

import_exception!(corten._errors, Error);
import_exception!(corten._errors, BackendError);
import_exception!(corten._errors, FileError);
import_exception!(corten._errors, InputError);
import_exception!(corten._errors, ModelError);
import_exception!(corten._errors, OutOfMemoryError);
import_exception!(corten._errors, UnsupportedError);

pub(crate) fn raise(error: corten::Error) -> PyErr {
    let message = error.to_string();
    match error.kind() {
        ErrorKind::Io => FileError::new_err(message),
        ErrorKind::Model => ModelError::new_err(message),
        ErrorKind::Unsupported => UnsupportedError::new_err(message),
        ErrorKind::Input => InputError::new_err(message),
        ErrorKind::Backend => BackendError::new_err(message),
        ErrorKind::Memory => OutOfMemoryError::new_err(message),
        _ => Error::new_err(message),
    }
}

/// Does the engine's `work` while other Python threads run.
pub(crate) fn detached<T: Send>(py: Python, work: impl FnOnce() -> corten::Result<T> + Send) -> PyResult<T> {
    // PyO3 would raise a panic as a `BaseException`, which takes a whole server down past its `except Exception`.
    match py.detach(|| catch_unwind(AssertUnwindSafe(work))) {
        Ok(result) => result.map_err(raise),
        Err(panic) => {
            let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
            Err(Error::new_err(format!("a bug in Corten: {}", message.unwrap_or("it panicked"))))
        }
    }
}
