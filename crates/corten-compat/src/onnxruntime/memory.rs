//! Allocators, and the descriptions of where memory lies. Values must be where the host can reach them.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::NonNull;
use std::sync::LazyLock;

use corten::Result;
use corten_ir::{ensure, error};

use super::session::Session;
use super::{Status, nothing, release, status};
use crate::ffi::{In, Out, Text, c_string};

/// `OrtMemoryInfo`
#[derive(PartialEq)]
pub struct Place {
    name: CString,
    allocator_type: c_int,
    id: c_int,
    memory_type: c_int,
}

pub static HOST: LazyLock<Place> = LazyLock::new(|| Place::host(0, 0));

impl Place {
    fn host(allocator_type: c_int, memory_type: c_int) -> Self {
        Self { name: c"Cpu".into(), allocator_type, id: 0, memory_type }
    }

    fn is_host(&self) -> bool {
        *self.name == *c"Cpu" || self.name.to_bytes().ends_with(b"Pinned")
    }

    pub fn check_is_host(&self) -> Result<()> {
        ensure!(self.is_host(), Unsupported, "values must be in the host's memory, not in {:?}", self.name);
        Ok(())
    }
}

/// The start of an `OrtAllocator`, which may be the caller's own. One that only frees may lack the other functions.
#[repr(C)]
pub struct Allocator {
    version: u32,
    allocate: Option<Allocate>,
    free: Option<unsafe extern "C" fn(&Allocator, *mut c_void)>,
    place: Option<extern "C" fn(&Allocator) -> Option<&Place>>,
}

type Allocate = extern "C" fn(&Allocator, usize) -> *mut c_void;

/// A whole `OrtAllocator`, as callers reach its functions directly. Those after `reserve` are optional.
#[repr(C)]
struct WholeAllocator {
    start: Allocator,
    reserve: Allocate,
    _optional: [Option<extern "C" fn()>; 3],
}

static DEFAULT: WholeAllocator = {
    extern "C" fn allocate(_: &Allocator, len: usize) -> *mut c_void {
        // SAFETY: it takes any size.
        unsafe { libc::malloc(len.max(1)) }
    }
    unsafe extern "C" fn free(_: &Allocator, start: *mut c_void) {
        // SAFETY: the caller had it from `allocate`.
        unsafe { libc::free(start) }
    }
    extern "C" fn place(_: &Allocator) -> Option<&Place> {
        Some(&HOST)
    }
    let start = Allocator { version: 25, allocate: Some(allocate), free: Some(free), place: Some(place) };
    WholeAllocator { start, reserve: allocate, _optional: [None; 3] }
};

impl Allocator {
    pub fn place(&self) -> Result<&Place> {
        self.place.and_then(|place| place(self)).ok_or_else(|| error!(Input, "the allocator has no memory info"))
    }

    /// # Safety
    /// `start` is this allocator's to free, and is not used again.
    pub unsafe fn free(&self, start: *mut c_void) {
        // SAFETY: the caller's promise.
        self.free.inspect(|free| unsafe { free(self, start) });
    }

    /// An array for the caller to free, or null if it is empty.
    pub fn array<T>(&self, values: Vec<T>) -> Result<*mut T> {
        if values.is_empty() {
            return Ok(std::ptr::null_mut());
        }
        self.place()?.check_is_host()?;
        let start = self.allocate(size_of_val(&values[..]))?.cast::<T>();
        // SAFETY: the allocation has room for all, and is aligned for any of C's types.
        values.into_iter().enumerate().for_each(|(at, value)| unsafe { start.add(at).write(value) });
        Ok(start)
    }

    pub fn text(&self, text: &str) -> Result<*mut c_char> {
        self.array(c_string(text).into_bytes_with_nul()).map(<*mut u8>::cast)
    }

    fn allocate(&self, len: usize) -> Result<*mut c_void> {
        let start = self.allocate.and_then(|allocate| NonNull::new(allocate(self, len)));
        start.map(NonNull::as_ptr).ok_or_else(|| error!(Memory, "cannot allocate {len} bytes"))
    }
}

extern "C" fn CreateMemoryInfo(
    name: Text,
    allocator_type: c_int,
    id: c_int,
    memory_type: c_int,
    out: Out<Option<Box<Place>>>,
) -> Status {
    status(|| out.give(|| Ok(Place { name: name.raw()?.into(), allocator_type, id, memory_type })))
}

extern "C" fn CreateCpuMemoryInfo(allocator_type: c_int, memory_type: c_int, out: Out<Option<Box<Place>>>) -> Status {
    status(|| out.give(|| Ok(Place::host(allocator_type, memory_type))))
}

extern "C" fn CompareMemoryInfo(first: In<Place>, second: In<Place>, out: Out<c_int>) -> Status {
    status(|| out.set(if first.get()? == second.get()? { 0 } else { -1 }))
}

extern "C" fn MemoryInfoGetName(place: In<Place>, out: Out<*const c_char>) -> Status {
    status(|| out.set(CStr::as_ptr(&place.get()?.name)))
}

extern "C" fn MemoryInfoGetId(place: In<Place>, out: Out<c_int>) -> Status {
    status(|| out.set(place.get()?.id))
}

extern "C" fn MemoryInfoGetMemType(place: In<Place>, out: Out<c_int>) -> Status {
    status(|| out.set(place.get()?.memory_type))
}

extern "C" fn MemoryInfoGetType(place: In<Place>, out: Out<c_int>) -> Status {
    status(|| out.set(place.get()?.allocator_type))
}

extern "C" fn MemoryInfoGetDeviceType(place: In<Place>, out: Out<c_int>) {
    _ = place.get().and_then(|place| out.set((!place.is_host()).into()));
}

extern "C" fn GetAllocatorWithDefaultOptions(out: Out<&Allocator>) -> Status {
    status(|| out.set(&DEFAULT.start))
}

extern "C" fn CreateAllocator(_session: In<Session>, place: In<Place>, out: Out<&Allocator>) -> Status {
    status(|| place.get()?.check_is_host().and_then(|()| out.set(&DEFAULT.start)))
}

extern "C" fn AllocatorAlloc(allocator: In<Allocator>, len: usize, out: Out<*mut c_void>) -> Status {
    status(|| out.set(allocator.get()?.allocate(len)?))
}

unsafe extern "C" fn AllocatorFree(allocator: In<Allocator>, start: *mut c_void) -> Status {
    // SAFETY: the caller had it from this allocator.
    status(|| allocator.get().map(|allocator| unsafe { allocator.free(start) }))
}

extern "C" fn AllocatorGetInfo(allocator: In<Allocator>, out: Out<*const Place>) -> Status {
    status(|| out.set(allocator.get()?.place()?))
}

slots! {
    CreateMemoryInfo,
    CreateCpuMemoryInfo,
    CompareMemoryInfo,
    MemoryInfoGetName,
    MemoryInfoGetId,
    MemoryInfoGetMemType,
    MemoryInfoGetType,
    MemoryInfoGetDeviceType,
    MemoryInfoGetDeviceMemType = nothing,
    MemoryInfoGetVendorId = nothing,
    ReleaseMemoryInfo = release::<Place>,
    GetAllocatorWithDefaultOptions,
    CreateAllocator,
    ReleaseAllocator = nothing,
    AllocatorAlloc,
    AllocatorFree,
    AllocatorGetInfo,
}
