//! ONNX. Parsing resolves names, inlines local functions and finds each node's operator in [`ops`]; lowering then
//! calls those in order.

mod align;
mod attributes;
mod call;
mod functions;
mod metadata;
mod model;
mod ops;
mod order;
mod ports;
mod proto;
mod resolve;
mod scope;
mod tensors;
mod wire;

use std::sync::Arc;

use corten_ir::{Graph, Memory, Port, Result, Source, Tensor, Value, bail};
use prost::Message;
use prost::bytes::Bytes;

use crate::Neighbours;
pub(crate) use align::align;
use call::Item;
use model::Block;
pub use ops::operators;
use scope::Scope;
pub use tensors::dtype;

/// A parsed ONNX model.
pub(crate) struct Onnx {
    main: Block,
    /// Of each slot.
    names: Arc<[Box<str>]>,
    is_random: bool,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    metadata: Vec<(String, String)>,
    operators: Vec<(String, usize)>,
    lacking: Vec<String>,
}

struct Owner(Arc<dyn Memory>);

impl AsRef<[u8]> for Owner {
    fn as_ref(&self) -> &[u8] {
        self.0.bytes()
    }
}

/// `None` if the file is not ONNX at all.
pub(crate) fn parse(file: Arc<dyn Memory>, neighbours: Neighbours) -> Result<Option<Onnx>> {
    // Writers put the version first.
    let starts_well = matches!(file.bytes(), [0x08, 1..0x80, ..]);
    wire::check(wire::Message::Model, file.bytes())?;
    let model = match proto::Model::decode(Bytes::from_owner(Owner(file.clone()))) {
        Ok(model) => model,
        Err(_) if !starts_well => return Ok(None),
        Err(cause) if cause.to_string().contains("underflow") => {
            bail!(Model, "the ONNX file is cut short at {} bytes: was its download complete?", file.bytes().len())
        }
        Err(cause) if cause.to_string().contains("recursion limit") => {
            bail!(Model, "the ONNX file nests its messages over {} deep, which is about 30 subgraphs", wire::DEEPEST)
        }
        Err(cause) => bail!(Model, "the ONNX file is damaged: {cause}"),
    };
    match &model.graph {
        // The opsets come last in a file, and decide what its operators mean.
        Some(_) if starts_well && model.ir_version >= 3 && model.opset_import.is_empty() => {
            bail!(Model, "the ONNX file names no opset: was its download complete?")
        }
        Some(graph) if !graph.output.is_empty() => {
            resolve::resolve(&model, graph, tensors::Weights::new(file, neighbours)).map(Some)
        }
        _ if starts_well && !model.opset_import.is_empty() => bail!(Model, "the ONNX model has no outputs"),
        _ => Ok(None),
    }
}

/// The name and contents of a `TensorProto` file, as ONNX's test data has them. `None` if the file is no such thing.
pub fn parse_tensor(file: Arc<dyn Memory>) -> Result<Option<(String, Tensor)>> {
    wire::check(wire::Message::Tensor, file.bytes())?;
    let message = proto::Tensor::decode(Bytes::from_owner(Owner(file.clone())));
    let Some(message) = message.ok().filter(|message| message.data_type != 0) else { return Ok(None) };
    let no_neighbours = |name: &std::path::Path| bail!(Unsupported, "its data is in another file, {}", name.display());
    let tensor = tensors::Weights::new(file, &no_neighbours).dense(&message)?;
    Ok(Some((message.name, tensor.duplicate()?)))
}

impl Source for Onnx {
    fn format(&self) -> &'static str {
        "ONNX"
    }

    fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    fn metadata(&self) -> Vec<(String, String)> {
        self.metadata.clone()
    }

    fn operators(&self) -> Vec<(String, usize)> {
        self.operators.clone()
    }

    fn lacking(&self) -> Vec<String> {
        self.lacking.clone()
    }

    fn lower(&self, graph: &mut Graph, inputs: &[Value]) -> Result<Vec<Value>> {
        let inputs = inputs.iter().copied().map(Item::Tensor).collect();
        self.lower_items(graph, inputs)?.into_iter().map(Item::into_tensor).collect()
    }

    fn lower_items(&self, graph: &mut Graph, mut inputs: Vec<Item>) -> Result<Vec<Item>> {
        let seed = inputs.pop_if(|_| self.is_random).map(Item::into_tensor).transpose()?;
        Scope::new(self.names.clone(), seed).run(graph, &self.main, inputs)
    }

    fn is_random(&self) -> bool {
        self.is_random
    }
}
