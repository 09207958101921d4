//! From templates to loaded kernels, on all cores.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use corten_ir::Result;
use parking_lot::Mutex;

use crate::Gpu;
use crate::device::Resource;
use crate::lang::{self, Geometry, Manner, Parameter, nvidia};
use crate::templates::Template;

pub struct Loaded {
    pub function: Resource,
    pub geometry: Geometry,
    pub parameters: Vec<Parameter>,
    pub shared_bytes: usize,
}

/// Something that a job will have made by the time that a program exists.
pub type Promise<T> = Arc<OnceLock<T>>;

pub fn kept<T>(promise: &Promise<T>) -> &T {
    promise.get().expect("all jobs end before a program is made")
}

type Job<'a> = Box<dyn FnOnce() -> Result<()> + Send + 'a>;

/// The slow parts of lowering, which need no graph: compiling kernels and packing weights.
pub struct Jobs<'a> {
    gpu: &'a Gpu,
    waiting: Vec<Job<'a>>,
    has_compiled: Arc<AtomicBool>,
}

impl<'a> Jobs<'a> {
    pub fn new(gpu: &'a Gpu) -> Self {
        Self { gpu, waiting: Vec::new(), has_compiled: Arc::default() }
    }

    /// What a plan of this model already has under `key`, or else what the job that `plan` returns will make.
    pub fn promise<T: Send + Sync + 'static, F: FnOnce() -> Result<T> + Send + 'a>(
        &mut self,
        key: impl std::hash::Hash,
        plan: impl FnOnce() -> Result<F>,
    ) -> Result<Promise<T>> {
        let mut job = None;
        let promise = self
            .gpu
            .shared
            .get_or_prepare(key, || plan().map(|planned| job = Some(planned)).map(|()| OnceLock::new()))?;
        if let Some(job) = job {
            let promise = promise.clone();
            self.waiting.push(Box::new(move || job().map(|made| drop(promise.set(made)))));
        }
        Ok(promise)
    }

    pub fn kernel<T: Template>(
        &mut self,
        task: &Arc<T>,
        tiling: &T::Tiling,
        is_backwards: bool,
    ) -> Result<Promise<Loaded>> {
        let (gpu, key) = (self.gpu, (task, task.describe(), format!("{tiling:?}"), is_backwards));
        let (task, tiling, has_compiled) = (task.clone(), tiling.clone(), self.has_compiled.clone());
        let job = move || {
            let manner = Manner { is_approximate: nvidia::is_half(task.sink().to.dtype), is_backwards };
            let kernel = lang::trace(gpu.device.target(), manner, || task.trace(&tiling));
            let source = gpu.device.print(&kernel);
            let cached = gpu.binaries.get(&source).and_then(|binary| gpu.device.load(&binary, &kernel).ok());
            let compile = || {
                let binary = gpu.device.assemble(&source)?;
                has_compiled.fetch_or(gpu.binaries.put(&source, &binary).is_ok(), Ordering::Relaxed);
                gpu.device.load(&binary, &kernel)
            };
            let function = cached.map_or_else(compile, Ok).map_err(|error| error.within(task.describe()))?;
            let lang::Kernel { geometry, parameters, shared_bytes, .. } = kernel;
            Ok(Loaded { function, geometry, parameters, shared_bytes })
        };
        self.promise(key, || Ok(job))
    }

    pub fn finish(self) -> Result<()> {
        let workers = std::thread::available_parallelism().map_or(1, usize::from).min(self.waiting.len());
        let (waiting, failure) = (Mutex::new(self.waiting.into_iter()), OnceLock::new());
        let next = || waiting.lock().next().filter(|_| failure.get().is_none());
        let work = || std::iter::from_fn(next).filter_map(|job| job().err()).for_each(|error| drop(failure.set(error)));
        std::thread::scope(|scope| {
            // A thread that cannot be started leaves more for the others.
            (1..workers).for_each(|_| drop(std::thread::Builder::new().stack_size(8 << 20).spawn_scoped(scope, work)));
            work();
        });
        if self.has_compiled.load(Ordering::Relaxed) {
            self.gpu.binaries.trim();
        }
        failure.into_inner().map_or(Ok(()), Err)
    }
}
