//! Shapes as tensors and back, staying symbolic on the way.

use alloc::rc::Rc;
use alloc::vec::Vec;

use crate::{Binary, DType, Dim, Expr, Graph, Op, Read, Result, Scalar, Tensor, Term, Type, Unary, Value};
use crate::{bail, dims, ensure, limits, reference};

/// Longer tensors are data, not shapes.
const MOST_SIZES: usize = 64;

impl Graph {
    /// An integer tensor of `shape` that holds `sizes`.
    pub fn sizes(&mut self, dtype: DType, shape: &[usize], sizes: Vec<Dim>) -> Result<Value> {
        if sizes.iter().all(|size| size.as_fixed().is_some()) {
            return Ok(self.constant(Tensor::from_fn(dtype, shape, |index| sizes[index].value.into())?));
        }
        Ok(self.intern(Op::Sizes(sizes), &[], Type::new(dtype, dims(shape))))
    }

    /// One size as a tensor of rank zero, of any type.
    pub fn size(&mut self, dtype: DType, size: impl Into<Dim>) -> Result<Value> {
        let integer = self.sizes(DType::I64, &[], [size.into()].into())?;
        self.cast(integer, dtype)
    }

    /// `0, 1, .., len - 1` as `int64`.
    pub fn iota(&mut self, len: impl Into<Dim>) -> Result<Value> {
        self.add(Op::Iota, &[], Type::new(DType::I64, [len.into()].into()))
    }

    /// The elements of an integer or boolean tensor.
    ///
    /// If they depend on data, they become new symbols: the plan pauses here in every call to read them.
    pub fn read_sizes(&mut self, value: Value) -> Result<Vec<Dim>> {
        ensure!(!self.dtype(value).is_float(), Model, "expected integers, got {}", self.dtype(value));
        if let Some(mut sizes) = self.known_sizes(value) {
            self.guards.tame(&mut sizes);
            return Ok(sizes);
        }
        let count = self.guards.pin(&self.count(value)) as usize;
        limits::SIZES.check(count)?;
        // Each is as much work as a node, whether or not it makes one.
        self.steps += count as u64;
        limits::BUILDING_STEPS.check(self.steps)?;
        if self[value].is_constant {
            return Ok(self.fold(value)?.scalars().map(|size| Dim::fixed(size.int() as i64)).collect());
        }
        let first_symbol = match self.first_symbols.get(&value) {
            Some(&first_symbol) => first_symbol,
            None => self.pause_for(value, count)?,
        };
        let symbol = |index| {
            let size = Dim::symbol(index, self.symbols[index]);
            // Sentinels such as "to the end" are pinned, since arithmetic on them could overflow.
            if size.value.unsigned_abs() >= 1 << 62 { Dim::fixed(self.guards.pin(&size)) } else { size }
        };
        Ok((first_symbol..first_symbol + count).map(symbol).collect())
    }

    /// Makes the plan read the `count` elements of `value`. Returns the first of their symbols.
    fn pause_for(&mut self, value: Value, count: usize) -> Result<usize> {
        let Some(oracle) = self.oracle.clone() else { bail!(NeedsData, "a size depends on an input's data") };
        let first_symbol = self.symbols.len();
        limits::PAUSES.check(self.reads.len() + 1)?;
        limits::SIZES.check(first_symbol + count)?;
        let contents = oracle(self, value)?;
        contents.memory().fetch()?;
        Rc::make_mut(&mut self.symbols).extend(contents.scalars().map(|size| size.int() as i64));
        self.reads.push(Read { value, first_symbol });
        self.first_symbols.insert(value, first_symbol);
        Ok(first_symbol)
    }

    /// The contents of any tensor. If they depend on data, the plan serves only calls in which they are the same.
    pub fn read_pinned(&mut self, value: Value) -> Result<Tensor> {
        if self[value].is_constant {
            limits::SIZES.check(self.count(value).value)?;
            return self.fold(value);
        }
        let dtype = self.dtype(value);
        let shape: Vec<usize> = self.shape(value).iter().map(|size| self.guards.pin(size) as usize).collect();
        let bits = match dtype.size() {
            _ if !dtype.is_float() => dtype,
            1 => DType::I8,
            2 => DType::I16,
            4 => DType::I32,
            _ => DType::I64,
        };
        let integers = self.reinterpret(value, bits)?;
        let sizes = self.read_sizes(integers)?;
        Tensor::from_fn(bits, &shape, |index| self.guards.pin(&sizes[index]).into())?.reinterpret(dtype, &shape)
    }

    /// The elements of a short integer tensor, if they follow from the call's sizes alone.
    pub fn known_sizes(&self, value: Value) -> Option<Vec<Dim>> {
        let count = self.count(value).as_fixed()? as usize;
        if count > MOST_SIZES || matches!(self.dtype(value), dtype if dtype.is_float() || dtype == DType::U64) {
            return None;
        }
        let node = &self[value];
        match &node.op {
            _ if count == 0 => Some(Vec::new()),
            Op::Sizes(sizes) => Some(sizes.clone()),
            Op::Constant(tensor) => Some(tensor.scalars().map(|size| Dim::fixed(size.int() as i64)).collect()),
            Op::View(layout) if node.op.is_fixed() => {
                let (source, layout) = (self.known_sizes(node.inputs[0])?, layout.evaluate(&[]));
                Some((0..count).map(|index| source[layout.position(index) as usize].clone()).collect())
            }
            _ => None,
        }
    }

    /// Replaces arithmetic on shape tensors with its formulas.
    pub(super) fn fold_sizes(&mut self, value: Value) -> Result<Option<Value>> {
        let node = &self[value];
        if node.inputs.iter().any(|&input| self.dtype(input).is_float()) {
            return Ok(None);
        }
        let shape = self.fixed_shape(value).filter(|shape| shape.iter().product::<usize>() <= MOST_SIZES);
        let inputs: Option<Vec<Vec<Dim>>> = node.inputs.iter().map(|&input| self.known_sizes(input)).collect();
        let (Some(shape), Some(inputs)) = (shape, inputs) else { return Ok(None) };
        let sizes = match &node.op {
            Op::Map(expr) => {
                let elements = 0..shape.iter().product();
                elements.map(|index| self.evaluate_sizes(expr, |input| inputs[input][index].clone())).collect()
            }
            Op::Concat { .. } => Some(self.move_sizes(value, &inputs)?),
            Op::Gather { .. } if self[node.inputs[1]].is_constant => Some(self.move_sizes(value, &inputs[..1])?),
            _ => None,
        };
        sizes.map(|sizes| self.sizes(self.dtype(value), &shape, sizes)).transpose()
    }

    /// Runs a node that only moves elements, on their positions in place of the formulas of its leading inputs.
    fn move_sizes(&self, value: Value, moved: &[Vec<Dim>]) -> Result<Vec<Dim>> {
        let mut node = self[value].clone();
        node.ty.dtype = DType::I64;
        let mut positions = 0..;
        let inputs = node.inputs.iter().enumerate().map(|(number, &input)| match self.fixed_shape(input) {
            Some(shape) if number < moved.len() => {
                Tensor::from_fn(DType::I64, &shape, |_| Scalar::Int(positions.next().unwrap_or(0)))
            }
            _ => self.fold(input),
        });
        let picked = reference::evaluate(&node, &inputs.collect::<Result<Vec<_>>>()?, &[])?;
        let all = moved.concat();
        Ok(picked.scalars().map(|position| all[position.int() as usize].clone()).collect())
    }

    fn evaluate_sizes(&self, expr: &Expr, input: impl Fn(usize) -> Dim) -> Option<Dim> {
        let guards = &self.guards;
        let truth = |holds: bool| Dim::fixed(holds.into());
        let mut values: Vec<Dim> = Vec::new();
        for &(term, dtype) in expr.terms() {
            if !matches!(dtype, DType::I64 | DType::I32 | DType::Bool) {
                return None;
            }
            let mut value = match term {
                Term::Input(number) => input(number),
                Term::Constant(constant) => Dim::fixed(constant.int() as i64),
                Term::Cast(a) if dtype == DType::Bool => truth(!guards.equal(&values[a], 0)),
                Term::Cast(a) => values[a].clone(),
                Term::Unary(Unary::Neg, a) => &values[a] * -1,
                Term::Unary(Unary::Abs, a) => guards.max(&values[a], &values[a] * -1),
                Term::Unary(Unary::Not, a) if dtype == DType::Bool => Dim::ONE - &values[a],
                Term::Unary(..) => return None,
                Term::Select(condition, a, b) => {
                    values[if guards.equal(&values[condition], 0) { b } else { a }].clone()
                }
                Term::Binary(op, a, b) => {
                    let (a, b) = (&values[a], &values[b]);
                    let natural = || !guards.less(a, 0) && guards.less(0, b);
                    match op {
                        Binary::Equal => truth(guards.equal(a, b)),
                        Binary::Less => truth(guards.less(a, b)),
                        Binary::LessOrEqual => truth(!guards.less(b, a)),
                        Binary::Add => a + b,
                        Binary::Sub => a - b,
                        Binary::Mul => a * b,
                        Binary::Div if natural() => a / b,
                        Binary::Rem | Binary::Mod if natural() => a - a / b * b,
                        Binary::Min => guards.min(a, b),
                        Binary::Max => guards.max(a, b),
                        _ => return None,
                    }
                }
            };
            guards.tame(core::slice::from_mut(&mut value));
            let (least, most) = dtype.range().into_inner();
            if guards.less(&value, least as i64) || guards.less(most as i64, &value) {
                return None;
            }
            values.push(value);
        }
        values.pop()
    }
}
