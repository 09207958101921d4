//! Part of a graph that a running TFLite interpreter holds, for a delegate to run. Tensors go by TFLite's indices.

use std::collections::HashMap;
use std::sync::Arc;

use corten_ir::{Extent, Graph, Port, Result, Source, Type, Value, dims, ensure, error};

pub use super::model::Quantization;
use super::model::{Entry, Model, Node, Spec, Subgraph};
use super::scope::{self, Scope};
pub use super::sparse::{Level, Sparsity};
pub use super::tensors::Description;
use super::{ops, params};
use crate::flatbuffer::Options;

#[derive(Clone)]
pub struct LiveNode<'a> {
    pub code: i32,
    pub custom_name: String,
    /// An input that is left out is -1.
    pub inputs: &'a [i32],
    pub outputs: &'a [i32],
    /// The first [`params_len`] bytes of a builtin operator's C struct.
    pub params: &'a [u8],
    pub custom_options: &'a [u8],
}

/// How many bytes of a builtin operator's C struct are needed. TFLite 2.14 has them all.
pub fn params_len(code: i32) -> usize {
    ops::find(code, "").map_or(0, params::len)
}

/// A file's number for the element type that an interpreter numbers `live`.
pub fn type_code(live: i32) -> Result<i8> {
    const CODES: [i8; 23] = [0, 2, 3, 4, 5, 6, 7, 8, 9, 1, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22];
    let code = usize::try_from(live - 1).ok().and_then(|position| CODES.get(position));
    code.copied().ok_or_else(|| error!(Unsupported, "element type {live} is not supported"))
}

/// An interpreter's tensor that a partition reads or writes in each call.
#[derive(Clone, Copy)]
pub struct Edge {
    pub index: i32,
    /// The partition sees it with a last axis of two, which the interpreter does not.
    pub is_complex: bool,
    pub is_variable: bool,
}

/// Some nodes, as a model. The interpreter keeps the variables, so they are its last inputs and its last outputs.
#[derive(Clone)]
pub struct Partition {
    model: Arc<Model>,
    entry: Entry,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    pub reads: Vec<Edge>,
    pub writes: Vec<Edge>,
}

/// The tensors that a partition has met so far.
struct Tensors<'a> {
    describe: &'a dyn Fn(i32) -> Result<Description>,
    positions: HashMap<i32, usize>,
    indices: Vec<i32>,
    specs: Vec<Spec>,
    variables: Vec<usize>,
}

impl Tensors<'_> {
    fn position(&mut self, index: i32) -> Result<usize> {
        if let Some(&position) = self.positions.get(&index) {
            return Ok(position);
        }
        let (description, position) = ((self.describe)(index)?, self.specs.len());
        let (is_packed, is_variable) = (description.is_packed(), description.is_variable);
        let mut spec = description.into_spec()?;
        ensure!(!is_packed || spec.contents.is_some(), Unsupported, "only constants may be narrower than a byte");
        if is_variable {
            spec.variable = Some(self.variables.len());
            self.variables.push(position);
        }
        self.positions.insert(index, position);
        self.indices.push(index);
        self.specs.push(spec);
        Ok(position)
    }

    fn node(&mut self, node: &LiveNode) -> Result<Node> {
        let operator =
            ops::find(node.code, &node.custom_name).map_err(|name| error!(Unsupported, "Corten lacks {name}"))?;
        ensure!(!ops::reaches_other_subgraphs(operator), Unsupported, "{} stays with the interpreter", operator.name);
        let mut parts = || {
            let options = match node.code {
                ops::CUSTOM => Options::of_custom(node.custom_options, operator.fields)?,
                _ => params::read(operator, node.params)?,
            };
            let inputs = node.inputs.iter().map(|&index| (index != -1).then(|| self.position(index)).transpose());
            let inputs = inputs.collect::<Result<_>>()?;
            let outputs: Vec<usize> = node.outputs.iter().map(|&index| self.position(index)).collect::<Result<_>>()?;
            let is_variable = |&position: &usize| self.specs[position].variable.is_some();
            ensure!(!outputs.iter().any(is_variable), Unsupported, "its result is a variable");
            Ok(Node::new(operator, inputs, outputs, options, &self.specs))
        };
        parts().map_err(|error: corten_ir::Error| error.within(operator.name))
    }

    fn edges(&self, positions: &[usize]) -> (Vec<Edge>, Vec<Port>) {
        let edge = |&position: &usize| {
            let (index, spec) = (self.indices[position], &self.specs[position]);
            let edge = Edge { index, is_complex: spec.is_complex, is_variable: spec.variable.is_some() };
            (edge, Port::new(format!("{}#{index}", spec.name), spec.dtype, None))
        };
        positions.iter().chain(&self.variables).map(edge).unzip()
    }
}

impl Partition {
    /// `nodes` are in the order in which they run, and `results` are those of their outputs that others read.
    pub fn new(nodes: &[LiveNode], results: &[i32], describe: &dyn Fn(i32) -> Result<Description>) -> Result<Self> {
        let mut tensors = Tensors {
            describe,
            positions: HashMap::new(),
            indices: Vec::new(),
            specs: Vec::new(),
            variables: Vec::new(),
        };
        let nodes: Vec<Node> = nodes.iter().map(|node| tensors.node(node)).collect::<Result<_>>()?;
        let wanted: Vec<usize> = results.iter().map(|&index| tensors.position(index)).collect::<Result<_>>()?;
        let mut is_given =
            Vec::from_iter(tensors.specs.iter().map(|spec| spec.contents.is_none() && spec.variable.is_none()));
        nodes.iter().flat_map(|node| &node.outputs).for_each(|&position| is_given[position] = false);
        let given = Vec::from_iter((0..is_given.len()).filter(|&position| is_given[position]));

        let ((reads, inputs), (writes, outputs)) = (tensors.edges(&given), tensors.edges(&wanted));
        let unnamed = |positions: &[usize]| positions.iter().map(|&position| (String::new(), position)).collect();
        let entry = Entry { subgraph: 0, inputs: unnamed(&given), outputs: unnamed(&wanted) };
        let state = inputs[given.len()..].to_vec();
        let subgraphs = vec![Subgraph { tensors: tensors.specs, inputs: given, outputs: wanted, nodes }];
        let model = Arc::new(Model {
            subgraphs,
            signatures: Vec::new(),
            state,
            metadata: Vec::new(),
            lacking: Default::default(),
        });
        Ok(Self { model, entry, inputs, outputs, reads, writes })
    }

    /// The outputs' shapes, given the inputs'. It fails with `NeedsData` if they depend on more.
    pub fn output_shapes(&self, shapes: &[Vec<usize>]) -> Result<Vec<Vec<usize>>> {
        let mut graph = Graph::default();
        let types = self.inputs.iter().zip(shapes).map(|(port, shape)| Type::new(port.dtype, dims(shape)));
        let inputs = Vec::from_iter(types.enumerate().map(|(number, ty)| graph.input(number, ty)));
        let outputs = self.lower(&mut graph, &inputs)?;
        outputs
            .iter()
            .map(|&output| graph.fixed_shape(output).ok_or_else(|| error!(NeedsData, "a size is open")))
            .collect()
    }

    /// Declares that the inputs have these shapes, and no others.
    pub fn fix_inputs(&mut self, shapes: &[Vec<usize>]) {
        for (port, shape) in self.inputs.iter_mut().zip(shapes) {
            port.shape = Some(shape.iter().copied().map(Extent::Fixed).collect());
        }
    }

    /// Opens the axes in which these shapes differ from those declared, and tells whether there were any.
    pub fn open_inputs(&mut self, shapes: &[Vec<usize>]) -> bool {
        let before = self.inputs.clone();
        for (port, shape) in self.inputs.iter_mut().zip(shapes) {
            port.shape.take_if(|extents| extents.len() != shape.len());
            let axes = port.shape.iter_mut().flatten().zip(shape);
            axes.filter(|(extent, size)| **extent != Extent::Fixed(**size))
                .for_each(|(extent, _)| *extent = Extent::Unknown);
        }
        self.inputs != before
    }
}

impl Source for Partition {
    fn format(&self) -> &'static str {
        "TFLite"
    }

    fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    fn metadata(&self) -> Vec<(String, String)> {
        Vec::new()
    }

    fn operators(&self) -> Vec<(String, usize)> {
        self.model.operators()
    }

    fn lower(&self, graph: &mut Graph, inputs: &[Value]) -> Result<Vec<Value>> {
        let (inputs, variables) = inputs.split_at(self.entry.inputs.len());
        let variables = variables.iter().map(|&value| scope::pinned(graph, value).map(Some));
        let scope = Scope::new(&self.model, variables.collect::<Result<_>>()?);
        let outputs = scope.enter(graph, &self.entry, inputs)?;
        Ok(outputs.into_iter().chain(scope.into_state().into_iter().flatten()).collect())
    }
}
