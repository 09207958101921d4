//! TensorFlow Lite, now LiteRT. Parsing finds each node's operator in [`ops`]; lowering then calls those in order.
//!
//! A quantised operator is lowered as its float self between dequantising and quantising maps, which the rewrites turn
//! back into integer products. Only a [bit-exact](Graph::is_bit_exact) graph gets LiteRT's own arithmetic, from [`exact`].

mod call;
mod exact;
pub mod live;
mod metadata;
pub(crate) mod model;
mod ops;
mod params;
mod parse;
pub(crate) mod quantized;
mod scope;
mod sparse;
mod tensors;

use std::collections::HashSet;
use std::sync::Arc;

use corten_ir::{Extent, Graph, Item, Memory, Port, Quantization, Real, Result, Source, Value};
use model::{Entry, Model, Spec};
pub use ops::operators;
use scope::Scope;

/// One way to call a parsed model.
pub(crate) struct Tflite {
    model: Arc<Model>,
    entry: Entry,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
}

pub(crate) fn is_tflite(file: &[u8]) -> bool {
    file.get(4..8) == Some(b"TFL3")
}

/// The model's first subgraph, under its tensors' own names.
pub(crate) fn parse(file: &Arc<dyn Memory>) -> Result<Tflite> {
    let model = Arc::new(parse::model(file)?);
    let main = &model.subgraphs[0];
    let named = |positions: &[usize]| {
        let names = distinct(positions.iter().map(|&position| &*main.tensors[position].name));
        names.zip(positions.iter().copied()).collect()
    };
    let entry = Entry { subgraph: 0, inputs: named(&main.inputs), outputs: named(&main.outputs) };
    Ok(Tflite::new(model, entry))
}

/// An empty or repeated name gets its position appended. Tiny models are published with their names stripped.
pub(crate) fn distinct<'a>(names: impl Iterator<Item = &'a str>) -> impl Iterator<Item = String> {
    let mut taken = HashSet::from([String::new()]);
    names.map(str::to_owned).enumerate().map(move |(at, mut name)| {
        while !taken.insert(name.clone()) {
            name += &format!("#{at}");
        }
        name
    })
}

pub(crate) fn port(name: &str, spec: &Spec) -> Port {
    let shape = spec.shape.iter().map(|size| size.map_or(Extent::Unknown, Extent::Fixed)).collect();
    let whole = spec.quantization.as_ref().filter(|own| own.scales.len() == 1);
    let quantization = whole.map(|own| Quantization { scale: Real(own.scale().into()), zero_point: own.zero_point() });
    Port { quantization, ..Port::new(name, spec.dtype, Some(shape)) }
}

impl Tflite {
    fn new(model: Arc<Model>, entry: Entry) -> Self {
        let tensors = &model.subgraphs[entry.subgraph].tensors;
        let ports =
            |named: &[(String, usize)]| Vec::from_iter(named.iter().map(|(name, at)| port(name, &tensors[*at])));
        let (inputs, mut outputs) = (ports(&entry.inputs), ports(&entry.outputs));
        // Converters leave out the shapes of custom operators' results.
        outputs.iter_mut().for_each(|port| port.shape = port.shape.take().filter(|shape| !shape.is_empty()));
        Self { model, entry, inputs, outputs }
    }
}

impl Source for Tflite {
    fn format(&self) -> &'static str {
        "TFLite"
    }

    fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    fn state(&self) -> &[Port] {
        &self.model.state
    }

    fn signatures(&self) -> Vec<(String, Box<dyn Source>)> {
        let open = |(name, entry): &(String, Entry)| {
            (name.clone(), Box::new(Self::new(self.model.clone(), entry.clone())) as _)
        };
        self.model.signatures.iter().map(open).collect()
    }

    fn metadata(&self) -> Vec<(String, String)> {
        self.model.metadata.clone()
    }

    fn operators(&self) -> Vec<(String, usize)> {
        self.model.operators()
    }

    fn lacking(&self) -> Vec<String> {
        self.model.lacking.keys().map(|name| format!("operator {name}")).collect()
    }

    /// The model's first call.
    fn lower(&self, graph: &mut Graph, inputs: &[Value]) -> Result<Vec<Value>> {
        Scope::new(&self.model, vec![None; self.model.state.len()]).enter(graph, &self.entry, inputs)
    }

    fn lower_items(&self, graph: &mut Graph, mut inputs: Vec<Item<Value>>) -> Result<Vec<Item<Value>>> {
        let mut state = Vec::new();
        for item in inputs.split_off(self.inputs.len()) {
            // A variable's sizes do not depend on the call's, and kernels are better for knowing them.
            state.push(item.tensors().first().map(|&value| scope::pinned(graph, value)).transpose()?);
        }
        let inputs: Vec<Value> = inputs.into_iter().map(Item::into_tensor).collect::<Result<_>>()?;
        let scope = Scope::new(&self.model, state);
        let outputs = scope.enter(graph, &self.entry, &inputs)?.into_iter().map(Some);
        Ok(outputs.chain(scope.into_state()).map(|value| value.map_or(Item::Absent, Item::Tensor)).collect())
    }
}
