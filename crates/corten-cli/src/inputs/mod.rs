//! A call's inputs: read from the files on the command line, or generated.

mod files;
mod generated;
mod layout;
mod normalize;
mod picture;
mod pixels;
mod resample;

use corten::Tensor;
use serde::Serialize;

pub(crate) use files::FileArgs;
pub(crate) use generated::SizeArgs;

#[derive(Serialize)]
pub(crate) struct Input {
    pub name: String,
    dtype: &'static str,
    shape: Vec<usize>,
    /// `None` if it was generated.
    file: Option<String>,
    /// How it was made from a picture.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub picture: Option<String>,
    /// The open sizes that nothing gave, and that were taken as 1.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    assumed: Vec<String>,
    #[serde(skip)]
    tensor: Tensor,
}

impl Input {
    fn new(name: &str, tensor: Tensor) -> Self {
        let (dtype, shape) = (tensor.dtype().name(), tensor.shape().to_vec());
        Self { name: name.to_owned(), dtype, shape, file: None, picture: None, assumed: Vec::new(), tensor }
    }

    /// As `Model::run` takes it.
    pub fn named(&self) -> (&str, Tensor) {
        (&self.name, self.tensor.clone())
    }

    pub fn row(&self) -> [String; 3] {
        let origin = match (&self.file, &self.assumed[..]) {
            (Some(file), _) => file.clone(),
            (None, []) => "generated".to_owned(),
            (None, assumed) => format!("generated, taking {} as 1", assumed.join(" and ")),
        };
        [self.name.clone(), format!("{} {:?}", self.dtype, self.shape), origin]
    }
}
