//! Takes a picture's levels to the values that a model was trained on.

use clap::{Args, ValueEnum};
use corten::{DType, Port, Result};
use corten_ir::{bail, ensure};

const IMAGENET_MEAN: [f64; 3] = [0.485, 0.456, 0.406];
const IMAGENET_STD: [f64; 3] = [0.229, 0.224, 0.225];

const QUESTION: &str = "the model's file does not say how a picture's levels are to be scaled. Add one of
  --normalize imagenet   ImageNet's mean and deviation: most classifiers from torchvision, timm and Paddle
  --normalize unit       0 to 1: YOLO, and many others
  --normalize signed     -1 to 1: MobileNet, Inception and others from TensorFlow
  --normalize raw        0 to 255: models that scale for themselves
or give --mean and --std. The model's own documentation says which is right.";

#[derive(Args, Clone, Default)]
pub struct NormalizeArgs {
    /// The values that the model was trained on; a float input needs this unless the model's file says. Integer inputs
    /// take the pixels as they are
    #[arg(long, value_name = "RANGE", ignore_case = true, help_heading = "Pictures")]
    pub normalize: Option<Normalize>,

    /// Subtracted after --normalize, or else from levels of 0 to 1; one number, or one for each channel
    #[arg(long, value_name = "M,...", value_delimiter = ',', allow_hyphen_values = true, help_heading = "Pictures")]
    #[arg(value_parser = number)]
    pub mean: Vec<f64>,

    /// Divided by after --mean; one number, or one for each channel
    #[arg(long, value_name = "S,...", value_delimiter = ',', value_parser = number, help_heading = "Pictures")]
    pub std: Vec<f64>,
}

/// Lists are pasted from Python, with their brackets and spaces.
fn number(text: &str) -> Result<f64, std::num::ParseFloatError> {
    text.trim_matches(['[', ']', '(', ')', ' ']).parse()
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Normalize {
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
    pub(super) fn is_unset(&self) -> bool {
        self.normalize.is_none() && self.mean.is_empty() && self.std.is_empty()
    }

    /// What ONNX's or TFLite's metadata says. The latter speaks only of the first input.
    pub(super) fn stated<'a>(entry: impl Fn(&str) -> Option<&'a str>, is_first: bool) -> Option<Self> {
        let plain = |normalize| Some(Self { normalize: Some(normalize), ..Self::default() });
        match entry("Image.NominalPixelRange").map(str::to_ascii_lowercase).as_deref() {
            Some("nominalrange_0_255") => plain(Normalize::Raw),
            Some("normalized_0_1") => plain(Normalize::Unit),
            Some("normalized_1_1") => plain(Normalize::Signed),
            _ => {
                let numbers = |list: &str| list.split(',').map(number).collect::<Result<_, _>>().ok();
                let list = |key| entry(key).filter(|_| is_first).and_then(numbers);
                Some(Self { normalize: Some(Normalize::Raw), mean: list("input_mean")?, std: list("input_std")? })
            }
        }
    }

    /// The factor and offset that take each channel from 0..1 to the model's values, and those in words. If anything
    /// is set, they are real values even for a quantised port.
    pub(super) fn scales(&self, port: &Port, order: &[usize]) -> Result<(Vec<(f64, f64)>, String)> {
        let (dtype, count) = (port.dtype, order.len());
        let holds_levels = dtype.is_float() || dtype.bits() >= 8 && dtype != DType::Bool;
        ensure!(holds_levels, Input, "{dtype} cannot hold a picture's levels");
        let takes_reals = dtype.is_float() || port.quantization.is_some();
        ensure!(takes_reals || self.is_unset(), Input, "--normalize, --mean and --std are for float inputs");
        let all = |factor: f64, offset: f64| vec![(factor, offset); count];
        let (mut scales, words) = match self.normalize.unwrap_or(Normalize::Unit) {
            _ if self.is_unset() && dtype.is_float() => bail!(Input, "{QUESTION}"),
            _ if self.is_unset() && dtype == DType::I8 => (all(255.0, -128.0), "-128 to 127"),
            _ if self.is_unset() => (all(255.0, 0.0), "0 to 255"),
            Normalize::Raw => (all(255.0, 0.0), "0 to 255"),
            Normalize::Unit => (all(1.0, 0.0), "0 to 1"),
            Normalize::Signed => (all(2.0, -1.0), "-1 to 1"),
            Normalize::Imagenet => {
                ensure!(count == 3, Input, "--normalize imagenet is for three channels, not {count}");
                let scale =
                    |&colour: &usize| (1.0 / IMAGENET_STD[colour], -IMAGENET_MEAN[colour] / IMAGENET_STD[colour]);
                (order.iter().map(scale).collect(), "ImageNet's mean and deviation")
            }
        };
        let mut words = words.to_owned();
        for (option, numbers) in [("mean", &self.mean), ("std", &self.std)] {
            let given = numbers.len();
            ensure!([0, 1, count].contains(&given), Input, "--{option} has {given} numbers for {count} channels");
            if given > 0 {
                words += &format!(", {option} {numbers:?}");
            }
        }
        for (channel, (factor, offset)) in scales.iter_mut().enumerate() {
            let pick = |numbers: &[f64]| numbers.get(channel).or(numbers.first()).copied();
            let (mean, std) = (pick(&self.mean).unwrap_or(0.0), pick(&self.std).unwrap_or(1.0));
            let is_sound = mean.is_finite() && std.is_finite() && std > 0.0;
            ensure!(is_sound, Input, "--mean must be finite, and --std positive");
            // Figures meant for 0..255, applied to 0..1, would give nonsense that no later step could notice.
            let is_clear = self.normalize.is_some() || (mean <= 1.0 && std <= 16.0);
            ensure!(is_clear, Input, "mean {mean} and deviation {std} suit levels up to 255: add --normalize raw");
            (*factor, *offset) = (*factor / std, (*offset - mean) / std);
        }
        Ok((scales, words))
    }
}
