//! A TFLite delegate. [`classic`] and [`opaque`] are its two ABIs; all else is written once, over [`Interpreter`].

mod classic;
mod interpreter;
mod kernel;
mod opaque;
mod selection;
mod settings;

use interpreter::Interpreter;

/// What profilers call a delegated partition.
const NAME: &std::ffi::CStr = c"Corten";
/// The delegate's flag that makes TFLite keep it when inputs are resized, and leave the outputs' shapes to it.
const ALLOWS_DYNAMIC_TENSORS: i64 = 1;
