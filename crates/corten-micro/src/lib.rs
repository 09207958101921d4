//! Runs a model on bare metal, in a buffer that the caller gives. It needs no std, allocator, files or threads.
//!
//! `corten convert model.tflite model.rs` writes the model as Rust that calls this crate and defines one [`Model`]:
//!
//! ```
//! # fn classify(model: &corten_micro::Model, buffer: &mut [u8], features: &[i8]) -> corten_micro::Result<i8> {
//! let mut session = model.start(buffer)?;
//! session.input::<i8>(0)?.copy_from_slice(features);
//! session.run()?;
//! let scores = session.output::<i8>(0)?;
//! # Ok(scores[0])
//! # }
//! ```

#![no_std]
#![forbid(unsafe_code)]

#[doc(hidden)]
pub mod kernels;
#[doc(hidden)]
pub mod memory;
mod number;
#[doc(hidden)]
pub mod real;

use core::fmt;
use core::ops::Range;

pub use number::Number;

pub type Result<T> = core::result::Result<T, Error>;

/// A model for inputs of fixed shapes. Its weights and code stay in flash.
pub struct Model {
    /// The size of the buffer that it works in, which may start at any address.
    pub buffer_bytes: usize,
    pub inputs: &'static [Port],
    pub outputs: &'static [Port],
    /// Takes the aligned buffer, and whether the model has yet to be run.
    #[doc(hidden)]
    pub compute: fn(&mut [u8], bool) -> Result<()>,
}

/// One of a model's inputs or outputs.
#[derive(Debug)]
pub struct Port {
    pub name: &'static str,
    /// The Rust type of its elements. Booleans are `u8`, and either 0 or 1.
    pub dtype: &'static str,
    pub shape: &'static [usize],
    /// The scale and zero point of a quantised port: `real = (stored - zero_point) * scale`.
    pub quantization: Option<(f32, i64)>,
    #[doc(hidden)]
    pub bytes: Range<usize>,
}

/// A model with its buffer, which also holds what a stateful model remembers.
pub struct Session<'a> {
    model: &'a Model,
    buffer: &'a mut [u8],
    is_fresh: bool,
    has_results: bool,
    /// A bit for each of the first 32 inputs, which is set once it has been handed out since the last run.
    filled: u32,
}

impl Model {
    /// Whatever `buffer` holds plays no part.
    pub fn start<'a>(&'a self, buffer: &'a mut [u8]) -> Result<Session<'a>> {
        if buffer.len() < self.buffer_bytes {
            return Err(Error::BufferTooSmall { needed: self.buffer_bytes, given: buffer.len() });
        }
        let aligned = buffer.as_ptr().addr().wrapping_neg() % memory::ALIGNMENT;
        Ok(Session { model: self, buffer: &mut buffer[aligned..], is_fresh: true, has_results: false, filled: 0 })
    }
}

impl Session<'_> {
    /// The elements of the input with this number. A run uses their memory again, so fill every input before each.
    pub fn input<T: Number>(&mut self, number: usize) -> Result<&mut [T]> {
        let bytes = bytes_of::<T>(self.model.inputs, number)?;
        self.has_results = false;
        self.filled |= 1u32.unbounded_shl(number as u32);
        Ok(bytemuck::cast_slice_mut(&mut self.buffer[bytes]))
    }

    pub fn run(&mut self) -> Result<()> {
        let number = self.filled.trailing_ones() as usize;
        if number < self.model.inputs.len().min(32) {
            return Err(Error::InputNotFilled { number });
        }
        (self.has_results, self.filled) = (false, 0);
        (self.model.compute)(self.buffer, self.is_fresh)?;
        (self.is_fresh, self.has_results) = (false, true);
        Ok(())
    }

    /// The elements of the output with this number, from a run until the next input is written.
    pub fn output<T: Number>(&self, number: usize) -> Result<&[T]> {
        let bytes = bytes_of::<T>(self.model.outputs, number)?;
        if self.has_results { Ok(bytemuck::cast_slice(&self.buffer[bytes])) } else { Err(Error::NoResults) }
    }

    /// Makes a stateful model forget its earlier runs.
    pub fn reset(&mut self) {
        self.is_fresh = true;
    }
}

fn bytes_of<T: Number>(ports: &[Port], number: usize) -> Result<Range<usize>> {
    match ports.get(number) {
        Some(port) if port.dtype == T::NAME => Ok(port.bytes.clone()),
        Some(port) => Err(Error::WrongType { holds: port.dtype, asked: T::NAME }),
        None => Err(Error::NoSuchPort { number, count: ports.len() }),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    BufferTooSmall { needed: usize, given: usize },
    NoSuchPort { number: usize, count: usize },
    WrongType { holds: &'static str, asked: &'static str },
    InputNotFilled { number: usize },
    NoResults,
    IndexOutsideAxis { index: i64, size: usize },
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::BufferTooSmall { needed, given } => write!(f, "the model needs {needed} bytes, but has {given}"),
            Self::NoSuchPort { number, count } => write!(f, "there is no port {number}; there are {count}"),
            Self::WrongType { holds, asked } => write!(f, "the port holds {holds}, not {asked}"),
            Self::InputNotFilled { number } => write!(f, "input {number} must be filled before each run"),
            Self::NoResults => f.write_str("the model has not run since its inputs were written"),
            Self::IndexOutsideAxis { index, size } => write!(f, "index {index} is outside an axis of size {size}"),
        }
    }
}

impl core::error::Error for Error {}

#[cfg(test)]
mod tests {
    use super::*;

    const PORT: &[Port] = &[Port { name: "x", dtype: "i64", shape: &[1], quantization: None, bytes: 0..8 }];
    const DOUBLE: Model = Model {
        buffer_bytes: 15,
        inputs: PORT,
        outputs: PORT,
        compute: |buffer, _| {
            memory::split::<i64, 1>(buffer, 0).1[0] *= 2;
            Ok(())
        },
    };

    #[test]
    fn the_buffer_may_start_anywhere() {
        for start in 0..8 {
            let mut buffer = [0xff; 24];
            let mut session = DOUBLE.start(&mut buffer[start..start + 15]).unwrap();
            session.input::<i64>(0).unwrap()[0] = 21;
            session.run().unwrap();
            assert_eq!(session.output::<i64>(0), Ok(&[42][..]));
        }
    }

    #[test]
    fn misuse_is_an_error() {
        let mut buffer = [0; 15];
        assert_eq!(DOUBLE.start(&mut buffer[1..]).err(), Some(Error::BufferTooSmall { needed: 15, given: 14 }));
        let mut session = DOUBLE.start(&mut buffer).unwrap();
        assert_eq!(session.input::<f32>(0), Err(Error::WrongType { holds: "i64", asked: "f32" }));
        assert_eq!(session.input::<i64>(1), Err(Error::NoSuchPort { number: 1, count: 1 }));
        assert_eq!(session.output::<i64>(0), Err(Error::NoResults));
        session.input::<i64>(0).unwrap();
        session.run().unwrap();
        assert_eq!(session.run(), Err(Error::InputNotFilled { number: 0 }));
        session.input::<i64>(0).unwrap();
        assert_eq!(session.output::<i64>(0), Err(Error::NoResults));
    }
}
