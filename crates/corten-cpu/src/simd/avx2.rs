//! AVX2 with FMA and F16C: 16 registers of 8 lanes.

use std::arch::asm;
use std::arch::x86_64::*;

use half::{bf16, f16};

use super::{Simd, Vector, intrinsics, operators};
use crate::ptr::Ptr;

#[derive(Clone, Copy)]
pub(crate) struct Avx2(());

#[derive(Clone, Copy)]
pub(crate) struct F32x8(pub(super) __m256);

#[inline]
#[target_feature(enable = "avx2,fma")]
fn accumulate(mut sum: __m256, a: __m256, b: __m256) -> __m256 {
    // SAFETY: the instruction belongs to the enabled features, and touches only these registers.
    unsafe {
        asm!("vfmadd231ps {}, {}, {}", inout(ymm_reg) sum, in(ymm_reg) a, in(ymm_reg) b, options(nomem, nostack, preserves_flags));
    }
    sum
}

impl Simd for Avx2 {
    type V = F32x8;
    const LANES: usize = 8;
    const PANEL_VECTORS: usize = 2;

    fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma");
        (found && is_x86_feature_detected!("f16c")).then_some(Self(()))
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        #[inline(never)]
        fn with_features<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `detect` found these features.
        unsafe { with_features(kernel) }
    }

    intrinsics! {
        fn splat(self, value: f32) -> F32x8 { F32x8(_mm256_set1_ps(value)) }
    }

    #[inline(always)]
    unsafe fn load(self, from: Ptr<f32>) -> F32x8 {
        // SAFETY: the caller's promise.
        unsafe { F32x8(_mm256_loadu_ps(from.span(8))) }
    }

    #[inline(always)]
    unsafe fn load_first(self, from: Ptr<f32>, count: usize) -> F32x8 {
        // SAFETY: the caller's promise; masked lanes are not read.
        unsafe { F32x8(_mm256_maskload_ps(from.span(count), self.splat(0.0).first(count))) }
    }

    #[inline(always)]
    unsafe fn load_bf16(self, from: Ptr<bf16>) -> F32x8 {
        // SAFETY: the caller's promise.
        unsafe {
            let widened = _mm256_cvtepu16_epi32(_mm_loadu_si128(from.span(8).cast()));
            F32x8(_mm256_castsi256_ps(_mm256_slli_epi32::<16>(widened)))
        }
    }

    #[inline(always)]
    unsafe fn load_field<const BITS: usize>(self, from: Ptr<u32>, field: usize) -> F32x8 {
        // SAFETY: the caller's promise.
        unsafe {
            let words = _mm256_loadu_si256(from.span(8).cast());
            let shifted = _mm256_srl_epi32(words, _mm_cvtsi32_si128((field * BITS) as i32));
            F32x8(_mm256_cvtepi32_ps(_mm256_and_si256(shifted, _mm256_set1_epi32((1 << BITS) - 1))))
        }
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: Ptr<f16>) -> F32x8 {
        // SAFETY: the caller's promise.
        unsafe { F32x8(_mm256_cvtph_ps(_mm_loadu_si128(from.span(8).cast()))) }
    }
}

impl F32x8 {
    intrinsics! {
        fn first(self, count: usize) -> __m256i {
            _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
        }
        fn times_power_of_two(self, exponent: __m256i) -> Self {
            self * Self(_mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_add_epi32(exponent, _mm256_set1_epi32(127)))))
        }
    }
}

operators!(F32x8: Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps, Div div _mm256_div_ps);

impl Vector for F32x8 {
    type Mask = __m256;

    intrinsics! {
        fn like(self, value: f32) -> Self { Self(_mm256_set1_ps(value)) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm256_fmadd_ps(self.0, factor.0, addend.0)) }
        fn accumulate(self, a: Self, b: Self) -> Self { Self(accumulate(self.0, a.0, b.0)) }
        fn min(self, other: Self) -> Self { Self(_mm256_min_ps(self.0, other.0)) }
        fn max(self, other: Self) -> Self { Self(_mm256_max_ps(self.0, other.0)) }
        fn abs(self) -> Self { Self(_mm256_andnot_ps(self.like(-0.0).0, self.0)) }
        fn flip_sign(self, sign: Self) -> Self { Self(_mm256_xor_ps(self.0, _mm256_and_ps(sign.0, self.like(-0.0).0))) }
        fn sqrt(self) -> Self { Self(_mm256_sqrt_ps(self.0)) }
        fn round(self) -> Self { Self(_mm256_round_ps::<{ _MM_FROUND_NO_EXC }>(self.0)) }
        fn floor(self) -> Self { Self(_mm256_floor_ps(self.0)) }
        fn scale(self, exponent: Self) -> Self {
            let whole = _mm256_cvtps_epi32(exponent.clamp(-252.0, 252.0).floor().0);
            let half = _mm256_srai_epi32::<1>(whole);
            self.times_power_of_two(half).times_power_of_two(_mm256_sub_epi32(whole, half))
        }
        fn exponent(self) -> Self {
            Self(_mm256_cvtepi32_ps(_mm256_srli_epi32::<23>(_mm256_castps_si256(self.0)))) - self.like(127.0)
        }
        fn less(self, other: Self) -> __m256 { _mm256_cmp_ps::<_CMP_LT_OQ>(self.0, other.0) }
        fn less_or_equal(self, other: Self) -> __m256 { _mm256_cmp_ps::<_CMP_LE_OQ>(self.0, other.0) }
        fn equal(self, other: Self) -> __m256 { _mm256_cmp_ps::<_CMP_EQ_OQ>(self.0, other.0) }
        fn select(mask: __m256, if_true: Self, if_false: Self) -> Self { Self(_mm256_blendv_ps(if_false.0, if_true.0, mask)) }
        fn interleave(self, other: Self) -> (Self, Self) {
            let (low, high) = (_mm256_unpacklo_ps(self.0, other.0), _mm256_unpackhi_ps(self.0, other.0));
            (Self(_mm256_permute2f128_ps::<0x20>(low, high)), Self(_mm256_permute2f128_ps::<0x31>(low, high)))
        }
        fn sum(self) -> f32 {
            let four = _mm_add_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
    }

    #[inline(always)]
    unsafe fn store(self, to: Ptr<f32>) {
        // SAFETY: the caller's promise.
        unsafe { _mm256_storeu_ps(to.span(8), self.0) }
    }

    #[inline(always)]
    unsafe fn store_first(self, to: Ptr<f32>, count: usize) {
        // SAFETY: the caller's promise; masked lanes are not written.
        unsafe {
            // Masked stores are slow on AMD's processors.
            if count == 8 { self.store(to) } else { _mm256_maskstore_ps(to.span(count), self.first(count), self.0) }
        }
    }
}
