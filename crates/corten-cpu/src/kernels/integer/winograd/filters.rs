//! Transforms the weights, once, and checks that the arithmetic on them will be exact.

use std::sync::atomic::{AtomicBool, Ordering};

use corten_ir::Result;

use super::POINTS;
use crate::kernels::integer::set_of;
use crate::kernels::integer::weights::{Matrix, Row};
use crate::kernels::tile::WIDEST_PANEL;
use crate::lowering::Lowering;
use crate::pages::Pages;
use crate::pool::Team;
use crate::ptr::Ptr;
use crate::simd::Simd;

type Columns = [i32; WIDEST_PANEL];

pub(super) struct Filters {
    /// `int16`, as `[panels][points][channels / 2][columns][2]`.
    pub pages: Pages,
    pub totals: Vec<i32>,
    /// Whether every transformed weight fits 16 bits, and every sum must fit 26.
    pub is_exact: bool,
}

/// What each of three taps adds to each point: 24 times too much, but 6 times for the last.
const TRANSFORM: [[i32; 3]; 6] = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 6]];

impl Filters {
    pub fn pack<S: Simd>(lowering: &Lowering<S>, matrix: &Matrix, channels: usize) -> Result<Self> {
        let (simd, wide) = (lowering.simd, set_of(lowering).panel());
        let (panels, panel_len) = (matrix.columns().div_ceil(wide), POINTS * channels.div_ceil(2) * wide);
        let pages = lowering.shared.slab.take(panels * panel_len * 4)?;
        let (mut totals, fits) = (vec![0; panels * wide], AtomicBool::new(true));
        let all_totals = Ptr::of_mut(&mut totals);
        Team::gather(lowering.shared.threads).share(panels, usize::MAX, &|tasks| {
            let (mut rows, mut spare) = (vec![[0; WIDEST_PANEL]; 9 * channels], Vec::new());
            for task in tasks {
                let columns = task * wide..matrix.columns().min((task + 1) * wide);
                matrix.read(simd, columns.clone(), &mut rows, &mut spare);
                pages.populate(task * panel_len * 4, panel_len * 4);
                let start = pages.start::<u32>().add(task * panel_len);
                // SAFETY: the panel lies inside the pages, and is this task's alone.
                let panel = unsafe { std::slice::from_raw_parts_mut(start.span(panel_len), panel_len) };
                let zero_points = &matrix.zero_points()[columns.clone()];
                let [largest, positive, negative] = simd.enter(
                    #[inline(always)]
                    || transform(&rows, zero_points, panel, wide),
                );
                for (at, column) in columns.enumerate() {
                    let reach = positive[at].max(-negative[at]);
                    fits.fetch_and(largest[at] <= i16::MAX.into() && reach < (1 << 25) / 255, Ordering::Relaxed);
                    // SAFETY: the column is this task's alone.
                    unsafe { all_totals.add(column).write(positive[at] + negative[at]) };
                }
            }
        });
        Ok(Self { pages, totals, is_exact: fits.into_inner() })
    }
}

/// Fills a panel of zeros from nine taps of `rows`.
///
/// Returns each column's largest transformed weight, and the sums of its positive and of its negative weights.
#[inline(always)]
fn transform(rows: &[Row], zero_points: &[i32], panel: &mut [u32], wide: usize) -> [Columns; 3] {
    let (channels, point_len) = (rows.len() / 9, panel.len() / POINTS);
    let [mut largest, mut positive, mut negative] = [[0; WIDEST_PANEL]; 3];
    let mut taps = [[0; WIDEST_PANEL]; 9];
    for channel in 0..channels {
        for (tap, centered) in taps.iter_mut().enumerate() {
            for ((weight, &code), zero_point) in
                centered.iter_mut().zip(&rows[tap * channels + channel]).zip(zero_points)
            {
                *weight = i32::from(code) - zero_point;
            }
            for ((&weight, positive), negative) in centered.iter().zip(&mut positive).zip(&mut negative) {
                (*positive, *negative) = (*positive + weight.max(0), *negative + weight.min(0));
            }
        }
        for (y, down) in TRANSFORM.iter().enumerate() {
            let column = |x: usize| blend(down, [&taps[x], &taps[3 + x], &taps[6 + x]]);
            let row = [column(0), column(1), column(2)];
            for (x, across) in TRANSFORM.iter().enumerate() {
                let point = blend(across, row.each_ref());
                largest.iter_mut().zip(&point).for_each(|(largest, weight)| *largest = weight.abs().max(*largest));
                let pairs = &mut panel[(6 * y + x) * point_len + channel / 2 * wide..][..wide];
                for (pair, &weight) in pairs.iter_mut().zip(&point) {
                    *pair |= u32::from(weight as u16) << (channel % 2 * 16);
                }
            }
        }
    }
    [largest, positive, negative]
}

#[inline(always)]
fn blend(factors: &[i32; 3], [a, b, c]: [&Columns; 3]) -> Columns {
    let mut sums = [0; WIDEST_PANEL];
    for (at, sum) in sums.iter_mut().enumerate() {
        *sum = factors[0] * a[at] + factors[1] * b[at] + factors[2] * c[at];
    }
    sums
}
