//! How a resize reads one axis. Backends need only its [`Taps`].

use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use crate::{Real, Result, ensure, fallible};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Sampling {
    pub filter: Filter,
    pub alignment: Alignment,
    /// Outputs per input, if that is not the ratio of the two sizes.
    pub scale: Option<Real>,
    /// Widens the filter when shrinking, so that every input takes part.
    pub antialias: bool,
    /// Inputs beyond the border get no weight, where they would otherwise repeat it.
    pub exclude_outside: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Filter {
    Nearest(Rounding),
    Linear,
    /// Keys' cubic with this coefficient.
    Cubic(Real),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Rounding {
    Down,
    Up,
    HalfDown,
    HalfUp,
}

/// Where the outputs lie among the inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Alignment {
    /// The first output lies on the first input.
    Origin,
    /// Pixels are cells, and the first cells start together.
    HalfPixel,
    /// As `HalfPixel`, but a lone output lies on the first input.
    HalfPixelUnlessLone,
    /// As `HalfPixel`, but the middles coincide.
    Centered,
    /// Output cells are sampled at their middles, which count as input positions.
    Middles,
    /// The first and last outputs lie on the first and last inputs.
    Corners,
    /// As `Corners`, between two fractions of the axis.
    Crop(Real, Real),
}

/// Output `i` is the sum of `weights[at] * input[sources[at]]` for `at` in `i * width..(i + 1) * width`.
#[derive(Clone, Debug, Default)]
pub struct Taps {
    /// If this is one, every weight is one.
    pub width: usize,
    pub sources: Vec<usize>,
    pub weights: Vec<f64>,
}

impl Sampling {
    pub fn new(filter: Filter, alignment: Alignment) -> Self {
        Self { filter, alignment, scale: None, antialias: false, exclude_outside: false }
    }

    /// Where output `index` lies, when `inputs` positions become `outputs`.
    pub fn position(&self, index: usize, inputs: usize, outputs: usize) -> f64 {
        let (index, inputs, outputs) = (index as f64, inputs as f64, outputs as f64);
        // A file's scale is a `float32`, and so is the quotient that its author saw.
        let unscale = |x: f64| self.scale.map_or(x * inputs / outputs, |scale| f64::from((x / scale.0) as f32));
        match self.alignment {
            Alignment::HalfPixelUnlessLone | Alignment::Corners if outputs == 1.0 => 0.0,
            Alignment::Origin => unscale(index),
            Alignment::HalfPixel | Alignment::HalfPixelUnlessLone => unscale(index + 0.5) - 0.5,
            Alignment::Centered => unscale(index + 0.5) - 0.5 + (inputs - unscale(outputs)) / 2.0,
            Alignment::Middles => unscale(index + 0.5),
            Alignment::Corners => index * (inputs - 1.0) / (outputs - 1.0),
            Alignment::Crop(Real(start), Real(end)) => {
                let along = if outputs == 1.0 { 0.5 } else { index / (outputs - 1.0) };
                (start + along * (end - start)) * (inputs - 1.0)
            }
        }
    }

    pub fn taps(&self, inputs: usize, outputs: usize) -> Result<Taps> {
        let positions = (0..outputs).map(|index| self.position(index, inputs, outputs));
        let inside = |source: f64| (source as usize).min(inputs - 1);
        let radius = match self.filter {
            Filter::Nearest(rounding) => {
                let sources = fallible::collect(positions.map(|position| inside(rounding.apply(position))))?;
                return Ok(Taps { width: 1, sources, weights: fallible::repeat(1.0, outputs)? });
            }
            Filter::Linear => 1.0,
            Filter::Cubic(_) => 2.0,
        };
        let scale = self.scale.map_or(outputs as f64 / inputs as f64, |scale| scale.0);
        let squeeze = if self.antialias { scale.min(1.0) } else { 1.0 };
        ensure!(squeeze > 0.0, Model, "cannot resize by a scale of {scale}");
        let reach = libm::ceil(radius / squeeze);
        let width = (2.0 * reach) as usize;
        let len = width.saturating_mul(outputs);
        let mut taps = Taps { width, sources: fallible::with_room(len)?, weights: fallible::with_room(len)? };
        for position in positions {
            let sources = (0..taps.width).map(|tap| libm::floor(position) - reach + 1.0 + tap as f64);
            let weights = sources.clone().map(|source| match (0.0..inputs as f64).contains(&source) {
                false if self.exclude_outside => 0.0,
                _ => self.filter.weight((source - position).abs() * squeeze),
            });
            let total: f64 = weights.clone().sum();
            taps.weights.extend(weights.map(|weight| if total == 0.0 { weight } else { weight / total }));
            taps.sources.extend(sources.map(inside));
        }
        Ok(taps)
    }
}

impl Filter {
    fn weight(self, distance: f64) -> f64 {
        match self {
            Self::Cubic(Real(a)) if distance <= 1.0 => ((a + 2.0) * distance - (a + 3.0)) * distance * distance + 1.0,
            Self::Cubic(Real(a)) if distance < 2.0 => (((distance - 5.0) * distance + 8.0) * distance - 4.0) * a,
            _ => (1.0 - distance).max(0.0),
        }
    }
}

impl Rounding {
    fn apply(self, position: f64) -> f64 {
        match self {
            Self::Down => libm::floor(position),
            Self::Up => libm::ceil(position),
            Self::HalfDown => libm::ceil(position - 0.5),
            Self::HalfUp => libm::floor(position + 0.5),
        }
    }
}
