//! The thread's floating-point mode: rounding, traps, and whether subnormal numbers count as zero.

use std::marker::PhantomData;

/// Sets the mode until it is dropped, and then puts the earlier one back. If the two are the same, it costs one read.
pub struct Floats {
    earlier: Option<usize>,
    one_thread: PhantomData<*const ()>,
}

impl Floats {
    /// IEEE 754's defaults, which compiled code takes for granted.
    #[inline]
    pub fn standard() -> Self {
        let earlier = Some(register::read()).filter(|mode| mode & !register::FLAGS != register::STANDARD);
        earlier.inspect(|_| register::write(register::STANDARD));
        Self { earlier, one_thread: PhantomData }
    }
}

impl Drop for Floats {
    #[inline]
    fn drop(&mut self) {
        self.earlier.into_iter().for_each(register::write);
    }
}

/// MXCSR
#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    pub const STANDARD: usize = 0x1f80;
    /// These only record which exceptions have occurred.
    pub const FLAGS: usize = 0x3f;

    #[inline]
    pub fn read() -> usize {
        let mut mode = 0u32;
        // SAFETY: it writes those four bytes and nothing else.
        unsafe { asm!("stmxcsr [{}]", in(reg) &mut mode, options(nostack, preserves_flags)) };
        mode as usize
    }

    #[inline]
    pub fn write(mode: usize) {
        // SAFETY: the mode is a constant of this module's, or was read from the register, so no reserved bit is set.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &(mode as u32), options(nostack)) };
    }
}

/// FPCR
#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    pub const STANDARD: usize = 0;
    pub const FLAGS: usize = 0;

    #[inline]
    pub fn read() -> usize {
        let mode;
        // SAFETY: any program may read it.
        unsafe { asm!("mrs {}, fpcr", out(reg) mode, options(nostack, preserves_flags)) };
        mode
    }

    #[inline]
    pub fn write(mode: usize) {
        // SAFETY: the mode is the standard one, or was read from the register.
        unsafe { asm!("msr fpcr, {}", in(reg) mode, options(nostack, preserves_flags)) };
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub const STANDARD: usize = 0;
    pub const FLAGS: usize = 0;

    pub fn read() -> usize {
        STANDARD
    }

    pub fn write(_mode: usize) {}
}
