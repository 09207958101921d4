//! Whether a tensor is close enough to another.

use std::collections::HashMap;

use corten::{DType, Layer, Model, Outputs, Precision, Tensor};
use corten_ir::{Graph, Op, Term};
use serde::Serialize;

use super::Difference;

#[derive(Clone, Serialize)]
pub struct Checked {
    pub name: String,
    /// The operator that computes it.
    pub source: Option<String>,
    pub dtype: &'static str,
    pub shape: Vec<usize>,
    #[serde(flatten)]
    pub difference: Difference,
    /// For a quantised layer on equal inputs, the mean of its signed differences, in steps.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bias: Option<f64>,
    pub passed: bool,
}

pub(super) struct Judge {
    pub tolerance: f64,
    pub atol: f64,
    pub layers: Vec<Layer>,
    places: HashMap<String, usize>,
}

/// [`Outputs::get`] searches, which is too slow when every layer is a result.
pub(super) fn by_name(outputs: &Outputs) -> HashMap<&str, &Tensor> {
    outputs.iter().collect()
}

impl Judge {
    pub fn new(tolerance: f64, atol: f64, layers: Vec<Layer>) -> Self {
        let places = layers.iter().enumerate().map(|(place, layer)| (layer.name.clone(), place)).collect();
        Self { tolerance, atol, layers, places }
    }

    /// Where the layer of this name is among the layers.
    pub fn place(&self, name: &str) -> Option<usize> {
        self.places.get(name).copied()
    }

    pub fn check(&self, name: &str, actual: &Tensor, expected: Option<&Tensor>) -> Checked {
        let missing = || Difference::infinite("the other side has no such tensor".to_owned());
        let difference = expected.map_or_else(missing, |expected| Difference::of(actual, expected));
        // Indices and flags are right or wrong. Narrower integers stand for real numbers.
        let is_exact = matches!(actual.dtype(), DType::Bool | DType::I64 | DType::U64)
            || (matches!(actual.dtype(), DType::I32 | DType::U32) && self.tolerance < QUANTISED.0);
        Checked {
            name: name.to_owned(),
            source: self.place(name).map(|place| self.layers[place].source.clone()),
            dtype: actual.dtype().name(),
            shape: actual.shape().to_vec(),
            passed: difference.absolute <= self.atol || (!is_exact && difference.relative <= self.tolerance),
            difference,
            bias: None,
        }
    }

    pub fn check_all(&self, actual: &Outputs, expected: &Outputs) -> Vec<Checked> {
        let [found, wanted] = [actual, expected].map(by_name);
        let checked = actual.iter().map(|(name, own)| self.check(name, own, wanted.get(name).copied()));
        let missing = expected.iter().filter(|(name, _)| !found.contains_key(name));
        checked.chain(missing.map(|(name, tensor)| self.check(name, tensor, None))).collect()
    }
}

/// A value may round to the neighbouring step, and later layers spread that.
pub(super) const QUANTISED: (f64, &str) = (0.1, "a quantised model");

/// The tolerance for the coarsest numbers in play, and what those are.
pub(super) fn usual_tolerance(model: &Model, graph: &Graph, precisions: &[Precision]) -> (f64, &'static str) {
    let computed = || graph.values().filter(|&value| !graph[value].is_constant).map(|value| &graph[value]);
    let rounds = computed().any(|node| {
        let Op::Map(expr) = &node.op else { return false };
        let narrows = |from: DType, to: DType| from.is_float() && to != DType::Bool && to.size() <= 2 && !to.is_half();
        expr.terms().iter().any(|&(term, to)| matches!(term, Term::Cast(from) if narrows(expr.dtype(from), to)))
    });
    let has = |precision, dtype| precisions.contains(&precision) || computed().any(|node| node.ty.dtype == dtype);
    match () {
        _ if rounds || model.outputs().iter().any(|port| port.quantization.is_some()) => QUANTISED,
        _ if has(Precision::BF16, DType::BF16) => (0.1, "bfloat16"),
        _ if has(Precision::F16, DType::F16) => (0.02, "float16"),
        _ => (1e-3, "float32"),
    }
}
