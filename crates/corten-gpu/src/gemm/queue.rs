//! Products on a caller's own OpenCL queue and buffers.

use std::ffi::c_void;
use std::sync::Arc;

use corten_compile::{Gemm, Precision};
use corten_ir::{DType, Result};

use super::Multiplier;
use super::problem::Problem;
use crate::Gpu;
use crate::device::opencl::OpenCl;

/// Enqueues matrix products. It keeps its kernels and a reference to the queue, and threads may share it.
pub struct QueueBlas {
    device: Arc<OpenCl>,
    multiplier: Multiplier,
}

impl QueueBlas {
    /// # Safety
    ///
    /// `queue` must be a `cl_command_queue`.
    pub unsafe fn new(queue: *mut c_void) -> Result<Self> {
        // SAFETY: the caller vouches for it.
        let device = Arc::new(unsafe { OpenCl::on_queue(queue) }?);
        Ok(Self { multiplier: Multiplier::on(Gpu::on(device.clone(), "opencl", Precision::Exact)), device })
    }

    /// Enqueues a product of the buffers `[a, b, c]`, and returns without waiting. It starts after all that the queue
    /// holds and ends before all that follows, even in a queue that is out of order.
    ///
    /// # Safety
    ///
    /// Each buffer must be a `cl_mem`. The matrices of `C` must not overlap those of `A` or `B`.
    pub unsafe fn gemm(&self, gemm: &Gemm, dtype: DType, buffers: [*mut c_void; 3]) -> Result<()> {
        let gemm = gemm.by_rows()?;
        let problem = Problem::new(&gemm, dtype, true, self.multiplier.gpu.pool.device()?.target())?;
        // SAFETY: the caller vouches for them.
        let adopt =
            |at: usize| unsafe { self.device.adopt(buffers[at]) }.map_err(|error| error.within(["A", "B", "C"][at]));
        let adopted = [adopt(0)?, adopt(1)?, adopt(2)?];
        gemm.check_lengths(adopted.each_ref().map(|(_, bytes)| Some(bytes / dtype.size())))?;
        if gemm.shape().contains(&0) {
            return Ok(());
        }
        let prepared = self.multiplier.prepare(&problem)?;
        prepared.steps.enqueue(&problem.symbols(prepared.parts), &gemm.arrange(adopted.map(|(place, _)| place)))
    }
}
