//! A parsed model, whatever its format.

use alloc::boxed::Box;
use alloc::string::String;
use alloc::vec::Vec;
use core::fmt;

use serde::{Deserialize, Serialize};

use crate::{DType, Graph, Item, Real, Result, Value};

/// What a file declares about one axis.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Extent {
    Fixed(usize),
    /// Open, under the file's own name for it.
    Named(String),
    Unknown,
}

impl Extent {
    pub fn as_fixed(&self) -> Option<usize> {
        if let Self::Fixed(size) = self { Some(*size) } else { None }
    }
}

/// How a port's integers stand for real numbers: `real = (stored - zero_point) * scale`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quantization {
    pub scale: Real,
    pub zero_point: i64,
}

/// A model's input or output as its file declares it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Port {
    pub name: String,
    pub dtype: DType,
    /// `None` if even the rank is open.
    pub shape: Option<Vec<Extent>>,
    /// It holds any number of tensors, for which `shape` is only a hint.
    pub is_sequence: bool,
    /// It may be absent.
    pub is_optional: bool,
    pub quantization: Option<Quantization>,
}

impl Port {
    /// A port that holds one tensor.
    pub fn new(name: impl Into<String>, dtype: DType, shape: Option<Vec<Extent>>) -> Self {
        Self { name: name.into(), dtype, shape, is_sequence: false, is_optional: false, quantization: None }
    }
}

/// A model as its format's importer holds it. It is lowered again whenever a call fits no existing plan.
pub trait Source: Send + Sync {
    /// The format's name, for people.
    fn format(&self) -> &'static str;

    fn inputs(&self) -> &[Port];

    fn outputs(&self) -> &[Port];

    /// What the model remembers between calls, as optional ports. [`Self::lower_items`] is given these after the
    /// inputs, absent at first, and returns their next values after the outputs.
    fn state(&self) -> &[Port] {
        &[]
    }

    /// The named ways to call the model, which share its weights and state.
    fn signatures(&self) -> Vec<(String, Box<dyn Source>)> {
        Vec::new()
    }

    /// Facts that the file states about itself, such as its producer.
    fn metadata(&self) -> Vec<(String, String)>;

    /// How often each of the format's operators occurs.
    fn operators(&self) -> Vec<(String, usize)>;

    /// What the model uses and Corten lacks. If there is anything, the model can be described but not lowered.
    fn lacking(&self) -> Vec<String> {
        Vec::new()
    }

    /// Builds the model's computation on `inputs`, and returns its outputs. Both are in declared order.
    fn lower(&self, graph: &mut Graph, inputs: &[Value]) -> Result<Vec<Value>>;

    /// As [`Self::lower`], for a format whose ports may hold sequences or nothing.
    fn lower_items(&self, graph: &mut Graph, inputs: Vec<Item<Value>>) -> Result<Vec<Item<Value>>> {
        let inputs: Vec<Value> = inputs.into_iter().map(Item::into_tensor).collect::<Result<_>>()?;
        Ok(self.lower(graph, &inputs)?.into_iter().map(Item::Tensor).collect())
    }

    /// Whether lowering takes one more input, `uint32 [2]`: the call's number, and bits that differ from load to load.
    fn is_random(&self) -> bool {
        false
    }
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
        f.write_str(if self.is_optional { "optional " } else { "" })?;
        f.write_str(if self.is_sequence { "sequence of " } else { "" })?;
        let Some(shape) = &self.shape else { return write!(f, "{} of any shape", self.dtype) };
        let extents: Vec<String> = shape.iter().map(alloc::string::ToString::to_string).collect();
        write!(f, "{} [{}]", self.dtype, extents.join(", "))
    }
}
