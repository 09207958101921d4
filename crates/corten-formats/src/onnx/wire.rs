//! Walks a file's fields without decoding them.

use std::ops::Range;

use corten_ir::{Result, limits};
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};

/// The messages that may hold weights or other messages, in any number.
#[derive(Clone, Copy, PartialEq)]
pub enum Message {
    Model,
    Function,
    Graph,
    Node,
    Attribute,
    Sparse,
    Tensor,
    Elements,
}

impl Message {
    /// What one of its fields holds.
    pub fn field(self, number: u32) -> Option<Self> {
        Some(match (self, number) {
            (Self::Model, 25) => Self::Function,
            (Self::Model, 7) | (Self::Attribute, 6) => Self::Graph,
            (Self::Graph, 1) | (Self::Function, 7) => Self::Node,
            (Self::Node, 5) | (Self::Function, 11) => Self::Attribute,
            (Self::Graph, 15) | (Self::Attribute, 22) => Self::Sparse,
            (Self::Graph | Self::Attribute, 5) | (Self::Sparse, 1 | 2) => Self::Tensor,
            (Self::Tensor, 4 | 9 | 10) => Self::Elements,
            _ => return None,
        })
    }
}

/// Positions are in the message that has the field.
pub struct Field<'a> {
    pub number: u32,
    pub key: Range<usize>,
    pub end: usize,
    /// If it is a message, a string or a packed list.
    pub contents: Option<&'a [u8]>,
}

/// The field that starts at `start`. `None` at the end, or if the message is damaged there.
pub fn field(message: &[u8], start: usize) -> Option<Field<'_>> {
    let mut rest = message.get(start..).filter(|rest| !rest.is_empty())?;
    let (number, wire_type) = decode_key(&mut rest).ok()?;
    let key = start..message.len() - rest.len();
    skip_field(wire_type, number, &mut rest, DecodeContext::default()).ok()?;
    let end = message.len() - rest.len();
    let mut body = &message[key.end..end];
    let is_delimited = wire_type == WireType::LengthDelimited && decode_varint(&mut body).is_ok();
    Some(Field { number, key, end, contents: is_delimited.then_some(body) })
}

/// As deep as the decoder goes.
pub const DEEPEST: usize = 100;

/// Fails if decoding would take far more memory than the file's size. Damage is left for the decoder to report.
pub fn check(message: Message, bytes: &[u8]) -> Result<()> {
    fn count(message: Message, bytes: &[u8], depth: usize, total: &mut usize) -> Result<()> {
        for Field { number, contents, .. } in std::iter::successors(field(bytes, 0), |last| field(bytes, last.end)) {
            let Some(contents) = contents else { continue };
            *total += 1;
            limits::FIELDS.check(*total)?;
            if let Some(inner) = message.field(number).filter(|&inner| inner != Message::Elements && depth < DEEPEST) {
                count(inner, contents, depth + 1, total)?;
            }
        }
        Ok(())
    }
    count(message, bytes, 0, &mut 0)
}
