//! Takes a picture's levels to the values that a model was trained on.

use clap::{Args, ValueEnum};
use corten::{DType, Result};
use corten_ir::ensure;

const IMAGENET_MEAN: [f64; 3] = [0.485, 0.456, 0.406];
const IMAGENET_STD: [f64; 3] = [0.229, 0.224, 0.225];

#[derive(Args)]
pub(super) struct NormalizeArgs {
    /// The values that a float input expects [default: unit]
    #[arg(long, value_name = "RANGE", help_heading = "Pictures")]
    normalize: Option<Normalize>,

    /// Subtracted after --normalize; one number, or one for each channel
    #[arg(long, value_name = "M,...", value_delimiter = ',', allow_hyphen_values = true, help_heading = "Pictures")]
    mean: Vec<f64>,

    /// Divided by after --mean; one number, or one for each channel
    #[arg(long, value_name = "S,...", value_delimiter = ',', help_heading = "Pictures")]
    std: Vec<f64>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Normalize {
    /// 0 to 1
    Unit,
    /// -1 to 1
    Signed,
    /// 0 to 255
    Raw,
    /// ImageNet's mean and deviation, as torchvision and timm use
    Imagenet,
}

impl NormalizeArgs {
    /// The factor and offset that take each channel from 0..1 to the model's values, and those in words.
    pub fn scales(&self, dtype: DType, order: &[usize]) -> Result<(Vec<(f64, f64)>, String)> {
        let plain = self.normalize.is_none() && self.mean.is_empty() && self.std.is_empty();
        ensure!(
            dtype.is_float() || dtype.bits() >= 8 && dtype != DType::Bool,
            Input,
            "{dtype} cannot hold a picture's levels"
        );
        ensure!(dtype.is_float() || plain, Input, "--normalize, --mean and --std are for float inputs");
        let all = |factor: f64, offset: f64| vec![(factor, offset); order.len()];
        let (mut scales, words) = match self.normalize.unwrap_or(Normalize::Unit) {
            _ if dtype == DType::I8 => (all(255.0, -128.0), "-128 to 127"),
            _ if !dtype.is_float() => (all(255.0, 0.0), "0 to 255"),
            Normalize::Raw => (all(255.0, 0.0), "0 to 255"),
            Normalize::Unit => (all(1.0, 0.0), "0 to 1"),
            Normalize::Signed => (all(2.0, -1.0), "-1 to 1"),
            Normalize::Imagenet => {
                ensure!(order.len() == 3, Input, "--normalize imagenet is for three channels, not {}", order.len());
                let scale =
                    |&colour: &usize| (1.0 / IMAGENET_STD[colour], -IMAGENET_MEAN[colour] / IMAGENET_STD[colour]);
                (order.iter().map(scale).collect(), "ImageNet's mean and deviation")
            }
        };
        let mut words = words.to_owned();
        for (option, numbers) in [("mean", &self.mean), ("std", &self.std)] {
            let count = order.len();
            ensure!(
                [0, 1, count].contains(&numbers.len()),
                Input,
                "--{option} has {} numbers for {count} channels",
                numbers.len()
            );
            if !numbers.is_empty() {
                words += &format!(", {option} {numbers:?}");
            }
        }
        for (channel, (factor, offset)) in scales.iter_mut().enumerate() {
            let pick = |numbers: &[f64]| numbers.get(channel).or(numbers.first()).copied();
            let (mean, std) = (pick(&self.mean).unwrap_or(0.0), pick(&self.std).unwrap_or(1.0));
            ensure!(
                mean.is_finite() && std.is_finite() && std > 0.0,
                Input,
                "--mean must be finite, and --std positive"
            );
            // A mean meant for 0..255, taken from 0..1, would give nonsense that no later step could notice.
            ensure!(
                mean <= 1.0 || self.normalize.is_some(),
                Input,
                "--mean {mean} is outside 0 to 1: add --normalize raw"
            );
            (*factor, *offset) = (*factor / std, (*offset - mean) / std);
        }
        Ok((scales, words))
    }
}
