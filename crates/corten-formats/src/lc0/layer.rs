//! A run of weights, which has no shape in the file.

use std::sync::RwLock;

use corten_ir::{DType, Result, Scalar, Tensor, bail, ensure, fallible};
use once_cell::race::OnceBox;
use prost::bytes::{Buf, BufMut};
use prost::encoding::{DecodeContext, WireType};
use prost::{DecodeError, Message};

#[derive(Message)]
struct Stored {
    #[prost(float, tag = "1")]
    least: f32,
    #[prost(float, tag = "2")]
    most: f32,
    #[prost(bytes = "vec", tag = "3")]
    bytes: Vec<u8>,
    #[prost(int32, tag = "4")]
    encoding: i32,
}

impl Stored {
    fn to_floats(&self) -> Result<Vec<f32>> {
        let dtype = match self.encoding {
            0 | 1 => DType::U16,
            2 => DType::F16,
            3 => DType::BF16,
            4 => DType::F32,
            other => bail!(Unsupported, "weights in encoding {other}"),
        };
        let len = self.bytes.len();
        ensure!(len.is_multiple_of(dtype.size()), Model, "a layer of {len} bytes holds no whole number of {dtype}");
        let stored = (0..len / dtype.size()).map(|index| Scalar::load(dtype, &self.bytes, index).float() as f32);
        let spread = |along: f32| self.least * (1.0 - along) + self.most * along;
        fallible::collect(stored.map(|number| if dtype.is_float() { number } else { spread(number / 65535.0) }))
    }
}

/// Decoded at its first use, so that every plan sees the same tensor and the stored form can go.
#[derive(Debug, Default)]
pub struct Layer(RwLock<Stored>, OnceBox<Tensor>);

impl Layer {
    /// The weights as a vector of `float32`.
    pub fn tensor(&self) -> Result<Tensor> {
        let decode = || -> Result<_> {
            let floats = self.0.read().expect("decoding does not panic").to_floats()?;
            Tensor::new(&[floats.len()], floats).map(Box::new)
        };
        let tensor = self.1.get_or_try_init(decode)?;
        // No thread waits for another's decoding, which in a forked child would never end.
        _ = self.0.try_write().map(|mut stored| *stored = Stored::default());
        Ok(tensor.clone())
    }

    pub fn is_present(&self) -> bool {
        !self.tensor().is_ok_and(|tensor| tensor.is_empty())
    }
}

/// Layers are only ever read.
impl Message for Layer {
    fn merge_field(
        &mut self,
        tag: u32,
        wire_type: WireType,
        bytes: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), DecodeError> {
        self.0.get_mut().expect("decoding does not panic").merge_field(tag, wire_type, bytes, context)
    }

    fn clear(&mut self) {
        *self = Self::default();
    }

    fn encode_raw(&self, _: &mut impl BufMut) {}

    fn encoded_len(&self) -> usize {
        0
    }
}
