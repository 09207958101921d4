//! Primitives that move elements without arithmetic.

use alloc::vec::Vec;

use crate::op::check_padding;
use crate::{Binary, DType, Dim, Graph, Op, PadMode, Result, Type, Value, bail, ensure};

/// An unrolled loop joins thousands of parts, and a backend finds each one's place by adding up those before it.
const MOST_PARTS: usize = 128;

impl Graph {
    pub fn concat(&mut self, parts: &[Value], axis: usize) -> Result<Value> {
        let Some(&first) = parts.first() else { bail!(Model, "there is nothing to concatenate") };
        let dtype = self.common_dtype(parts)?;
        // Exporters write an absent part as an empty tensor of any shape.
        let filled: Vec<Value> = parts.iter().copied().filter(|&part| !self.is_empty(part)).collect();
        let measured = if filled.is_empty() { parts } else { &filled };
        let mut shape = self.shape(*filled.first().unwrap_or(&first)).to_vec();
        let mut total = Dim::ZERO;
        for &part in measured {
            self.check_axis(part, axis)?;
            let other = self.shape(part);
            let agrees = |at: usize| at == axis || self.guards.equal(&shape[at], &other[at]);
            let fits = other.len() == shape.len() && (0..shape.len()).all(agrees);
            ensure!(fits, Model, "cannot concatenate {shape:?} and {other:?} along axis {axis}");
            total = total + &other[axis];
        }
        shape[axis] = total;
        match filled[..] {
            [only] => Ok(only),
            _ if filled.len() > MOST_PARTS => {
                let groups =
                    filled.chunks(MOST_PARTS).map(|group| self.concat(group, axis)).collect::<Result<Vec<_>>>()?;
                self.concat(&groups, axis)
            }
            _ => self.add(Op::Concat { axis }, &filled, Type::new(dtype, shape)),
        }
    }

    /// Adds elements before and after each axis. A negative amount removes them.
    pub fn pad(&mut self, mut x: Value, before: &[Dim], after: &[Dim], mode: PadMode) -> Result<Value> {
        let rank = self.rank(x);
        ensure!(before.len() == rank && after.len() == rank, Model, "padding does not fit shape {:?}", self.shape(x));
        check_padding(before, after)?;
        let (mut ahead, mut shape) = (Vec::new(), Vec::new());
        for axis in 0..rank {
            let (cut_before, cut_after) = (self.guards.min(&before[axis], 0), self.guards.min(&after[axis], 0));
            let size = self.shape(x)[axis].clone();
            let left = self.guards.max(&size + &cut_before + cut_after, 0);
            ahead.push(&before[axis] - &cut_before);
            shape.push(&size + &before[axis] + &after[axis]);
            x = self.slice(x, axis, &cut_before * -1, left, 1)?;
        }
        let dtype = self.dtype(x);
        match mode {
            _ if shape == self.shape(x) => Ok(x),
            PadMode::Constant(fill) if self.is_empty(x) => self.full(dtype, &shape, fill),
            _ if self.is_empty(x) && !shape.contains(&Dim::ZERO) => {
                bail!(Model, "an empty tensor has no border to repeat")
            }
            _ => self.add(Op::Pad { before: ahead, mode }, &[x], Type::new(dtype, shape)),
        }
    }

    /// Picks positions of `axis`. An index outside the axis is an error when the model runs.
    pub fn gather(&mut self, data: Value, indices: Value, axis: usize) -> Result<Value> {
        self.check_axis(data, axis)?;
        let indices = self.as_indices(indices)?;
        let source = self.shape(data);
        let shape = [&source[..axis], self.shape(indices), &source[axis + 1..]].concat();
        if let Some([index]) = self.known_sizes(indices).as_deref() {
            let start = if self.guards.less(index, 0) { index + &source[axis] } else { index.clone() };
            let picked = self.slice(data, axis, start, 1, 1)?;
            return self.reshape(picked, &shape);
        }
        self.add(Op::Gather { axis }, &[data, indices], Type::new(self.dtype(data), shape))
    }

    /// `data` with the rows that the vector `indices` names replaced by, or combined with, the rows of `updates`.
    pub fn scatter(&mut self, data: Value, indices: Value, updates: Value, combine: Option<Binary>) -> Result<Value> {
        self.check_axis(data, 0)?;
        let dtype = self.common_dtype(&[data, updates])?;
        let indices = self.as_indices(indices)?;
        let expected = [self.shape(indices), &self.shape(data)[1..]].concat();
        let fits = self.rank(indices) == 1 && self.guards.same_shape(self.shape(updates), &expected);
        ensure!(fits, Model, "expected updates of shape {expected:?}, got {:?}", self.shape(updates));
        if self.is_empty(updates) {
            return Ok(data);
        }
        self.add(Op::Scatter { combine }, &[data, indices, updates], Type::new(dtype, self.shape(data).to_vec()))
    }

    /// Backends see only `int64` indices.
    fn as_indices(&mut self, indices: Value) -> Result<Value> {
        ensure!(!self.dtype(indices).is_float(), Model, "indices must be integers, not {}", self.dtype(indices));
        self.cast(indices, DType::I64)
    }
}
