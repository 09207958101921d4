//! Turns sums into results while they are in registers.

use corten_ir::{DType, Expr, Term};

use super::flip;
use super::line::Line;
use crate::ptr::{Ptr, Rows};
use crate::simd::integers::{Floats, Integers};
use crate::simd::{Simd, Vector};

/// From unsigned steps to bytes: the limits, and then the flip.
#[derive(Clone, Copy)]
pub(super) struct Narrowing {
    low: u8,
    high: u8,
    pub flip: u8,
}

impl Narrowing {
    /// `None` unless the limits are ones that `dtype` holds.
    pub fn new(dtype: DType, limits: [f64; 2]) -> Option<Self> {
        let [low, high] = limits.map(|limit| limit + f64::from(flip(dtype)));
        let fits = dtype.is_byte() && [low, high].iter().all(|&limit| f64::from(limit as u8) == limit);
        fits.then_some(Self { low: low as u8, high: high as u8, flip: flip(dtype) })
    }

    /// The line that the expression casts to bytes, if its inputs of at most `reach` keep it within `int32`.
    pub fn of<'a>(expr: &Expr, lines: &'a [Option<Line>], reach: f64) -> Option<(&'a Line, Self)> {
        let (Term::Cast(steps), dtype) = expr.terms()[expr.result()] else { return None };
        let line =
            lines[steps].as_ref().filter(|line| line.is_rounded && line.factor.is_none() && line.reach(reach) < 2e9)?;
        Some((line, Self::new(dtype, line.limits)?))
    }

    #[inline(always)]
    pub fn apply<I: Integers>(self, ints: I, steps: [I::W; 4]) -> I::W {
        self.limit(ints, ints.pack(steps))
    }

    #[inline(always)]
    pub fn limit<I: Integers>(self, ints: I, bytes: I::W) -> I::W {
        let limited = ints.min_bytes(ints.max_bytes(bytes, ints.splat_byte(self.low)), ints.splat_byte(self.high));
        ints.xor(limited, ints.splat_byte(self.flip))
    }
}

#[derive(Clone, Copy)]
pub(super) enum Form {
    /// `int32`, as they are.
    Sums,
    /// `float32`, scaled and offset.
    Floats,
    /// The same, rounded.
    Bytes(Narrowing),
}

impl Form {
    pub fn dtype(self) -> DType {
        match self {
            Self::Sums => DType::I32,
            Self::Floats => DType::F32,
            Self::Bytes(narrowing) if narrowing.flip == 0 => DType::U8,
            Self::Bytes(_) => DType::I8,
        }
    }
}

/// Where a block of sums goes. The vectors start at its first column, and may be read a whole register past the last.
#[derive(Clone, Copy)]
pub(super) struct Sink {
    /// With its stride in bytes.
    pub result: Rows<u8>,
    pub form: Form,
    pub scales: Ptr<f32>,
    pub offsets: Ptr<f32>,
    /// What multiplies the scales in this call, and whether it differs from column to column.
    pub factors: Option<(Ptr<f32>, bool)>,
    /// A residual, for real results.
    pub addend: Option<Rows>,
}

/// A sink's constants for some columns, in `N` vectors.
pub(super) struct Columns<I: Integers, const N: usize> {
    ints: I,
    result: Rows<u8>,
    addend: Option<Rows>,
    form: Form,
    count: usize,
    scales: [Floats<I>; N],
    offsets: [Floats<I>; N],
}

impl Sink {
    /// # Safety
    /// The `count` columns from `first` on lie inside the block, and fill all of `N` vectors but the last.
    #[inline(always)]
    pub unsafe fn columns<I: Integers, const N: usize>(&self, ints: I, first: usize, count: usize) -> Columns<I, N> {
        let floats = ints.floats();
        let (mut scales, mut offsets) = ([floats.splat(0.0); N], [floats.splat(0.0); N]);
        for vector in 0..N {
            let (column, lanes) = (first + vector * I::LANES, I::LANES.min(count - vector * I::LANES));
            [self.scales, self.offsets].into_iter().for_each(|row| row.add(column + 2 * N * I::LANES).prefetch());
            // SAFETY: the caller's promise.
            unsafe {
                (scales[vector], offsets[vector]) =
                    (floats.load(self.scales.add(column)), floats.load(self.offsets.add(column)));
                if let Some((factors, differ)) = self.factors {
                    let factors = if differ {
                        floats.load_first(factors.add(column), lanes)
                    } else {
                        floats.splat(factors.read())
                    };
                    scales[vector] = scales[vector] * factors;
                }
            }
        }
        let size = if let Form::Bytes(_) = self.form { 1 } else { 4 };
        Columns {
            ints,
            result: self.result.from(0, first * size),
            addend: self.addend.map(|addend| addend.from(0, first)),
            form: self.form,
            count,
            scales,
            offsets,
        }
    }
}

impl<I: Integers, const N: usize> Columns<I, N> {
    #[inline(always)]
    fn real(&self, sums: I::W, vector: usize) -> Floats<I> {
        self.ints.to_floats(sums).mul_add(self.scales[vector], self.offsets[vector])
    }

    /// Stores the first `rows` of `sums` from row `first` on.
    ///
    /// # Safety
    /// Those rows lie inside the block, which is this thread's alone.
    #[inline(always)]
    pub unsafe fn store<const R: usize>(&self, sums: &[[I::W; N]; R], first: usize, rows: usize) {
        let (ints, lanes) = (self.ints, self.count - (N - 1) * I::LANES);
        // Spelled out, since the sums stay in registers only if the rows are unrolled.
        macro_rules! each_row {
            (|$sums:ident, $at:ident| $action:expr) => { each_row!(|$sums, $at| $action; 0 1 2 3 4 5 6 7) };
            (|$sums:ident, $at:ident| $action:expr; $($row:literal)+) => {{$(
                if let Some($sums) = sums.get($row) && $row < rows {
                    let $at = first + $row;
                    $action;
                }
            )+}};
        }
        // SAFETY: the caller's promise.
        unsafe {
            match self.form {
                Form::Bytes(narrowing) => each_row!(|sums, row| {
                    let mut steps = [ints.round(self.real(sums[0], 0)); 4];
                    for vector in 1..N {
                        steps[vector] = ints.round(self.real(sums[vector], vector));
                    }
                    if N <= 2 {
                        (steps[2], steps[3]) = (steps[0], steps[1]);
                    }
                    ints.store_first(self.result.at(row, 0), narrowing.apply(ints, steps), self.count)
                }),
                Form::Floats => each_row!(|sums, row| for (vector, &sums) in sums.iter().enumerate() {
                    let count = if vector + 1 < N { I::LANES } else { lanes };
                    let mut real = self.real(sums, vector);
                    if let Some(addend) = self.addend {
                        real = real + ints.floats().load_first(addend.at(row, vector * I::LANES), count);
                    }
                    real.store_first(self.result.at(row, vector * I::BYTES).cast(), count);
                }),
                Form::Sums => each_row!(|sums, row| for (vector, &sums) in sums.iter().enumerate() {
                    ints.store_first(
                        self.result.at(row, vector * I::BYTES),
                        sums,
                        if vector + 1 < N { I::BYTES } else { 4 * lanes },
                    );
                }),
            }
        }
    }
}
