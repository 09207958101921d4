//! Cuts a graph into parts: wherever the backend changes, and wherever a size must be read from data.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use corten_ir::{Graph, Op, Result, Value, error};

use crate::Backend;

/// Nodes that one backend runs in one go.
pub(crate) struct Part {
    pub backend: usize,
    /// How many reads happen before it runs.
    pub stage: usize,
    /// What later parts or the caller need from it.
    pub outputs: Vec<Value>,
}

pub(crate) struct Partition {
    pub parts: Vec<Part>,
    /// The part that computes each node. Free nodes have none: every part that needs one repeats it.
    home: HashMap<Value, usize>,
    exported: HashSet<(usize, Value)>,
}

/// Whether a node takes no step of its own.
pub fn is_free(graph: &Graph, value: Value) -> bool {
    graph[value].is_constant || matches!(graph[value].op, Op::Input(_) | Op::Sizes(_) | Op::View(_))
}

/// The node under any number of views.
fn root(graph: &Graph, mut value: Value) -> Value {
    while let Op::View(_) = graph[value].op {
        value = graph[value].inputs[0];
    }
    value
}

impl Partition {
    pub fn of(graph: &Graph, backends: &[Arc<dyn Backend>]) -> Result<Self> {
        let mut partition = Self { parts: Vec::new(), home: HashMap::new(), exported: HashSet::new() };
        let targets = graph.reads.iter().map(|read| vec![read.value]).chain([graph.outputs.clone()]);
        for (stage, targets) in targets.enumerate() {
            for value in ancestry(graph, &targets, |value| !partition.home.contains_key(&value)) {
                if !is_free(graph, value) && !partition.home.contains_key(&value) {
                    partition.place(graph, value, choose(graph, value, backends)?, stage);
                }
            }
            for target in targets.into_iter().filter(|&target| !matches!(graph[target].op, Op::Input(_))) {
                let part = partition.home.get(&target).copied().unwrap_or_else(|| {
                    let source = partition.home.get(&root(graph, target));
                    partition.place(graph, target, source.map_or(0, |&part| partition.parts[part].backend), stage)
                });
                partition.export(part, target);
            }
        }
        Ok(partition)
    }

    /// Puts `value` in the earliest part of its backend and stage that comes no sooner than its inputs.
    fn place(&mut self, graph: &Graph, value: Value, backend: usize, stage: usize) -> usize {
        let roots = graph[value].inputs.iter().map(|&input| root(graph, input));
        let sources: Vec<(Value, usize)> = roots.filter_map(|root| Some((root, *self.home.get(&root)?))).collect();
        let stage_start = self.parts.partition_point(|part| part.stage < stage);
        let earliest = sources.iter().map(|&(_, part)| part).fold(stage_start, usize::max);
        let fits = |&part: &usize| self.parts[part].backend == backend;
        let part = (earliest..self.parts.len()).find(fits).unwrap_or_else(|| {
            self.parts.push(Part { backend, stage, outputs: Vec::new() });
            self.parts.len() - 1
        });
        for (source, from) in sources.into_iter().filter(|&(source, from)| from != part && !is_free(graph, source)) {
            self.export(from, source);
        }
        self.home.insert(value, part);
        part
    }

    fn export(&mut self, part: usize, value: Value) {
        if self.exported.insert((part, value)) {
            self.parts[part].outputs.push(value);
        }
    }

    /// One part as a graph of its own, and the values of the whole graph that are its inputs.
    pub fn extract(&self, graph: &Graph, part: usize) -> Result<(Graph, Vec<Value>)> {
        let is_input = |value: Value| match graph[value].op {
            Op::Input(_) => true,
            _ => !is_free(graph, value) && self.home[&value] != part,
        };
        let mut piece = graph.sibling();
        let inputs = extract(graph, &self.parts[part].outputs, is_input, &mut piece)?;
        Ok((piece, inputs))
    }
}

/// The nodes that `roots` need, in order, as far as `enter` allows.
pub(crate) fn ancestry(graph: &Graph, roots: &[Value], mut enter: impl FnMut(Value) -> bool) -> BTreeSet<Value> {
    let (mut members, mut pending) = (BTreeSet::new(), roots.to_vec());
    while let Some(value) = pending.pop() {
        if members.insert(value) && enter(value) {
            pending.extend(&graph[value].inputs);
        }
    }
    members
}

/// Copies what `outputs` need into the empty `piece`. Returns the values at which it stopped, now the piece's inputs.
pub fn extract(
    graph: &Graph,
    outputs: &[Value],
    is_input: impl Fn(Value) -> bool,
    piece: &mut Graph,
) -> Result<Vec<Value>> {
    let (mut inputs, mut copies) = (Vec::new(), HashMap::new());
    for value in ancestry(graph, outputs, |value| !is_input(value)) {
        let node = &graph[value];
        piece.origin = node.origin.clone();
        let copy = if is_input(value) {
            inputs.push(value);
            piece.input(inputs.len() - 1, node.ty.clone())
        } else {
            piece.add_from(graph, value, &node.inputs.iter().map(|input| copies[input]).collect::<Vec<_>>())?
        };
        copies.insert(value, copy);
    }
    piece.outputs = outputs.iter().map(|output| copies[output]).collect();
    Ok(inputs)
}

/// The first backend that takes `value`.
fn choose(graph: &Graph, value: Value, backends: &[Arc<dyn Backend>]) -> Result<usize> {
    backends.iter().position(|backend| backend.supports(graph, value)).ok_or_else(|| {
        let (node, names) =
            (&graph[value], backends.iter().map(|backend| backend.name()).collect::<Vec<_>>().join(", "));
        let message = format!("{names} cannot run {} on {}", node.op.name(), node.ty.dtype);
        error!(Unsupported, "{message}; add cpu to the list of backends to run it there")
            .within(node.origin.as_deref().unwrap_or("the model"))
    })
}
