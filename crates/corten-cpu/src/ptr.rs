//! Pointers into tensors. Debug builds, and so the property tests, check every access against the tensor's bounds.

/// An address within one buffer. Moving it is always allowed; only reading and writing must stay inside.
pub(crate) struct Ptr<T> {
    address: *mut T,
    #[cfg(debug_assertions)]
    bounds: (usize, usize),
}

impl<T> Clone for Ptr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Ptr<T> {}

// SAFETY: holding an address is harmless. Each access is `unsafe`, and its caller answers for races.
unsafe impl<T> Send for Ptr<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Ptr<T> {}

impl<T: Copy> Ptr<T> {
    /// The start of `len` elements.
    #[inline(always)]
    pub fn new(address: *mut T, #[cfg_attr(not(debug_assertions), expect(unused))] len: usize) -> Self {
        Self {
            address,
            #[cfg(debug_assertions)]
            bounds: (address.addr(), address.addr() + len * size_of::<T>()),
        }
    }

    /// For reading only.
    #[inline(always)]
    pub fn of(elements: &[T]) -> Self {
        Self::new(elements.as_ptr().cast_mut(), elements.len())
    }

    #[inline(always)]
    pub fn of_mut(elements: &mut [T]) -> Self {
        Self::new(elements.as_mut_ptr(), elements.len())
    }

    #[inline(always)]
    pub fn add(mut self, elements: usize) -> Self {
        self.address = self.address.wrapping_add(elements);
        self
    }

    #[inline(always)]
    pub fn offset(mut self, elements: isize) -> Self {
        self.address = self.address.wrapping_offset(elements);
        self
    }

    #[inline(always)]
    pub fn cast<U>(self) -> Ptr<U> {
        Ptr {
            address: self.address.cast(),
            #[cfg(debug_assertions)]
            bounds: self.bounds,
        }
    }

    /// The raw pointer, for an access to `count` elements.
    #[inline(always)]
    pub fn span(self, #[cfg_attr(not(debug_assertions), expect(unused))] count: usize) -> *mut T {
        #[cfg(debug_assertions)]
        assert!(self.bounds.0 <= self.address.addr() && self.address.addr() + count * size_of::<T>() <= self.bounds.1);
        self.address
    }

    /// Asks for this address's cache line to be brought near. Any address will do.
    #[inline(always)]
    pub fn prefetch(self) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults, and every x86-64 processor has SSE.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(self.address.cast());
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: a prefetch never faults, and changes nothing that a program can see.
        unsafe {
            std::arch::asm!("prfm pldl1keep, [{}]", in(reg) self.address.addr(), options(nomem, nostack, preserves_flags));
        }
    }

    /// # Safety
    /// The element lies inside the buffer, and no other thread is writing it.
    #[inline(always)]
    pub unsafe fn read(self) -> T {
        // SAFETY: the caller's promise; weights in a file may be unaligned.
        unsafe { self.span(1).read_unaligned() }
    }

    /// # Safety
    /// The element lies inside a writable buffer, and no other thread is using it.
    #[inline(always)]
    pub unsafe fn write(self, value: T) {
        // SAFETY: the caller's promise.
        unsafe { self.span(1).write_unaligned(value) }
    }

    /// # Safety
    /// As for `write` and `read`, for `count` elements each that do not overlap.
    #[inline(always)]
    pub unsafe fn copy_from(self, source: Self, count: usize) {
        // SAFETY: the caller's promise; bytes need no alignment.
        unsafe {
            self.span(count).cast::<u8>().copy_from_nonoverlapping(source.span(count).cast(), count * size_of::<T>())
        }
    }
}

/// Rows of adjacent elements, a fixed distance apart.
#[derive(Clone, Copy)]
pub(crate) struct Rows<T = f32> {
    pub start: Ptr<T>,
    pub stride: isize,
}

impl<T: Copy> Rows<T> {
    #[inline(always)]
    pub fn dense(start: Ptr<T>, width: usize) -> Self {
        Self { start, stride: width as isize }
    }

    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> Ptr<T> {
        self.start.offset(row as isize * self.stride).add(column)
    }

    /// The part whose corner is at `row` and `column`.
    #[inline(always)]
    pub fn from(self, row: usize, column: usize) -> Self {
        Self { start: self.at(row, column), ..self }
    }
}
