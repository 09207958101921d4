//! Compiled loops for the few one-input maps that follow most layers, where decoding would cost as much as the work.

use corten_ir::{Binary, Unary};

use super::code::{Instruction, Source};
use crate::axes::chunks;
use crate::ptr::Rows;
use crate::simd::{Quad, Simd, Vector, math};

#[derive(Clone, Copy)]
pub(super) enum Activation {
    Gelu,
    GeluTanh,
    Silu,
    /// `max(x * slope, x)`, for a positive slope.
    Leaky(f32),
    /// `x * clamp(x * factor + addend)`, as in hard swish.
    Gated {
        factor: f32,
        addend: f32,
        low: f32,
        high: f32,
    },
}

impl Activation {
    /// The activation that `code` computes, and the number of its input.
    pub fn of(code: &[Instruction]) -> Option<(Self, usize)> {
        let (&Instruction::Load(Source::Input(input)), rest) = code.split_first()? else { return None };
        let activation = match *rest {
            [Instruction::Unary(Unary::Gelu)] => Self::Gelu,
            [Instruction::Unary(Unary::GeluTanh)] => Self::GeluTanh,
            [Instruction::Unary(Unary::Silu)] => Self::Silu,
            [Instruction::Line { factor, addend, low, high }, Instruction::Binary(Binary::Mul, x)]
                if x == Source::Input(input) =>
            {
                Self::Gated { factor, addend, low, high }
            }
            [
                Instruction::Line { factor, addend: 0.0, low: f32::NEG_INFINITY, high: f32::INFINITY },
                Instruction::Binary(Binary::Max, x),
            ] if x == Source::Input(input) && factor.is_normal() && factor > 0.0 => Self::Leaky(factor),
            _ => return None,
        };
        Some((activation, input))
    }

    /// # Safety
    /// As for [`super::Code::run`].
    #[expect(clippy::redundant_closure, reason = "only a closure can be told to inline where it is passed")]
    pub unsafe fn run<S: Simd>(self, simd: S, from: Rows, to: Rows, size: (usize, usize)) {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Gelu => apply(
                    simd,
                    from,
                    to,
                    size,
                    #[inline(always)]
                    |x| math::gelu(x),
                ),
                Self::GeluTanh => apply(
                    simd,
                    from,
                    to,
                    size,
                    #[inline(always)]
                    |x| math::gelu_tanh(x),
                ),
                Self::Silu => apply(
                    simd,
                    from,
                    to,
                    size,
                    #[inline(always)]
                    |x| math::silu(x),
                ),
                Self::Leaky(slope) => apply(
                    simd,
                    from,
                    to,
                    size,
                    #[inline(always)]
                    move |x| (x * x.like(slope)).max(x),
                ),
                Self::Gated { factor, addend, low, high } => {
                    apply(
                        simd,
                        from,
                        to,
                        size,
                        #[inline(always)]
                        move |x| x * x.mul_add(x.like(factor), x.like(addend)).clamp(low, high),
                    );
                }
            }
        }
    }
}

/// Takes four rows at a time. A row that is left over is cut into four.
#[inline(always)]
unsafe fn apply<S: Simd>(simd: S, from: Rows, to: Rows, (rows, columns): (usize, usize), function: impl Function<S>) {
    simd.enter(
        #[inline(always)]
        move || {
            let (quarter, whole) = (columns / (4 * S::LANES) * S::LANES, rows / 4 * 4);
            // SAFETY: the caller's promise; each block lies within the rows and columns.
            unsafe {
                for row in 0..rows / 4 {
                    four_rows(simd, from.from(4 * row, 0), to.from(4 * row, 0), columns, function);
                }
                for row in whole..rows {
                    four_rows(
                        simd,
                        Rows::dense(from.at(row, 0), quarter),
                        Rows::dense(to.at(row, 0), quarter),
                        quarter,
                        function,
                    );
                    let (from, to) =
                        (Rows::dense(from.at(row, 4 * quarter), 0), Rows::dense(to.at(row, 4 * quarter), 0));
                    four_rows(simd, from, to, columns - 4 * quarter, function);
                }
            }
        },
    );
}

trait Function<S: Simd>: Fn(Quad<S::V>) -> Quad<S::V> + Copy {}

impl<S: Simd, F: Fn(Quad<S::V>) -> Quad<S::V> + Copy> Function<S> for F {}

#[inline(always)]
unsafe fn four_rows<S: Simd>(simd: S, from: Rows, to: Rows, columns: usize, function: impl Function<S>) {
    for lanes in chunks(0..columns, S::LANES) {
        let mut vectors = [simd.splat(0.0); 4];
        // SAFETY: the caller's promise.
        unsafe {
            for (row, vector) in vectors.iter_mut().enumerate() {
                *vector = simd.load_first(from.at(row, lanes.start), lanes.len());
            }
            for (row, vector) in function(Quad::of(vectors)).split().iter().enumerate() {
                vector.store_first(to.at(row, lanes.start), lanes.len());
            }
        }
    }
}
