//! `corten bench`

use std::fmt;
use std::time::{Duration, Instant};

use clap::{Args, value_parser};
use corten::Result;
use corten_tools::inputs::{FileArgs, Input, SizeArgs};
use corten_tools::text::{rounded, section};
use serde::Serialize;

use crate::open::ModelArgs;

const MOST_RUNS: u32 = 10_000_000;

/// Time a model; inputs that no file gives are generated
#[derive(Args)]
#[command(after_help = "Examples:
  corten bench model.onnx --shape batch=8 --shape sequence=128
  corten bench model.onnx inputs.npz --runs 100 --threads 4")]
pub(crate) struct Command {
    #[command(flatten)]
    model: ModelArgs,

    #[command(flatten)]
    files: FileArgs,

    #[command(flatten)]
    sizes: SizeArgs,

    /// Keep running for this long, and at least three times
    #[arg(short, long, value_name = "S", default_value = "3", value_parser = crate::seconds)]
    seconds: Duration,

    /// Time exactly this many runs instead
    #[arg(short = 'n', long, value_name = "N", conflicts_with = "seconds")]
    #[arg(value_parser = value_parser!(u32).range(1..=i64::from(MOST_RUNS)))]
    runs: Option<u32>,

    /// Untimed runs after the first
    #[arg(short, long, value_name = "N", default_value_t = 2)]
    warmup: u32,
}

#[derive(Serialize)]
pub(crate) struct Report {
    backends: Vec<String>,
    threads: usize,
    precision: String,
    inputs: Vec<Input>,
    load_ms: f64,
    first_run_ms: f64,
    runs: usize,
    latency_ms: Latency,
    peak_memory_bytes: Option<u64>,
}

#[derive(Serialize)]
struct Latency {
    min: f64,
    p50: f64,
    p90: f64,
    p99: f64,
    max: f64,
    mean: f64,
}

impl Command {
    pub fn execute(&self) -> Result<Report> {
        let (model, load_ms) = timed(|| self.model.load())?;
        let inputs = self.files.read_or_generate(&model, &self.sizes)?;
        let run = || timed(|| model.run(inputs.iter().map(Input::named)).map(drop)).map(|((), time)| time);
        let first_run_ms = run().map_err(|error| SizeArgs::advise(error, &inputs))?;
        (0..self.warmup).try_for_each(|_| run().map(drop))?;

        let (start, mut times) = (Instant::now(), Vec::new());
        let more = |done: u32| match self.runs {
            Some(runs) => done < runs,
            None => done < 3 || (done < MOST_RUNS && start.elapsed() < self.seconds),
        };
        // Read early as well: a fast model's list of times would soon outweigh the model.
        let mut peak_memory_bytes = None;
        while more(times.len() as u32) {
            times.push(run()?);
            if times.len() == 10_000 {
                peak_memory_bytes = peak_memory();
            }
        }
        let options = self.model.options();
        Ok(Report {
            threads: options.thread_count()?,
            precision: options.precision.to_string(),
            backends: options.backends,
            peak_memory_bytes: peak_memory_bytes.or_else(peak_memory),
            inputs,
            load_ms,
            first_run_ms,
            runs: times.len(),
            latency_ms: Latency::of(times),
        })
    }
}

fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let start = Instant::now();
    Ok((work()?, start.elapsed().as_nanos() as f64 / 1e6))
}

/// The most that the process has had resident, on Linux. `getrusage` would count the program that started this one.
fn peak_memory() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.split_whitespace().next()?;
    Some(kibibytes.parse::<u64>().ok()? * 1024)
}

impl Latency {
    fn of(mut times: Vec<f64>) -> Self {
        times.sort_by(f64::total_cmp);
        let percentile = |percent: usize| times[(times.len() * percent).div_ceil(100).max(1) - 1];
        let [min, p50, p90, p99, max] = [0, 50, 90, 99, 100].map(percentile);
        Self { min, p50, p90, p99, max, mean: times.iter().sum::<f64>() / times.len() as f64 }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { threads, precision, runs, latency_ms: Latency { min, p50, p90, p99, max, mean }, .. } = self;
        let time = |(name, ms): (&str, &f64)| [name.to_owned(), format!("{} ms", rounded(*ms))];
        writeln!(f, "backend {}, threads {threads}, precision {precision}", self.backends.join(","))?;
        Input::show(f, "Inputs", &self.inputs)?;
        section(f, "Start", [("load", &self.load_ms), ("first run", &self.first_run_ms)].into_iter().map(time))?;
        let latency = [("min", min), ("p50", p50), ("p90", p90), ("p99", p99), ("max", max), ("mean", mean)];
        section(f, &format!("Latency of {runs} runs"), latency.into_iter().map(time))?;
        self.peak_memory_bytes.iter().try_for_each(|&bytes| writeln!(f, "Peak memory {:.1} MB", bytes as f64 / 1e6))
    }
}
