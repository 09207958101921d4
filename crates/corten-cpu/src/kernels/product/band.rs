//! Some rows of a product's left operand, and the copies of them that faster kernels need.

use std::ops::Range;

use half::bf16;

use crate::axes::{Axes, Split, chunks};
use crate::kernels::paired::{self, PITCH, RowTerms, Steps, fixed};
use crate::kernels::tile::{PASS_DEPTH, Padding};
use crate::ptr::{Ptr, Rows};
use crate::simd::{MOST_LANES, Simd, Vector};

pub(super) const PASS_TAPS: usize = 64;
const LEAD_FLOATS: usize = 2048;

/// As [`Left`](crate::kernels::tile::Left), for a sum of any length.
#[derive(Clone, Copy)]
pub(super) struct Band<'a> {
    pub start: Ptr<f32>,
    pub rows: &'a [isize],
    pub taps: Axes<'a>,
    pub depth: usize,
    pub stride: isize,
    pub padding: Padding<'a>,
    /// A balanced copy, with one pass of all rows in each of its own rows.
    pub balanced: Option<(Rows, &'a [RowTerms])>,
}

/// Floats from one rounded row to the next: room for a whole vector after its end, and an odd number of cache lines.
pub(super) fn rounded_pitch(depth: usize) -> usize {
    (depth.div_ceil(2) + MOST_LANES / 2).div_ceil(MOST_LANES) / 2 * 2 * MOST_LANES + MOST_LANES
}

impl Band<'_> {
    /// The taps and the steps of each that every pass sums. They affect rounding, so threads have no say in them.
    pub fn passes(&self) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let (taps, depth) =
            if self.balanced.is_some() { (1, self.taps.count() * self.depth) } else { (self.taps.count(), self.depth) };
        let taps = Split::at_most(taps, 1, (PASS_DEPTH / depth).min(PASS_TAPS)).iter();
        taps.flat_map(move |taps| paired::passes(depth).iter().map(move |steps| (taps.clone(), steps)))
    }

    /// The row to prefetch while this one is copied. Short rows that lie apart are not foreseen, nor are another core's.
    #[inline(always)]
    fn later_row(&self, row: usize) -> Ptr<f32> {
        let lead = (LEAD_FLOATS / (self.taps.count() * self.depth)).max(1);
        self.start.offset(self.rows[(row + lead).min(self.rows.len() - 1)])
    }

    /// Calls `put` with each vector of one row and its position there, in order. The last of a tap ends in zeros.
    #[inline(always)]
    unsafe fn read_row<S: Simd>(&self, simd: S, row: usize, first_taps: &[isize], put: impl Fn(usize, S::V)) {
        let later = self.later_row(row);
        for tap in 0..self.taps.count() {
            let offset = first_taps.get(tap).map_or_else(|| self.taps.offset(tap), |&offset| offset);
            let (from, is_padding) = (self.start.offset(self.rows[row] + offset), self.padding.covers(row, tap));
            for steps in chunks(0..self.depth, S::LANES) {
                later.offset(offset).add(steps.start).prefetch();
                let vector = match is_padding {
                    true => simd.splat(0.0),
                    // SAFETY: the caller's promise that the band may be read, and that its steps are adjacent.
                    false => unsafe { simd.load_first(from.add(steps.start), steps.len()) },
                };
                put(tap * self.depth + steps.start, vector);
            }
        }
    }

    /// Makes the balanced copy in `passes`. A row that is scattered is first gathered in `spare`.
    ///
    /// # Safety
    /// The band's steps are adjacent and may be read. The copy fits, and `spare` holds a row and one more vector.
    pub unsafe fn balance<S: Simd>(
        &self,
        simd: S,
        steps: &Steps,
        passes: Rows,
        spare: Ptr<f32>,
        terms: &mut [RowTerms],
    ) {
        let (taps, cuts, mut table) = (self.taps.count(), paired::passes(steps.lanes()), [0; PASS_TAPS]);
        let (listed, is_run) = (self.taps.offsets(0..taps.min(PASS_TAPS), &mut table), self.taps.shape.is_empty());
        simd.enter(
            #[inline(always)]
            // SAFETY: the caller's promise.
            || unsafe {
                for (row, (&offset, terms)) in self.rows.iter().zip(terms).enumerate() {
                    if is_run {
                        let later = self.later_row(row);
                        chunks(0..self.depth, MOST_LANES).for_each(|line| later.add(line.start).prefetch());
                    } else {
                        self.read_row(
                            simd,
                            row,
                            listed,
                            #[inline(always)]
                            |at, vector| vector.store(spare.add(at)),
                        );
                    }
                    let from = if is_run { self.start.offset(offset) } else { spare };
                    let to = (passes.from(0, row * PITCH), cuts);
                    *terms = match steps {
                        Steps::Floats { strengths } => paired::balance_row(simd, from, to, strengths),
                        Steps::Fixed { sizes } if const { S::LANES == MOST_LANES } => {
                            fixed::fix_row(simd, (from, taps * self.depth), to, sizes)
                        }
                        Steps::Fixed { .. } => unreachable!("only the widest vectors multiply 16-bit numbers"),
                    };
                }
            },
        );
    }

    /// Copies the band to `to` as `bfloat16`, two steps to each float. The copy's row offsets go in `table`.
    ///
    /// # Safety
    /// The processor multiplies `bfloat16`. The band's steps are adjacent and may be read, and the copy fits.
    pub unsafe fn rounded<'t, S: Simd>(&self, simd: S, to: Ptr<f32>, table: &'t mut [isize]) -> Band<'t> {
        let (depth, mut taps) = (self.taps.count() * self.depth, [0; PASS_TAPS]);
        let (pitch, listed) = (rounded_pitch(depth), self.taps.offsets(0..self.taps.count().min(PASS_TAPS), &mut taps));
        simd.enter(
            #[inline(always)]
            || {
                for (row, offset) in table[..self.rows.len()].iter_mut().enumerate() {
                    let to = to.add(row * pitch).cast::<bf16>();
                    // SAFETY: the caller's promise.
                    unsafe {
                        self.read_row(
                            simd,
                            row,
                            listed,
                            #[inline(always)]
                            |at, vector| simd.store_bf16(vector, to.add(at)),
                        );
                    }
                    *offset = (row * pitch) as isize;
                }
            },
        );
        let (rows, taps, padding) = (&table[..self.rows.len()], Axes::NONE, Padding::default());
        Band { start: to, rows, taps, depth: depth.div_ceil(2), stride: 1, padding, balanced: None }
    }
}
