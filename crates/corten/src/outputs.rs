//! The results of one call.

use std::ops::Index;
use std::sync::Arc;

use corten_ir::{Item, Tensor, Value};

/// How a plan's results make up the model's outputs.
#[derive(Debug)]
pub(crate) struct Arrangement {
    items: Vec<Item<Value>>,
    names: Vec<String>,
}

impl Arrangement {
    pub fn new<'a>(names: impl Iterator<Item = &'a String>, items: Vec<Item<Value>>) -> Self {
        let names = names.zip(&items).flat_map(|(name, item)| {
            (0..item.tensors().len()).map(move |position| match item {
                Item::Sequence(_) => format!("{name}[{position}]"),
                _ => name.clone(),
            })
        });
        Self { names: names.collect(), items }
    }
}

/// Named tensors in the model's output order. Index by position or by name.
///
/// The tensors of a sequence `y` are called `y[0]`, `y[1]` and so on, and an absent output has none.
#[derive(Clone, Debug)]
pub struct Outputs {
    pub(crate) arrangement: Arc<Arrangement>,
    pub(crate) tensors: Vec<Tensor>,
}

impl Outputs {
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.iter().find_map(|(own, tensor)| (own == name).then_some(tensor))
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Tensor)> {
        self.arrangement.names.iter().map(String::as_str).zip(&self.tensors)
    }

    pub fn into_tensors(self) -> Vec<Tensor> {
        self.tensors
    }

    /// One item for each of the model's outputs.
    pub fn into_items(self) -> Vec<Item<Tensor>> {
        let mut tensors = self.tensors.into_iter();
        self.arrangement.items.iter().map(|item| item.refill(&mut tensors)).collect()
    }
}

impl Index<usize> for Outputs {
    type Output = Tensor;

    fn index(&self, position: usize) -> &Tensor {
        &self.tensors[position]
    }
}

impl Index<&str> for Outputs {
    type Output = Tensor;

    /// Panics if the model has no such output; [`Outputs::get`] does not.
    fn index(&self, name: &str) -> &Tensor {
        self.get(name)
            .unwrap_or_else(|| panic!("the model has no output {name:?}; it has {:?}", self.arrangement.names))
    }
}
