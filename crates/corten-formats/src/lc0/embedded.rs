//! A network that holds an ONNX model in place of weights.

use std::path::Path;
use std::sync::Arc;

use corten_ir::{DType, Graph, Result, Source, Value, bail, ensure, error};

use super::{Output, proto};
use crate::onnx::{self, Onnx};

pub struct Embedded {
    pub model: Onnx,
    /// Each with its position among the model's outputs.
    pub outputs: Vec<(Output, usize)>,
}

impl Embedded {
    pub fn new(file: proto::Onnx) -> Result<Self> {
        let no_neighbours = |name: &Path| bail!(Unsupported, "weights in another file, {}", name.display());
        let Some(model) = onnx::parse(Arc::new(file.model), &no_neighbours)? else { bail!(Model, "it is damaged") };
        crate::refuse_lacking(&model)?;
        let takes_planes = matches!(model.inputs(), [only] if only.name == file.planes);
        ensure!(takes_planes, Model, "the planes {:?} are not its one input", file.planes);
        let value = if file.wdl.is_empty() { (Output::Value, &file.value) } else { (Output::Wdl, &file.wdl) };
        let moves_left = (!file.moves_left.is_empty()).then_some((Output::MovesLeft, &file.moves_left));
        let find = |(output, name): (Output, &String)| {
            let position = model.outputs().iter().position(|port| port.name == *name);
            Ok((output, position.ok_or_else(|| error!(Model, "it has no output {name:?} for the {}", output.name()))?))
        };
        let outputs = [(Output::Policy, &file.policy), value].into_iter().chain(moves_left).map(find);
        Ok(Self { outputs: outputs.collect::<Result<_>>()?, model })
    }

    pub fn lower(&self, graph: &mut Graph, planes: Value) -> Result<Vec<Value>> {
        let (batch, planes) = (graph.shape(planes)[0].clone(), graph.cast(planes, self.model.inputs()[0].dtype)?);
        let results = self.model.lower(graph, &[planes])?;
        let widen = |&(output, position): &(Output, usize)| {
            let rows = graph.reshape(results[position], &[batch.clone(), output.width().into()])?;
            graph.cast(rows, DType::F32)
        };
        self.outputs.iter().map(widen).collect()
    }
}
