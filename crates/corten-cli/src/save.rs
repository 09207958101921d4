//! Writes a call's results to a file, whole or not at all.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Cursor, Seek, Write};
use std::path::Path;

use corten::{Outputs, Result};
use corten_ir::{ensure, error};

use crate::npy;

fn is_npy(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("npy"))
}

/// Refuses, before any work is done, a destination that cannot hold the results or that is one of the `sources`.
pub(crate) fn check<'a>(path: &Path, outputs: usize, mut sources: impl Iterator<Item = &'a Path>) -> Result<()> {
    ensure!(!is_npy(path) || outputs == 1, Input, "the model has {outputs} outputs, so save them as .npz, not .npy");
    let destination = path.canonicalize().ok().filter(|path| path.is_file());
    let is_source = destination.is_some() && sources.any(|source| source.canonicalize().ok() == destination);
    ensure!(!is_source, Input, "{} is being read, so the results will not be written over it", path.display());
    Ok(())
}

pub(crate) fn save(path: &Path, outputs: &Outputs) -> Result<()> {
    write(path, |file| encode(file, path, outputs))
}

/// Somewhere that a file's contents can go.
pub(crate) trait Sink: Write + Seek {}

impl<T: Write + Seek> Sink for T {}

pub(crate) fn write(path: &Path, fill: impl FnOnce(&mut dyn Sink) -> io::Result<()>) -> Result<()> {
    let written = match fs::metadata(path) {
        // A pipe or a device can be neither replaced nor rewound.
        Ok(existing) if !existing.is_file() => {
            let mut bytes = Cursor::new(Vec::new());
            fill(&mut bytes).and_then(|()| fs::write(path, bytes.into_inner()))
        }
        _ => replace(path, |mut file| fill(&mut file)),
    };
    written.map_err(|cause| error!(Io, "cannot write {}: {cause}", path.display()))
}

fn encode(file: impl Write + Seek, path: &Path, outputs: &Outputs) -> io::Result<()> {
    // A model may list one value twice, but a zip holds each name once.
    let mut names = HashSet::new();
    match is_npy(path) {
        true => npy::write_npy(file, &outputs[0]),
        false => npy::write_npz(file, outputs.iter().filter(|&(name, _)| names.insert(name))),
    }
}

/// Writes beside the file that `path` leads to, then renames.
fn replace(path: &Path, write: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
    let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    let draft = tempfile::Builder::new().make_in(path.parent().unwrap_or(&path), |draft| File::create_new(draft))?;
    if let Ok(existing) = fs::metadata(&path) {
        draft.as_file().set_permissions(existing.permissions())?;
    }
    write(draft.as_file())?;
    draft.as_file().sync_all()?;
    draft.persist(path)?;
    Ok(())
}
