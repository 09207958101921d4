//! `corten tune`

use std::fmt;
use std::time::Duration;

use clap::{ArgMatches, Args, FromArgMatches};
use corten::{Result, TunedKernel, Tuner};
use corten_tools::inputs::{FileArgs, Input, SizeArgs};
use corten_tools::text::{rounded, section};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use crate::open::ModelArgs;
use crate::tune_gemm;

/// A model, unless the first word is `gemm`. Derived arguments cannot be required only in one of the two cases.
pub(crate) enum Subject {
    Model(Box<Command>),
    Gemm(tune_gemm::Command),
}

impl Args for Subject {
    fn augment_args(command: clap::Command) -> clap::Command {
        let gemm = tune_gemm::Command::augment_args(clap::Command::new("gemm"));
        let either = Command::augment_args(command).subcommand(gemm).disable_help_subcommand(true);
        either.subcommand_negates_reqs(true).args_conflicts_with_subcommands(true)
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Subject {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        match matches.subcommand_matches("gemm") {
            Some(matches) => tune_gemm::Command::from_arg_matches(matches).map(Self::Gemm),
            None => Command::from_arg_matches(matches).map(|command| Self::Model(command.into())),
        }
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|new| *self = new)
    }
}

/// Search for faster GPU kernels for a model, and keep them for later loads
#[derive(Args)]
#[command(after_help = "Examples:
  corten tune model.onnx --precision f16
  corten tune model.onnx --shape batch=8 --seconds 300")]
#[command(mut_arg("backend", |backend| backend.default_value("cuda")))]
pub(crate) struct Command {
    #[command(flatten)]
    model: ModelArgs,

    #[command(flatten)]
    files: FileArgs,

    #[command(flatten)]
    sizes: SizeArgs,

    /// Start no more trials after this long
    #[arg(short, long, value_name = "S", default_value = "60", value_parser = crate::seconds)]
    seconds: Duration,
}

#[derive(Serialize)]
pub(crate) struct Report {
    device: String,
    rounds: usize,
    rejected_rounds: usize,
    before_ms: f64,
    after_ms: f64,
    kernels: Vec<Kernel>,
}

#[derive(Serialize)]
struct Kernel {
    description: String,
    steps: usize,
    default: Trial,
    best: Trial,
    trials: Vec<Trial>,
}

#[derive(Clone, Serialize)]
struct Trial {
    tiling: String,
    microseconds: f64,
}

impl Command {
    pub fn execute(&self) -> Result<Report> {
        let tuner = Tuner::load(&self.model.path, &self.model.options())?;
        let inputs = self.files.read_or_generate(tuner.model(), &self.sizes)?;
        let style = ProgressStyle::with_template("tuning {wide_bar} {percent}%").expect("the template is valid");
        let (bar, budget) = (ProgressBar::new(1000).with_style(style), self.seconds);
        let tuned =
            tuner.tune(inputs.iter().map(Input::named), budget, |done| bar.set_position((1000.0 * done) as u64));
        bar.finish_and_clear();
        let tuned = tuned.map_err(|error| SizeArgs::advise(error, &inputs))?;
        Ok(Report {
            device: tuner.device().to_owned(),
            rounds: tuned.rounds,
            rejected_rounds: tuned.rejected,
            before_ms: tuned.before * 1e3,
            after_ms: tuned.after * 1e3,
            kernels: tuned.kernels.iter().filter_map(Kernel::of).collect(),
        })
    }
}

impl Kernel {
    fn of(kernel: &TunedKernel) -> Option<Self> {
        let trial = |(tiling, seconds): &(String, Option<f64>)| {
            Some(Trial { tiling: tiling.clone(), microseconds: (*seconds)? * 1e6 })
        };
        Some(Self {
            description: kernel.description.clone(),
            steps: kernel.steps,
            default: trial(&kernel.tilings[0])?,
            best: trial(&kernel.tilings[kernel.best])?,
            trials: kernel.tilings.iter().filter_map(trial).collect(),
        })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "{}", self.device)?;
        let row = |Kernel { description, steps, default, best, trials }: &Kernel| {
            let [default, best] = [default, best].map(|trial| format!("{} µs", rounded(trial.microseconds)));
            [description.clone(), format!("{steps} ×"), default, best, format!("best of {}", trials.len())]
        };
        section(f, "Kernels, by default and tuned", self.kernels.iter().map(row))?;
        if self.rejected_rounds > 0 {
            writeln!(
                f,
                "{} of {} rounds failed or changed the results, and were discarded",
                self.rejected_rounds, self.rounds
            )?;
        }
        writeln!(f, "All kernels took {} ms, and now take {} ms", rounded(self.before_ms), rounded(self.after_ms))
    }
}
