//! Tensors from their messages: large ones stay in their file, small ones are copied out.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use corten_ir::{DType, Memory, Result, Tensor, bail, ensure, error, limits};

use super::proto;
use crate::{Neighbours, stored};

/// The element type that ONNX gives this number.
pub fn dtype(code: i64) -> Result<DType> {
    Ok(match code {
        1 => DType::F32,
        2 => DType::U8,
        3 => DType::I8,
        4 => DType::U16,
        5 => DType::I16,
        6 => DType::I32,
        7 => DType::I64,
        8 => bail!(Unsupported, "tensors of strings"),
        9 => DType::Bool,
        10 => DType::F16,
        11 => DType::F64,
        12 => DType::U32,
        13 => DType::U64,
        14 | 15 => bail!(Unsupported, "tensors of complex numbers"),
        16 => DType::BF16,
        17 => DType::F8E4M3,
        18 => DType::F8E4M3Uz,
        19 => DType::F8E5M2,
        20 => DType::F8E5M2Uz,
        21 => DType::U4,
        22 => DType::I4,
        23 => DType::F4E2M1,
        24 => DType::F8E8M0,
        25 => DType::U2,
        26 => DType::I2,
        27 => DType::F6E2M3,
        28 => DType::F6E3M2,
        _ => bail!(Unsupported, "element type {code}"),
    })
}

/// The files that hold a model's tensors.
pub struct Weights<'a> {
    model: Arc<dyn Memory>,
    neighbours: Neighbours<'a>,
    opened: HashMap<PathBuf, Arc<dyn Memory>>,
    /// The bytes of all files, and of all tensors that were made from them.
    stored: usize,
    made: usize,
}

impl<'a> Weights<'a> {
    pub fn new(model: Arc<dyn Memory>, neighbours: Neighbours<'a>) -> Self {
        Self { stored: model.size(), made: 0, model, neighbours, opened: HashMap::new() }
    }

    /// A listed number grows by up to eight times. More takes sparse tensors, or many that share their external data.
    fn afford(&mut self, bytes: usize) -> Result<()> {
        self.made = self.made.saturating_add(bytes);
        limits::UNPACKED_BYTES.check(self.made.saturating_sub(self.stored.saturating_mul(8)))
    }

    pub fn dense(&mut self, message: &proto::Tensor) -> Result<Tensor> {
        let (dtype, shape) = (dtype(message.data_type.into())?, shape(&message.dims)?);
        let unpacked = Tensor::byte_len(dtype, &shape)?;
        // Types narrower than a byte are packed, except that six bits get a list entry each.
        let is_packed = dtype.bits() < 8 && (dtype.bits() != 6 || message.int32_data.is_empty());
        let needed = if is_packed { unpacked.saturating_mul(dtype.bits()).div_ceil(8) } else { unpacked };
        let (memory, offset, held) = match &message.raw_data {
            _ if message.data_location == 1 => self.external(&message.external_data, needed)?,
            Some(raw) if !raw.is_empty() => {
                let offset = self.model.bytes().element_offset(&raw[0]).expect("byte fields point into the file");
                (self.model.clone(), offset, raw.len())
            }
            _ => {
                let listed = listed(message, dtype);
                let held = listed.bytes().len();
                (listed, 0, held)
            }
        };
        ensure!(held == needed, Model, "{dtype} {shape:?} takes {needed} bytes, but the file gives {held}");
        if is_packed || unpacked <= Tensor::SMALL {
            self.afford(unpacked)?;
        }
        if is_packed {
            return unpack(&memory.bytes()[offset..][..needed], dtype, &shape);
        }
        stored::tensor(dtype, &shape, &memory, offset)
    }

    pub fn sparse(&mut self, message: &proto::SparseTensor) -> Result<Tensor> {
        let (Some(values), Some(indices)) = (&message.values, &message.indices) else {
            bail!(Model, "a sparse tensor lacks its values or indices")
        };
        let (values, indices, shape) = (self.dense(values)?, self.dense(indices)?, shape(&message.dims)?);
        self.afford(Tensor::byte_len(values.dtype(), &shape)?)?;
        Tensor::filled(values.dtype(), &shape, |bytes| {
            let flat = [bytes.len() / values.dtype().size()];
            let axes = if indices.shape().len() == 1 { &flat } else { &shape[..] };
            ensure!(indices.len() == values.len() * axes.len(), Model, "a sparse tensor has too few or many indices");
            let mut indices = indices.scalars();
            for value in values.scalars() {
                let mut position = 0;
                for (&size, index) in axes.iter().zip(&mut indices) {
                    position = position * size + corten_ir::reference::resolve_index(index.int() as i64, size)?;
                }
                value.store(values.dtype(), bytes, position);
            }
            Ok(())
        })
    }

    /// The file, offset and length that `entries` name.
    fn external(&mut self, entries: &[proto::Entry], needed: usize) -> Result<(Arc<dyn Memory>, usize, usize)> {
        let text = |key: &str| {
            entries.iter().find(|entry| entry.key == key).map(|entry| String::from_utf8_lossy(&entry.value))
        };
        let number = |key: &str, default: usize| match text(key) {
            Some(text) => text.trim().parse().map_err(|_| error!(Model, "its {key} is {text:?}, not a number")),
            None => Ok(default),
        };
        // Exporters on Windows write their own separator.
        let location = text("location").unwrap_or_default().replace('\\', "/");
        let stays_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        let safe = !location.is_empty() && Path::new(&location).components().all(stays_inside);
        ensure!(safe, Model, "its data is said to be in {location:?}, which is not inside the model's folder");
        let path = Path::new(&location).components().filter(|&part| part != Component::CurDir);
        let file = match self.opened.entry(path.collect()) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(slot) => {
                let file = slot.insert((self.neighbours)(Path::new(&location))?).clone();
                self.stored = self.stored.saturating_add(file.size());
                file
            }
        };
        let (offset, size) = (number("offset", 0)?, file.bytes().len());
        if offset.saturating_add(needed) > size {
            match crate::lookalikes::describe(file.bytes()) {
                Some(what) => bail!(Model, "its data is in {location}, but that file is {what}"),
                None => bail!(Model, "{location} is cut short at {size} bytes: was its download complete?"),
            }
        }
        // Some writers give a length of zero for "as much as it takes".
        Ok((file, offset, number("length", 0).map(|length| if length == 0 { needed } else { length })?))
    }
}

impl Drop for Weights<'_> {
    /// Copying the small tensors brought pages in.
    fn drop(&mut self) {
        self.opened.values().for_each(|file| file.release(0..file.bytes().len()));
    }
}

fn shape(dims: &[i64]) -> Result<Vec<usize>> {
    dims.iter().map(|&size| usize::try_from(size).map_err(|_| error!(Model, "{dims:?} is not a shape"))).collect()
}

/// Gives each element, lowest bits first, a byte of its own.
fn unpack(packed: &[u8], dtype: DType, shape: &[usize]) -> Result<Tensor> {
    let bits = dtype.bits();
    Tensor::filled(dtype, shape, |bytes| {
        for (start, byte) in (0..).step_by(bits).zip(bytes) {
            let pair = u16::from_le_bytes([packed[start / 8], packed[(start + bits - 1) / 8]]);
            *byte = (pair >> (start % 8)) as u8 & ((1 << bits) - 1);
        }
        Ok(())
    })
}

/// The bytes of a tensor that is written as a list of numbers. Narrow types are listed by their bits.
fn listed(message: &proto::Tensor, dtype: DType) -> Arc<dyn Memory> {
    let bits = message.int32_data.iter();
    match dtype {
        DType::F32 => Arc::new(message.float_data.clone()),
        DType::F64 => Arc::new(message.double_data.clone()),
        DType::I32 => Arc::new(message.int32_data.clone()),
        DType::I64 => Arc::new(message.int64_data.clone()),
        DType::U64 => Arc::new(message.uint64_data.clone()),
        DType::U32 => Arc::new(message.uint64_data.iter().map(|&value| value as u32).collect::<Vec<_>>()),
        _ if dtype.size() == 2 => Arc::new(bits.map(|&bits| bits as u16).collect::<Vec<_>>()),
        _ => Arc::new(bits.map(|&bits| bits as u8).collect::<Vec<_>>()),
    }
}
