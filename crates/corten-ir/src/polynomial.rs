//! Integer polynomials in normal form, so that sizes which are always equal are nearly always written alike.

mod stored;

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Factor {
    Symbol(usize),
    /// A division, rounded down, that does not simplify.
    Quotient(Arc<(Polynomial, Polynomial)>),
}

/// A sorted product of factors. The degree comes first so that the derived order suits long division.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Monomial {
    degree: usize,
    factors: Arc<[Factor]>,
}

impl Monomial {
    fn new(mut factors: Vec<Factor>) -> Self {
        factors.sort();
        Self { degree: factors.len(), factors: factors.into() }
    }

    fn multiply(&self, other: &Self) -> Self {
        match (self.degree, other.degree) {
            (_, 0) => self.clone(),
            (0, _) => other.clone(),
            _ => Self::new([&self.factors[..], &other.factors].concat()),
        }
    }

    fn divide(&self, divisor: &Self) -> Option<Self> {
        if divisor.degree == 0 {
            return Some(self.clone());
        }
        let mut left = self.factors.to_vec();
        for factor in divisor.factors.iter() {
            left.remove(left.iter().position(|other| other == factor)?);
        }
        Some(Self::new(left))
    }
}

/// A sum of monomials in order, none with a zero coefficient.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Polynomial(Vec<(Monomial, i64)>);

/// Division rounded down. A plan is evaluated before its guards are checked, so a zero divisor must not panic.
pub(crate) fn floor_div(dividend: i64, divisor: i64) -> i64 {
    let Some(quotient) = dividend.checked_div(divisor) else { return 0 };
    quotient - i64::from(dividend % divisor != 0 && (dividend < 0) != (divisor < 0))
}

impl Polynomial {
    /// Longer formulas are not worth their time. This also bounds how deep their quotients nest.
    pub const LONGEST: usize = 1024;

    fn term(monomial: Monomial, coefficient: i64) -> Self {
        let mut sum = Self::default();
        sum.accumulate(monomial, coefficient);
        sum
    }

    pub fn constant(value: i64) -> Self {
        Self::term(Monomial::default(), value)
    }

    pub fn symbol(index: usize) -> Self {
        Self::term(Monomial::new([Factor::Symbol(index)].into()), 1)
    }

    pub fn as_constant(&self) -> Option<i64> {
        self.0.last().map_or(Some(0), |&(ref leading, coefficient)| (leading.degree == 0).then_some(coefficient))
    }

    pub fn terms(&self) -> usize {
        self.0.len()
    }

    /// The number of terms and factors, those inside quotients included.
    pub fn length(&self) -> usize {
        let factors = self.0.iter().flat_map(|(monomial, _)| &monomial.factors[..]).map(|factor| match factor {
            Factor::Symbol(_) => 1,
            Factor::Quotient(pair) => 1 + pair.0.length() + pair.1.length(),
        });
        self.terms() + factors.sum::<usize>()
    }

    /// The greatest common divisor of the coefficients.
    pub fn content(&self) -> u64 {
        self.0.iter().map(|(_, coefficient)| coefficient.unsigned_abs()).fold(0, num_integer::gcd)
    }

    fn accumulate(&mut self, monomial: Monomial, coefficient: i64) {
        match self.0.binary_search_by(|(known, _)| known.cmp(&monomial)) {
            Err(at) if coefficient != 0 => self.0.insert(at, (monomial, coefficient)),
            Err(_) => {}
            Ok(at) if self.0[at].1.wrapping_add(coefficient) == 0 => _ = self.0.remove(at),
            Ok(at) => self.0[at].1 = self.0[at].1.wrapping_add(coefficient),
        }
    }

    /// `self + scale * other`.
    pub fn add_scaled(mut self, other: &Self, scale: i64) -> Self {
        for (monomial, coefficient) in &other.0 {
            self.accumulate(monomial.clone(), coefficient.wrapping_mul(scale));
        }
        self
    }

    pub fn multiply(&self, other: &Self) -> Self {
        let mut product = Self::default();
        for (left, a) in &self.0 {
            for (right, b) in &other.0 {
                product.accumulate(left.multiply(right), a.wrapping_mul(*b));
            }
        }
        product
    }

    /// Long division: `self == quotient * divisor + remainder`.
    pub fn divide(&self, divisor: &Self) -> (Self, Self) {
        let (mut quotient, mut remainder, mut left) = (Self::default(), Self::default(), self.clone());
        let Some(&(ref leading, lead)) = divisor.0.last() else { return (quotient, left) };
        while let Some((monomial, coefficient)) = left.0.last().cloned() {
            let goes_on = coefficient.checked_rem(lead) == Some(0) && quotient.terms() < Self::LONGEST;
            match monomial.divide(leading).filter(|_| goes_on) {
                Some(rest) => {
                    let part = Self::term(rest, coefficient / lead);
                    left = left.add_scaled(&part.multiply(divisor), -1);
                    quotient = quotient.add_scaled(&part, 1);
                }
                None => {
                    left.0.pop();
                    remainder.accumulate(monomial, coefficient);
                }
            }
        }
        (quotient, remainder)
    }

    pub fn floor_div(&self, divisor: &Self) -> Self {
        let (quotient, remainder) = self.divide(divisor);
        let rest = match (remainder.as_constant(), divisor.as_constant()) {
            (Some(0), _) => return quotient,
            (Some(remainder), Some(divisor)) => Self::constant(floor_div(remainder, divisor)),
            (None, Some(outer @ 1..)) if let Some((inner, merged)) = remainder.as_one_quotient(outer) => {
                merged.floor_div(&Self::constant(inner * outer))
            }
            _ => Self::term(Monomial::new([Factor::Quotient(Arc::new((remainder, divisor.clone())))].into()), 1),
        };
        quotient.add_scaled(&rest, 1)
    }

    /// `c` and `p + c * rest`, if this is `⌊p / c⌋ + rest` and `c * outer` is small. Then halving a size five times
    /// leaves one division, not five nested ones.
    fn as_one_quotient(&self, outer: i64) -> Option<(i64, Self)> {
        self.0.iter().enumerate().find_map(|(at, &(ref monomial, coefficient))| {
            let ([Factor::Quotient(pair)], 1) = (&monomial.factors[..], coefficient) else { return None };
            let inner = pair.1.as_constant().filter(|&inner| inner > 0 && inner.saturating_mul(outer) < 1 << 20)?;
            let mut rest = self.clone();
            rest.0.remove(at);
            Some((inner, pair.0.clone().add_scaled(&rest, inner)))
        })
    }

    pub fn evaluate(&self, symbols: &[i64]) -> i64 {
        let factor = |factor: &Factor| match factor {
            Factor::Symbol(index) => symbols[*index],
            Factor::Quotient(pair) => floor_div(pair.0.evaluate(symbols), pair.1.evaluate(symbols)),
        };
        let terms =
            self.0.iter().map(|&(ref term, scale)| term.factors.iter().map(factor).fold(scale, i64::wrapping_mul));
        terms.fold(0, i64::wrapping_add)
    }

    /// As [`Self::evaluate`], but `None` where that would overflow.
    pub fn evaluate_checked(&self, symbols: &[i64]) -> Option<i64> {
        let times = |product: i64, factor: &Factor| match factor {
            Factor::Symbol(index) => product.checked_mul(symbols[*index]),
            Factor::Quotient(pair) => {
                product.checked_mul(floor_div(pair.0.evaluate_checked(symbols)?, pair.1.evaluate_checked(symbols)?))
            }
        };
        self.0
            .iter()
            .try_fold(0i64, |sum, &(ref term, scale)| sum.checked_add(term.factors.iter().try_fold(scale, times)?))
    }

    /// How many leading symbols must be known to evaluate this.
    pub fn symbols_needed(&self) -> usize {
        let needs = self.0.iter().flat_map(|(monomial, _)| &monomial.factors[..]).map(|factor| match factor {
            Factor::Symbol(index) => index + 1,
            Factor::Quotient(pair) => pair.0.symbols_needed().max(pair.1.symbols_needed()),
        });
        needs.max().unwrap_or(0)
    }
}

impl fmt::Debug for Polynomial {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (position, &(ref monomial, coefficient)) in self.0.iter().rev().enumerate() {
            f.write_str(if position > 0 { " + " } else { "" })?;
            if coefficient != 1 || monomial.degree == 0 {
                write!(f, "{coefficient}")?;
            }
            for factor in monomial.factors.iter() {
                match factor {
                    Factor::Symbol(index) => write!(f, "s{index}")?,
                    Factor::Quotient(pair) => write!(f, "⌊({:?})/({:?})⌋", pair.0, pair.1)?,
                }
            }
        }
        Ok(())
    }
}
