//! Writes results to files, whole or not at all.

use std::collections::HashSet;
use std::fmt;
use std::io::{self, Seek, Write};
use std::path::Path;

pub(crate) use corten::writing::write;
use corten::{Outputs, Result};
use corten_ir::ensure;
use serde::Serialize;

use crate::npy;
use crate::text::printable;

/// A report, and the files that were written with it.
#[derive(Serialize)]
pub(crate) struct WithFiles<T> {
    #[serde(flatten)]
    pub report: T,
    saved: Vec<String>,
}

impl<T> WithFiles<T> {
    pub fn new(report: T) -> Self {
        Self { report, saved: Vec::new() }
    }

    pub fn write(&mut self, path: &Path, text: String) -> Result<()> {
        self.saved.push(path.display().to_string());
        write(path, |file| file.write_all(text.as_bytes()))
    }
}

impl<T: fmt::Display> fmt::Display for WithFiles<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.report.fmt(f)?;
        self.saved.iter().try_for_each(|path| writeln!(f, "saved {}", printable(path)))
    }
}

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
