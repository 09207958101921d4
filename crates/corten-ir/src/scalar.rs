//! Single numbers of any element type, and how they are stored and converted.

use core::hash::{Hash, Hasher};

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use crate::minifloat::Minifloat;
use crate::{DType, Element};

/// A float that compares and hashes by its bits, so that it can be part of a node's identity.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Real(pub f64);

impl PartialEq for Real {
    fn eq(&self, other: &Self) -> bool {
        self.0.to_bits() == other.0.to_bits()
    }
}

impl Eq for Real {}

impl Hash for Real {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.to_bits().hash(state);
    }
}

/// A number wide enough for every element type. Booleans are the integers 0 and 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Scalar {
    Float(Real),
    Int(i128),
}

impl From<f64> for Scalar {
    #[inline]
    fn from(value: f64) -> Self {
        Self::Float(Real(value))
    }
}

impl From<i64> for Scalar {
    #[inline]
    fn from(value: i64) -> Self {
        Self::Int(value.into())
    }
}

impl From<bool> for Scalar {
    #[inline]
    fn from(value: bool) -> Self {
        Self::Int(value.into())
    }
}

impl Scalar {
    #[inline]
    pub fn float(self) -> f64 {
        // Out of line, or the compiler calls the slow conversion for floats too, to save a branch.
        #[inline(never)]
        fn from_integer(value: i128) -> f64 {
            i64::try_from(value).map_or_else(|_| value as f64, |value| value as f64)
        }
        match self {
            Self::Float(Real(value)) => value,
            Self::Int(value) => from_integer(value),
        }
    }

    /// Floats are truncated toward zero.
    #[inline]
    pub fn int(self) -> i128 {
        match self {
            Self::Float(Real(value)) => value as i128,
            Self::Int(value) => value,
        }
    }

    #[inline]
    pub fn is_true(self) -> bool {
        match self {
            Self::Float(Real(value)) => value != 0.0,
            Self::Int(value) => value != 0,
        }
    }

    /// The value as `dtype` would hold it: floats round to nearest, integers wrap.
    #[inline]
    pub fn cast(self, dtype: DType) -> Self {
        match dtype {
            DType::F64 => self.float().into(),
            DType::F32 => f64::from(self.float() as f32).into(),
            DType::F16 => f16::from_f64(self.float()).to_f64().into(),
            DType::BF16 => bf16::from_f64(self.float()).to_f64().into(),
            DType::Bool => self.is_true().into(),
            _ if let Some(format) = Minifloat::of(dtype) => format.decode(format.encode(self.float())).into(),
            _ => {
                let (least, most) = dtype.range().into_inner();
                Self::Int((self.int().wrapping_sub(least) & (most - least)) + least)
            }
        }
    }

    /// Reads element `index` of a run of `dtype` elements.
    #[inline]
    pub fn load(dtype: DType, bytes: &[u8], index: usize) -> Self {
        fn at<T: Element>(bytes: &[u8], index: usize) -> T {
            T::read(&bytes[index * size_of::<T>()..][..size_of::<T>()])
        }
        match dtype {
            DType::Bool => at::<bool>(bytes, index).into(),
            DType::U8 => Self::Int(at::<u8>(bytes, index).into()),
            DType::I8 => Self::Int(at::<i8>(bytes, index).into()),
            DType::U16 => Self::Int(at::<u16>(bytes, index).into()),
            DType::I16 => Self::Int(at::<i16>(bytes, index).into()),
            DType::U32 => Self::Int(at::<u32>(bytes, index).into()),
            DType::I32 => Self::Int(at::<i32>(bytes, index).into()),
            DType::U64 => Self::Int(at::<u64>(bytes, index).into()),
            DType::I64 => at::<i64>(bytes, index).into(),
            DType::F16 => at::<f16>(bytes, index).to_f64().into(),
            DType::BF16 => at::<bf16>(bytes, index).to_f64().into(),
            DType::F32 => f64::from(at::<f32>(bytes, index)).into(),
            DType::F64 => at::<f64>(bytes, index).into(),
            _ if let Some(format) = Minifloat::of(dtype) => format.decode(bytes[index]).into(),
            _ => Self::Int(bytes[index].into()).cast(dtype),
        }
    }

    /// Writes the value, [cast](Self::cast), as element `index` of a run of `dtype` elements.
    #[inline]
    pub fn store(self, dtype: DType, bytes: &mut [u8], index: usize) {
        fn put<T: Element>(bytes: &mut [u8], index: usize, value: T) {
            bytes[index * size_of::<T>()..][..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
        }
        match dtype {
            DType::Bool => put(bytes, index, self.is_true()),
            DType::U8 | DType::I8 => put(bytes, index, self.int() as u8),
            DType::U16 | DType::I16 => put(bytes, index, self.int() as u16),
            DType::U32 | DType::I32 => put(bytes, index, self.int() as u32),
            DType::U64 | DType::I64 => put(bytes, index, self.int() as u64),
            DType::F16 => put(bytes, index, f16::from_f64(self.float())),
            DType::BF16 => put(bytes, index, bf16::from_f64(self.float())),
            DType::F32 => put(bytes, index, self.float() as f32),
            DType::F64 => put(bytes, index, self.float()),
            _ if let Some(format) = Minifloat::of(dtype) => put(bytes, index, format.encode(self.float())),
            _ => put(bytes, index, self.int() as u8 % (1 << dtype.bits())),
        }
    }
}
