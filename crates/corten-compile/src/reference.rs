//! The backend that runs the reference loops, one node at a time.

use std::collections::HashMap;
use std::sync::Arc;

use corten_ir::{Graph, Node, Op, Result, Tensor, Value, reference};

use crate::{Backend, Program, Stopwatch, Tally, Uses, WeightCache, Work};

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
    work: Vec<Work>,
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
        let (mut actions, mut work, mut tally) = (Vec::new(), Vec::new(), Tally::new(graph, None));
        for value in graph.values().filter(|&value| uses.is_needed(value)) {
            let node = graph[value].clone();
            let action = if let Op::Constant(_) = node.op {
                Action::Recall(self.constants.get_or_prepare(node.fingerprint, || graph.fold(value)?.duplicate())?)
            } else {
                let ends_here = |&input: &Value| !uses.is_result(input) && uses.users(input).last() == Some(&value);
                let last_reads = node.inputs.iter().copied().filter(ends_here).collect();
                work.extend((!matches!(node.op, Op::Input(_))).then(|| tally.step(Some(value))));
                Action::Evaluate { node: Box::new(node), last_reads }
            };
            actions.push((value, action));
        }
        Ok(Box::new(Loops { actions, outputs: graph.outputs.clone(), work }))
    }
}

impl Loops {
    fn execute(&self, symbols: &[i64], inputs: &[Tensor], mut lap: impl FnMut()) -> Result<Vec<Tensor>> {
        let mut live: HashMap<Value, Tensor> = HashMap::new();
        for (value, action) in &self.actions {
            let result = match action {
                Action::Recall(tensor) => Tensor::clone(tensor),
                Action::Evaluate { node, .. } if let Op::Input(number) = node.op => inputs[number].clone(),
                Action::Evaluate { node, last_reads } => {
                    corten_host::check()?;
                    let operands: Vec<Tensor> = node.inputs.iter().map(|input| live[input].clone()).collect();
                    last_reads.iter().for_each(|input| drop(live.remove(input)));
                    let result = reference::evaluate(node, &operands, symbols);
                    lap();
                    result.map_err(|error| error.within(node.origin.as_deref().unwrap_or(node.op.name())))?
                }
            };
            live.insert(*value, result);
        }
        Ok(self.outputs.iter().map(|output| live[output].clone()).collect())
    }
}

impl Program for Loops {
    fn run(&self, symbols: &[i64], inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.execute(symbols, inputs, || {})
    }

    fn run_timed(&self, symbols: &[i64], inputs: &[Tensor], watch: &mut dyn Stopwatch) -> Result<Vec<Tensor>> {
        watch.start();
        self.execute(symbols, inputs, || watch.lap())
    }

    fn work(&self) -> Vec<&Work> {
        self.work.iter().collect()
    }

    fn steps(&self) -> Vec<String> {
        let nodes = self.actions.iter().filter_map(|(_, action)| match action {
            Action::Evaluate { node, .. } if !matches!(node.op, Op::Input(_)) => Some(node.op.name().to_owned()),
            _ => None,
        });
        nodes.collect()
    }
}
