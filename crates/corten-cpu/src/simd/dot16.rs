//! AVX-512's dot products of 16-bit numbers.
//!
//! They are written as assembly so that they inline into kernels compiled for plain AVX-512, which then serve both.
//! For all of them: the processor has AVX-512 BF16 and VNNI.

use std::arch::asm;
use std::arch::x86_64::*;

#[inline]
#[target_feature(enable = "avx512f")]
pub(super) unsafe fn dot(mut sums: __m512, a: __m512, b: __m512) -> __m512 {
    // SAFETY: the caller's promise; only these registers are touched.
    unsafe {
        asm!("vdpbf16ps {}, {}, {}", inout(zmm_reg) sums, in(zmm_reg) a, in(zmm_reg) b, options(nomem, nostack, preserves_flags));
    }
    sums
}

#[inline]
#[target_feature(enable = "avx512f")]
pub(super) unsafe fn dot_shorts(mut sums: __m512, a: __m512, b: __m512) -> __m512 {
    // SAFETY: the caller's promise; only these registers are touched.
    unsafe {
        asm!("vpdpwssd {}, {}, {}", inout(zmm_reg) sums, in(zmm_reg) a, in(zmm_reg) b, options(nomem, nostack, preserves_flags));
    }
    sums
}

#[inline]
#[target_feature(enable = "avx512f")]
pub(super) unsafe fn round(floats: __m512) -> __m256i {
    let rounded;
    // SAFETY: the caller's promise; only these registers are touched.
    unsafe {
        asm!("vcvtneps2bf16 {}, {}", lateout(ymm_reg) rounded, in(zmm_reg) floats, options(pure, nomem, nostack, preserves_flags));
    }
    rounded
}

#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
pub(super) unsafe fn pair(first: __m512, second: __m512) -> __m512 {
    const ALTERNATE: [u16; 32] = [
        0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30,
        15, 31,
    ];
    let both;
    // SAFETY: the caller's promise; only these registers are touched, and the table is as long as one.
    unsafe {
        asm!("vcvtne2ps2bf16 {}, {}, {}", lateout(zmm_reg) both, in(zmm_reg) second, in(zmm_reg) first, options(pure, nomem, nostack, preserves_flags));
        _mm512_castsi512_ps(_mm512_permutexvar_epi16(_mm512_loadu_si512(ALTERNATE.as_ptr().cast()), both))
    }
}
