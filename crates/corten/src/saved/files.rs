//! The files that a model was read from. They are the lasting part of a saved model: a published format keeps its
//! meaning whatever becomes of the IR.

use std::cell::RefCell;
use std::path::{Component, Path};
use std::sync::Arc;

use corten_formats::Neighbours;
use corten_ir::{Memory, Result, Source, error};

/// The model's own file, then those that it refers to, each under its path from the model's folder.
#[derive(Default)]
pub(crate) struct Files(pub(super) Vec<(String, Arc<dyn Memory>)>);

/// The same on every system, and however the model spells it.
fn spelled(path: &Path) -> String {
    let parts = path.components().filter(|part| *part != Component::CurDir);
    Vec::from_iter(parts.map(|part| part.as_os_str().to_string_lossy())).join("/")
}

impl Files {
    /// Parses a model, and notes which files that takes.
    pub fn read(file: Arc<dyn Memory>, name: &Path, neighbours: Neighbours) -> Result<(Self, Box<dyn Source>)> {
        let files = RefCell::new(Self(vec![(spelled(name), file.clone())]));
        let source = corten_formats::parse(file.clone(), name, &|path| {
            let mut files = files.borrow_mut();
            if files.neighbour(path).is_err() {
                files.0.push((spelled(path), neighbours(path)?));
            }
            files.neighbour(path)
        });
        file.release(0..file.size());
        Ok((files.into_inner(), source?))
    }

    pub(super) fn parse(&self) -> Result<Box<dyn Source>> {
        self.check_unchanged()?;
        let (name, file) = &self.0[0];
        Self::read(file.clone(), Path::new(name), &|path| self.neighbour(path)).map(|(_, source)| source)
    }

    fn neighbour(&self, path: &Path) -> Result<Arc<dyn Memory>> {
        let wanted = spelled(path);
        let found = self.0[1..].iter().find(|(name, _)| *name == wanted);
        found.map(|(_, file)| file.clone()).ok_or_else(|| error!(Model, "the saved model lacks its file {wanted}"))
    }

    pub(super) fn check_unchanged(&self) -> Result<()> {
        self.0.iter().try_for_each(|(_, file)| file.check_unchanged())
    }
}
