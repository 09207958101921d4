//! The fixed-point arithmetic of LiteRT's reference kernels, on numbers and on `int64` tensors.

use corten_ir::{Binary, DType, Formula, Graph, Math, Result, Unary, Value};

use crate::tflite::quantized::{round, vector};

pub const INT32_MAX: i64 = i32::MAX as i64;

/// A factor as `mantissa * 2^(exponent - 31)`.
#[derive(Clone, Copy)]
pub struct Multiplier {
    pub mantissa: i64,
    pub exponent: i64,
}

impl Multiplier {
    pub fn of(factor: f64) -> Self {
        let exponent = (factor.to_bits() >> 52 & 0x7ff) as i64 - 1022;
        match (factor * 2f64.powi(31 - exponent as i32)).round() as i64 {
            _ if exponent < -31 => Self { mantissa: 0, exponent: 0 },
            _ if exponent > 30 => Self { mantissa: INT32_MAX, exponent: 31 },
            mantissa if mantissa > INT32_MAX => Self { mantissa: mantissa / 2, exponent: exponent + 1 },
            mantissa => Self { mantissa, exponent },
        }
    }

    /// The mantissa in 15 bits.
    pub fn short(self) -> i64 {
        ((self.mantissa + (1 << 15)) >> 16).min(i16::MAX.into())
    }

    pub fn apply(self, x: i64) -> i64 {
        halve(multiply(x << self.exponent.max(0), self.mantissa, 31), (-self.exponent).max(0))
    }
}

/// The product of two numbers of which one has `bits` bits after the point. Halves round up.
pub fn multiply(a: i64, b: i64, bits: u32) -> i64 {
    a.wrapping_mul(b).wrapping_add(1 << (bits - 1)) >> bits
}

/// `x / 2^times`. Halves round away from zero.
pub fn halve(x: i64, times: i64) -> i64 {
    x.signum() * ((x.abs() + ((1 << times) >> 1)) >> times)
}

/// [`multiply`] for tensors, with 31 bits.
pub fn product(a: impl Math, b: impl Into<Formula>) -> Formula {
    (a.combine(Binary::Mul, b) + (1 << 30)).combine(Binary::ShiftRight, 31)
}

/// [`halve`] for tensors.
pub fn halved(graph: &mut Graph, x: Formula, times: Value) -> Result<Value> {
    let (x, half) = (graph.compute(x)?, Formula::from(1).combine(Binary::ShiftLeft, times) / 2);
    let magnitude = (x.apply(Unary::Abs) + half).combine(Binary::ShiftRight, times);
    graph.compute(magnitude * x.apply(Unary::Sign))
}

/// How a kernel multiplies integers by a real factor.
#[derive(Clone, Copy, PartialEq)]
pub enum Rounding {
    /// By [`Multiplier::apply`], which rounds twice.
    Twice,
    /// By the short mantissa, as for the 64-bit sums of 16-bit activations.
    Short,
    /// In `float64`.
    Real,
}

/// `x` times one factor, or one for each position of its last axis.
pub fn rescale(graph: &mut Graph, x: Value, factors: &[f64], rounding: Rounding) -> Result<Value> {
    if rounding == Rounding::Real {
        let factors = vector(graph, DType::F64, factors)?;
        let whole = round(graph, x.to(DType::F64) * factors)?;
        return graph.cast(whole, DType::I64);
    }
    apply(graph, x, &Vec::from_iter(factors.iter().copied().map(Multiplier::of)), rounding)
}

pub fn apply(graph: &mut Graph, x: Value, multipliers: &[Multiplier], rounding: Rounding) -> Result<Value> {
    let mut each =
        |part: fn(&Multiplier) -> i64| vector(graph, DType::I64, &Vec::from_iter(multipliers.iter().map(part)));
    if rounding == Rounding::Short {
        let (mantissas, shifts) = (each(|own| own.short())?, each(|own| 14 - own.exponent.min(14))?);
        return graph.compute(((x * mantissas).combine(Binary::ShiftRight, shifts) + 1).combine(Binary::ShiftRight, 1));
    }
    let (mantissas, shifts) = (each(|own| own.mantissa << own.exponent.max(0))?, each(|own| (-own.exponent).max(0))?);
    halved(graph, product(x, mantissas), shifts)
}

/// `exp(x)` with 31 bits after the point, for `x <= 0` with 26.
pub fn exp(x: i64) -> i64 {
    const QUARTER: i64 = 1 << 24;
    let times = |a: i64, b: i64| multiply(a, b, 31);
    let fraction = |real: f64| (real * 2f64.powi(31)).round() as i64;
    // Taylor's series about -1/8 covers the last quarter; each higher bit of `x` is a factor.
    let rest = (x & (QUARTER - 1)) - QUARTER;
    let t = (rest << 5) + (1 << 28);
    let square = times(t, t);
    let higher = halve(times(halve(times(square, square), 2) + times(square, t), fraction(1.0 / 3.0)) + square, 1);
    let middle = fraction((-0.125f64).exp());
    let set = (0..7).filter(|bit| (rest - x) & (QUARTER << bit) != 0);
    let factors = set.map(|bit| fraction((-0.25 * f64::from(1 << bit)).exp()));
    if x == 0 { INT32_MAX } else { factors.fold(middle + times(middle, t + higher), times) }
}

/// `1 / x` with 31 bits after the point, for `1 <= x < 2` with 30, by three steps of Newton's method.
pub fn reciprocal(graph: &mut Graph, x: Value) -> Result<Value> {
    let seventeenths = |count: f64| (count / 17.0 * f64::from(1 << 29)).round() as i64;
    let mut guess = graph.compute(product(x, seventeenths(-32.0)) + seventeenths(48.0))?;
    for _ in 0..3 {
        guess = graph.compute(guess + product(guess, Formula::from(1 << 29) - product(x, guess)) * 4)?;
    }
    // Like all else here, the doubling stays within `int32`, so that it can be exported.
    graph.compute(guess + guess.at_most(Formula::from(INT32_MAX) - guess))
}
