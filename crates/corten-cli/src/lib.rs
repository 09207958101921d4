//! The `corten` command. It is a library so that the Python package can carry it too.
//!
//! Each subcommand is a module with a clap `Command`, whose `execute` returns a report. A report prints itself for
//! people through `Display`, and for `--json` through `Serialize`.

#![forbid(unsafe_code)]

#[cfg(feature = "tools")]
mod accuracy;
mod bench;
#[cfg(feature = "lc0")]
mod chess;
#[cfg(feature = "tools")]
mod compare;
mod convert;
mod inspect;
mod open;
#[cfg(feature = "tools")]
mod profile;
mod ranking;
mod run;
mod save;
mod summary;
#[cfg(feature = "gpu")]
mod tune;
#[cfg(feature = "gpu")]
mod tune_gemm;

use std::ffi::OsString;
use std::fmt::Display;
use std::io::{self, Write};
use std::time::Duration;

use clap::{CommandFactory, Parser, Subcommand};
use corten::{Cancel, Result};
use corten_ir::bail;
use corten_tools::{doctor, text};
use serde::Serialize;

/// Runs neural networks as they were published.
#[derive(Parser)]
#[command(name = "corten", version, max_term_width = 120)]
struct Arguments {
    #[command(subcommand)]
    command: Command,

    /// Print the results as JSON
    #[arg(long, global = true, display_order = 100)]
    json: bool,

    /// Fail if the command is not done after so long
    #[arg(long, global = true, display_order = 100, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    text.parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .ok_or("expected seconds, such as 2.5")
}

#[derive(Subcommand)]
enum Command {
    Run(run::Command),
    Bench(bench::Command),
    Inspect(inspect::Command),
    #[cfg(feature = "tools")]
    Profile(profile::Command),
    #[cfg(feature = "tools")]
    Compare(compare::Command),
    #[cfg(feature = "tools")]
    Accuracy(accuracy::Command),
    #[cfg(feature = "gpu")]
    Tune(tune::Subject),
    Convert(convert::Command),
    #[cfg(feature = "lc0")]
    Chess(chess::Command),
    /// Try each instruction set and GPU with real kernels, and say what to install for missing ones
    #[command(after_help = "The exit status is 1 if something is there but does not work.")]
    Doctor,
    /// Print a script that completes this command's arguments in a shell
    #[command(after_help = "Examples:
  corten completions bash > ~/.local/share/bash-completion/completions/corten
  corten completions zsh > \"${fpath[1]}/_corten\"
  corten completions fish > ~/.config/fish/completions/corten.fish")]
    Completions {
        shell: clap_complete::Shell,
    },
}

/// Carries out the arguments that follow the program's name. Returns 0, 1 for a failure, or 2 for wrong usage.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let Arguments { command, json, timeout } =
        match Arguments::try_parse_from(std::iter::once("corten".into()).chain(arguments)) {
            Ok(arguments) => arguments,
            Err(usage) => {
                let _ = usage.print();
                return usage.exit_code() as u8;
            }
        };
    let mut passed = true;
    let outcome = timeout.map_or_else(Cancel::new, Cancel::after).during(|| match command {
        Command::Run(command) => print(command.execute(), json),
        Command::Bench(command) => print(command.execute(), json),
        Command::Inspect(command) => print(command.execute(), json),
        #[cfg(feature = "tools")]
        Command::Profile(command) => print(command.execute(), json),
        #[cfg(feature = "tools")]
        Command::Compare(command) => print(command.execute().inspect(|report| passed = report.passed), json),
        #[cfg(feature = "tools")]
        Command::Accuracy(command) => print(command.execute(), json),
        Command::Doctor => print(doctor::doctor().inspect(|report| passed = report.passed()), json),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "corten", &mut script);
            print(Ok(String::from_utf8_lossy(&script)), false)
        }
        #[cfg(feature = "gpu")]
        Command::Tune(tune::Subject::Model(command)) => print(command.execute(), json),
        #[cfg(feature = "gpu")]
        Command::Tune(tune::Subject::Gemm(command)) => print(command.execute(), json),
        Command::Convert(command) => print(command.execute(), json),
        #[cfg(feature = "lc0")]
        Command::Chess(command) => print(command.execute(json), json),
    });
    let Err(error) = outcome else { return u8::from(!passed) };
    let lines: Vec<String> = error.to_string().lines().map(text::printable).collect();
    let _ = writeln!(io::stderr(), "error: {}", lines.join("\n"));
    1
}

fn print(report: Result<impl Display + Serialize>, json: bool) -> Result<()> {
    let report = report?;
    let text = match json {
        true => serde_json::to_string_pretty(&report).expect("a report's keys are strings") + "\n",
        false => report.to_string(),
    };
    let mut output = io::stdout().lock();
    match output.write_all(text.as_bytes()).and_then(|()| output.flush()) {
        // A reader that has seen enough, such as `head`, is no failure.
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => bail!(Io, "cannot print the results: {cause}"),
        _ => Ok(()),
    }
}
