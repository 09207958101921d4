//! Reads FlatBuffers tables by field number, checking every offset.

mod flexible;
mod options;

use std::cell::Cell;
use std::ops::Range;

use corten_ir::{Element, Result, error, fallible, limits};
pub use options::{Field, Options};

/// Any number of offsets may point at one table or vector, so a small file can stand for a huge one. All that is read
/// or copied is therefore paid for, from an allowance of a few times the file's size.
pub struct File<'a> {
    bytes: &'a [u8],
    allowance: Cell<usize>,
}

const TIMES_READ: usize = 4;
const LEAST_ALLOWANCE: usize = 1 << 20;
/// A table takes at least an offset to it, and one to its list of fields.
const TABLE_BYTES: usize = 8;

impl<'a> File<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, allowance: Cell::new(bytes.len().saturating_mul(TIMES_READ).max(LEAST_ALLOWANCE)) }
    }

    pub fn root(&self) -> Result<Table<'_>> {
        Table::behind(self, 0)
    }
}

#[derive(Clone, Copy)]
pub struct Table<'a> {
    file: &'a File<'a>,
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
    fn behind(file: &'a File<'a>, pointer: usize) -> Result<Self> {
        let start = follow(file.bytes, pointer)?;
        let index = start.wrapping_sub(read::<i32>(file.bytes, start)? as usize);
        let len = usize::from(read::<u16>(file.bytes, index)?);
        let table = Self { file, start, offsets: bytes(file.bytes, index + 4, len.saturating_sub(4))? };
        table.pay(TABLE_BYTES).map(|()| table)
    }

    /// Pays for reading or copying so many of the file's bytes.
    pub fn pay(&self, bytes: usize) -> Result<()> {
        let left = self.file.allowance.get().checked_sub(bytes);
        left.map(|left| self.file.allowance.set(left)).ok_or_else(|| {
            error!(Model, "the file's tables repeat each other, past Corten's limit of {TIMES_READ} times its size")
        })
    }

    /// Pays for some of the file's bytes, and returns them.
    pub fn take(&self, extent: Range<usize>) -> Result<&'a [u8]> {
        let taken = bytes(self.file.bytes, extent.start, extent.len())?;
        self.pay(taken.len()).map(|()| taken)
    }

    fn position(&self, field: usize) -> Option<usize> {
        let offset = self.offsets.get(2 * field..2 * field + 2).map(u16::read).filter(|&offset| offset != 0)?;
        Some(self.start + usize::from(offset))
    }

    pub fn optional<T: Element>(&self, field: usize) -> Result<Option<T>> {
        self.position(field).map(|start| read(self.file.bytes, start)).transpose()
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
        let start = follow(self.file.bytes, pointer)?;
        let len = (read::<u32>(self.file.bytes, start)? as usize).saturating_mul(size_of::<T>());
        bytes(self.file.bytes, start + 4, len).map(|_| start + 4..start + 4 + len)
    }

    /// Where a vector of bytes lies. If it is empty, two more fields may give a place after the FlatBuffer, which cannot
    /// itself pass 2 GB.
    pub fn large_extent(&self, field: usize, [start, len]: [usize; 2]) -> Result<Range<usize>> {
        match (self.extent::<u8>(field)?, self.number::<u64>(start)? as usize, self.number::<u64>(len)? as usize) {
            (inside, start @ 2.., len) if inside.is_empty() => {
                bytes(self.file.bytes, start, len).map(|_| start..start + len)
            }
            (inside, ..) => Ok(inside),
        }
    }

    pub fn numbers<T: Element>(&self, field: usize) -> Result<Vec<T>> {
        fallible::collect(self.take(self.extent::<T>(field)?)?.chunks_exact(size_of::<T>()).map(T::read))
    }

    pub fn text(&self, field: usize) -> Result<String> {
        Ok(String::from_utf8_lossy(self.take(self.extent::<u8>(field)?)?).into_owned())
    }

    pub fn tables(&self, field: usize) -> Result<Vec<Self>> {
        let pointers = self.extent::<u32>(field)?.step_by(4);
        // A few tensors and buffers go with each operator.
        limits::OPERATORS.check(pointers.len() / 4)?;
        pointers.map(|pointer| Self::behind(self.file, pointer)).collect()
    }
}
