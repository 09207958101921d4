//! `corten run`

use std::fmt;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::Args;
use corten::{Result, Tensor};
use corten_ir::ensure;
use serde::Serialize;

use crate::classes::{self, Ranking};
use crate::inputs::{FileArgs, Input};
use crate::open::ModelArgs;
use crate::save;
use crate::summary::Summary;
use crate::text::printable;

/// Run a model on arrays or pictures
#[derive(Args)]
#[command(after_help = "Examples:
  corten run model.onnx photo.jpg --normalize imagenet --labels classes.txt
  corten run model.onnx input_ids=ids.npy attention_mask=mask.npy --output results.npz")]
pub(crate) struct Command {
    #[command(flatten)]
    model: ModelArgs,

    #[command(flatten)]
    files: FileArgs,

    /// Save the results as .npz, or a single result as .npy
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// Show the K best classes [default: 5, with --labels or when a picture gives one row of scores]
    #[arg(short = 'k', long, value_name = "K")]
    top: Option<NonZeroUsize>,

    /// The classes' names, one a line
    #[arg(short, long, value_name = "FILE")]
    labels: Option<PathBuf>,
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
        let labels = self.labels.as_deref().map(classes::read_labels).transpose()?;
        let model = self.model.load()?;
        if let Some(path) = &self.output {
            let sources = self.files.paths(model.inputs()).chain([&*self.model.path]).chain(self.labels.as_deref());
            save::check(path, model.outputs().len(), sources)?;
        }
        let inputs = self.files.read(model.inputs())?;
        let results = model.run(inputs.iter().map(Input::named))?;

        let from_picture = inputs.iter().any(|input| input.picture.is_some());
        let describe = |(name, tensor): (&str, &Tensor)| Output {
            name: name.to_owned(),
            dtype: tensor.dtype().name(),
            shape: tensor.shape().to_vec(),
            summary: Summary::of(tensor),
            top: self.rank(tensor, labels.as_deref(), from_picture),
        };
        let outputs: Vec<Output> = results.iter().map(describe).collect();
        if let Some(count) = labels.as_ref().map(Vec::len) {
            let shapes: Vec<String> =
                outputs.iter().map(|output| format!("{:?} {:?}", output.name, output.shape)).collect();
            let used = outputs.iter().any(|output| !output.top.is_empty());
            ensure!(used, Input, "there are {count} labels, but no output has as many classes: {}", shapes.join(", "));
        }
        if let Some(path) = &self.output {
            save::save(path, &results)?;
        }
        Ok(Report { inputs, outputs, saved: self.output.as_ref().map(|path| path.display().to_string()) })
    }

    /// The best classes of an output that is to be read as scores, else nothing.
    fn rank(&self, scores: &Tensor, labels: Option<&[String]>, from_picture: bool) -> Vec<Ranking> {
        let is_scores = |&classes: &usize| match labels {
            Some(labels) => labels.len() == classes,
            None => self.top.is_some() || (from_picture && self.output.is_none() && classes == scores.len()),
        };
        let top = self.top.map_or(Self::DEFAULT_TOP, NonZeroUsize::get);
        classes::count(scores)
            .filter(is_scores)
            .map_or_else(Vec::new, |classes| classes::rank(scores, classes, top, labels))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        // No file says how its pictures are to be prepared, so the user is shown what was assumed.
        for input in &self.inputs {
            if let Some(picture) = &input.picture {
                writeln!(f, "{}: {picture}", printable(&input.name))?;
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
