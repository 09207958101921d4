//! Four steps of a tile from one load of each row, for instruction sets that multiply [by lane](Simd::BY_LANE).

use super::{Simd, Vector};

/// The steps of depth that one vector of each row holds.
pub(crate) const STEPS: usize = 4;

/// Adds each of `rows`' lanes times its own `N` vectors of weights, which `weights` loads in order.
///
/// The weights pass through two registers. With those, 6 rows and their 24 sums fill all 32.
#[inline(always)]
pub(crate) fn accumulate<S: Simd, const R: usize, const N: usize>(
    sums: &mut [[S::V; N]; R],
    rows: [S::V; R],
    weights: impl Fn(usize) -> S::V,
) {
    let mut next = weights(0);
    macro_rules! lanes {
        ($($lane:literal)+) => {$(
            for vector in 0..N {
                let (b, following) = (next, $lane * N + vector + 1);
                if following < STEPS * N {
                    next = weights(following);
                }
                for (sums, &a) in sums.iter_mut().zip(&rows) {
                    sums[vector] = sums[vector].accumulate_lane::<$lane>(a, b);
                }
            }
        )+};
    }
    lanes!(0 1 2 3);
}
