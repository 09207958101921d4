//! A machine with little memory. Code that takes a size from a file and cannot fail then aborts, which is a fault.

use std::alloc::{GlobalAlloc, Layout, System};

const LARGEST_ALLOCATION: usize = 256 << 20;

struct Capped;

#[global_allocator]
static ALLOCATOR: Capped = Capped;

fn capped(size: usize, allocate: impl FnOnce() -> *mut u8) -> *mut u8 {
    if size <= LARGEST_ALLOCATION { allocate() } else { std::ptr::null_mut() }
}

// SAFETY: each call either fails, as any may, or goes to the system's allocator.
unsafe impl GlobalAlloc for Capped {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are passed on.
        capped(layout.size(), || unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        capped(layout.size(), || unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above.
        capped(size, || unsafe { System.realloc(pointer, layout, size) })
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}
