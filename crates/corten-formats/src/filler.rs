//! Aligns the weights in files that are written as protobuf, by adding a field that readers pass over.

use std::borrow::Cow;

use corten_ir::Buffer;
use prost::encoding::{WireType, encode_key};

/// A field that no format uses.
pub const FILLER: u32 = 2047;
/// The filler's key and its length.
const LEAST_FILLER: usize = 3;
/// Lengths are written in this many bytes whatever their value, so that what follows one stays where it is.
pub const LENGTH_BYTES: usize = 5;

/// A file as it is put together: new bytes, and runs of the old file in between.
#[derive(Default)]
pub struct Pieces<'a> {
    pub pieces: Vec<Cow<'a, [u8]>>,
    pub len: usize,
}

impl<'a> Pieces<'a> {
    /// Returns the piece's number.
    pub fn push(&mut self, piece: impl Into<Cow<'a, [u8]>>) -> usize {
        self.pieces.push(piece.into());
        self.len += self.pieces[self.pieces.len() - 1].len();
        self.pieces.len() - 1
    }

    /// Adds a filler, unless what comes `ahead` bytes later is aligned without one. Returns its size.
    pub fn fill(&mut self, ahead: usize) -> usize {
        let missing = |extra: usize| (self.len + ahead + extra).wrapping_neg() % Buffer::ALIGNMENT;
        let mut field = Vec::new();
        if missing(0) > 0 {
            encode_key(FILLER, WireType::LengthDelimited, &mut field);
            field.push(missing(LEAST_FILLER) as u8);
            field.resize(LEAST_FILLER + missing(LEAST_FILLER), 0);
        }
        let len = field.len();
        self.push(field);
        len
    }
}

pub fn wide_length(len: usize) -> Vec<u8> {
    (0..LENGTH_BYTES)
        .map(|at| ((len as u64 >> (7 * at)) as u8 & 0x7f) | (u8::from(at + 1 < LENGTH_BYTES) << 7))
        .collect()
}
