//! A call's inputs: read from files as users have them, or generated.

mod convert;
mod files;
mod generated;
mod layout;
mod normalize;
mod numbers;
mod picture;
mod pixels;
mod read;
mod resample;

use std::fmt;

use corten::{DType, Port, Quantization, Result, Tensor};
use corten_ir::ensure;
use serde::Serialize;

use convert::convert;
pub use files::FileArgs;
pub use generated::{Shape, SizeArgs};
pub use layout::Layout;
pub use normalize::{Normalize, NormalizeArgs};
pub use picture::{Fit, PictureArgs};
pub(crate) use pixels::Picture;
pub(crate) use read::{Content, Entry, read_path};

use crate::text::section;

#[derive(Clone, Serialize)]
pub struct Input {
    pub name: String,
    dtype: &'static str,
    shape: Vec<usize>,
    /// The file that it came from.
    pub file: Option<String>,
    pub generated: bool,
    /// How it was made from a picture.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub picture: Option<String>,
    /// How it was made from numbers of another type.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub converted: Option<String>,
    /// The open sizes that nothing gave, and that were taken as 1.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    assumed: Vec<String>,
    #[serde(skip)]
    pub tensor: Tensor,
}

impl Input {
    pub fn new(name: &str, tensor: Tensor) -> Self {
        let (dtype, shape) = (tensor.dtype().name(), tensor.shape().to_vec());
        let (file, generated, picture, converted, assumed) = Default::default();
        Self { name: name.to_owned(), dtype, shape, file, generated, picture, converted, assumed, tensor }
    }

    /// `array` in the type of `port`.
    pub(crate) fn from_array(port: &Port, array: Tensor, quantization: Option<Quantization>) -> Result<Self> {
        if array.dtype() == port.dtype {
            return Ok(Self::new(&port.name, array));
        }
        let are_levels = array.dtype() == DType::U8 && port.dtype.is_float() && array.shape().len() > 2;
        ensure!(!are_levels, Input, "it holds uint8: scale it as the model expects, and save it as floats");
        let tensor = convert(array.scalars(), array.shape(), port, quantization)?;
        let verb = if quantization.is_some() { "quantised" } else { "converted" };
        Ok(Self { converted: Some(format!("{verb} from {}", array.dtype())), ..Self::new(&port.name, tensor) })
    }

    pub(crate) fn read_from(self, file: &str) -> Self {
        Self { file: Some(file.to_owned()), ..self }
    }

    /// Whether an open size was taken as 1, or integers that may steer the model were.
    pub(crate) fn is_guessed(&self) -> bool {
        !self.assumed.is_empty() || (self.generated && !self.tensor.dtype().is_float())
    }

    /// As `Model::run` takes it.
    pub fn named(&self) -> (&str, Tensor) {
        (&self.name, self.tensor.clone())
    }

    /// Lists the first few under a title: a decoder has dozens.
    pub fn show(f: &mut fmt::Formatter, title: &str, inputs: &[Self]) -> fmt::Result {
        const MOST: usize = 6;
        section(f, title, inputs.iter().take(MOST).map(Self::row))?;
        if inputs.len() > MOST { writeln!(f, "  and {} more", inputs.len() - MOST) } else { Ok(()) }
    }

    pub fn row(&self) -> [String; 3] {
        let origin = match (self.generated, &self.assumed[..]) {
            (false, _) => self.file.clone().unwrap_or_default(),
            (true, []) => "generated".to_owned(),
            (true, assumed) => format!("generated, taking {} as 1", assumed.join(" and ")),
        };
        [self.name.clone(), format!("{} {:?}", self.dtype, self.shape), origin]
    }
}
