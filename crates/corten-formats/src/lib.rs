//! Importers: each turns one file format into a [`Source`].

#![forbid(unsafe_code)]

use std::path::Path;
use std::sync::Arc;

use corten_ir::{Memory, Result, Source, bail};

/// Opens a file that a model refers to, by its path from the model's folder.
pub type Neighbours<'a> = &'a dyn Fn(&Path) -> Result<Arc<dyn Memory>>;

/// Parses a model, telling its format from its content.
pub fn parse(_file: Arc<dyn Memory>, _neighbours: Neighbours) -> Result<Box<dyn Source>> {
    bail!(Model, "the file is in no format that Corten reads")
}
