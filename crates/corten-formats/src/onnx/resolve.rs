//! From messages to a [`Block`]: numbers the names, inlines local functions, and collects all that Corten lacks.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use corten_ir::{ErrorKind, Port, Result, Tensor, bail, ensure, error};

use super::model::{Attribute, Block, Node, Slot};
use super::tensors::Weights;
use super::{Onnx, ops, order, ports, proto};

/// Bounds on inlining, which functions that call each other would never finish.
const DEEPEST: usize = 64;
const MOST_NODES: usize = 1 << 22;

pub fn resolve(model: &proto::Model, graph: &proto::Graph, weights: Weights) -> Result<Onnx> {
    let functions = model
        .functions
        .iter()
        .map(|function| ((domain(&function.domain), function.name.as_str(), function.overload.as_str()), function));
    let mut resolver = Resolver {
        functions: functions.collect(),
        model_opsets: &model.opset_import,
        weights,
        slots: Vec::new(),
        nodes: 0,
        operators: BTreeMap::new(),
        lacking: BTreeSet::new(),
    };
    let context = Context { opsets: &model.opset_import, arguments: &[], depth: 0 };
    let main = resolver.block(graph, None, context)?;
    let inputs = resolver.ports(fed_inputs(graph).map(ports::input))?;
    let outputs = resolver.ports(graph.output.iter().map(|info| ports::output(info, graph)))?;
    let is_random = resolver.operators.keys().any(|&(_, name)| ops::is_random(name));
    let operators = resolver.operators.into_iter().map(|((domain, name), count)| (full_name(domain, name), count));
    Ok(Onnx {
        main,
        names: resolver.slots.into_iter().map(Box::from).collect(),
        is_random,
        inputs,
        outputs,
        metadata: metadata(model, graph),
        operators: operators.collect(),
        lacking: Vec::from_iter(resolver.lacking),
    })
}

/// What the format has fields for, ending with `opset`, and then the author's own entries.
fn metadata(model: &proto::Model, graph: &proto::Graph) -> Vec<(String, String)> {
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let stated = [
        ("producer", model.producer_name.clone()),
        ("producer_version", model.producer_version.clone()),
        ("domain", text(&model.domain)),
        ("model_version", if model.model_version == 0 { String::new() } else { model.model_version.to_string() }),
        ("description", text(&model.doc_string)),
        ("graph_name", text(&graph.name)),
        ("graph_description", text(&graph.doc_string)),
    ];
    let opsets = model.opset_import.iter().map(|opset| format!("{} {}", domain(&opset.domain), opset.version));
    let opsets: Vec<String> = opsets.map(|opset| opset.trim().to_owned()).collect();
    let stated = stated.into_iter().filter(|(_, value)| !value.is_empty()).chain([("opset", opsets.join(", "))]);
    let custom = model.metadata_props.iter().map(|entry| (text(&entry.key), entry.value()));
    stated.map(|(key, value)| (key.to_owned(), value)).chain(custom).collect()
}

/// The standard domain has two spellings.
fn domain(name: &str) -> &str {
    if name == "ai.onnx" { "" } else { name }
}

fn full_name(domain: &str, name: &str) -> String {
    if domain.is_empty() { name.to_owned() } else { format!("{domain}.{name}") }
}

/// Old exporters list the weights among the inputs.
fn fed_inputs(graph: &proto::Graph) -> impl Iterator<Item = &proto::ValueInfo> {
    let sparse = graph.sparse_initializer.iter().filter_map(|sparse| sparse.values.as_ref());
    let weights: BTreeSet<&str> = graph.initializer.iter().chain(sparse).map(|tensor| tensor.name.as_str()).collect();
    graph.input.iter().filter(move |input| !weights.contains(input.name.as_str()))
}

/// The names that a graph can see. A function's omitted input has a name but no slot.
#[derive(Default)]
struct Names<'a, 'outer> {
    own: HashMap<&'a str, Option<Slot>>,
    outer: Option<&'outer Names<'a, 'outer>>,
}

impl Names<'_, '_> {
    fn find(&self, name: &str) -> Result<Option<Slot>> {
        match (self.own.get(name), self.outer) {
            _ if name.is_empty() => Ok(None),
            (Some(slot), _) => Ok(*slot),
            (None, Some(outer)) => outer.find(name),
            (None, None) => bail!(Model, "nothing computes {name:?}"),
        }
    }
}

/// What the nodes of one function, or of the model itself, share.
#[derive(Clone, Copy)]
struct Context<'a> {
    opsets: &'a [proto::Opset],
    /// The attributes of the function's call.
    arguments: &'a [(String, Attribute)],
    depth: usize,
}

struct Resolver<'a> {
    functions: HashMap<(&'a str, &'a str, &'a str), &'a proto::Function>,
    model_opsets: &'a [proto::Opset],
    weights: Weights<'a>,
    /// The name of each.
    slots: Vec<&'a str>,
    nodes: usize,
    operators: BTreeMap<(&'a str, &'a str), usize>,
    lacking: BTreeSet<String>,
}

impl<'a> Resolver<'a> {
    /// Notes something unsupported and goes on, so that one error can list everything.
    fn tolerate<T>(&mut self, result: Result<T>) -> Result<Option<T>> {
        match result {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                self.lacking.insert(error.to_string());
                Ok(None)
            }
            other => other.map(Some),
        }
    }

    fn ports(&mut self, ports: impl Iterator<Item = Result<Port>>) -> Result<Vec<Port>> {
        ports.filter_map(|port| self.tolerate(port).transpose()).collect()
    }

    fn define(&mut self, names: &mut Names<'a, '_>, name: &'a str) -> Slot {
        names.own.insert(name, Some(self.slots.len()));
        self.slots.push(name);
        self.slots.len() - 1
    }

    fn block(&mut self, graph: &'a proto::Graph, outer: Option<&Names<'a, '_>>, context: Context) -> Result<Block> {
        let (mut block, mut names) = (Block::default(), Names { own: HashMap::new(), outer });
        block.inputs = fed_inputs(graph).map(|input| self.define(&mut names, &input.name)).collect();
        let mut constants: Vec<(&str, Result<Tensor>)> = Vec::new();
        constants.extend(graph.initializer.iter().map(|dense| (dense.name.as_str(), self.weights.dense(dense))));
        for sparse in &graph.sparse_initializer {
            constants.push((sparse.values.as_ref().map_or("", |values| &values.name), self.weights.sparse(sparse)));
        }
        for (name, tensor) in constants {
            let slot = self.define(&mut names, name);
            let tensor = self.tolerate(tensor).map_err(|error| error.within(format_args!("tensor {name:?}")))?;
            block.constants.extend(tensor.map(|tensor| (slot, tensor)));
        }
        let needed = order::needed(&graph.node, graph.output.iter().map(|output| output.name.as_str()));
        self.nodes(needed, &mut names, context, &mut block.nodes)?;
        for output in &graph.output {
            block.declared.push(ports::input(output).ok());
            let slot = names.find(&output.name).ok().flatten();
            block.outputs.push(slot.ok_or_else(|| error!(Model, "nothing computes the output {:?}", output.name))?);
        }
        Ok(block)
    }

    fn nodes(
        &mut self,
        messages: Vec<&'a proto::Node>,
        names: &mut Names<'a, '_>,
        context: Context,
        nodes: &mut Vec<Node>,
    ) -> Result<()> {
        self.nodes += messages.len();
        let bounded = context.depth <= DEEPEST && self.nodes <= MOST_NODES;
        ensure!(bounded, Model, "functions or subgraphs nest over {DEEPEST} deep, or make over {MOST_NODES} nodes");
        for message in messages {
            let name = Some(&message.name).filter(|name| !name.is_empty()).or(message.output.first());
            let origin: Arc<str> = [message.op_type.as_str(), " ", name.map_or("", String::as_str)].concat().into();
            let added = self.node(message, origin.clone(), names, context, nodes);
            added.map_err(|error| if context.depth == 0 { error.within(origin) } else { error })?;
        }
        Ok(())
    }

    fn node(
        &mut self,
        message: &'a proto::Node,
        origin: Arc<str>,
        names: &mut Names<'a, '_>,
        context: Context,
        nodes: &mut Vec<Node>,
    ) -> Result<()> {
        let (domain, name) = (domain(&message.domain), message.op_type.as_str());
        let inputs: Vec<Option<Slot>> = message.input.iter().map(|input| names.find(input)).collect::<Result<_>>()?;
        let mut attributes = self.attributes(&message.attribute, names, context)?;

        if let Some(&function) = self.functions.get(&(domain, name, message.overload.as_str())) {
            attributes.extend(self.attributes(&function.attribute_proto, names, context)?);
            let given = inputs.into_iter().chain(std::iter::repeat(None));
            let mut inner = Names { own: function.input.iter().map(String::as_str).zip(given).collect(), outer: None };
            let context = Context { opsets: &function.opset_import, arguments: &attributes, depth: context.depth + 1 };
            let needed = order::needed(&function.node, function.output.iter().map(String::as_str));
            let first_inner = self.slots.len();
            self.nodes(needed, &mut inner, context, nodes)?;
            for (outer, own) in message.output.iter().zip(&function.output) {
                let slot = inner.find(own)?;
                names.own.insert(outer, slot);
                if let Some(slot) = slot.filter(|&slot| slot >= first_inner && !outer.is_empty()) {
                    self.slots[slot] = outer;
                }
            }
            return Ok(());
        }

        *self.operators.entry((domain, name)).or_default() += 1;
        let outputs = message.output.iter().map(|output| (!output.is_empty()).then(|| self.define(names, output)));
        let outputs = outputs.collect();
        let mut opsets = context.opsets.iter().chain(self.model_opsets);
        let opset = opsets.find(|opset| self::domain(&opset.domain) == domain).map(|opset| opset.version);
        let is_known = opset.is_some() || !domain.is_empty() || self.model_opsets.is_empty();
        ensure!(is_known, Model, "the model names no version of the standard opset");
        let opset = opset.unwrap_or(1);
        self.lacking.extend(ops::lacking_attributes(domain, name, &attributes));
        match ops::find(domain, name) {
            Some(lowering) => nodes.push(Node { lowering, origin, opset, inputs, outputs, attributes }),
            None => drop(self.lacking.insert(format!("operator {}", full_name(domain, name)))),
        }
        Ok(())
    }

    fn attributes(
        &mut self,
        messages: &'a [proto::Attribute],
        names: &Names<'a, '_>,
        context: Context,
    ) -> Result<Vec<(String, Attribute)>> {
        let mut attributes = Vec::with_capacity(messages.len());
        for message in messages {
            let attribute = self.attribute(message, names, context);
            attributes.extend(self.tolerate(attribute)?.flatten().map(|attribute| (message.name.clone(), attribute)));
        }
        Ok(attributes)
    }

    fn attribute(
        &mut self,
        message: &'a proto::Attribute,
        names: &Names<'a, '_>,
        context: Context,
    ) -> Result<Option<Attribute>> {
        let text = |bytes: &prost::bytes::Bytes| String::from_utf8_lossy(bytes).into_owned();
        // Old files state no kind, and some writers leave out a value that is zero.
        Ok(Some(match message {
            _ if !message.ref_attr_name.is_empty() => {
                let argument = context.arguments.iter().find(|(name, _)| *name == message.ref_attr_name);
                return Ok(argument.map(|(_, value)| value.clone()));
            }
            proto::Attribute { t: Some(tensor), .. } => Attribute::Tensor(self.weights.dense(tensor)?),
            proto::Attribute { sparse_tensor: Some(tensor), .. } => Attribute::Tensor(self.weights.sparse(tensor)?),
            proto::Attribute { g: Some(graph), .. } => {
                let context = Context { depth: context.depth + 1, ..context };
                Attribute::Block(Arc::new(self.block(graph, Some(names), context)?))
            }
            proto::Attribute { kind: 1, .. } | proto::Attribute { kind: 0, f: Some(_), .. } => {
                Attribute::Floats(vec![message.f()])
            }
            proto::Attribute { kind: 2, .. } | proto::Attribute { kind: 0, i: Some(_), .. } => {
                Attribute::Ints(vec![message.i()])
            }
            proto::Attribute { kind: 3, .. } | proto::Attribute { kind: 0, s: Some(_), .. } => {
                Attribute::Texts(vec![message.s.as_ref().map(text).unwrap_or_default()])
            }
            _ if message.kind == 6 || !message.floats.is_empty() => Attribute::Floats(message.floats.clone()),
            _ if message.kind == 8 || !message.strings.is_empty() => {
                Attribute::Texts(message.strings.iter().map(text).collect())
            }
            _ => Attribute::Ints(message.ints.clone()),
        }))
    }
}
