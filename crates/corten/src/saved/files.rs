//! The files that a model was read from. They are the lasting part of a saved model: a published format keeps its
//! meaning whatever becomes of the IR.

use std::cell::RefCell;
use std::collections::HashMap;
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
        let opened = RefCell::new((Self(vec![(spelled(name), file.clone())]), HashMap::new()));
        let source = corten_formats::parse(file.clone(), name, &|path| {
            let (Self(files), numbers) = &mut *opened.borrow_mut();
            let name = spelled(path);
            if !numbers.contains_key(&name) {
                files.push((name.clone(), neighbours(path)?));
            }
            Ok(files[*numbers.entry(name).or_insert(files.len() - 1)].1.clone())
        });
        file.release(0..file.size());
        Ok((opened.into_inner().0, source?))
    }

    pub(super) fn parse(&self) -> Result<Box<dyn Source>> {
        self.check_unchanged()?;
        let ((name, file), others) = (&self.0[0], HashMap::<_, _>::from_iter(self.0[1..].iter().cloned()));
        let neighbour = |path: &Path| {
            let wanted = spelled(path);
            others.get(&wanted).cloned().ok_or_else(|| error!(Model, "the saved model lacks its file {wanted}"))
        };
        Self::read(file.clone(), Path::new(name), &neighbour).map(|(_, source)| source)
    }

    pub(super) fn check_unchanged(&self) -> Result<()> {
        self.0.iter().try_for_each(|(_, file)| file.check_unchanged())
    }
}
