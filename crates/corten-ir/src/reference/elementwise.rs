//! The meaning of scalar operations.

use alloc::vec::Vec;
use core::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::{Binary, DType, Expr, Result, Scalar, Tensor, Term, Unary, fallible};

/// `op(x)`, before rounding to `dtype`.
pub fn unary(op: Unary, x: Scalar, dtype: DType) -> Scalar {
    let Scalar::Int(integer) = x else { return float_unary(op, x.float()).into() };
    Scalar::Int(match op {
        Unary::Neg => -integer,
        Unary::Abs => integer.abs(),
        Unary::Sign => integer.signum(),
        Unary::Not if dtype == DType::Bool => 1 - integer,
        Unary::Not => !integer,
        Unary::Floor | Unary::Ceil | Unary::Round => integer,
        _ => float_unary(op, x.float()) as i128,
    })
}

fn float_unary(op: Unary, x: f64) -> f64 {
    let sigmoid = |x: f64| 1.0 / (1.0 + libm::exp(-x));
    match op {
        Unary::Neg => -x,
        Unary::Abs => x.abs(),
        Unary::Sign if x == 0.0 => 0.0,
        Unary::Sign => x.signum(),
        Unary::Not => f64::from(x == 0.0),
        Unary::Floor => libm::floor(x),
        Unary::Ceil => libm::ceil(x),
        Unary::Round => libm::rint(x),
        Unary::Sqrt => libm::sqrt(x),
        Unary::Exp => libm::exp(x),
        Unary::Log => libm::log(x),
        Unary::Log1p => libm::log1p(x),
        Unary::Sin => libm::sin(x),
        Unary::Cos => libm::cos(x),
        Unary::Tan => libm::tan(x),
        Unary::Asin => libm::asin(x),
        Unary::Acos => libm::acos(x),
        Unary::Atan => libm::atan(x),
        Unary::Sinh => libm::sinh(x),
        Unary::Cosh => libm::cosh(x),
        Unary::Tanh => libm::tanh(x),
        Unary::Asinh => libm::asinh(x),
        Unary::Acosh => libm::acosh(x),
        Unary::Atanh => libm::atanh(x),
        Unary::Erf => libm::erf(x),
        Unary::Sigmoid => sigmoid(x),
        Unary::Silu => x * sigmoid(x),
        Unary::Gelu => 0.5 * x * libm::erfc(-x * FRAC_1_SQRT_2),
        Unary::GeluTanh => x * sigmoid(2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * (x + 0.044715 * x * x * x)),
    }
}

/// `a op b`, before rounding to the result's type.
#[inline]
pub fn binary(op: Binary, a: Scalar, b: Scalar) -> Scalar {
    match (a, b) {
        (Scalar::Int(a), Scalar::Int(b)) => Scalar::Int(integer_binary(op, a, b)),
        _ => float_binary(op, a.float(), b.float()),
    }
}

#[inline]
fn float_binary(op: Binary, a: f64, b: f64) -> Scalar {
    Scalar::from(match op {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul => a * b,
        Binary::Div => a / b,
        Binary::Rem => libm::fmod(a, b),
        Binary::Mod => match libm::fmod(a, b) {
            rest if rest != 0.0 && (rest < 0.0) != (b < 0.0) => rest + b,
            rest => rest.copysign(b),
        },
        Binary::Pow => libm::pow(a, b),
        Binary::Min | Binary::Max if a.is_nan() || b.is_nan() => f64::NAN,
        Binary::Min => a.min(b),
        Binary::Max => a.max(b),
        Binary::Equal => return (a == b).into(),
        Binary::Less => return (a < b).into(),
        Binary::LessOrEqual => return (a <= b).into(),
        _ => integer_binary(op, a as i128, b as i128) as f64,
    })
}

fn integer_binary(op: Binary, a: i128, b: i128) -> i128 {
    let shift = u32::try_from(b).unwrap_or(u32::MAX);
    match op {
        Binary::Add => a.wrapping_add(b),
        Binary::Sub => a.wrapping_sub(b),
        Binary::Mul => a.wrapping_mul(b),
        Binary::Div => a.checked_div(b).unwrap_or(0),
        Binary::Rem => a.checked_rem(b).unwrap_or(0),
        Binary::Mod => {
            a.checked_rem(b).map_or(0, |rest| if rest != 0 && (rest < 0) != (b < 0) { rest + b } else { rest })
        }
        Binary::Pow => u32::try_from(b).map_or(libm::pow(a as f64, b as f64) as i128, |power| a.wrapping_pow(power)),
        Binary::Min => a.min(b),
        Binary::Max => a.max(b),
        Binary::And => a & b,
        Binary::Or => a | b,
        Binary::Xor => a ^ b,
        Binary::ShiftLeft => a.unbounded_shl(shift),
        Binary::ShiftRight => a.unbounded_shr(shift),
        Binary::Equal => (a == b).into(),
        Binary::Less => (a < b).into(),
        Binary::LessOrEqual => (a <= b).into(),
    }
}

/// One element of a map. Every term is rounded to its type; `values` is working space.
#[inline]
pub fn evaluate_expr(expr: &Expr, values: &mut Vec<Scalar>, input: impl Fn(usize) -> Scalar) -> Scalar {
    values.clear();
    for &(term, dtype) in expr.terms() {
        let value = match term {
            Term::Input(number) => input(number),
            Term::Constant(constant) => constant,
            Term::Cast(a) => values[a].cast(dtype),
            Term::Unary(op, a) => unary(op, values[a], dtype).cast(dtype),
            Term::Binary(op, a, b) => binary(op, values[a], values[b]).cast(dtype),
            Term::Select(condition, a, b) => values[if values[condition].is_true() { a } else { b }],
        };
        values.push(value);
    }
    values[expr.result()]
}

/// One step of `float32` arithmetic on whole arrays, with the results of [`evaluate_expr`]. All of a model's weights
/// may fold through such steps, as when they are widened or scaled.
fn whole_arrays(expr: &Expr, inputs: &[Tensor], result: &mut [f32]) -> Option<()> {
    let operand = |position: usize| match expr.term(position) {
        Term::Input(number) => inputs[number].values::<f32>().ok(),
        _ => fallible::repeat(expr.constant(position)? as f32, result.len()).ok().map(Into::into),
    };
    match (expr.term(expr.result()), expr.terms().len()) {
        (Term::Cast(0), 2) if expr.dtype(0) == DType::F16 => {
            inputs[0].values::<f16>().ok()?.convert_to_f32_slice(result)
        }
        (Term::Cast(0), 2) => inputs[0].values::<bf16>().ok()?.convert_to_f32_slice(result),
        (Term::Binary(op, a, b), _) => {
            let (a, b) = (operand(a)?, operand(b)?);
            let elements = result.iter_mut().zip(a.iter().zip(&*b));
            match op {
                Binary::Add => elements.for_each(|(y, (a, b))| *y = a + b),
                Binary::Sub => elements.for_each(|(y, (a, b))| *y = a - b),
                Binary::Mul => elements.for_each(|(y, (a, b))| *y = a * b),
                Binary::Div => elements.for_each(|(y, (a, b))| *y = a / b),
                _ => return None,
            }
        }
        _ => return None,
    }
    Some(())
}

pub(super) fn map(expr: &Expr, inputs: &[Tensor], shape: &[usize]) -> Result<Tensor> {
    let dtype = expr.dtype(expr.result());
    Tensor::filled(dtype, shape, |bytes| {
        if dtype != DType::F32 || whole_arrays(expr, inputs, bytemuck::cast_slice_mut(bytes)).is_none() {
            let inputs: Vec<(DType, &[u8])> = inputs.iter().map(|input| (input.dtype(), input.bytes())).collect();
            let mut values = Vec::new();
            crate::host::each(bytes.len() / dtype.size(), |index| {
                let input = |number: usize| Scalar::load(inputs[number].0, inputs[number].1, index);
                evaluate_expr(expr, &mut values, input).store(dtype, bytes, index);
            })?;
        }
        Ok(())
    })
}
