//! Shows the address sanitizer the bounds of tensors that share an allocation. Other builds leave all of this out.

/// `scripts/sanitize address` sets this.
pub const ARE_ON: bool = cfg!(corten_guards);

/// The bytes to leave between two tensors.
pub const GAP: usize = if ARE_ON { 128 } else { 0 };

#[cfg(corten_guards)]
unsafe extern "C" {
    safe fn __asan_poison_memory_region(start: *const u8, len: usize);
    safe fn __asan_unpoison_memory_region(start: *const u8, len: usize);
}

/// Makes any access to these bytes a fault.
#[inline(always)]
pub fn forbid(_start: *const u8, _len: usize) {
    #[cfg(corten_guards)]
    __asan_poison_memory_region(_start, _len);
}

#[inline(always)]
pub fn allow(_start: *const u8, _len: usize) {
    #[cfg(corten_guards)]
    __asan_unpoison_memory_region(_start, _len);
}
