//! Writes results to files, whole or not at all.

use std::fmt;
use std::path::{Path, PathBuf};

pub(crate) use corten::writing::write;
use corten::{Model, Outputs, Result};
use corten_ir::ensure;
use corten_tools::inputs::FileArgs;
use corten_tools::npy;
use corten_tools::text::printable;
use serde::Serialize;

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

/// The same for all paths to one file, which need not exist yet.
pub(crate) fn resolved(path: &Path) -> PathBuf {
    let in_folder = || Some(path.with_file_name(".").canonicalize().ok()?.join(path.file_name()?));
    path.canonicalize().ok().or_else(in_folder).unwrap_or_else(|| path.to_owned())
}

/// The model's own file, then those of its weights and inputs.
pub(crate) fn sources(model: &Model, files: &FileArgs) -> impl Iterator<Item = PathBuf> {
    model.paths().iter().cloned().chain(files.paths(model.inputs()))
}

pub(crate) fn check_not_read(path: &Path, mut sources: impl Iterator<Item = PathBuf>) -> Result<()> {
    let target = resolved(path);
    let is_source = path.is_file() && sources.any(|source| resolved(&source) == target);
    ensure!(!is_source, Input, "{} is being read, so the results will not be written over it", path.display());
    Ok(())
}

pub(crate) fn check_holds(path: &Path, outputs: usize) -> Result<()> {
    ensure!(!is_npy(path) || outputs == 1, Input, "the model has {outputs} outputs, so save them as .npz, not .npy");
    Ok(())
}

pub(crate) fn outputs(path: &Path, outputs: &Outputs) -> Result<()> {
    // One output may be a sequence, or absent.
    check_holds(path, outputs.iter().len())?;
    write(path, |file| match is_npy(path) {
        true => npy::write_npy(file, &outputs[0]),
        false => npy::write_npz(file, outputs.iter()),
    })
}
