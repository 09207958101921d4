//! Operations that several formats have, built from the primitives. Images are channels last.

pub mod activations;
pub mod indexing;
pub mod shapes;
pub mod windows;
