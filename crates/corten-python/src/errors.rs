//! Turns whatever goes wrong in the engine into a subclass of `corten.Error`.

use corten::ErrorKind;
use corten_compat::ffi::guarded;
use pyo3::import_exception;
use pyo3::prelude::*;

use crate::stopping::{handles_signals, with_signals};

import_exception!(corten._errors, Error);
import_exception!(corten._errors, BackendError);
import_exception!(corten._errors, CancelledError);
import_exception!(corten._errors, FileError);
import_exception!(corten._errors, InputError);
import_exception!(corten._errors, ModelError);
import_exception!(corten._errors, OutOfMemoryError);
import_exception!(corten._errors, TimedOutError);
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
        ErrorKind::Cancelled => CancelledError::new_err(message),
        ErrorKind::TimedOut => TimedOutError::new_err(message),
        _ => Error::new_err(message),
    }
}

/// Does the engine's `work` while other Python threads run, and Ctrl-C can stop it.
pub(crate) fn detached<T: Send>(py: Python, work: impl FnOnce() -> corten::Result<T> + Send) -> PyResult<T> {
    // PyO3 would raise a panic as a `BaseException`, which takes a whole server down past its `except Exception`.
    let (work, is_main) = (|| guarded(work), handles_signals(py)?);
    py.detach(|| if is_main { with_signals(work) } else { Ok(work()) })?.map_err(raise)
}
