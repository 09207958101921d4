//! A loaded model and its plans.

mod calls;
mod insight;
mod loading;
mod saving;
mod state;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use corten_compile::{Backend, PlannedStep, Recent};
use corten_host::{Budget, Depth, Lock};
use corten_ir::{Port, Result, Source};

pub use self::insight::Explanation;
use self::state::State;
use crate::guest;
use crate::planner::Planned;
use crate::recording::{Phases, Recorder};
use crate::saved::Provenance;

const PLANS_KEPT: usize = 16;

/// A model, ready to run. Any number of threads may run it at once.
pub struct Model {
    source: Arc<dyn Source>,
    provenance: Arc<Provenance>,
    paths: Vec<PathBuf>,
    backends: Vec<Arc<dyn Backend>>,
    plans: Recent<Planned>,
    /// Held while a plan is made, so that threads which arrive together pack the weights once.
    planning: Lock<()>,
    /// Its signatures share these two.
    state: Arc<State>,
    budget: Arc<Budget>,
    /// With `entropy`, the seed of a model that draws random numbers.
    calls: AtomicU32,
    entropy: u32,
    loading: Phases,
    recorder: Recorder,
}

impl Model {
    pub fn inputs(&self) -> &[Port] {
        self.source.inputs()
    }

    pub fn outputs(&self) -> &[Port] {
        self.source.outputs()
    }

    /// The names of the other ways to call the model, which a TFLite file may have.
    pub fn signatures(&self) -> Vec<String> {
        self.source.signatures().into_iter().map(|(name, _)| name).collect()
    }

    /// Whether the model remembers anything from one call to the next. Calls of such a model take turns.
    pub fn is_stateful(&self) -> bool {
        !self.source.state().is_empty()
    }

    /// Makes a stateful model forget its earlier calls.
    pub fn reset(&self) {
        self.state.reset();
    }

    /// The model as a TOSA 1.0 file, for inputs of the shapes that `examples` have. Their contents play no part.
    #[cfg(feature = "tosa")]
    pub fn to_tosa<S: AsRef<str>>(&self, examples: impl IntoIterator<Item = (S, crate::Tensor)>) -> Result<Vec<u8>> {
        self.enter(|| crate::export::to_tosa(&*self.source, examples))
    }

    /// The model as Rust source for the crate `corten-micro`, for inputs of the shapes that `examples` have.
    #[cfg(feature = "micro")]
    pub fn to_rust<S: AsRef<str>>(&self, examples: impl IntoIterator<Item = (S, crate::Tensor)>) -> Result<String> {
        self.enter(|| crate::export::to_rust(&*self.source, examples))
    }

    /// The name of the file's format.
    pub fn format(&self) -> &'static str {
        self.source.format()
    }

    /// The files that [`load`](Self::load) read: the model's own, then those that hold its weights. A fork lists none.
    pub fn paths(&self) -> &[PathBuf] {
        &self.paths
    }

    /// Facts that the file states about itself, such as its producer.
    pub fn metadata(&self) -> Vec<(String, String)> {
        self.source.metadata()
    }

    /// How often each of the format's operators occurs.
    pub fn operators(&self) -> Vec<(String, usize)> {
        self.source.operators()
    }

    /// What the latest call ran, and where. Before the first call, it is empty unless all input sizes are fixed.
    pub fn steps(&self) -> Vec<PlannedStep> {
        self.plans.find(|_| true).map_or_else(Vec::new, |planned| planned.plan.steps())
    }

    /// The way in for work that lowers the model.
    fn enter<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        guest::enter(&self.budget, Depth::Planning, || self.reading_files(work))
    }
}
