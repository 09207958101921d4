//! `corten run`

use std::fmt;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::Args;
use corten::{Quantization, Result, Tensor};
use corten_ir::ensure;
use corten_tools::classes::{self, Labels};
use corten_tools::inputs::{FileArgs, Input, SizeArgs};
use corten_tools::text::printable;
use serde::Serialize;

use crate::open::ModelArgs;
use crate::ranking::{Ranking, rank};
use crate::save;
use crate::summary::Summary;

/// Run a model on pictures or tensors
#[derive(Args)]
#[command(after_help = "Examples:
  corten run model.onnx photo.jpg --normalize imagenet --labels classes.txt
  corten run model.onnx input_ids=ids.npy attention_mask=mask.npy --output results.npz")]
#[command(mut_arg("seed", |seed| seed.hide(true)))]
pub(crate) struct Command {
    #[command(flatten)]
    model: ModelArgs,

    /// Save the results as .npz, or a single result as .npy
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// Show the K best classes [default: 5, with --labels or when a picture gives one row of scores]
    #[arg(short = 'k', long, value_name = "K")]
    top: Option<NonZeroUsize>,

    /// The classes' names, one a line, each perhaps after its index
    #[arg(short, long, value_name = "FILE")]
    labels: Option<PathBuf>,

    /// Give this intermediate tensor in place of the outputs; may be repeated (`corten inspect --tensors` lists them)
    #[arg(long = "tensor", value_name = "NAME")]
    tensors: Vec<String>,

    #[command(flatten)]
    sizes: SizeArgs,

    #[command(flatten)]
    files: FileArgs,
}

#[derive(Serialize)]
pub(crate) struct Report {
    inputs: Vec<Input>,
    outputs: Vec<Output>,
    saved: Option<String>,
}

#[derive(Serialize)]
struct Output {
    name: String,
    dtype: &'static str,
    shape: Vec<usize>,
    #[serde(flatten)]
    summary: Summary,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    top: Vec<Ranking>,
}

impl Command {
    const DEFAULT_TOP: usize = 5;

    pub fn execute(&self) -> Result<Report> {
        let labels = self.labels.as_deref().map(Labels::read).transpose()?;
        let model = self.model.load()?;
        if let Some(path) = &self.output {
            let sources = save::sources(&model, &self.files).chain(self.labels.clone());
            let count = if self.tensors.is_empty() { model.outputs().len() } else { self.tensors.len() };
            save::check_holds(path, count)?;
            save::check_not_read(path, sources)?;
        }
        let inputs = self.files.read(&model, &self.sizes)?;
        let named = inputs.iter().map(Input::named);
        let results = if self.tensors.is_empty() { model.run(named) } else { model.run_to(&self.tensors, named) }?;

        let from_picture = self.tensors.is_empty() && inputs.iter().any(|input| input.picture.is_some());
        let quantization = |name: &str| model.outputs().iter().find(|port| port.name == name)?.quantization;
        let describe = |(name, tensor): (&str, &Tensor)| Output {
            name: name.to_owned(),
            dtype: tensor.dtype().name(),
            shape: tensor.shape().to_vec(),
            summary: Summary::of(tensor),
            top: self.rank((tensor, quantization(name)), labels.as_ref(), from_picture),
        };
        let outputs: Vec<Output> = results.iter().map(describe).collect();
        if let Some(labels) = &labels {
            let shapes: Vec<String> =
                outputs.iter().map(|output| format!("{:?} {:?}", output.name, output.shape)).collect();
            let used = outputs.iter().any(|output| !output.top.is_empty());
            let (count, shapes) = (labels.count(), shapes.join(", "));
            let advice = results.iter().filter_map(|(_, it)| classes::count(it)).map(|it| labels.advice(it)).max();
            let advice = advice.unwrap_or_default();
            ensure!(used, Input, "there are {count} labels, but no output has as many classes: {shapes}{advice}");
        }
        if let Some(path) = &self.output {
            save::outputs(path, &results)?;
        }
        Ok(Report { inputs, outputs, saved: self.output.as_ref().map(|path| path.display().to_string()) })
    }

    /// The best classes of an output that is to be read as scores, else nothing.
    fn rank(
        &self,
        scores: (&Tensor, Option<Quantization>),
        labels: Option<&Labels>,
        from_picture: bool,
    ) -> Vec<Ranking> {
        let Some(classes) = classes::count(scores.0) else { return Vec::new() };
        let top = self.top.map_or(Self::DEFAULT_TOP, NonZeroUsize::get);
        let is_one_row = from_picture && self.output.is_none() && classes == scores.0.len();
        match labels.map(|labels| labels.for_classes(classes)) {
            Some(Some(names)) => rank(scores, classes, top, Some(&names)),
            None if self.top.is_some() || is_one_row => rank(scores, classes, top, None),
            _ => Vec::new(),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for input in &self.inputs {
            if let Some(preparation) = input.picture.as_ref().or(input.converted.as_ref()) {
                writeln!(f, "{}: {preparation}", printable(&input.name))?;
            }
        }
        for Output { name, dtype, shape, summary, top } in &self.outputs {
            writeln!(f, "{}: {dtype} {shape:?}", printable(name))?;
            match &top[..] {
                [] => write!(f, "{summary}")?,
                [ranking] => write!(f, "{ranking}")?,
                _ => top.iter().enumerate().try_for_each(|(row, ranking)| write!(f, "  row {row}\n{ranking}"))?,
            }
        }
        self.saved.iter().try_for_each(|path| writeln!(f, "saved {}", printable(path)))
    }
}
