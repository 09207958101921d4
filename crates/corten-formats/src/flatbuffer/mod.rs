//! Reads FlatBuffers tables by field number, checking every offset.

mod options;

use std::ops::Range;

use corten_ir::{Element, Result, error};
pub use options::{Field, Options};

#[derive(Clone, Copy)]
pub struct Table<'a> {
    file: &'a [u8],
    start: usize,
    /// Each field's distance from `start`, or zero, as 16 bits.
    offsets: &'a [u8],
}

pub fn bytes(file: &[u8], start: usize, len: usize) -> Result<&[u8]> {
    file.get(start..).and_then(|rest| rest.get(..len)).ok_or_else(|| {
        error!(Model, "the file is damaged, or cut short at {} bytes: was its download complete?", file.len())
    })
}

pub fn read<T: Element>(file: &[u8], start: usize) -> Result<T> {
    bytes(file, start, size_of::<T>()).map(T::read)
}

/// Where the offset at `start` points.
fn follow(file: &[u8], start: usize) -> Result<usize> {
    Ok(start.saturating_add(read::<u32>(file, start)? as usize))
}

impl<'a> Table<'a> {
    pub fn root(file: &'a [u8]) -> Result<Self> {
        Self::behind(file, 0)
    }

    fn behind(file: &'a [u8], pointer: usize) -> Result<Self> {
        let start = follow(file, pointer)?;
        let index = start.wrapping_sub(read::<i32>(file, start)? as usize);
        let len = usize::from(read::<u16>(file, index)?);
        Ok(Self { file, start, offsets: bytes(file, index + 4, len.saturating_sub(4))? })
    }

    fn position(&self, field: usize) -> Option<usize> {
        let offset = self.offsets.get(2 * field..2 * field + 2).map(u16::read).filter(|&offset| offset != 0)?;
        Some(self.start + usize::from(offset))
    }

    pub fn optional<T: Element>(&self, field: usize) -> Result<Option<T>> {
        self.position(field).map(|start| read(self.file, start)).transpose()
    }

    /// A number that is zero unless it is given.
    pub fn number<T: Element + Default>(&self, field: usize) -> Result<T> {
        self.optional(field).map(Option::unwrap_or_default)
    }

    pub fn table(&self, field: usize) -> Result<Option<Self>> {
        self.position(field).map(|pointer| Self::behind(self.file, pointer)).transpose()
    }

    /// Where in the file the elements of a vector lie. An absent vector is empty.
    pub fn extent<T>(&self, field: usize) -> Result<Range<usize>> {
        let Some(pointer) = self.position(field) else { return Ok(0..0) };
        let start = follow(self.file, pointer)?;
        let len = (read::<u32>(self.file, start)? as usize).saturating_mul(size_of::<T>());
        bytes(self.file, start + 4, len).map(|_| start + 4..start + 4 + len)
    }

    pub fn numbers<T: Element>(&self, field: usize) -> Result<Vec<T>> {
        Ok(self.file[self.extent::<T>(field)?].chunks_exact(size_of::<T>()).map(T::read).collect())
    }

    pub fn text(&self, field: usize) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.file[self.extent::<u8>(field)?]).into_owned())
    }

    pub fn tables(&self, field: usize) -> Result<Vec<Self>> {
        self.extent::<u32>(field)?.step_by(4).map(|pointer| Self::behind(self.file, pointer)).collect()
    }
}
