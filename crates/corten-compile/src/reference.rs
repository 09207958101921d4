//! The backend that runs the reference loops, one node at a time.

use std::collections::HashMap;
use std::sync::Arc;

use corten_ir::{Graph, Node, Op, Result, Tensor, Value, reference};

use crate::{Backend, Program, Uses, WeightCache};

/// Slow and plain. It takes every node, and other backends are tested against it.
#[derive(Default)]
pub struct Reference {
    constants: WeightCache,
}

enum Action {
    /// A constant, copied out of the model's file.
    Recall(Arc<Tensor>),
    Evaluate {
        node: Box<Node>,
        last_reads: Vec<Value>,
    },
}

struct Loops {
    actions: Vec<(Value, Action)>,
    outputs: Vec<Value>,
}

impl Reference {
    pub const NAME: &str = "reference";
}

impl Backend for Reference {
    fn name(&self) -> &str {
        Self::NAME
    }

    fn supports(&self, _: &Graph, _: Value) -> bool {
        true
    }

    fn compile(&self, graph: &Graph) -> Result<Box<dyn Program>> {
        let uses = Uses::of(graph);
        let mut actions = Vec::new();
        for value in graph.values().filter(|&value| uses.is_needed(value)) {
            let node = graph[value].clone();
            let action = if let Op::Constant(_) = node.op {
                Action::Recall(self.constants.get_or_prepare(node.fingerprint, || graph.fold(value)?.duplicate())?)
            } else {
                let ends_here = |&input: &Value| !uses.is_result(input) && uses.users(input).last() == Some(&value);
                let last_reads = node.inputs.iter().copied().filter(ends_here).collect();
                Action::Evaluate { node: Box::new(node), last_reads }
            };
            actions.push((value, action));
        }
        Ok(Box::new(Loops { actions, outputs: graph.outputs.clone() }))
    }
}

impl Program for Loops {
    fn run(&self, symbols: &[i64], inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let mut live: HashMap<Value, Tensor> = HashMap::new();
        for (value, action) in &self.actions {
            let result = match action {
                Action::Recall(tensor) => Tensor::clone(tensor),
                Action::Evaluate { node, .. } if let Op::Input(number) = node.op => inputs[number].clone(),
                Action::Evaluate { node, last_reads } => {
                    let operands: Vec<Tensor> = node.inputs.iter().map(|input| live[input].clone()).collect();
                    last_reads.iter().for_each(|input| drop(live.remove(input)));
                    let result = reference::evaluate(node, &operands, symbols);
                    result.map_err(|error| error.within(node.origin.as_deref().unwrap_or(node.op.name())))?
                }
            };
            live.insert(*value, result);
        }
        Ok(self.outputs.iter().map(|output| live[output].clone()).collect())
    }

    fn steps(&self) -> Vec<String> {
        let nodes = self.actions.iter().filter_map(|(_, action)| match action {
            Action::Evaluate { node, .. } if !node.inputs.is_empty() => Some(node.op.name().to_owned()),
            _ => None,
        });
        nodes.collect()
    }
}
