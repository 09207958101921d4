//! `corten inspect`

use std::path::PathBuf;

use clap::Args;
use corten::{Model, Result};
use corten_ir::bail;
use corten_tools::inputs::{FileArgs, SizeArgs};
use corten_tools::inspect::{InspectArgs, Inspection, inspect};

use crate::open::ModelArgs;
use crate::save::{self, WithFiles};

/// Show a model's inputs, outputs and operators, what is unsupported, and the steps and memory that run it
#[derive(Args)]
#[command(after_help = "Open sizes are those of the files or of --shape, and otherwise 1.

Examples:
  corten inspect model.onnx --shape batch=8
  corten inspect model.onnx --backend cuda,cpu
  corten inspect model.tflite --dot model.dot && dot -Tsvg model.dot -o model.svg")]
#[command(mut_arg("graph", |graph| graph.requires("dot")))]
pub(crate) struct Command {
    #[command(flatten)]
    model: ModelArgs,

    /// Write a drawing for Graphviz, before and after optimising
    #[arg(long, value_name = "FILE")]
    dot: Option<PathBuf>,

    #[command(flatten)]
    args: InspectArgs,

    /// Show only what the file says
    #[arg(long, conflicts_with_all = ["dot", "tensors"])]
    no_steps: bool,

    #[command(flatten)]
    sizes: SizeArgs,

    #[command(flatten)]
    files: FileArgs,
}

impl Command {
    pub fn execute(&self) -> Result<WithFiles<Inspection>> {
        let report = match self.model.load() {
            Ok(model) => self.of_model(&model)?,
            Err(error) => Inspection::of_refused(&self.model.path, error)?,
        };
        let mut output = WithFiles::new(report);
        if let Some(path) = &self.dot {
            let Some(dot) = output.report.dot.take() else {
                let reasons = Vec::from_iter(output.report.unsupported.into_iter().chain(output.report.not_planned));
                bail!(Input, "only a model that can be planned can be drawn:\n{}", reasons.join("\n"))
            };
            output.write(path, dot)?;
        }
        Ok(output)
    }

    fn of_model(&self, model: &Model) -> Result<Inspection> {
        if let Some(path) = &self.dot {
            save::check_not_read(path, save::sources(model, &self.files))?;
        }
        let unplanned = Inspection::of_file(&**model.source());
        if self.no_steps {
            return Ok(unplanned);
        }
        match self.files.read_or_generate(model, &self.sizes) {
            Ok(inputs) => inspect(model, &inputs, &self.args),
            Err(error) if self.files.files.is_empty() && self.sizes.shapes.is_empty() => {
                Ok(Inspection { not_planned: Some(error.to_string()), ..unplanned })
            }
            Err(error) => Err(error),
        }
    }
}
