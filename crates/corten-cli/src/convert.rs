//! `corten convert`

use std::fmt;
use std::path::PathBuf;

use clap::Args;
use corten::{Model, Options, Result};
use corten_ir::ensure;
use serde::Serialize;

use crate::inputs::{Input, SizeArgs};
use crate::save;
use crate::text::{printable, section};

/// Write a model in another format
#[derive(Args)]
#[command(after_help = "Examples:
  corten convert model.tflite model.tosa
  corten convert model.onnx model.tosa --dim batch=1 --dim sequence=128")]
pub(crate) struct Command {
    /// The model's file, whose format is told from its content
    model: PathBuf,

    /// The file to write, whose extension names its format: .tosa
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

impl Command {
    pub fn execute(&self) -> Result<Report> {
        let file = self.output.display().to_string();
        let is_tosa = self.output.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("tosa"));
        ensure!(is_tosa, Input, "cannot tell which format to write: {file} must end in .tosa");
        save::check(&self.output, 1, [self.model.as_path()].into_iter())?;
        // Nothing is run, so no weights need packing.
        let model = Model::load(&self.model, &Options::default().with_backends(["reference"]))?;
        let inputs = self.sizes.complete(model.inputs(), Vec::new())?;
        let bytes = model.to_tosa(inputs.iter().map(Input::named)).map_err(|error| SizeArgs::advise(error, &inputs))?;
        save::write(&self.output, |file| file.write_all(&bytes))?;
        Ok(Report { file, format: "TOSA 1.0", bytes: bytes.len(), inputs })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { file, format, bytes, inputs } = self;
        writeln!(f, "Wrote {}: {format}, {bytes} bytes", printable(file))?;
        section(f, "For inputs of these shapes", inputs.iter().map(Input::row))
    }
}
