//! AVX-512, with or without VNNI.

use std::arch::x86_64::*;

use super::Integers;
use crate::ptr::Ptr;
use crate::simd::avx512::{self as floats, F32x16};
use crate::simd::{Simd, intrinsics};

#[derive(Clone, Copy)]
pub(crate) struct Avx512<const VNNI: bool>(floats::Avx512);

impl<const VNNI: bool> Avx512<VNNI> {
    intrinsics! {
        // Packing and unpacking work within each quarter of a register. This order of lanes undoes that.
        fn transpose(self, lanes: __m512i) -> __m512i {
            _mm512_permutexvar_epi32(_mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15), lanes)
        }
        // The entry for the low byte of each 16 bits, in that byte.
        fn entries(self, indices: __m512i, table: [__m512i; 4]) -> __m512i {
            let pair = _mm512_srli_epi16::<1>(indices);
            let (low, high) = (_mm512_permutex2var_epi16(table[0], pair, table[1]), _mm512_permutex2var_epi16(table[2], pair, table[3]));
            let both = _mm512_mask_blend_epi16(_mm512_test_epi16_mask(indices, _mm512_set1_epi16(128)), low, high);
            _mm512_mask_srli_epi16::<8>(both, _mm512_test_epi16_mask(indices, _mm512_set1_epi16(1)), both)
        }
    }
}

impl<const VNNI: bool> Integers for Avx512<VNNI> {
    type Float = floats::Avx512;
    type W = __m512i;
    const HAS_DOT: bool = VNNI;

    fn detect() -> Option<Self> {
        Simd::detect().filter(|_| !VNNI || is_x86_feature_detected!("avx512vnni")).map(Self)
    }

    #[inline(always)]
    fn floats(self) -> Self::Float {
        self.0
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512dq,avx512bw,avx512vl,bmi2,avx512vnni")]
        #[inline(never)]
        fn with_vnni<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `detect` found these features.
        if VNNI { unsafe { with_vnni(kernel) } } else { self.0.enter(kernel) }
    }

    intrinsics! {
        fn splat(self, lane: i32) -> __m512i { _mm512_set1_epi32(lane) }
        fn dot(self, sums: __m512i, unsigned: __m512i, signed: __m512i) -> __m512i {
            if VNNI {
                return _mm512_dpbusd_epi32(sums, unsigned, signed);
            }
            // The instruction for pairs of bytes saturates, so even and odd ones are widened apart.
            let even = _mm512_madd_epi16(_mm512_and_si512(unsigned, _mm512_set1_epi16(255)), _mm512_srai_epi16::<8>(_mm512_slli_epi16::<8>(signed)));
            let odd = _mm512_madd_epi16(_mm512_srli_epi16::<8>(unsigned), _mm512_srai_epi16::<8>(signed));
            _mm512_add_epi32(sums, _mm512_add_epi32(even, odd))
        }
        fn add(self, a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi32(a, b) }
        fn mul(self, a: __m512i, b: __m512i) -> __m512i { _mm512_mullo_epi32(a, b) }
        fn shift_right(self, lanes: __m512i, bits: i32) -> __m512i { _mm512_srav_epi32(lanes, self.splat(bits)) }
        fn to_shorts(self, bytes: __m512i) -> __m512i { _mm512_cvtepu8_epi16(_mm512_castsi512_si256(bytes)) }
        fn add_shorts(self, a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi16(a, b) }
        fn mul_shorts(self, shorts: __m512i, factor: i16) -> __m512i {
            _mm512_mullo_epi16(shorts, _mm512_set1_epi16(factor))
        }
        fn dot_shorts(self, sums: __m512i, a: __m512i, b: __m512i) -> __m512i {
            if VNNI { _mm512_dpwssd_epi32(sums, a, b) } else { self.add(sums, _mm512_madd_epi16(a, b)) }
        }
        fn mix(self, bytes: [__m512i; 2], weights: [i16; 2], offset: i32, shift: i32) -> __m512i {
            let (zero, weights) = (self.splat(0), self.splat(std::mem::transmute::<[i16; 2], i32>(weights)));
            let mut halves = [_mm512_unpacklo_epi8(bytes[0], bytes[1]), _mm512_unpackhi_epi8(bytes[0], bytes[1])];
            for half in &mut halves {
                let low = self.dot_shorts(self.splat(offset), _mm512_unpacklo_epi8(*half, zero), weights);
                let high = self.dot_shorts(self.splat(offset), _mm512_unpackhi_epi8(*half, zero), weights);
                *half = _mm512_packs_epi32(self.shift_right(low, shift), self.shift_right(high, shift));
            }
            _mm512_packus_epi16(halves[0], halves[1])
        }
        fn xor(self, a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
        fn min_bytes(self, a: __m512i, b: __m512i) -> __m512i { _mm512_min_epu8(a, b) }
        fn max_bytes(self, a: __m512i, b: __m512i) -> __m512i { _mm512_max_epu8(a, b) }
        fn to_floats(self, lanes: __m512i) -> F32x16 { F32x16(_mm512_cvtepi32_ps(lanes)) }
        fn round(self, floats: F32x16) -> __m512i { _mm512_cvtps_epi32(floats.0) }
        fn pack(self, lanes: [__m512i; 4]) -> __m512i {
            let [a, b, c, d] = lanes;
            self.transpose(_mm512_packus_epi16(_mm512_packs_epi32(a, b), _mm512_packs_epi32(c, d)))
        }
        fn unpack(self, bytes: __m512i) -> [__m512i; 4] {
            [
                _mm512_cvtepu8_epi32(_mm512_castsi512_si128(bytes)),
                _mm512_cvtepu8_epi32(_mm512_extracti32x4_epi32::<1>(bytes)),
                _mm512_cvtepu8_epi32(_mm512_extracti32x4_epi32::<2>(bytes)),
                _mm512_cvtepu8_epi32(_mm512_extracti32x4_epi32::<3>(bytes)),
            ]
        }
        fn interleave(self, bytes: [__m512i; 4]) -> [__m512i; 4] {
            let (a, b, c, d) = (self.transpose(bytes[0]), self.transpose(bytes[1]), self.transpose(bytes[2]), self.transpose(bytes[3]));
            let (low, high) = ((_mm512_unpacklo_epi8(a, b), _mm512_unpacklo_epi8(c, d)), (_mm512_unpackhi_epi8(a, b), _mm512_unpackhi_epi8(c, d)));
            [
                _mm512_unpacklo_epi16(low.0, low.1),
                _mm512_unpackhi_epi16(low.0, low.1),
                _mm512_unpacklo_epi16(high.0, high.1),
                _mm512_unpackhi_epi16(high.0, high.1),
            ]
        }
        fn look_up(self, bytes: __m512i, table: &[u8; 256]) -> __m512i {
            let table = std::mem::transmute::<[u8; 256], [__m512i; 4]>(*table);
            let (even, odd) = (self.entries(bytes, table), self.entries(_mm512_srli_epi16::<8>(bytes), table));
            _mm512_mask_blend_epi8(0xaaaa_aaaa_aaaa_aaaa, even, _mm512_slli_epi16::<8>(odd))
        }
    }

    #[inline(always)]
    unsafe fn load_first(self, from: Ptr<u8>, count: usize) -> __m512i {
        // SAFETY: the caller's promise; masked bytes are not read.
        unsafe { _mm512_maskz_loadu_epi8(_bzhi_u64(!0, count as u32), from.span(count).cast()) }
    }

    #[inline(always)]
    unsafe fn store_first(self, to: Ptr<u8>, bytes: __m512i, count: usize) {
        // SAFETY: the caller's promise; masked bytes are not written.
        unsafe { _mm512_mask_storeu_epi8(to.span(count).cast(), _bzhi_u64(!0, count as u32), bytes) }
    }
}
