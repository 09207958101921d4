//! AVX2, with or without AVX-VNNI.

use std::arch::x86_64::*;

use super::{Integers, copy_short};
use crate::ptr::Ptr;
use crate::simd::avx2::{self as floats, F32x8};
use crate::simd::{Simd, intrinsics};

#[derive(Clone, Copy)]
pub(crate) struct Avx2<const VNNI: bool>(floats::Avx2);

impl<const VNNI: bool> Integers for Avx2<VNNI> {
    type Float = floats::Avx2;
    type W = __m256i;
    const HAS_DOT: bool = VNNI;

    fn detect() -> Option<Self> {
        Simd::detect().filter(|_| !VNNI || is_x86_feature_detected!("avxvnni")).map(Self)
    }

    #[inline(always)]
    fn floats(self) -> Self::Float {
        self.0
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        #[inline(never)]
        fn with_vnni<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `detect` found these features.
        if VNNI { unsafe { with_vnni(kernel) } } else { self.0.enter(kernel) }
    }

    intrinsics! {
        fn splat(self, lane: i32) -> __m256i { _mm256_set1_epi32(lane) }
        fn dot(self, sums: __m256i, unsigned: __m256i, signed: __m256i) -> __m256i {
            if VNNI {
                return _mm256_dpbusd_avx_epi32(sums, unsigned, signed);
            }
            // The instruction for pairs of bytes saturates, so even and odd ones are widened apart.
            let even = _mm256_madd_epi16(_mm256_and_si256(unsigned, _mm256_set1_epi16(255)), _mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(signed)));
            let odd = _mm256_madd_epi16(_mm256_srli_epi16::<8>(unsigned), _mm256_srai_epi16::<8>(signed));
            _mm256_add_epi32(sums, _mm256_add_epi32(even, odd))
        }
        fn add(self, a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi32(a, b) }
        fn mul(self, a: __m256i, b: __m256i) -> __m256i { _mm256_mullo_epi32(a, b) }
        fn shift_right(self, lanes: __m256i, bits: i32) -> __m256i { _mm256_srav_epi32(lanes, self.splat(bits)) }
        fn to_shorts(self, bytes: __m256i) -> __m256i { _mm256_cvtepu8_epi16(_mm256_castsi256_si128(bytes)) }
        fn add_shorts(self, a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi16(a, b) }
        fn mul_shorts(self, shorts: __m256i, factor: i16) -> __m256i {
            _mm256_mullo_epi16(shorts, _mm256_set1_epi16(factor))
        }
        fn dot_shorts(self, sums: __m256i, a: __m256i, b: __m256i) -> __m256i {
            if VNNI { _mm256_dpwssd_avx_epi32(sums, a, b) } else { self.add(sums, _mm256_madd_epi16(a, b)) }
        }
        fn mix(self, bytes: [__m256i; 2], weights: [i16; 2], offset: i32, shift: i32) -> __m256i {
            let (zero, weights) = (self.splat(0), self.splat(std::mem::transmute::<[i16; 2], i32>(weights)));
            let mut halves = [_mm256_unpacklo_epi8(bytes[0], bytes[1]), _mm256_unpackhi_epi8(bytes[0], bytes[1])];
            for half in &mut halves {
                let low = self.dot_shorts(self.splat(offset), _mm256_unpacklo_epi8(*half, zero), weights);
                let high = self.dot_shorts(self.splat(offset), _mm256_unpackhi_epi8(*half, zero), weights);
                *half = _mm256_packs_epi32(self.shift_right(low, shift), self.shift_right(high, shift));
            }
            _mm256_packus_epi16(halves[0], halves[1])
        }
        fn xor(self, a: __m256i, b: __m256i) -> __m256i { _mm256_xor_si256(a, b) }
        fn min_bytes(self, a: __m256i, b: __m256i) -> __m256i { _mm256_min_epu8(a, b) }
        fn max_bytes(self, a: __m256i, b: __m256i) -> __m256i { _mm256_max_epu8(a, b) }
        fn to_floats(self, lanes: __m256i) -> F32x8 { F32x8(_mm256_cvtepi32_ps(lanes)) }
        fn round(self, floats: F32x8) -> __m256i { _mm256_cvtps_epi32(floats.0) }
        fn pack(self, lanes: [__m256i; 4]) -> __m256i {
            let [a, b, c, d] = lanes;
            let by_halves = _mm256_packus_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
            _mm256_permutevar8x32_epi32(by_halves, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7))
        }
        fn unpack(self, bytes: __m256i) -> [__m256i; 4] {
            let (low, high) = (_mm256_castsi256_si128(bytes), _mm256_extracti128_si256::<1>(bytes));
            [
                _mm256_cvtepu8_epi32(low),
                _mm256_cvtepu8_epi32(_mm_srli_si128::<8>(low)),
                _mm256_cvtepu8_epi32(high),
                _mm256_cvtepu8_epi32(_mm_srli_si128::<8>(high)),
            ]
        }
        fn interleave(self, bytes: [__m256i; 4]) -> [__m256i; 4] {
            let [a, b, c, d] = bytes;
            let (low, high) = ((_mm256_unpacklo_epi8(a, b), _mm256_unpacklo_epi8(c, d)), (_mm256_unpackhi_epi8(a, b), _mm256_unpackhi_epi8(c, d)));
            let (a, b) = (_mm256_unpacklo_epi16(low.0, low.1), _mm256_unpackhi_epi16(low.0, low.1));
            let (c, d) = (_mm256_unpacklo_epi16(high.0, high.1), _mm256_unpackhi_epi16(high.0, high.1));
            [
                _mm256_permute2x128_si256::<0x20>(a, b),
                _mm256_permute2x128_si256::<0x20>(c, d),
                _mm256_permute2x128_si256::<0x31>(a, b),
                _mm256_permute2x128_si256::<0x31>(c, d),
            ]
        }
        // Sixteen entries at a time. An index outside them saturates to one with its top bit set, which gives zero.
        fn look_up(self, bytes: __m256i, table: &[u8; 256]) -> __m256i {
            let (mut found, mut indices) = (_mm256_setzero_si256(), bytes);
            for entries in table.as_chunks::<16>().0 {
                let entries = _mm256_broadcastsi128_si256(std::mem::transmute::<[u8; 16], __m128i>(*entries));
                found = _mm256_or_si256(found, _mm256_shuffle_epi8(entries, _mm256_adds_epu8(indices, _mm256_set1_epi8(0x70))));
                indices = _mm256_sub_epi8(indices, _mm256_set1_epi8(16));
            }
            found
        }
    }

    #[inline(always)]
    unsafe fn load_first(self, from: Ptr<u8>, count: usize) -> __m256i {
        // SAFETY: the caller's promise; the array is as long as a register.
        unsafe {
            match count {
                32 => self.load(from),
                16 => _mm256_zextsi128_si256(from.cast().read()),
                _ => {
                    let mut bytes = [0; 32];
                    copy_short(from, Ptr::of_mut(&mut bytes), count);
                    self.load(Ptr::of(&bytes))
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn store_first(self, to: Ptr<u8>, bytes: __m256i, count: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            match count {
                32 => self.store(to, bytes),
                16 => to.cast().write(_mm256_castsi256_si128(bytes)),
                _ => copy_short(Ptr::of(&[bytes]).cast(), to, count),
            }
        }
    }
}
