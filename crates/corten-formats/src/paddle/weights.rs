//! Reads a `.pdiparams`, which holds a model's weights.

use std::sync::Arc;

use corten_ir::{DType, Element, Memory, Result, Tensor, bail, ensure, error, limits};
use prost::Message;

use super::{program, proto};
use crate::filler::Pieces;
use crate::stored;

/// The tensors, which follow each other without names.
pub fn read(file: &Arc<dyn Memory>) -> Result<Vec<Tensor>> {
    if let Some(what) = crate::lookalikes::describe(file.bytes()).filter(|_| !file.bytes().starts_with(&[0; 12])) {
        bail!(Model, "the file is {what}");
    }
    let (mut rest, mut tensors) = (file.bytes(), Vec::new());
    while !rest.is_empty() {
        let Stored { dtype, shape, elements, .. } = next(&mut rest)?;
        let offset = file.bytes().len() - rest.len() - elements.len();
        limits::OPERATORS.check(tensors.len())?;
        tensors.push(stored::tensor(dtype, &shape, file, offset)?);
    }
    file.release(0..file.bytes().len());
    Ok(tensors)
}

/// One tensor in the file. Its header is a message, which the file puts after its length.
struct Stored<'a> {
    dtype: DType,
    shape: Vec<usize>,
    header: &'a [u8],
    elements: &'a [u8],
}

fn next<'a>(rest: &mut &'a [u8]) -> Result<Stored<'a>> {
    ensure!(number::<u32>(rest)? == 0, Model, "it does not hold Paddle's inference weights");
    // Offsets into sequences, which weights do not use.
    for _ in 0..number::<u64>(rest)? {
        number::<u64>(rest).and_then(|len| take(rest, len as usize))?;
    }
    let _version = number::<u32>(rest)?;
    let header = number::<u32>(rest).and_then(|len| take(rest, len as usize))?;
    let message = proto::Tensor::decode(header).map_err(|cause| error!(Model, "it is damaged: {cause}"))?;
    limits::RANK.check(message.sizes.len())?;
    let (dtype, shape) =
        (program::dtype(message.dtype)?, Vec::from_iter(message.sizes.iter().map(|&size| size as usize)));
    Ok(Stored { elements: take(rest, Tensor::byte_len(dtype, &shape)?)?, dtype, shape, header })
}

/// The same weights, with each large tensor on a cache line.
pub(crate) fn align(file: &[u8]) -> Option<Pieces<'_>> {
    let (mut rest, mut pieces) = (file, Pieces::default());
    while let unread @ [_, ..] = rest {
        let Stored { header, elements, .. } = next(&mut rest).ok()?;
        pieces.push(&unread[..unread.len() - rest.len() - elements.len() - header.len() - size_of::<u32>()]);
        let length = pieces.push(&[0; size_of::<u32>()]);
        pieces.push(header);
        let filler = if elements.len() > Tensor::SMALL { pieces.fill(0) } else { 0 };
        pieces.pieces[length] = ((header.len() + filler) as u32).to_le_bytes().to_vec().into();
        pieces.push(elements);
    }
    Some(pieces)
}

fn take<'a>(rest: &mut &'a [u8], len: usize) -> Result<&'a [u8]> {
    rest.split_off(..len).ok_or_else(|| error!(Model, "it is cut short: was its download complete?"))
}

fn number<T: Element>(rest: &mut &[u8]) -> Result<T> {
    take(rest, size_of::<T>()).map(T::read)
}
