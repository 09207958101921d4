//! Corten opens a neural network as it was published, and runs it fast.
//!
//! ```no_run
//! use corten::{Model, Options, Tensor};
//!
//! let model = Model::load("model.onnx", &Options::default())?;
//! let image = Tensor::new(&[1, 3, 224, 224], vec![0f32; 3 * 224 * 224])?;
//! let results = model.run([("image", image)])?;
//! println!("{:?}", results[0].values::<f32>()?);
//! # Ok::<(), corten::Error>(())
//! ```

#![deny(unsafe_code)]

mod blas;
#[cfg(feature = "lc0")]
pub mod chess;
#[cfg(any(feature = "micro", feature = "tosa"))]
mod export;
mod guest;
mod inputs;
mod layers;
mod lineage;
#[allow(unsafe_code)]
mod mapping;
mod model;
mod neighbours;
mod options;
mod oracle;
mod outputs;
mod planner;
mod recording;
mod saved;
mod stamp;
#[cfg(feature = "gpu")]
mod tuning;
#[doc(hidden)]
pub mod writing;

pub use blas::Blas;
pub use corten_compile::{Account, Cost, Gemm, Matrix, MemoryMap, Order, PlannedStep, Precision};
#[cfg(feature = "cuda")]
pub use corten_gpu::CudaMemory;
#[cfg(feature = "opencl")]
pub use corten_gpu::gemm::QueueBlas;
#[cfg(feature = "gpu")]
pub use corten_gpu::gemm::{GemmLaunch, GemmProgress, GemmSource, GemmTrial, Multiplier as GemmTuner, TunedGemm};
#[cfg(feature = "gpu")]
pub use corten_gpu::{Tuned, TunedKernel};
pub use corten_host::Cancel;
pub use corten_ir::{
    Buffer, DType, Element, Error, ErrorKind, Extent, Item, Memory, Port, Quantization, Result, Scalar, Tensor,
};
pub use layers::Layer;
pub use model::{Explanation, Model};
pub use options::{Options, backends, gpu_families, instruction_sets};
pub use outputs::Outputs;
pub use recording::{Phases, RecordedCall, Recording, Span};
#[cfg(feature = "gpu")]
pub use tuning::Tuner;
