//! What an operator's lowering is given and gives back.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use corten_ir::{DType, Dim, Formula, Graph, Result, Tensor, Value, bail, dims, ensure, error};

use super::model::{Attribute, Block, Node};
use super::tensors;
use crate::layers::shapes;

/// What a name holds.
pub type Item = corten_ir::Item<Value>;

/// Loops are unrolled, so one that never ends must be stopped.
const MOST_LOWERED: usize = 1 << 20;

/// The state of one lowering.
pub struct Scope {
    slots: RefCell<Vec<Item>>,
    names: Arc<[Box<str>]>,
    /// See [`Source::is_random`](corten_ir::Source::is_random).
    seed: Option<Value>,
    /// How many nodes and subgraphs have been lowered.
    lowered: Cell<usize>,
}

impl Scope {
    pub fn new(names: Arc<[Box<str>]>, seed: Option<Value>) -> Self {
        Self { slots: RefCell::new(vec![Item::Absent; names.len()]), names, seed, lowered: Cell::new(0) }
    }

    /// Lowers a graph on `inputs`, and returns its outputs.
    pub fn run(&self, graph: &mut Graph, block: &Block, inputs: Vec<Item>) -> Result<Vec<Item>> {
        let (expected, given) = (block.inputs.len(), inputs.len());
        ensure!(expected == given, Model, "its subgraph takes {expected} inputs, but is given {given}");
        self.lowered.update(|lowered| lowered + 1 + block.nodes.len());
        ensure!(
            self.lowered.get() <= MOST_LOWERED,
            Unsupported,
            "the model runs over {MOST_LOWERED} operators in one call"
        );
        let constants =
            block.constants.iter().map(|(slot, tensor)| (slot, Item::Tensor(graph.constant(tensor.clone()))));
        block.inputs.iter().zip(inputs).chain(constants).for_each(|(&slot, item)| self.slots.borrow_mut()[slot] = item);
        let outer = graph.origin.take();
        for node in &block.nodes {
            graph.origin = Some(node.origin.clone());
            self.lower(graph, node).map_err(|error| error.within(&node.origin))?;
        }
        graph.origin = outer;
        Ok(block.outputs.iter().map(|&slot| self.slots.borrow()[slot].clone()).collect())
    }

    fn lower(&self, graph: &mut Graph, node: &Node) -> Result<()> {
        let mut results = (node.lowering)(graph, &Call { node, scope: self })?.into_iter();
        for (number, slot) in node.outputs.iter().enumerate() {
            match (slot, results.next()) {
                (Some(slot), Some(result)) => {
                    if let Item::Tensor(value) = result {
                        graph.name(&self.names[*slot], value);
                    }
                    self.slots.borrow_mut()[*slot] = result;
                }
                (Some(_), None) => bail!(Unsupported, "its output {number} is not supported"),
                (None, _) => {}
            }
        }
        Ok(())
    }
}

/// One node's inputs and attributes.
pub struct Call<'a> {
    node: &'a Node,
    scope: &'a Scope,
}

impl Call<'_> {
    /// The version of the operator's domain that the model asks for.
    pub fn opset(&self) -> i64 {
        self.node.opset
    }

    pub fn output_count(&self) -> usize {
        self.node.outputs.len()
    }

    /// Whether the model uses the output with this number.
    pub fn wants(&self, number: usize) -> bool {
        self.node.outputs.get(number).is_some_and(Option::is_some)
    }

    /// The call's seed, and a number that tells this use of it from the others.
    pub fn seed(&self) -> Result<(Value, usize)> {
        self.scope.lowered.update(|lowered| lowered + 1);
        Ok((self.scope.seed.ok_or_else(|| error!(Model, "there is no seed"))?, self.scope.lowered.get()))
    }

    /// The inputs from `first` on, whatever they hold.
    pub fn items(&self, first: usize) -> Vec<Item> {
        (first..self.node.inputs.len()).map(|number| self.item(number)).collect()
    }

    pub fn item(&self, number: usize) -> Item {
        self.node
            .inputs
            .get(number)
            .copied()
            .flatten()
            .map_or(Item::Absent, |slot| self.scope.slots.borrow()[slot].clone())
    }

    pub fn input(&self, number: usize) -> Result<Value> {
        self.item(number).into_tensor().map_err(|error| error.within(format_args!("input {number}")))
    }

    /// The first `N` inputs.
    pub fn inputs<const N: usize>(&self) -> Result<[Value; N]> {
        let mut values = [self.input(0)?; N];
        for (number, value) in values.iter_mut().enumerate().skip(1) {
            *value = self.input(number)?;
        }
        Ok(values)
    }

    /// Every input, of which there is at least one.
    pub fn variadic(&self) -> Result<Vec<Value>> {
        (0..self.node.inputs.len().max(1)).map(|number| self.input(number)).collect()
    }

    pub fn optional(&self, number: usize) -> Option<Value> {
        if let Item::Tensor(value) = self.item(number) { Some(value) } else { None }
    }

    /// An optional input, or a number in its place.
    pub fn input_or(&self, number: usize, default: f64) -> Formula {
        self.optional(number).map_or(default.into(), Formula::from)
    }

    fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.node.attributes.iter().find_map(|(own, attribute)| (own == name).then_some(attribute))
    }

    pub fn ints(&self, name: &str) -> Option<&[i64]> {
        if let Attribute::Ints(values) = self.attribute(name)? { Some(values) } else { None }
    }

    pub fn floats(&self, name: &str) -> Option<&[f32]> {
        if let Attribute::Floats(values) = self.attribute(name)? { Some(values) } else { None }
    }

    pub fn texts(&self, name: &str) -> Option<&[String]> {
        if let Attribute::Texts(values) = self.attribute(name)? { Some(values) } else { None }
    }

    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        if let Attribute::Tensor(tensor) = self.attribute(name)? { Some(tensor) } else { None }
    }

    pub fn int(&self, name: &str) -> Option<i64> {
        self.ints(name)?.first().copied()
    }

    pub fn float(&self, name: &str) -> Option<f64> {
        self.floats(name)?.first().copied().map(f64::from)
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.texts(name)?.first().map(String::as_str)
    }

    /// An integer attribute that is off unless it is given.
    pub fn flag(&self, name: &str) -> bool {
        self.int(name).is_some_and(|value| value != 0)
    }

    /// An attribute that has no default, read by `read`, which is a method such as [`Self::int`].
    pub fn required<'a, T>(&'a self, name: &str, read: fn(&'a Self, &str) -> Option<T>) -> Result<T> {
        read(self, name).ok_or_else(|| error!(Model, "the attribute {name} is missing"))
    }

    pub fn dtype(&self, name: &str) -> Result<Option<DType>> {
        self.int(name).filter(|&code| code != 0).map(tensors::dtype).transpose()
    }

    /// The axis that the attribute `axis` names.
    pub fn axis(&self, default: i64, rank: usize) -> Result<usize> {
        shapes::axis(self.int("axis").unwrap_or(default), rank)
    }

    /// Integers that old opsets give as the attribute `name`, and newer ones as an input.
    pub fn sizes(&self, graph: &mut Graph, name: &str, number: usize) -> Result<Option<Vec<Dim>>> {
        match self.optional(number) {
            Some(input) => graph.read_sizes(input).map(Some),
            None => Ok(self.ints(name).map(dims)),
        }
    }

    /// As [`Self::sizes`], for integers on which the plan's structure depends.
    pub fn pinned(&self, graph: &mut Graph, name: &str, number: usize) -> Result<Option<Vec<i64>>> {
        Ok(self.sizes(graph, name, number)?.map(|sizes| sizes.iter().map(|size| graph.guards.pin(size)).collect()))
    }

    /// The axes that the attribute `axes`, or else an input, names.
    pub fn axes(&self, graph: &mut Graph, number: usize, rank: usize) -> Result<Option<Vec<usize>>> {
        let indices = self.pinned(graph, "axes", number)?;
        indices.map(|indices| indices.into_iter().map(|index| shapes::axis(index, rank)).collect()).transpose()
    }

    pub fn block(&self, name: &str) -> Option<&Block> {
        if let Attribute::Block(block) = self.attribute(name)? { Some(block) } else { None }
    }

    /// Lowers the subgraph in the attribute `name`.
    pub fn run(&self, graph: &mut Graph, name: &str, inputs: Vec<Item>) -> Result<Vec<Item>> {
        self.scope.run(graph, self.required(name, Self::block)?, inputs)
    }
}
