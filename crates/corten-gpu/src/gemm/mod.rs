//! The product template on its own, as BLAS offers it.

mod bench;
mod choice;
mod problem;
#[cfg(feature = "opencl")]
#[allow(unsafe_code)]
mod queue;
mod records;
mod search;
mod standalone;

use std::sync::Arc;

use corten_compile::{Lines, Precision, Program, Recent, RowGemm};
use corten_ir::{Result, Tensor, ensure, error};
use parking_lot::RwLock;

#[cfg(feature = "opencl")]
pub use self::queue::QueueBlas;
pub use self::records::check_results;
pub use self::search::{GemmProgress, GemmTrial, TunedGemm};
pub use self::standalone::{GemmLaunch, GemmSource};

use self::choice::Choice;
use self::problem::{Class, Problem};
use self::records::Records;
use crate::Gpu;
use crate::kernels::Jobs;
use crate::program::Steps;

const SHAPES_KEPT: usize = 64;

/// Multiplies matrices on one GPU, and searches for the best ways to.
pub struct Multiplier {
    gpu: Gpu,
    records: RwLock<Records>,
    prepared: Recent<Prepared>,
}

/// The kernels for one shape. Offsets, leading dimensions and factors are their parameters.
struct Prepared {
    class: Class,
    sizes: [usize; 4],
    parts: usize,
    steps: Steps,
}

impl Multiplier {
    /// On a backend such as `opencl` or `cuda:1`.
    pub fn open(backend: &str) -> Result<Self> {
        ensure!(Gpu::is_named(backend), Input, "{backend:?} is not a GPU: choose opencl, cuda or wgpu");
        Gpu::open(backend, Precision::Exact).map(Self::on)
    }

    fn on(gpu: Gpu) -> Self {
        let records = RwLock::new(Records::load(gpu.identity()));
        Self { records, gpu, prepared: Recent::new(SHAPES_KEPT) }
    }

    /// The device and its driver.
    pub fn device(&self) -> &str {
        self.gpu.identity()
    }

    /// The result as a new tensor, which is not empty. `buffers` hold the factors and, unless `beta` is zero, the addend.
    pub fn product(&self, gemm: &RowGemm, buffers: &[Tensor]) -> Result<Tensor> {
        let fits =
            |(buffer, lines): (&Tensor, Lines)| buffer.dtype() == buffers[0].dtype() && buffer.len() >= lines.end;
        let are_all = buffers.len() == 2 + usize::from(gemm.beta != 0.0) && buffers.iter().zip(gemm.matrices).all(fits);
        ensure!(are_all, Input, "the buffers do not hold the matrices");
        let problem = Problem::new(gemm, buffers[0].dtype(), false, self.gpu.device.target())?;
        let prepared = self.prepare(&problem)?;
        Ok(prepared.steps.run(&problem.symbols(prepared.parts), buffers)?.remove(0))
    }

    fn prepare(&self, problem: &Problem) -> Result<Arc<Prepared>> {
        let (class, sizes) = (problem.class, problem.sizes());
        if let Some(prepared) = self.prepared.find(|known| (known.class, known.sizes) == (class, sizes)) {
            return Ok(prepared);
        }
        self.gpu.fitted(|_| {
            let (choice, mut jobs) = (self.choose(problem)?, Jobs::new(&self.gpu));
            let steps = problem.steps(&self.gpu, &mut jobs, &choice)?;
            jobs.finish()?;
            Ok(self.prepared.insert(Prepared { class, sizes, parts: choice.parts, steps }))
        })
    }

    /// What was found for the nearest shape, or else what promises most.
    fn choose(&self, problem: &Problem) -> Result<Choice> {
        let target = self.gpu.target();
        let found = self.records.read().nearest(problem, &target);
        let best = found.or_else(|| problem.choices(&target).into_iter().next());
        best.ok_or_else(|| error!(Unsupported, "the device is too small for any kernel"))
    }

    /// All that was found for this device, as JSON.
    pub fn export(&self) -> String {
        self.records.read().to_json()
    }

    /// Keeps exported results for this device, or none if any does not suit it. Returns their number.
    pub fn import(&self, json: &str) -> Result<usize> {
        let count = self.records.write().import(json, &self.gpu.target());
        self.prepared.take();
        count
    }
}
