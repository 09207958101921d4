//! Nodes that come from a file. Kernels trust the shape rules, so each such node goes through its builder again.

use alloc::vec::Vec;
use core::ops::Range;

use crate::{CellStep, DType, Dim, Expr, Graph, Layout, Op, Result, Scalar, Term, Type, Value, bail, ensure};

/// Far more than fusion makes. Building an expression takes time in the square of its length.
const MOST_TERMS: usize = 1 << 10;

impl Graph {
    /// As [`Self::add`], but fails unless `op` takes these `inputs` and gives `ty`.
    pub(crate) fn add_checked(&mut self, op: Op, inputs: &[Value], ty: &Type) -> Result<Value> {
        let (name, value) = (op.name(), self.build(op, inputs, ty)?);
        let fits = self.dtype(value) == ty.dtype && self.guards.same_shape(self.shape(value), &ty.shape);
        ensure!(fits, Model, "{name} does not give {} {:?}", ty.dtype, ty.shape);
        Ok(value)
    }

    fn build(&mut self, op: Op, inputs: &[Value], ty: &Type) -> Result<Value> {
        let (name, shape) = (op.name(), &ty.shape[..]);
        let keeps_rank = inputs.first().is_some_and(|&x| self.rank(x) == shape.len());
        let fixed = || shape.iter().map(|size| usize::try_from(size.as_fixed()?).ok()).collect::<Option<Vec<_>>>();
        match (op, inputs, shape.last()) {
            (Op::Constant(tensor), [], _) => Ok(self.constant(tensor)),
            (Op::Sizes(sizes), [], _)
                if let Some(fixed) = fixed()
                    && !ty.dtype.is_float()
                    && shape.iter().product::<Dim>() == sizes.len().into() =>
            {
                self.sizes(ty.dtype, &fixed, sizes)
            }
            (Op::Iota, [], Some(len)) => self.iota(len),
            (Op::View(layout), &[x], _) if self.stays_inside(&layout, x) => self.view(x, layout),
            (Op::Map(expr), _, _) if is_typed(&expr, |number| inputs.get(number).map(|&x| self.dtype(x))) => {
                self.map(&expr, inputs, shape)
            }
            (Op::Reinterpret, &[x], _) => self.reinterpret(x, ty.dtype),
            (Op::Concat { axis }, _, _) => self.concat(inputs, axis),
            (Op::Pad { before, mode }, &[x], _) => {
                let after = shape.iter().zip(self.shape(x)).zip(&before).map(|((all, own), ahead)| all - own - ahead);
                self.pad(x, &before, &Vec::from_iter(after), mode)
            }
            (Op::Gather { axis }, &[data, indices], _) => self.gather(data, indices, axis),
            (Op::Scatter { combine }, &[data, indices, updates], _) => self.scatter(data, indices, updates, combine),
            (Op::Reduce { reduction, axes }, &[x], _) => self.reduce(reduction, x, &axes),
            (Op::MatMul, &[a, b], _) => self.matmul(a, b),
            (Op::Conv { window, groups }, &[image, weights], _) => self.conv(image, weights, window, groups),
            (Op::IntegerProduct(product), &[a, b, a_zeros, b_zeros], _)
                if self.takes(&product, [a, b], ty) && self.are_codes(&product, [a, b], [a_zeros, b_zeros]) =>
            {
                self.add(Op::IntegerProduct(product), inputs, ty.clone())
            }
            (Op::Pool { reduction, window }, &[image], _) => self.pool(reduction, image, window),
            (Op::Norm { centered, epsilon }, &[x], _) => self.norm(x, centered, epsilon.0),
            (Op::Softmax, &[x], Some(_)) => self.softmax(x, shape.len() - 1),
            (Op::Attention { scale, nan_is_zero }, &[q, k, v, ref bias @ ..], _) if bias.len() < 2 => {
                self.attention([q, k, v], bias.first().copied(), scale.0, nan_is_zero)
            }
            (Op::Resize { axes }, &[x], _) => {
                let axes = shape.iter().zip(axes).enumerate();
                let changes = axes.filter_map(|(axis, (size, sampling))| Some((axis, size.clone(), sampling?)));
                self.resize(x, &Vec::from_iter(changes))
            }
            (Op::Accumulate { combine, axis }, &[x], _) => self.accumulate(combine, x, axis),
            (Op::Rank { largest }, &[x], Some(count)) if keeps_rank => self.top(x, shape.len() - 1, count, largest),
            (Op::Recurrent { cell }, &[sequence, state, ref weights @ ..], _) if cell.iter().all(is_typed_step) => {
                self.recurrent(cell, sequence, state, weights)
            }
            (Op::Suppress, &[boxes, scores, overlap, least], Some(most)) => {
                self.suppress([boxes, scores, overlap, least], most.clone())
            }
            (Op::Unpack { bits }, &[packed, scales, zero_points], _) => self.unpack(bits, packed, scales, zero_points),
            _ => bail!(Model, "{name} does not fit its inputs"),
        }
    }

    /// Whether the view lies inside `x` in every call that passes the guards. Importers' views do by their making.
    fn stays_inside(&self, Layout { shape, strides, offset }: &Layout, x: Value) -> bool {
        let (mut lowest, mut highest) = (offset.clone(), offset.clone());
        for (size, stride) in shape.iter().zip(strides) {
            let end = if self.guards.less(stride, 0) { &mut lowest } else { &mut highest };
            *end = &*end + stride * (size - 1);
        }
        let is_inside = || !self.guards.less(lowest, 0) && self.guards.less(highest, self.count(x));
        strides.len() == shape.len() && (shape.contains(&Dim::ZERO) || is_inside())
    }

    /// Whether the operands of a matmul or a convolution are all that [`Op::IntegerProduct`] promises backends.
    fn are_codes(&self, product: &Op, [a, b]: [Value; 2], [a_zeros, b_zeros]: [Value; 2]) -> bool {
        let (is_conv, last) = (matches!(product, Op::Conv { .. }), self.rank(b) - 1);
        let repeats = |x: Value, axes: Range<usize>| self.viewed(x).1.strides[axes].iter().all(|stride| stride.is(0));
        let is_constant = |x: Value, axes: Range<usize>| {
            let (root, Layout { shape, strides, offset }) = self.viewed(x);
            let mut sizes = shape[axes].iter().chain(&strides).chain([&offset]);
            self[root].is_constant && sizes.all(|size| size.as_fixed().is_some())
        };
        let are_alike = |(codes, zeros): (Value, Value)| {
            self.dtype(codes) == self.dtype(zeros) && self.guards.same_shape(self.shape(codes), self.shape(zeros))
        };
        let are_centered_shorts = || {
            (self.dtype(a), self.dtype(b)) == (DType::I16, DType::I8)
                && matches!(product, Op::MatMul | Op::Conv { groups: 1, .. })
                && [a_zeros, b_zeros].iter().all(|&zeros| self.as_scalar(zeros) == Some(Scalar::Int(0)))
        };
        // The weights' first axis that is not one of the batch, and the input's first that shares a zero point.
        let (matrix, shared) = if is_conv { (0, 0) } else { (last - 1, last) };
        [(a, a_zeros), (b, b_zeros)].into_iter().all(are_alike)
            && ((self.dtype(a).is_byte() && self.dtype(b).is_byte()) || are_centered_shorts())
            && last - matrix <= 3
            && repeats(b, 0..matrix)
            && is_constant(b, matrix..last + 1)
            && self.shape(b)[matrix..last].iter().product::<Dim>().value <= Op::DEEPEST_INTEGER_SUM
            && repeats(b_zeros, 0..last)
            && is_constant(b_zeros, last..last + 1)
            && repeats(a_zeros, shared..last + 1)
    }

    /// Whether `product` gives `ty` from operands of these shapes, broadcasting neither.
    fn takes(&self, product: &Op, operands: [Value; 2], ty: &Type) -> bool {
        let mut trial = self.sibling();
        let given = [0, 1].map(|at| trial.input(at, Type::new(ty.dtype, self.shape(operands[at]).to_vec())));
        matches!((product, ty.dtype), (Op::MatMul | Op::Conv { .. }, DType::F32 | DType::I32))
            && trial.add_checked(product.clone(), &given, ty).is_ok_and(|result| {
                let mut pairs = trial[result].inputs.iter().zip(given);
                trial[result].op.name() == product.name()
                    && pairs.all(|(&read, given)| self.guards.same_shape(trial.shape(read), trial.shape(given)))
            })
    }
}

/// Whether each term reads only earlier ones, and has the type that follows from theirs or from its input's.
fn is_typed(expr: &Expr, input: impl Fn(usize) -> Option<DType>) -> bool {
    let is_right = |(position, &(term, dtype)): (usize, &(Term, DType))| match term {
        _ if term.operands().any(|operand| operand >= position) => false,
        Term::Input(number) => input(number) == Some(dtype),
        Term::Constant(constant) => constant.cast(dtype) == constant,
        Term::Cast(_) => true,
        Term::Unary(_, a) => expr.dtype(a) == dtype,
        Term::Binary(op, a, b) => {
            expr.dtype(a) == expr.dtype(b) && dtype == if op.is_comparison() { DType::Bool } else { expr.dtype(a) }
        }
        Term::Select(condition, a, b) => [condition, a, b].map(|at| expr.dtype(at)) == [DType::Bool, dtype, dtype],
    };
    (1..=MOST_TERMS).contains(&expr.terms().len()) && expr.terms().iter().enumerate().all(is_right)
}

/// A cell's lanes are numbers in registers, which have whatever type they are read as.
fn is_typed_step(step: &CellStep) -> bool {
    let CellStep::Update(_, expr) = step else { return true };
    is_typed(expr, |lane| expr.terms().iter().find(|(term, _)| *term == Term::Input(lane)).map(|&(_, dtype)| dtype))
}
