//! Elementwise arithmetic written with operators: `graph.compute((x * scale + bias).at_least(0.0))`.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use core::ops;

use crate::{Binary, DType, Dim, Expr, Graph, Node, Op, Result, Scalar, Term, Unary, Value, bail};

/// Arithmetic that is not yet part of a graph. A number or size takes the type of the tensor that it meets.
#[derive(Clone, Debug)]
pub enum Formula {
    Tensor(Value),
    Number(Scalar),
    Size(Dim),
    Cast(Box<Self>, DType),
    Unary(Unary, Box<Self>),
    Binary(Binary, Box<[Self; 2]>),
    Select(Box<[Self; 3]>),
}

/// The operations that have no operator, for anything that can be part of a [`Formula`].
pub trait Math: Into<Formula> {
    fn apply(self, op: Unary) -> Formula {
        Formula::Unary(op, Box::new(self.into()))
    }

    fn combine(self, op: Binary, other: impl Into<Formula>) -> Formula {
        Formula::Binary(op, Box::new([self.into(), other.into()]))
    }

    fn to(self, dtype: DType) -> Formula {
        Formula::Cast(Box::new(self.into()), dtype)
    }

    fn at_least(self, least: impl Into<Formula>) -> Formula {
        self.combine(Binary::Max, least)
    }

    fn at_most(self, most: impl Into<Formula>) -> Formula {
        self.combine(Binary::Min, most)
    }

    fn equals(self, other: impl Into<Formula>) -> Formula {
        self.combine(Binary::Equal, other)
    }

    fn below(self, other: impl Into<Formula>) -> Formula {
        self.combine(Binary::Less, other)
    }

    fn above(self, other: impl Into<Formula>) -> Formula {
        other.into().below(self)
    }

    /// `if_true` where this holds, else `if_false`.
    fn pick(self, if_true: impl Into<Formula>, if_false: impl Into<Formula>) -> Formula {
        Formula::Select(Box::new([self.into(), if_true.into(), if_false.into()]))
    }
}

impl Math for Value {}
impl Math for Formula {}

impl Graph {
    /// Adds one map for each operation of `formula`.
    pub fn compute(&mut self, formula: impl Into<Formula>) -> Result<Value> {
        self.compute_as(&formula.into(), DType::F64)
    }

    /// The maps that lead from the graph's inputs to `value`, as one expression over those inputs.
    pub fn as_expr(&self, value: Value) -> Result<Expr> {
        let (mut expr, mut terms, needed) = (Expr::default(), BTreeMap::new(), self.needed_by([value]));
        for value in self.values().filter(|value| needed[value.index()]) {
            let Node { op, inputs, ty, .. } = &self[value];
            let term = match op {
                Op::Input(number) => expr.push(Term::Input(*number), ty.dtype),
                Op::Map(body) => expr.inline(body, |_, number, _| terms[&inputs[number]]),
                _ if let Some(constant) = self.as_scalar(value) => expr.push(Term::Constant(constant), ty.dtype),
                _ => bail!(Unsupported, "{} is not elementwise", op.name()),
            };
            terms.insert(value, term);
        }
        Ok(expr.ending_at(terms[&value]))
    }

    /// `dtype` is for a formula that has no type of its own.
    fn compute_as(&mut self, formula: &Formula, dtype: DType) -> Result<Value> {
        match formula {
            Formula::Tensor(value) => Ok(*value),
            Formula::Number(number) => self.scalar(dtype, *number),
            Formula::Size(size) => self.size(dtype, size),
            Formula::Cast(x, to) => self.compute_as(x, *to).and_then(|x| self.cast(x, *to)),
            Formula::Unary(op, x) => self.compute_as(x, dtype).and_then(|x| self.unary(*op, x)),
            Formula::Binary(op, operands) => {
                let [a, b] = self.compute_pair(&operands[0], &operands[1], dtype)?;
                self.binary(*op, a, b)
            }
            Formula::Select(operands) => {
                let condition = self.compute_as(&operands[0], DType::F64)?;
                let [a, b] = self.compute_pair(&operands[1], &operands[2], dtype)?;
                self.select(condition, a, b)
            }
        }
    }

    fn compute_pair(&mut self, a: &Formula, b: &Formula, dtype: DType) -> Result<[Value; 2]> {
        if b.has_type() && !a.has_type() {
            return self.compute_pair(b, a, dtype).map(|[b, a]| [a, b]);
        }
        let a = self.compute_as(a, dtype)?;
        Ok([a, self.compute_as(b, self.dtype(a))?])
    }
}

impl Formula {
    fn has_type(&self) -> bool {
        match self {
            Self::Tensor(_) | Self::Cast(..) => true,
            Self::Number(_) | Self::Size(_) => false,
            Self::Unary(_, x) => x.has_type(),
            Self::Binary(op, operands) => op.is_comparison() || operands.iter().any(Self::has_type),
            Self::Select(operands) => operands[1..].iter().any(Self::has_type),
        }
    }
}

macro_rules! leaves {
    ($($source:ty => $variant:ident,)+) => {$(
        impl From<$source> for Formula {
            fn from(leaf: $source) -> Self {
                Self::$variant(leaf.into())
            }
        }
    )+};
}

leaves! { Value => Tensor, Scalar => Number, f64 => Number, i64 => Number, Dim => Size, &Dim => Size, }

macro_rules! operators {
    ($operand:ty: $($operator:ident $method:ident $op:ident),+) => {
        $(
            impl<T: Into<Formula>> ops::$operator<T> for $operand {
                type Output = Formula;

                fn $method(self, other: T) -> Formula {
                    self.combine(Binary::$op, other)
                }
            }

            impl ops::$operator<$operand> for f64 {
                type Output = Formula;

                fn $method(self, other: $operand) -> Formula {
                    Formula::from(self).combine(Binary::$op, other)
                }
            }
        )+

        impl ops::Neg for $operand {
            type Output = Formula;

            fn neg(self) -> Formula {
                self.apply(Unary::Neg)
            }
        }

        impl ops::Not for $operand {
            type Output = Formula;

            fn not(self) -> Formula {
                self.apply(Unary::Not)
            }
        }
    };
}

operators!(Value: Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, BitAnd bitand And, BitOr bitor Or);
operators!(Formula: Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, BitAnd bitand And, BitOr bitor Or);
