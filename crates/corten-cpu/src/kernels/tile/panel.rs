//! The right operand, and the formats that it may be stored in.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::ptr::{Ptr, Rows};
use crate::simd::{Simd, Vector};

/// How a panel stores its numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::kernels) enum Format {
    F32,
    BF16,
    F16,
    /// Rounded to `bfloat16`, with two steps in the place of each `float32`. The left operand must be so too.
    Pairs,
    /// The same in [fixed point](crate::kernels::paired::fixed), which only the paired kernel multiplies.
    Shorts,
}

impl Format {
    pub fn size(self) -> usize {
        if matches!(self, Self::BF16 | Self::F16) { 2 } else { 4 }
    }

    /// Fills `bytes` with the first `numbers`, which are paired already if that is the format. Says whether all survived.
    pub fn store(self, numbers: &[f32], bytes: &mut [u8]) -> bool {
        const RUN: usize = 1024;
        match self {
            Self::F32 | Self::Pairs | Self::Shorts => {
                bytes.copy_from_slice(&bytemuck::cast_slice(numbers)[..bytes.len()]);
                true
            }
            Self::BF16 => numbers.iter().zip(bytes.as_chunks_mut().0).fold(true, |exact, (number, slot)| {
                *slot = ((number.to_bits() >> 16) as u16).to_ne_bytes();
                exact & (number.to_bits() as u16 == 0)
            }),
            Self::F16 => numbers.chunks(RUN).zip(bytes.chunks_mut(2 * RUN)).all(|(numbers, bytes)| {
                let (narrow, back) = (&mut [f16::ZERO; RUN][..numbers.len()], &mut [0.0; RUN][..numbers.len()]);
                narrow.convert_from_f32_slice(numbers);
                narrow.convert_to_f32_slice(back);
                bytes.copy_from_slice(bytemuck::cast_slice(narrow));
                numbers.iter().zip(&*back).fold(true, |exact, (number, back)| exact & (number - back == 0.0))
            }),
        }
    }
}

/// The right operand: one row per step of each tap, of `columns` numbers padded to whole vectors.
#[derive(Clone, Copy)]
pub(in crate::kernels) struct Panel {
    pub start: Ptr<u8>,
    pub format: Format,
    pub columns: usize,
}

impl Panel {
    #[inline(always)]
    pub fn of(start: Ptr<f32>, columns: usize) -> Self {
        Self { start: start.cast(), format: Format::F32, columns }
    }

    #[inline(always)]
    pub fn row_bytes<S: Simd>(self) -> usize {
        self.columns.next_multiple_of(S::LANES) * self.format.size()
    }

    /// The first `rows` as `float32`: where they are, or else copied to `spare`.
    ///
    /// # Safety
    /// The panel has that many rows, and `spare` has room for them.
    pub unsafe fn widened<S: Simd>(self, simd: S, rows: usize, spare: Ptr<f32>) -> Self {
        unsafe fn widen<S: Simd, T: Stored>(simd: S, from: Ptr<T>, to: Ptr<f32>, vectors: usize) {
            simd.enter(
                #[inline(always)]
                move || {
                    for vector in 0..vectors {
                        // SAFETY: the caller's promise.
                        unsafe { T::load(simd, from.add(vector * S::LANES)).store(to.add(vector * S::LANES)) };
                    }
                },
            );
        }
        let vectors = rows * self.columns.div_ceil(S::LANES);
        // SAFETY: the caller's promise.
        unsafe {
            match self.format {
                Format::F32 | Format::Pairs | Format::Shorts => return self,
                Format::BF16 => widen::<S, bf16>(simd, self.start.cast(), spare, vectors),
                Format::F16 => widen::<S, f16>(simd, self.start.cast(), spare, vectors),
            }
        }
        Self::of(spare, self.columns)
    }

    /// Rounds the first `rows` of a `float32` panel to [`Format::Pairs`], in place.
    ///
    /// # Safety
    /// The processor multiplies `bfloat16`. The panel has that many rows, and is this thread's to write.
    pub unsafe fn rounded<S: Simd>(self, simd: S, rows: usize) -> Self {
        let width = self.columns.next_multiple_of(S::LANES);
        let numbers = Rows::dense(self.start.cast::<f32>(), width);
        simd.enter(
            #[inline(always)]
            // SAFETY: the caller's promise.
            move || unsafe {
                for pair in 0..rows.div_ceil(2) {
                    for at in (0..width / S::LANES).map(|vector| vector * S::LANES) {
                        let has_second = 2 * pair + 1 < rows;
                        let second = if has_second { simd.load(numbers.at(2 * pair + 1, at)) } else { simd.splat(0.0) };
                        simd.pair_bf16(simd.load(numbers.at(2 * pair, at)), second).store(numbers.at(pair, at));
                    }
                }
            },
        );
        Self { format: Format::Pairs, ..self }
    }

    /// The panel without its first `rows`.
    #[inline(always)]
    pub fn skip<S: Simd>(self, rows: usize) -> Self {
        Self { start: self.start.add(rows * self.row_bytes::<S>()), ..self }
    }
}

pub(super) trait Stored: Copy {
    unsafe fn load<S: Simd>(simd: S, from: Ptr<Self>) -> S::V;

    #[inline(always)]
    unsafe fn accumulate<S: Simd>(_: S, sum: S::V, a: S::V, b: S::V) -> S::V {
        a.mul_add(b, sum)
    }
}

impl Stored for [bf16; 2] {
    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, from: Ptr<Self>) -> S::V {
        // SAFETY: the caller's promise.
        unsafe { simd.load(from.cast()) }
    }

    #[inline(always)]
    unsafe fn accumulate<S: Simd>(simd: S, sum: S::V, a: S::V, b: S::V) -> S::V {
        // SAFETY: a panel of pairs could be made, so the processor multiplies them.
        unsafe { simd.dot_bf16(sum, a, b) }
    }
}

macro_rules! stored {
    ($($number:ty: $load:ident),+) => {$(
        impl Stored for $number {
            #[inline(always)]
            unsafe fn load<S: Simd>(simd: S, from: Ptr<Self>) -> S::V {
                // SAFETY: the caller's promise.
                unsafe { simd.$load(from) }
            }
        }
    )+};
}

stored!(f32: load, bf16: load_bf16, f16: load_f16);
