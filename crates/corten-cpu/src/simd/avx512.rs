//! AVX-512: 32 registers of 16 lanes.

use std::arch::asm;
use std::arch::x86_64::*;

use half::{bf16, f16};

use super::{Simd, Vector, dot16, intrinsics, operators};
use crate::ptr::Ptr;

#[derive(Clone, Copy)]
pub(crate) struct Avx512(());

#[derive(Clone, Copy)]
pub(crate) struct F32x16(pub(super) __m512);

#[inline(always)]
fn first(count: usize) -> __mmask16 {
    ((1u32 << count) - 1) as __mmask16
}

#[inline]
#[target_feature(enable = "avx512f")]
fn accumulate(mut sum: __m512, a: __m512, b: __m512) -> __m512 {
    // SAFETY: the instruction belongs to the enabled features, and touches only these registers.
    unsafe {
        asm!("vfmadd231ps {}, {}, {}", inout(zmm_reg) sum, in(zmm_reg) a, in(zmm_reg) b, options(nomem, nostack, preserves_flags));
    }
    sum
}

impl Simd for Avx512 {
    type V = F32x16;
    const LANES: usize = 16;
    const PANEL_VECTORS: usize = 4;

    fn detect() -> Option<Self> {
        let wide = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512dq");
        let narrow = is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512vl");
        (wide && narrow && is_x86_feature_detected!("bmi2")).then_some(Self(()))
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512dq,avx512bw,avx512vl,bmi2")]
        #[inline(never)]
        fn with_features<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `detect` found these features.
        unsafe { with_features(kernel) }
    }

    intrinsics! {
        fn splat(self, value: f32) -> F32x16 { F32x16(_mm512_set1_ps(value)) }
    }

    #[inline(always)]
    unsafe fn load(self, from: Ptr<f32>) -> F32x16 {
        // SAFETY: the caller's promise.
        unsafe { F32x16(_mm512_loadu_ps(from.span(16))) }
    }

    #[inline(always)]
    unsafe fn load_first(self, from: Ptr<f32>, count: usize) -> F32x16 {
        // SAFETY: the caller's promise; masked lanes are not read.
        unsafe { F32x16(_mm512_maskz_loadu_ps(first(count), from.span(count))) }
    }

    #[inline(always)]
    unsafe fn load_bf16(self, from: Ptr<bf16>) -> F32x16 {
        // SAFETY: the caller's promise.
        unsafe {
            let widened = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.span(16).cast()));
            F32x16(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(widened)))
        }
    }

    #[inline(always)]
    unsafe fn load_field<const BITS: usize>(self, from: Ptr<u32>, field: usize) -> F32x16 {
        // SAFETY: the caller's promise.
        unsafe {
            let words = _mm512_loadu_si512(from.span(16).cast());
            let shifted = _mm512_srl_epi32(words, _mm_cvtsi32_si128((field * BITS) as i32));
            // A permutation reads only the low four bits, so it masks and converts at once.
            let levels = _mm512_setr_ps(0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.);
            F32x16(match BITS {
                4 => _mm512_permutexvar_ps(shifted, levels),
                _ => _mm512_cvtepi32_ps(_mm512_and_si512(shifted, _mm512_set1_epi32((1 << BITS) - 1))),
            })
        }
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: Ptr<f16>) -> F32x16 {
        // SAFETY: the caller's promise.
        unsafe { F32x16(_mm512_cvtph_ps(_mm256_loadu_si256(from.span(16).cast()))) }
    }

    fn multiplies_16_bits(self) -> bool {
        is_x86_feature_detected!("avx512bf16") && is_x86_feature_detected!("avx512vnni")
    }

    #[inline(always)]
    unsafe fn dot_bf16(self, sums: F32x16, a: F32x16, b: F32x16) -> F32x16 {
        // SAFETY: the caller's promise.
        unsafe { F32x16(dot16::dot(sums.0, a.0, b.0)) }
    }

    #[inline(always)]
    unsafe fn pair_bf16(self, first: F32x16, second: F32x16) -> F32x16 {
        // SAFETY: the caller's promise.
        unsafe { F32x16(dot16::pair(first.0, second.0)) }
    }

    #[inline(always)]
    unsafe fn store_bf16(self, vector: F32x16, to: Ptr<bf16>) {
        // SAFETY: the caller's promise.
        unsafe { _mm256_storeu_si256(to.span(16).cast(), dot16::round(vector.0)) }
    }

    #[inline(always)]
    unsafe fn dot_shorts(self, sums: F32x16, a: F32x16, b: F32x16) -> F32x16 {
        // SAFETY: the caller's promise.
        unsafe { F32x16(dot16::dot_shorts(sums.0, a.0, b.0)) }
    }

    #[inline(always)]
    unsafe fn add_shorts(self, a: F32x16, b: F32x16) -> F32x16 {
        // SAFETY: the token proves that the instructions exist.
        unsafe { F32x16(_mm512_castsi512_ps(_mm512_add_epi16(_mm512_castps_si512(a.0), _mm512_castps_si512(b.0)))) }
    }

    #[inline(always)]
    unsafe fn pair_shorts(self, first: F32x16, second: F32x16) -> F32x16 {
        // SAFETY: the token proves that the instructions exist.
        unsafe {
            let (low, high) = (_mm512_cvtps_epi32(first.0), _mm512_slli_epi32::<16>(_mm512_cvtps_epi32(second.0)));
            F32x16(_mm512_castsi512_ps(_mm512_mask_blend_epi16(0xaaaa_aaaa, low, high)))
        }
    }

    #[inline(always)]
    unsafe fn float_of_ints(self, sums: F32x16) -> F32x16 {
        // SAFETY: the token proves that the instructions exist.
        unsafe { F32x16(_mm512_cvtepi32_ps(_mm512_castps_si512(sums.0))) }
    }
}

operators!(F32x16: Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps, Div div _mm512_div_ps);

impl Vector for F32x16 {
    type Mask = __mmask16;

    intrinsics! {
        fn like(self, value: f32) -> Self { Self(_mm512_set1_ps(value)) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm512_fmadd_ps(self.0, factor.0, addend.0)) }
        fn accumulate(self, a: Self, b: Self) -> Self { Self(accumulate(self.0, a.0, b.0)) }
        fn min(self, other: Self) -> Self { Self(_mm512_min_ps(self.0, other.0)) }
        fn max(self, other: Self) -> Self { Self(_mm512_max_ps(self.0, other.0)) }
        fn abs(self) -> Self { Self(_mm512_abs_ps(self.0)) }
        fn flip_sign(self, sign: Self) -> Self { Self(_mm512_xor_ps(self.0, _mm512_and_ps(sign.0, self.like(-0.0).0))) }
        fn sqrt(self) -> Self { Self(_mm512_sqrt_ps(self.0)) }
        fn round(self) -> Self { Self(_mm512_roundscale_ps::<{ _MM_FROUND_NO_EXC }>(self.0)) }
        fn floor(self) -> Self { Self(_mm512_roundscale_ps::<{ _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC }>(self.0)) }
        fn fraction(self) -> Self { Self(_mm512_reduce_ps::<{ _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC }>(self.0)) }
        fn scale(self, exponent: Self) -> Self { Self(_mm512_scalef_ps(self.0, exponent.0)) }
        fn exponent(self) -> Self { Self(_mm512_getexp_ps(self.0)) }
        fn less(self, other: Self) -> __mmask16 { _mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, other.0) }
        fn less_or_equal(self, other: Self) -> __mmask16 { _mm512_cmp_ps_mask::<_CMP_LE_OQ>(self.0, other.0) }
        fn equal(self, other: Self) -> __mmask16 { _mm512_cmp_ps_mask::<_CMP_EQ_OQ>(self.0, other.0) }
        fn select(mask: __mmask16, if_true: Self, if_false: Self) -> Self {
            Self(_mm512_mask_blend_ps(mask, if_false.0, if_true.0))
        }
        fn interleave(self, other: Self) -> (Self, Self) {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            (Self(_mm512_permutex2var_ps(self.0, low, other.0)), Self(_mm512_permutex2var_ps(self.0, high, other.0)))
        }
        fn sum(self) -> f32 { _mm512_reduce_add_ps(self.0) }
    }

    #[inline(always)]
    unsafe fn store(self, to: Ptr<f32>) {
        // SAFETY: the caller's promise.
        unsafe { _mm512_storeu_ps(to.span(16), self.0) }
    }

    #[inline(always)]
    unsafe fn store_first(self, to: Ptr<f32>, count: usize) {
        // SAFETY: the caller's promise; masked lanes are not written.
        unsafe { _mm512_mask_storeu_ps(to.span(count), first(count), self.0) }
    }
}
