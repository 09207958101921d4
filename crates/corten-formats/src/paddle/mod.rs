//! PaddlePaddle's inference models: a graph, as `.pdmodel` or as PIR's `.json`, and its weights in a file beside it.

mod call;
mod files;
mod json;
mod ops;
mod pdmodel;
mod pir;
mod program;
mod proto;
mod scope;
mod weights;

use std::path::Path;

use corten_ir::{Graph, Port, Result, Source, Tensor, Value, ensure};

use crate::Neighbours;
pub use files::graph_file;
pub use ops::operators;
use program::Program;
use scope::Scope;
pub(crate) use weights::align;

pub(crate) struct Paddle {
    program: Program,
    /// In the order of the program's parameters.
    weights: Vec<Tensor>,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
}

/// `None` if the file, which is called `name`, is not Paddle's.
pub(crate) fn parse(file: &[u8], name: &Path, neighbours: Neighbours) -> Result<Option<Paddle>> {
    let program = match file {
        _ if pir::is_pir(file) => pir::read(file)?,
        _ if pdmodel::is_pdmodel(file) => pdmodel::read(file)?,
        _ => return Ok(None),
    };
    let [inputs, outputs] = [&program.inputs, &program.outputs].map(|all| all.iter().map(|it| it.1.clone()).collect());
    if !program.lacking.is_empty() {
        return Ok(Some(Paddle { program, weights: Vec::new(), inputs, outputs }));
    }
    ensure!(!program.outputs.is_empty(), Model, "the Paddle model has no outputs: was it saved for inference?");

    let (name, wanted) = (files::weights_file(name), program.parameters.len());
    let read = || weights::read(&neighbours(&name)?).map_err(|error| error.within(name.display()));
    let weights = if wanted == 0 { Vec::new() } else { read()? };
    let found = weights.len();
    ensure!(found == wanted, Model, "{} holds {found} tensors, but this model has {wanted}", name.display());
    Ok(Some(Paddle { program, weights, inputs, outputs }))
}

impl Source for Paddle {
    fn format(&self) -> &'static str {
        "Paddle"
    }

    fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    fn metadata(&self) -> Vec<(String, String)> {
        self.program.metadata.clone()
    }

    fn operators(&self) -> Vec<(String, usize)> {
        self.program.operators.clone().into_iter().collect()
    }

    fn lacking(&self) -> Vec<String> {
        self.program.lacking.iter().cloned().collect()
    }

    fn lower(&self, graph: &mut Graph, inputs: &[Value]) -> Result<Vec<Value>> {
        let (program, scope) = (&self.program, Scope::new(self.program.names()));
        for (&slot, tensor) in program.parameters.values().zip(&self.weights) {
            scope.set(&[slot], vec![graph.constant(tensor.clone())]);
        }
        program.inputs.iter().zip(inputs).for_each(|(&(slot, _), &input)| scope.set(&[slot], vec![input]));
        scope.run(graph, &program.main, Vec::new())?;
        let outputs = scope.get(program.outputs.iter().map(|&(slot, _)| slot))?;
        ensure!(outputs.len() == self.outputs.len(), Unsupported, "an output that is a list of tensors");
        Ok(outputs)
    }
}
