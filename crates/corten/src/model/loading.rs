//! Opening a model.

use std::cell::RefCell;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use corten_compile::{Backend, Recent};
use corten_formats::Neighbours;
use corten_host::{Budget, Depth};
use corten_ir::{Memory, Result, Source, bail};

use super::{Model, PLANS_KEPT};
use crate::recording::Phases;
use crate::saved::{Opened, Provenance};
use crate::{Options, guest, mapping, neighbours};

type Backends = Vec<Arc<dyn Backend>>;

/// What a model has before its file is parsed.
struct Start {
    backends: Backends,
    budget: Arc<Budget>,
    loading: Phases,
}

impl Start {
    fn with<T>(
        options: &Options,
        open_backends: impl FnOnce(&Options) -> Result<Backends>,
        work: impl FnOnce(Self) -> Result<T>,
    ) -> Result<T> {
        let (budget, mut loading) = (options.budget()?, Phases::default());
        guest::enter(&budget.clone(), Depth::Planning, || {
            work(Self { backends: loading.time("open backends", || open_backends(options))?, budget, loading })
        })
    }

    fn finish(mut self, parse: impl FnOnce() -> Result<Opened>) -> Result<Model> {
        let (provenance, source) = self.loading.time("parse", parse)?;
        let bare = Model::on_backends(source.into(), self.backends);
        Model { provenance: provenance.into(), budget: self.budget, loading: self.loading, ..bare }.planned_if_fixed()
    }
}

/// Gives `read` the model's file, its name, and the way to the files beside it. Also lists the files that it read.
fn read_files<T>(
    path: &Path,
    read: impl FnOnce(Arc<dyn Memory>, &Path, Neighbours) -> Result<T>,
) -> Result<(T, Vec<PathBuf>)> {
    #[cfg(feature = "paddle")]
    let path = &corten_formats::paddle::graph_file(path)?;
    let (file, name) = (mapping::open(path)?, Path::new(path.file_name().unwrap_or_default()));
    let paths = RefCell::new(vec![path.to_owned()]);
    let result = read(file, name, &|name| {
        paths.borrow_mut().push(path.with_file_name(name));
        neighbours::open(path, name)
    });
    Ok((result.map_err(|error| error.within(path.display()))?, paths.into_inner()))
}

impl Model {
    /// Opens a model file of any format that Corten reads. External weights are looked for beside `path`.
    ///
    /// A Paddle model may also be named by its folder or its weights.
    pub fn load(path: impl AsRef<Path>, options: &Options) -> Result<Self> {
        Self::open(path.as_ref(), options, Options::open_backends)
    }

    pub(crate) fn open(
        path: &Path,
        options: &Options,
        backends: impl FnOnce(&Options) -> Result<Backends>,
    ) -> Result<Self> {
        Start::with(options, backends, |start| {
            let (model, paths) = read_files(path, |file, name, neighbours| {
                start.finish(|| Provenance::open(file, name, neighbours, options))
            })?;
            Ok(Self { paths, ..model })
        })
    }

    /// Opens a model that is already in memory, such as a `Vec<u8>` or what [`include_model!`](crate::include_model) gives.
    pub fn from_bytes(bytes: impl Memory, options: &Options) -> Result<Self> {
        let no_neighbours = |name: &Path| {
            bail!(Io, "the weights are in {}, so load the model by its path, or save it as .corten", name.display())
        };
        let parse = || Provenance::open(Arc::new(bytes), Path::new("model"), &no_neighbours, options);
        Start::with(options, Options::open_backends, |start| start.finish(parse))
    }

    /// Takes a model that the caller has parsed or built itself.
    pub fn from_source(source: Box<dyn Source>, options: &Options) -> Result<Self> {
        Start::with(options, Options::open_backends, |start| start.finish(|| Ok((Provenance::default(), source))))
    }

    /// Reads a model's file only to describe it, which works even if Corten is [lacking](Source::lacking) something.
    pub fn survey(path: impl AsRef<Path>) -> Result<Box<dyn Source>> {
        guest::enter(&Budget::new(None), Depth::Planning, || Ok(read_files(path.as_ref(), corten_formats::survey)?.0))
    }

    /// A model that no file holds, on backends that are already open. It is planned by its first call.
    pub fn on_backends(source: Arc<dyn Source>, backends: Backends) -> Self {
        let (plans, entropy) = (Recent::new(PLANS_KEPT), RandomState::new().hash_one(()) as u32);
        let (provenance, paths, planning, state, calls, loading, recorder) = Default::default();
        let budget = Budget::new(None);
        Self { source, provenance, paths, backends, plans, planning, state, budget, calls, entropy, loading, recorder }
    }

    /// The model as that signature calls it. The two share their weights and their state.
    pub fn signature(&self, name: &str) -> Result<Self> {
        self.enter(|| {
            let (provenance, source) = self.provenance.signature(&*self.source, name)?;
            let (provenance, state, budget) = (provenance.into(), self.state.clone(), self.budget.clone());
            Self { provenance, state, budget, ..Self::on_backends(source.into(), self.backends.clone()) }
                .planned_if_fixed()
        })
    }

    /// The model as it was just after loading. All forks of a model draw the same random numbers, and share its
    /// memory limit unless they are given another.
    pub fn fork(&self) -> Self {
        self.fork_to(self.backends.clone())
    }

    /// A [`fork`](Self::fork) that runs elsewhere, or in another precision.
    pub fn fork_with(&self, options: &Options) -> Result<Self> {
        Start::with(options, Options::open_backends, |Start { backends, budget, .. }| {
            let fork = self.fork_to(backends);
            Ok(if options.memory_limit.is_some() { Self { budget, ..fork } } else { fork })
        })
    }

    /// A [`fork`](Self::fork) on backends that are already open.
    pub fn fork_to(&self, backends: Backends) -> Self {
        Self {
            entropy: self.entropy,
            loading: self.loading.clone(),
            provenance: self.provenance.clone(),
            budget: self.budget.clone(),
            ..Self::on_backends(self.source.clone(), backends)
        }
    }
}
