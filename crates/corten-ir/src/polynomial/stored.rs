//! Polynomials in a file. They are stored flat, so that decoding does not recurse, and get their normal form anew.

use alloc::sync::Arc;
use alloc::vec::Vec;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Factor, Monomial, Polynomial};

/// Each term's coefficient and factors. A factor is a symbol, or else the quotient of the two latest sums not yet used.
type Sum = Vec<(i64, Vec<Option<u32>>)>;

impl Polynomial {
    fn flatten(&self, sums: &mut Vec<Sum>) {
        for factor in self.0.iter().flat_map(|(monomial, _)| &monomial.factors[..]).rev() {
            if let Factor::Quotient(pair) = factor {
                pair.1.flatten(sums);
                pair.0.flatten(sums);
            }
        }
        let symbol = |factor: &Factor| if let Factor::Symbol(index) = factor { Some(*index as u32) } else { None };
        sums.push(self.0.iter().map(|(term, scale)| (*scale, term.factors.iter().map(symbol).collect())).collect());
    }

    fn from_sums(sums: Vec<Sum>) -> Option<Self> {
        let length: usize = sums.iter().flatten().map(|(_, factors)| 1 + factors.len()).sum();
        let mut unused = (length <= Self::LONGEST).then(Vec::new)?;
        for terms in sums {
            let mut sum = Self::default();
            for (coefficient, factors) in terms {
                let factor = |symbol: Option<u32>| match symbol {
                    Some(index) => usize::try_from(index).ok().filter(|&index| index < usize::MAX).map(Factor::Symbol),
                    None => Some(Factor::Quotient(Arc::new((unused.pop()?, unused.pop()?)))),
                };
                sum.accumulate(Monomial::new(factors.into_iter().map(factor).collect::<Option<_>>()?), coefficient);
            }
            unused.push(sum);
        }
        unused.pop()
    }
}

impl Serialize for Polynomial {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let mut sums = Vec::new();
        self.flatten(&mut sums);
        sums.serialize(to)
    }
}

impl<'de> Deserialize<'de> for Polynomial {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Self::from_sums(Vec::deserialize(from)?).ok_or_else(|| D::Error::custom("a formula is damaged or too long"))
    }
}

#[cfg(test)]
mod tests {
    use alloc::vec;

    use super::*;

    #[test]
    fn nested_quotients_come_back() {
        let [a, b, c] = [0, 1, 2].map(Polynomial::symbol);
        let formula = a.floor_div(&b).floor_div(&c).multiply(&c.floor_div(&a)).add_scaled(&b.floor_div(&c), -3);
        let mut sums = Vec::new();
        formula.flatten(&mut sums);
        assert_eq!(Polynomial::from_sums(sums), Some(formula));
    }

    #[test]
    fn quotients_nest_only_so_deep() {
        let nested = |depth| [vec![Sum::new(); depth + 1], vec![vec![(1, vec![None])]; depth]].concat();
        assert_eq!([10, 100_000].map(|depth| Polynomial::from_sums(nested(depth)).is_some()), [true, false]);
    }
}
