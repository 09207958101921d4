//! The methods that add nodes to a [`Graph`]. Each holds its primitive's shape rule.

mod checked;
mod constants;
mod folding;
mod layers;
mod maps;
mod movement;
mod series;
mod sizes;
mod views;

use alloc::vec;
use alloc::vec::Vec;

pub(crate) use self::folding::Ledger;
use crate::{DType, Dim, Graph, Layout, Op, Result, Type, Value, ensure, limits};

impl Graph {
    pub fn input(&mut self, number: usize, ty: Type) -> Value {
        self.intern(Op::Input(number), &[], ty)
    }

    /// Adds a node whose result type the caller has worked out, folding it if it can be known now.
    pub fn add(&mut self, op: Op, inputs: &[Value], mut ty: Type) -> Result<Value> {
        self.settle(&mut ty.shape)?;
        self.check_room()?;
        if ty.shape.iter().any(|size| size.is(0)) {
            return self.empty(ty.dtype, ty.shape);
        }
        let value = self.intern(op, inputs, ty);
        match self.fold_if_small(value)? {
            Some(folded) => Ok(folded),
            None => Ok(self.fold_sizes(value)?.unwrap_or(value)),
        }
    }

    /// Adds a node of another graph, on new inputs of the same types.
    pub fn add_like(&mut self, node: &crate::Node, inputs: &[Value]) -> Result<Value> {
        match &node.op {
            Op::Input(_) | Op::Constant(_) | Op::Sizes(_) => {
                Ok(self.intern_as(node.fingerprint, node.op.clone(), inputs, node.ty.clone()))
            }
            Op::View(layout) if self.root(inputs[0]) != inputs[0] => self.view(inputs[0], layout.clone()),
            // A view of a dense tensor was checked when it was first made.
            Op::View(_) => Ok(self.intern(node.op.clone(), inputs, node.ty.clone())),
            Op::Map(expr) if expr.terms().len() == 1 || !self.are_plain(inputs, &node.ty.shape) => {
                self.map(expr, inputs, &node.ty.shape)
            }
            op => self.add(op.clone(), inputs, node.ty.clone()),
        }
    }

    /// As [`Self::add_like`] for a node of a [sibling](Self::sibling), and much sooner done if its inputs are as they were.
    pub fn add_from(&mut self, sibling: &Self, value: Value, inputs: &[Value]) -> Result<Value> {
        let node = &sibling[value];
        if node.inputs.iter().zip(inputs).all(|(&old, &new)| sibling[old].fingerprint == self[new].fingerprint) {
            return Ok(self.intern_as(node.fingerprint, node.op.clone(), inputs, node.ty.clone()));
        }
        self.add_like(node, inputs)
    }

    /// Checks a shape, and makes its zeros fixed. So a tensor is empty in all of a plan's calls or in none.
    ///
    /// Every loop of an importer comes through here, so this is also where one that has no end is stopped.
    pub(crate) fn settle(&mut self, shape: &mut [Dim]) -> Result<()> {
        self.steps += 1;
        limits::BUILDING_STEPS.check(self.steps)?;
        limits::NODES.check(self.values().len())?;
        ensure!(shape.iter().all(|size| size.value >= 0), Model, "shape {shape:?} has a negative size");
        limits::check_shape(shape.iter().map(|size| usize::try_from(size.value).unwrap_or(usize::MAX)))?;
        self.guards.tame(shape);
        for size in shape.iter_mut().filter(|size| !self.guards.less(0, &**size)) {
            *size = Dim::fixed(self.guards.pin(size));
        }
        Ok(())
    }

    /// A tensor without elements, which depends on nothing.
    fn empty(&mut self, dtype: DType, shape: Vec<Dim>) -> Result<Value> {
        let zero = self.scalar(dtype, 0i64)?;
        let layout = Layout::new(shape.clone(), vec![Dim::ZERO; shape.len()], Dim::ZERO);
        Ok(self.intern(Op::View(layout), &[zero], Type::new(dtype, shape)))
    }

    /// A loop that is being unrolled must neither miss a request to stop, nor fill the memory with nodes.
    fn check_room(&self) -> Result<()> {
        /// What planning takes for each node, with the graph's later copies.
        const NODE_BYTES: usize = 2 << 10;
        crate::host::afford(self.values().len() * NODE_BYTES)?;
        Ok(crate::host::tick()?)
    }

    fn check_axis(&self, value: Value, axis: usize) -> Result<()> {
        ensure!(axis < self.rank(value), Model, "shape {:?} has no axis {axis}", self.shape(value));
        Ok(())
    }

    fn common_dtype(&self, values: &[Value]) -> Result<DType> {
        let dtype = self.dtype(values[0]);
        for other in values.iter().map(|&value| self.dtype(value)) {
            ensure!(other == dtype, Model, "operands have different types, {dtype} and {other}");
        }
        Ok(dtype)
    }
}
