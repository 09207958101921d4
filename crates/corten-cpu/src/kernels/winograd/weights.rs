//! Transforms the weights, once, as they are packed.

use corten_ir::{Result, Value};

use super::{A, B};
use crate::kernels::pack::{Packed, Treatment, Weights};
use crate::lowering::Lowering;
use crate::ptr::{Ptr, Rows};
use crate::simd::{Simd, Vector};

const fn at(point: f32, other: f32) -> [f32; 3] {
    let divisor = 2.0 * point * point * (point * point - other * other);
    [1.0 / divisor, point / divisor, point * point / divisor]
}

/// What each of three taps adds to each point, for output tiles of four and of two.
const FOUR: [[f32; 3]; 6] =
    [[1.0 / (A * A * B * B), 0.0, 0.0], at(A, B), at(-A, B), at(B, A), at(-B, A), [0.0, 0.0, 1.0]];
const TWO: [[f32; 3]; 4] = [[1.0, 0.0, 0.0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0.0, 0.0, 1.0]];

/// Each panel holds the matrices of all the transform's points, one after the other.
pub(super) fn pack<S: Simd>(
    lowering: &Lowering<S>,
    weights: Value,
    [groups, size]: [usize; 2],
    treatment: Treatment,
) -> Result<Packed> {
    let (simd, transform): (S, &[[f32; 3]]) = (lowering.simd, if size == 4 { &FOUR } else { &TWO });
    let (root, layout) = lowering.graph.viewed(weights);
    let weights = Weights::of(lowering, root, &layout, 0)?;
    let ([_, depth, all_filters], points) = (weights.shape(), transform.len().pow(2));
    let shape @ [.., filters] = [groups, depth / 9 * points, all_filters / groups];
    Packed::new(lowering, shape, None, treatment, &|group, columns, panel, spare| {
        let (columns, each) = (group * filters + columns.start..group * filters + columns.end, panel.len() / points);
        // The last nine points' memory holds the taps until their turn comes.
        weights.read(simd, 0, columns, &mut panel[(points - 9) * each..], spare);
        let points = Rows::dense(Ptr::of_mut(panel), each);
        // SAFETY: the panel has a row of whole vectors for each point.
        unsafe { transform_in_place(simd, transform, points, each) };
    })
}

/// Replaces nine rows of taps, the last of `points`, by a row for each point.
unsafe fn transform_in_place<S: Simd>(simd: S, transform: &[[f32; 3]], points: Rows, len: usize) {
    let (side, taps) = (transform.len(), points.from(transform.len().pow(2) - 9, 0));
    simd.enter(
        #[inline(always)]
        move || {
            for at in (0..len / S::LANES).map(|vector| vector * S::LANES) {
                let mut kernel = [[simd.splat(0.0); 3]; 3];
                // SAFETY: the caller's promise.
                unsafe {
                    for (tap, vector) in kernel.as_flattened_mut().iter_mut().enumerate() {
                        *vector = simd.load(taps.at(tap % 3 * 3 + tap / 3, at));
                    }
                    for (y, down) in transform.iter().enumerate() {
                        let row = [blend(down, kernel[0]), blend(down, kernel[1]), blend(down, kernel[2])];
                        for (x, across) in transform.iter().enumerate() {
                            blend(across, row).store(points.at(y * side + x, at));
                        }
                    }
                }
            }
        },
    );
}

#[inline(always)]
fn blend<V: Vector>(factors: &[f32; 3], [a, b, c]: [V; 3]) -> V {
    c.mul_add(c.like(factors[2]), b.mul_add(b.like(factors[1]), a * a.like(factors[0])))
}
