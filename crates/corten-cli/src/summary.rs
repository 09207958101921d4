//! A few figures that describe a result.

use std::fmt;

use corten::{DType, Scalar, Tensor};
use corten_tools::text::rounded;
use serde::{Serialize, Serializer};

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

impl Spread {
    /// Also counts the finite values.
    fn of<T: Copy + PartialOrd>(
        values: impl Iterator<Item = T>,
        number: impl Fn(T) -> Number,
    ) -> (usize, Option<Self>) {
        const SCALE: f64 = (1u64 << 40) as f64;
        let float = |value| number(value).0.float();
        let mut finite = values.filter(|&value| float(value).is_finite());
        let Some(first) = finite.next() else { return (0, None) };
        // Scaled by a power of two, which is exact, the sum of even the largest numbers stays finite.
        let share = |value| float(value) / SCALE;
        let (count, min, max, sum) = finite.fold((1, first, first, share(first)), |(count, min, max, sum), value| {
            let (min, max) = (if value < min { value } else { min }, if value > max { value } else { max });
            (count + 1, min, max, sum + share(value))
        });
        (count, Some(Self { min: number(min), max: number(max), mean: sum / count as f64 * SCALE }))
    }
}

impl Summary {
    const SHOWN: usize = 10;

    pub fn of(tensor: &Tensor) -> Self {
        let dtype = tensor.dtype();
        let float = |value: f64| Number(value.into(), dtype);
        let (count, spread) = match tensor.values::<f32>() {
            // Large results are nearly always of this type, and a typed loop is several times faster.
            Ok(values) => Spread::of(values.iter().map(|&value| f64::from(value)), float),
            _ if dtype.is_float() => Spread::of(tensor.scalars().map(Scalar::float), float),
            _ => Spread::of(tensor.scalars().map(Scalar::int), |value| Number(Scalar::Int(value), dtype)),
        };
        let first = tensor.scalars().take(Self::SHOWN).map(|value| Number(value, dtype)).collect();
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
