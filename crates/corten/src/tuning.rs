//! Searching for faster GPU kernels.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use corten_gpu::{Gpu, Tuned};
use corten_ir::{Item, Result, Tensor, error};

use crate::{Model, Options};

/// Loads a model to find the fastest kernels for it on a GPU.
pub struct Tuner {
    model: Model,
    gpu: Arc<Gpu>,
}

impl Tuner {
    /// The first of the backends must be a GPU.
    pub fn load(path: impl AsRef<Path>, options: &Options) -> Result<Self> {
        let name = options.backends.first().filter(|name| Gpu::is_named(name));
        let name = name.ok_or_else(|| error!(Input, "only GPU kernels are tuned: choose a backend such as cuda"))?;
        let (gpu, mut backends) = (Arc::new(Gpu::open(name, options.precision)?), options.open_backends()?);
        backends[0] = gpu.clone();
        Ok(Self { model: Model::open(path.as_ref(), options, |_| Ok(backends))?, gpu })
    }

    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The device and its driver.
    pub fn device(&self) -> &str {
        self.gpu.identity()
    }

    /// Tries kernels on these inputs for about `budget`, and saves the best in the cache, where later loads with the
    /// same device, precision and first input sizes find them. `progress` is told the fraction that is done.
    pub fn tune<S: AsRef<str>, T: Into<Item<Tensor>>>(
        &self,
        inputs: impl IntoIterator<Item = (S, T)> + Clone,
        budget: Duration,
        progress: impl FnMut(f64),
    ) -> Result<Tuned> {
        let mut first_plans = None;
        let run = || {
            let _retired = self.model.retire_plans();
            let results = self.model.run(inputs.clone())?.tensors;
            first_plans.get_or_insert_with(|| self.model.retire_plans());
            Ok(results)
        };
        self.gpu.tune(budget, run, progress)
    }
}
