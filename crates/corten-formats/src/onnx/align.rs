//! The same model, with each large tensor that it holds on a cache line.

use corten_ir::Tensor;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};

use crate::padding::{FILLER, LENGTH_BYTES, Pieces, wide_length};

#[derive(Clone, Copy, PartialEq)]
enum Message {
    Model,
    Graph,
    Node,
    Attribute,
    Tensor,
    Elements,
}

impl Message {
    /// What one of its fields holds, if weights may be in there.
    fn field(self, number: u32) -> Option<Self> {
        Some(match (self, number) {
            (Self::Model, 7) | (Self::Attribute, 6) => Self::Graph,
            (Self::Graph, 1) => Self::Node,
            (Self::Node, 5) => Self::Attribute,
            (Self::Graph | Self::Attribute, 5) => Self::Tensor,
            (Self::Tensor, 4 | 9 | 10) => Self::Elements,
            _ => return None,
        })
    }
}

/// Deeper subgraphs are copied as they are.
const DEEPEST: usize = 32;

/// `None` if the file is no protobuf.
pub(crate) fn align(file: &[u8]) -> Option<Pieces<'_>> {
    let mut pieces = Pieces::default();
    copy(Message::Model, file, 0, &mut pieces).map(|()| pieces)
}

fn copy<'a>(message: Message, bytes: &'a [u8], depth: usize, to: &mut Pieces<'a>) -> Option<()> {
    let (mut rest, mut copied) = (bytes, 0);
    while !rest.is_empty() {
        let start = bytes.len() - rest.len();
        let (number, wire_type) = decode_key(&mut rest).ok()?;
        let key_end = bytes.len() - rest.len();
        skip_field(wire_type, number, &mut rest, DecodeContext::default()).ok()?;
        let end = bytes.len() - rest.len();
        let is_large = wire_type == WireType::LengthDelimited && end - start > Tensor::SMALL && depth < DEEPEST;
        if let Some(inner) = message.field(number).filter(|_| is_large) {
            let mut contents = &bytes[key_end..end];
            decode_varint(&mut contents).ok()?;
            to.push(&bytes[copied..start]);
            if inner == Message::Elements {
                to.fill(key_end - start + LENGTH_BYTES);
            }
            to.push(&bytes[start..key_end]);
            let (length, first) = (to.push(wide_length(0)), to.len);
            match inner {
                Message::Elements => drop(to.push(contents)),
                _ => copy(inner, contents, depth + 1, to)?,
            }
            (to.pieces[length], copied) = (wide_length(to.len - first).into(), end);
        } else if message == Message::Tensor && number == FILLER {
            to.push(&bytes[copied..start]);
            copied = end;
        }
    }
    to.push(&bytes[copied..]);
    Some(())
}
