//! The SIMD layer for 8-bit kernels. As with [`Simd`], holding a token proves that its instructions exist, and code
//! that uses one must be inlined into its [`Integers::enter`].

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod portable;

use super::Simd;
use crate::ptr::Ptr;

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

    fn detect() -> Option<Self>;

    fn floats(self) -> Self::Float;

    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;

    fn splat(self, lane: i32) -> Self::W;

    #[inline(always)]
    fn splat_byte(self, byte: u8) -> Self::W {
        self.splat(i32::from_ne_bytes([byte; 4]))
    }

    /// Adds to each lane the exact products of its four unsigned bytes with its four signed ones.
    fn dot(self, sums: Self::W, unsigned: Self::W, signed: Self::W) -> Self::W;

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
            $crate::simd::integers::IntegerSet::Portable($token) => $body,
        }
    };
}

pub(crate) use with_integers;

impl IntegerSet {
    /// The best set that this machine has of at most this many lanes, with or without VNNI.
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
        ];
        let found = sets.into_iter().flatten().find(|set: &Self| set.lanes() <= lanes);
        found.unwrap_or(Self::Portable(super::portable::Portable))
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
