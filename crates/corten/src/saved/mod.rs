//! The `.corten` file: a model's own files, which last, and the graphs made from them, which serve only this build.

mod constants;
mod container;
mod deferred;
mod files;
mod graphs;

use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use corten_compile::Backend;
use corten_formats::Neighbours;
use corten_ir::{Memory, Result, Source, bail, ensure, error};

use self::constants::Constants;
use self::container::{Container, Draft, Kind};
use self::deferred::Deferred;
use self::files::Files;
use self::graphs::{Call, Graphs, STAMP};
use crate::Options;
use crate::planner::Planned;

/// Includes a model's file in the program, for [`Model::from_bytes`](crate::Model::from_bytes).
///
/// It takes what [`include_bytes!`] takes, and aligns the bytes as a mapped file's are.
#[macro_export]
macro_rules! include_model {
    ($path:expr $(,)?) => {{
        #[repr(C, align(64))]
        struct Aligned<Bytes: ?Sized>(Bytes);
        static FILE: &Aligned<[u8]> = &Aligned(*include_bytes!($path));
        &FILE.0
    }};
}

/// Where a model came from, which is all that saving it needs.
#[derive(Default)]
pub(crate) struct Provenance {
    files: Arc<Files>,
    signature: Option<String>,
    graphs: Option<Graphs>,
}

pub(crate) type Opened = (Provenance, Box<dyn Source>);

fn signature_of(source: &dyn Source, name: &str) -> Result<Box<dyn Source>> {
    let mut all = source.signatures();
    match all.iter().position(|(own, _)| own == name) {
        Some(position) => Ok(all.swap_remove(position).1),
        None => {
            let names = Vec::from_iter(all.iter().map(|(name, _)| name));
            bail!(Input, "the model has no signature {name:?}; it has {names:?}")
        }
    }
}

impl Provenance {
    /// Opens a model of any format. A saved one is checked for damage.
    pub fn open(file: Arc<dyn Memory>, name: &Path, neighbours: Neighbours, options: &Options) -> Result<Opened> {
        if container::is_container(file.bytes()) {
            let container = Container::open(file)?;
            return container.check_during(options.thread_count()?, || Self::unpack(&container));
        }
        let (files, source) = Files::read(file, name, neighbours)?;
        Ok((Self { files: Arc::new(files), ..Self::default() }, source))
    }

    fn unpack(container: &Container) -> Result<Opened> {
        ensure!(container.sections(Kind::Model).count() == 1, Model, "the file does not hold exactly one model");
        let files = container.sections(Kind::Model).chain(container.sections(Kind::Neighbour));
        let files = Arc::new(Files(files.map(|(name, file)| (name.to_owned(), file.clone())).collect()));
        let signature = container.sections(Kind::Signature).next().map(|(name, _)| name.to_owned());
        let stamped = |kind| container.sections(kind).find(|&(name, _)| name == STAMP).map(|(_, bytes)| bytes.clone());
        let cached = || {
            let places = files.0.iter().map(|(_, file)| file.clone()).chain([stamped(Kind::Constants)?]);
            let (descriptions, graphs) = Graphs::decode(stamped(Kind::Graphs)?, places.collect())?;
            Some((Deferred::new(files.clone(), descriptions)?, graphs))
        };
        let (source, graphs) = match (cached(), &signature) {
            (Some((source, graphs)), _) => (Box::new(source) as _, Some(graphs)),
            (None, Some(name)) => (signature_of(&*files.parse()?, name)?, None),
            (None, None) => (files.parse()?, None),
        };
        Ok((Self { files, signature, graphs }, source))
    }

    /// The same for one of the signatures of `source`, with that signature.
    pub fn signature(&self, source: &dyn Source, name: &str) -> Result<Opened> {
        let own = Self { files: self.files.clone(), signature: Some(name.to_owned()), graphs: None };
        Ok((own, signature_of(source, name)?))
    }

    /// Fails if one of the model's files may have been overwritten.
    pub fn check_unchanged(&self) -> Result<()> {
        self.files.check_unchanged()
    }

    /// A plan from a saved graph, if one serves the call.
    pub fn plan(&self, source: &dyn Source, backends: &[Arc<dyn Backend>], symbols: &[i64]) -> Result<Option<Planned>> {
        self.graphs.as_ref().map_or(Ok(None), |graphs| graphs.plan(source, backends, symbols))
    }

    /// To be called before the source is lowered. If it says so, the plans so far must go, or weights are packed twice.
    pub fn yield_to_source(&self) -> bool {
        self.graphs.as_ref().is_some_and(Graphs::yield_to_source)
    }

    /// Encodes the model with graphs for `calls`, and hands `deliver` a function that writes it.
    pub fn save<T>(
        &self,
        source: &dyn Source,
        calls: Vec<Call>,
        deliver: impl FnOnce(&dyn Fn(&mut dyn Write) -> io::Result<()>) -> Result<T>,
    ) -> Result<T> {
        let Self { files, signature, graphs } = self;
        files
            .0
            .first()
            .ok_or_else(|| error!(Unsupported, "the model was not read from a file, so it cannot be saved"))?;
        files.check_unchanged()?;
        let mut sections = Vec::from_iter(files.0.iter().enumerate().map(|(number, (name, file))| Draft {
            kind: if number == 0 { Kind::Model } else { Kind::Neighbour },
            name,
            pieces: corten_formats::aligned(source.format(), number > 0, file.bytes()),
        }));
        let calls = calls.into_iter().chain(graphs.iter().flat_map(Graphs::calls));
        let cache = graphs::encode(source, signature.clone(), calls, Constants::new(&sections))?;
        sections.extend(signature.as_deref().map(|name| Draft { kind: Kind::Signature, name, pieces: Vec::new() }));
        for (kind, bytes) in [Kind::Graphs, Kind::Constants].into_iter().zip(cache) {
            sections.push(Draft { kind, name: STAMP, pieces: vec![bytes.into()] });
        }
        let delivered = deliver(&|to| {
            container::write(&sections, to)?;
            files.check_unchanged().map_err(io::Error::other)
        });
        files.0.iter().for_each(|(_, file)| file.release(0..file.size()));
        delivered
    }
}
