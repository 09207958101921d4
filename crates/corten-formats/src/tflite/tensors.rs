//! Reads a tensor's type, quantisation and contents.

use std::ops::Range;
use std::sync::Arc;

use corten_ir::{DType, Memory, Result, Scalar, Strided, Tensor, bail, ensure};

use super::model::{Quantization, Spec};
use crate::flatbuffer::{self, Table};

/// A sparse tensor is stored densely, so a small file could otherwise ask for any amount of memory.
const MOST_SPARSE_ELEMENTS: usize = 1 << 30;

/// How a tensor's elements lie in the file.
#[derive(Clone, Copy)]
enum Storage {
    Plain,
    Complex,
    /// Several to a byte, lowest bits first.
    Packed(DType),
}

fn element_type(code: i8) -> Result<(DType, Storage)> {
    let dtype = match code {
        0 => DType::F32,
        1 => DType::F16,
        // A resource is a handle, which holds its variable's number.
        2 | 13 => DType::I32,
        3 => DType::U8,
        4 => DType::I64,
        6 => DType::Bool,
        7 => DType::I16,
        9 => DType::I8,
        10 => DType::F64,
        12 => DType::U64,
        15 => DType::U32,
        16 => DType::U16,
        18 => DType::BF16,
        21 => DType::F8E4M3,
        22 => DType::F8E5M2,
        8 => return Ok((DType::F32, Storage::Complex)),
        11 => return Ok((DType::F64, Storage::Complex)),
        17 => return Ok((DType::I8, Storage::Packed(DType::I4))),
        19 => return Ok((DType::I8, Storage::Packed(DType::I2))),
        20 => return Ok((DType::U8, Storage::Packed(DType::U4))),
        5 => bail!(Unsupported, "tensors of strings are not supported"),
        14 => bail!(Unsupported, "tensor lists are not supported"),
        _ => bail!(Unsupported, "element type {code} is not supported"),
    };
    Ok((dtype, Storage::Plain))
}

/// Where a buffer's bytes lie. Those of a file over 2 GB come after the FlatBuffer.
pub fn buffer_extent(file: &[u8], buffer: &Table) -> Result<Range<usize>> {
    match (buffer.number::<u64>(1)? as usize, buffer.number::<u64>(2)? as usize) {
        (0 | 1, _) => buffer.extent::<u8>(0),
        (start, len) => flatbuffer::bytes(file, start, len).map(|_| start..start + len),
    }
}

/// A tensor as a file or a running interpreter describes it. Nothing here has been checked.
pub struct Description {
    pub name: String,
    /// As files number the types.
    pub type_code: i8,
    pub sizes: Vec<i32>,
    /// As `sizes`, with -1 for an axis that may be resized. It may be empty.
    pub signature: Vec<i32>,
    pub quantization: Option<Quantization>,
    pub sparsity: Option<Sparsity>,
    /// Where the contents lie. The range is empty unless the tensor is a constant.
    pub stored: (Arc<dyn Memory>, Range<usize>),
    pub is_variable: bool,
}

/// A sparse tensor is a tree with one level for each axis, and one more for each axis that is cut into blocks.
pub struct Sparsity {
    /// The axis that each level walks.
    pub order: Vec<usize>,
    pub blocked: Vec<usize>,
    pub levels: Vec<Level>,
}

/// Lists either all positions of its axis, or some for each node of the level above.
pub struct Level {
    pub is_dense: bool,
    pub size: usize,
    pub segments: Vec<usize>,
    pub listed: Vec<usize>,
}

pub fn describe(file: &Arc<dyn Memory>, buffers: &[Table], tensor: &Table) -> Result<Description> {
    ensure!(tensor.number::<u32>(10)? == 0, Unsupported, "weights in another file are not supported");
    let extent = match tensor.number::<u32>(2)? as usize {
        0 => 0..0,
        number if let Some(buffer) = buffers.get(number) => buffer_extent(file.bytes(), buffer)?,
        number => bail!(Model, "there is no buffer {number}"),
    };
    let quantization = |table: Table| {
        ensure!(table.number::<u8>(4)? < 2, Unsupported, "quantisation by blocks is not supported");
        let axis = table.number::<i32>(6)? as usize;
        Ok(Quantization { scales: table.numbers(2)?, zero_points: table.numbers(3)?, axis })
    };
    Ok(Description {
        name: tensor.text(3)?,
        type_code: tensor.number(1)?,
        sizes: tensor.numbers(0)?,
        signature: tensor.numbers(7)?,
        quantization: tensor.table(4)?.map(quantization).transpose()?,
        sparsity: tensor.table(6)?.as_ref().map(sparsity).transpose()?,
        stored: (file.clone(), extent),
        is_variable: tensor.number(5)?,
    })
}

impl Description {
    /// Whether elements share bytes, unlike those of its [`Spec`].
    pub(super) fn is_packed(&self) -> bool {
        matches!(element_type(self.type_code), Ok((_, Storage::Packed(_))))
    }

    pub(super) fn into_spec(self) -> Result<Spec> {
        let Self { name, mut sizes, mut signature, stored: (memory, extent), .. } = self;
        let (dtype, storage) = element_type(self.type_code)?;
        if signature.len() != sizes.len() {
            signature = sizes.clone();
        }
        if let Storage::Complex = storage {
            sizes.push(2);
            signature.push(2);
        }
        let (shape, bytes) = (Vec::from_iter(sizes.iter().map(|&size| size as usize)), &memory.bytes()[extent.clone()]);
        let contents = match (self.sparsity, storage) {
            (Some(sparsity), Storage::Plain) => Some(densify(&sparsity, dtype, &shape, bytes)?),
            _ if bytes.is_empty() => {
                shape.contains(&0).then(|| Tensor::filled(dtype, &shape, |_| Ok(()))).transpose()?
            }
            (Some(_), _) => bail!(Unsupported, "sparse tensors of this type are not supported"),
            (None, Storage::Packed(narrow)) => Some(unpack(narrow, dtype, &shape, bytes)?),
            (None, _) => {
                let fits = Tensor::byte_len(dtype, &shape).is_ok_and(|needed| needed <= bytes.len());
                ensure!(fits, Model, "{} bytes do not fill {dtype} {sizes:?}", bytes.len());
                let mapped = Tensor::from_memory(dtype, &shape, memory.clone(), extent.start)?;
                Some(if mapped.is_small() { mapped.duplicate()? } else { mapped })
            }
        };
        let quantization = self.quantization.filter(|_| !dtype.is_float()).map(|own| checked(own, &shape));
        Ok(Spec {
            name,
            dtype,
            is_complex: matches!(storage, Storage::Complex),
            shape: signature.into_iter().map(|size| usize::try_from(size).ok()).collect(),
            quantization: quantization.transpose()?.flatten(),
            contents,
            variable: None,
        })
    }
}

fn checked(
    Quantization { scales, mut zero_points, axis }: Quantization,
    shape: &[usize],
) -> Result<Option<Quantization>> {
    if scales.is_empty() || scales == [0.0] {
        return Ok(None);
    }
    ensure!(scales.iter().all(|scale| scale.is_finite() && *scale >= 0.0), Model, "a scale is negative or not finite");
    ensure!(zero_points.iter().all(|&zero| i32::try_from(zero).is_ok()), Model, "a zero point is out of range");
    zero_points.resize(scales.len(), zero_points.first().copied().unwrap_or(0));
    // Old converters gave a depthwise bias the axis of its weights.
    let axis = if shape.len() == 1 { 0 } else { axis };
    let fits = scales.len() == 1 || shape.get(axis) == Some(&scales.len());
    ensure!(fits, Model, "{} scales do not fit axis {axis} of {shape:?}", scales.len());
    Ok(Some(Quantization { scales, zero_points, axis }))
}

fn unpack(narrow: DType, dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Tensor> {
    let bits = narrow.bits();
    let fits = Tensor::byte_len(dtype, shape).is_ok_and(|count| count.div_ceil(8 / bits) <= bytes.len());
    ensure!(fits, Model, "{} bytes do not fill {narrow} {shape:?}", bytes.len());
    Tensor::from_fn(dtype, shape, |at| Scalar::Int((bytes[at * bits / 8] >> (at * bits % 8)).into()).cast(narrow))
}

/// A vector of indices, of the width that the field before it names.
fn indices(level: &Table, field: usize) -> Result<Vec<usize>> {
    let Some(vector) = level.table(field)? else { return Ok(Vec::new()) };
    Ok(match level.number::<u8>(field - 1)? {
        1 => vector.numbers::<u32>(0)?.into_iter().map(|index| index as usize).collect(),
        2 => vector.numbers::<u16>(0)?.into_iter().map(usize::from).collect(),
        _ => vector.numbers::<u8>(0)?.into_iter().map(usize::from).collect(),
    })
}

fn sparsity(table: &Table) -> Result<Sparsity> {
    let axes = |field| table.numbers::<u32>(field).map(|axes| axes.into_iter().map(|axis| axis as usize).collect());
    let level = |level: &Table| {
        let (is_dense, size) = (level.number::<u8>(0)? == 0, level.number::<u32>(1)? as usize);
        Ok(Level { is_dense, size, segments: indices(level, 3)?, listed: indices(level, 5)? })
    };
    Ok(Sparsity {
        order: axes(0)?,
        blocked: axes(1)?,
        levels: table.tables(2)?.iter().map(level).collect::<Result<_>>()?,
    })
}

fn densify(
    Sparsity { order, blocked, levels }: &Sparsity,
    dtype: DType,
    shape: &[usize],
    values: &[u8],
) -> Result<Tensor> {
    let count = Tensor::byte_len(DType::U8, shape)?;
    ensure!(count <= MOST_SPARSE_ELEMENTS, Unsupported, "a sparse tensor of shape {shape:?} is too large");
    let damaged = || corten_ir::error!(Model, "its sparse form is damaged");
    let mut strides: Vec<usize> = Strided::dense(shape).strides.into_iter().map(isize::unsigned_abs).collect();
    for (number, &axis) in blocked.iter().enumerate() {
        let level = order.iter().zip(levels).find(|(walked, _)| **walked == shape.len() + number);
        let block = level.ok_or_else(damaged)?.1.size;
        strides.push(*strides.get(axis).ok_or_else(damaged)?);
        strides[axis] = strides[axis].saturating_mul(block);
    }
    let mut positions = vec![0usize];
    for (&axis, &Level { is_dense, size, ref segments, ref listed }) in order.iter().zip(levels) {
        let stride = *strides.get(axis).ok_or_else(damaged)?;
        let mut children = Vec::new();
        for (node, &start) in positions.iter().enumerate() {
            let child = |index: usize| start.saturating_add(index.saturating_mul(stride));
            match segments.get(node..node + 2).and_then(|ends| listed.get(ends[0]..ends[1])) {
                _ if is_dense && children.len() + size <= count => children.extend((0..size).map(child)),
                Some(own) if children.len() + own.len() <= count => children.extend(own.iter().copied().map(child)),
                _ => return Err(damaged()),
            }
        }
        positions = children;
    }
    let size = dtype.size();
    if values.len() < positions.len() * size || positions.iter().any(|&position| position >= count) {
        return Err(damaged());
    }
    Tensor::filled(dtype, shape, |bytes| {
        for (position, value) in positions.into_iter().zip(values.chunks(size)) {
            bytes[position * size..][..size].copy_from_slice(value);
        }
        Ok(())
    })
}
