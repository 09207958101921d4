//! `corten convert`

use std::fmt;
use std::path::PathBuf;

use clap::Args;
use corten::{Model, Options, Result};
use corten_ir::error;
use serde::Serialize;

use crate::inputs::{Input, SizeArgs};
use crate::save;
use crate::text::{printable, section};

/// Write a model in another format
#[derive(Args)]
#[command(after_help = "Examples:
  corten convert model.tflite src/model.rs
  corten convert model.onnx model.tosa --dim batch=1 --dim sequence=128")]
pub(crate) struct Command {
    /// The model's file, whose format is told from its content
    model: PathBuf,

    /// The file to write, whose extension names its format: .rs for bare metal, or .tosa
    output: PathBuf,

    #[command(flatten)]
    sizes: SizeArgs,
}

#[derive(Serialize)]
pub(crate) struct Report {
    file: String,
    format: &'static str,
    bytes: usize,
    inputs: Vec<Input>,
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
        let &(_, format, export) = EXPORTS.iter().find(|(extension, ..)| is_named(extension)).ok_or_else(|| {
            let known = Vec::from_iter(EXPORTS.iter().map(|(extension, ..)| format!(".{extension}")));
            error!(Input, "cannot tell which format to write: {file} must end in {}", known.join(" or "))
        })?;
        save::check(&self.output, 1, [self.model.as_path()].into_iter())?;
        // Nothing is run, so no weights need packing.
        let model = Model::load(&self.model, &Options::default().with_backends(["reference"]))?;
        let inputs = self.sizes.complete(model.inputs(), Vec::new())?;
        let bytes = export(&model, &inputs).map_err(|error| SizeArgs::advise(error, &inputs))?;
        save::write(&self.output, |file| file.write_all(&bytes))?;
        Ok(Report { file, format, bytes: bytes.len(), inputs })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { file, format, bytes, inputs } = self;
        writeln!(f, "Wrote {}: {format}, {bytes} bytes", printable(file))?;
        section(f, "For inputs of these shapes", inputs.iter().map(Input::row))
    }
}
