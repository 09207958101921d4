//! Constants.

use crate::{DType, Dim, Graph, Op, Result, Scalar, Tensor, Type, Value, dims};

impl Graph {
    pub fn constant(&mut self, tensor: Tensor) -> Value {
        let ty = Type::new(tensor.dtype(), dims(tensor.shape()));
        self.intern(Op::Constant(tensor), &[], ty)
    }

    /// A constant of rank zero.
    pub fn scalar(&mut self, dtype: DType, value: impl Into<Scalar>) -> Result<Value> {
        let value = value.into();
        Ok(self.constant(Tensor::from_fn(dtype, &[], |_| value)?))
    }

    /// A tensor whose elements are all `value`.
    pub fn full(&mut self, dtype: DType, shape: &[Dim], value: impl Into<Scalar>) -> Result<Value> {
        let scalar = self.scalar(dtype, value)?;
        self.broadcast(scalar, shape)
    }

    /// As [`Self::full`], with the shape of `like`.
    pub fn full_like(&mut self, dtype: DType, like: Value, value: impl Into<Scalar>) -> Result<Value> {
        let shape = self.shape(like).to_vec();
        self.full(dtype, &shape, value)
    }

    /// The value of every element, if `value` repeats one constant.
    pub fn as_scalar(&self, value: Value) -> Option<Scalar> {
        let Op::Constant(tensor) = &self[self.root(value)].op else { return None };
        let position = match &self[value].op {
            Op::View(layout) => layout.offset.as_fixed().filter(|_| layout.strides.iter().all(|stride| stride.is(0))),
            _ => (tensor.len() == 1).then_some(0),
        }?;
        (tensor.is_small() && !self.is_empty(value)).then(|| tensor.get(position as usize))
    }
}
