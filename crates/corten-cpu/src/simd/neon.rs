//! NEON, which every 64-bit Arm processor has: 32 registers of 4 lanes.

use std::arch::aarch64::*;
use std::arch::asm;

use half::{bf16, f16};

use super::{Simd, Vector, intrinsics, operators};
use crate::ptr::Ptr;

#[derive(Clone, Copy)]
pub(crate) struct Neon;

#[derive(Clone, Copy)]
pub(crate) struct F32x4(pub(super) float32x4_t);

impl Simd for Neon {
    type V = F32x4;
    const LANES: usize = 4;
    const PANEL_VECTORS: usize = 4;
    const BY_LANE: bool = true;
    const LACKS_MASKS: bool = true;

    fn detect() -> Option<Self> {
        Some(Self)
    }

    #[inline(never)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    intrinsics! {
        fn splat(self, value: f32) -> F32x4 { F32x4(vdupq_n_f32(value)) }
    }

    #[inline(always)]
    unsafe fn load(self, from: Ptr<f32>) -> F32x4 {
        // SAFETY: the caller's promise.
        F32x4(unsafe { from.cast().read() })
    }

    #[inline(always)]
    unsafe fn load_first(self, from: Ptr<f32>, count: usize) -> F32x4 {
        // SAFETY: the caller's promise.
        unsafe {
            if count == 4 {
                return self.load(from);
            }
            std::hint::cold_path();
            let last =
                vset_lane_f32::<0>(if count & 1 == 1 { from.add(count - 1).read() } else { 0.0 }, vdup_n_f32(0.0));
            F32x4(if count < 2 { vcombine_f32(last, vdup_n_f32(0.0)) } else { vcombine_f32(from.cast().read(), last) })
        }
    }

    #[inline(always)]
    unsafe fn load_bf16(self, from: Ptr<bf16>) -> F32x4 {
        // SAFETY: the caller's promise.
        unsafe { F32x4(vreinterpretq_f32_u32(vshll_n_u16::<16>(from.cast().read()))) }
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: Ptr<f16>) -> F32x4 {
        // SAFETY: the caller's promise.
        unsafe { F32x4(vcvt_f32_f16(from.cast().read())) }
    }

    #[inline(always)]
    unsafe fn load_field<const BITS: usize>(self, from: Ptr<u32>, field: usize) -> F32x4 {
        // SAFETY: the caller's promise.
        unsafe {
            let shifted = vshlq_u32(from.cast().read(), vdupq_n_s32(-((field * BITS) as i32)));
            F32x4(vcvtq_f32_u32(vandq_u32(shifted, vdupq_n_u32((1 << BITS) - 1))))
        }
    }
}

impl F32x4 {
    intrinsics! {
        fn bits(self) -> uint32x4_t { vreinterpretq_u32_f32(self.0) }
        fn times_power_of_two(self, exponent: int32x4_t) -> Self {
            self * Self(vreinterpretq_f32_s32(vshlq_n_s32::<23>(vaddq_s32(exponent, vdupq_n_s32(127)))))
        }
    }
}

operators!(F32x4: Add add vaddq_f32, Sub sub vsubq_f32, Mul mul vmulq_f32, Div div vdivq_f32);

impl Vector for F32x4 {
    type Mask = uint32x4_t;

    intrinsics! {
        fn like(self, value: f32) -> Self { Self(vdupq_n_f32(value)) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(vfmaq_f32(addend.0, self.0, factor.0)) }
        fn min(self, other: Self) -> Self { Self(vbslq_f32(self.less(other), self.0, other.0)) }
        fn max(self, other: Self) -> Self { Self(vbslq_f32(other.less(self), self.0, other.0)) }
        fn min_or_nan(self, other: Self) -> Self { Self(vminq_f32(self.0, other.0)) }
        fn max_or_nan(self, other: Self) -> Self { Self(vmaxq_f32(self.0, other.0)) }
        fn clamp(self, low: f32, high: f32) -> Self { Self(vminq_f32(vmaxq_f32(self.0, vdupq_n_f32(low)), vdupq_n_f32(high))) }
        fn abs(self) -> Self { Self(vabsq_f32(self.0)) }
        fn flip_sign(self, sign: Self) -> Self {
            Self(vreinterpretq_f32_u32(veorq_u32(self.bits(), vandq_u32(sign.bits(), self.like(-0.0).bits()))))
        }
        fn sqrt(self) -> Self { Self(vsqrtq_f32(self.0)) }
        fn round(self) -> Self { Self(vrndnq_f32(self.0)) }
        fn floor(self) -> Self { Self(vrndmq_f32(self.0)) }
        fn scale(self, exponent: Self) -> Self {
            let whole = vcvtmq_s32_f32(exponent.clamp(-252.0, 252.0).0);
            let half = vshrq_n_s32::<1>(whole);
            self.times_power_of_two(half).times_power_of_two(vsubq_s32(whole, half))
        }
        fn exponent(self) -> Self { Self(vcvtq_f32_u32(vshrq_n_u32::<23>(self.bits()))) - self.like(127.0) }
        fn less(self, other: Self) -> uint32x4_t { vcltq_f32(self.0, other.0) }
        fn less_or_equal(self, other: Self) -> uint32x4_t { vcleq_f32(self.0, other.0) }
        fn equal(self, other: Self) -> uint32x4_t { vceqq_f32(self.0, other.0) }
        fn select(mask: uint32x4_t, if_true: Self, if_false: Self) -> Self { Self(vbslq_f32(mask, if_true.0, if_false.0)) }
        fn interleave(self, other: Self) -> (Self, Self) {
            (Self(vzip1q_f32(self.0, other.0)), Self(vzip2q_f32(self.0, other.0)))
        }
        fn sum(self) -> f32 { vaddvq_f32(self.0) }
    }

    #[inline(always)]
    fn accumulate_lane<const LANE: usize>(mut self, a: Self, b: Self) -> Self {
        // SAFETY: the instruction belongs to NEON, and touches only these registers.
        unsafe {
            asm!(
                "fmla {:v}.4s, {:v}.4s, {:v}.s[{}]",
                inout(vreg) self.0, in(vreg) b.0, in(vreg) a.0, const LANE,
                options(nomem, nostack),
            );
        }
        self
    }

    #[inline(always)]
    unsafe fn store(self, to: Ptr<f32>) {
        // SAFETY: the caller's promise.
        unsafe { to.cast().write(self.0) }
    }

    #[inline(always)]
    unsafe fn store_first(self, to: Ptr<f32>, count: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            if count == 4 {
                return self.store(to);
            }
            std::hint::cold_path();
            if count >= 2 {
                to.cast().write(vget_low_f32(self.0));
            }
            match count {
                1 => to.write(vgetq_lane_f32::<0>(self.0)),
                3 => to.add(2).write(vgetq_lane_f32::<2>(self.0)),
                _ => {}
            }
        }
    }
}
