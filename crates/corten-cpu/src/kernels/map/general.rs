//! Maps that `float32` cannot hold, such as masks, indices and casts. Each term is computed for a strip of elements
//! at a time, as `i64` or `f64`, and rounded to its type as the reference does.

use corten_ir::{Binary, DType, Expr, Scalar, Term, Unary, reference};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::Plane;
use crate::axes::chunks;
use crate::ptr::Ptr;

const STRIP: usize = 128;

/// One term's values: integers, or the bits of `f64`s.
type Strip = [i64; STRIP];

fn float(bits: i64) -> f64 {
    f64::from_bits(bits as u64)
}

fn bits(float: f64) -> i64 {
    float.to_bits() as i64
}

#[inline(never)]
fn widen(scalar: Scalar) -> i64 {
    if let Scalar::Int(integer) = scalar { integer as i64 } else { bits(scalar.float()) }
}

#[inline(never)]
fn narrow(value: i64, dtype: DType) -> Scalar {
    match dtype {
        DType::U64 => Scalar::Int((value as u64).into()),
        _ if dtype.is_float() => float(value).into(),
        _ => value.into(),
    }
}

/// Computes `rows` by `columns` elements of `planes[0]` from the other planes.
///
/// # Safety
/// That many elements lie inside each plane, and no other thread is writing any of them.
#[inline(always)]
pub(super) unsafe fn run(expr: &Expr, planes: impl Fn(usize) -> Plane, rows: usize, columns: usize) {
    let mut strips = vec![[0; STRIP]; expr.terms().len()];
    // Strips run along the longer axis.
    let turned = |plane: Plane| {
        if columns < rows.min(STRIP) { Plane { down: plane.across, across: plane.down, ..plane } } else { plane }
    };
    let (rows, columns) = if columns < rows.min(STRIP) { (columns, rows) } else { (rows, columns) };
    for (row, strip) in (0..rows).flat_map(|row| chunks(0..columns, STRIP).map(move |strip| (row, strip))) {
        let plane = |operand: usize| turned(planes(operand)).from(row, strip.start);
        for (position, &(term, dtype)) in expr.terms().iter().enumerate() {
            let (earlier, own) = strips.split_at_mut(position);
            let own = &mut own[0][..strip.len()];
            match term {
                // SAFETY: the caller's promise.
                Term::Input(number) => unsafe { load(plane(number + 1), own) },
                _ => compute(expr, term, dtype, earlier, own),
            }
        }
        // SAFETY: the caller's promise.
        unsafe { store(plane(0), &strips[expr.result()][..strip.len()]) };
    }
}

#[inline(always)]
unsafe fn load(plane: Plane, strip: &mut [i64]) {
    #[inline(always)]
    unsafe fn each<T: Copy>(plane: Plane, strip: &mut [i64], widen: impl Fn(T) -> i64) {
        // SAFETY: the caller's promise.
        let read = |at: isize| widen(unsafe { plane.start.cast::<T>().offset(at).read() });
        // A known stride lets the compiler use vectors.
        match plane.across {
            0 => strip.fill(read(0)),
            1 => (0..strip.len()).for_each(|at| strip[at] = read(at as isize)),
            across => (0..strip.len()).for_each(|at| strip[at] = read(at as isize * across)),
        }
    }
    // SAFETY: the caller's promise.
    unsafe {
        match plane.dtype {
            DType::I64 | DType::U64 | DType::F64 => each(plane, strip, |x: i64| x),
            DType::I32 => each::<i32>(plane, strip, i64::from),
            DType::U32 => each::<u32>(plane, strip, i64::from),
            DType::U8 => each::<u8>(plane, strip, i64::from),
            DType::I8 => each::<i8>(plane, strip, i64::from),
            DType::Bool => each(plane, strip, |x: u8| (x != 0).into()),
            DType::F32 => each(plane, strip, |x: f32| bits(x.into())),
            DType::F16 => each(plane, strip, |x: f16| bits(x.to_f32().into())),
            _ => strip.iter_mut().enumerate().for_each(|(at, value)| *value = widen(plane.from(0, at).read())),
        }
    }
}

#[inline(always)]
unsafe fn store(plane: Plane, strip: &[i64]) {
    #[inline(always)]
    unsafe fn each<T: Copy>(plane: Plane, strip: &[i64], narrow: impl Fn(i64) -> T) {
        // SAFETY: the caller's promise.
        let write = |at: isize, value: i64| unsafe { plane.start.cast::<T>().offset(at).write(narrow(value)) };
        match plane.across {
            1 => (0..strip.len()).for_each(|at| write(at as isize, strip[at])),
            across => (0..strip.len()).for_each(|at| write(at as isize * across, strip[at])),
        }
    }
    // SAFETY: the caller's promise.
    unsafe {
        match plane.dtype {
            DType::I64 | DType::U64 | DType::F64 => each(plane, strip, |x| x),
            DType::I32 | DType::U32 => each(plane, strip, |x| x as u32),
            DType::U8 | DType::I8 | DType::Bool => each(plane, strip, |x| x as u8),
            DType::F32 => each(plane, strip, |x| float(x) as f32),
            DType::F16 => {
                let places = (0..strip.len()).map(|at| plane.from(0, at).start.cast::<f16>());
                places.zip(halves(strip)).for_each(|(place, half)| place.write(half));
            }
            DType::BF16 => each(plane, strip, |x| bf16::from_f32(float(x) as f32)),
            dtype => {
                for (at, &value) in strip.iter().enumerate() {
                    let mut bytes = [0; 8];
                    narrow(value, dtype).store(dtype, &mut bytes, 0);
                    plane.from(0, at).start.copy_from(Ptr::of(&bytes), dtype.size());
                }
            }
        }
    }
}

#[inline(always)]
fn compute(expr: &Expr, term: Term, dtype: DType, earlier: &[Strip], own: &mut [i64]) {
    let source = term.operands().last().map_or(dtype, |operand| expr.dtype(operand));
    let (is_real, is_integer) = (source.is_float(), !source.is_float() && source != DType::U64);
    macro_rules! each {
        (|$($operand:ident),+| $value:expr) => {
            {
                $(let $operand = &earlier[$operand][..own.len()];)+
                for (at, own) in own.iter_mut().enumerate() {
                    $(let $operand = $operand[at];)+
                    *own = $value;
                }
            }
        };
    }
    match term {
        Term::Input(_) => {}
        Term::Constant(constant) => return own.fill(widen(constant)),
        Term::Select(condition, a, b) => return each!(|condition, a, b| if condition != 0 { a } else { b }),
        Term::Cast(a) if is_integer && dtype == DType::Bool => each!(|a| (a != 0).into()),
        Term::Cast(a) if is_integer && dtype.is_float() => each!(|a| bits(a as f64)),
        Term::Cast(a) if is_integer || (is_real && dtype.is_float()) => each!(|a| a),
        Term::Cast(a) if is_real && dtype == DType::Bool => each!(|a| (float(a) != 0.0).into()),
        Term::Cast(a) if is_real && fit_integers(&earlier[a][..own.len()]) => each!(|a| float(a) as i64),
        Term::Cast(a) => each!(|a| widen(narrow(a, source).cast(dtype))),
        Term::Unary(Unary::Not, a) if dtype == DType::Bool => each!(|a| a ^ 1),
        Term::Unary(Unary::Abs, a) if is_real => each!(|a| a & i64::MAX),
        Term::Unary(Unary::Abs, a) if is_integer => each!(|a| a.wrapping_abs()),
        Term::Unary(op, a) => each!(|a| widen(reference::unary(op, narrow(a, source), dtype))),
        Term::Binary(op, a, b) => match op {
            Binary::Add if is_real => each!(|a, b| bits(float(a) + float(b))),
            Binary::Sub if is_real => each!(|a, b| bits(float(a) - float(b))),
            Binary::Mul if is_real => each!(|a, b| bits(float(a) * float(b))),
            Binary::Div if is_real => each!(|a, b| bits(float(a) / float(b))),
            Binary::Equal if is_real => each!(|a, b| (float(a) == float(b)).into()),
            Binary::Less if is_real => each!(|a, b| (float(a) < float(b)).into()),
            Binary::LessOrEqual if is_real => each!(|a, b| (float(a) <= float(b)).into()),
            Binary::Add if is_integer => each!(|a, b| a.wrapping_add(b)),
            Binary::Sub if is_integer => each!(|a, b| a.wrapping_sub(b)),
            Binary::Mul if is_integer => each!(|a, b| a.wrapping_mul(b)),
            Binary::Min if is_integer => each!(|a, b| a.min(b)),
            Binary::Max if is_integer => each!(|a, b| a.max(b)),
            Binary::Div if is_integer => each!(|a, b| if b == 0 { 0 } else { a.wrapping_div(b) }),
            Binary::Rem | Binary::Mod if is_integer => each!(|a, b| match a >= 0 && b > 0 {
                true => a % b,
                false => widen(reference::binary(op, a.into(), b.into())),
            }),
            Binary::And if is_integer => each!(|a, b| a & b),
            Binary::Or if is_integer => each!(|a, b| a | b),
            Binary::Xor if is_integer => each!(|a, b| a ^ b),
            Binary::ShiftRight if is_integer => each!(|a, b| a >> (b as u64).min(63)),
            Binary::Equal if is_integer => each!(|a, b| (a == b).into()),
            Binary::Less if is_integer => each!(|a, b| (a < b).into()),
            Binary::LessOrEqual if is_integer => each!(|a, b| (a <= b).into()),
            _ => each!(|a, b| widen(reference::binary(op, narrow(a, source), narrow(b, source)))),
        },
    }
    round(dtype, own);
}

/// Whether `as i64` gives what the reference does, which wraps where that saturates.
#[inline(always)]
fn fit_integers(strip: &[i64]) -> bool {
    strip.iter().fold(true, |fit, &x| fit & (float(x).abs() < 9e18))
}

/// Converting many at once uses the processor's instructions for it.
#[inline(never)]
fn halves(strip: &[i64]) -> [f16; STRIP] {
    let (mut singles, mut halves) = ([0.0; STRIP], [f16::ZERO; STRIP]);
    singles.iter_mut().zip(strip).for_each(|(single, &x)| *single = float(x) as f32);
    halves.convert_from_f32_slice(&singles);
    halves
}

#[inline(never)]
fn round_to_halves(strip: &mut [i64]) {
    let mut singles = [0.0; STRIP];
    halves(strip).convert_to_f32_slice(&mut singles);
    strip.iter_mut().zip(singles).for_each(|(x, single)| *x = bits(single.into()));
}

#[inline(always)]
fn round(dtype: DType, strip: &mut [i64]) {
    #[inline(always)]
    fn each(strip: &mut [i64], round: impl Fn(i64) -> i64) {
        strip.iter_mut().for_each(|value| *value = round(*value));
    }
    match dtype {
        DType::I64 | DType::U64 | DType::F64 => {}
        DType::Bool => each(strip, |x| (x != 0).into()),
        DType::I32 => each(strip, |x| (x as i32).into()),
        DType::U32 => each(strip, |x| (x as u32).into()),
        DType::F32 => each(strip, |x| bits((float(x) as f32).into())),
        DType::F16 => round_to_halves(strip),
        _ => each(strip, |x| widen(narrow(x, dtype).cast(dtype))),
    }
}
