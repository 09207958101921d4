//! Arguments from C.
//!
//! Only a C caller can make one of these pointers, and by calling it promises that each is null or valid until the call
//! returns. The functions that take them then need no `unsafe` of their own.

use std::borrow::Cow;
use std::ffi::{CStr, c_char, c_void};
use std::path::Path;
use std::ptr::{self, NonNull};

use corten::{Error, Result};
use corten_ir::{ensure, error};

fn null() -> Error {
    error!(Input, "a pointer that is needed is null")
}

/// A pointer that Corten never follows.
pub type Unused = *const c_void;

/// `const T *`
#[repr(transparent)]
pub struct In<T>(*const T);

impl<T> In<T> {
    pub fn optional(&self) -> Option<&T> {
        // SAFETY: the caller's promise.
        unsafe { self.0.as_ref() }
    }

    pub fn get(&self) -> Result<&T> {
        self.optional().ok_or_else(null)
    }
}

/// `T *`, which the function changes.
#[repr(transparent)]
pub struct Mut<T>(*mut T);

impl<T> Mut<T> {
    pub fn get(&mut self) -> Result<&mut T> {
        // SAFETY: the caller's promise, which for a change includes that nothing else uses the object.
        unsafe { self.0.as_mut() }.ok_or_else(null)
    }
}

/// `T *`, a place for a result.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    pub fn set(&self, value: T) -> Result<()> {
        // SAFETY: the caller's promise. What was there is not read.
        NonNull::new(self.0).map(|place| unsafe { place.write(value) }).ok_or_else(null)
    }
}

impl<T> Out<Option<Box<T>>> {
    /// Hands a new object to the caller, or null if making it fails.
    pub fn give(&self, make: impl FnOnce() -> Result<T>) -> Result<()> {
        self.set(None)?;
        self.set(Some(Box::new(make()?)))
    }
}

/// `const char *`
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    pub fn optional(&self) -> Option<Cow<'_, str>> {
        self.raw().ok().map(CStr::to_string_lossy)
    }

    pub fn raw(&self) -> Result<&CStr> {
        // SAFETY: the caller's promise, which for text includes its final zero.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }).ok_or_else(null)
    }

    pub fn get(&self) -> Result<&str> {
        self.raw().and_then(|raw| raw.to_str().map_err(|_| error!(Input, "{raw:?} is not UTF-8")))
    }

    pub fn path(&self) -> Result<&Path> {
        #[cfg(unix)]
        return Ok(Path::new(<std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(self.raw()?.to_bytes())));
        #[cfg(not(unix))]
        return self.get().map(Path::new);
    }
}

/// `const wchar_t *`
#[cfg(windows)]
#[repr(transparent)]
pub struct WideText(*const u16);

#[cfg(windows)]
impl WideText {
    pub fn path(&self) -> Result<std::ffi::OsString> {
        let start = NonNull::new(self.0.cast_mut()).ok_or_else(null)?.as_ptr();
        // SAFETY: as for `Text`.
        let units = unsafe { std::slice::from_raw_parts(start, libc::wcslen(start)) };
        Ok(std::os::windows::ffi::OsStringExt::from_wide(units))
    }
}

/// The length of an [`Array`].
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Count(usize);

impl Count {
    pub fn get(self) -> usize {
        self.0
    }

    /// For a length that is returned.
    pub(crate) fn set(&mut self, len: usize) {
        self.0 = len;
    }

    /// For a `size_t` that some callers pass as an `int`, which leaves its upper half undefined.
    pub fn as_int(self) -> Self {
        Self(self.0 as u32 as usize)
    }
}

/// A pointer to as many elements as the [`Count`] that C passes with it.
#[repr(transparent)]
pub struct Array<T>(*mut T);

impl<T> Array<T> {
    pub fn as_ptr(&self) -> *mut T {
        self.0
    }

    fn whole(&self, Count(len): Count) -> Result<*mut [T]> {
        let fits = len.checked_mul(size_of::<T>()).is_some_and(|bytes| isize::try_from(bytes).is_ok());
        ensure!(fits, Input, "no array has {len} elements");
        let start = if len == 0 { NonNull::dangling() } else { NonNull::new(self.0).ok_or_else(null)? };
        ensure!(start.is_aligned(), Input, "an array at {start:p} is not aligned to {} bytes", align_of::<T>());
        Ok(ptr::slice_from_raw_parts_mut(start.as_ptr(), len))
    }

    pub fn get(&self, count: Count) -> Result<&[T]> {
        // SAFETY: the caller's promise.
        self.whole(count).map(|whole| unsafe { &*whole })
    }

    pub fn get_mut(&mut self, count: Count) -> Result<&mut [T]> {
        // SAFETY: the caller's promise, for an array that the function is documented to change.
        self.whole(count).map(|whole| unsafe { &mut *whole })
    }

    /// Writes as many of `values` as fit, without reading what was there.
    pub fn fill(&self, count: Count, values: impl IntoIterator<Item = T>) -> Result<()> {
        let start = self.whole(count)?.cast::<T>();
        // SAFETY: as for `get_mut`, and each place is below the count.
        (0..count.0).zip(values).for_each(|(at, value)| unsafe { start.add(at).write(value) });
        Ok(())
    }
}
