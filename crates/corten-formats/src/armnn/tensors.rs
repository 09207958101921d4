//! What a file says about a tensor, and its contents.

use std::sync::Arc;

use corten_ir::{DType, Memory, Result, Tensor, bail, ensure, limits};

use super::parse::required;
use crate::flatbuffer::Table;
use crate::stored;
use crate::tflite::model::{Quantization, Spec};

/// Reads a `TensorInfo`. A shape that the file leaves open has `None` in it.
pub fn spec(info: Table, name: &str) -> Result<Spec> {
    let dtype = match info.number::<i8>(1)? {
        0 => DType::F16,
        1 => DType::F32,
        2 | 6 => DType::U8,
        3 => DType::I32,
        4 => DType::Bool,
        5 | 7 => DType::I16,
        8 | 9 => DType::I8,
        10 => DType::I64,
        other => bail!(Unsupported, "element type {other}"),
    };
    let sizes = info.numbers::<u32>(0)?.into_iter().map(|size| (size > 0).then_some(size as usize));
    limits::RANK.check(sizes.len())?;
    info.pay(name.len())?;
    let shape = match info.optional::<u32>(6)? {
        Some(0) => vec![None],
        // A scalar has one element along one axis.
        Some(2) => vec![Some(1)],
        _ => sizes.collect(),
    };
    let (mut scales, mut zero_point) = (info.numbers::<f32>(4)?, 0);
    if scales.is_empty() {
        (scales, zero_point) = (vec![info.optional(2)?.unwrap_or(1.0)], info.number::<i32>(3)?.into());
    }
    let is_scaled = !dtype.is_float() && dtype != DType::Bool && scales != [0.0];
    let quantization =
        Quantization { zero_points: vec![zero_point; scales.len()], scales, axis: info.number::<u32>(5)? as usize };
    let quantization = is_scaled.then_some(quantization);
    Ok(Spec { name: name.to_owned(), dtype, is_complex: false, shape, quantization, contents: None, variable: None })
}

/// Reads a `ConstTensor`. Large contents stay in the file.
pub fn constant(file: &Arc<dyn Memory>, table: Table, name: &str) -> Result<Spec> {
    let (spec, data) = (spec(required(table, 0)?, name)?, required(table, 2)?);
    let extent = match table.number::<u8>(1)? {
        2 => data.extent::<i16>(0),
        3 => data.extent::<i32>(0),
        4 => data.extent::<i64>(0),
        _ => data.extent::<i8>(0),
    }?;
    let shape = Vec::from_iter(spec.shape.iter().map(|size| size.unwrap_or(0)));
    let (needed, held) = (Tensor::byte_len(spec.dtype, &shape)?, extent.len());
    ensure!(needed == held, Model, "{} {shape:?} takes {needed} bytes, but the file gives {held}", spec.dtype);
    let tensor = stored::tensor(spec.dtype, &shape, file, extent.start)?;
    table.pay(if tensor.is_small() { held } else { 0 })?;
    Ok(Spec { contents: Some(tensor), ..spec })
}
