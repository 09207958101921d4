//! From messages to a [`Block`]: numbers the names, inlines local functions, and collects all that Corten lacks.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use corten_ir::{ErrorKind, Port, Result, Tensor, bail, ensure, error, limits};

use super::attributes::{Attribute, Attributes};
use super::functions::Functions;
use super::model::{Block, Node, Slot};
use super::proto::{self, domain};
use super::tensors::Weights;
use super::{Onnx, metadata, ops, order, ports};

pub fn resolve(model: &proto::Model, graph: &proto::Graph, weights: Weights) -> Result<Onnx> {
    let mut resolver = Resolver {
        functions: Functions::of(model, graph)?,
        model_opsets: opsets(&model.opset_import),
        weights,
        slots: Vec::new(),
        operators: BTreeMap::new(),
        lacking: BTreeSet::new(),
    };
    let context = Context { opsets: &Opsets::new(), arguments: &Attributes::default(), depth: 0 };
    let main = resolver.block(graph, None, context)?;
    let inputs = resolver.ports(fed_inputs(graph).map(ports::declared))?;
    let outputs = resolver.ports(ports::outputs(graph))?;
    let is_random = resolver.operators.keys().any(|&(_, name)| ops::is_random(name));
    let operators = resolver.operators.into_iter().map(|((domain, name), count)| (full_name(domain, name), count));
    Ok(Onnx {
        main,
        names: resolver.slots.into_iter().map(Box::from).collect(),
        is_random,
        inputs,
        outputs,
        metadata: metadata::of(model, graph),
        operators: operators.collect(),
        lacking: Vec::from_iter(resolver.lacking),
    })
}

/// The version of each domain.
type Opsets<'a> = HashMap<&'a str, i64>;

/// Of several versions of one domain, the highest counts.
fn opsets(imports: &[proto::Opset]) -> Opsets<'_> {
    let mut opsets = Opsets::new();
    for import in imports {
        let version = opsets.entry(domain(&import.domain)).or_insert(import.version);
        *version = import.version.max(*version);
    }
    opsets
}

fn full_name(domain: &str, name: &str) -> String {
    if domain.is_empty() { name.to_owned() } else { format!("{domain}.{name}") }
}

/// Old exporters list the weights among the inputs.
fn fed_inputs(graph: &proto::Graph) -> impl Iterator<Item = &proto::ValueInfo> {
    let weights: HashSet<&str> = graph.weight_names().collect();
    graph.input.iter().filter(move |input| !weights.contains(input.name.as_str()))
}

/// The names that a graph can see. A function's omitted input has a name but no slot.
#[derive(Default)]
struct Names<'a, 'outer> {
    own: HashMap<&'a str, Option<Slot>>,
    outer: Option<&'outer Names<'a, 'outer>>,
}

impl<'a> Names<'a, '_> {
    fn bind(&mut self, name: &'a str, slot: Option<Slot>) -> Result<()> {
        ensure!(name.is_empty() || self.own.insert(name, slot).is_none(), Model, "{name:?} is defined twice");
        Ok(())
    }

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
    /// The function's own.
    opsets: &'a Opsets<'a>,
    /// The attributes of the function's call.
    arguments: &'a Attributes,
    depth: usize,
}

struct Resolver<'a> {
    functions: Functions<'a>,
    model_opsets: Opsets<'a>,
    weights: Weights<'a>,
    /// The name of each.
    slots: Vec<&'a str>,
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

    fn define(&mut self, names: &mut Names<'a, '_>, name: &'a str) -> Result<Slot> {
        names.bind(name, Some(self.slots.len()))?;
        self.slots.push(name);
        Ok(self.slots.len() - 1)
    }

    fn block(&mut self, graph: &'a proto::Graph, outer: Option<&Names<'a, '_>>, context: Context) -> Result<Block> {
        let (mut block, mut names) = (Block::default(), Names { own: HashMap::new(), outer });
        block.inputs = fed_inputs(graph).map(|input| self.define(&mut names, &input.name)).collect::<Result<_>>()?;
        let mut constants: Vec<(&str, Result<Tensor>)> = Vec::new();
        constants.extend(graph.initializer.iter().map(|dense| (dense.name.as_str(), self.weights.dense(dense))));
        for sparse in &graph.sparse_initializer {
            constants.push((sparse.values.as_ref().map_or("", |values| &values.name), self.weights.sparse(sparse)));
        }
        for (name, tensor) in constants {
            // Tools that merge models repeat their weights, and ONNX Runtime takes the last.
            names.own.remove(name);
            let slot = self.define(&mut names, name)?;
            let tensor = self.tolerate(tensor).map_err(|error| error.within(format_args!("tensor {name:?}")))?;
            block.constants.extend(tensor.map(|tensor| (slot, tensor)));
        }
        let needed = order::needed(&graph.node, graph.output.iter().map(|output| output.name.as_str()))?;
        self.nodes(needed, &mut names, context, &mut block.nodes)?;
        for output in &graph.output {
            block.declared.push(ports::declared(output).ok());
            let slot = names.find(&output.name).ok().flatten();
            block.outputs.push(slot.ok_or_else(|| error!(Model, "nothing computes the output {:?}", output.name))?);
        }
        // A function may hand a subgraph on, wrapped in another, so this can exceed the depth of the calls.
        let attributes = block.nodes.iter().flat_map(|node| node.attributes.iter());
        let depths = attributes.map(|(_, own)| if let Attribute::Block(inner) = own { inner.depth + 1 } else { 0 });
        block.depth = depths.max().unwrap_or(0);
        limits::NESTING.check(block.depth).map(|()| block)
    }

    fn nodes(
        &mut self,
        messages: Vec<&'a proto::Node>,
        names: &mut Names<'a, '_>,
        context: Context,
        nodes: &mut Vec<Node>,
    ) -> Result<()> {
        limits::NESTING.check(context.depth)?;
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
        if let Some(function) = self.functions.called_by(message) {
            return self.inline(message, function, inputs, names, context, nodes);
        }
        let attributes = self.attributes(message.attribute.iter(), names, context)?;
        *self.operators.entry((domain, name)).or_default() += 1;
        let outputs = message.output.iter().map(|output| (!output.is_empty()).then(|| self.define(names, output)));
        let outputs = outputs.map(Option::transpose).collect::<Result<_>>()?;
        let opset = context.opsets.get(domain).or(self.model_opsets.get(domain)).copied();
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

    fn inline(
        &mut self,
        call: &'a proto::Node,
        function: &'a proto::Function,
        inputs: Vec<Option<Slot>>,
        names: &mut Names<'a, '_>,
        context: Context,
        nodes: &mut Vec<Node>,
    ) -> Result<()> {
        let (takes, gives) = (function.input.len(), function.output.len());
        let fits =
            inputs.iter().skip(takes).all(Option::is_none) && call.output.iter().skip(gives).all(String::is_empty);
        ensure!(fits, Model, "the function {} has only {takes} inputs and {gives} outputs", function.name);
        let arguments = &self.attributes(call.attribute.iter().chain(&function.attribute_proto), names, context)?;
        let context = Context { opsets: &opsets(&function.opset_import), arguments, depth: context.depth + 1 };
        let given = inputs.into_iter().chain(std::iter::repeat(None));
        let mut inner = Names { own: function.input.iter().map(String::as_str).zip(given).collect(), outer: None };
        let needed = order::needed(&function.node, function.output.iter().map(String::as_str))?;
        let first_inner = self.slots.len();
        self.nodes(needed, &mut inner, context, nodes)?;
        for (outer, own) in call.output.iter().zip(&function.output) {
            let slot = inner.find(own)?;
            names.bind(outer, slot)?;
            if let Some(slot) = slot.filter(|&slot| slot >= first_inner && !outer.is_empty()) {
                self.slots[slot] = outer;
            }
        }
        Ok(())
    }

    fn attributes(
        &mut self,
        messages: impl Iterator<Item = &'a proto::Attribute>,
        names: &Names<'a, '_>,
        context: Context,
    ) -> Result<Attributes> {
        let mut attributes = Vec::new();
        for message in messages {
            let attribute = if !message.ref_attr_name.is_empty() {
                context.arguments.find(&message.ref_attr_name).map(|(_, argument)| argument.clone())
            } else if let Some(graph) = &message.g {
                let context = Context { depth: context.depth + 1, ..context };
                Some(Attribute::Block(Arc::new(self.block(graph, Some(names), context)?)))
            } else {
                let plain = Attribute::plain(message, &mut self.weights);
                self.tolerate(plain)?
            };
            attributes.extend(attribute.map(|attribute| (message.name.clone(), attribute)));
        }
        Ok(Attributes::new(attributes))
    }
}
