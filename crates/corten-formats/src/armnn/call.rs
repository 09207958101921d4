//! One layer, as its lowering sees it.

use corten_ir::{DType, Dim, Graph, Result, Value, dims, error};

use super::parse::Layer;
use crate::flatbuffer::Options;
use crate::layers::shapes;
use crate::layers::windows::{channels_first, channels_last};
use crate::tflite::model::Spec;
use crate::tflite::quantized;

pub struct Call<'a> {
    pub layer: &'a Layer,
    pub options: &'a Options,
    pub inputs: Vec<(Value, &'a Spec)>,
    pub has_old_layout: bool,
}

impl Call<'_> {
    fn input(&self, number: usize) -> Result<(Value, &Spec)> {
        self.inputs.get(number).copied().ok_or_else(|| error!(Model, "its input {number} is missing"))
    }

    /// An input's elements as they are stored.
    pub fn stored(&self, number: usize) -> Result<Value> {
        self.input(number).map(|(value, _)| value)
    }

    /// The real numbers that an input stands for, as `float32`.
    pub fn real(&self, graph: &mut Graph, number: usize) -> Result<Value> {
        self.input(number).and_then(|(value, spec)| quantized::dequantize(graph, value, spec))
    }

    /// As [`Self::real`], but plain integers and booleans stay what they are.
    pub fn number(&self, graph: &mut Graph, number: usize) -> Result<Value> {
        let (value, spec) = self.input(number)?;
        if spec.is_quantized() || spec.dtype.is_float() { self.real(graph, number) } else { Ok(value) }
    }

    /// The inputs that a layer joins. They are rescaled only if their scales differ from the output's.
    pub fn parts(&self, graph: &mut Graph) -> Result<Vec<Value>> {
        let output = self.layer.outputs.first().map(|spec| (spec.dtype, &spec.quantization));
        let are_alike = self.inputs.iter().all(|(_, spec)| Some((spec.dtype, &spec.quantization)) == output);
        (0..self.inputs.len()).map(|at| if are_alike { self.stored(at) } else { self.number(graph, at) }).collect()
    }

    pub fn output_shape(&self, number: usize) -> Result<Vec<Dim>> {
        let shape = self.layer.outputs.get(number).and_then(whole_shape);
        shape.ok_or_else(|| error!(Model, "the shape of its output {number} is not given"))
    }

    pub fn sizes(&self, name: &str) -> Vec<Dim> {
        dims(&self.options.ints(name))
    }

    pub fn float_or(&self, name: &str, default: f64) -> f64 {
        self.options.floats(name).first().copied().unwrap_or(default)
    }

    pub fn axis(&self, default: i64, rank: usize) -> Result<usize> {
        shapes::axis(self.options.int_or("axis", default), rank)
    }

    pub fn axes(&self, name: &str, rank: usize) -> Result<Vec<usize>> {
        self.options.ints(name).into_iter().map(|index| shapes::axis(index, rank)).collect()
    }

    /// Some descriptors have the channels first unless they say otherwise, and name their field accordingly.
    pub fn is_channels_first(&self) -> bool {
        let usual = self.layer.kind.fields.contains(&super::ops::LAYOUT_OR_FIRST);
        self.options.int_or("layout", self.options.int_or("layout_or_first", usual.into())) % 2 == 1
    }

    /// Does `work` on an image that may have its channels first.
    pub fn on_channels_last(
        &self,
        graph: &mut Graph,
        image: Value,
        work: impl FnOnce(&mut Graph, Value) -> Result<Value>,
    ) -> Result<Value> {
        if !self.is_channels_first() {
            return work(graph, image);
        }
        channels_last(graph, image).and_then(|image| work(graph, image)).and_then(|image| channels_first(graph, image))
    }
}

fn whole_shape(spec: &Spec) -> Option<Vec<Dim>> {
    spec.shape.iter().map(|size| size.map(Dim::from)).collect::<Option<Vec<_>>>().filter(|shape| !shape.is_empty())
}

/// `x` in the shape that the file declares, which may have more or fewer axes of size one.
pub fn declared(graph: &mut Graph, x: Value, spec: &Spec) -> Result<Value> {
    whole_shape(spec).map_or(Ok(x), |shape| graph.reshape(x, &shape))
}

/// A layer's result in the declared type and shape.
pub fn finish(graph: &mut Graph, result: Value, spec: &Spec) -> Result<Value> {
    let is_real = spec.is_quantized() && graph.dtype(result) == DType::F32;
    let stored = if is_real { quantized::store(graph, result, spec) } else { graph.cast(result, spec.dtype) }?;
    declared(graph, stored, spec)
}
