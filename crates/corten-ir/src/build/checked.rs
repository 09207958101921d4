//! Nodes that come from a file. Kernels trust the shape rules, so each such node goes through its builder again.

use alloc::vec::Vec;

use crate::{CellStep, DType, Dim, Expr, Graph, Op, Result, Term, Type, Value, bail, ensure};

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
            (Op::Input(number), [], _) => Ok(self.input(number, ty.clone())),
            (Op::Constant(tensor), [], _) => Ok(self.constant(tensor)),
            (Op::Sizes(sizes), [], _)
                if let Some(fixed) = fixed()
                    && shape.iter().product::<Dim>() == sizes.len().into() =>
            {
                self.sizes(ty.dtype, &fixed, sizes)
            }
            (Op::Iota, [], Some(len)) => self.iota(len),
            (Op::View(layout), &[x], _) if layout.strides.len() == layout.rank() => self.view(x, layout),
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
                if self.is_quantized(a, a_zeros, matches!(*product, Op::MatMul | Op::Conv { groups: 1, .. }))
                    && self.is_quantized(b, b_zeros, false)
                    && self.takes(&product, [a, b], ty) =>
            {
                self.add(Op::IntegerProduct(product), inputs, ty.clone())
            }
            (Op::Pool { reduction, window }, &[image], _) => self.pool(reduction, image, window),
            (Op::Norm { centered, epsilon }, &[x], _) => self.norm(x, centered, epsilon.0),
            (Op::Softmax, &[x], Some(_)) => self.softmax(x, shape.len() - 1),
            (Op::Attention { scale, nan_is_zero }, &[q, k, v, ref bias @ ..], _) => {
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

    fn is_quantized(&self, codes: Value, zero_points: Value, may_be_wide: bool) -> bool {
        (self.dtype(codes).is_byte() || (may_be_wide && self.dtype(codes) == DType::I16))
            && self.dtype(codes) == self.dtype(zero_points)
            && self.guards.same_shape(self.shape(codes), self.shape(zero_points))
    }

    /// Whether `product` gives `ty` from operands of these shapes, broadcasting neither.
    fn takes(&self, product: &Op, operands: [Value; 2], ty: &Type) -> bool {
        let mut trial = self.sibling();
        let given = [0, 1].map(|at| trial.input(at, Type::new(ty.dtype, self.shape(operands[at]).to_vec())));
        matches!(product, Op::MatMul | Op::Conv { .. })
            && trial.add_checked(product.clone(), &given, ty).is_ok_and(|result| {
                let mut pairs = trial[result].inputs.iter().zip(given);
                pairs.all(|(&read, given)| self.guards.same_shape(trial.shape(read), trial.shape(given)))
            })
    }
}

/// Whether each term reads only earlier ones, and each input is read as the type that it has.
fn is_typed(expr: &Expr, input: impl Fn(usize) -> Option<DType>) -> bool {
    let is_right = |(position, &(term, dtype)): (usize, &(Term, DType))| match term {
        Term::Input(number) => input(number) == Some(dtype),
        _ => term.operands().all(|operand| operand < position),
    };
    !expr.terms().is_empty() && expr.terms().iter().enumerate().all(is_right)
}

/// A cell's lanes are numbers in registers, which have whatever type they are read as.
fn is_typed_step(step: &CellStep) -> bool {
    let CellStep::Update(_, expr) = step else { return true };
    is_typed(expr, |lane| expr.terms().iter().find(|(term, _)| *term == Term::Input(lane)).map(|&(_, dtype)| dtype))
}
