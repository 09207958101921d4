//! A parsed file. Nothing here borrows from it, except large tensors.

use std::collections::BTreeMap;
use std::sync::Arc;

use corten_ir::{DType, Port, Tensor};

use super::ops::Operator;
use crate::flatbuffer::Options;

pub struct Model {
    pub subgraphs: Vec<Subgraph>,
    pub signatures: Vec<(String, Entry)>,
    /// The variables, which keep their values from call to call.
    pub state: Vec<Port>,
    pub metadata: Vec<(String, String)>,
    /// The operators that were left out of the subgraphs, as Corten lacks them, and how often.
    pub lacking: BTreeMap<String, usize>,
}

/// A way to call the model: a subgraph, and the names under which its tensors are given and returned.
#[derive(Clone)]
pub struct Entry {
    pub subgraph: usize,
    pub inputs: Vec<(String, usize)>,
    pub outputs: Vec<(String, usize)>,
}

/// Its tensors are named by their positions, all of which were checked.
pub struct Subgraph {
    pub tensors: Vec<Spec>,
    pub inputs: Vec<usize>,
    pub outputs: Vec<usize>,
    pub nodes: Vec<Node>,
}

pub struct Node {
    pub operator: &'static Operator,
    /// The operator and its first output's name, for people.
    pub origin: Arc<str>,
    pub inputs: Vec<Option<usize>>,
    pub outputs: Vec<usize>,
    pub options: Options,
}

/// What the file says about one tensor. A complex one is real, with a last axis of two.
pub struct Spec {
    pub name: String,
    pub dtype: DType,
    pub is_complex: bool,
    /// `None` for an axis that may be resized.
    pub shape: Vec<Option<usize>>,
    pub quantization: Option<Quantization>,
    pub contents: Option<Tensor>,
    /// The variable that this tensor is, or is a handle of, as a position in [`Model::state`].
    pub variable: Option<usize>,
}

/// `real = (stored - zero_point) * scale`, with one pair for the whole tensor or one for each position of `axis`.
#[derive(PartialEq)]
pub struct Quantization {
    pub scales: Vec<f32>,
    pub zero_points: Vec<i64>,
    pub axis: usize,
}

impl Model {
    pub fn operators(&self) -> Vec<(String, usize)> {
        let mut counts = self.lacking.clone();
        for node in self.subgraphs.iter().flat_map(|subgraph| &subgraph.nodes) {
            *counts.entry(node.operator.name.to_owned()).or_insert(0) += 1;
        }
        counts.into_iter().collect()
    }
}

impl Node {
    pub fn new(
        operator: &'static Operator,
        inputs: Vec<Option<usize>>,
        outputs: Vec<usize>,
        options: Options,
        tensors: &[Spec],
    ) -> Self {
        let named = |&first: &usize| format!("{} {:?}", operator.name, tensors[first].name).into();
        Self { operator, origin: outputs.first().map_or_else(|| operator.name.into(), named), inputs, outputs, options }
    }
}

impl Quantization {
    pub fn scale(&self) -> f32 {
        self.scales[0]
    }

    pub fn zero_point(&self) -> i64 {
        self.zero_points[0]
    }
}

impl Spec {
    /// Wider integers have scales only as biases. Elsewhere, operators take them as plain integers.
    pub fn is_quantized(&self) -> bool {
        self.quantization.is_some() && self.dtype.size() <= 2
    }

    /// The stored number that stands for zero.
    pub fn zero(&self) -> i64 {
        self.quantization.as_ref().map_or(0, Quantization::zero_point)
    }
}
