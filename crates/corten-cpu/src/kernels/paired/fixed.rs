//! Paired products in 16-bit fixed point, where the user allows `bfloat16`.
//!
//! No adder takes `bfloat16`, so those products cannot be paired. Integers of the same size can, and they round less
//! if the terms of a sum are of a size. So each step's weights are first brought to equal strength, and the activations
//! that they meet take the opposite factor. Each row and each column then gets a scale of its own.
//!
//! A lane holds two steps that are [`RUN`] apart, and is one step to the kernel.

use super::{BLOCK, PanelTerms, RUN, RowTerms};
use crate::axes::{Split, chunks};
use crate::kernels::tile::WIDEST_PANEL;
use crate::ptr::{Ptr, Rows};
use crate::simd::{Simd, Vector};

/// The sum of two numbers this large fits `int16`, and every sum of two vectors this long fits `int32`.
const LARGEST: f32 = 16_000.0;
const LONGEST: f32 = 32_000.0;
/// Longer sums leave each number so few bits that `bfloat16` would round less.
const DEEPEST: usize = 16_384;
/// A weight this far below its column's root mean square counts as absent, and a column may lack this share.
const FAINT: f32 = 1.0 / 32.0;
const MOST_ABSENT: f32 = 0.6;
/// No step may be weaker in a panel than this share of the others, unless its weights are zero everywhere.
const WEAKEST: f32 = 1.0 / 32.0;
const NO_SIZE: f32 = 1e-9;

/// The lanes that hold `depth` steps.
pub(in crate::kernels) fn lanes_for(depth: usize) -> usize {
    depth.div_ceil(2 * RUN) * RUN
}

/// As [`super::pays`], against `bfloat16`.
pub(in crate::kernels) fn pays(depth: usize, runs: usize, vectors: usize) -> bool {
    let lanes = lanes_for(depth);
    let saved = vectors * (lanes / BLOCK * BLOCK).saturating_sub(lanes / 5 + 16 + 3 * (lanes - depth / 2)) / 6;
    depth <= DEEPEST && vectors > 1 && saved > 40 + depth / 6 + if runs > 1 { depth / 8 + 30 * runs } else { 0 }
}

/// The smallest unit in which numbers are in range, given their sum of `squares` and a bound on each square.
#[inline(always)]
fn unit_for(squares: f32, bound: f32) -> f32 {
    (bound * (1.0 / (LARGEST * LARGEST))).max(squares * (1.0 / (LONGEST * LONGEST))).sqrt()
}

/// The size of each step's weights, judged by one `panel` and followed by zeros to the last lane.
pub(super) fn step_sizes(panel: &[f32], depth: usize) -> Vec<f32> {
    let (rows, mut energies) = (panel.chunks(panel.len() / depth), [f32::MIN_POSITIVE; WIDEST_PANEL]);
    for row in rows.clone() {
        energies.iter_mut().zip(row).for_each(|(energy, weight)| *energy += weight * weight);
    }
    let share = |row: &[f32]| row.iter().zip(&energies).map(|(weight, energy)| weight * weight / energy).sum::<f32>();
    let mut sizes = Vec::from_iter(rows.map(|row| share(row).sqrt().max(NO_SIZE)));
    sizes.resize(2 * lanes_for(depth), 0.0);
    sizes
}

/// Turns a panel of `float32`, with rows of zeros to the last lane, into `int16` in place.
///
/// `None` if a column is too sparse, or its weights too extreme, to be sure of rounding as well as `bfloat16`.
///
/// # Safety
/// The processor multiplies 16-bit numbers.
pub(super) unsafe fn fix_panel<S: Simd>(simd: S, panel: &mut [f32], sizes: &[f32]) -> Option<PanelTerms> {
    let (width, depth) = (panel.len() / sizes.len(), sizes.partition_point(|&size| size > 0.0));
    simd.enter(
        #[inline(always)]
        || {
            let (mut terms, [mut peaks, mut squares, mut absent]) = (PanelTerms::BLANK, [[0.0; WIDEST_PANEL]; 3]);
            for (row, size) in panel.chunks_mut(width).zip(&sizes[..depth]) {
                for ((weight, peak), square) in row.iter_mut().zip(&mut peaks).zip(&mut squares) {
                    *weight *= 1.0 / size;
                    (*peak, *square) = (weight.abs().max(*peak), *square + *weight * *weight);
                }
            }
            let (mut scales, mut live) = ([0.0; WIDEST_PANEL], 0);
            for column in (0..width).filter(|&column| peaks[column] > 0.0 || squares[column].is_nan()) {
                (1e-24..1e24).contains(&squares[column]).then_some(())?;
                terms.unscale[column] = unit_for(squares[column], peaks[column] * peaks[column]);
                (scales[column], live) = (1.0 / terms.unscale[column], live + 1);
            }
            let typical = LONGEST * LONGEST / depth as f32;
            for (row, &size) in panel.chunks_mut(width).zip(&sizes[..depth]) {
                let mut strength = simd.splat(0.0);
                for ((weight, absent), scale) in row.iter_mut().zip(&mut absent).zip(&scales) {
                    *weight *= scale;
                    *absent += f32::from(*scale > 0.0 && *weight * *weight < typical * FAINT * FAINT);
                }
                for vector in row.chunks(S::LANES) {
                    // SAFETY: rows are whole vectors.
                    let weights = unsafe { simd.load(Ptr::of(vector)) };
                    strength = weights.mul_add(weights, strength);
                }
                let is_weak = strength.sum() < live as f32 * typical * WEAKEST * WEAKEST;
                (!is_weak || live < S::LANES || size == NO_SIZE).then_some(())?;
            }
            absent.iter().all(|&absent| absent <= MOST_ABSENT * depth as f32).then_some(())?;
            let (rows, correction) = (Rows::dense(Ptr::of_mut(panel), width), Ptr::of_mut(&mut terms.correction));
            // SAFETY: the caller's promise; the panel has two rows for each lane, and the corrections are as wide.
            unsafe {
                for at in (0..width / S::LANES).map(|vector| vector * S::LANES) {
                    for lane in 0..sizes.len() / 2 {
                        let first = rows.from(lane + lane / RUN * RUN, at);
                        simd.pair_shorts(simd.load(first.at(0, 0)), simd.load(first.at(RUN, 0)))
                            .store(rows.at(lane, at));
                    }
                    let mut pairs = simd.splat(0.0);
                    for lane in (0..sizes.len() / 2 / BLOCK).flat_map(|block| block * BLOCK..block * BLOCK + RUN) {
                        pairs =
                            simd.dot_shorts(pairs, simd.load(rows.at(lane, at)), simd.load(rows.at(lane + RUN, at)));
                    }
                    (simd.splat(0.0) - simd.float_of_ints(pairs)).store(correction.add(at));
                }
            }
            Some(PanelTerms { may_pair: true, ..terms })
        },
    )
}

/// Copies a row as `int16`, with each pass of it in a row of `passes`. One that is not finite gives NaN in every sum.
///
/// # Safety
/// The processor multiplies 16-bit numbers. `depth` elements may be read from `from`, and their lanes written to `passes`.
#[inline(always)]
pub(in crate::kernels) unsafe fn fix_row<S: Simd>(
    simd: S,
    (from, depth): (Ptr<f32>, usize),
    (passes, cuts): (Rows, Split),
    sizes: &[f32],
) -> RowTerms {
    let (zero, lanes, sizes) = (simd.splat(0.0), sizes.len() / 2, Ptr::of(sizes));
    // SAFETY: the caller's promise.
    unsafe {
        macro_rules! steps {
            ($lane:expr) => {{
                let (at, second) = (2 * $lane, (2 * $lane + RUN).min(depth));
                let low = simd.load_first(from.add(at), RUN.min(depth - at)) * simd.load(sizes.add(at));
                [low, simd.load_first(from.add(second), RUN.min(depth - second)) * simd.load(sizes.add(at + RUN))]
            }};
        }
        // Squares that overflow or vanish are summed again at another scale.
        let (mut boost, mut bound, mut squares) = (1.0, 0.0, 0.0);
        for _ in 0..2 {
            let (mut peaks, mut sums) = ([zero; 2], [zero; 2]);
            for lane in (0..lanes / RUN).map(|run| run * RUN) {
                for (half, a) in steps!(lane).into_iter().enumerate() {
                    let a = a * simd.splat(boost);
                    (peaks[half], sums[half]) = (a.abs().max(peaks[half]), a.mul_add(a, sums[half]));
                }
            }
            let peaks = peaks[0].max(peaks[1]);
            (bound, squares) = ((peaks * peaks).sum(), (sums[0] + sums[1]).sum());
            if (1e-24..1e24).contains(&squares) || boost != 1.0 {
                break;
            }
            boost = if squares < 1.0 { 1e22 } else { 1e-22 };
        }
        let unit = if squares.is_finite() { unit_for(squares, bound) / boost } else { f32::NAN };
        let (scale, mut pairs) = (if unit.is_normal() { 1.0 / unit } else { 0.0 }, zero);
        for (pass, own) in cuts.iter().enumerate() {
            let to = passes.at(pass, 0);
            for run in chunks(own.clone(), RUN) {
                let [low, high] = steps!(run.start);
                simd.pair_shorts(low * simd.splat(scale), high * simd.splat(scale))
                    .store(to.add(run.start - own.start));
            }
            for block in (0..own.len() / BLOCK).map(|block| to.add(block * BLOCK)) {
                pairs = simd.dot_shorts(pairs, simd.load(block), simd.load(block.add(RUN)));
            }
        }
        RowTerms { unscale: unit, correction: -simd.float_of_ints(pairs).sum() }
    }
}
