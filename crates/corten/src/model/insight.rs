//! Looking inside a model: its intermediate tensors, its graphs, and the time of its steps.

use std::sync::Arc;

use corten_compile::{Account, Backend, Plan};
use corten_ir::{Graph, Item, Result, Source, Tensor};

use super::Model;
use crate::planner::{self, Imported};
use crate::{Layer, Outputs, Recording, inputs, lineage};

/// How a model would run one call.
pub struct Explanation {
    /// The primitives as the importer built them.
    pub imported: Graph,
    pub layers: Vec<Layer>,
    pub accounts: Vec<Account>,
}

impl Model {
    /// What the importer holds.
    pub fn source(&self) -> &Arc<dyn Source> {
        &self.source
    }

    /// As [`run`](Self::run), but returns the tensors with these `names`: outputs, [layers](Self::layers) or both.
    ///
    /// Only what they need is computed. Each list of names has a plan of its own, which fuses nothing across them.
    pub fn run_to<S: AsRef<str>, T: Into<Item<Tensor>>>(
        &self,
        names: impl IntoIterator<Item = impl Into<String>>,
        inputs: impl IntoIterator<Item = (S, T)>,
    ) -> Result<Outputs> {
        self.call(inputs::arrange(self.inputs(), inputs)?, Some(&Vec::from_iter(names.into_iter().map(Into::into))))
    }

    /// The tensors that the model's operators would compute for these inputs, in order.
    pub fn layers<S: AsRef<str>, T: Into<Item<Tensor>>>(
        &self,
        inputs: impl IntoIterator<Item = (S, T)>,
    ) -> Result<Vec<Layer>> {
        self.graph(inputs).map(|graph| Layer::all(&graph))
    }

    /// The primitives that the importer builds for these inputs.
    pub fn graph<S: AsRef<str>, T: Into<Item<Tensor>>>(
        &self,
        inputs: impl IntoIterator<Item = (S, T)>,
    ) -> Result<Graph> {
        self.enter(|| Ok(self.import(inputs)?.graph))
    }

    /// Plans a call without making it. Only sizes that depend on data are computed.
    pub fn explain<S: AsRef<str>, T: Into<Item<Tensor>>>(
        &self,
        inputs: impl IntoIterator<Item = (S, T)>,
    ) -> Result<Explanation> {
        self.enter(|| {
            let Imported { graph: imported, input_count, .. } = self.import(inputs)?;
            let optimized = planner::optimized(&imported, &self.backends)?;
            let plan = Plan::compile(&optimized, input_count, &self.backends)?;
            let mut accounts = plan.accounts(optimized.call_symbols())?;
            lineage::complete(&imported, &mut accounts);
            Ok(Explanation { layers: Layer::all(&imported), imported, accounts })
        })
    }

    fn import<S: AsRef<str>, T: Into<Item<Tensor>>>(
        &self,
        inputs: impl IntoIterator<Item = (S, T)>,
    ) -> Result<Imported> {
        let call = self.begin(inputs::arrange(self.inputs(), inputs)?, || 0)?;
        planner::import(&*self.source, &self.backends, &call.symbols, Some(&call.tensors), true)
            .map_err(|error| self.blame_shapes(error, &call.items))
    }

    /// The backends, in order of preference.
    pub fn backends(&self) -> &[Arc<dyn Backend>] {
        &self.backends
    }

    /// Times each step of every call from now on, on all threads. What was recorded so far is dropped.
    pub fn start_recording(&self) {
        self.recorder.start();
    }

    pub fn stop_recording(&self) -> Result<Recording> {
        self.recorder.stop(&self.loading, |planned, accounts| {
            // The file may have been overwritten since. The steps then keep the names that they have.
            let import = || planner::import(&*self.source, &self.backends, &planned.symbols, Some(&[]), false);
            if let Ok(imported) = self.enter(import) {
                lineage::complete(&imported.graph, accounts);
            }
        })
    }
}
