//! One use of an operator, as its lowering sees it. An argument may be a tensor in one file and an attribute in another.

use corten_ir::{DType, Dim, Formula, Graph, Math, Result, Scalar, Value, bail, ensure, error};

use super::program::{self, Attribute, Node, Slot};
use super::scope::Scope;
use crate::layers::shapes;

pub struct Call<'a> {
    pub node: &'a Node,
    pub scope: &'a Scope,
}

impl Call<'_> {
    pub fn slots(&self, name: &str) -> impl Iterator<Item = Slot> {
        self.node.operands.iter().filter(move |(own, _)| *own == name).map(|&(_, slot)| slot)
    }

    pub fn list(&self, name: &str) -> Result<Vec<Value>> {
        self.scope.get(self.slots(name))
    }

    pub fn optional(&self, name: &str) -> Result<Option<Value>> {
        self.list(name).map(|list| list.first().copied())
    }

    pub fn input(&self, name: &str) -> Result<Value> {
        self.optional(name)?.ok_or_else(|| error!(Model, "its operand {name} is missing"))
    }

    /// The first operand.
    pub fn x(&self) -> Result<Value> {
        self.input("X")
    }

    pub fn numbers(&self, name: &str) -> &[Scalar] {
        if let Some(Attribute::Numbers(numbers)) = self.node.attributes.get(name) { numbers } else { &[] }
    }

    pub fn float(&self, name: &str, default: f64) -> f64 {
        self.numbers(name).first().map_or(default, |number| number.float())
    }

    pub fn flag(&self, name: &str) -> bool {
        self.float(name, 0.0) != 0.0
    }

    pub fn text(&self, name: &str) -> &str {
        if let Some(Attribute::Text(text)) = self.node.attributes.get(name) { text } else { "" }
    }

    /// `None` if the file leaves the type to the operator.
    pub fn dtype(&self) -> Result<Option<DType>> {
        match (self.text("dtype"), self.float("dtype", -1.0) as i64) {
            ("", -1) => Ok(None),
            ("", code) => program::dtype(code).map(Some),
            (name, _) if name.starts_with("Undefined") => Ok(None),
            (name, _) => DType::from_name(name).map(Some).ok_or_else(|| error!(Unsupported, "element type {name}")),
        }
    }

    pub fn is_channels_last(&self) -> bool {
        matches!(self.text("data_format"), "NLC" | "NWC" | "NHWC" | "NDHWC")
    }

    /// One number of type `dtype`.
    pub fn number(&self, graph: &mut Graph, name: &str, dtype: DType, default: f64) -> Result<Formula> {
        Ok(match self.optional(name)? {
            Some(tensor) => graph.reshape(tensor, &[])?.to(dtype),
            None => Formula::from(self.numbers(name).first().copied().unwrap_or(default.into())).to(dtype),
        })
    }

    /// Integers that may follow the call's sizes or its data.
    pub fn sizes(&self, graph: &mut Graph, name: &str) -> Result<Vec<Dim>> {
        let tensors = self.list(name)?;
        if tensors.is_empty() {
            return Ok(self.numbers(name).iter().map(|number| Dim::fixed(number.int() as i64)).collect());
        }
        let read = |tensor| graph.cast(tensor, DType::I64).and_then(|integers| graph.read_sizes(integers));
        Ok(tensors.into_iter().map(read).collect::<Result<Vec<_>>>()?.concat())
    }

    pub fn ints(&self, graph: &mut Graph, name: &str) -> Result<Vec<i64>> {
        Ok(self.sizes(graph, name)?.iter().map(|size| graph.guards.pin(size)).collect())
    }

    pub fn int(&self, graph: &mut Graph, name: &str, default: i64) -> Result<i64> {
        Ok(self.ints(graph, name)?.first().copied().unwrap_or(default))
    }

    /// Integers that must be above zero.
    pub fn counts(&self, graph: &mut Graph, name: &str) -> Result<Vec<usize>> {
        let ints = self.ints(graph, name)?;
        ensure!(ints.iter().all(|int| (1..1 << 30).contains(int)), Model, "{name} {ints:?} is out of range");
        Ok(ints.into_iter().map(|int| int as usize).collect())
    }

    pub fn count(&self, graph: &mut Graph, name: &str) -> Result<usize> {
        let [count] = self.counts(graph, name)?[..] else { bail!(Model, "{name} is not one number") };
        Ok(count)
    }

    pub fn axes(&self, graph: &mut Graph, name: &str, rank: usize) -> Result<Vec<usize>> {
        self.ints(graph, name)?.into_iter().map(|index| shapes::axis(index, rank)).collect()
    }

    pub fn axis(&self, graph: &mut Graph, default: i64, rank: usize) -> Result<usize> {
        shapes::axis(self.int(graph, "axis", default)?, rank)
    }
}
