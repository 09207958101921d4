//! The `corten` command. It is a library so that the Python package can carry it too.
//!
//! Each subcommand is a module with a clap `Command`, whose `execute` returns a report. A report prints itself for
//! people through `Display`, and for `--json` through `Serialize`.

#![forbid(unsafe_code)]

mod bench;
#[cfg(feature = "lc0")]
mod chess;
mod classes;
mod convert;
mod inputs;
mod inspect;
mod npy;
mod open;
mod run;
mod save;
mod summary;
mod text;
#[cfg(feature = "gpu")]
mod tune;

use std::ffi::OsString;
use std::fmt::Display;
use std::io::{self, Write};

use clap::{Parser, Subcommand};
use corten::Result;
use corten_ir::bail;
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
}

#[derive(Subcommand)]
enum Command {
    Run(run::Command),
    Bench(bench::Command),
    Inspect(inspect::Command),
    #[cfg(feature = "gpu")]
    Tune(tune::Command),
    Convert(convert::Command),
    #[cfg(feature = "lc0")]
    Chess(chess::Command),
}

/// Carries out the arguments that follow the program's name. Returns 0, 1 for a failure, or 2 for wrong usage.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let Arguments { command, json } = match Arguments::try_parse_from(std::iter::once("corten".into()).chain(arguments))
    {
        Ok(arguments) => arguments,
        Err(usage) => {
            let _ = usage.print();
            return usage.exit_code() as u8;
        }
    };
    let outcome = match command {
        Command::Run(command) => print(command.execute(), json),
        Command::Bench(command) => print(command.execute(), json),
        Command::Inspect(command) => print(command.execute(), json),
        #[cfg(feature = "gpu")]
        Command::Tune(command) => print(command.execute(), json),
        Command::Convert(command) => print(command.execute(), json),
        #[cfg(feature = "lc0")]
        Command::Chess(command) => print(command.execute(json), json),
    };
    let Err(error) = outcome else { return 0 };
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
