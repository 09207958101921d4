//! Scalar expressions: the body of every elementwise operation.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use crate::{DType, Scalar};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Unary {
    Neg,
    Abs,
    Sign,
    /// Logical for booleans, bitwise for integers.
    Not,
    Floor,
    Ceil,
    /// Halves go to the even neighbour.
    Round,
    Sqrt,
    Exp,
    Log,
    Log1p,
    Sin,
    Cos,
    Tan,
    Asin,
    Acos,
    Atan,
    Sinh,
    Cosh,
    Tanh,
    Asinh,
    Acosh,
    Atanh,
    Erf,
    Sigmoid,
    /// `x * sigmoid(x)`.
    Silu,
    /// `x * (1 + erf(x / √2)) / 2`.
    Gelu,
    /// GELU's approximation by `tanh`.
    GeluTanh,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    /// Integers round toward zero, and give zero for a zero divisor.
    Div,
    /// The remainder with the dividend's sign.
    Rem,
    /// The remainder with the divisor's sign.
    Mod,
    Pow,
    /// NaN if either operand is.
    Min,
    /// NaN if either operand is.
    Max,
    And,
    Or,
    Xor,
    ShiftLeft,
    ShiftRight,
    Equal,
    Less,
    LessOrEqual,
}

impl Binary {
    pub fn is_comparison(self) -> bool {
        matches!(self, Self::Equal | Self::Less | Self::LessOrEqual)
    }

    pub fn commutes(self) -> bool {
        matches!(self, Self::Add | Self::Mul | Self::Min | Self::Max | Self::And | Self::Or | Self::Xor | Self::Equal)
    }
}

/// One step of an expression. Operands are the positions of earlier terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Term {
    /// An element of the node's input with this number.
    Input(usize),
    Constant(Scalar),
    /// Converts as [`Scalar::cast`] does.
    Cast(usize),
    Unary(Unary, usize),
    Binary(Binary, usize, usize),
    /// The second operand where the first is true, else the third.
    Select(usize, usize, usize),
}

impl Term {
    pub fn operands(self) -> impl Iterator<Item = usize> {
        let (operands, count) = match self {
            Self::Input(_) | Self::Constant(_) => ([0; 3], 0),
            Self::Cast(a) | Self::Unary(_, a) => ([a; 3], 1),
            Self::Binary(_, a, b) => ([a, b, b], 2),
            Self::Select(a, b, c) => ([a, b, c], 3),
        };
        operands.into_iter().take(count)
    }

    pub fn map_operands(self, mut new: impl FnMut(usize) -> usize) -> Self {
        match self {
            Self::Input(_) | Self::Constant(_) => self,
            Self::Cast(a) => Self::Cast(new(a)),
            Self::Unary(op, a) => Self::Unary(op, new(a)),
            Self::Binary(op, a, b) => Self::Binary(op, new(a), new(b)),
            Self::Select(a, b, c) => Self::Select(new(a), new(b), new(c)),
        }
    }
}

/// Typed terms in the order of evaluation. In a node, the last is the result and every other one is used.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Expr {
    terms: Vec<(Term, DType)>,
}

impl Expr {
    /// Adds a term, unless an equal one exists, and returns its position.
    pub fn push(&mut self, term: Term, dtype: DType) -> usize {
        self.terms.iter().position(|known| *known == (term, dtype)).unwrap_or_else(|| {
            self.terms.push((term, dtype));
            self.terms.len() - 1
        })
    }

    pub fn terms(&self) -> &[(Term, DType)] {
        &self.terms
    }

    /// Its operations, for people.
    pub fn summary(&self) -> String {
        let names = self.terms.iter().filter_map(|(term, _)| match term {
            Term::Input(_) | Term::Constant(_) => None,
            Term::Cast(_) => Some("cast".into()),
            Term::Select(..) => Some("select".into()),
            Term::Unary(op, _) => Some(format!("{op:?}")),
            Term::Binary(op, ..) => Some(format!("{op:?}")),
        });
        names.collect::<Vec<_>>().join(" ").to_ascii_lowercase()
    }

    pub fn term(&self, position: usize) -> Term {
        self.terms[position].0
    }

    pub fn dtype(&self, position: usize) -> DType {
        self.terms[position].1
    }

    /// The position of the last term.
    pub fn result(&self) -> usize {
        self.terms.len() - 1
    }

    /// The value of the term at `position`, if it is a constant.
    pub fn constant(&self, position: usize) -> Option<f64> {
        if let Term::Constant(value) = self.term(position) { Some(value.float()) } else { None }
    }

    /// Appends `other`, with `input` supplying a term for each of its inputs. Returns the position of its result.
    pub fn inline(&mut self, other: &Self, mut input: impl FnMut(&mut Self, usize, DType) -> usize) -> usize {
        let mut moved = Vec::with_capacity(other.terms.len());
        for &(term, dtype) in &other.terms {
            moved.push(match term {
                Term::Input(number) => input(self, number, dtype),
                _ => self.push(term.map_operands(|operand| moved[operand]), dtype),
            });
        }
        moved[other.result()]
    }

    /// The term at `result` and only what it needs.
    pub fn ending_at(&self, result: usize) -> Self {
        let mut needed = alloc::vec![false; result + 1];
        needed[result] = true;
        for position in (0..=result).rev() {
            if needed[position] {
                self.term(position).operands().for_each(|operand| needed[operand] = true);
            }
        }
        let (mut kept, mut moved) = (Self::default(), Vec::new());
        for (&(term, dtype), needed) in self.terms.iter().zip(needed) {
            moved.push(if needed { kept.push(term.map_operands(|operand| moved[operand]), dtype) } else { usize::MAX });
        }
        kept
    }
}
