//! Matrix products that keep a processor's adders busy as well as its multipliers.
//!
//! AMD's cores have two adders beside their two multiply-adders, and an ordinary product leaves them idle. Winograd's
//! inner product (1968) trades a multiply for two additions:
//!
//! ```text
//! a₀b₀ + a₁b₁ = (a₀ + b₁)(a₁ + b₀) − a₀a₁ − b₀b₁
//! ```
//!
//! where the last two terms belong to a whole row and a whole column, and so cost next to nothing. Taking two steps of
//! every three this way fills all four units, for up to one and a half times the multiply-add peak.
//!
//! The sums round well only if `a` and `b` are of a size. So [`columns`] scales the weights and [`rows`] the
//! activations by powers of two, which is exact; and each leaves to the ordinary kernel whatever would still round
//! worse this way.

mod balance;
mod columns;
pub(super) mod fixed;
mod rows;
mod tile;

pub(super) use self::balance::{Balance, Balancer, Steps};
pub(super) use self::columns::PanelTerms;
pub(super) use self::rows::{RowTerms, balance_row};
pub(super) use self::tile::{Pass, prefetch};
use super::tile::PASS_DEPTH;
use crate::axes::Split;

/// A sum is taken in blocks of three runs of this length. Step `i` of the first run pairs with step `i` of the second,
/// and the third is multiplied plainly. So are any steps after the last whole block.
///
/// Odd blocks use `(a₀ − b₁)(b₀ − a₁)` instead, so that the `a₀a₁` of positive activations cancel and do not pile up.
const RUN: usize = 16;
const BLOCK: usize = 3 * RUN;
/// Floats from one balanced row to the next within a pass. It is fixed, so that the kernel needs one register to
/// address them all, and an odd number of cache lines, so that they share no cache set.
pub(super) const PITCH: usize = PASS_DEPTH + 16;
const _: () = assert!(PASS_DEPTH.is_multiple_of(2 * BLOCK));

/// The steps of each pass of a sum. Each starts at an even block.
pub(super) fn passes(depth: usize) -> Split {
    Split::at_most(depth, 2 * BLOCK, PASS_DEPTH)
}

/// Whether pairing saves more cycles than it takes to balance a row, which is read in `runs` of adjacent elements.
pub(super) fn pays(depth: usize, runs: usize, vectors: usize) -> bool {
    let saved = vectors * (depth / BLOCK * BLOCK).saturating_sub(depth / 5 + 16) / 6;
    vectors > 1 && saved > 40 + depth / 3 + if runs > 1 { depth / 8 + 30 * runs } else { 0 }
}

/// The power of two that brings a positive normal `size` into `[1, 2)`.
#[inline(always)]
fn normalizer(size: f32) -> f32 {
    f32::from_bits((254 << 23) - (size.to_bits() & 0x7f80_0000))
}
