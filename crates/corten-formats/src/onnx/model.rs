//! A model once its names are resolved. Nothing here borrows from the file, except large tensors.

use std::sync::Arc;

use corten_ir::{Port, Tensor};

use super::ops::Lowering;

/// Stands for a name. All graphs of a model share one numbering, so a subgraph reads outer values directly.
pub type Slot = usize;

/// The main graph or a subgraph.
#[derive(Default)]
pub struct Block {
    pub inputs: Vec<Slot>,
    pub constants: Vec<(Slot, Tensor)>,
    pub nodes: Vec<Node>,
    pub outputs: Vec<Slot>,
    /// What the file says of each output.
    pub declared: Vec<Option<Port>>,
}

pub struct Node {
    pub lowering: Lowering,
    /// The operator and the node's name, for people.
    pub origin: Arc<str>,
    /// The version of the operator's domain.
    pub opset: i64,
    pub inputs: Vec<Option<Slot>>,
    pub outputs: Vec<Option<Slot>>,
    pub attributes: Vec<(String, Attribute)>,
}

/// A single value is a list of one.
#[derive(Clone)]
pub enum Attribute {
    Ints(Vec<i64>),
    Floats(Vec<f32>),
    Texts(Vec<String>),
    Tensor(Tensor),
    Block(Arc<Block>),
}
