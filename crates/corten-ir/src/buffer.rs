//! Owned bytes aligned for any vector load.

use alloc::alloc::{Layout, alloc_zeroed, dealloc};
use alloc::sync::Weak;
use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;

use crate::{Result, error, host};

/// A zero-initialised allocation that starts on a cache line.
pub struct Buffer {
    allocation: NonNull<u8>,
    layout: Layout,
    len: usize,
    home: Option<Weak<dyn Home>>,
}

/// Somewhere that a dropped buffer goes, to be used again.
pub trait Home: Send + Sync {
    fn take_back(&self, buffer: Buffer);
}

// SAFETY: a buffer owns its bytes outright, as a `Box<[u8]>` does.
unsafe impl Send for Buffer {}
// SAFETY: shared references give read access only.
unsafe impl Sync for Buffer {}

impl Buffer {
    pub const ALIGNMENT: usize = 64;

    /// Fails, rather than aborting, when the memory is not there.
    pub fn zeroed(len: usize) -> Result<Self> {
        let refused = || error!(Memory, "cannot allocate {len} bytes");
        // Aligning by hand lets the allocator hand out untouched zero pages; asked to align, it writes every byte.
        let layout = Layout::array::<u8>(len.saturating_add(Self::ALIGNMENT)).map_err(|_| refused())?;
        host::allocating(len)?;
        // SAFETY: the layout's size is at least `ALIGNMENT`, so it is not zero.
        let allocation = NonNull::new(unsafe { alloc_zeroed(layout) }).ok_or_else(refused)?;
        let mut buffer = Self { allocation, layout, len, home: None };
        buffer.set_len(len);
        Ok(buffer)
    }

    pub fn copy_of(bytes: &[u8]) -> Result<Self> {
        let mut buffer = Self::zeroed(bytes.len())?;
        buffer.copy_from_slice(bytes);
        Ok(buffer)
    }

    /// The length that the buffer was made with.
    pub fn capacity(&self) -> usize {
        self.layout.size() - Self::ALIGNMENT
    }

    /// Panics if `len` is past the capacity.
    pub fn set_len(&mut self, len: usize) {
        assert!(len <= self.capacity());
        self.len = len;
        host::guards::forbid(self.allocation.as_ptr(), self.layout.size());
        host::guards::allow(self.start(), len);
    }

    /// When it is dropped, the buffer goes to `home`, if that still exists.
    pub fn set_home(&mut self, home: Weak<dyn Home>) {
        self.home = Some(home);
    }

    fn start(&self) -> *mut u8 {
        self.allocation.as_ptr().map_addr(|address| address.next_multiple_of(Self::ALIGNMENT))
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the allocation holds `len` initialised bytes after `start`.
        unsafe { core::slice::from_raw_parts(self.start(), self.len) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and `&mut self` makes the access exclusive.
        unsafe { core::slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(home) = self.home.as_ref().and_then(Weak::upgrade) {
            return home.take_back(Self { home: None, ..*self });
        }
        host::freed(self.capacity());
        // SAFETY: `zeroed` made this allocation with this layout.
        unsafe { dealloc(self.allocation.as_ptr(), self.layout) }
    }
}
