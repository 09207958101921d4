//! The backend that runs the reference loops, one node at a time.

use corten_ir::{Graph, Op, Result, Value, reference};

use crate::{Backend, Program, StepList, WeightCache};

/// Slow and plain. It takes every node, and other backends are tested against it.
#[derive(Default)]
pub struct Reference {
    constants: WeightCache,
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
        let (needed, mut steps) = (graph.needed_by(graph.results()), StepList::new(graph));
        for value in graph.values().filter(|value| needed[value.index()]) {
            let node = graph[value].clone();
            match node.op {
                Op::Input(number) => steps.input(value, number),
                Op::Constant(_) => {
                    let out_of_the_file = || graph.fold(value)?.duplicate();
                    steps.constant(value, self.constants.get_or_prepare(node.fingerprint, out_of_the_file)?);
                }
                _ => steps.step(node.op.name().to_owned(), node.inputs.clone(), value, move |symbols, operands| {
                    reference::evaluate(&node, &operands, symbols)
                }),
            }
        }
        Ok(steps.finish())
    }
}
