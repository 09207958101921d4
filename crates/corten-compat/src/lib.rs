//! The C interfaces of other runtimes, as thin adapters over [`corten::Model`].
//!
//! Any shared library that links this crate exports them: `libcorten`, and the Python package's extension.

pub mod ffi;
pub mod onnxruntime;
mod tflite;
