//! NEON: plain, with the dot product, or with the 8-bit matrix product too.
//!
//! All three multiply signed bytes by signed ones, and a tile takes eight steps of depth from one load of each row.
//! Multiplies are inline assembly: stable Rust has no intrinsics for the newer ones, and rewrites the plain ones into
//! slower forms.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::{Integers, copy_short};
use crate::ptr::{Ptr, Rows};
use crate::simd::neon::{self as floats, F32x4};
use crate::simd::{Simd, intrinsics};

pub(super) const PLAIN: u8 = 0;
pub(super) const DOT: u8 = 1;
pub(super) const MATRIX: u8 = 2;

#[derive(Clone, Copy)]
pub(crate) struct Neon<const LEVEL: u8>(());

/// Defines instructions that add to their first operand, in program order.
macro_rules! instructions {
    ($($feature:literal fn $name:ident = $template:literal;)+) => {$(
        #[inline]
        #[target_feature(enable = $feature)]
        fn $name(mut sums: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
            // SAFETY: the instruction belongs to the enabled feature, and touches only these registers.
            unsafe { asm!($template, inout(vreg) sums, in(vreg) a, in(vreg) b, options(nomem, nostack, preserves_flags)) };
            sums
        }
    )+};
}

instructions! {
    "dotprod" fn dot = "sdot {:v}.4s, {:v}.16b, {:v}.16b";
    "dotprod" fn dot_by_first_lane = "sdot {:v}.4s, {:v}.16b, {:v}.4b[0]";
    "dotprod" fn dot_by_second_lane = "sdot {:v}.4s, {:v}.16b, {:v}.4b[1]";
    "i8mm" fn two_by_two = "smmla {:v}.4s, {:v}.16b, {:v}.16b";
}

/// A register's bits as another type of lanes.
#[inline(always)]
fn seen<From: bytemuck::Pod, To: bytemuck::Pod>(register: From) -> To {
    bytemuck::cast(register)
}

impl<const LEVEL: u8> Neon<LEVEL> {
    intrinsics! {
        // The first halves of both, and their second halves.
        fn swap_halves(self, a: int32x4_t, b: int32x4_t) -> [int32x4_t; 2] {
            [seen(vzip1q_s64(seen(a), seen(b))), seen(vzip2q_s64(seen(a), seen(b)))]
        }
        fn shuffle(self, bytes: int32x4_t, order: [u8; 16]) -> int32x4_t { seen(vqtbl1q_u8(seen(bytes), seen(order))) }
    }

    /// Eight bytes of each row, in the form that [`Self::multiply`] takes.
    #[inline(always)]
    unsafe fn load_rows<const R: usize>(self, left: Rows<u8>) -> [[int32x4_t; 2]; R] {
        let mut rows = [[self.splat(0); 2]; R];
        // SAFETY: the caller's promise.
        unsafe {
            let (run, nothing) = (|row: usize| left.at(row, 0).cast::<int8x8_t>().read(), vdup_n_s8(0));
            for (row, halves) in rows.iter_mut().enumerate() {
                *halves = match LEVEL {
                    PLAIN => [seen(vmovl_s8(run(row))); 2],
                    DOT => [seen(vcombine_s8(run(row), nothing)); 2],
                    // A lone row stands first for two columns and second for the other two, which gives all four in order.
                    _ if R == 1 => [seen(vcombine_s8(run(0), nothing)), seen(vcombine_s8(nothing, run(0)))],
                    _ => [seen(vcombine_s8(run(row & !1), run(row | 1))); 2],
                };
            }
        }
        rows
    }

    /// Adds the products with one of the two vectors of weights that four columns have in a run.
    #[inline(always)]
    fn multiply<const HALF: usize, const R: usize, const N: usize>(
        self,
        sums: &mut [[int32x4_t; N]; R],
        vector: usize,
        rows: &[[int32x4_t; 2]; R],
        b: int32x4_t,
    ) {
        if LEVEL == PLAIN {
            // SAFETY: these are NEON's instructions, and touch only their registers.
            unsafe {
                let (low, high) = (vmovl_s8(vget_low_s8(seen(b))), vmovl_high_s8(seen(b)));
                macro_rules! steps {
                    ($($step:literal: $template:literal $weights:ident),+) => {$(
                        for (sums, a) in sums.iter_mut().zip(rows) {
                            asm!(
                                $template,
                                inout(vreg) sums[vector], in(vreg) $weights, in(vreg_low16) a[HALF], const 4 * HALF + $step,
                                options(nomem, nostack, preserves_flags),
                            );
                        }
                    )+};
                }
                steps!(
                    0: "smlal {:v}.4s, {:v}.4h, {:v}.h[{}]" low,
                    1: "smlal2 {:v}.4s, {:v}.8h, {:v}.h[{}]" low,
                    2: "smlal {:v}.4s, {:v}.4h, {:v}.h[{}]" high,
                    3: "smlal2 {:v}.4s, {:v}.8h, {:v}.h[{}]" high
                );
            }
            return;
        }
        for (row, (sums, a)) in sums.iter_mut().zip(rows).enumerate() {
            let (sum, a) = (&mut sums[vector], a[HALF]);
            // SAFETY: the token proves that its level's instructions exist.
            unsafe {
                match (LEVEL, HALF) {
                    (DOT, 0) => *sum = dot_by_first_lane(*sum, b, a),
                    (DOT, _) => *sum = dot_by_second_lane(*sum, b, a),
                    _ if R == 1 || row % 2 == HALF => *sum = two_by_two(*sum, a, b),
                    _ => {}
                }
            }
        }
    }
}

impl<const LEVEL: u8> Integers for Neon<LEVEL> {
    type Float = floats::Neon;
    type W = int32x4_t;
    const HAS_DOT: bool = LEVEL >= DOT;
    const SIGNED: bool = true;
    const RUN: usize = 8;
    const WINOGRAD_PAYS: bool = LEVEL == PLAIN;

    fn detect() -> Option<Self> {
        let found = [true, is_aarch64_feature_detected!("dotprod"), is_aarch64_feature_detected!("i8mm")];
        found[..=LEVEL.into()].iter().all(|&found| found).then_some(Self(()))
    }

    #[inline(always)]
    fn floats(self) -> Self::Float {
        floats::Neon
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "dotprod")]
        #[inline(never)]
        fn with_dot<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        #[target_feature(enable = "dotprod,i8mm")]
        #[inline(never)]
        fn with_matrix<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `detect` found these features.
        unsafe {
            match LEVEL {
                _ if const { LEVEL == MATRIX } => with_matrix(kernel),
                _ if const { LEVEL == DOT } => with_dot(kernel),
                _ => floats::Neon.enter(kernel),
            }
        }
    }

    intrinsics! {
        fn splat(self, lane: i32) -> int32x4_t { vdupq_n_s32(lane) }
        fn dot(self, sums: int32x4_t, activations: int32x4_t, weights: int32x4_t) -> int32x4_t {
            if LEVEL >= DOT {
                return dot(sums, activations, weights);
            }
            // Two products may not fit 16 bits together, so they are widened as they are added.
            let (low, high): (int16x8_t, int16x8_t);
            asm!(
                "smull {low:v}.8h, {a:v}.8b, {b:v}.8b",
                "smull2 {high:v}.8h, {a:v}.16b, {b:v}.16b",
                low = out(vreg) low, high = lateout(vreg) high, a = in(vreg) activations, b = in(vreg) weights,
                options(nomem, nostack, preserves_flags),
            );
            vpadalq_s16(vpadalq_s16(sums, vuzp1q_s16(low, high)), vuzp2q_s16(low, high))
        }
        fn add(self, a: int32x4_t, b: int32x4_t) -> int32x4_t { vaddq_s32(a, b) }
        fn mul(self, a: int32x4_t, b: int32x4_t) -> int32x4_t { vmulq_s32(a, b) }
        fn shift_right(self, lanes: int32x4_t, bits: i32) -> int32x4_t { vshlq_s32(lanes, self.splat(-bits)) }
        fn to_shorts(self, bytes: int32x4_t) -> int32x4_t { seen(vmovl_u8(vget_low_u8(seen(bytes)))) }
        fn add_shorts(self, a: int32x4_t, b: int32x4_t) -> int32x4_t { seen(vaddq_s16(seen(a), seen(b))) }
        fn mul_shorts(self, shorts: int32x4_t, factor: i16) -> int32x4_t { seen(vmulq_n_s16(seen(shorts), factor)) }
        // A tile takes each operand apart once for all of its products.
        fn dot_shorts(self, sums: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
            const EVEN_THEN_ODD: [u8; 16] = [0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15];
            let (mut sums, a, b) = (sums, self.shuffle(a, EVEN_THEN_ODD), self.shuffle(b, EVEN_THEN_ODD));
            asm!(
                "smlal {0:v}.4s, {1:v}.4h, {2:v}.4h",
                "smlal2 {0:v}.4s, {1:v}.8h, {2:v}.8h",
                inout(vreg) sums, in(vreg) a, in(vreg) b,
                options(nomem, nostack, preserves_flags),
            );
            sums
        }
        fn mix(self, bytes: [int32x4_t; 2], weights: [i16; 2], offset: i32, shift: i32) -> int32x4_t {
            let mut lanes = [self.splat(offset); 4];
            for (bytes, weight) in bytes.into_iter().zip(weights) {
                let halves: [int16x8_t; 2] = [seen(self.to_shorts(bytes)), seen(vmovl_high_u8(seen(bytes)))];
                for (lanes, half) in lanes.as_chunks_mut::<2>().0.iter_mut().zip(halves) {
                    *lanes = [vmlal_n_s16(lanes[0], vget_low_s16(half), weight), vmlal_high_n_s16(lanes[1], half, weight)];
                }
            }
            self.pack(lanes.map(|lanes| self.shift_right(lanes, shift)))
        }
        fn xor(self, a: int32x4_t, b: int32x4_t) -> int32x4_t { veorq_s32(a, b) }
        fn min_bytes(self, a: int32x4_t, b: int32x4_t) -> int32x4_t { seen(vminq_u8(seen(a), seen(b))) }
        fn max_bytes(self, a: int32x4_t, b: int32x4_t) -> int32x4_t { seen(vmaxq_u8(seen(a), seen(b))) }
        fn to_floats(self, lanes: int32x4_t) -> F32x4 { F32x4(vcvtq_f32_s32(lanes)) }
        fn round(self, floats: F32x4) -> int32x4_t { vcvtnq_s32_f32(floats.0) }
        fn pack(self, lanes: [int32x4_t; 4]) -> int32x4_t {
            let [a, b, c, d] = lanes;
            seen(vqmovun_high_s16(vqmovun_s16(vqmovn_high_s32(vqmovn_s32(a), b)), vqmovn_high_s32(vqmovn_s32(c), d)))
        }
        fn unpack(self, bytes: int32x4_t) -> [int32x4_t; 4] {
            let (low, high) = (vmovl_u8(vget_low_u8(seen(bytes))), vmovl_high_u8(seen(bytes)));
            seen([vmovl_u16(vget_low_u16(low)), vmovl_high_u16(low), vmovl_u16(vget_low_u16(high)), vmovl_high_u16(high)])
        }
        fn interleave(self, bytes: [int32x4_t; 4]) -> [int32x4_t; 4] {
            let [a, b, c, d]: [uint8x16_t; 4] = seen(bytes);
            let (first, second) = (vzipq_u8(a, b), vzipq_u8(c, d));
            let (low, high) = (vzipq_u16(seen(first.0), seen(second.0)), vzipq_u16(seen(first.1), seen(second.1)));
            seen([low.0, low.1, high.0, high.1])
        }
        // A quarter of the table at a time. An index outside it leaves what was found before.
        fn look_up(self, bytes: int32x4_t, table: &[u8; 256]) -> int32x4_t {
            let (mut found, mut indices) = (vdupq_n_u8(0), seen(bytes));
            for entries in table.as_chunks::<64>().0 {
                found = vqtbx4q_u8(found, seen(*entries), indices);
                indices = vsubq_u8(indices, vdupq_n_u8(64));
            }
            seen(found)
        }
    }

    /// Plain NEON wants each step's four columns together, and the matrix product each column's eight steps.
    fn arrange_weights(self, panel: &mut [u8], columns: usize) {
        const BY_STEP: [u8; 16] = [0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15];
        for run in panel.as_chunks_mut::<16>().0.chunks_exact_mut(2 * columns / Self::LANES) {
            let (first, second) = run.split_at_mut(columns / Self::LANES);
            for (first, second) in first.iter_mut().zip(second) {
                let (a, b) = (seen(*first), seen(*second));
                [*first, *second] = match LEVEL {
                    PLAIN => seen([self.shuffle(a, BY_STEP), self.shuffle(b, BY_STEP)]),
                    DOT => return,
                    // SAFETY: these are NEON's instructions, and touch no memory.
                    _ => unsafe { seen([vzip1q_s32(a, b), vzip2q_s32(a, b)]) },
                };
            }
        }
    }

    /// The matrix product keeps two columns of two rows in a register.
    #[inline(always)]
    fn arrange_sums<const R: usize, const N: usize>(self, sums: &mut [[int32x4_t; N]; R]) {
        if LEVEL == MATRIX {
            for [upper, lower] in sums.as_chunks_mut().0 {
                for (upper, lower) in upper.iter_mut().zip(lower) {
                    [*upper, *lower] = self.swap_halves(*upper, *lower);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn accumulate_run<const R: usize, const N: usize>(
        self,
        sums: &mut [[int32x4_t; N]; R],
        left: Rows<u8>,
        weights: Ptr<u8>,
    ) {
        const { assert!(N <= 4 && (R == 1 || R.is_multiple_of(2))) };
        // SAFETY: the caller's promise.
        unsafe {
            let rows = self.load_rows::<R>(left);
            // Spelled out, since the sums stay in registers only if the vectors are unrolled. They load in pairs.
            macro_rules! half {
                ($half:literal: $($vector:literal)+) => {$(
                    if $vector < N {
                        let load = |vector: usize| self.load(weights.add(($half * N + vector) * Self::BYTES));
                        let pair = [load($vector), load(usize::min($vector + 1, N - 1))];
                        self.multiply::<$half, R, N>(sums, $vector, &rows, pair[0]);
                        if $vector + 1 < N {
                            self.multiply::<$half, R, N>(sums, $vector + 1, &rows, pair[1]);
                        }
                    }
                )+};
            }
            half!(0: 0 2);
            half!(1: 0 2);
        }
    }

    #[inline(always)]
    unsafe fn load_first(self, from: Ptr<u8>, count: usize) -> int32x4_t {
        // SAFETY: the caller's promise; the array is as long as a register.
        unsafe {
            match count {
                16 => self.load(from),
                8 => seen(vcombine_u8(from.cast().read(), vdup_n_u8(0))),
                _ => {
                    let mut bytes = [0; 16];
                    copy_short(from, Ptr::of_mut(&mut bytes), count);
                    seen(bytes)
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn store_first(self, to: Ptr<u8>, bytes: int32x4_t, count: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            match count {
                16 => self.store(to, bytes),
                8 => to.cast().write(vget_low_s32(bytes)),
                _ => copy_short(Ptr::of(&[bytes]).cast(), to, count),
            }
        }
    }
}
