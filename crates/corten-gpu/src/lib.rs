//! Runs graphs on GPUs, with kernels that it writes itself.
//!
//! `rewrite` suits a graph to a GPU, and `lower` turns it into steps, each an instance of one of the `templates`. These
//! are traced into the kernel language in `lang`, which `print` spells for a `device`'s driver to compile.

#![deny(unsafe_code)]
// No one driver needs all of the kernel language.
#![cfg_attr(not(all(feature = "cuda", feature = "opencl", feature = "wgpu")), allow(dead_code))]

mod backend;
#[allow(unsafe_code)]
mod device;
mod disk;
pub mod gemm;
mod kernels;
mod lang;
mod limits;
mod lower;
mod print;
mod program;
mod rewrite;
mod scratch;
mod step;
mod target;
mod templates;
mod tuner;

pub use backend::Gpu;
#[cfg(feature = "cuda")]
pub use device::cuda::CudaMemory;
pub use tuner::{Tuned, TunedKernel};
