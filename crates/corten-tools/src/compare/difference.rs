//! How far one tensor is from another.

use corten::{Scalar, Tensor};
use serde::{Serialize, Serializer};

#[derive(Clone, Default, Serialize)]
pub struct Difference {
    /// The largest difference between two elements. It is infinite if the shapes differ, or a NaN or an infinity does.
    #[serde(serialize_with = "number")]
    pub absolute: f64,
    /// That over the largest finite magnitude in the expected tensor, unless it is all zeros.
    #[serde(serialize_with = "number")]
    pub relative: f64,
    /// Of the angle between the finite elements.
    pub cosine: Option<f64>,
    /// Where the largest difference is, and what each side has there, for people.
    pub worst: Option<String>,
}

/// JSON has no infinity.
fn number<S: Serializer>(value: &f64, serializer: S) -> Result<S::Ok, S::Error> {
    if value.is_finite() { serializer.serialize_f64(*value) } else { serializer.collect_str(value) }
}

impl Difference {
    /// Axes of size one do not count as a difference in shape.
    pub fn of(actual: &Tensor, expected: &Tensor) -> Self {
        let [own, wanted] = [actual, expected].map(Tensor::shape);
        if !own.iter().filter(|&&size| size != 1).eq(wanted.iter().filter(|&&size| size != 1)) {
            return Self::infinite(format!("its shape is {own:?}, not {wanted:?}"));
        }
        let (mut difference, position) = match (actual.values::<f32>(), expected.values::<f32>()) {
            (Ok(a), Ok(b)) => {
                Self::between(a.iter().zip(b.iter()).map(|(&a, &b)| (f64::from(a).into(), f64::from(b).into())))
            }
            _ => Self::between(actual.scalars().zip(expected.scalars())),
        };
        difference.worst = position.map(|position| {
            let stride = |axis: usize| own[axis + 1..].iter().product::<usize>();
            let index = Vec::from_iter((0..own.len()).map(|axis| position / stride(axis) % own[axis]));
            let [found, wanted] = [actual, expected].map(|tensor| match tensor.get(position) {
                Scalar::Int(value) => value.to_string(),
                value if tensor.dtype().size() <= 4 => format!("{:?}", value.float() as f32),
                value => format!("{:?}", value.float()),
            });
            format!("at {index:?} it has {found}, not {wanted}")
        });
        difference
    }

    pub(super) fn infinite(why: String) -> Self {
        Self { absolute: f64::INFINITY, relative: f64::INFINITY, cosine: None, worst: Some(why) }
    }

    /// Also gives the position of the largest difference, if there is any.
    fn between(pairs: impl Iterator<Item = (Scalar, Scalar)>) -> (Self, Option<usize>) {
        let (mut absolute, mut worst, mut scale, mut sums) = (0.0, None, 0f64, [0.0; 3]);
        for (position, (actual, expected)) in pairs.enumerate() {
            let (a, b) = (actual.float(), expected.float());
            let gap = match (actual, expected) {
                (Scalar::Int(a), Scalar::Int(b)) => a.abs_diff(b) as f64,
                _ if a.is_finite() && b.is_finite() => (a - b).abs(),
                _ if a == b || (a.is_nan() && b.is_nan()) => 0.0,
                _ => f64::INFINITY,
            };
            if gap > absolute {
                (absolute, worst) = (gap, Some(position));
            }
            if a.is_finite() && b.is_finite() {
                scale = scale.max(b.abs());
                sums = [sums[0] + a * b, sums[1] + a * a, sums[2] + b * b];
            }
        }
        let cosine = Some(sums[0] / sums[1].sqrt() / sums[2].sqrt()).filter(|cosine| cosine.is_finite());
        let relative = if scale > 0.0 { absolute / scale } else { absolute };
        (Self { absolute, relative, cosine, worst: None }, worst)
    }
}
