//! The model and the options that every subcommand takes.

use std::path::PathBuf;

use clap::Args;
use corten::{Model, Options, Precision, Result};

/// Stands for the path of the model that the feature `embed` builds in.
#[cfg(feature = "embed")]
const BUILT_IN: &str = "(built in)";

#[derive(Args)]
pub(crate) struct ModelArgs {
    /// The model's file, whose format is told from its content
    #[arg(value_name = "MODEL")]
    #[cfg_attr(feature = "embed", arg(long = "model", default_value = BUILT_IN))]
    pub path: PathBuf,

    /// Where to run, by name or a plug-in's path; with several, each operator goes to the first that takes it
    #[arg(short, long, value_name = "NAME,...", value_delimiter = ',', default_value = "cpu", help_heading = "Engine")]
    backend: Vec<String>,

    /// CPU threads [default: CORTEN_THREADS, or the physical cores that the process may use]
    #[arg(short, long, value_name = "N", help_heading = "Engine")]
    threads: Option<usize>,

    /// exact (the types that the model declares), f16 or bf16
    #[arg(short, long, default_value_t, help_heading = "Engine")]
    precision: Precision,

    /// Such as 500MB or 2GiB [default: CORTEN_MEMORY_LIMIT, or what the system can spare]
    #[arg(long, value_name = "SIZE", value_parser = Options::parse_size, help_heading = "Engine")]
    memory_limit: Option<usize>,
}

impl ModelArgs {
    pub fn options(&self) -> Options {
        let mut options = Options::default().with_backends(&self.backend).with_precision(self.precision);
        (options.threads, options.memory_limit) = (self.threads, self.memory_limit);
        options
    }

    pub fn load(&self) -> Result<Model> {
        self.load_with(&self.options())
    }

    pub fn load_with(&self, options: &Options) -> Result<Model> {
        #[cfg(feature = "embed")]
        if self.path.as_os_str() == BUILT_IN {
            return Model::from_bytes(corten::include_model!(env!("CORTEN_EMBEDDED")), options);
        }
        Model::load(&self.path, options)
    }
}
