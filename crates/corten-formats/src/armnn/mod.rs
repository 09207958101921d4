//! Arm NN's serialised networks, from 20.08 and older to 23.08.
//!
//! Tensors are quantised as TFLite's are. As in Arm NN's reference backend, a layer computes in `float32` on the real
//! numbers that its inputs stand for, and rounds its result once.

mod call;
mod ops;
mod parse;
mod tensors;

use std::collections::{BTreeMap, HashMap};

use corten_ir::{Graph, Port, Result, Source, Value, error};

use crate::tflite::model::Spec;
use call::{Call, declared};
pub use ops::operators;
use parse::{Layer, Link};
pub(crate) use parse::{is_armnn, parse};

pub(crate) struct Armnn {
    /// In an order in which they can run.
    layers: Vec<Layer>,
    lacking: Vec<String>,
    /// For the number of each input layer, its position among the inputs.
    sources: HashMap<u32, usize>,
    sinks: Vec<Link>,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    /// Depthwise weights are `[multiplier, channels, height, width]`.
    has_old_layout: bool,
}

/// Each computed tensor, by its layer's number and its slot.
type Known<'a> = BTreeMap<(u32, usize), (Value, &'a Spec)>;

fn follow<'a>(graph: &mut Graph, known: &Known<'a>, link: &'a Link) -> Result<(Value, &'a Spec)> {
    let missing = || error!(Model, "layer {} has no output {}", link.layer, link.slot);
    let &(value, spec) = known.get(&(link.layer, link.slot)).ok_or_else(missing)?;
    link.seen_as.as_ref().map_or(Ok((value, spec)), |other| Ok((declared(graph, value, other)?, other)))
}

impl Armnn {
    fn lower_layer<'a>(&self, graph: &mut Graph, layer: &'a Layer, known: &Known<'a>) -> Result<Vec<Value>> {
        let mut inputs: Vec<_> = layer.inputs.iter().map(|link| follow(graph, known, link)).collect::<Result<_>>()?;
        inputs.extend(layer.constants.iter().filter_map(|spec| Some((graph.constant(spec.contents.clone()?), spec))));
        let call = Call { layer, options: &layer.options, inputs, has_old_layout: self.has_old_layout };
        let results = (layer.kind.lowering)(graph, &call)?;
        let finish = |(result, spec): (Value, &Spec)| {
            let name = if spec.name.is_empty() { layer.kind.name } else { &spec.name };
            call::finish(graph, result, spec).inspect(|&value| graph.name(name, value))
        };
        results.into_iter().zip(&layer.outputs).map(finish).collect()
    }
}

impl Source for Armnn {
    fn format(&self) -> &'static str {
        "Arm NN"
    }

    fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    fn metadata(&self) -> Vec<(String, String)> {
        vec![("weights_layout".into(), if self.has_old_layout { "old" } else { "new" }.into())]
    }

    fn operators(&self) -> Vec<(String, usize)> {
        let mut counts = BTreeMap::new();
        for layer in self.layers.iter().filter(|layer| !self.sources.contains_key(&layer.number)) {
            *counts.entry(layer.kind.name.to_owned()).or_default() += 1;
        }
        counts.into_iter().collect()
    }

    fn lacking(&self) -> Vec<String> {
        self.lacking.clone()
    }

    fn lower(&self, graph: &mut Graph, inputs: &[Value]) -> Result<Vec<Value>> {
        let mut known = Known::new();
        for layer in &self.layers {
            graph.origin = Some(layer.origin.clone());
            let results = match self.sources.get(&layer.number) {
                Some(&position) => vec![inputs[position]],
                None => self.lower_layer(graph, layer, &known).map_err(|error| error.within(&layer.origin))?,
            };
            known.extend((0..).map(|slot| (layer.number, slot)).zip(results.into_iter().zip(&layer.outputs)));
        }
        self.sinks.iter().map(|link| follow(graph, &known, link).map(|(value, _)| value)).collect()
    }
}
