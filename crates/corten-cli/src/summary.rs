//! A few figures that describe a result.

use std::fmt;

use corten::{DType, Scalar, Tensor};
use serde::{Serialize, Serializer};

use crate::text::rounded;

/// One element. In JSON it has its type's own digits, and NaN and the infinities are strings.
#[derive(Clone, Copy)]
pub(crate) struct Number(pub Scalar, pub DType);

impl Serialize for Number {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match (self.0, self.0.float(), self.1) {
            (Scalar::Int(value), ..) => serializer.serialize_i128(value),
            (_, value, _) if !value.is_finite() => serializer.collect_str(&value),
            (_, value, DType::F64) => serializer.serialize_f64(value),
            (_, value, _) => serializer.serialize_f32(value as f32),
        }
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.0 {
            Scalar::Int(value) => write!(f, "{value}"),
            value => f.write_str(&rounded(value.float())),
        }
    }
}

#[derive(Serialize)]
pub(crate) struct Summary {
    /// Of the finite elements, if there are any.
    #[serde(flatten)]
    spread: Option<Spread>,
    non_finite: usize,
    first: Vec<Number>,
    #[serde(skip)]
    len: usize,
}

#[derive(Serialize)]
struct Spread {
    min: Number,
    max: Number,
    mean: f64,
}

impl Summary {
    const SHOWN: usize = 10;

    pub fn of(tensor: &Tensor) -> Self {
        let number = |value| Number(value, tensor.dtype());
        let below = |a: Scalar, b: Scalar| {
            if let (Scalar::Int(a), Scalar::Int(b)) = (a, b) { a < b } else { a.float() < b.float() }
        };
        let finite = tensor.scalars().filter(|value| value.float().is_finite());
        let (mut count, mut spread) = (0, None);
        if let Some(first) = finite.clone().next() {
            let (mut min, mut max, mut sum) = (first, first, 0.0);
            for value in finite {
                min = if below(value, min) { value } else { min };
                max = if below(max, value) { value } else { max };
                (count, sum) = (count + 1, sum + value.float());
            }
            spread = Some(Spread { min: number(min), max: number(max), mean: sum / count as f64 });
        }
        let first = tensor.scalars().take(Self::SHOWN).map(number).collect();
        Self { spread, non_finite: tensor.len() - count, first, len: tensor.len() }
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let first: Vec<String> = self.first.iter().map(Number::to_string).collect();
        let cut = self.len > first.len();
        writeln!(f, "  [{}{}]", first.join(", "), if cut { ", ..." } else { "" })?;
        if let Some(Spread { min, max, mean }) = self.spread.as_ref().filter(|_| cut) {
            writeln!(f, "  min {min}, max {max}, mean {}", rounded(*mean))?;
        }
        if self.non_finite > 0 {
            writeln!(f, "  {} of {} values are NaN or infinite", self.non_finite, self.len)?;
        }
        Ok(())
    }
}
