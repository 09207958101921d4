//! Sixteen bytes in plain Rust.

use std::array::from_fn;

use super::{Integers, copy_short};
use crate::ptr::Ptr;
use crate::simd::Simd;
use crate::simd::portable::{F32x4, Portable};

#[inline(always)]
fn lanes(bytes: [u8; 16]) -> [i32; 4] {
    bytemuck::cast(bytes)
}

#[inline(always)]
fn from_lanes(lane: impl Fn(usize) -> i32) -> [u8; 16] {
    bytemuck::cast::<[i32; 4], _>(from_fn(lane))
}

#[inline(always)]
fn shorts(bytes: [u8; 16]) -> [i16; 8] {
    bytemuck::cast(bytes)
}

#[inline(always)]
fn from_shorts(short: impl Fn(usize) -> i16) -> [u8; 16] {
    bytemuck::cast::<[i16; 8], _>(from_fn(short))
}

/// Marks each method for inlining.
macro_rules! inlined {
    ($($method:item)+) => {$( #[inline(always)] $method )+};
}

impl Integers for Portable {
    type Float = Self;
    type W = [u8; 16];
    const HAS_DOT: bool = false;

    inlined! {
        fn detect() -> Option<Self> { Some(Self) }
        fn floats(self) -> Self { self }
        fn enter<R>(self, kernel: impl FnOnce() -> R) -> R { Simd::enter(self, kernel) }
        fn splat(self, lane: i32) -> Self::W { from_lanes(|_| lane) }
        fn dot(self, sums: Self::W, unsigned: Self::W, signed: Self::W) -> Self::W {
            let products: [i16; 16] = from_fn(|at| i16::from(unsigned[at]) * i16::from(signed[at] as i8));
            let quad = |lane: usize| products[4 * lane..][..4].iter().copied().map(i32::from).sum::<i32>();
            from_lanes(|lane| lanes(sums)[lane].wrapping_add(quad(lane)))
        }
        fn add(self, a: Self::W, b: Self::W) -> Self::W { from_lanes(|lane| lanes(a)[lane].wrapping_add(lanes(b)[lane])) }
        fn mul(self, a: Self::W, b: Self::W) -> Self::W { from_lanes(|lane| lanes(a)[lane].wrapping_mul(lanes(b)[lane])) }
        fn shift_right(self, bytes: Self::W, bits: i32) -> Self::W { from_lanes(|lane| lanes(bytes)[lane] >> bits) }
        fn to_shorts(self, bytes: Self::W) -> Self::W { from_shorts(|at| bytes[at].into()) }
        fn add_shorts(self, a: Self::W, b: Self::W) -> Self::W {
            from_shorts(|at| shorts(a)[at].wrapping_add(shorts(b)[at]))
        }
        fn mul_shorts(self, a: Self::W, factor: i16) -> Self::W { from_shorts(|at| shorts(a)[at].wrapping_mul(factor)) }
        fn dot_shorts(self, sums: Self::W, a: Self::W, b: Self::W) -> Self::W {
            let product = |at: usize| i32::from(shorts(a)[at]) * i32::from(shorts(b)[at]);
            self.add(sums, from_lanes(|lane| product(2 * lane).wrapping_add(product(2 * lane + 1))))
        }
        fn mix(self, bytes: [Self::W; 2], weights: [i16; 2], offset: i32, shift: i32) -> Self::W {
            let term = |input: usize, at: usize| i32::from(bytes[input][at]) * i32::from(weights[input]);
            from_fn(|at| ((term(0, at) + term(1, at) + offset) >> shift).clamp(0, 255) as u8)
        }
        fn xor(self, a: Self::W, b: Self::W) -> Self::W { from_fn(|at| a[at] ^ b[at]) }
        fn min_bytes(self, a: Self::W, b: Self::W) -> Self::W { from_fn(|at| a[at].min(b[at])) }
        fn max_bytes(self, a: Self::W, b: Self::W) -> Self::W { from_fn(|at| a[at].max(b[at])) }
        fn to_floats(self, bytes: Self::W) -> F32x4 { F32x4(lanes(bytes).map(|lane| lane as f32)) }
        fn round(self, floats: F32x4) -> Self::W { from_lanes(|lane| floats.0[lane].round_ties_even() as i32) }
        fn pack(self, four: [Self::W; 4]) -> Self::W { from_fn(|at| lanes(four[at / 4])[at % 4].clamp(0, 255) as u8) }
        fn unpack(self, bytes: Self::W) -> [Self::W; 4] { from_fn(|part| from_lanes(|lane| bytes[4 * part + lane].into())) }
        fn interleave(self, four: [Self::W; 4]) -> [Self::W; 4] { from_fn(|part| from_fn(|at| four[at % 4][4 * part + at / 4])) }
        fn look_up(self, bytes: Self::W, table: &[u8; 256]) -> Self::W { bytes.map(|byte| table[usize::from(byte)]) }
    }

    #[inline(always)]
    unsafe fn load_first(self, from: Ptr<u8>, count: usize) -> Self::W {
        let mut bytes = [0; 16];
        // SAFETY: the caller's promise.
        unsafe { copy_short(from, Ptr::of_mut(&mut bytes), count) };
        bytes
    }

    #[inline(always)]
    unsafe fn store_first(self, to: Ptr<u8>, bytes: Self::W, count: usize) {
        // SAFETY: the caller's promise.
        unsafe { copy_short(Ptr::of(&bytes), to, count) }
    }
}
