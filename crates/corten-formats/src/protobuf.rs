//! Walks a protobuf's fields without decoding them.

use std::ops::Range;

use corten_ir::Result;
use corten_ir::limits::Limit;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};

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

/// A message's fields, up to any damage.
pub fn fields(message: &[u8]) -> impl Iterator<Item = Field<'_>> {
    std::iter::successors(field(message, 0), |last| field(message, last.end))
}

/// Fails if a message has too many fields. Those of the messages in field `path[0]` count too, and so on down the path.
pub fn limit_fields(message: &[u8], path: &[u32], limit: Limit) -> Result<()> {
    fn count(message: &[u8], path: &[u32], limit: Limit, before: usize) -> Result<usize> {
        fields(message).try_fold(before, |total, Field { number, contents, .. }| match (path, contents) {
            ([next, rest @ ..], Some(inner)) if number == *next && total < limit.most as usize => {
                count(inner, rest, limit, total + 1)
            }
            _ => limit.check(total + 1).map(|()| total + 1),
        })
    }
    count(message, path, limit, 0).map(drop)
}
