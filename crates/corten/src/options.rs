//! How a model is to run, and the backends that follow from that.

use std::sync::Arc;

use corten_compile::{Backend, Precision, Reference};
#[cfg(feature = "cpu")]
use corten_cpu::InstructionSet;
#[cfg(feature = "gpu")]
use corten_gpu::Gpu;
use corten_host::Budget;
use corten_ir::{Result, bail, ensure, error};
#[cfg(feature = "plugins")]
use corten_plugin::Plugin;

const CPU: &str = "cpu";

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// In order of preference: each operation goes to the first that takes it. A path names a plug-in.
    pub backends: Vec<String>,
    /// `None` means `CORTEN_THREADS`, or else one per physical core that the process may use.
    pub threads: Option<usize>,
    pub precision: Precision,
    /// The most bytes for the packed weights, the working memory and one call's results. `None` means
    /// `CORTEN_MEMORY_LIMIT`, if that is set. In any case, a call takes no more than the system can spare.
    pub memory_limit: Option<usize>,
}

impl Default for Options {
    fn default() -> Self {
        Self { backends: vec![CPU.to_owned()], threads: None, precision: Precision::Exact, memory_limit: None }
    }
}

/// The names of the backends that work on this machine.
pub fn backends() -> Vec<String> {
    let names = cfg!(feature = "cpu").then_some(CPU).into_iter().chain([Reference::NAME]).map(str::to_owned);
    #[cfg(feature = "gpu")]
    let names = names.chain(Gpu::available());
    names.collect()
}

/// The families of GPU backend that this build has, whether or not this machine has such a device.
pub fn gpu_families() -> Vec<&'static str> {
    let families =
        [("cuda", cfg!(feature = "cuda")), ("opencl", cfg!(feature = "opencl")), ("wgpu", cfg!(feature = "wgpu"))];
    families.into_iter().filter_map(|(family, is_built)| is_built.then_some(family)).collect()
}

/// The instruction sets that `cpu:NAME` takes on this machine. Plain `cpu` takes the first.
pub fn instruction_sets() -> Vec<&'static str> {
    #[cfg(feature = "cpu")]
    return InstructionSet::available().iter().map(|set| set.name).collect();
    #[cfg(not(feature = "cpu"))]
    Vec::new()
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|text| !text.trim().is_empty())
}

impl Options {
    const MOST_THREADS: usize = 1024;

    pub fn with_backends<S: Into<String>>(self, names: impl IntoIterator<Item = S>) -> Self {
        Self { backends: names.into_iter().map(Into::into).collect(), ..self }
    }

    pub fn with_threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    pub fn with_precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    pub fn with_memory_limit(self, bytes: usize) -> Self {
        Self { memory_limit: Some(bytes), ..self }
    }

    /// The bytes in a size as people write it, such as `500MB` or `1.5 GiB`.
    pub fn parse_size(text: &str) -> Result<usize> {
        let bytes = parse_size::parse_size(text.trim()).ok().and_then(|bytes| bytes.try_into().ok());
        bytes.ok_or_else(|| error!(Input, "{text:?} is not a size, such as 500MB or 2GiB"))
    }

    pub(crate) fn budget(&self) -> Result<Arc<Budget>> {
        const VARIABLE: &str = "CORTEN_MEMORY_LIMIT";
        let from_environment = || variable(VARIABLE).map(|text| Self::parse_size(&text));
        let limit = self.memory_limit.map(Ok).or_else(from_environment).transpose();
        limit.map(Budget::new).map_err(|error| error.within(VARIABLE))
    }

    /// The number of threads that the CPU backend will use.
    pub fn thread_count(&self) -> Result<usize> {
        let threads = match (self.threads, variable("CORTEN_THREADS")) {
            (Some(threads), _) => threads,
            (None, Some(text)) => {
                text.trim().parse().map_err(|_| error!(Input, "CORTEN_THREADS is {text:?}, not a number"))?
            }
            (None, None) => std::thread::available_parallelism().map_or(1, usize::from).min(num_cpus::get_physical()),
        };
        let most = Self::MOST_THREADS;
        ensure!((1..=most).contains(&threads), Input, "the number of threads must be from 1 to {most}, not {threads}");
        Ok(threads)
    }

    /// Fails as loading a model with these options would: if a backend is missing, for one.
    pub fn check(&self) -> Result<()> {
        self.budget().and_then(|_| self.open_backends()).map(drop)
    }

    /// Each of the backends, in order.
    pub fn open_backends(&self) -> Result<Vec<Arc<dyn Backend>>> {
        ensure!(!self.backends.is_empty(), Input, "the list of backends is empty");
        let mut opened: Vec<Arc<dyn Backend>> = Vec::new();
        for name in &self.backends {
            let (family, variant) =
                name.split_once(':').map_or((&**name, None), |(family, variant)| (family, Some(variant)));
            opened.push(match (family, variant) {
                #[cfg(feature = "plugins")]
                _ if Plugin::is_path(name) => Arc::new(self.open_plugin(name)?),
                #[cfg(feature = "cpu")]
                (CPU, _) => {
                    InstructionSet::named(variant)?.with_precision(self.precision).backend(self.thread_count()?)
                }
                (Reference::NAME, None) => Arc::new(Reference::default()),
                #[cfg(feature = "gpu")]
                _ if Gpu::is_named(name) => Arc::new(Gpu::open(name, self.precision)?),
                _ => bail!(Backend, "there is no backend {name:?}; this machine has {}", backends().join(", ")),
            });
        }
        // The reference loops run on the CPU too, so they stand behind it for the rare types that have no kernel.
        if opened.iter().any(|backend| backend.name() == CPU) {
            opened.push(Arc::new(Reference::default()));
        }
        Ok(opened)
    }

    /// Its helper is the list's CPU backend, or else the reference.
    #[cfg(feature = "plugins")]
    fn open_plugin(&self, path: &str) -> Result<Plugin> {
        let cpu = self.backends.iter().find(|name| !Plugin::is_path(name) && name.split(':').next() == Some(CPU));
        let helper =
            self.clone().with_backends([cpu.map_or(Reference::NAME, String::as_str)]).open_backends()?.remove(0);
        Plugin::open(path.as_ref(), self.thread_count()?, helper, &[CPU, Reference::NAME])
    }
}
