//! Primitives that combine many elements: reductions, products, windows, norms and attention.

use alloc::vec::Vec;

use crate::{Dim, Graph, Op, Real, Reduction, Result, Type, Value, Window, bail, ensure};

impl Graph {
    /// Folds `axes`, which stay with size one.
    pub fn reduce(&mut self, reduction: Reduction, x: Value, axes: &[usize]) -> Result<Value> {
        axes.iter().try_for_each(|&axis| self.check_axis(x, axis))?;
        let mut shape = self.shape(x).to_vec();
        let axes: Vec<usize> = (0..shape.len()).filter(|axis| axes.contains(axis) && !shape[*axis].is(1)).collect();
        axes.iter().for_each(|&axis| shape[axis] = Dim::ONE);
        let dtype = self.dtype(x);
        match reduction {
            _ if axes.is_empty() => Ok(x),
            Reduction::Mean if self.is_empty(x) => self.full(dtype, &shape, f64::NAN),
            _ if self.is_empty(x) => self.full(dtype, &shape, reduction.identity(dtype)),
            _ => self.add(Op::Reduce { reduction, axes }, &[x], Type::new(dtype, shape)),
        }
    }

    /// `[.., m, k] × [.., k, n]`, with the leading axes broadcast.
    pub fn matmul(&mut self, a: Value, b: Value) -> Result<Value> {
        let dtype = self.common_dtype(&[a, b])?;
        let (left, right) = (self.shape(a).to_vec(), self.shape(b).to_vec());
        let ((a_batch, [m, k]), (b_batch, [_, n])) = match (left.split_last_chunk(), right.split_last_chunk()) {
            (Some(a @ (_, [_, k])), Some(b @ (_, [rows, _]))) if self.guards.equal(k, rows) => (a, b),
            _ => bail!(Model, "cannot multiply matrices of shapes {left:?} and {right:?}"),
        };
        let batch = self.broadcast_shape(a_batch, b_batch)?;
        let matrices = |rows: &Dim, columns: &Dim| [&batch[..], &[rows.clone(), columns.clone()]].concat();
        if k.is(0) {
            return self.full(dtype, &matrices(m, n), 0i64);
        }
        let operands = [self.broadcast(a, &matrices(m, k))?, self.broadcast(b, &matrices(&right[b_batch.len()], n))?];
        self.add(Op::MatMul, &operands, Type::new(dtype, matrices(m, n)))
    }

    /// Convolves `image [batch, space.., channels]` with `weights [kernel.., channels / groups, filters]`.
    pub fn conv(&mut self, image: Value, weights: Value, window: Window, groups: usize) -> Result<Value> {
        let dtype = self.common_dtype(&[image, weights])?;
        let mut shape = self.slide(image, &window)?;
        let (filter, last) = (self.shape(weights), shape.len() - 1);
        let fits = matches!(filter.split_last_chunk(), Some((kernel, [depth, filters]))
            if groups > 0
                && self.guards.same_shape(kernel, &crate::dims(&window.kernel))
                && self.guards.equal(depth * groups, &shape[last])
                && self.guards.equal(filters / groups * groups, filters));
        ensure!(
            fits,
            Model,
            "weights {filter:?} in {groups} group(s) do not fit an input of {:?} channels",
            shape[last]
        );
        shape[last] = filter[last].clone();
        if self.is_empty(image) {
            return self.full(dtype, &shape, 0i64);
        }
        self.add(Op::Conv { window, groups }, &[image, weights], Type::new(dtype, shape))
    }

    /// The sum or maximum of each window of `image [batch, space.., channels]`. Padding takes no part.
    pub fn pool(&mut self, reduction: Reduction, image: Value, window: Window) -> Result<Value> {
        ensure!(matches!(reduction, Reduction::Sum | Reduction::Max), Unsupported, "pooling by {reduction:?}");
        let (dtype, shape) = (self.dtype(image), self.slide(image, &window)?);
        if self.is_empty(image) {
            return self.full(dtype, &shape, reduction.identity(dtype));
        }
        self.add(Op::Pool { reduction, window }, &[image], Type::new(dtype, shape))
    }

    /// The shape of an image that has one pixel for each position of `window`.
    fn slide(&self, image: Value, window: &Window) -> Result<Vec<Dim>> {
        let (mut shape, Window { kernel, strides, before, after, .. }) = (self.shape(image).to_vec(), window);
        ensure!(shape.len() > 2, Model, "an input of rank {} has no axis for a window", shape.len());
        window.check(shape.len())?;
        let outward = before.iter().chain(after).all(|padding| !self.guards.less(padding, 0));
        ensure!(outward, Model, "padding {before:?}, {after:?} is negative");
        for axis in 0..kernel.len() {
            let (padded, span) = (&shape[axis + 1] + &before[axis] + &after[axis], window.span(axis));
            ensure!(
                !self.guards.less(&padded, span),
                Input,
                "an axis of padded size {padded:?} is shorter than the window, {span}"
            );
            shape[axis + 1] = (padded - span) / strides[axis] + 1;
        }
        Ok(shape)
    }

    /// Layer norm (`centered`) or RMS norm of the last axis, with no scale or bias.
    pub fn norm(&mut self, x: Value, centered: bool, epsilon: f64) -> Result<Value> {
        self.along_rows(Op::Norm { centered, epsilon: Real(epsilon) }, x)
    }

    pub fn softmax(&mut self, x: Value, axis: usize) -> Result<Value> {
        let last = self.rank(x).saturating_sub(1);
        let rows = self.move_axis(x, axis, last)?;
        let weights = self.along_rows(Op::Softmax, rows)?;
        self.move_axis(weights, last, axis)
    }

    fn along_rows(&mut self, op: Op, x: Value) -> Result<Value> {
        self.check_axis(x, 0)?;
        ensure!(self.dtype(x).is_float(), Model, "{} needs floats, not {}", op.name(), self.dtype(x));
        self.add(op, &[x], Type::new(self.dtype(x), self.shape(x).to_vec()))
    }

    /// See [`Op::Attention`]. The bias is broadcast.
    pub fn attention(
        &mut self,
        [q, k, v]: [Value; 3],
        bias: Option<Value>,
        scale: f64,
        nan_is_zero: bool,
    ) -> Result<Value> {
        let mut inputs: Vec<Value> = [q, k, v].into_iter().chain(bias).collect();
        let dtype = self.common_dtype(&inputs)?;
        let shapes = [q, k, v].map(|value| self.shape(value).to_vec());
        let misfit = || crate::error!(Model, "queries, keys and values of shapes {shapes:?} do not fit each other");
        let ([batch, queries, heads, depth], [_, keys, groups, _], [.., width]) =
            (&shapes[0][..], &shapes[1][..], &shapes[2][..])
        else {
            return Err(misfit());
        };
        let per_key = |last: &Dim| [batch, keys, groups, last].map(Dim::clone);
        let fits =
            self.guards.same_shape(&shapes[1], &per_key(depth)) && self.guards.same_shape(&shapes[2], &per_key(width));
        if !(fits && dtype.is_float() && !depth.is(0) && self.guards.equal(heads / groups * groups, heads)) {
            return Err(misfit());
        }
        if let Some(bias) = inputs.get_mut(3) {
            *bias = self.broadcast(*bias, &[batch, heads, queries, keys].map(Dim::clone))?;
        }
        let shape = [batch, queries, heads, width].map(Dim::clone);
        if keys.is(0) {
            return self.full(dtype, &shape, 0i64);
        }
        self.add(Op::Attention { scale: Real(scale), nan_is_zero }, &inputs, Type::new(dtype, shape.into()))
    }
}
