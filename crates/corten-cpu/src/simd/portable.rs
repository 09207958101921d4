//! Four lanes in plain Rust, which the compiler turns into whatever every processor of the target has.

use std::array::from_fn;

use half::{bf16, f16};

use super::{Simd, Vector};
use crate::ptr::Ptr;

#[derive(Clone, Copy)]
pub(crate) struct Portable;

#[derive(Clone, Copy)]
#[repr(align(16))]
pub(crate) struct F32x4(pub(super) [f32; 4]);

impl Simd for Portable {
    type V = F32x4;
    const LANES: usize = 4;
    const PANEL_VECTORS: usize = 2;
    const IS_FALLBACK: bool = true;

    fn detect() -> Option<Self> {
        Some(Self)
    }

    #[inline(never)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> F32x4 {
        F32x4([value; 4])
    }

    #[inline(always)]
    unsafe fn load(self, from: Ptr<f32>) -> F32x4 {
        // SAFETY: the caller's promise.
        F32x4(unsafe { from.cast().read() })
    }

    #[inline]
    unsafe fn load_first(self, from: Ptr<f32>, count: usize) -> F32x4 {
        // SAFETY: the caller's promise.
        unsafe {
            if count == 4 {
                self.load(from)
            } else {
                F32x4(from_fn(|lane| if lane < count { from.add(lane).read() } else { 0.0 }))
            }
        }
    }

    #[inline(always)]
    unsafe fn load_bf16(self, from: Ptr<bf16>) -> F32x4 {
        // SAFETY: the caller's promise.
        F32x4(unsafe { from.cast::<[u16; 4]>().read() }.map(|bits| f32::from_bits(u32::from(bits) << 16)))
    }

    #[inline(always)]
    unsafe fn load_field<const BITS: usize>(self, from: Ptr<u32>, field: usize) -> F32x4 {
        // SAFETY: the caller's promise.
        F32x4(unsafe { from.cast::<[i32; 4]>().read() }.map(|word| (word >> (field * BITS) & ((1 << BITS) - 1)) as f32))
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: Ptr<f16>) -> F32x4 {
        // Moves the fields into place and corrects the exponent's bias, but for infinities and NaN.
        let widen = |bits: u16| {
            let finite = f32::from_bits((i32::from(bits as i16) << 13) as u32 & 0x8fff_e000) * 2f32.powi(112);
            f32::from_bits(finite.to_bits() | if finite.abs() > 65504.0 { 0x7f80_0000 } else { 0 })
        };
        // SAFETY: the caller's promise.
        F32x4(unsafe { from.cast::<[u16; 4]>().read() }.map(widen))
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident),+) => {$(
        impl std::ops::$operator for F32x4 {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(self.zip(other, f32::$method))
            }
        }
    )+};
}

operators!(Add add, Sub sub, Mul mul, Div div);

macro_rules! inlined {
    ($(fn $name:ident($($parameters:tt)*) -> $result:ty $body:block)+) => {$(
        #[inline]
        fn $name($($parameters)*) -> $result $body
    )+};
}

impl F32x4 {
    #[inline(always)]
    fn zip<T>(self, other: Self, lane: impl Fn(f32, f32) -> T) -> [T; 4] {
        let (Self(a), Self(b)) = (self, other);
        [lane(a[0], b[0]), lane(a[1], b[1]), lane(a[2], b[2]), lane(a[3], b[3])]
    }
}

impl Vector for F32x4 {
    type Mask = [bool; 4];

    inlined! {
        fn like(self, value: f32) -> Self { Self([value; 4]) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { self * factor + addend }
        fn min(self, other: Self) -> Self { Self(self.zip(other, |a, b| if a < b { a } else { b })) }
        fn max(self, other: Self) -> Self { Self(self.zip(other, |a, b| if a > b { a } else { b })) }
        fn abs(self) -> Self { Self(self.0.map(f32::abs)) }
        fn flip_sign(self, sign: Self) -> Self { Self(self.zip(sign, |a, b| if b.is_sign_negative() { -a } else { a })) }
        fn sqrt(self) -> Self { Self(self.0.map(f32::sqrt)) }
        fn round(self) -> Self {
            // From this size on floats are whole, so adding it rounds. The library function is a call on plain x86-64.
            let whole = self.like(8_388_608.0);
            Self::select(self.abs().less(whole), (self.abs() + whole - whole).flip_sign(self), self)
        }
        fn floor(self) -> Self { Self::select(self.less(self.round()), self.round() - self.like(1.0), self.round()) }
        fn scale(self, exponent: Self) -> Self {
            let power = |exponent: i32| f32::from_bits((exponent + 127).cast_unsigned() << 23);
            Self(self.zip(exponent.clamp(-252.0, 252.0).floor(), |x, whole| x * power(whole as i32 / 2) * power(whole as i32 - whole as i32 / 2)))
        }
        fn exponent(self) -> Self { Self(self.0.map(|x| (x.to_bits() >> 23) as f32 - 127.0)) }
        fn less(self, other: Self) -> [bool; 4] { self.zip(other, |a, b| a < b) }
        fn less_or_equal(self, other: Self) -> [bool; 4] { self.zip(other, |a, b| a <= b) }
        fn equal(self, other: Self) -> [bool; 4] { self.zip(other, |a, b| a == b) }
        fn select(mask: [bool; 4], if_true: Self, if_false: Self) -> Self {
            Self(from_fn(|lane| if mask[lane] { if_true.0[lane] } else { if_false.0[lane] }))
        }
        fn interleave(self, other: Self) -> (Self, Self) {
            let (Self(a), Self(b)) = (self, other);
            (Self([a[0], b[0], a[1], b[1]]), Self([a[2], b[2], a[3], b[3]]))
        }
        fn sum(self) -> f32 { (self.0[0] + self.0[2]) + (self.0[1] + self.0[3]) }
    }

    #[inline(always)]
    unsafe fn store(self, to: Ptr<f32>) {
        // SAFETY: the caller's promise.
        unsafe { to.cast().write(self.0) }
    }

    #[inline]
    unsafe fn store_first(self, to: Ptr<f32>, count: usize) {
        // SAFETY: the caller's promise.
        unsafe { if count == 4 { self.store(to) } else { to.copy_from(Ptr::of(&self.0), count) } }
    }
}
