//! Elementwise arithmetic.

use alloc::vec::Vec;

use crate::{Binary, DType, Dim, Expr, Graph, Layout, Op, Result, Scalar, Term, Type, Unary, Value};
use crate::{ensure, reference};

impl Graph {
    /// Evaluates `expr` on `inputs`, each broadcast to `shape`.
    ///
    /// Scalar constants move into the expression, and an axis that every input only repeats is computed once.
    pub fn map(&mut self, expr: &Expr, inputs: &[Value], shape: &[Dim]) -> Result<Value> {
        let inputs: Vec<Value> = inputs.iter().map(|&input| self.broadcast(input, shape)).collect::<Result<_>>()?;
        let (mut body, mut used) = (Expr::default(), Vec::new());
        let result = body.inline(expr, |body, number, dtype| {
            let input = inputs[number];
            let term = self.as_scalar(input).map(Term::Constant).unwrap_or_else(|| {
                Term::Input(used.iter().position(|&known| known == input).unwrap_or_else(|| {
                    used.push(input);
                    used.len() - 1
                }))
            });
            body.push(term, dtype)
        });
        let (body, dtype) = (body.ending_at(result), body.dtype(result));
        if used.is_empty() {
            return self.full(dtype, shape, reference::evaluate_expr(&body, &mut Vec::new(), |_| Scalar::Int(0)));
        }
        if let [(Term::Input(number), _)] = body.terms() {
            return Ok(used[*number]);
        }

        let repeats = |input: Value, axis: usize| matches!(&self[input].op, Op::View(layout) if layout.repeats(axis));
        let repeated = |axis: usize| !shape[axis].is(0) && used.iter().all(|&input| repeats(input, axis));
        let core: Vec<Dim> =
            (0..shape.len()).map(|axis| if repeated(axis) { Dim::ONE } else { shape[axis].clone() }).collect();
        if core != shape {
            let corner = Layout { shape: core.clone(), ..Layout::dense(shape) };
            used = used.iter().map(|&input| self.view(input, corner.clone())).collect::<Result<_>>()?;
        }
        let computed = self.add(Op::Map(body), &used, Type::new(dtype, core))?;
        self.broadcast(computed, shape)
    }

    /// Whether [`Self::map`] would take these inputs as they are.
    pub(super) fn are_plain(&self, inputs: &[Value], shape: &[Dim]) -> bool {
        let is_kept = |(number, &input): (usize, &Value)| {
            self.shape(input) == shape && !inputs[..number].contains(&input) && self.as_scalar(input).is_none()
        };
        inputs.iter().any(|&input| self.root(input) == input) && inputs.iter().enumerate().all(is_kept)
    }

    /// A map of one term on broadcast `inputs`, which are its operands 0, 1 and 2.
    fn single(&mut self, term: Term, dtype: DType, inputs: &[Value]) -> Result<Value> {
        let (mut expr, mut shape) = (Expr::default(), Vec::new());
        for (number, &input) in inputs.iter().enumerate() {
            expr.push(Term::Input(number), self.dtype(input));
            shape = self.broadcast_shape(&shape, self.shape(input))?;
        }
        expr.push(term, dtype);
        self.map(&expr, inputs, &shape)
    }

    pub fn unary(&mut self, op: Unary, x: Value) -> Result<Value> {
        self.single(Term::Unary(op, 0), self.dtype(x), &[x])
    }

    pub fn binary(&mut self, op: Binary, a: Value, b: Value) -> Result<Value> {
        let dtype = self.common_dtype(&[a, b])?;
        let neutral = |value: Value| {
            let constant = self.as_scalar(value).map(Scalar::float);
            match op {
                Binary::Add | Binary::Sub => constant == Some(0.0),
                Binary::Mul | Binary::Div | Binary::Pow => constant == Some(1.0),
                _ => false,
            }
        };
        let kept = if neutral(b) { Some(a) } else { (op.commutes() && neutral(a)).then_some(b) };
        if let Some(kept) = kept {
            let shape = self.broadcast_shape(self.shape(a), self.shape(b))?;
            return self.broadcast(kept, &shape);
        }
        self.single(Term::Binary(op, 0, 1), if op.is_comparison() { DType::Bool } else { dtype }, &[a, b])
    }

    /// `x op constant`, with the constant in `x`'s type.
    pub fn binary_scalar(&mut self, op: Binary, x: Value, constant: impl Into<Scalar>) -> Result<Value> {
        let constant = self.scalar(self.dtype(x), constant)?;
        self.binary(op, x, constant)
    }

    pub fn select(&mut self, condition: Value, if_true: Value, if_false: Value) -> Result<Value> {
        let dtype = self.common_dtype(&[if_true, if_false])?;
        let condition = self.cast(condition, DType::Bool)?;
        self.single(Term::Select(0, 1, 2), dtype, &[condition, if_true, if_false])
    }

    pub fn cast(&mut self, x: Value, dtype: DType) -> Result<Value> {
        if self.dtype(x) == dtype { Ok(x) } else { self.single(Term::Cast(0), dtype, &[x]) }
    }

    /// The same bytes as another type of equal size.
    pub fn reinterpret(&mut self, x: Value, dtype: DType) -> Result<Value> {
        ensure!(self.dtype(x).size() == dtype.size(), Model, "cannot read {} as {dtype}", self.dtype(x));
        if self.dtype(x) == dtype {
            return Ok(x);
        }
        self.add(Op::Reinterpret, &[x], Type::new(dtype, self.shape(x).to_vec()))
    }
}
