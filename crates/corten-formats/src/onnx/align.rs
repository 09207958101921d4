//! The same model, with each large tensor that it holds on a cache line.

use corten_ir::Tensor;

use super::wire::{DEEPEST, Message};
use crate::filler::{FILLER, LENGTH_BYTES, Pieces, wide_length};
use crate::protobuf::{self, Field};

/// `None` if the file is no protobuf.
pub(crate) fn align(file: &[u8]) -> Option<Pieces<'_>> {
    let mut pieces = Pieces::default();
    copy(Message::Model, file, 0, &mut pieces).map(|()| pieces)
}

fn copy<'a>(message: Message, bytes: &'a [u8], depth: usize, to: &mut Pieces<'a>) -> Option<()> {
    let (mut start, mut copied) = (0, 0);
    while start < bytes.len() {
        let Field { number, key, end, contents } = protobuf::field(bytes, start)?;
        let large = contents.filter(|_| end - start > Tensor::SMALL && depth < DEEPEST);
        if let Some((inner, contents)) = message.field(number).zip(large) {
            to.push(&bytes[copied..start]);
            if inner == Message::Elements {
                to.fill(key.len() + LENGTH_BYTES);
            }
            to.push(&bytes[key]);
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
        start = end;
    }
    to.push(&bytes[copied..]);
    Some(())
}
