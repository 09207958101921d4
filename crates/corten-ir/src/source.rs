//! A parsed model, whatever its format.

use alloc::string::String;
use alloc::vec::Vec;
use core::fmt;

use crate::{DType, Graph, Result, Value};

/// What a file declares about one axis.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Extent {
    Fixed(usize),
    /// Open, under the file's own name for it.
    Named(String),
    Unknown,
}

/// A model's input or output as its file declares it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    pub name: String,
    pub dtype: DType,
    /// `None` if even the rank is open.
    pub shape: Option<Vec<Extent>>,
}

/// A model as its format's importer holds it. It is lowered again whenever a call fits no existing plan.
pub trait Source: Send + Sync {
    /// The format's name, for people.
    fn format(&self) -> &'static str;

    fn inputs(&self) -> &[Port];

    fn outputs(&self) -> &[Port];

    /// Facts that the file states about itself, such as its producer.
    fn metadata(&self) -> Vec<(String, String)>;

    /// How often each of the format's operators occurs.
    fn operators(&self) -> Vec<(String, usize)>;

    /// Builds the model's computation on `inputs`, and returns its outputs. Both are in declared order.
    fn lower(&self, graph: &mut Graph, inputs: &[Value]) -> Result<Vec<Value>>;
}

impl fmt::Display for Extent {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Fixed(size) => write!(f, "{size}"),
            Self::Named(name) => f.write_str(name),
            Self::Unknown => f.write_str("?"),
        }
    }
}

/// The type and shape, as in `float32 [batch, 3, 224, 224]`.
impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Some(shape) = &self.shape else { return write!(f, "{} of any shape", self.dtype) };
        let extents: Vec<String> = shape.iter().map(alloc::string::ToString::to_string).collect();
        write!(f, "{} [{}]", self.dtype, extents.join(", "))
    }
}
