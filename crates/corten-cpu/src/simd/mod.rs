//! The thin layer that lets a kernel be written once for every instruction set.
//!
//! A [`Simd`] token can only be had by detecting its instruction set, and a [`Vector`] only from a token or another
//! vector. So holding either proves that its instructions exist, and arithmetic is safe.
//!
//! Code that uses vectors must be inlined into [`Simd::enter`], or it is compiled without them and crawls: mark every
//! such function and closure `#[inline(always)]`, and prefer plain loops to iterator adapters around vector code.

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
#[cfg(target_arch = "x86_64")]
mod dot16;
pub(crate) mod integers;
pub(crate) mod lanes;
pub(crate) mod math;
#[cfg(target_arch = "aarch64")]
pub(crate) mod neon;
mod pair;
#[cfg(not(target_arch = "aarch64"))]
pub(crate) mod portable;

use std::ops::{Add, Div, Mul, Sub};

use half::{bf16, f16};

pub(crate) use self::pair::Quad;
use crate::ptr::{Ptr, Rows};

/// The most lanes that any vector has.
pub(crate) const MOST_LANES: usize = 16;

/// Whether vector additions have units of their own, as on AMD's cores since Zen.
#[cfg(target_arch = "x86_64")]
pub(crate) fn has_spare_adders() -> bool {
    let cpuid = raw_cpuid::CpuId::new();
    cpuid.get_vendor_info().is_some_and(|vendor| vendor.as_str() == "AuthenticAMD")
        && cpuid.get_feature_info().is_some_and(|features| features.family_id() >= 0x17)
}

/// For all loads: the elements read lie inside the buffer, and no other thread is writing them.
pub(crate) trait Simd: Copy + Send + Sync + 'static {
    type V: Vector;
    const LANES: usize;
    /// How many vectors wide a matmul tile is.
    const PANEL_VECTORS: usize;
    const PANEL: usize = Self::LANES * Self::PANEL_VECTORS;
    /// Whether a multiply-add can take one of four lanes as a factor, which saves a tile most of its loads.
    const BY_LANE: bool = false;
    /// Whether [`Self::load_first`] branches on its count, so that a hot loop should test that once.
    const LACKS_MASKS: bool = false;
    /// Whether this is the fallback for old processors, whose kernels are kept small in place of fast.
    const IS_FALLBACK: bool = false;

    fn detect() -> Option<Self>;

    /// Calls `kernel` in a function of its own that is compiled for this instruction set.
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::V;

    unsafe fn load(self, from: Ptr<f32>) -> Self::V;

    /// Reads `count` lanes, at most all, and zeroes the others.
    unsafe fn load_first(self, from: Ptr<f32>, count: usize) -> Self::V;

    unsafe fn load_bf16(self, from: Ptr<bf16>) -> Self::V;

    unsafe fn load_f16(self, from: Ptr<f16>) -> Self::V;

    /// The unsigned integer that is each word's `field`th group of `BITS` bits.
    unsafe fn load_field<const BITS: usize>(self, from: Ptr<u32>, field: usize) -> Self::V;

    /// Whether the methods on `bfloat16` and `int16` that follow may be called.
    fn multiplies_16_bits(self) -> bool {
        false
    }

    /// Adds to each lane of `sums` the products of the two `bfloat16` in that lane of `a` with the two in `b`.
    #[inline(always)]
    unsafe fn dot_bf16(self, _sums: Self::V, _a: Self::V, _b: Self::V) -> Self::V {
        unreachable!()
    }

    /// Rounds both to `bfloat16`, and puts their lanes side by side.
    #[inline(always)]
    unsafe fn pair_bf16(self, _first: Self::V, _second: Self::V) -> Self::V {
        unreachable!()
    }

    #[inline(always)]
    unsafe fn store_bf16(self, _vector: Self::V, _to: Ptr<bf16>) {
        unreachable!()
    }

    /// Adds to each `int32` lane of `sums` the products of the two `int16` in that lane of `a` with the two in `b`.
    #[inline(always)]
    unsafe fn dot_shorts(self, _sums: Self::V, _a: Self::V, _b: Self::V) -> Self::V {
        unreachable!()
    }

    #[inline(always)]
    unsafe fn add_shorts(self, _a: Self::V, _b: Self::V) -> Self::V {
        unreachable!()
    }

    /// Rounds both to `int16`, and puts their lanes side by side.
    #[inline(always)]
    unsafe fn pair_shorts(self, _first: Self::V, _second: Self::V) -> Self::V {
        unreachable!()
    }

    /// Converts `int32` lanes.
    #[inline(always)]
    unsafe fn float_of_ints(self, _sums: Self::V) -> Self::V {
        unreachable!()
    }

    /// # Safety
    /// Both runs lie inside their buffers, are the same or apart, and no other thread is using the target.
    #[inline(always)]
    unsafe fn copy_scaled(self, from: Ptr<f32>, to: Ptr<f32>, len: usize, factor: f32) {
        let (whole, factor) = (len / Self::LANES * Self::LANES, self.splat(factor));
        // SAFETY: the caller's promise.
        unsafe {
            for vector in 0..len / Self::LANES {
                (self.load(from.add(vector * Self::LANES)) * factor).store(to.add(vector * Self::LANES));
            }
            if whole < len {
                (self.load_first(from.add(whole), len - whole) * factor).store_first(to.add(whole), len - whole);
            }
        }
    }

    /// Writes the transpose of a block of `rows` by `columns`, neither more than `LANES`.
    ///
    /// # Safety
    /// Both blocks lie inside their buffers, and no other thread is using the target.
    #[inline(always)]
    unsafe fn transpose(self, from: Rows, to: Rows, rows: usize, columns: usize) {
        let mut block = [self.splat(0.0); MOST_LANES];
        for (row, vector) in block.iter_mut().enumerate().take(Self::LANES) {
            if row < rows {
                // SAFETY: the caller's promise.
                *vector = unsafe { self.load_first(from.at(row, 0), columns) };
            }
        }
        for _ in 0..Self::LANES.ilog2() {
            let before = block;
            for pair in 0..Self::LANES / 2 {
                (block[2 * pair], block[2 * pair + 1]) = before[pair].interleave(before[pair + Self::LANES / 2]);
            }
        }
        for (column, vector) in block.iter().enumerate().take(Self::LANES) {
            if column < columns {
                // SAFETY: the caller's promise.
                unsafe { vector.store_first(to.at(column, 0), rows) };
            }
        }
    }
}

/// `float32` lanes. For all stores: the elements written lie inside the buffer, and no other thread is using them.
pub(crate) trait Vector:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    type Mask: Copy;

    /// A vector of the same kind with `value` in every lane.
    fn like(self, value: f32) -> Self;

    /// `self * factor + addend`.
    fn mul_add(self, factor: Self, addend: Self) -> Self;

    /// `self + a * b`, in `self`'s own register and in program order.
    ///
    /// Left to choose, the compiler moves a sum to the register of a spent factor, and in a full tile it then spills.
    #[inline(always)]
    fn accumulate(self, a: Self, b: Self) -> Self {
        a.mul_add(b, self)
    }

    /// As [`Self::accumulate`], with one lane of `a` for all.
    #[inline(always)]
    fn accumulate_lane<const LANE: usize>(self, a: Self, b: Self) -> Self {
        self.accumulate(a.like(a.to_array()[LANE]), b)
    }

    /// `other` where either is NaN.
    fn min(self, other: Self) -> Self;

    /// `other` where either is NaN.
    fn max(self, other: Self) -> Self;

    fn abs(self) -> Self;

    /// Negated where `sign` is negative.
    fn flip_sign(self, sign: Self) -> Self;

    fn sqrt(self) -> Self;

    /// To the nearest integer, halves to even.
    fn round(self) -> Self;

    fn floor(self) -> Self;

    /// `self - floor(self)`, and zero for infinities.
    #[inline(always)]
    fn fraction(self) -> Self {
        let finite = self.clamp(-1e30, 1e30);
        finite - finite.floor()
    }

    /// `self * 2^floor(exponent)`, for `self` near one or a result that is.
    fn scale(self, exponent: Self) -> Self;

    /// `floor(log2(self))`, for positive normal numbers.
    fn exponent(self) -> Self;

    fn less(self, other: Self) -> Self::Mask;

    fn less_or_equal(self, other: Self) -> Self::Mask;

    fn equal(self, other: Self) -> Self::Mask;

    fn select(mask: Self::Mask, if_true: Self, if_false: Self) -> Self;

    /// Lanes taken from the two in turn: the first halves, then the second.
    fn interleave(self, other: Self) -> (Self, Self);

    fn sum(self) -> f32;

    unsafe fn store(self, to: Ptr<f32>);

    /// Writes `count` lanes, at most all.
    unsafe fn store_first(self, to: Ptr<f32>, count: usize);

    /// The lanes, followed by zeros.
    #[inline(always)]
    fn to_array(self) -> [f32; MOST_LANES] {
        const { assert!(size_of::<Self>() <= MOST_LANES * size_of::<f32>()) };
        let mut lanes = [0.0; MOST_LANES];
        // SAFETY: the array has room for the vector.
        unsafe { self.store(Ptr::of_mut(&mut lanes)) };
        lanes
    }

    /// The larger lane, or NaN if either is.
    #[inline(always)]
    fn max_or_nan(self, other: Self) -> Self {
        Self::select(self.equal(self), self.max(other), self)
    }

    #[inline(always)]
    fn min_or_nan(self, other: Self) -> Self {
        Self::select(self.equal(self), self.min(other), self)
    }

    /// NaN stays NaN.
    #[inline(always)]
    fn clamp(self, low: f32, high: f32) -> Self {
        self.like(high).min(self.like(low).max(self))
    }
}

/// Defines methods whose bodies are only intrinsics of the instruction set that the receiver proves to exist.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($parameters:tt)*) -> $result:ty $body:block)+) => {$(
        #[inline(always)]
        fn $name($($parameters)*) -> $result {
            // SAFETY: a token or vector of this instruction set exists, so the processor has it. No memory is touched.
            unsafe { $body }
        }
    )+};
}

/// Implements the arithmetic operators of a vector type with one intrinsic each.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! operators {
    ($vector:ident: $($operator:ident $method:ident $intrinsic:ident),+) => {$(
        impl std::ops::$operator for $vector {
            type Output = Self;

            super::intrinsics! {
                fn $method(self, other: Self) -> Self { Self($intrinsic(self.0, other.0)) }
            }
        }
    )+};
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use {intrinsics, operators};
