//! From templates to loaded kernels, on all cores.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use corten_ir::{Dim, Result, bail, ensure};
use parking_lot::Mutex;

use crate::Gpu;
use crate::device::Resource;
use crate::lang::{self, Geometry, Manner, Parameter};
use crate::target::Target;
use crate::templates::Template;

pub struct Loaded {
    pub function: Resource,
    pub geometry: Geometry,
    pub parameters: Vec<Parameter>,
    pub extents: Vec<Dim>,
    pub shared_bytes: usize,
}

/// Something that a job will have made by the time that a program exists.
pub type Promise<T> = Arc<OnceLock<T>>;

pub fn kept<T>(promise: &Promise<T>) -> &T {
    promise.get().expect("all jobs end before a program is made")
}

/// From the cache if it is there, and within the device's limits.
fn load(gpu: &Gpu, kernel: &lang::Kernel, has_compiled: &AtomicBool) -> Result<Resource> {
    let (device, shared) = (&gpu.device, kernel.shared_bytes);
    let buffers = kernel.parameters.iter().filter(|parameter| !parameter.is_word()).count();
    let Target { shared_bytes, operands, .. } = *device.target();
    ensure!(shared <= shared_bytes, Unsupported, "it needs {shared} bytes of shared memory, of {shared_bytes}");
    ensure!(buffers <= operands, Unsupported, "it needs {buffers} buffers, and the device binds {operands}");

    let source = device.print(kernel);
    let function = match gpu.binaries.get(&source).and_then(|binary| device.load(&binary, &source, kernel).ok()) {
        Some(function) => function,
        None => {
            let (function, binary) = device.compile(&source, kernel)?;
            has_compiled.fetch_or(!binary.is_empty() && gpu.binaries.put(&source, &binary).is_ok(), Ordering::Relaxed);
            function
        }
    };
    let (threads, most) = (kernel.geometry.threads, device.most_threads(&function));
    if threads > most {
        gpu.most_threads.fetch_min(1 << most.max(1).ilog2(), Ordering::Relaxed);
        bail!(Unsupported, "it needs {threads} threads in a block, and the device has registers for {most}");
    }
    Ok(function)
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

    /// `name` is for errors.
    pub fn kernel<T: Template>(
        &mut self,
        task: &Arc<T>,
        tiling: &T::Tiling,
        manner: Manner,
        name: String,
    ) -> Result<Promise<Loaded>> {
        let (gpu, key) = (self.gpu, (task, task.describe(), format!("{tiling:?}"), manner));
        let (task, tiling, has_compiled) = (task.clone(), tiling.clone(), self.has_compiled.clone());
        let job = move || {
            let kernel = lang::trace(gpu.device.target(), manner, || task.trace(&tiling));
            let function = load(gpu, &kernel, &has_compiled).map_err(|error| error.within(name))?;
            let lang::Kernel { geometry, parameters, extents, shared_bytes, .. } = kernel;
            Ok(Loaded { function, geometry, parameters, extents, shared_bytes })
        };
        self.promise(key, || Ok(job))
    }

    /// Ends at the first job that fails, or when the call is stopped.
    pub fn finish(self) -> Result<()> {
        self.work(true)?;
        Ok(corten_host::check()?)
    }

    /// Goes on past a job that fails, whose promise stays empty.
    pub fn attempt(self) {
        drop(self.work(false));
    }

    fn work(self, stops: bool) -> Result<()> {
        let workers = cores().min(self.waiting.len());
        let (waiting, failure) = (Mutex::new(self.waiting.into_iter()), OnceLock::new());
        let next = || waiting.lock().next().filter(|_| !stops || failure.get().is_none());
        let run = |job: Job| corten_host::check().map_err(Into::into).and_then(|()| job()).err();
        let work = || std::iter::from_fn(next).filter_map(run).for_each(|error| drop(failure.set(error)));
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

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}
