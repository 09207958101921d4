//! Element types.

use core::fmt;
use core::ops::RangeInclusive;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use crate::minifloat::Minifloat;

macro_rules! dtypes {
    ($($variant:ident $name:literal $size:literal,)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub enum DType { $($variant,)+ }

        impl DType {
            pub const ALL: &[DType] = &[$(DType::$variant,)+];

            /// NumPy's name for the type.
            pub const fn name(self) -> &'static str {
                match self { $(DType::$variant => $name,)+ }
            }

            /// Bytes per element. Narrower types take a byte each and use its low bits.
            pub const fn size(self) -> usize {
                match self { $(DType::$variant => $size,)+ }
            }
        }
    };
}

dtypes! {
    Bool "bool" 1,
    U8 "uint8" 1,
    I8 "int8" 1,
    U16 "uint16" 2,
    I16 "int16" 2,
    U32 "uint32" 4,
    I32 "int32" 4,
    U64 "uint64" 8,
    I64 "int64" 8,
    F16 "float16" 2,
    BF16 "bfloat16" 2,
    F32 "float32" 4,
    F64 "float64" 8,
    U4 "uint4" 1,
    I4 "int4" 1,
    U2 "uint2" 1,
    I2 "int2" 1,
    F8E4M3 "float8_e4m3fn" 1,
    F8E4M3Uz "float8_e4m3fnuz" 1,
    F8E5M2 "float8_e5m2" 1,
    F8E5M2Uz "float8_e5m2fnuz" 1,
    F8E8M0 "float8_e8m0fnu" 1,
    F6E2M3 "float6_e2m3fn" 1,
    F6E3M2 "float6_e3m2fn" 1,
    F4E2M1 "float4_e2m1fn" 1,
}

impl DType {
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|dtype| dtype.name() == name)
    }

    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64) || Minifloat::of(self).is_some()
    }

    pub const fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::BF16)
    }

    /// Whether this is one of the two types that quantised models mostly use.
    pub const fn is_byte(self) -> bool {
        matches!(self, Self::U8 | Self::I8)
    }

    /// The bits that carry an element's value.
    pub const fn bits(self) -> usize {
        match self {
            Self::U2 | Self::I2 => 2,
            Self::U4 | Self::I4 | Self::F4E2M1 => 4,
            Self::F6E2M3 | Self::F6E3M2 => 6,
            _ => 8 * self.size(),
        }
    }

    /// Whether this is a float of at most eight bits or an integer of fewer. Processors only store such types.
    pub const fn is_narrow(self) -> bool {
        self.bits() < 8 || Minifloat::of(self).is_some()
    }

    /// The largest finite value.
    pub fn largest(self) -> f64 {
        match self {
            Self::F16 => f16::MAX.into(),
            Self::BF16 => bf16::MAX.into(),
            Self::F32 => f32::MAX.into(),
            Self::F64 => f64::MAX,
            _ => Minifloat::of(self).map_or_else(|| *self.range().end() as f64, Minifloat::largest),
        }
    }

    /// The type in which to keep sums and statistics: `float32` for narrower floats, else this one.
    pub const fn accumulator(self) -> Self {
        if self.is_float() && self.size() < 4 { Self::F32 } else { self }
    }

    /// The values of an integer or boolean type.
    pub const fn range(self) -> RangeInclusive<i128> {
        let bits = self.bits();
        match self {
            Self::Bool => 0..=1,
            Self::U2 | Self::U4 | Self::U8 | Self::U16 | Self::U32 | Self::U64 => 0..=(1 << bits) - 1,
            _ => -(1 << (bits - 1))..=(1 << (bits - 1)) - 1,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A Rust type that a tensor can hold.
pub trait Element: bytemuck::NoUninit + Send + Sync {
    const DTYPE: DType;

    /// Reads one element from exactly its bytes, at any alignment.
    fn read(bytes: &[u8]) -> Self;

    /// Borrows the bytes as elements, if they are aligned and valid.
    fn borrow(bytes: &[u8]) -> Option<&[Self]>;
}

macro_rules! elements {
    ($($rust:ty: $dtype:ident,)+) => {$(
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;

            #[inline]
            fn read(bytes: &[u8]) -> Self {
                bytemuck::pod_read_unaligned(bytes)
            }

            fn borrow(bytes: &[u8]) -> Option<&[Self]> {
                bytemuck::try_cast_slice(bytes).ok()
            }
        }
    )+};
}

elements! {
    u8: U8, i8: I8, u16: U16, i16: I16, u32: U32, i32: I32, u64: U64, i64: I64,
    f16: F16, bf16: BF16, f32: F32, f64: F64,
}

impl Element for bool {
    const DTYPE: DType = DType::Bool;

    fn read(bytes: &[u8]) -> Self {
        bytes[0] != 0
    }

    fn borrow(bytes: &[u8]) -> Option<&[Self]> {
        bytemuck::checked::try_cast_slice(bytes).ok()
    }
}
