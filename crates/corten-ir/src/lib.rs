//! What a model means: tensors, symbolic dimensions, a graph of few primitives, and the plain loop that defines each.
//!
//! A [`Graph`] is its own builder. Its methods check shapes, compose views, fold small constants and share equal
//! nodes, so importers and rewrites only say what they want computed.

#![no_std]
#![deny(unsafe_code)]

extern crate alloc;

#[allow(unsafe_code)]
mod buffer;
mod build;
mod dim;
mod dtype;
mod error;
mod expr;
pub mod fallible;
mod fingerprint;
mod formula;
mod graph;
mod guards;
mod host;
mod item;
mod layout;
pub mod limits;
mod minifloat;
mod op;
mod operations;
mod polynomial;
mod record;
pub mod reference;
mod sampling;
mod scalar;
mod source;
mod tensor;

pub use buffer::{Buffer, Home};
pub use dim::{Dim, around, dims, evaluate_shape};
pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind, Result};
pub use expr::{Binary, Expr, Term, Unary};
pub use fingerprint::Fingerprint;
pub use formula::{Formula, Math};
pub use graph::{Graph, Node, Oracle, Read, Type, Value};
pub use guards::{Guard, Guards};
pub use item::Item;
pub use layout::{Layout, Strided, inverse_order};
pub use op::{CellStep, Op, PadMode, Reduction, Window};
pub use record::Record;
pub use sampling::{Alignment, Filter, Rounding, Sampling, Taps};
pub use scalar::{Real, Scalar};
pub use source::{Extent, Port, Quantization, Source};
pub use tensor::{Memory, Tensor};

#[doc(hidden)]
pub use alloc::format as __format;
