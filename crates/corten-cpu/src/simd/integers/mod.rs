//! The SIMD layer for 8-bit kernels. As with [`Simd`], holding a token proves that its instructions exist, and code
//! that uses one must be inlined into its [`Integers::enter`].

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(not(target_arch = "aarch64"))]
mod portable;

use super::Simd;
use crate::ptr::{Ptr, Rows};

pub(crate) type Floats<I> = <<I as Integers>::Float as Simd>::V;

/// For all loads and stores: the bytes lie inside the buffer, and no other thread is writing or, for a store, using them.
pub(crate) trait Integers: Copy + Send + Sync + 'static {
    /// The `float32` token of the same width.
    type Float: Simd;
    /// A register, seen as `int32` lanes or as four bytes to each.
    type W: Copy;
    const LANES: usize = Self::Float::LANES;
    const BYTES: usize = 4 * Self::LANES;
    /// How many vectors wide a matmul tile is.
    const PANEL_VECTORS: usize = Self::Float::PANEL_VECTORS;
    /// Whether [`Self::dot`] is one instruction, which leaves registers for a taller tile.
    const HAS_DOT: bool;
    /// Whether [`Self::dot`] takes signed activations rather than unsigned ones. Weights are always signed.
    const SIGNED: bool = false;
    /// The steps of depth in [`Self::accumulate_run`]. Rows and weights are padded to a multiple.
    const RUN: usize = 4;
    /// Whether [`Self::dot_shorts`] is so near to bytes in speed that a quarter as many products are a gain.
    const WINOGRAD_PAYS: bool = true;

    fn detect() -> Option<Self>;

    fn floats(self) -> Self::Float;

    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;

    fn splat(self, lane: i32) -> Self::W;

    #[inline(always)]
    fn splat_byte(self, byte: u8) -> Self::W {
        self.splat(i32::from_ne_bytes([byte; 4]))
    }

    /// The number that [`Self::dot`] takes this activation for.
    #[inline(always)]
    fn value(self, activation: u8) -> i32 {
        if Self::SIGNED { activation.cast_signed().into() } else { activation.into() }
    }

    /// Adds to each lane the exact products of its four activations with its four weights.
    fn dot(self, sums: Self::W, activations: Self::W, weights: Self::W) -> Self::W;

    /// Puts a panel of `[depth / 4, columns, 4]` into the order in which [`Self::accumulate_run`] reads it.
    fn arrange_weights(self, _panel: &mut [u8], _columns: usize) {}

    /// Puts rows of sums into the order in which [`Self::accumulate_run`] keeps them, or back.
    #[inline(always)]
    fn arrange_sums<const R: usize, const N: usize>(self, _sums: &mut [[Self::W; N]; R]) {}

    /// Adds to a tile the products of one run of each row with one of a panel that is `N` vectors wide.
    #[inline(always)]
    unsafe fn accumulate_run<const R: usize, const N: usize>(
        self,
        sums: &mut [[Self::W; N]; R],
        left: Rows<u8>,
        weights: Ptr<u8>,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            let mut b = [self.splat(0); N];
            for (vector, b) in b.iter_mut().enumerate() {
                *b = self.load(weights.add(vector * Self::BYTES));
            }
            for (row, sums) in sums.iter_mut().enumerate() {
                let a = self.splat(left.at(row, 0).cast::<i32>().read());
                for (sum, &b) in sums.iter_mut().zip(&b) {
                    *sum = self.dot(*sum, a, b);
                }
            }
        }
    }

    fn add(self, a: Self::W, b: Self::W) -> Self::W;

    fn mul(self, a: Self::W, b: Self::W) -> Self::W;

    /// Keeps each lane's sign.
    fn shift_right(self, lanes: Self::W, bits: i32) -> Self::W;

    /// The first half of the bytes, unsigned, as `int16`.
    fn to_shorts(self, bytes: Self::W) -> Self::W;

    fn add_shorts(self, a: Self::W, b: Self::W) -> Self::W;

    fn mul_shorts(self, shorts: Self::W, factor: i16) -> Self::W;

    /// Adds to each lane the products of its two `int16` in `a` and in `b`, wrapping.
    fn dot_shorts(self, sums: Self::W, a: Self::W, b: Self::W) -> Self::W;

    /// `(a * weights[0] + b * weights[1] + offset) >> shift` for each pair of unsigned bytes, saturated to one.
    fn mix(self, bytes: [Self::W; 2], weights: [i16; 2], offset: i32, shift: i32) -> Self::W;

    fn xor(self, a: Self::W, b: Self::W) -> Self::W;

    fn min_bytes(self, a: Self::W, b: Self::W) -> Self::W;

    fn max_bytes(self, a: Self::W, b: Self::W) -> Self::W;

    fn to_floats(self, lanes: Self::W) -> Floats<Self>;

    /// To the nearest integer, halves to even, for numbers that `int32` holds.
    fn round(self, floats: Floats<Self>) -> Self::W;

    /// Each lane in order, saturated to an unsigned byte.
    fn pack(self, lanes: [Self::W; 4]) -> Self::W;

    /// The inverse of [`Self::pack`].
    fn unpack(self, bytes: Self::W) -> [Self::W; 4];

    /// One lane for each position, which holds that byte of each of the four.
    fn interleave(self, bytes: [Self::W; 4]) -> [Self::W; 4];

    fn look_up(self, bytes: Self::W, table: &[u8; 256]) -> Self::W;

    /// Reads `count` bytes, at most all, and zeroes the others.
    unsafe fn load_first(self, from: Ptr<u8>, count: usize) -> Self::W;

    /// Writes `count` bytes, at most all.
    unsafe fn store_first(self, to: Ptr<u8>, bytes: Self::W, count: usize);

    #[inline(always)]
    unsafe fn load(self, from: Ptr<u8>) -> Self::W {
        // SAFETY: the caller's promise; any bytes are a register.
        unsafe { from.cast().read() }
    }

    #[inline(always)]
    unsafe fn store(self, to: Ptr<u8>, bytes: Self::W) {
        // SAFETY: the caller's promise.
        unsafe { to.cast().write(bytes) }
    }
}

/// Copies fewer than 32 bytes as two pieces that may overlap, which unlike a call leaves the registers alone.
///
/// # Safety
/// As for [`Ptr::copy_from`].
#[inline(always)]
unsafe fn copy_short(from: Ptr<u8>, to: Ptr<u8>, count: usize) {
    macro_rules! ends {
        ($($size:literal)+) => {$(
            if count >= $size {
                to.copy_from(from, $size);
                return to.add(count - $size).copy_from(from.add(count - $size), $size);
            }
        )+};
    }
    // SAFETY: the caller's promise; both pieces lie within `count`.
    unsafe {
        ends!(16 8 4 2 1);
    }
}

/// Whichever token a model's kernels use. Only their inner loops are compiled for each: see [`with_integers`].
#[derive(Clone, Copy)]
pub(crate) enum IntegerSet {
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(avx512::Avx512<true>),
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512<false>),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(avx2::Avx2<true>),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2<false>),
    #[cfg(target_arch = "aarch64")]
    NeonMatrix(neon::Neon<{ neon::MATRIX }>),
    #[cfg(target_arch = "aarch64")]
    NeonDot(neon::Neon<{ neon::DOT }>),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon<{ neon::PLAIN }>),
    #[cfg(not(target_arch = "aarch64"))]
    Portable(super::portable::Portable),
}

/// Evaluates `$body` with the set's own token as `$token`.
macro_rules! with_integers {
    ($set:expr, |$token:ident| $body:expr) => {
        match $set {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::integers::IntegerSet::Avx512Vnni($token) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::integers::IntegerSet::Avx512($token) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::integers::IntegerSet::AvxVnni($token) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::integers::IntegerSet::Avx2($token) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::simd::integers::IntegerSet::NeonMatrix($token) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::simd::integers::IntegerSet::NeonDot($token) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::simd::integers::IntegerSet::Neon($token) => $body,
            #[cfg(not(target_arch = "aarch64"))]
            $crate::simd::integers::IntegerSet::Portable($token) => $body,
        }
    };
}

pub(crate) use with_integers;

impl IntegerSet {
    /// The best set that this machine has of at most this many lanes, with or without VNNI or Arm's dot products.
    pub fn best(lanes: usize, vnni: bool) -> Self {
        let sets = [
            #[cfg(target_arch = "x86_64")]
            Integers::detect().map(Self::Avx512Vnni).filter(|_| vnni),
            #[cfg(target_arch = "x86_64")]
            Integers::detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            Integers::detect().map(Self::AvxVnni).filter(|_| vnni),
            #[cfg(target_arch = "x86_64")]
            Integers::detect().map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            Integers::detect().map(Self::NeonMatrix).filter(|_| vnni),
            #[cfg(target_arch = "aarch64")]
            Integers::detect().map(Self::NeonDot).filter(|_| vnni),
            #[cfg(target_arch = "aarch64")]
            Integers::detect().map(Self::Neon),
            #[cfg(not(target_arch = "aarch64"))]
            Integers::detect().map(Self::Portable),
        ];
        sets.into_iter().flatten().find(|set: &Self| set.lanes() <= lanes).expect("the last is always there")
    }

    pub fn is_portable(self) -> bool {
        match self {
            #[cfg(not(target_arch = "aarch64"))]
            Self::Portable(_) => true,
            #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
            _ => false,
        }
    }

    pub fn is_signed(self) -> bool {
        fn of<I: Integers>(_: I) -> bool {
            I::SIGNED
        }
        with_integers!(self, |token| of(token))
    }

    pub fn run(self) -> usize {
        fn of<I: Integers>(_: I) -> usize {
            I::RUN
        }
        with_integers!(self, |token| of(token))
    }

    pub fn winograd_pays(self) -> bool {
        fn of<I: Integers>(_: I) -> bool {
            I::WINOGRAD_PAYS
        }
        with_integers!(self, |token| of(token))
    }

    pub fn lanes(self) -> usize {
        fn of<I: Integers>(_: I) -> usize {
            I::LANES
        }
        with_integers!(self, |token| of(token))
    }

    /// How many columns wide a matmul tile is.
    pub fn panel(self) -> usize {
        fn of<I: Integers>(_: I) -> usize {
            I::LANES * I::PANEL_VECTORS
        }
        with_integers!(self, |token| of(token))
    }
}
