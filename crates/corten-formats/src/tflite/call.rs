//! What an operator's lowering is given and gives back.

use corten_ir::{DType, Dim, Graph, Math, Result, Value, ensure, error};

use super::model::{Node, Quantization, Spec};
use super::quantized;
use super::scope::Scope;
use crate::flatbuffer::Options;
use crate::layers::{searching, shapes};

/// One node's inputs and options.
pub struct Call<'a> {
    pub options: &'a Options,
    pub scope: &'a Scope<'a>,
    pub(super) node: &'a Node,
    pub(super) specs: &'a [Spec],
    pub(super) inputs: Vec<Option<Value>>,
}

impl Call<'_> {
    /// An input as it is stored.
    pub fn input(&self, number: usize) -> Result<Value> {
        self.optional(number).ok_or_else(|| error!(Model, "input {number} is missing"))
    }

    pub fn optional(&self, number: usize) -> Option<Value> {
        self.inputs.get(number).copied().flatten()
    }

    /// The inputs from `first` on.
    pub fn variadic(&self, first: usize) -> Result<Vec<Value>> {
        (first..self.inputs.len()).map(|number| self.input(number)).collect()
    }

    /// The numbers that an input stands for.
    pub fn real(&self, graph: &mut Graph, number: usize) -> Result<Value> {
        let (stored, spec) = (self.input(number)?, self.spec(number)?);
        if spec.is_quantized() {
            quantized::dequantize(graph, stored, spec)
        } else {
            graph.cast(stored, graph.dtype(stored).accumulator())
        }
    }

    /// The `float32` numbers that an input of weights, or `stored` rows of it, stand for. The first dynamic-range files
    /// call their signed weights `uint8`.
    pub fn weights(&self, graph: &mut Graph, number: usize, stored: Value) -> Result<Value> {
        let spec = self.spec(number)?;
        match &spec.quantization {
            Some(own) if spec.dtype == DType::U8 && self.output()?.dtype.is_float() => {
                graph.compute(stored.to(DType::I8).to(DType::F32) * f64::from(own.scale()))
            }
            _ => quantized::dequantize(graph, stored, spec),
        }
    }

    /// An input that holds one number, whatever its rank.
    pub fn single(&self, graph: &mut Graph, number: usize) -> Result<Value> {
        graph.reshape(self.input(number)?, &[])
    }

    pub fn spec(&self, number: usize) -> Result<&Spec> {
        self.input(number)?;
        Ok(&self.specs[self.node.inputs[number].expect("the input was just found")])
    }

    pub fn quantization(&self, number: usize) -> Result<&Quantization> {
        self.spec(number)?.quantization.as_ref().ok_or_else(|| error!(Model, "input {number} has no scale"))
    }

    /// The first output.
    pub fn output(&self) -> Result<&Spec> {
        self.node.outputs.first().map(|&first| &self.specs[first]).ok_or_else(|| error!(Model, "it has no output"))
    }

    pub fn output_quantization(&self) -> Result<&Quantization> {
        self.output()?.quantization.as_ref().ok_or_else(|| error!(Model, "its output has no scale"))
    }

    pub fn output_count(&self) -> usize {
        self.node.outputs.len()
    }

    /// Whether to follow LiteRT's integer arithmetic from input `number` to the output.
    pub fn is_exact(&self, graph: &Graph, number: usize) -> Result<bool> {
        Ok(graph.is_bit_exact && self.spec(number)?.is_quantized() && self.output()?.quantization.is_some())
    }

    /// The integers that an input holds.
    pub fn sizes(&self, graph: &mut Graph, number: usize) -> Result<Vec<Dim>> {
        graph.read_sizes(self.input(number)?)
    }

    /// As [`Self::sizes`], for integers on which the plan's structure depends.
    pub fn pinned(&self, graph: &mut Graph, number: usize) -> Result<Vec<i64>> {
        Ok(self.sizes(graph, number)?.iter().map(|size| graph.guards.pin(size)).collect())
    }

    pub fn pinned_one(&self, graph: &mut Graph, number: usize) -> Result<i64> {
        searching::read_pinned_size(graph, self.input(number)?)
    }

    /// The axis that an input names.
    pub fn axis(&self, graph: &mut Graph, number: usize, rank: usize) -> Result<usize> {
        shapes::axis(self.pinned_one(graph, number)?, rank)
    }

    pub fn axes(&self, graph: &mut Graph, number: usize, rank: usize) -> Result<Vec<usize>> {
        self.pinned(graph, number)?.into_iter().map(|index| shapes::axis(index, rank)).collect()
    }

    /// The real numbers in an input that is a variable, as `shape`. They start as zeros.
    pub fn state(&self, graph: &mut Graph, number: usize, shape: &[Dim]) -> Result<Value> {
        let spec = self.spec(number)?;
        if spec.variable.is_some_and(|variable| self.scope.variable(variable).is_none()) {
            return graph.full(DType::F32, shape, 0.0);
        }
        let kept = self.real(graph, number)?;
        let fits = graph.guards.equal(graph.count(kept), shape.iter().product::<Dim>());
        ensure!(
            fits,
            Input,
            "the state {:?} does not fit {shape:?}: reset the model for a new batch size",
            graph.shape(kept)
        );
        graph.reshape(kept, shape)
    }

    /// Keeps `value` in an input that is a variable, for the next call.
    pub fn keep(&self, graph: &mut Graph, number: usize, value: Value) -> Result<()> {
        let spec = self.spec(number)?;
        let stored = quantized::store(graph, value, spec)?;
        spec.variable.map_or(Ok(()), |variable| self.scope.assign(graph, variable, stored))
    }
}
