//! Lowers subgraphs node by node, and keeps track of the variables.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use corten_ir::{Dim, Graph, Result, Value, bail, dims, ensure, error, limits};

use super::call::Call;
use super::model::{Entry, Model, Node, Spec, Subgraph};
use super::{ops, quantized};
use crate::lowering::TENSORS_PER_OPERATOR;

/// What one run of a subgraph has computed, by the tensors' positions.
type Values = HashMap<usize, Value>;

/// The state of one lowering.
pub struct Scope<'a> {
    model: &'a Model,
    /// `None` for a variable that has not been set since the model was loaded or reset.
    variables: RefCell<Vec<Option<Value>>>,
    lowered: Cell<usize>,
    depth: Cell<usize>,
}

/// `value` with sizes that are the same in every call.
pub fn pinned(graph: &mut Graph, value: Value) -> Result<Value> {
    let shape: Vec<i64> = graph.shape(value).iter().map(|size| graph.guards.pin(size)).collect();
    graph.reshape(value, &dims(&shape))
}

impl<'a> Scope<'a> {
    pub fn new(model: &'a Model, variables: Vec<Option<Value>>) -> Self {
        Self { model, variables: RefCell::new(variables), lowered: Cell::new(0), depth: Cell::new(0) }
    }

    pub fn into_state(self) -> Vec<Option<Value>> {
        self.variables.into_inner()
    }

    pub fn enter(&self, graph: &mut Graph, entry: &Entry, inputs: &[Value]) -> Result<Vec<Value>> {
        let [given, wanted] =
            [&entry.inputs, &entry.outputs].map(|named| Vec::from_iter(named.iter().map(|(_, at)| *at)));
        self.lower(graph, &self.model.subgraphs[entry.subgraph], (&given, inputs), &wanted)
    }

    /// Lowers the subgraph with this number on `inputs`, and returns its outputs.
    pub fn run(&self, graph: &mut Graph, number: i64, inputs: &[Value]) -> Result<Vec<Value>> {
        let subgraph = self.model.subgraphs.get(number as usize);
        let subgraph = subgraph.ok_or_else(|| error!(Model, "there is no subgraph {number}"))?;
        let (expected, given) = (subgraph.inputs.len(), inputs.len());
        ensure!(expected == given, Model, "its subgraph takes {expected} inputs, but is given {given}");
        limits::NESTING.check(self.depth.get() + 1)?;
        self.depth.update(|depth| depth + 1);
        let outputs = self.lower(graph, subgraph, (&subgraph.inputs, inputs), &subgraph.outputs);
        self.depth.update(|depth| depth - 1);
        outputs
    }

    fn lower(
        &self,
        graph: &mut Graph,
        subgraph: &Subgraph,
        (given, inputs): (&[usize], &[Value]),
        wanted: &[usize],
    ) -> Result<Vec<Value>> {
        self.count(given.len() + wanted.len())?;
        let mut values = HashMap::from_iter(given.iter().copied().zip(inputs.iter().copied()));
        let outer = graph.origin.take();
        for node in &subgraph.nodes {
            graph.origin = Some(node.origin.clone());
            self.lower_node(graph, node, &subgraph.tensors, &mut values).map_err(|error| error.within(&node.origin))?;
        }
        graph.origin = outer;
        wanted.iter().map(|&position| self.read(graph, &subgraph.tensors, position, &mut values)).collect()
    }

    /// Counts an operator or a call. Loops are unrolled, so one that never ends must be stopped.
    fn count(&self, tensors: usize) -> Result<()> {
        self.lowered.update(|lowered| lowered + 1 + tensors / TENSORS_PER_OPERATOR);
        corten_host::tick()?;
        limits::OPERATORS.check(self.lowered.get())
    }

    fn lower_node(&self, graph: &mut Graph, node: &Node, specs: &[Spec], values: &mut Values) -> Result<()> {
        self.count(node.inputs.len() + node.outputs.len())?;
        ops::check(node, specs)?;
        let read = |input: &Option<usize>| input.map(|at| self.read(graph, specs, at, values)).transpose();
        let inputs = node.inputs.iter().map(read).collect::<Result<_>>()?;
        let results =
            (node.operator.lowering)(graph, &Call { options: &node.options, scope: self, node, specs, inputs })?;
        ensure!(
            results.len() >= node.outputs.len(),
            Model,
            "it has {} outputs, not {}",
            results.len(),
            node.outputs.len()
        );
        for (&position, result) in node.outputs.iter().zip(results) {
            let (spec, stored) = (&specs[position], quantized::store(graph, result, &specs[position])?);
            graph.name(if spec.name.is_empty() { node.operator.name } else { &spec.name }, stored);
            values.insert(position, stored);
        }
        Ok(())
    }

    fn read(&self, graph: &mut Graph, specs: &[Spec], position: usize, values: &mut Values) -> Result<Value> {
        let spec = &specs[position];
        match (values.get(&position).copied().or_else(|| self.variable(spec.variable?)), &spec.contents) {
            (Some(value), _) => Ok(value),
            (None, Some(tensor)) if spec.variable.is_some() => Ok(graph.constant(tensor.clone())),
            (None, Some(tensor)) => Ok(*values.entry(position).or_insert(graph.constant(tensor.clone()))),
            (None, None) if spec.variable.is_some() => {
                let shape = Vec::from_iter(spec.shape.iter().map(|size| Dim::from(size.unwrap_or(1))));
                graph.full(spec.dtype, &shape, spec.zero())
            }
            (None, None) => bail!(Model, "the tensor {:?} is read before anything computes it", spec.name),
        }
    }

    pub fn variable(&self, number: usize) -> Option<Value> {
        self.variables.borrow().get(number).copied().flatten()
    }

    pub fn assign(&self, graph: &Graph, number: usize, value: Value) -> Result<()> {
        let fits = self.model.state.get(number).is_some_and(|port| port.dtype == graph.dtype(value));
        ensure!(fits, Model, "there is no variable {number} of type {}", graph.dtype(value));
        self.variables.borrow_mut()[number] = Some(value);
        Ok(())
    }

    /// Runs a subgraph that gives variables their first values, unless one of those has a value already.
    pub fn initialize(&self, graph: &mut Graph, number: i64) -> Result<()> {
        let before = self.variables.borrow().clone();
        self.count(before.len())?;
        self.run(graph, number, &[])?;
        let mut after = self.variables.borrow_mut();
        if before.iter().zip(&*after).any(|(old, new)| old.is_some() && old != new) {
            *after = before;
        }
        Ok(())
    }
}
