//! A loaded model and its plans.

use std::path::Path;
use std::sync::Arc;

use corten_compile::{Backend, Plan, PlannedStep, Recent};
use corten_ir::{Error, ErrorKind, Extent, Memory, Port, Result, Source, Tensor, bail, error};
use parking_lot::Mutex;

use crate::{Options, Outputs, inputs, mapping, planner};

const PLANS_KEPT: usize = 16;

/// A model, ready to run. Any number of threads may run it at once.
pub struct Model {
    source: Box<dyn Source>,
    backends: Vec<Arc<dyn Backend>>,
    plans: Recent<Plan>,
    /// Held while a plan is made, so that threads which arrive together pack the weights once.
    planning: Mutex<()>,
    output_names: Arc<[String]>,
}

impl Model {
    /// Opens a model file of any format that Corten reads. External weights are looked for beside `path`.
    pub fn load(path: impl AsRef<Path>, options: &Options) -> Result<Self> {
        let path = path.as_ref();
        let backends = options.open_backends()?;
        let file = mapping::open(path)?;
        let source = corten_formats::parse(file.clone(), &|name| mapping::open(&path.with_file_name(name)));
        file.release(0..file.bytes().len());
        source.and_then(|source| Self::new(source, backends)).map_err(|error| error.within(path.display()))
    }

    /// Opens a model that is already in memory, such as a `Vec<u8>`.
    pub fn from_bytes(bytes: impl Memory, options: &Options) -> Result<Self> {
        let backends = options.open_backends()?;
        let no_neighbours =
            |name: &Path| bail!(Io, "the weights are in {}, so load the model by its path", name.display());
        Self::new(corten_formats::parse(Arc::new(bytes), &no_neighbours)?, backends)
    }

    fn new(source: Box<dyn Source>, backends: Vec<Arc<dyn Backend>>) -> Result<Self> {
        let output_names = source.outputs().iter().map(|port| port.name.clone()).collect();
        let model = Self { source, backends, plans: Recent::new(PLANS_KEPT), planning: Mutex::new(()), output_names };
        if let Some(shapes) = model.inputs().iter().map(fixed_shape).collect::<Option<Vec<_>>>() {
            let symbols = planner::symbols_of(shapes.iter().map(Vec::as_slice));
            match planner::plan(&*model.source, &model.backends, &symbols, None) {
                Ok(plan) => drop(model.plans.insert(plan)),
                Err(error) if error.kind() == ErrorKind::NeedsData => {}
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
        self.plans.find(|_| true).map_or_else(Vec::new, |plan| plan.steps())
    }

    /// Runs the model on named tensors.
    pub fn run<S: AsRef<str>>(&self, inputs: impl IntoIterator<Item = (S, Tensor)>) -> Result<Outputs> {
        let inputs = inputs::arrange(self.inputs(), inputs)?;
        let symbols = planner::symbols_of(inputs.iter().map(Tensor::shape));
        // Plans that stopped at a size read from data, which none of the guards could foresee.
        let mut tried: Vec<Arc<Plan>> = Vec::new();
        while tried.len() <= PLANS_KEPT {
            let known = || {
                self.plans.find(|plan| plan.accepts(&symbols) && !tried.iter().any(|other| Arc::ptr_eq(other, plan)))
            };
            let plan = known().map(Ok).unwrap_or_else(|| {
                let _planning = self.planning.lock();
                known().map_or_else(|| self.plan_for(&symbols, &inputs), Ok)
            })?;
            if let Some(tensors) = plan.run(&symbols, &inputs)? {
                return Ok(Outputs { names: self.output_names.clone(), tensors });
            }
            tried.push(plan);
        }
        Err(error!(Backend, "the sizes that this model computes from data differ each time that they are computed"))
    }

    fn plan_for(&self, symbols: &[i64], inputs: &[Tensor]) -> Result<Arc<Plan>> {
        let plan = planner::plan(&*self.source, &self.backends, symbols, Some(inputs));
        plan.map(|plan| self.plans.insert(plan)).map_err(|error| self.blame_shapes(error, inputs))
    }

    /// Shapes that do not fit each other inside a model mostly come from the open sizes of its inputs.
    fn blame_shapes(&self, error: Error, inputs: &[Tensor]) -> Error {
        let open = self.inputs().iter().zip(inputs).filter(|(port, _)| fixed_shape(port).is_none());
        let shapes: Vec<String> =
            open.map(|(port, tensor)| format!("{:?} {:?} for {port}", port.name, tensor.shape())).collect();
        match error.kind() {
            ErrorKind::Model | ErrorKind::Input if !shapes.is_empty() => {
                error!(Input, "the model cannot run on these shapes: {}\n{error}", shapes.join(", "))
            }
            _ => error,
        }
    }
}

fn fixed_shape(port: &Port) -> Option<Vec<usize>> {
    port.shape
        .as_ref()?
        .iter()
        .map(|extent| if let Extent::Fixed(size) = extent { Some(*size) } else { None })
        .collect()
}
