//! `corten compare`

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use corten::{Precision, Result};
use corten_ir::ensure;
use corten_tools::compare::{Against, CompareArgs, Comparison, compare, describe};
use corten_tools::inputs::{FileArgs, SizeArgs};
use indicatif::{ProgressBar, ProgressFinish};

use crate::open::ModelArgs;

/// Check a model's results against another backend's or saved ones, and name the first layer that diverges
#[derive(Args)]
#[command(
    after_help = "By default it checks cpu against reference, whose plain loops take seconds. Inputs that no file gives are generated. The exit status is 1 if a result is past the tolerance.

Examples:
  corten compare model.onnx inputs.npz
  corten compare model.onnx --backend cuda --precision f16 --against cuda
  corten compare model.onnx inputs.npz --against outputs.npz --tolerance 1e-3"
)]
pub(crate) struct Command {
    #[command(flatten)]
    model: ModelArgs,

    /// What is taken to be right: a backend, or a file of outputs or intermediate tensors (.npz, .npy, .pb, text)
    #[arg(short, long, visible_alias = "expected", value_name = "BACKEND|FILE", default_value = "reference")]
    #[arg(help_heading = "Comparison")]
    against: PathBuf,

    /// The precision of that backend
    #[arg(long, value_name = "PRECISION", default_value_t, help_heading = "Comparison")]
    against_precision: Precision,

    #[command(flatten)]
    args: CompareArgs,

    #[command(flatten)]
    sizes: SizeArgs,

    #[command(flatten)]
    files: FileArgs,
}

impl Command {
    pub fn execute(&self) -> Result<Comparison> {
        let (options, subject) = (self.model.options(), describe(&self.model.options()));
        let against = Against::named(&self.against, options.with_precision(self.against_precision))?;
        let is_same = matches!(&against, Against::Backend(other) if describe(other) == subject);
        ensure!(!is_same, Input, "both sides are {subject}: choose another with --against");
        let model = self.model.load()?;
        let inputs = self.files.read_or_generate(&model, &self.sizes)?;
        let spinner = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
        spinner.enable_steady_tick(Duration::from_millis(120));
        let mut report = compare(&model, &against, &inputs, &self.args, &mut |stage| {
            spinner.set_message(stage.to_owned());
            Ok(())
        })?;
        report.subject = subject;
        Ok(report)
    }
}
