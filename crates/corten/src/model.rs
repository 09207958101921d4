//! A loaded model and its plans.

mod insight;
mod saving;

use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use corten_compile::{Backend, Diverged, PlannedStep, Recent};
use corten_ir::{Error, ErrorKind, Extent, Item, Memory, Port, Result, Source, Tensor, bail, error};
use parking_lot::Mutex;

pub use self::insight::Explanation;
use crate::planner::Planned;
use crate::recording::{Phases, Recorder};
use crate::saved::{Opened, Provenance};
use crate::{Options, Outputs, inputs, mapping, neighbours, planner};

const PLANS_KEPT: usize = 16;
/// A call tries each kept plan at most once; a new plan stops only if rounding changes a size that it reads.
const MOST_ATTEMPTS: usize = 4 * PLANS_KEPT;

/// A model, ready to run. Any number of threads may run it at once.
pub struct Model {
    source: Arc<dyn Source>,
    provenance: Arc<Provenance>,
    backends: Vec<Arc<dyn Backend>>,
    plans: Recent<Planned>,
    /// Held while a plan is made, so that threads which arrive together pack the weights once.
    planning: Mutex<()>,
    /// What a stateful model remembers. Its signatures share it, and a call holds it from start to end.
    state: Arc<Mutex<Vec<Item<Tensor>>>>,
    /// With `entropy`, the seed of a model that draws random numbers.
    calls: AtomicU32,
    entropy: u32,
    loading: Phases,
    recorder: Recorder,
}

impl Model {
    /// Opens a model file of any format that Corten reads. External weights are looked for beside `path`.
    ///
    /// A Paddle model may also be named by its folder or its weights.
    pub fn load(path: impl AsRef<Path>, options: &Options) -> Result<Self> {
        let mut loading = Phases::default();
        let mut model = Self::open(path.as_ref(), loading.time("open backends", || options.open_backends())?, options)?;
        model.loading.0.splice(..0, loading.0);
        Ok(model)
    }

    pub(crate) fn open(path: &Path, backends: Vec<Arc<dyn Backend>>, options: &Options) -> Result<Self> {
        #[cfg(feature = "paddle")]
        let path = &corten_formats::paddle::graph_file(path)?;
        let file = mapping::open(path)?;
        let name = Path::new(path.file_name().unwrap_or_default());
        let (neighbours, mut loading) = (|name: &Path| neighbours::open(path, name), Phases::default());
        let opened = loading.time("parse", || Provenance::open(file, name, &neighbours, options));
        opened.and_then(|opened| Self::new(opened, backends, loading)).map_err(|error| error.within(path.display()))
    }

    /// Opens a model that is already in memory, such as a `Vec<u8>` or what [`include_model!`](crate::include_model) gives.
    pub fn from_bytes(bytes: impl Memory, options: &Options) -> Result<Self> {
        let mut loading = Phases::default();
        let backends = loading.time("open backends", || options.open_backends())?;
        let no_neighbours = |name: &Path| {
            bail!(Io, "the weights are in {}, so load the model by its path, or save it as .corten", name.display())
        };
        let parse = || Provenance::open(Arc::new(bytes), Path::new("model"), &no_neighbours, options);
        Self::new(loading.time("parse", parse)?, backends, loading)
    }

    /// Takes a model that the caller has parsed or built itself.
    pub fn from_source(source: Box<dyn Source>, options: &Options) -> Result<Self> {
        Self::new((Provenance::default(), source), options.open_backends()?, Phases::default())
    }

    fn new(opened: Opened, backends: Vec<Arc<dyn Backend>>, loading: Phases) -> Result<Self> {
        let state = Arc::new(Mutex::new(vec![Item::Absent; opened.1.state().len()]));
        Ok(Self { loading, ..Self::with_state(opened, backends, state)? })
    }

    fn unplanned(
        source: Arc<dyn Source>,
        provenance: Arc<Provenance>,
        backends: Vec<Arc<dyn Backend>>,
        state: Arc<Mutex<Vec<Item<Tensor>>>>,
    ) -> Self {
        let (plans, entropy) = (Recent::new(PLANS_KEPT), RandomState::new().hash_one(()) as u32);
        let (planning, calls, loading, recorder) = Default::default();
        Self { source, provenance, backends, plans, planning, state, calls, entropy, loading, recorder }
    }

    fn with_state(
        (provenance, source): Opened,
        backends: Vec<Arc<dyn Backend>>,
        state: Arc<Mutex<Vec<Item<Tensor>>>>,
    ) -> Result<Self> {
        let model = Self::unplanned(source.into(), provenance.into(), backends, state);
        let unset = model.source.state().iter().map(|_| Some(Item::Absent));
        if let Some(shapes) = model.inputs().iter().map(fixed_shape).chain(unset).collect::<Option<Vec<_>>>() {
            let symbols = planner::symbols_of(&shapes, Vec::as_slice);
            match model.plan(&symbols, None, None) {
                Ok(plan) => drop(model.plans.insert(plan)),
                Err(error) if error.kind() == ErrorKind::NeedsData => {}
                // Another signature may have to set a variable first.
                Err(error) if error.kind() == ErrorKind::Input && model.is_stateful() => {}
                Err(error) => return Err(error),
            }
        }
        Ok(model)
    }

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

    /// The model as that signature calls it. The two share their weights and their state.
    pub fn signature(&self, name: &str) -> Result<Self> {
        Self::with_state(self.provenance.signature(&*self.source, name)?, self.backends.clone(), self.state.clone())
    }

    /// Whether the model remembers anything from one call to the next. Calls of such a model take turns.
    pub fn is_stateful(&self) -> bool {
        !self.source.state().is_empty()
    }

    /// Makes a stateful model forget its earlier calls.
    pub fn reset(&self) {
        self.state.lock().fill(Item::Absent);
    }

    /// The model as a TOSA 1.0 file, for inputs of the shapes that `examples` have. Their contents play no part.
    #[cfg(feature = "tosa")]
    pub fn to_tosa<S: AsRef<str>>(&self, examples: impl IntoIterator<Item = (S, Tensor)>) -> Result<Vec<u8>> {
        crate::export::to_tosa(&*self.source, examples)
    }

    /// The model as Rust source for the crate `corten-micro`, for inputs of the shapes that `examples` have.
    #[cfg(feature = "micro")]
    pub fn to_rust<S: AsRef<str>>(&self, examples: impl IntoIterator<Item = (S, Tensor)>) -> Result<String> {
        crate::export::to_rust(&*self.source, examples)
    }

    /// The name of the file's format.
    pub fn format(&self) -> &'static str {
        self.source.format()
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

    /// Runs the model on named tensors, or on [`Item`]s where it takes sequences. An optional input may be left out.
    pub fn run<S: AsRef<str>, T: Into<Item<Tensor>>>(
        &self,
        inputs: impl IntoIterator<Item = (S, T)>,
    ) -> Result<Outputs> {
        self.call(inputs, None)
    }

    /// The results are the tensors that are `wanted`, or else the model's outputs.
    fn call<S: AsRef<str>, T: Into<Item<Tensor>>>(
        &self,
        inputs: impl IntoIterator<Item = (S, T)>,
        wanted: Option<&[String]>,
    ) -> Result<Outputs> {
        let mut items = inputs::arrange(self.inputs(), inputs)?;
        let mut state = self.is_stateful().then(|| self.state.lock());
        items.extend(state.iter().flat_map(|state| state.iter().cloned()));
        let mut symbols = planner::symbols_of(&items, Tensor::shape);
        let mut tensors: Vec<Tensor> = items.iter().flat_map(Item::tensors).cloned().collect();
        if self.source.is_random() {
            tensors.push(Tensor::new(&[2], vec![self.calls.fetch_add(1, Ordering::Relaxed), self.entropy])?);
        }
        for _ in 0..MOST_ATTEMPTS {
            let blame = |error| if wanted.is_none() { self.blame_shapes(error, &items) } else { error };
            let planned = self.plan_for(&symbols, &tensors, wanted).map_err(blame)?;
            match self.recorder.run(&planned, &symbols, &tensors)? {
                Ok(mut tensors) => {
                    if let Some(state) = &mut state {
                        let mut next =
                            tensors.split_off(tensors.len() - planned.state.iter().flat_map(Item::tensors).count());
                        // A result may be one of the caller's own arrays, which it is free to change.
                        next = next.iter().map(Tensor::duplicate).collect::<Result<_>>()?;
                        let mut next = next.into_iter();
                        **state = planned.state.iter().map(|item| item.refill(&mut next)).collect();
                    }
                    return Ok(Outputs { arrangement: planned.outputs.clone(), tensors });
                }
                // What it read before it stopped tells which plan to take, and need not be worked out again.
                Err(Diverged(read)) => symbols = read,
            }
        }
        Err(error!(Backend, "the sizes that this model computes from data differ each time that they are computed"))
    }

    /// Makes the next run plan anew. Until the result is dropped, the old plans keep their weights for it.
    #[cfg(feature = "gpu")]
    pub(crate) fn retire_plans(&self) -> impl Sized + use<> {
        self.plans.take()
    }

    fn plan_for(&self, symbols: &[i64], inputs: &[Tensor], wanted: Option<&[String]>) -> Result<Arc<Planned>> {
        let known = || self.plans.find(|planned| planned.wanted.as_deref() == wanted && planned.accepts(symbols));
        known().map(Ok).unwrap_or_else(|| {
            let _planning = self.planning.lock();
            known().map_or_else(|| Ok(self.plans.insert(self.plan(symbols, Some(inputs), wanted)?)), Ok)
        })
    }

    fn plan(&self, symbols: &[i64], inputs: Option<&[Tensor]>, wanted: Option<&[String]>) -> Result<Planned> {
        if wanted.is_none()
            && let Some(planned) = self.provenance.plan(&*self.source, &self.backends, symbols)?
        {
            return Ok(planned);
        }
        if self.provenance.yield_to_source() {
            self.plans.take();
        }
        planner::plan(&*self.source, &self.backends, symbols, inputs, wanted)
    }

    /// Shapes that do not fit each other inside a model mostly come from the open sizes of its inputs.
    fn blame_shapes(&self, error: Error, inputs: &[Item<Tensor>]) -> Error {
        let open = self.inputs().iter().zip(inputs).filter(|(port, _)| fixed_shape(port).is_none());
        let tensors = open.flat_map(|(port, item)| item.tensors().iter().map(move |tensor| (port, tensor)));
        let shapes: Vec<String> =
            tensors.map(|(port, tensor)| format!("{:?} {:?} for {port}", port.name, tensor.shape())).collect();
        match error.kind() {
            ErrorKind::Model | ErrorKind::Input if !shapes.is_empty() => {
                error!(Input, "the model cannot run on these shapes: {}\n{error}", shapes.join(", "))
            }
            _ => error,
        }
    }
}

fn fixed_shape(port: &Port) -> Option<Item<Vec<usize>>> {
    let shape = port.shape.as_ref().filter(|_| !port.is_sequence && !port.is_optional)?;
    let sizes = shape.iter().map(|extent| if let Extent::Fixed(size) = extent { Some(*size) } else { None });
    sizes.collect::<Option<_>>().map(Item::Tensor)
}
