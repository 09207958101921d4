//! `corten convert`

use std::fmt;
use std::path::PathBuf;

use clap::Args;
use corten::{Model, Result};
use corten_ir::error;
use corten_tools::inputs::{FileArgs, Input, SizeArgs};
use corten_tools::text::{printable, section};
use serde::Serialize;

use crate::open::ModelArgs;
use crate::save;

/// Write a model in another format
#[derive(Args)]
#[command(after_help = "Examples:
  corten convert model.onnx model.corten --shape sequence=128
  corten convert model.tflite src/model.rs
  corten convert model.onnx model.tosa --shape batch=1 --shape sequence=128")]
pub(crate) struct Command {
    #[command(flatten)]
    model: ModelArgs,

    /// The file to write, whose extension names its format: .corten, .rs for bare metal, or .tosa
    output: PathBuf,

    #[command(flatten)]
    files: FileArgs,

    #[command(flatten)]
    sizes: SizeArgs,
}

#[derive(Serialize)]
pub(crate) struct Report {
    file: String,
    format: &'static str,
    bytes: u64,
    inputs: Vec<Input>,
    /// Why no graph was saved, when guessed inputs did not suit the model.
    #[serde(skip_serializing_if = "Option::is_none")]
    not_planned: Option<String>,
}

/// Writes a model for inputs of fixed shapes.
type Export = fn(&Model, &[Input]) -> Result<Vec<u8>>;

/// Each format's extension and name.
const EXPORTS: &[(&str, &str, Export)] = &[
    #[cfg(feature = "micro")]
    ("rs", "Rust for corten-micro", |model, inputs| model.to_rust(inputs.iter().map(Input::named)).map(Vec::from)),
    #[cfg(feature = "tosa")]
    ("tosa", "TOSA 1.0", |model, inputs| model.to_tosa(inputs.iter().map(Input::named))),
];

impl Command {
    pub fn execute(&self) -> Result<Report> {
        let file = self.output.display().to_string();
        let is_named = |wanted: &str| self.output.extension().is_some_and(|own| own.eq_ignore_ascii_case(wanted));
        if is_named("corten") {
            return self.save(file);
        }
        let &(_, format, export) = EXPORTS.iter().find(|(extension, ..)| is_named(extension)).ok_or_else(|| {
            let others: String = EXPORTS.iter().map(|(extension, ..)| format!(" or .{extension}")).collect();
            error!(Input, "cannot tell which format to write: {file} must end in .corten{others}")
        })?;
        // Nothing is run, so no weights need packing.
        let model = self.model.load_with(&self.model.options().with_backends(["reference"]))?;
        save::check_not_read(&self.output, save::sources(&model, &self.files))?;
        let inputs = self.inputs(&model)?;
        let bytes = export(&model, &inputs).map_err(|error| SizeArgs::advise(error, &inputs))?;
        save::write(&self.output, |file| file.write_all(&bytes))?;
        Ok(Report { file, format, bytes: bytes.len() as u64, inputs, not_planned: None })
    }

    fn inputs(&self, model: &Model) -> Result<Vec<Input>> {
        self.files.read_or_generate(model, &self.sizes)
    }

    /// Runs the model first, so that the file holds its graph.
    fn save(&self, file: String) -> Result<Report> {
        let model = self.model.load()?;
        // The model's own file may be replaced, as the new one keeps all of it.
        let own = model.paths().first();
        save::check_not_read(&self.output, save::sources(&model, &self.files).filter(|path| Some(path) != own))?;
        let run = |inputs: Vec<Input>| {
            // The first call of a stateful model has a graph of its own.
            let mut calls = 0..=usize::from(model.is_stateful());
            match calls.try_for_each(|_| model.run(inputs.iter().map(Input::named)).map(drop)) {
                Ok(()) => Ok(inputs),
                Err(error) => Err(SizeArgs::advise(error, &inputs)),
            }
        };
        let (inputs, not_planned) = match self.inputs(&model).and_then(run) {
            Ok(inputs) => (inputs, None),
            Err(error) if self.files.files.is_empty() && self.sizes.shapes.is_empty() => {
                (Vec::new(), Some(error.to_string()))
            }
            Err(error) => return Err(error),
        };
        model.save(&self.output)?;
        let bytes = self.output.metadata().map_or(0, |written| written.len());
        Ok(Report { file, format: "Corten 1", bytes, inputs, not_planned })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { file, format, bytes, inputs, not_planned } = self;
        writeln!(f, "Wrote {}: {format}, {bytes} bytes", printable(file))?;
        section(f, "For inputs of these shapes", inputs.iter().map(Input::row))?;
        let reason = not_planned.iter().flat_map(|reason| reason.lines());
        section(f, "It holds no graph for guessed inputs", reason.map(|line| [line.to_owned()]))
    }
}
