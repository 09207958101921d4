//! Looking inside a model: its intermediate tensors, its graphs, and the time of its steps.

use std::path::Path;
use std::sync::Arc;

use corten_compile::{Account, Backend, Plan};
use corten_ir::{Graph, Item, Result, Source, Tensor};

use super::Model;
use crate::planner::{self, Imported};
use crate::{Layer, Options, Outputs, Recording, inputs, lineage, mapping};

/// How a model would run one call.
pub struct Explanation {
    /// The primitives as the importer built them.
    pub imported: Graph,
    pub layers: Vec<Layer>,
    pub accounts: Vec<Account>,
}

impl Model {
    /// Reads a model's file only to describe it, which works even if Corten is [lacking](Source::lacking) something.
    pub fn survey(path: impl AsRef<Path>) -> Result<Box<dyn Source>> {
        let path = path.as_ref();
        #[cfg(feature = "paddle")]
        let path = &corten_formats::paddle::graph_file(path)?;
        let (file, name) = (mapping::open(path)?, Path::new(path.file_name().unwrap_or_default()));
        corten_formats::survey(file, name, &|name| mapping::open(&path.with_file_name(name)))
            .map_err(|error| error.within(path.display()))
    }

    /// A model that no file holds, on backends that are already open. It is planned by its first call.
    pub fn on_backends(source: Arc<dyn Source>, backends: Vec<Arc<dyn Backend>>) -> Self {
        let state = Arc::new(vec![Item::Absent; source.state().len()].into());
        Self::unplanned(source, Arc::default(), backends, state)
    }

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
        self.call(inputs, Some(&Vec::from_iter(names.into_iter().map(Into::into))))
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
        Ok(self.import(inputs)?.graph)
    }

    /// Plans a call without making it. Only sizes that depend on data are computed.
    pub fn explain<S: AsRef<str>, T: Into<Item<Tensor>>>(
        &self,
        inputs: impl IntoIterator<Item = (S, T)>,
    ) -> Result<Explanation> {
        let Imported { graph: imported, input_count, .. } = self.import(inputs)?;
        let optimized = planner::optimized(&imported, &self.backends)?;
        let plan = Plan::compile(&optimized, input_count, &self.backends)?;
        let mut accounts = plan.accounts(optimized.call_symbols())?;
        lineage::complete(&imported, &mut accounts);
        Ok(Explanation { layers: Layer::all(&imported), imported, accounts })
    }

    fn import<S: AsRef<str>, T: Into<Item<Tensor>>>(
        &self,
        inputs: impl IntoIterator<Item = (S, T)>,
    ) -> Result<Imported> {
        let mut items = inputs::arrange(self.inputs(), inputs)?;
        items.extend(self.state.lock().iter().cloned());
        let mut tensors: Vec<Tensor> = items.iter().flat_map(Item::tensors).cloned().collect();
        if self.source.is_random() {
            tensors.push(Tensor::new(&[2], vec![0, self.entropy])?);
        }
        let symbols = planner::symbols_of(&items, Tensor::shape);
        planner::import(&*self.source, &self.backends, &symbols, Some(&tensors), true)
            .map_err(|error| self.blame_shapes(error, &items))
    }

    /// The model as it was just after loading. All forks of a model draw the same random numbers.
    pub fn fork(&self) -> Self {
        self.fork_to(self.backends.clone())
    }

    /// A [`fork`](Self::fork) that runs elsewhere, or in another precision.
    pub fn fork_with(&self, options: &Options) -> Result<Self> {
        options.open_backends().map(|backends| self.fork_to(backends))
    }

    /// A [`fork`](Self::fork) on backends that are already open.
    pub fn fork_to(&self, backends: Vec<Arc<dyn Backend>>) -> Self {
        Self {
            entropy: self.entropy,
            loading: self.loading.clone(),
            provenance: self.provenance.clone(),
            ..Self::on_backends(self.source.clone(), backends)
        }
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
            if let Ok(imported) = planner::import(&*self.source, &self.backends, &planned.symbols, Some(&[]), false) {
                lineage::complete(&imported.graph, accounts);
            }
        })
    }
}
