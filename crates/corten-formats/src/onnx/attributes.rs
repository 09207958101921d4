//! A node's attributes.

use std::sync::Arc;

use corten_ir::{Result, Tensor};
use prost::bytes::Bytes;

use super::model::Block;
use super::proto;
use super::tensors::Weights;

/// A single value is a list of one. A clone shares the contents.
#[derive(Clone)]
pub enum Attribute {
    Ints(Arc<[i64]>),
    Floats(Arc<[f32]>),
    Texts(Arc<[String]>),
    Tensor(Tensor),
    Block(Arc<Block>),
}

impl Attribute {
    /// One that is neither a subgraph nor a reference to a function's attribute.
    pub fn plain(message: &proto::Attribute, weights: &mut Weights) -> Result<Self> {
        use proto::Attribute as Message;
        let text = |bytes: &Bytes| String::from_utf8_lossy(bytes).into_owned();
        // Old files state no kind, and some writers leave out a value that is zero.
        Ok(match message {
            Message { t: Some(tensor), .. } => Self::Tensor(weights.dense(tensor)?),
            Message { sparse_tensor: Some(tensor), .. } => Self::Tensor(weights.sparse(tensor)?),
            Message { kind: 1, .. } | Message { kind: 0, f: Some(_), .. } => Self::Floats([message.f()].into()),
            Message { kind: 2, .. } | Message { kind: 0, i: Some(_), .. } => Self::Ints([message.i()].into()),
            Message { kind: 3, .. } | Message { kind: 0, s: Some(_), .. } => {
                Self::Texts([message.s.as_ref().map(text).unwrap_or_default()].into())
            }
            _ if message.kind == 6 || !message.floats.is_empty() => Self::Floats(message.floats[..].into()),
            _ if message.kind == 8 || !message.strings.is_empty() => {
                Self::Texts(message.strings.iter().map(text).collect())
            }
            _ => Self::Ints(message.ints[..].into()),
        })
    }

    /// How many values it lists. A tensor or a subgraph is one.
    pub fn count(&self) -> usize {
        match self {
            Self::Ints(values) => values.len(),
            Self::Floats(values) => values.len(),
            Self::Texts(values) => values.len(),
            Self::Tensor(_) | Self::Block(_) => 1,
        }
    }
}

/// Sorted by name.
#[derive(Default)]
pub struct Attributes(Vec<(String, Attribute)>);

impl Attributes {
    /// Of several with one name, the first counts.
    pub fn new(mut all: Vec<(String, Attribute)>) -> Self {
        all.sort_by(|a, b| a.0.cmp(&b.0));
        all.dedup_by(|a, b| a.0 == b.0);
        Self(all)
    }

    pub fn find(&self, name: &str) -> Option<&(String, Attribute)> {
        self.0.binary_search_by(|(own, _)| own.as_str().cmp(name)).ok().map(|position| &self.0[position])
    }

    pub fn iter(&self) -> impl Iterator<Item = &(String, Attribute)> {
        self.0.iter()
    }
}
