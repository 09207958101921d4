//! A model once its names are resolved. Nothing here borrows from the file, except large tensors.

use std::sync::Arc;

use corten_ir::{Port, Tensor};

use super::attributes::Attributes;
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
    /// How many levels of subgraphs it holds.
    pub depth: usize,
}

pub struct Node {
    pub lowering: Lowering,
    /// The operator and the node's name, for people.
    pub origin: Arc<str>,
    /// The version of the operator's domain.
    pub opset: i64,
    pub inputs: Vec<Option<Slot>>,
    pub outputs: Vec<Option<Slot>>,
    pub attributes: Attributes,
}
