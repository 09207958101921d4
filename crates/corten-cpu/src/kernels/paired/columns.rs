//! Balances the weights, once, as they are packed.

use super::{BLOCK, RUN, normalizer};
use crate::kernels::tile::WIDEST_PANEL;
use crate::ptr::{Ptr, Rows};
use crate::simd::{MOST_LANES, Simd, Vector};

/// A weight this far below the others of its row counts as absent.
const FAINT: f32 = 1.0 / 32.0;
/// A column may lack this share of its weights. A sparser one must not feel the rounding of activations that it hardly
/// reads; nor may one with a single exact zero, as in a filter bank or a running sum, which is there to hide one.
const MOST_ABSENT: f32 = 0.3;

/// What the kernels must know about one panel's columns.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub(in crate::kernels) struct PanelTerms {
    /// Undoes the scaling of the stored weights.
    pub unscale: [f32; WIDEST_PANEL],
    /// Minus the sum of the pairs' `±b₀b₁`.
    pub correction: [f32; WIDEST_PANEL],
    pub may_pair: bool,
}

impl PanelTerms {
    pub const BLANK: Self = Self { unscale: [0.0; WIDEST_PANEL], correction: [0.0; WIDEST_PANEL], may_pair: false };
}

/// Scales each of a panel's `columns` to a mean size near one. Returns its terms and its rows' strengths.
pub(super) fn scale_panel<S: Simd>(simd: S, panel: &mut [f32], columns: usize) -> (PanelTerms, Vec<f32>) {
    let (width, mut terms) = (columns.next_multiple_of(S::LANES), PanelTerms::BLANK);
    let (depth, weights) = (panel.len() / width, Rows::dense(Ptr::of_mut(panel), width));
    let (mut scales, mut absent, mut strengths) = ([0.0; WIDEST_PANEL], [0.0; WIDEST_PANEL], vec![0.0; depth]);
    simd.enter(
        #[inline(always)]
        // SAFETY: the panel has `depth` rows of `width`, and no array is narrower.
        || unsafe {
            // With a fixed count of vectors, each sum stays in a register.
            macro_rules! each {
                (|$vector:ident, $at:ident| $action:expr) => {
                    for $vector in 0..S::PANEL_VECTORS {
                        let $at = $vector * S::LANES;
                        if $at < width {
                            $action;
                        }
                    }
                };
            }
            let zero = simd.splat(0.0);
            let [mut sizes, mut lacking, mut pairs] = [[zero; WIDEST_PANEL / MOST_LANES]; 3];
            for row in 0..depth {
                each!(|vector, at| sizes[vector] = sizes[vector] + simd.load(weights.at(row, at)).abs());
            }
            each!(|vector, at| sizes[vector].store(Ptr::of_mut(&mut scales).add(at)));
            for (scale, unscale) in scales.iter_mut().zip(&mut terms.unscale) {
                let mean = *scale / depth as f32;
                let is_tame = (1e-35..1e30).contains(&mean);
                *scale = if is_tame { normalizer(mean) } else { 1.0 };
                // A column of zeros stays exactly zero.
                *unscale = if mean < f32::MIN_POSITIVE { 0.0 } else { 1.0 / *scale };
            }
            let live = terms.unscale.iter().filter(|&&unscale| unscale != 0.0).count().max(1) as f32;
            for (row, strength) in strengths.iter_mut().enumerate() {
                let mut squares = zero;
                each!(|_vector, at| {
                    let scaled = simd.load(weights.at(row, at)) * simd.load(Ptr::of(&scales).add(at));
                    scaled.store(weights.at(row, at));
                    squares = scaled.mul_add(scaled, squares);
                });
                *strength = squares.sum() * (1.0 / live);
            }
            for (row, strength) in strengths.iter().enumerate() {
                each!(|vector, at| {
                    let weight = simd.load(weights.at(row, at));
                    let is_faint = (weight * weight).less(simd.splat(strength * (FAINT * FAINT)));
                    let count = S::V::select(weight.equal(zero), simd.splat(depth as f32), simd.splat(1.0));
                    lacking[vector] = lacking[vector] + S::V::select(is_faint, count, zero);
                });
            }
            for row in (0..depth / BLOCK).flat_map(|block| block * BLOCK..block * BLOCK + RUN) {
                let sign = simd.splat(if (row / BLOCK).is_multiple_of(2) { -1.0 } else { 1.0 });
                each!(|vector, at| {
                    let product = simd.load(weights.at(row, at)) * simd.load(weights.at(row + RUN, at));
                    pairs[vector] = product.mul_add(sign, pairs[vector]);
                });
            }
            each!(|vector, at| {
                lacking[vector].store(Ptr::of_mut(&mut absent).add(at));
                pairs[vector].store(Ptr::of_mut(&mut terms.correction).add(at));
            });
        },
    );
    let is_dense = |column: usize| terms.unscale[column] == 0.0 || absent[column] <= MOST_ABSENT * depth as f32;
    // A tile one vector wide is held up by its loads, not its arithmetic.
    terms.may_pair =
        columns > S::LANES && (0..columns).all(is_dense) && strengths.iter().sum::<f32>() < 1e3 * depth as f32;
    (terms, strengths)
}
