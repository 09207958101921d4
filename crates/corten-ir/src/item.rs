//! What one input or output of a model holds.

use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use crate::{Result, bail};

/// Nearly always one tensor. ONNX also has sequences, and optionals, which are either their content or absent.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub enum Item<T> {
    #[default]
    Absent,
    Tensor(T),
    Sequence(Vec<T>),
}

impl<T> Item<T> {
    pub fn tensors(&self) -> &[T] {
        match self {
            Self::Absent => &[],
            Self::Tensor(tensor) => core::slice::from_ref(tensor),
            Self::Sequence(tensors) => tensors,
        }
    }

    pub fn into_tensor(self) -> Result<T> {
        match self {
            Self::Tensor(tensor) => Ok(tensor),
            Self::Sequence(_) => bail!(Model, "expected a tensor, got a sequence"),
            Self::Absent => bail!(Model, "expected a tensor, got nothing"),
        }
    }

    pub fn into_sequence(self) -> Result<Vec<T>> {
        match self {
            Self::Sequence(tensors) => Ok(tensors),
            Self::Tensor(_) => bail!(Model, "expected a sequence, got a tensor"),
            Self::Absent => bail!(Model, "expected a sequence, got nothing"),
        }
    }

    pub fn try_map<U, E>(self, mut change: impl FnMut(T) -> Result<U, E>) -> Result<Item<U>, E> {
        Ok(match self {
            Self::Absent => Item::Absent,
            Self::Tensor(tensor) => Item::Tensor(change(tensor)?),
            Self::Sequence(tensors) => Item::Sequence(tensors.into_iter().map(change).collect::<Result<_, E>>()?),
        })
    }

    /// An item of the same form, which holds the next of `tensors`.
    pub fn refill<U>(&self, tensors: &mut impl Iterator<Item = U>) -> Item<U> {
        match self {
            Self::Absent => Item::Absent,
            Self::Tensor(_) => tensors.next().map_or(Item::Absent, Item::Tensor),
            Self::Sequence(own) => Item::Sequence(tensors.take(own.len()).collect()),
        }
    }
}

impl<T> From<T> for Item<T> {
    fn from(tensor: T) -> Self {
        Self::Tensor(tensor)
    }
}
