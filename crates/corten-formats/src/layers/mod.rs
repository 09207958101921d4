//! Operations that several formats have, built from the primitives. Images are channels last.

pub mod activations;
pub mod attention;
pub mod blocks;
pub mod complex;
#[cfg(feature = "tflite")]
pub(crate) mod detection;
pub mod division;
pub mod einsum;
pub mod fourier;
pub mod indexing;
pub mod norms;
pub mod random;
pub mod ranges;
pub mod recurrent;
pub mod resizing;
pub mod running;
pub mod sampling;
pub mod searching;
pub mod shapes;
pub mod strided;
pub mod transposed;
pub mod windows;
