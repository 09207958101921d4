//! `corten tune gemm`

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};
use corten::{DType, Gemm, GemmProgress, GemmSource, GemmTrial, GemmTuner, Matrix, Order, Result};
use corten_ir::ensure;
use corten_tools::text::{rounded, section};
use corten_tools::text_file;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use crate::save;

/// Search for the fastest kernel for each of some matrix products, and keep it for that shape and those near it
#[derive(Args)]
#[command(after_help = "Examples:
  corten tune gemm 4096x4096x4096 1760x16x1760:TN --seconds 30
  corten tune gemm 512x8x50000 --layout column --print > gemm.cl
  corten tune gemm --export results.json")]
pub(crate) struct Command {
    /// A is M × K and B is K × N. With :TN, :NT or :TT, the first, the second or both are stored transposed
    #[arg(value_name = "MxNxK", value_parser = shape, required_unless_present_any = ["import", "export"])]
    shapes: Vec<(String, Gemm)>,

    /// opencl, cuda or wgpu, perhaps with a device's number, as in opencl:1
    #[arg(short, long, value_name = "NAME", default_value = "opencl")]
    backend: String,

    #[arg(short, long, value_name = "TYPE", default_value = "f32")]
    dtype: Type,

    #[arg(short, long, default_value = "row")]
    layout: Layout,

    /// Products in each call
    #[arg(long, value_name = "N", default_value_t = 1)]
    batch: usize,

    /// The budget for each shape; with 0, only check and time the present kernel
    #[arg(short, long, value_name = "S", default_value = "20", value_parser = crate::seconds)]
    seconds: Duration,

    /// Print the winning kernel as stand-alone OpenCL C, with its launch sizes
    #[arg(long, requires = "shapes")]
    print: bool,

    /// First take over the results in this file
    #[arg(long, value_name = "FILE")]
    import: Option<PathBuf>,

    /// In the end write all results for this device to this file
    #[arg(long, value_name = "FILE")]
    export: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Type {
    #[value(alias = "float16")]
    F16,
    #[value(alias = "float32")]
    F32,
    #[value(alias = "float64")]
    F64,
}

#[derive(Clone, Copy, ValueEnum)]
enum Layout {
    Row,
    Column,
}

fn shape(text: &str) -> Result<(String, Gemm), &'static str> {
    let (sizes, transposes) = text.split_once(':').unwrap_or((text, "NN"));
    let sizes = sizes.split(['x', 'X', '×']).map(|size| size.trim().parse().ok().filter(|&size| size > 0));
    let Some(&[m, n, k]) = sizes.collect::<Option<Vec<usize>>>().as_deref() else {
        return Err("expected three positive sizes, as in 1024x700x512");
    };
    let &[a @ (b'N' | b'T'), b @ (b'N' | b'T')] = transposes.to_ascii_uppercase().as_bytes() else {
        return Err("expected NN, NT, TN or TT after the colon");
    };
    let [a, b] = [a, b].map(|letter| Matrix { transposed: letter == b'T', ..Matrix::default() });
    Ok((text.to_owned(), Gemm { a, b, ..Gemm::new(m, n, k) }))
}

#[derive(Serialize)]
pub(crate) struct Report {
    device: String,
    imported: Option<usize>,
    shapes: Vec<Tuned>,
}

#[derive(Serialize)]
struct Tuned {
    shape: String,
    gflops: f64,
    before: Trial,
    after: Trial,
    trials: Vec<Trial>,
    failed: usize,
    wrong: usize,
    source: Option<GemmSource>,
}

#[derive(Serialize)]
struct Trial {
    kernel: serde_json::Value,
    microseconds: f64,
}

impl Trial {
    fn of(trial: &GemmTrial) -> Self {
        Self { kernel: trial.kernel.parse().expect("a kernel is described in JSON"), microseconds: trial.seconds * 1e6 }
    }
}

impl Command {
    pub fn execute(&self) -> Result<Report> {
        ensure!(!self.print || self.shapes.len() == 1, Input, "--print takes one shape");
        let tuner = GemmTuner::open(&self.backend)?;
        let import = |path| tuner.import(&text_file::read(path)?).map_err(|error| error.within(path.display()));
        let imported = self.import.as_deref().map(import).transpose()?;
        let tune = |(name, gemm): &(String, Gemm)| self.tune(&tuner, name, gemm).map_err(|error| error.within(name));
        let shapes = self.shapes.iter().map(tune).collect::<Result<_>>()?;
        self.export.iter().try_for_each(|path| save::write(path, |file| file.write_all(tuner.export().as_bytes())))?;
        Ok(Report { device: tuner.device().to_owned(), imported, shapes })
    }

    fn tune(&self, tuner: &GemmTuner, name: &str, gemm: &Gemm) -> Result<Tuned> {
        let dtype = match self.dtype {
            Type::F16 => DType::F16,
            Type::F32 => DType::F32,
            Type::F64 => DType::F64,
        };
        let order = match self.layout {
            Layout::Row => Order::RowMajor,
            Layout::Column => Order::ColumnMajor,
        };
        let gemm = Gemm { batch: self.batch, order, ..*gemm };
        let style = ProgressStyle::with_template("{prefix} {wide_bar} {msg}").expect("the template is valid");
        let bar = ProgressBar::new(1000).with_style(style).with_prefix(name.to_owned());
        let tuned = tuner.tune(&gemm, dtype, self.seconds, |GemmProgress { done, trials, best_seconds }| {
            bar.set_message(format!("{} µs, the best of {trials}", rounded(best_seconds * 1e6)));
            bar.set_position((1000.0 * done) as u64);
        });
        bar.finish_and_clear();
        let (tuned, operations) = (tuned?, [2, gemm.batch, gemm.m, gemm.n, gemm.k].map(|size| size as f64));
        Ok(Tuned {
            shape: name.to_owned(),
            gflops: operations.iter().product::<f64>() / tuned.after.seconds / 1e9,
            before: Trial::of(&tuned.before),
            after: Trial::of(&tuned.after),
            trials: tuned.trials.iter().map(Trial::of).collect(),
            failed: tuned.failed,
            wrong: tuned.wrong,
            source: self.print.then(|| tuner.source(&gemm, dtype)).transpose()?,
        })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if let [Tuned { source: Some(source), after, .. }] = &self.shapes[..] {
            writeln!(f, "// {} µs on {}", rounded(after.microseconds), corten_tools::text::printable(&self.device))?;
            return write!(f, "// {}\n{}", after.kernel, source.text);
        }
        writeln!(f, "{}", self.device)?;
        self.imported.iter().try_for_each(|count| writeln!(f, "Imported {count} result(s)"))?;
        let row = |Tuned { shape, gflops, before, after, trials, failed, wrong, .. }: &Tuned| {
            let [before, after] = [before, after].map(|trial| format!("{} µs", rounded(trial.microseconds)));
            let rejected = if failed + wrong > 0 { format!("{failed} failed, {wrong} wrong") } else { String::new() };
            [
                shape.clone(),
                before,
                after,
                format!("{} GFLOP/s", rounded(*gflops)),
                format!("best of {}", trials.len()),
                rejected,
            ]
        };
        section(f, "Products, before and after", self.shapes.iter().map(row))
    }
}
