//! Reads an expression as a weighted sum of its inputs that is then rounded and clamped, as requantising always is.

use corten_ir::{Binary, DType, Expr, Term, Unary};

/// One number for all columns, or one for each.
pub(super) type Row = Vec<f64>;

/// What is known of one of an expression's inputs.
pub(super) enum Known {
    Nothing,
    /// It is this in every row.
    Constant(Row),
    /// It is the same in every row, and computed at run time.
    Shared,
}

/// `clamp(round(Σ weight * input + offset))`.
#[derive(Clone)]
pub(super) struct Line {
    pub weights: Vec<(usize, Row)>,
    /// A [shared](Known::Shared) input that multiplies the first weight.
    pub factor: Option<usize>,
    pub offset: Row,
    pub is_rounded: bool,
    pub limits: [f64; 2],
}

const UNLIMITED: [f64; 2] = [f64::NEG_INFINITY, f64::INFINITY];

pub(super) fn at(row: &[f64], column: usize) -> f64 {
    row[column.min(row.len() - 1)]
}

fn combine(a: &[f64], b: &[f64], op: fn(f64, f64) -> f64) -> Row {
    (0..a.len().max(b.len())).map(|column| op(at(a, column), at(b, column))).collect()
}

impl Line {
    /// The line of each term that is one.
    pub fn of_terms(expr: &Expr, inputs: &[Known]) -> Vec<Option<Self>> {
        let mut lines: Vec<Option<Self>> = Vec::new();
        for &(term, dtype) in expr.terms() {
            let is_shared = |position| matches!(expr.term(position), Term::Input(number) if matches!(inputs[number], Known::Shared));
            let line = || match term {
                Term::Constant(number) => Some(Self::constant(vec![number.float()])),
                Term::Input(number) if let Known::Constant(row) = &inputs[number] => Some(Self::constant(row.clone())),
                Term::Input(number) => Some(Self { weights: vec![(number, vec![1.0])], ..Self::constant(vec![0.0]) }),
                Term::Binary(Binary::Add, a, b) if dtype == DType::I32 => lines[a].clone()?.plus(lines[b].clone()?),
                _ if dtype != DType::F32 => None,
                Term::Cast(a) => lines[a].clone(),
                Term::Unary(Unary::Round, a) => lines[a].clone().map(|line| Self {
                    is_rounded: true,
                    limits: line.limits.map(f64::round_ties_even),
                    ..line
                }),
                Term::Binary(Binary::Mul, a, b) if is_shared(a) || is_shared(b) => {
                    let (line, shared) = if is_shared(b) { (lines[a].clone()?, b) } else { (lines[b].clone()?, a) };
                    let is_free = line.is_plain()
                        && line.weights.len() == 1
                        && line.factor.is_none()
                        && line.offset.iter().all(|&x| x == 0.0);
                    is_free.then_some(Self { factor: Some(lines[shared].as_ref()?.weights[0].0), ..line })
                }
                Term::Binary(op, a, b) => lines[a].clone()?.apply(op, lines[b].clone()?),
                _ => None,
            };
            lines.push(line());
        }
        lines
    }

    fn constant(offset: Row) -> Self {
        Self { weights: Vec::new(), factor: None, offset, is_rounded: false, limits: UNLIMITED }
    }

    /// The weights of the input `own`, and another input that is added as it is, if the line has no more than that.
    pub fn parts(&self, own: usize) -> Option<(&Row, Option<usize>)> {
        match &self.weights[..] {
            [(input, row)] if *input == own => Some((row, None)),
            [(input, row), (other, one)] if *input == own && *other != own && *one == [1.0] => {
                Some((row, Some(*other)))
            }
            [(other, one), (input, row)]
                if *input == own && *other != own && *one == [1.0] && self.factor.is_none() =>
            {
                Some((row, Some(*other)))
            }
            _ => None,
        }
    }

    pub fn is_plain(&self) -> bool {
        !self.is_rounded && self.limits == UNLIMITED
    }

    fn as_constant(&self) -> Option<&[f64]> {
        (self.is_plain() && self.weights.is_empty() && self.offset.iter().all(|x| !x.is_nan())).then_some(&self.offset)
    }

    /// `other` as a number that can be added to this or can limit it, whichever side of its rounding it is on.
    fn number(&self, other: &Self) -> Option<f64> {
        let &[number] = other.as_constant()? else { return None };
        (!self.is_rounded || number == number.round()).then_some(number)
    }

    fn apply(self, op: Binary, other: Self) -> Option<Self> {
        match op {
            _ if op.commutes() && self.weights.is_empty() && !other.weights.is_empty() => other.apply(op, self),
            Binary::Add => self.plus(other),
            Binary::Sub if other.is_plain() => self.plus(other.times(&[-1.0])?),
            Binary::Mul => self.times(other.as_constant()?),
            Binary::Div => self.times(&combine(&[1.0], other.as_constant()?, |a, b| a / b)),
            Binary::Max => self.number(&other).map(|least| Self { limits: self.limits.map(|x| x.max(least)), ..self }),
            Binary::Min => self.number(&other).map(|most| Self { limits: self.limits.map(|x| x.min(most)), ..self }),
            _ => None,
        }
    }

    fn plus(mut self, other: Self) -> Option<Self> {
        if !self.is_plain() {
            let shift = self.number(&other)?;
            self.limits = self.limits.map(|limit| limit + shift);
        } else if !other.is_plain() || (self.factor.is_some() && other.factor.is_some()) {
            return None;
        } else if other.factor.is_some() {
            return other.plus(self);
        }
        self.weights.extend(other.weights);
        Some(Self { offset: combine(&self.offset, &other.offset, |a, b| a + b), ..self })
    }

    fn times(mut self, factors: &[f64]) -> Option<Self> {
        match *factors {
            _ if self.is_plain() => {}
            [factor] if factor > 0.0 && !self.is_rounded => self.limits = self.limits.map(|limit| limit * factor),
            _ => return None,
        }
        let rows = self.weights.iter_mut().map(|(_, row)| row).chain([&mut self.offset]);
        rows.for_each(|row| *row = combine(row, factors, |a, b| a * b));
        Some(self)
    }

    /// The largest magnitude that the sum can have, for inputs of at most `reach`.
    pub fn reach(&self, reach: f64) -> f64 {
        let largest = |row: &Row| {
            row.iter().fold(0.0, |largest, x| if x.is_nan() { f64::INFINITY } else { x.abs().max(largest) })
        };
        self.weights.iter().map(|(_, row)| largest(row) * reach).sum::<f64>() + largest(&self.offset)
    }
}
