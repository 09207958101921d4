//! The types and shapes of ports and values.

use std::collections::HashMap;
use std::ffi::{CString, c_char, c_int};
use std::ptr;

use corten::{DType, Port, Result};

use super::{Status, release, status};
use crate::ffi::{self, Array, Count, In, Mut, Out, Text, axes};

/// `ONNXTensorElementDataType` has ONNX's numbers but for these, which it took in another order.
const RENUMBERED: [(c_int, DType); 3] = [(24, DType::U2), (25, DType::I2), (26, DType::F8E8M0)];

pub fn dtype(code: c_int) -> Result<DType> {
    RENUMBERED.iter().find(|own| own.0 == code).map_or_else(|| ffi::dtype(code), |own| Ok(own.1))
}

pub fn dtype_code(dtype: DType) -> c_int {
    RENUMBERED.iter().find(|own| own.1 == dtype).map_or_else(|| ffi::dtype_code(dtype), |own| own.0)
}

/// `OrtTensorTypeAndShapeInfo`
#[derive(Clone, Default)]
pub struct TensorType {
    code: c_int,
    /// An open size is -1.
    sizes: Vec<i64>,
    names: Vec<CString>,
    lacks_shape: bool,
}

impl TensorType {
    pub fn new(code: c_int, sizes: &[i64]) -> Self {
        Self { code, sizes: sizes.to_vec(), names: vec![CString::default(); sizes.len()], lacks_shape: false }
    }
}

/// `OrtTypeInfo`, which also serves as `OrtSequenceTypeInfo` and `OrtOptionalTypeInfo`.
#[derive(Clone)]
pub enum Type {
    Tensor(TensorType),
    Sequence(Box<Type>),
    Optional(Box<Type>),
}

impl Type {
    /// `overrides` gives sizes to named axes.
    pub fn of(port: &Port, overrides: &HashMap<String, i64>) -> Self {
        let settle = |(size, name): (i64, CString)| match overrides.get(&*name.to_string_lossy()) {
            Some(&size) if !name.is_empty() => (size, CString::default()),
            _ => (size, name),
        };
        let (sizes, names) = axes(port).map(settle).unzip();
        let tensor =
            Self::Tensor(TensorType { code: dtype_code(port.dtype), sizes, names, lacks_shape: port.shape.is_none() });
        let content = if port.is_sequence { Self::Sequence(tensor.into()) } else { tensor };
        if port.is_optional { Self::Optional(content.into()) } else { content }
    }

    /// `ONNXType`
    pub fn kind(&self) -> c_int {
        match self {
            Self::Tensor(_) => 1,
            Self::Sequence(_) => 2,
            Self::Optional(_) => 6,
        }
    }

    fn content(&self) -> &Self {
        if let Self::Sequence(content) | Self::Optional(content) = self { content } else { self }
    }
}

extern "C" fn GetOnnxTypeFromTypeInfo(ty: In<Type>, out: Out<c_int>) -> Status {
    status(|| out.set(ty.get()?.kind()))
}

extern "C" fn CastTypeInfoToTensorInfo(ty: In<Type>, out: Out<*const TensorType>) -> Status {
    status(|| out.set(if let Type::Tensor(tensor) = ty.get()? { tensor } else { ptr::null() }))
}

extern "C" fn cast<const KIND: c_int>(ty: In<Type>, out: Out<*const Type>) -> Status {
    status(|| out.set(if ty.get()?.kind() == KIND { ty.get()? } else { ptr::null() }))
}

extern "C" fn content(ty: In<Type>, out: Out<Option<Box<Type>>>) -> Status {
    status(|| out.give(|| Ok(ty.get()?.content().clone())))
}

extern "C" fn CreateTensorTypeAndShapeInfo(out: Out<Option<Box<TensorType>>>) -> Status {
    status(|| out.give(|| Ok(TensorType::default())))
}

extern "C" fn SetTensorElementType(mut ty: Mut<TensorType>, code: c_int) -> Status {
    status(|| ty.get().map(|ty| ty.code = code))
}

extern "C" fn SetDimensions(mut ty: Mut<TensorType>, sizes: Array<i64>, rank: Count) -> Status {
    status(|| {
        let ty = ty.get()?;
        *ty = TensorType::new(ty.code, sizes.get(rank)?);
        Ok(())
    })
}

extern "C" fn SetSymbolicDimensions(mut ty: Mut<TensorType>, names: Array<Text>, rank: Count) -> Status {
    status(|| {
        let ty = ty.get()?;
        ty.names = names.get(rank)?.iter().map(|name| name.raw().unwrap_or_default().into()).collect();
        // Callers read one for each size.
        ty.names.resize(ty.names.len().max(ty.sizes.len()), CString::default());
        Ok(())
    })
}

extern "C" fn GetTensorElementType(ty: In<TensorType>, out: Out<c_int>) -> Status {
    status(|| out.set(ty.get()?.code))
}

extern "C" fn GetDimensionsCount(ty: In<TensorType>, out: Out<usize>) -> Status {
    status(|| out.set(ty.get()?.sizes.len()))
}

extern "C" fn GetDimensions(ty: In<TensorType>, out: Array<i64>, room: Count) -> Status {
    status(|| out.fill(room, ty.get()?.sizes.iter().copied()))
}

extern "C" fn GetSymbolicDimensions(ty: In<TensorType>, out: Array<*const c_char>, room: Count) -> Status {
    status(|| out.fill(room, ty.get()?.names.iter().map(|name| name.as_ptr())))
}

/// It is -1 if a size is open.
extern "C" fn GetTensorShapeElementCount(ty: In<TensorType>, out: Out<usize>) -> Status {
    let times = |count: usize, &size: &i64| count.checked_mul(size.try_into().ok()?);
    status(|| out.set(ty.get()?.sizes.iter().try_fold(1, times).unwrap_or(usize::MAX)))
}

extern "C" fn TensorTypeAndShape_HasShape(ty: In<TensorType>) -> bool {
    ty.optional().is_some_and(|ty| !ty.lacks_shape)
}

slots! {
    GetOnnxTypeFromTypeInfo,
    CastTypeInfoToTensorInfo,
    CastTypeInfoToSequenceTypeInfo = cast::<2>,
    CastTypeInfoToMapTypeInfo = cast::<3>,
    CastTypeInfoToOptionalTypeInfo = cast::<6>,
    GetSequenceElementType = content,
    GetOptionalContainedTypeInfo = content,
    ReleaseTypeInfo = release::<Type>,
    CreateTensorTypeAndShapeInfo,
    SetTensorElementType,
    SetDimensions,
    SetSymbolicDimensions,
    GetTensorElementType,
    GetDimensionsCount,
    GetDimensions,
    GetSymbolicDimensions,
    GetTensorShapeElementCount,
    TensorTypeAndShape_HasShape,
    ReleaseTensorTypeAndShapeInfo = release::<TensorType>,
}
