//! Importers: each turns one file format into a [`Source`]. `tosa` goes the other way. Each is a Cargo feature.

#![forbid(unsafe_code)]
// Formats share code, and none uses all of it.
#![cfg_attr(not(all(feature = "armnn", feature = "onnx", feature = "paddle")), allow(unused))]

#[cfg(feature = "armnn")]
pub mod armnn;
#[cfg(any(feature = "onnx", feature = "paddle"))]
mod filler;
#[cfg(feature = "tflite")]
mod flatbuffer;
pub mod layers;
#[cfg(feature = "lc0")]
pub mod lc0;
mod lookalikes;
mod lowering;
#[cfg(feature = "onnx")]
pub mod onnx;
#[cfg(feature = "paddle")]
pub mod paddle;
#[cfg(any(feature = "onnx", feature = "paddle"))]
mod protobuf;
pub mod stored;
#[cfg(feature = "tflite")]
pub mod tflite;
#[cfg(feature = "tosa")]
pub mod tosa;

use std::borrow::Cow;
use std::path::Path;
use std::sync::Arc;

use corten_ir::{Error, Memory, Result, Source, ensure, error};

/// Each format's name, and whether this build reads it.
pub const FORMATS: [(&str, bool); 5] = [
    ("ONNX", cfg!(feature = "onnx")),
    ("TFLite", cfg!(feature = "tflite")),
    ("Paddle", cfg!(feature = "paddle")),
    ("Lc0", cfg!(feature = "lc0")),
    ("Arm NN", cfg!(feature = "armnn")),
];

/// Opens a file that a model refers to, by its path from the model's folder.
pub type Neighbours<'a> = &'a dyn Fn(&Path) -> Result<Arc<dyn Memory>>;

/// Parses a model, telling its format from its content. Its `name` serves only to find files that go with it.
pub fn parse(file: Arc<dyn Memory>, name: &Path, neighbours: Neighbours) -> Result<Box<dyn Source>> {
    let source = survey(file, name, neighbours)?;
    refuse_lacking(&*source).map(|()| source)
}

fn refuse_lacking(source: &dyn Source) -> Result<()> {
    let lacking = source.lacking();
    ensure!(lacking.is_empty(), Unsupported, "the model uses what Corten lacks:\n  {}", lacking.join("\n  "));
    Ok(())
}

/// As [`parse`], but also for a model that is [lacking](Source::lacking) something, and so must not be lowered.
pub fn survey(file: Arc<dyn Memory>, name: &Path, neighbours: Neighbours) -> Result<Box<dyn Source>> {
    #[cfg(feature = "lc0")]
    if let Some(network) = lc0::parse(file.bytes())? {
        return Ok(Box::new(network));
    }
    #[cfg(feature = "tflite")]
    if tflite::is_tflite(file.bytes()) {
        return Ok(Box::new(tflite::parse(&file)?));
    }
    #[cfg(feature = "paddle")]
    if let Some(model) = paddle::parse(file.bytes(), name, neighbours)? {
        return Ok(Box::new(model));
    }
    if let Some(what) = lookalikes::describe(file.bytes()) {
        return Err(unreadable(what));
    }
    #[cfg(feature = "armnn")]
    if armnn::is_armnn(file.bytes()) {
        return Ok(Box::new(armnn::parse(&file)?));
    }
    // ONNX has no signature, so it comes last.
    #[cfg(feature = "onnx")]
    if let Some(model) = onnx::parse(file, neighbours)? {
        return Ok(Box::new(model));
    }
    Err(unreadable("in no format that Corten reads"))
}

/// One of a model's files in pieces, which make an equal file of the same format whose large tensors are aligned.
///
/// FlatBuffers and external data are aligned by their writers, and Lc0's weights are decoded, so those stay as they are.
pub fn aligned<'a>(format: &str, is_neighbour: bool, file: &'a [u8]) -> Vec<Cow<'a, [u8]>> {
    let pieces = match (format, is_neighbour) {
        #[cfg(feature = "onnx")]
        ("ONNX", false) => onnx::align(file).map(|aligned| aligned.pieces),
        #[cfg(feature = "paddle")]
        ("Paddle", true) => paddle::align(file).map(|aligned| aligned.pieces),
        _ => None,
    };
    pieces.unwrap_or_else(|| vec![file.into()])
}

fn unreadable(what: &str) -> Error {
    let left_out = Vec::from_iter(FORMATS.iter().filter(|(_, is_read)| !is_read).map(|&(name, _)| name));
    match left_out.is_empty() {
        true => error!(Model, "the file is {what}"),
        false => error!(Model, "the file is {what}\nThis build of Corten was made without {}.", left_out.join(", ")),
    }
}
