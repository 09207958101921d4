//! Functions of `float32`, from the few that every target has. PTX comes with no mathematical library.
//!
//! Each reduces its argument and sums a Taylor series, unless it says otherwise.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, FRAC_2_SQRT_PI, FRAC_PI_2, FRAC_PI_4, LN_2, LOG2_E, SQRT_2};

use corten_ir::DType;

use super::{Operation, Val, is_approximate, target};

/// The sum of `coefficient(n) * xⁿ` for `n` below `terms`.
fn series(x: Val, terms: i32, coefficient: impl Fn(i32) -> f64) -> Val {
    (0..terms - 1).rev().fold(Val::float(coefficient(terms - 1)), |sum, n| sum.mul_add(x, coefficient(n)))
}

fn factorial(n: i32) -> f64 {
    (1..=n).map(f64::from).product()
}

fn alternating(n: i32) -> f64 {
    (-1f64).powi(n)
}

/// What is lost of `number` in a `float32`.
fn tail(number: f64) -> f64 {
    number - f64::from(number as f32)
}

fn with_sign_of(x: Val, magnitude: Val) -> Val {
    x.below(0.0).select(-magnitude, magnitude)
}

pub fn exp2(x: Val) -> Val {
    x.apply(Operation::Exp2)
}

pub fn reciprocal(x: Val) -> Val {
    x.apply(Operation::Reciprocal)
}

fn sqrt(x: Val) -> Val {
    x.apply(Operation::Sqrt)
}

pub fn exp(x: Val) -> Val {
    if is_approximate() {
        return exp2(x * LOG2_E);
    }
    let x = x.max(-200.0).min(200.0);
    let power = x * LOG2_E;
    let lost = x.mul_add(tail(LOG2_E), x.mul_add(LOG2_E, -power));
    exp2(power) * lost.mul_add(LN_2, 1.0)
}

pub fn log(x: Val) -> Val {
    let is_tiny = x.below(f64::from(f32::MIN_POSITIVE));
    let bits = is_tiny.select(x * 2f64.powi(24), x).bitcast(DType::I32);
    let exponent = (bits - Val::float(FRAC_1_SQRT_2).bitcast(DType::I32)) >> 23;
    let mantissa = (bits - (exponent << 23)).bitcast(DType::F32);
    let ratio = (mantissa - 1.0) / (mantissa + 1.0);
    let of_mantissa = ratio * series(ratio * ratio, 5, |n| 2.0 / f64::from(2 * n + 1));
    let finite = (exponent.cast(DType::F32) - is_tiny.select(Val::float(24.0), 0.0)).mul_add(LN_2, of_mantissa);
    let at_most_zero = x.equals(0.0).select(Val::float(f64::NEG_INFINITY), f64::NAN);
    x.at_most(0.0).select(at_most_zero, x.below(f64::INFINITY).select(finite, x))
}

/// Corrects for the rounding of `1 + x`.
pub fn log1p(x: Val) -> Val {
    let sum = x + 1.0;
    if is_approximate() {
        return x.abs().below(1.0 / 128.0).select(x * x.mul_add(-0.5, 1.0), sum.apply(Operation::Log2) * LN_2);
    }
    (sum.equals(1.0) | x.equals(f64::INFINITY)).select(x, log(sum) * (x / (sum - 1.0)))
}

pub fn pow(x: Val, y: Val) -> Val {
    let is_whole = |y: Val| y.apply(Operation::Floor).equals(y);
    let magnitude = (y.equals(0.0) | x.abs().equals(1.0)).select(Val::float(1.0), exp(y * log(x.abs())));
    // Whole powers of whole numbers are whole, and models cast them to integers.
    let is_exact = is_whole(x) & is_whole(y) & !y.below(0.0);
    let magnitude = is_exact.select(magnitude.apply(Operation::Round), magnitude);
    let of_negative = is_whole(y).select(is_whole(y * 0.5).select(magnitude, -magnitude), f64::NAN);
    x.below(0.0).select(of_negative, magnitude)
}

/// The sine and cosine. They lose accuracy beyond a million or so.
pub fn sin_cos(x: Val) -> (Val, Val) {
    let quarters = (x * FRAC_2_PI).apply(Operation::Round);
    let parts = [FRAC_PI_2, tail(FRAC_PI_2), tail(tail(FRAC_PI_2))];
    let rest = parts.into_iter().fold(x, |rest, part| quarters.mul_add(-part, rest));
    let sin = rest * series(rest * rest, 5, |n| alternating(n) / factorial(2 * n + 1));
    let cos = series(rest * rest, 6, |n| alternating(n) / factorial(2 * n));
    let turned = |quarters: Val| {
        let value = (quarters & 1).equals(0).select(sin, cos);
        (quarters & 2).equals(0).select(value, -value)
    };
    let quarters = quarters.cast(DType::I32);
    (turned(quarters), turned(quarters + 1))
}

pub fn atan(x: Val) -> Val {
    let (size, one) = (x.abs(), Val::float(1.0));
    let (is_small, is_middling) = (size.below(SQRT_2 - 1.0), size.below(SQRT_2 + 1.0));
    let rest = is_small.select(size, is_middling.select((size - 1.0) / (size + 1.0), -one / size));
    let start = is_small.select(Val::float(0.0), is_middling.select(Val::float(FRAC_PI_4), FRAC_PI_2));
    with_sign_of(x, rest.mul_add(series(rest * rest, 9, |n| alternating(n) / f64::from(2 * n + 1)), start))
}

pub fn asin(x: Val) -> Val {
    atan(x / sqrt((-x + 1.0) * (x + 1.0)))
}

pub fn acos(x: Val) -> Val {
    atan(sqrt((-x + 1.0) / (x + 1.0))) * 2.0
}

pub fn sinh(x: Val) -> Val {
    let small = x * series(x * x, 6, |n| 1.0 / factorial(2 * n + 1));
    x.abs().below(1.0).select(small, (exp(x) - exp(-x)) * 0.5)
}

pub fn cosh(x: Val) -> Val {
    (exp(x) + exp(-x)) * 0.5
}

pub fn asinh(x: Val) -> Val {
    let size = x.abs();
    let moderate = log1p(size + size * size / (sqrt(size.mul_add(size, 1.0)) + 1.0));
    with_sign_of(x, size.below(1e9).select(moderate, log(size) + LN_2))
}

pub fn acosh(x: Val) -> Val {
    x.below(1e9).select(log1p(x - 1.0 + sqrt(x - 1.0) * sqrt(x + 1.0)), log(x) + LN_2)
}

pub fn atanh(x: Val) -> Val {
    (log1p(x) - log1p(-x)) * 0.5
}

/// The card's own `tanh`, which is good to eleven bits, where that is enough.
fn rough_tanh(x: Val) -> Option<Val> {
    (is_approximate() && target().capability >= Some(75)).then(|| x.apply(Operation::Ptx("tanh.approx.f32")))
}

pub fn tanh(x: Val) -> Val {
    rough_tanh(x).unwrap_or_else(|| {
        let coefficients = [1.0, -1.0 / 3.0, 2.0 / 15.0, -17.0 / 315.0, 62.0 / 2835.0, -1382.0 / 155925.0];
        let small = x * series(x * x, 6, |n| coefficients[n as usize]);
        x.abs().below(0.35).select(small, reciprocal(exp(x * 2.0) + 1.0).mul_add(-2.0, 1.0))
    })
}

pub fn sigmoid(x: Val) -> Val {
    reciprocal(exp(-x) + 1.0)
}

/// `x * (1 + tanh(y)) / 2`.
fn gated(x: Val, y: Val) -> Val {
    rough_tanh(y).map_or_else(|| x * sigmoid(y * 2.0), |tanh| tanh.mul_add(x * 0.5, x * 0.5))
}

pub fn silu(x: Val) -> Val {
    gated(x, x * 0.5)
}

/// For arguments that are not negative: formula 7.1.26 of Abramowitz and Stegun, within 1.5e-7.
fn erfc(x: Val) -> Val {
    let coefficients = [0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429];
    series(reciprocal(x.mul_add(0.3275911, 1.0)), 6, |n| coefficients[n as usize]) * exp2(x * x * -LOG2_E)
}

pub fn erf(x: Val) -> Val {
    let small = x * series(x * x, 6, |n| FRAC_2_SQRT_PI * alternating(n) / factorial(n) / f64::from(2 * n + 1));
    x.abs().below(0.5).select(small, with_sign_of(x, -erfc(x.abs()) + 1.0))
}

pub fn gelu(x: Val) -> Val {
    if is_approximate() {
        // A minimax fit, within 3e-5 of GELU. The polynomial turns back beyond the bound, where `tanh` is long flat.
        let coefficients = [0.797507884, 0.0370056460, -0.000351516786];
        return gated(x, x * series((x * x).min(50.0), 3, |n| coefficients[n as usize]));
    }
    let beyond = erfc(x.abs() * FRAC_1_SQRT_2) * 0.5;
    x * x.below(0.0).select(beyond, -beyond + 1.0)
}

pub fn gelu_tanh(x: Val) -> Val {
    let slope = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    gated(x, x * (x * x).mul_add(0.044715 * slope, slope))
}
