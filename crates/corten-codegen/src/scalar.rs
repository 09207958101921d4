//! Types, numbers and scalar operations, spelled in Rust.

use corten_ir::{Binary, DType, Result, Scalar, Unary, bail};

/// A boolean is a `u8` that is 0 or 1.
pub(crate) fn rust_type(dtype: DType) -> Result<&'static str> {
    Ok(match dtype {
        DType::Bool | DType::U8 => "u8",
        DType::I8 => "i8",
        DType::U16 => "u16",
        DType::I16 => "i16",
        DType::U32 => "u32",
        DType::I32 => "i32",
        DType::U64 => "u64",
        DType::I64 => "i64",
        DType::F32 => "f32",
        DType::F64 => "f64",
        _ => bail!(Unsupported, "tensors of {dtype}"),
    })
}

pub(crate) fn literal(number: Scalar, dtype: DType) -> Result<String> {
    let (ty, number) = (rust_type(dtype)?, number.cast(dtype));
    let (real, integer) = (number.float(), number.int());
    let text = match dtype {
        _ if !dtype.is_float() => format!("{integer}_{ty}"),
        _ if real.is_nan() => format!("{ty}::NAN"),
        _ if real.is_infinite() => format!("{}{ty}::INFINITY", if real < 0.0 { "-" } else { "" }),
        DType::F32 => format!("{:?}_{ty}", real as f32),
        _ => format!("{real:?}_{ty}"),
    };
    Ok(if text.starts_with('-') { format!("({text})") } else { text })
}

pub(crate) fn cast(x: &str, from: DType, to: DType) -> Result<String> {
    let ty = rust_type(to)?;
    Ok(match to {
        DType::Bool => format!("u8::from({x} != {})", literal(Scalar::Int(0), from)?),
        // Rust would saturate, where the reference wraps.
        _ if from.is_float() && !to.is_float() && to.size() < 8 => format!("{x} as i64 as {ty}"),
        _ => format!("{x} as {ty}"),
    })
}

/// If it `is_precise`, a function is computed in `float64` and rounded once, as by the reference loops.
pub(crate) fn unary(op: Unary, x: &str, dtype: DType, is_precise: bool) -> Result<String> {
    let ty = rust_type(dtype)?;
    let function = match op {
        Unary::Neg => return Ok(format!("{x}.negated()")),
        Unary::Abs => return Ok(format!("{x}.magnitude()")),
        Unary::Sign => return Ok(format!("{x}.sign()")),
        Unary::Not if dtype == DType::Bool || dtype.is_float() => {
            return Ok(format!("u8::from({x} == {}) as {ty}", literal(Scalar::Int(0), dtype)?));
        }
        Unary::Not => return Ok(format!("!{x}")),
        Unary::Floor | Unary::Ceil | Unary::Round if !dtype.is_float() => return Ok(x.to_owned()),
        Unary::Round => "rint".to_owned(),
        Unary::GeluTanh => "gelu_tanh".to_owned(),
        _ => format!("{op:?}").to_lowercase(),
    };
    let is_layer = matches!(op, Unary::Sigmoid | Unary::Silu | Unary::Gelu | Unary::GeluTanh);
    let is_exact = matches!(op, Unary::Floor | Unary::Ceil | Unary::Round | Unary::Sqrt);
    let owner = if is_layer { "Layers" } else { "Libm" };
    match dtype == DType::F64 || (dtype == DType::F32 && (is_exact || !is_precise)) {
        true => Ok(format!("{owner}::<{ty}>::{function}({x})")),
        false => cast(&format!("{owner}::<f64>::{function}({x} as f64)"), DType::F64, dtype),
    }
}

/// `dtype` is that of the operands.
pub(crate) fn binary(op: Binary, a: &str, b: &str, dtype: DType) -> Result<String> {
    let method = |name: &str| format!("{a}.{name}({b})");
    let comparison = |sign: &str| format!("u8::from({a} {sign} {b})");
    let shift = |way: &str| format!("{a}.unbounded_{way}(u32::try_from({b}).unwrap_or(u32::MAX))");
    Ok(match op {
        Binary::Add if dtype == DType::Bool => method("most"),
        Binary::Add => method("plus"),
        Binary::Sub => method("minus"),
        Binary::Mul => method("times"),
        Binary::Div => method("over"),
        Binary::Rem => method("remainder"),
        Binary::Mod => method("modulo"),
        Binary::Pow => method("power"),
        Binary::Min => method("least"),
        Binary::Max => method("most"),
        Binary::Equal => comparison("=="),
        Binary::Less => comparison("<"),
        Binary::LessOrEqual => comparison("<="),
        _ if dtype.is_float() => bail!(Unsupported, "operations on the bits of floats"),
        Binary::And => format!("{a} & {b}"),
        Binary::Or => format!("{a} | {b}"),
        Binary::Xor => format!("{a} ^ {b}"),
        Binary::ShiftLeft => shift("shl"),
        Binary::ShiftRight => shift("shr"),
    })
}
