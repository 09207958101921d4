//! Reads a tensor's type, quantisation and contents.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use corten_ir::{DType, Memory, Result, Scalar, Tensor, bail, ensure, limits};

use super::model::{Quantization, Spec};
use super::sparse::{Sparsity, densify, sparsity};
use crate::flatbuffer::Table;
use crate::stored;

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

pub fn buffer_extent(buffer: &Table) -> Result<Range<usize>> {
    buffer.large_extent(0, [1, 2])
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

/// Reads a file's tensors. Those with the same contents share them.
pub struct Reader<'a> {
    file: &'a Arc<dyn Memory>,
    pub buffers: Vec<Table<'a>>,
    /// By their place in the file, their type and their sizes.
    known: HashMap<(Range<usize>, i8, Vec<i32>), Tensor>,
    densified_bytes: usize,
}

impl<'a> Reader<'a> {
    pub fn new(file: &'a Arc<dyn Memory>, buffers: Vec<Table<'a>>) -> Self {
        Self { file, buffers, known: HashMap::new(), densified_bytes: 0 }
    }

    /// The tensor, and whether it is a variable.
    pub fn read(&mut self, table: &Table) -> Result<(Spec, bool)> {
        let mut description = describe(self.file, &self.buffers, table)?;
        let (is_variable, is_packed) = (description.is_variable, description.is_packed());
        let (is_sparse, stored_bytes) = (description.sparsity.is_some(), description.stored.1.len());
        let key = (description.stored.1.clone(), description.type_code, description.sizes.clone());
        if let Some(contents) = self.known.get(&key).filter(|_| !is_sparse) {
            description.stored.1 = 0..0;
            return Ok((Spec { contents: Some(contents.clone()), ..description.into_spec()? }, is_variable));
        }
        let spec = description.into_spec()?;
        match &spec.contents {
            Some(dense) if is_sparse => {
                self.densified_bytes += dense.bytes().len();
                limits::UNPACKED_BYTES.check(self.densified_bytes)?;
                table.pay(stored_bytes)?;
            }
            Some(contents) => {
                // Other tensors stay in the file.
                table.pay(if is_packed || contents.is_small() { stored_bytes } else { 0 })?;
                self.known.insert(key, contents.clone());
            }
            None => {}
        }
        Ok((spec, is_variable))
    }
}

fn describe(file: &Arc<dyn Memory>, buffers: &[Table], tensor: &Table) -> Result<Description> {
    ensure!(tensor.number::<u32>(10)? == 0, Unsupported, "weights in another file are not supported");
    let extent = match tensor.number::<u32>(2)? as usize {
        0 => 0..0,
        number if let Some(buffer) = buffers.get(number) => buffer_extent(buffer)?,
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
        limits::RANK.check(sizes.len())?;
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
                Some(stored::tensor(dtype, &shape, &memory, extent.start)?)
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
