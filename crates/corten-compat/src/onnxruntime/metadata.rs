//! What a model states about itself.

use std::collections::BTreeMap;
use std::ffi::c_char;
use std::ptr;

use corten::{Model, Result};

use super::memory::Allocator;
use super::session::Session;
use super::{Status, release, status};
use crate::ffi::{In, Out, Text};

/// `OrtModelMetadata`
pub struct Metadata {
    /// The producer, the graph's name, the domain, and the descriptions of the model and of the graph.
    pub texts: [String; 5],
    pub version: i64,
    /// The author's own entries.
    pub custom: BTreeMap<String, String>,
}

impl Metadata {
    pub fn of(model: &Model) -> Self {
        let mut stated = model.metadata();
        let custom = stated.split_off(stated.iter().position(|(key, _)| key == "opset").map_or(0, |last| last + 1));
        let mut stated = BTreeMap::from_iter(stated);
        let keys = ["producer", "graph_name", "domain", "description", "graph_description"];
        Self {
            texts: keys.map(|key| stated.remove(key).unwrap_or_default()),
            version: stated.get("model_version").and_then(|version| version.parse().ok()).unwrap_or(i64::MAX),
            custom: custom.into_iter().collect(),
        }
    }
}

extern "C" fn SessionGetModelMetadata(session: In<Session>, out: Out<Option<Box<Metadata>>>) -> Status {
    status(|| out.give(|| Ok(Metadata::of(&session.get()?.model))))
}

extern "C" fn text<const WHICH: usize>(
    metadata: In<Metadata>,
    allocator: In<Allocator>,
    out: Out<*mut c_char>,
) -> Status {
    status(|| out.set(allocator.get()?.text(&metadata.get()?.texts[WHICH])?))
}

extern "C" fn ModelMetadataGetVersion(metadata: In<Metadata>, out: Out<i64>) -> Status {
    status(|| out.set(metadata.get()?.version))
}

extern "C" fn ModelMetadataLookupCustomMetadataMap(
    metadata: In<Metadata>,
    allocator: In<Allocator>,
    key: Text,
    out: Out<*mut c_char>,
) -> Status {
    status(|| match metadata.get()?.custom.get(key.get()?) {
        Some(value) => out.set(allocator.get()?.text(value)?),
        None => out.set(ptr::null_mut()),
    })
}

extern "C" fn ModelMetadataGetCustomMetadataMapKeys(
    metadata: In<Metadata>,
    allocator: In<Allocator>,
    out: Out<*mut *mut c_char>,
    count: Out<i64>,
) -> Status {
    status(|| {
        let (custom, allocator) = (&metadata.get()?.custom, allocator.get()?);
        count.set(custom.len() as i64)?;
        out.set(allocator.array(custom.keys().map(|key| allocator.text(key)).collect::<Result<_>>()?)?)
    })
}

slots! {
    SessionGetModelMetadata,
    ModelMetadataGetProducerName = text::<0>,
    ModelMetadataGetGraphName = text::<1>,
    ModelMetadataGetDomain = text::<2>,
    ModelMetadataGetDescription = text::<3>,
    ModelMetadataGetGraphDescription = text::<4>,
    ModelMetadataGetVersion,
    ModelMetadataLookupCustomMetadataMap,
    ModelMetadataGetCustomMetadataMapKeys,
    ReleaseModelMetadata = release::<Metadata>,
}
