//! The delegate's options, which go by Arm NN's keys.

use corten::{Options, Precision, Result};
use corten_ir::{bail, ensure, error};

use crate::ffi::log;

/// Options that tune Arm NN or relax its checks. No result of Corten's depends on them.
const WITHOUT_EFFECT: [&str; 15] = [
    "allow-expanded-dims",
    "cached-network-filepath",
    "counter-capture-period",
    "dynamic-backends-path",
    "enable-fast-math",
    "file-only-external-profiling",
    "gpu-mlgo-tuning-file",
    "gpu-tuning-file",
    "gpu-tuning-level",
    "incoming-capture-file",
    "infer-output-shape",
    "internal-profiling-detail",
    "memory-import",
    "profiling-file-format",
    "save-cached-network",
];

/// Options that ask for a report, which would never come.
const REPORTS: [&str; 8] = [
    "debug-data",
    "enable-external-profiling",
    "enable-internal-profiling",
    "gpu-enable-profiling",
    "gpu-kernel-profiling-enabled",
    "outgoing-capture-file",
    "serialize-to-dot",
    "timeline-profiling",
];

pub struct Settings {
    pub options: Options,
    /// Whether TFLite may run the nodes that Corten lacks.
    pub falls_back: bool,
    pub is_verbose: bool,
}

impl Settings {
    pub fn new<K: AsRef<str>, V: AsRef<str>>(pairs: impl IntoIterator<Item = (K, V)>) -> Result<Self> {
        let mut settings = Self { options: Options::default(), falls_back: true, is_verbose: false };
        for (key, value) in pairs {
            let (key, value) = (key.as_ref().trim(), value.as_ref().trim());
            settings.set(key, value).map_err(|error| error.within(format_args!("option {key:?}")))?;
        }
        settings.options.check()?;
        Ok(settings)
    }

    fn set(&mut self, key: &str, value: &str) -> Result<()> {
        match key {
            "backends" => self.options.backends = backends(value)?,
            "number-of-threads" | "threads" => {
                let threads = value.parse().map_err(|_| error!(Input, "{value:?} is not a number of threads"))?;
                self.options.threads = Some(threads).filter(|&threads| threads > 0);
            }
            "precision" => self.options.precision = value.parse()?,
            "reduce-fp32-to-fp16" | "reduce-fp32-to-bf16" if !flag(value)? => {}
            "reduce-fp32-to-fp16" => self.options.precision = Precision::F16,
            "reduce-fp32-to-bf16" => self.options.precision = Precision::BF16,
            "disable-tflite-runtime-fallback" => self.falls_back = !flag(value)?,
            "logging-severity" => {
                self.is_verbose = match &*value.to_lowercase() {
                    "trace" | "debug" | "info" => true,
                    "warning" | "error" | "fatal" => false,
                    _ => bail!(Input, "{value:?} is none of trace, debug, info, warning, error and fatal"),
                }
            }
            _ if WITHOUT_EFFECT.contains(&key) => {}
            _ if REPORTS.contains(&key) => ensure!(
                value.is_empty() || matches!(flag(value), Ok(false)),
                Unsupported,
                "the delegate makes no such report: use `corten profile` or `corten inspect` on the model"
            ),
            _ => bail!(Input, "there is no such option; the main ones are backends, number-of-threads and precision"),
        }
        Ok(())
    }
}

fn flag(value: &str) -> Result<bool> {
    match &*value.to_lowercase() {
        "true" | "1" => Ok(true),
        "false" | "0" => Ok(false),
        _ => bail!(Input, "{value:?} is neither true nor false"),
    }
}

/// Corten's names for a list of its own or Arm NN's.
fn backends(list: &str) -> Result<Vec<String>> {
    let (names, mut found) = (Vec::from_iter(list.split(',').map(str::trim)), Vec::new());
    for &name in &names {
        match name {
            "CpuAcc" => found.push("cpu".to_owned()),
            "CpuRef" => found.push("reference".to_owned()),
            "GpuAcc" => match corten::backends().into_iter().find(|name| name != "cpu" && name != "reference") {
                Some(gpu) => found.push(gpu),
                // Programs list it before a CPU backend so that they run anywhere.
                None if names.len() > 1 => log("this machine has no GPU, so GpuAcc is skipped"),
                None => bail!(Backend, "GpuAcc needs a GPU, and this machine has none"),
            },
            own => found.push(own.to_owned()),
        }
    }
    Ok(found)
}
