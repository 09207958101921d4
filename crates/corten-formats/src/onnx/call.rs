//! What an operator's lowering is given.

use std::cell::Cell;

use corten_ir::{DType, Dim, Formula, Graph, Result, Tensor, Value, bail, dims, error, limits};

use super::attributes::Attribute;
use super::model::{Block, Node};
use super::scope::Scope;
use super::tensors;
use crate::layers::shapes;

/// What a name holds.
pub type Item = corten_ir::Item<Value>;

/// One node's inputs and attributes.
pub struct Call<'a> {
    node: &'a Node,
    scope: &'a Scope,
    /// An attribute that was asked for as another type than it has.
    mistyped: Cell<Option<&'a str>>,
}

impl<'a> Call<'a> {
    pub(super) fn lower(graph: &mut Graph, node: &'a Node, scope: &'a Scope) -> Result<Vec<Item>> {
        let call = Self { node, scope, mistyped: Cell::new(None) };
        let results = (node.lowering)(graph, &call);
        // Its default was used in its place, so neither a result nor another error means anything.
        call.mistyped.get().map_or(results, |name| bail!(Model, "the attribute {name} has the wrong type"))
    }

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
        self.scope.seed()
    }

    /// The inputs from `first` on, whatever they hold.
    pub fn items(&self, first: usize) -> Vec<Item> {
        (first..self.node.inputs.len()).map(|number| self.item(number)).collect()
    }

    pub fn item(&self, number: usize) -> Item {
        self.node.inputs.get(number).copied().flatten().map_or(Item::Absent, |slot| self.scope.get(slot))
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

    fn attribute<T>(&self, name: &str, read: fn(&'a Attribute) -> Option<T>) -> Option<T> {
        let (name, attribute) = self.node.attributes.find(name)?;
        let value = read(attribute);
        if value.is_none() && attribute.count() > 0 {
            self.mistyped.set(Some(name));
        }
        value
    }

    pub fn ints(&self, name: &str) -> Option<&[i64]> {
        self.attribute(name, |own| if let Attribute::Ints(values) = own { Some(&**values) } else { None })
    }

    pub fn floats(&self, name: &str) -> Option<&[f32]> {
        self.attribute(name, |own| if let Attribute::Floats(values) = own { Some(&**values) } else { None })
    }

    pub fn texts(&self, name: &str) -> Option<&[String]> {
        self.attribute(name, |own| if let Attribute::Texts(values) = own { Some(&**values) } else { None })
    }

    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.attribute(name, |own| if let Attribute::Tensor(tensor) = own { Some(tensor) } else { None })
    }

    pub fn int(&self, name: &str) -> Option<i64> {
        self.ints(name)?.first().copied()
    }

    /// Python's `alpha=1` is written as an integer.
    pub fn float(&self, name: &str) -> Option<f64> {
        self.attribute(name, |own| match own {
            Attribute::Floats(values) => values.first().map(|&value| value.into()),
            Attribute::Ints(values) => values.first().map(|&value| value as f64),
            _ => None,
        })
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.texts(name)?.first().map(String::as_str)
    }

    /// For an attribute that is one of two words: whether it is `other`, and not the `default`.
    pub fn is_other(&self, name: &str, [default, other]: [&str; 2]) -> Result<bool> {
        match self.text(name).unwrap_or(default) {
            word if word == default || word == other => Ok(word == other),
            word => bail!(Model, "there is no {name} {word:?}"),
        }
    }

    /// An integer attribute that is off unless it is given.
    pub fn flag(&self, name: &str) -> bool {
        self.int(name).is_some_and(|value| value != 0)
    }

    /// An attribute that has no default, read by `read`, which is a method such as [`Self::int`].
    pub fn required<'s, T>(&'s self, name: &str, read: fn(&'s Self, &str) -> Option<T>) -> Result<T> {
        read(self, name).ok_or_else(|| error!(Model, "the attribute {name} is missing"))
    }

    pub fn dtype(&self, name: &str) -> Result<Option<DType>> {
        self.int(name).filter(|&code| code != 0).map(tensors::dtype).transpose()
    }

    /// The axis that the attribute `axis` names.
    pub fn axis(&self, default: i64, rank: usize) -> Result<usize> {
        shapes::axis(self.int("axis").unwrap_or(default), rank)
    }

    /// The integers that an optional input holds.
    pub fn optional_sizes(&self, graph: &mut Graph, number: usize) -> Result<Option<Vec<Dim>>> {
        self.optional(number).map(|input| graph.read_sizes(input)).transpose()
    }

    /// Integers that old opsets give as the attribute `name`, and newer ones as an input.
    pub fn sizes(&self, graph: &mut Graph, name: &str, number: usize) -> Result<Option<Vec<Dim>>> {
        Ok(self.optional_sizes(graph, number)?.or_else(|| self.ints(name).map(dims)))
    }

    /// As [`Self::sizes`], for integers on which the plan's structure depends.
    pub fn pinned(&self, graph: &mut Graph, name: &str, number: usize) -> Result<Option<Vec<i64>>> {
        Ok(self.sizes(graph, name, number)?.map(|sizes| sizes.iter().map(|size| graph.guards.pin(size)).collect()))
    }

    /// The axes that the attribute `axes`, or else an input, names.
    pub fn axes(&self, graph: &mut Graph, number: usize, rank: usize) -> Result<Option<Vec<usize>>> {
        let indices = self.pinned(graph, "axes", number)?;
        limits::RANK.check(indices.as_ref().map_or(0, Vec::len))?;
        indices.map(|indices| indices.into_iter().map(|index| shapes::axis(index, rank)).collect()).transpose()
    }

    pub fn block(&self, name: &str) -> Option<&Block> {
        self.attribute(name, |own| if let Attribute::Block(block) = own { Some(&**block) } else { None })
    }

    /// Lowers the subgraph in the attribute `name`.
    pub fn run(&self, graph: &mut Graph, name: &str, inputs: Vec<Item>) -> Result<Vec<Item>> {
        self.scope.run(graph, self.required(name, Self::block)?, inputs)
    }
}
