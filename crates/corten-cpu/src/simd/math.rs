//! Vectorised functions, within a few units of `float32`'s last place. The polynomials are minimax fits.

use std::f32::consts::{FRAC_1_PI, FRAC_2_SQRT_PI, LN_2, LOG2_E, SQRT_2};

use super::Vector;

/// Coefficients come lowest first.
#[inline(always)]
fn polynomial<V: Vector, const N: usize>(x: V, coefficients: [f32; N]) -> V {
    let mut sum = x.like(coefficients[N - 1]);
    for power in (0..N - 1).rev() {
        sum = sum.mul_add(x, x.like(coefficients[power]));
    }
    sum
}

/// `2^fraction` for a fraction from 0 to 1.
#[inline(always)]
fn exp2_of_fraction<V: Vector>(fraction: V) -> V {
    polynomial(fraction, [1.0, 0.693_151_3, 0.240_164_44, 0.055_799_93, 0.009_017_006, 0.001_867_141_9])
}

#[inline(always)]
fn exp2<V: Vector>(x: V) -> V {
    exp2_of_fraction(x.fraction()).scale(x)
}

#[inline(always)]
pub(crate) fn exp<V: Vector>(x: V) -> V {
    let x = x.clamp(-110.0, 90.0);
    let whole = (x * x.like(LOG2_E)).floor();
    // ln 2 in two parts, the first so short that its product is exact.
    let rest = whole.mul_add(x.like(2.121_944_4e-4), whole.mul_add(x.like(-0.693_359_4), x));
    exp2_of_fraction(rest * x.like(LOG2_E)).scale(whole)
}

/// `exp(x)` for `x ≤ 0`, as softmax needs it: cheaper, and zero where it would be subnormal.
#[inline(always)]
pub(crate) fn exp_negative<V: Vector>(x: V) -> V {
    exp_negative_to(x, false)
}

/// The same, or if it `is_rough` to 13 bits, which is enough for a result that is rounded to `bfloat16`.
#[inline(always)]
pub(crate) fn exp_negative_to<V: Vector>(x: V, is_rough: bool) -> V {
    let x = x * x.like(LOG2_E);
    let power =
        if is_rough { polynomial(x.fraction(), [1.0, 0.695_116_8, 0.227_645, 0.077_067_04]).scale(x) } else { exp2(x) };
    V::select(x.less(x.like(-125.0)), x.like(0.0), power)
}

#[inline(always)]
pub(crate) fn log<V: Vector>(x: V) -> V {
    let (zero, one, infinity) = (x.like(0.0), x.like(1.0), x.like(f32::INFINITY));
    let subnormal = x.less(x.like(f32::MIN_POSITIVE));
    let normal = V::select(subnormal, x * x.like(16_777_216.0), x.min(x.like(f32::MAX)));
    let exponent = normal.exponent();
    let mantissa = normal.scale(zero - exponent);
    let high = x.like(SQRT_2).less(mantissa);
    let mantissa = V::select(high, mantissa * x.like(0.5), mantissa);
    let exponent = exponent + V::select(high, one, zero) - V::select(subnormal, x.like(24.0), zero);
    // ln m = 2 atanh((m - 1) / (m + 1)), whose series is short for m near 1.
    let ratio = (mantissa - one) / (mantissa + one);
    let series = polynomial(ratio * ratio, [2.0, 2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0]);
    let finite = exponent.mul_add(x.like(LN_2), ratio * series);
    let not_positive = V::select(x.equal(zero), zero - infinity, x.like(f32::NAN));
    V::select(zero.less(x), V::select(x.equal(infinity), infinity, finite), not_positive)
}

#[inline(always)]
pub(crate) fn log1p<V: Vector>(x: V) -> V {
    let (one, sum) = (x.like(1.0), x + x.like(1.0));
    // The quotient makes up for the rounding of the sum.
    let correction = V::select(x.less(x.like(1e8)), x / (sum - one), one);
    V::select(sum.equal(one), x, log(sum) * correction)
}

/// `x` to a power that is no whole number. The error grows with the result's logarithm, to 1e-5 at the ends of the range.
#[inline(always)]
pub(crate) fn fractional_power<V: Vector>(x: V, power: f32) -> V {
    let base = V::select(x.equal(x.like(f32::NEG_INFINITY)), x.abs(), x);
    exp(log(base) * x.like(power))
}

/// `1 + 2^x`, infinite for large `x`.
#[inline(always)]
fn one_plus_exp2<V: Vector>(x: V) -> V {
    exp2(x) + x.like(1.0)
}

#[inline(always)]
pub(crate) fn sigmoid<V: Vector>(x: V) -> V {
    x.like(1.0) / one_plus_exp2(x * x.like(-LOG2_E))
}

#[inline(always)]
pub(crate) fn silu<V: Vector>(x: V) -> V {
    x / one_plus_exp2(x * x.like(-LOG2_E))
}

#[inline(always)]
pub(crate) fn gelu_tanh<V: Vector>(x: V) -> V {
    const SLOPE: f32 = -LOG2_E * SQRT_2 * FRAC_2_SQRT_PI;
    x / one_plus_exp2(x * polynomial(x * x, [SLOPE, 0.044715 * SLOPE]))
}

#[inline(always)]
pub(crate) fn tanh<V: Vector>(x: V) -> V {
    let small = x * polynomial(x * x, [0.999_999_94, -0.333_327_95, 0.133_188_75, -0.052_589_26, 0.016_315_334]);
    let large = x.like(1.0) - x.like(2.0) / one_plus_exp2(x.abs() * x.like(2.0 * LOG2_E));
    V::select(x.abs().less(x.like(0.55)), small, large.flip_sign(x))
}

/// Beyond this many deviations, the normal distribution's tail is nothing beside one.
const TAIL_END: f32 = 10.0;

/// The chance that a standard normal variable exceeds `x`, for `x` from 0 to `TAIL_END`.
#[inline(always)]
fn normal_tail<V: Vector>(x: V) -> V {
    const LOG2: [f32; 9] = [
        -1.0,
        -1.151_107_7,
        -0.459_179_22,
        -0.052_603_036,
        0.007_241_094,
        -2.880_836_5e-4,
        -1.182_361_8e-4,
        2.409_875_6e-5,
        -1.487_656_5e-6,
    ];
    exp2(polynomial(x, LOG2))
}

#[inline(always)]
pub(crate) fn gelu<V: Vector>(x: V) -> V {
    let size = x.like(TAIL_END).min(x.abs());
    x.like(0.0).max(x) - size * normal_tail(size)
}

#[inline(always)]
pub(crate) fn erf<V: Vector>(x: V) -> V {
    let small = x * polynomial(x * x, [FRAC_2_SQRT_PI, -0.376_119_3, 0.112_737_34, -0.026_360_212, 0.004_158_79]);
    let tail = normal_tail(x.like(TAIL_END).min(x.abs() * x.like(SQRT_2)));
    V::select(x.abs().less(x.like(0.75)), small, tail.mul_add(x.like(-2.0), x.like(1.0)).flip_sign(x))
}

/// The largest argument that [`sin`] and [`cos`] reduce exactly.
pub(crate) const TRIGONOMETRY_RANGE: f32 = 8192.0;

/// `sin(x - half_turns * π)`, negated if `parity` is odd.
#[inline(always)]
fn sin_reduced<V: Vector>(x: V, half_turns: V, parity: V) -> V {
    let mut rest = x;
    // π in parts so short that their products are exact.
    for part in [3.140_625, 9.675_026e-4, 1.511_070_9e-7, -1.112_887_56e-10] {
        rest = half_turns.mul_add(x.like(-part), rest);
    }
    let sine = rest * polynomial(rest * rest, [1.0, -0.166_666_57, 0.008_333_013, -1.980_653_9e-4, 2.599_940_7e-6]);
    let half = parity * x.like(0.5);
    V::select(half.equal(half.round()), sine, sine * x.like(-1.0))
}

#[inline(always)]
pub(crate) fn sin<V: Vector>(x: V) -> V {
    let half_turns = (x * x.like(FRAC_1_PI)).round();
    sin_reduced(x, half_turns, half_turns)
}

#[inline(always)]
pub(crate) fn cos<V: Vector>(x: V) -> V {
    let next = x.mul_add(x.like(FRAC_1_PI), x.like(0.5)).round();
    sin_reduced(x, next - x.like(0.5), next)
}
