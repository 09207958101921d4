//! Transpose, slice, broadcast and reshape.

use alloc::vec;
use alloc::vec::Vec;

use crate::{Dim, Graph, Layout, Op, Result, Type, Value, bail, ensure, limits};

/// Views that strides cannot join are followed by recursion, so a longer run of them is broken by a copy.
const MOST_NESTED_VIEWS: usize = 8;

impl Graph {
    /// Reads `x`, as if dense, through `layout`. A view of a view becomes one view wherever strides can express it.
    pub fn view(&mut self, mut x: Value, mut layout: Layout) -> Result<Value> {
        let dtype = self.dtype(x);
        self.settle(&mut layout.shape)?;
        if layout.shape.iter().any(|size| size.is(0)) {
            return self.empty(dtype, layout.shape);
        }
        layout = Layout::new(layout.shape, layout.strides, layout.offset);
        let inside = layout.evaluate(&self.symbols).fits(self.count(x).value as usize);
        ensure!(inside, Model, "a view of shape {:?} reaches outside {:?}", layout.shape, self.shape(x));
        while let Op::View(inner) = &self[x].op
            && let Some(composed) = inner.compose(&layout, &self.guards)
        {
            (x, layout) = (self[x].inputs[0], composed);
        }
        if layout.shape == self.shape(x) && layout.offset.is(0) && layout.is_contiguous() {
            return Ok(x);
        }
        let beneath = |&x: &Value| matches!(self[x].op, Op::View(_)).then(|| self[x].inputs[0]);
        if core::iter::successors(Some(x), beneath).nth(MOST_NESTED_VIEWS).is_some() {
            x = self.add(Op::Concat { axis: 0 }, &[x], self[x].ty.clone())?;
        }
        let ty = Type::new(dtype, layout.shape.clone());
        Ok(self.intern(Op::View(layout), &[x], ty))
    }

    pub fn reshape(&mut self, x: Value, shape: &[Dim]) -> Result<Value> {
        limits::RANK.check(shape.len())?;
        let fits = self.guards.equal(self.count(x), shape.iter().product::<Dim>());
        ensure!(fits, Model, "cannot reshape {:?} to {shape:?}", self.shape(x));
        self.view(x, Layout::dense(shape))
    }

    /// Inserts an axis of size one before `axis`.
    pub fn unsqueeze(&mut self, x: Value, axis: usize) -> Result<Value> {
        let mut shape = self.shape(x).to_vec();
        ensure!(axis <= shape.len(), Model, "cannot insert axis {axis} into shape {shape:?}");
        shape.insert(axis, Dim::ONE);
        self.reshape(x, &shape)
    }

    /// Removes `axes`, which have size one.
    pub fn squeeze(&mut self, x: Value, axes: &[usize]) -> Result<Value> {
        let kept = self.shape(x).iter().enumerate().filter(|(axis, _)| !axes.contains(axis));
        let shape: Vec<Dim> = kept.map(|(_, size)| size.clone()).collect();
        self.reshape(x, &shape)
    }

    /// Axis `order[i]` becomes axis `i`.
    pub fn transpose(&mut self, x: Value, order: &[usize]) -> Result<Value> {
        let rank = self.rank(x);
        let complete = order.len() == rank && (0..rank).all(|axis| order.contains(&axis));
        ensure!(complete, Model, "{order:?} is not an order of the axes of {:?}", self.shape(x));
        self.view(x, Layout::dense(self.shape(x)).permute(order))
    }

    /// Moves one axis, keeping the order of the others.
    pub fn move_axis(&mut self, x: Value, from: usize, to: usize) -> Result<Value> {
        self.check_axis(x, from.max(to))?;
        let mut order: Vec<usize> = (0..self.rank(x)).filter(|&axis| axis != from).collect();
        order.insert(to, from);
        self.transpose(x, &order)
    }

    /// `len` elements of `axis`, from `start`, `step` apart.
    pub fn slice(
        &mut self,
        x: Value,
        axis: usize,
        start: impl Into<Dim>,
        len: impl Into<Dim>,
        step: i64,
    ) -> Result<Value> {
        self.check_axis(x, axis)?;
        let (start, len) = (start.into(), len.into());
        let mut layout = Layout::dense(self.shape(x));
        let size = &layout.shape[axis];
        let inside = |index: Dim| !self.guards.less(&index, 0) && self.guards.less(index, size);
        let fits = self.guards.equal(&len, 0) || (inside(start.clone()) && inside(&start + (&len - 1) * step));
        ensure!(fits, Model, "cannot take {len:?} elements from position {start:?} of an axis of size {size:?}");
        layout.offset = start * &layout.strides[axis];
        (layout.shape[axis], layout.strides[axis]) = (len, &layout.strides[axis] * step);
        self.view(x, layout)
    }

    /// Repeats `x` to fill `shape`, matching axes from the last.
    pub fn broadcast(&mut self, x: Value, shape: &[Dim]) -> Result<Value> {
        if self.shape(x) == shape {
            return Ok(x);
        }
        limits::RANK.check(shape.len())?;
        let source = Layout::dense(self.shape(x));
        let mut strides = vec![Dim::ZERO; shape.len()];
        let mut fits = source.rank() <= shape.len();
        let (sources, targets) = (source.shape.iter().zip(&source.strides), shape.iter().zip(&mut strides));
        for ((size, stride), (target, slot)) in sources.rev().zip(targets.rev()).filter(|((size, _), _)| !size.is(1)) {
            match self.guards.equal(size, target) {
                true => *slot = stride.clone(),
                false => fits &= self.guards.equal(size, 1),
            }
        }
        ensure!(fits, Model, "cannot broadcast {:?} to {shape:?}", source.shape);
        self.view(x, Layout::new(shape.to_vec(), strides, Dim::ZERO))
    }

    /// The shape that two shapes broadcast to, by NumPy's rule.
    pub fn broadcast_shape(&self, a: &[Dim], b: &[Dim]) -> Result<Vec<Dim>> {
        let (mut shape, shorter) = if a.len() >= b.len() { (a.to_vec(), b) } else { (b.to_vec(), a) };
        for (size, other) in shape.iter_mut().rev().zip(shorter.iter().rev()).filter(|(_, other)| !other.is(1)) {
            if size.is(1) {
                *size = other.clone();
            } else if self.guards.equal(&*size, other) {
                *size = other.as_fixed().map_or(size.clone(), Dim::fixed);
            } else if self.guards.equal(&*size, 1) {
                *size = other.clone();
            } else if !self.guards.equal(other, 1) {
                bail!(Model, "shapes {a:?} and {b:?} do not broadcast");
            }
        }
        Ok(shape)
    }
}
