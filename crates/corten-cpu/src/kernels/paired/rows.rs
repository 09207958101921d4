//! Balances the activations, a row at a time.

use super::{BLOCK, RUN, normalizer};
use crate::axes::{Split, chunks};
use crate::ptr::{Ptr, Rows};
use crate::simd::{Simd, Vector};

/// Pairing rounds in proportion to all of a row, and the ordinary kernel to the part that meets strong weights. A row
/// whose energy there is less than this share goes to the ordinary kernel.
const LEAST_USEFUL_SHARE: f32 = 1.0 / 16.0;

/// What the paired kernel must know about one row.
#[derive(Clone, Copy, Default)]
pub(in crate::kernels) struct RowTerms {
    /// Undoes the row's scaling. It is zero if the row was left as it was, for the ordinary kernel.
    pub unscale: f32,
    /// Minus the sum of the pairs' `±a₀a₁`.
    pub correction: f32,
}

impl RowTerms {
    pub fn may_pair(self) -> bool {
        self.unscale != 0.0
    }
}

/// Copies a row, scaled to a root mean square near one, with each pass of it in a row of `passes`.
///
/// # Safety
/// As many elements as there are `strengths` may be read from `from` and written to `passes`.
#[inline(always)]
pub(in crate::kernels) unsafe fn balance_row<S: Simd>(
    simd: S,
    from: Ptr<f32>,
    (passes, cuts): (Rows, Split),
    strengths: &[f32],
) -> RowTerms {
    let (depth, strengths, zero) = (strengths.len(), Ptr::of(strengths), simd.splat(0.0));
    let (mut energy, mut useful, mut pairs) = (zero, [zero; 3], zero);
    // SAFETY: the caller's promise.
    unsafe {
        for block in 0..depth / BLOCK {
            pairs = zero - pairs;
            for vector in 0..RUN / S::LANES {
                let (at, mut a, mut squares) = (block * BLOCK + vector * S::LANES, [zero; 3], [zero; 3]);
                for run in 0..3 {
                    a[run] = simd.load(from.add(at + run * RUN));
                    squares[run] = a[run] * a[run];
                    useful[run] = squares[run].mul_add(simd.load(strengths.add(at + run * RUN)), useful[run]);
                }
                (energy, pairs) = (energy + (squares[0] + squares[1] + squares[2]), a[0].mul_add(a[1], pairs));
            }
        }
        for lanes in chunks(depth / BLOCK * BLOCK..depth, S::LANES) {
            let a = simd.load_first(from.add(lanes.start), lanes.len());
            energy = a.mul_add(a, energy);
            useful[0] = (a * a).mul_add(simd.load_first(strengths.add(lanes.start), lanes.len()), useful[0]);
        }
        let (energy, useful) = (energy.sum(), (useful[0] + useful[1] + useful[2]).sum());
        let may_pair = (1e-24..1e24).contains(&energy) && useful >= LEAST_USEFUL_SHARE * energy;
        let scale = if may_pair { normalizer((energy * (1.0 / depth as f32)).sqrt()) } else { 1.0 };
        for (pass, steps) in cuts.iter().enumerate() {
            simd.copy_scaled(from.add(steps.start), passes.at(pass, 0), steps.len(), scale);
        }
        // The sum changed sign before each block, so the first block's part is now negated if their number is even.
        let correction = pairs.sum() * scale * if (depth / BLOCK).is_multiple_of(2) { scale } else { -scale };
        RowTerms { unscale: if may_pair { 1.0 / scale } else { 0.0 }, correction }
    }
}
