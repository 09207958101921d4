//! `corten profile`

use std::path::PathBuf;

use clap::{Args, value_parser};
use corten::Result;
use corten_ir::ensure;
use corten_tools::inputs::{FileArgs, SizeArgs};
use corten_tools::profile::{Profile, profile};

use crate::open::ModelArgs;
use crate::save::{self, WithFiles};

/// Time each step of a model, against the most that this machine can do; inputs that no file gives are generated
#[derive(Args)]
#[command(after_help = "\"of limit\" compares a step with a large matmul, or with a plain pass over as much memory, \
whichever would take longer. Both are measured on the spot. A low share in a slow step is where time can be gained.

Examples:
  corten profile model.onnx --shape batch=8
  corten profile model.onnx inputs.npz --html profile.html --trace trace.json")]
pub(crate) struct Command {
    #[command(flatten)]
    model: ModelArgs,

    /// Write a page with the timeline, a roofline plot and the arena's map
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    /// Write a Chrome trace (JSON), which Perfetto opens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,

    /// List every step in order, and not only the slowest
    #[arg(short, long)]
    all: bool,

    /// Profile this many runs [default: a second's worth, from 3 to 50]
    #[arg(short = 'n', long, value_name = "N", value_parser = value_parser!(u16).range(1..=1000))]
    runs: Option<u16>,

    #[command(flatten)]
    sizes: SizeArgs,

    #[command(flatten)]
    files: FileArgs,
}

impl Command {
    pub fn execute(&self) -> Result<WithFiles<Profile>> {
        let model = self.model.load()?;
        let [html, trace] = [&self.html, &self.trace].map(|path| path.as_deref().map(save::resolved));
        ensure!(html.is_none() || html != trace, Input, "--html and --trace name the same file");
        for path in self.html.iter().chain(&self.trace) {
            save::check_not_read(path, save::sources(&model, &self.files))?;
        }
        let inputs = self.files.read_or_generate(&model, &self.sizes)?;
        let mut report = profile(&model, &inputs, self.runs.map(usize::from))?;
        report.title = self.model.path.display().to_string();
        if self.all {
            report.most_listed = usize::MAX;
        }
        let mut output = WithFiles::new(report);
        if let Some(path) = &self.html {
            output.write(path, output.report.html())?;
        }
        if let Some(path) = &self.trace {
            output.write(path, output.report.trace())?;
        }
        Ok(output)
    }
}
