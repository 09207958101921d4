//! Tensors in the caller's buffer and in flash. Their places are constants, so the compiler drops these checks.

use bytemuck::Pod;

/// Of the buffer, and of each tensor in it.
pub const ALIGNMENT: usize = 8;

/// All of the buffer but the tensor that a step writes.
pub struct Others<'a> {
    below: &'a [u8],
    above: &'a [u8],
    above_start: usize,
}

/// The `LEN` elements at `offset`, to write, and the rest to read.
#[inline(always)]
pub fn split<T: Pod, const LEN: usize>(buffer: &mut [u8], offset: usize) -> (Others<'_>, &mut [T]) {
    let (below, rest) = buffer.split_at_mut(offset);
    let (own, above) = rest.split_at_mut(LEN * size_of::<T>());
    (Others { below, above, above_start: offset + own.len() }, bytemuck::cast_slice_mut(own))
}

impl<'a> Others<'a> {
    #[inline(always)]
    pub fn tensor<T: Pod, const LEN: usize>(&self, offset: usize) -> &'a [T] {
        let from = offset.checked_sub(self.above_start).map_or_else(|| &self.below[offset..], |at| &self.above[at..]);
        bytemuck::cast_slice(&from[..LEN * size_of::<T>()])
    }
}

/// An element of a constant, which is a string of bytes so that it compiles quickly.
#[inline(always)]
pub fn constant<const SIZE: usize>(bytes: &[u8], index: usize) -> [u8; SIZE] {
    bytes.as_chunks().0[index]
}
