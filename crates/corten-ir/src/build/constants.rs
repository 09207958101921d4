//! Constants, and folding by the reference loops.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use crate::{DType, Dim, Graph, Op, Result, Scalar, Tensor, Type, Value, dims, ensure, reference};

/// Nodes that read and write at most this many elements fold as they are built. Larger ones wait for a backend,
/// which packs the result and drops it, so that no plan keeps a second copy of the weights.
const EAGER_ELEMENTS: i64 = 4096;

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
        let layout = self.viewed(value).1;
        let repeats = tensor.is_small() && !self.is_empty(value) && layout.strides.iter().all(|stride| stride.is(0));
        Some(tensor.get(layout.offset.as_fixed().filter(|_| repeats)? as usize))
    }

    /// Computes a [constant](crate::Node::is_constant) value. The result may point into the model's file.
    pub fn fold(&self, value: Value) -> Result<Tensor> {
        ensure!(self[value].is_constant, Unsupported, "a tensor that must be constant is computed at run time");
        let mut known: BTreeMap<Value, Tensor> = BTreeMap::new();
        let mut pending = alloc::vec![value];
        while let Some(&next) = pending.last() {
            let node = &self[next];
            if let Some(&missing) = node.inputs.iter().find(|input| !known.contains_key(input)) {
                pending.push(missing);
                continue;
            }
            let inputs: Vec<Tensor> = node.inputs.iter().map(|input| known[input].clone()).collect();
            known.insert(next, reference::evaluate(node, &inputs, &[])?);
            pending.pop();
        }
        known.range(..value).for_each(|(_, source)| source.release());
        Ok(known[&value].clone())
    }

    pub(super) fn fold_if_small(&mut self, value: Value) -> Result<Option<Value>> {
        let small = |value| self.count(value).as_fixed().is_some_and(|count| count <= EAGER_ELEMENTS);
        let at_hand = |&input: &Value| {
            small(input) && matches!(&self[self.root(input)].op, Op::Constant(tensor) if tensor.is_small())
        };
        let node = &self[value];
        // Quantised weights stay in their bytes, for an integer kernel to find.
        let is_weights = |&input: &Value| self.dtype(input).is_byte() && self.rank(self.root(input)) > 1;
        if !(node.is_constant && small(value) && node.inputs.iter().all(at_hand)) || node.inputs.iter().any(is_weights)
        {
            return Ok(None);
        }
        let (tensor, ty) = (self.fold(value)?, node.ty.clone());
        Ok(Some(self.intern(Op::Constant(tensor), &[], ty)))
    }
}
