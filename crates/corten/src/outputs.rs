//! The results of one call.

use std::ops::Index;
use std::sync::Arc;

use corten_ir::Tensor;

/// Named tensors in the model's output order. Index by position or by name.
#[derive(Clone, Debug)]
pub struct Outputs {
    pub(crate) names: Arc<[String]>,
    pub(crate) tensors: Vec<Tensor>,
}

impl Outputs {
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.iter().find_map(|(own, tensor)| (own == name).then_some(tensor))
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Tensor)> {
        self.names.iter().map(String::as_str).zip(&self.tensors)
    }

    pub fn into_tensors(self) -> Vec<Tensor> {
        self.tensors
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
        self.get(name).unwrap_or_else(|| panic!("the model has no output {name:?}; it has {:?}", self.names))
    }
}
