//! What a comparison found.

use std::fmt;

use serde::Serialize;

use super::judge::QUANTISED;
use super::{Checked, Difference};
use crate::inputs::Input;
use crate::text::{clipped, counted, headed, printable};

#[derive(Default, Serialize)]
pub struct Comparison {
    pub subject: String,
    pub against: String,
    pub inputs: Vec<Input>,
    pub tolerance: f64,
    /// What the tolerance was chosen for, unless it was given.
    pub tolerance_for: Option<&'static str>,
    pub passed: bool,
    /// The outputs, and the tensors that were asked for.
    pub tensors: Vec<Checked>,
    /// Every layer, if that was asked for.
    pub layers: Vec<Checked>,
    /// For a quantised model whose results differ: each layer against the reference loops, when both are given the same
    /// inputs. If there are any, they alone decide whether it has passed.
    pub on_equal_inputs: Vec<Checked>,
    pub first_divergence: Option<Checked>,
    /// That layer is wrong only when it is fused with those before it, so the fault may lie in any of them.
    pub only_when_fused: bool,
    #[serde(skip)]
    pub(super) is_against_file: bool,
}

impl Comparison {
    /// The checks that the verdict rests on.
    pub(super) fn decisive(&self) -> impl Iterator<Item = &Checked> {
        let end_to_end = self.tensors.iter().chain(&self.layers).filter(|_| self.on_equal_inputs.is_empty());
        end_to_end.chain(&self.on_equal_inputs)
    }
}

impl Checked {
    fn row(&self) -> [String; 7] {
        let Difference { absolute, relative, cosine, .. } = self.difference;
        let [absolute, relative] =
            [absolute, relative].map(|it| if it == 0.0 { "0".into() } else { format!("{it:.1e}") });
        let (verdict, cosine) = (if self.passed { "ok" } else { "DIFFERS" }, cosine.map(|it| format!("{it:.6}")));
        let operator = self.source.as_ref().and_then(|source| source.split(' ').next()).unwrap_or_default();
        let ty = format!("{} {:?}", self.dtype, self.shape);
        [verdict.into(), relative, absolute, cosine.unwrap_or("-".into()), operator.into(), ty, self.name.clone()]
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { subject, against, tolerance, .. } = self;
        let reason = self.tolerance_for.map_or_else(String::new, |what| format!(", the default for {what}"));
        let title = printable(&format!("{subject} against {against}"));
        writeln!(f, "{title}; tolerance {tolerance:e} of each tensor's largest value{reason}")?;
        Input::show(f, "Inputs", &self.inputs)?;
        let heads = ["", ">relative", ">absolute", ">cosine", "from", "type", "tensor"];
        headed(f, "Layers", heads, self.layers.iter().map(Checked::row))?;
        headed(f, "Results", heads, self.tensors.iter().map(Checked::row))?;
        if let Some(Checked { name, source, difference, .. }) = &self.first_divergence {
            let layer = printable(&clipped(source.as_ref().unwrap_or(name), 200));
            match self.is_against_file {
                true => writeln!(f, "Of the tensors in the file, the first that diverges comes from {layer}")?,
                false => writeln!(f, "The first layer that diverges is {layer}")?,
            }
            let worst = difference.worst.as_deref().unwrap_or_default();
            writeln!(f, "  tensor {:?} is off by {:.1e}: {worst}", clipped(name, 200), difference.relative)?;
            let hint = match () {
                _ if self.only_when_fused => {
                    "It is right on its own, so the fault is in a step that fuses it with the layers before it."
                }
                _ if self.is_against_file => {
                    "Compare against the reference too: if that agrees, look at the inputs and the export."
                }
                _ if !self.on_equal_inputs.is_empty() => "Both sides were given the same inputs for this layer.",
                _ if self.tolerance_for == Some(QUANTISED.1) => {
                    "Sound quantised kernels differ by a step; --layers shows whether this grows from such steps."
                }
                _ => "",
            };
            hint.lines().try_for_each(|line| writeln!(f, "  {line}"))?;
        }
        let (count, failures) = (self.decisive().count(), self.decisive().filter(|checked| !checked.passed).count());
        let (tensors, layers) = (counted(count, "tensor"), counted(count, "layer"));
        match (self.on_equal_inputs.is_empty(), failures) {
            (true, 0) => writeln!(f, "PASSED: {tensors} within the tolerance"),
            (true, _) => writeln!(f, "FAILED: {failures} of {tensors} past the tolerance"),
            (false, 0) => {
                writeln!(f, "The differences are rounding to a neighbouring step, which later layers magnify.")?;
                writeln!(f, "PASSED: {layers} right on equal inputs")
            }
            (false, _) => writeln!(f, "FAILED: {failures} of {layers} wrong on equal inputs"),
        }
    }
}
