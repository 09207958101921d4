//! Writes a call's results to a file, whole or not at all.

use std::collections::HashSet;
use std::io::{self, Seek, Write};
use std::path::Path;

pub(crate) use corten::writing::write;
use corten::{Outputs, Result};
use corten_ir::ensure;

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

fn encode(file: impl Write + Seek, path: &Path, outputs: &Outputs) -> io::Result<()> {
    // A model may list one value twice, but a zip holds each name once.
    let mut names = HashSet::new();
    match is_npy(path) {
        true => npy::write_npy(file, &outputs[0]),
        false => npy::write_npz(file, outputs.iter().filter(|&(name, _)| names.insert(name))),
    }
}
