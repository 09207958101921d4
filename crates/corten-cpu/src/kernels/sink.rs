//! Stores sums from registers, with the part of an epilogue that is applied there.

use crate::ptr::{Ptr, Rows};
use crate::simd::{Simd, Vector};

/// Where sums go, and what happens to them on the way.
#[derive(Clone, Copy)]
pub(super) struct Sink {
    pub result: Rows,
    /// A factor for each column.
    pub scale: Option<Ptr<f32>>,
    pub bias: Option<Ptr<f32>>,
    pub addend: Option<Rows>,
    pub clamp: Option<(f32, f32)>,
    /// For each column, the factor of negative numbers.
    pub slopes: Option<Ptr<f32>>,
    /// Operands like the result that are too large to be in cache.
    pub distant: [Option<Rows>; 2],
}

impl Sink {
    #[inline(always)]
    pub fn plain(result: Rows) -> Self {
        Self { result, scale: None, bias: None, addend: None, clamp: None, slopes: None, distant: [None; 2] }
    }

    /// The sink for one of several passes of a sum, each of which adds to the result of the one before.
    #[inline(always)]
    pub fn for_pass(self, is_first: bool, is_last: bool) -> Self {
        let sink = if is_first { self } else { Self { bias: None, addend: Some(self.result), ..self } };
        if is_last { sink } else { Self { clamp: None, slopes: None, ..sink } }
    }

    /// The sink without its first `rows`.
    #[inline(always)]
    pub fn below(&self, rows: usize) -> Self {
        let moved = |tensor: Option<Rows>| tensor.map(|tensor| tensor.from(rows, 0));
        Self {
            result: self.result.from(rows, 0),
            addend: moved(self.addend),
            distant: self.distant.map(moved),
            ..*self
        }
    }

    /// Asks for what a tile will need when it is stored.
    #[inline(always)]
    pub fn prefetch<S: Simd, const R: usize, const N: usize>(&self, (row, column): (usize, usize)) {
        for tensor in self.distant.iter().map_while(Option::as_ref) {
            for line in 0..R {
                (0..N * S::LANES).step_by(16).for_each(|at| tensor.at(row + line, column + at).prefetch());
            }
        }
    }

    /// Stores the first `rows` of `sums` from `row` and `column` on. The last vector of each has `lanes` lanes.
    ///
    /// # Safety
    /// That block lies inside the result and the addend, its columns inside the bias, and it is this thread's alone.
    #[inline(always)]
    pub unsafe fn store<S: Simd, const R: usize, const N: usize>(
        &self,
        simd: S,
        mut sums: [[S::V; N]; R],
        (row, column): (usize, usize),
        (rows, lanes): (usize, usize),
    ) {
        macro_rules! each {
            (|$r:ident, $sum:ident, $at:ident, $count:ident| $action:expr) => {
                for (index, vectors) in sums.iter_mut().enumerate() {
                    if index < rows {
                        for (vector, $sum) in vectors.iter_mut().enumerate() {
                            let ($r, $at) = (row + index, column + vector * S::LANES);
                            let $count = if vector + 1 < N { S::LANES } else { lanes };
                            $action;
                        }
                    }
                }
            };
        }
        // SAFETY: the caller's promise.
        unsafe {
            if self.scale.is_some() || self.bias.is_some() {
                let (mut scales, mut biases) = ([simd.splat(1.0); N], [simd.splat(-0.0); N]);
                for (table, vectors) in [(self.scale, &mut scales), (self.bias, &mut biases)] {
                    for (index, vector) in vectors.iter_mut().enumerate() {
                        if let Some(table) = table {
                            *vector = simd.load_first(
                                table.add(column + index * S::LANES),
                                if index + 1 < N { S::LANES } else { lanes },
                            );
                        }
                    }
                }
                for vectors in &mut sums {
                    for (index, sum) in vectors.iter_mut().enumerate() {
                        *sum = sum.mul_add(scales[index], biases[index]);
                    }
                }
            }
            if let Some(addend) = self.addend {
                each!(|row, sum, at, count| *sum = *sum + simd.load_first(addend.at(row, at), count));
            }
            if let Some((low, high)) = self.clamp {
                each!(|_row, sum, _at, _count| *sum = sum.clamp(low, high));
            }
            if let Some(slopes) = self.slopes {
                each!(|_row, sum, at, count| {
                    let leaked = *sum * simd.load_first(slopes.add(at), count);
                    *sum = S::V::select(sum.less(simd.splat(0.0)), leaked, *sum);
                });
            }
            let result = self.result;
            each!(|row, sum, at, count| sum.store_first(result.at(row, at), count));
        }
    }
}
