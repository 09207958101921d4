//! Importers: each turns one file format into a [`Source`]. [`tosa`] goes the other way.

#![forbid(unsafe_code)]

pub mod armnn;
mod flatbuffer;
pub mod layers;
pub mod lc0;
mod lookalikes;
pub mod onnx;
pub mod paddle;
pub mod tflite;
pub mod tosa;

use std::path::Path;
use std::sync::Arc;

use corten_ir::{Memory, Result, Source, bail};

/// Opens a file that a model refers to, by its path from the model's folder.
pub type Neighbours<'a> = &'a dyn Fn(&Path) -> Result<Arc<dyn Memory>>;

/// Parses a model, telling its format from its content. Its `name` serves only to find files that go with it.
pub fn parse(file: Arc<dyn Memory>, name: &Path, neighbours: Neighbours) -> Result<Box<dyn Source>> {
    if let Some(network) = lc0::parse(file.bytes())? {
        return Ok(Box::new(network));
    }
    if tflite::is_tflite(file.bytes()) {
        return Ok(Box::new(tflite::parse(&file)?));
    }
    if let Some(model) = paddle::parse(file.bytes(), name, neighbours)? {
        return Ok(Box::new(model));
    }
    if let Some(what) = lookalikes::describe(file.bytes()) {
        bail!(Model, "the file is {what}");
    }
    if armnn::is_armnn(file.bytes()) {
        return Ok(Box::new(armnn::parse(&file)?));
    }
    // ONNX has no signature, so it comes last.
    match onnx::parse(file, neighbours)? {
        Some(model) => Ok(Box::new(model)),
        None => bail!(Model, "the file is in no format that Corten reads"),
    }
}
