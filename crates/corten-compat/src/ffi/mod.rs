//! What every C interface here shares.

mod pointers;
mod tensors;

use std::ffi::CString;
use std::fmt::Display;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};

use corten::Result;
use corten_ir::error;

pub use self::pointers::*;
pub use self::tensors::*;

/// Does `work`, and turns a panic into an error, since none may unwind into C.
pub fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        Err(error!(Backend, "a bug in Corten: {}", message.unwrap_or("it panicked")))
    })
}

/// Frees an object that C was given, or null. That too may panic, as a backend calls its driver while it is dropped.
pub extern "C" fn release<T>(object: Option<Box<T>>) {
    _ = guarded(|| Ok(object.map(drop)));
}

/// Writes a line to standard error. `eprintln!` would panic where that is a full disk or a closed pipe.
pub fn log(message: impl Display) {
    _ = writeln!(std::io::stderr(), "Corten: {message}");
}

/// `text` up to its first zero byte, which is all that C would see.
pub fn c_string(text: impl ToString) -> CString {
    CString::new(text.to_string().split('\0').next().unwrap_or_default()).expect("the zero bytes were cut off")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_error() {
        let error = guarded::<()>(|| panic!("index {} is out of range", 7)).unwrap_err();
        assert_eq!(error.to_string(), "a bug in Corten: index 7 is out of range");
    }

    #[test]
    fn a_panic_while_freeing_stays_inside() {
        struct Fragile<'a>(&'a mut bool);

        impl Drop for Fragile<'_> {
            fn drop(&mut self) {
                *self.0 = true;
                panic!("the driver is gone");
            }
        }
        let mut was_dropped = false;
        release(Some(Box::new(Fragile(&mut was_dropped))));
        assert!(was_dropped);
    }
}
