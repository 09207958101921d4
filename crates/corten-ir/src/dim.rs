//! Sizes that may differ from call to call.

use alloc::borrow::Cow;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::{fmt, iter, ops};

use serde::{Deserialize, Serialize};

use crate::polynomial::{Polynomial, floor_div};

/// An integer formula over a call's sizes, with its value in the call being lowered.
///
/// `==` compares formulas: true means equal in every call, false means nothing. To learn about the value, ask
/// [`Guards`](crate::Guards), which remembers the answer as a condition of the plan. `/` rounds down.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Dim {
    pub(crate) value: i64,
    pub(crate) formula: Option<Arc<Polynomial>>,
}

impl Dim {
    pub const ZERO: Self = Self::fixed(0);
    pub const ONE: Self = Self::fixed(1);

    pub const fn fixed(value: i64) -> Self {
        Self { value, formula: None }
    }

    /// The call's size number `index`, which is `value` this time.
    pub fn symbol(index: usize, value: i64) -> Self {
        Self::new(value, Polynomial::symbol(index))
    }

    fn new(value: i64, formula: Polynomial) -> Self {
        formula.as_constant().map_or_else(|| Self { value, formula: Some(Arc::new(formula)) }, Self::fixed)
    }

    /// The value, if it is the same in every call.
    pub fn as_fixed(&self) -> Option<i64> {
        self.formula.is_none().then_some(self.value)
    }

    /// Whether this is `value` in every call.
    pub fn is(&self, value: i64) -> bool {
        self.as_fixed() == Some(value)
    }

    /// The value in the call that has these sizes.
    pub fn evaluate(&self, symbols: &[i64]) -> i64 {
        self.formula.as_ref().map_or(self.value, |formula| formula.evaluate(symbols))
    }

    /// As [`Self::evaluate`], for a number of elements. One that overflows is far past [the limit](crate::limits::ELEMENTS).
    pub fn evaluate_size(&self, symbols: &[i64]) -> usize {
        let size = self.formula.as_ref().map_or(Some(self.value), |formula| formula.evaluate_checked(symbols));
        size.and_then(|size| usize::try_from(size).ok()).unwrap_or(isize::MAX as usize)
    }

    /// The quotient, if the division leaves no remainder in any call.
    pub fn exact_div(&self, divisor: &Self) -> Option<Self> {
        let quotient = self / divisor;
        (&quotient * divisor == *self).then_some(quotient)
    }

    /// A number that divides this in every call.
    pub fn known_factor(&self) -> u64 {
        self.formula.as_ref().map_or(self.value.unsigned_abs(), |formula| formula.content())
    }

    pub fn ceil_div(&self, divisor: impl Into<Self>) -> Self {
        let divisor = divisor.into();
        (self + &divisor - 1) / divisor
    }

    fn polynomial(&self) -> Cow<'_, Polynomial> {
        self.formula.as_deref().map_or_else(|| Cow::Owned(Polynomial::constant(self.value)), Cow::Borrowed)
    }

    /// Most arithmetic on strides and offsets has a plain answer, which `shortcut` finds with no new formula.
    fn combine(
        &self,
        other: &Self,
        value: i64,
        formula: fn(&Polynomial, &Polynomial) -> Polynomial,
        shortcut: for<'a> fn(&'a Self, &'a Self) -> Option<&'a Self>,
    ) -> Self {
        shortcut(self, other)
            .cloned()
            .unwrap_or_else(|| Self::new(value, formula(&self.polynomial(), &other.polynomial())))
    }
}

static CONSTANTS: [Dim; 2] = [Dim::ZERO, Dim::ONE];

macro_rules! arithmetic {
    ($($operator:ident $method:ident: $value:expr, $formula:expr, $shortcut:expr;)+) => {$(
        impl<T: Into<Dim>> ops::$operator<T> for &Dim {
            type Output = Dim;

            #[inline]
            fn $method(self, other: T) -> Dim {
                let other = other.into();
                let value = $value(self.value, other.value);
                match (&self.formula, &other.formula) {
                    (None, None) => Dim::fixed(value),
                    _ => self.combine(&other, value, $formula, $shortcut),
                }
            }
        }

        impl<T: Into<Dim>> ops::$operator<T> for Dim {
            type Output = Dim;

            fn $method(self, other: T) -> Dim {
                (&self).$method(other)
            }
        }
    )+};
}

arithmetic! {
    Add add: i64::wrapping_add, |a, b| a.clone().add_scaled(b, 1), |a, b| b.is(0).then_some(a).or(a.is(0).then_some(b));
    Sub sub: i64::wrapping_sub, |a, b| a.clone().add_scaled(b, -1),
        |a, b| b.is(0).then_some(a).or((a == b).then_some(&CONSTANTS[0]));
    Mul mul: i64::wrapping_mul, Polynomial::multiply,
        |a, b| (b.is(1) || a.is(0)).then_some(a).or((a.is(1) || b.is(0)).then_some(b));
    Div div: floor_div, Polynomial::floor_div,
        |a, b| (b.is(1) || a.is(0)).then_some(a).or((a == b).then_some(&CONSTANTS[1]));
}

impl From<&Dim> for Dim {
    fn from(dim: &Dim) -> Self {
        dim.clone()
    }
}

macro_rules! from_integers {
    ($($integer:ty),+) => {$(
        impl From<$integer> for Dim {
            fn from(value: $integer) -> Self {
                Self::fixed(value as i64)
            }
        }
    )+};
}

from_integers!(i32, i64, usize);

impl<T: Into<Dim>> iter::Product<T> for Dim {
    fn product<I: Iterator<Item = T>>(factors: I) -> Self {
        factors.fold(Self::ONE, |product, factor| product * factor)
    }
}

impl<T: Into<Dim>> iter::Sum<T> for Dim {
    fn sum<I: Iterator<Item = T>>(terms: I) -> Self {
        terms.fold(Self::ZERO, |sum, term| sum + term)
    }
}

/// Prints the value in the call being lowered, which is what an error message needs; `{:#?}` prints the formula.
impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.formula {
            Some(formula) if f.alternate() => write!(f, "{formula:?}"),
            _ => write!(f, "{}", self.value),
        }
    }
}

/// A shape from plain numbers.
pub fn dims<T: Into<Dim> + Clone>(sizes: &[T]) -> Vec<Dim> {
    sizes.iter().cloned().map(Into::into).collect()
}

/// A shape as three axes: all those before `axes`, those taken as one, and all after them.
pub fn around(shape: &[Dim], axes: ops::RangeInclusive<usize>) -> [Dim; 3] {
    [0..*axes.start(), *axes.start()..axes.end() + 1, axes.end() + 1..shape.len()]
        .map(|own| shape[own].iter().product())
}

/// A shape's sizes in the call that has these symbols.
pub fn evaluate_shape(shape: &[Dim], symbols: &[i64]) -> Vec<usize> {
    shape.iter().map(|size| size.evaluate_size(symbols)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn formulas_agree_with_plain_arithmetic_at_other_sizes() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let later = [rng.i64(1..50), rng.i64(1..50)];
            let mut pool: Vec<(Dim, i64)> = (0..2).map(|index| (Dim::symbol(index, 7), later[index])).collect();
            pool.extend([-3, 2, 6].map(|value| (Dim::fixed(value), value)));
            for _ in 0..6 {
                let [(a, x), (b, y)] = [(); 2].map(|()| pool[rng.usize(..pool.len())].clone());
                let (dim, expected) = match rng.u8(..4) {
                    0 => (a + b, x + y),
                    1 => (a - b, x - y),
                    2 if y != 0 && !b.is(0) => (a / b, (x as f64 / y as f64).floor() as i64),
                    _ => (a * b, x * y),
                };
                assert_eq!(dim.evaluate(&later), expected, "{dim:#?}");
                pool.push((dim, expected));
            }
        }
    }

    #[test]
    fn a_size_that_overflows_in_a_later_call_is_past_the_limit() {
        let area = Dim::symbol(0, 2) * Dim::symbol(1, 2);
        let shape = evaluate_shape(&[area], &[1 << 32, 1 << 32]);
        assert!(crate::limits::check_shape(shape.into_iter()).is_err());
    }

    #[test]
    fn repeated_halving_is_one_division() {
        let (size, halve) = (Dim::symbol(0, 9), |size: Dim| (size - 1) / 2 + 1);
        assert_eq!(halve(halve(halve(size.clone()))), (size - 1) / 8 + 1);
    }

    #[test]
    fn a_reshape_recovers_the_formula_that_it_left_out() {
        let (height, width) = ((Dim::symbol(0, 9) - 1) / 2 + 1, Dim::symbol(1, 5) + 3);
        assert_eq!((&height * &width * 12).exact_div(&(&width * 4)), Some(height * 3));
        assert_eq!(width.exact_div(&Dim::fixed(2)), None);
    }
}
