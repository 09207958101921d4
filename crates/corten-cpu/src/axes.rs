//! Walks over some of an operand's axes, and cuts ranges into even parts.

use std::ops::{Range, RangeBounds};

use corten_ir::Strided;

/// Consecutive axes of a layout, taken as one row-major sequence.
#[derive(Clone, Copy)]
pub(crate) struct Axes<'a> {
    pub shape: &'a [usize],
    pub strides: &'a [isize],
}

impl<'a> Axes<'a> {
    /// One element.
    pub const NONE: Self = Self { shape: &[], strides: &[] };

    #[inline(always)]
    pub fn of(layout: &'a Strided, axes: impl RangeBounds<usize>) -> Self {
        let axes = (axes.start_bound().cloned(), axes.end_bound().cloned());
        Self { shape: &layout.shape.as_slice()[axes], strides: &layout.strides.as_slice()[axes] }
    }

    pub fn count(self) -> usize {
        self.shape.iter().product()
    }

    /// Whether the elements, taken in some order, are the first and those that follow it without a gap.
    pub fn fills_a_run(self) -> bool {
        let mut axes = Vec::from_iter(self.strides.iter().zip(self.shape).filter(|&(_, &size)| size > 1));
        axes.sort();
        axes.into_iter().try_fold(1, |run, (&stride, &size)| (stride == run).then_some(run * size as isize)).is_some()
    }

    /// Whether the strides fall from each axis to the next.
    pub fn is_in_order(self) -> bool {
        self.strides.iter().zip(self.shape).filter(|&(_, &size)| size > 1).rev().is_sorted()
    }

    /// How far element `index` lies from the first.
    #[inline]
    pub fn offset(self, mut index: usize) -> isize {
        let mut offset = 0;
        for (size, stride) in self.shape.iter().zip(self.strides).skip(1).rev() {
            offset += (index % size) as isize * stride;
            index /= size;
        }
        offset + self.strides.first().map_or(0, |stride| index as isize * stride)
    }

    /// The offsets of the elements in `range`, written to the start of `table`.
    #[inline]
    pub fn offsets(self, range: Range<usize>, table: &mut [isize]) -> &[isize] {
        let (width, step) = (*self.shape.last().unwrap_or(&1), *self.strides.last().unwrap_or(&0));
        let mut index = range.start;
        while index < range.end {
            let (mut offset, run) = (self.offset(index), (width - index % width).min(range.end - index));
            for entry in &mut table[index - range.start..][..run] {
                (*entry, offset) = (offset, offset + step);
            }
            index += run;
        }
        &table[..range.len()]
    }
}

/// `0..len` in parts that are as even as they can be while each starts at a multiple of `unit`.
#[derive(Clone, Copy)]
pub(crate) struct Split {
    len: usize,
    unit: usize,
    pub parts: usize,
}

impl Split {
    /// As near to `parts` as `len` allows.
    pub fn new(len: usize, unit: usize, parts: usize) -> Self {
        Self { len, unit, parts: parts.clamp(1, len.div_ceil(unit).max(1)) }
    }

    /// The fewest parts of at most `longest`, rounded down to whole units.
    pub fn at_most(len: usize, unit: usize, longest: usize) -> Self {
        Self::new(len, unit, len.div_ceil(unit).div_ceil((longest / unit).max(1)))
    }

    /// With enough more parts that `threads` threads get equally many, and so the rows that other steps give them.
    pub fn evened(self, threads: usize) -> Self {
        Self::new(self.len, self.unit, self.parts.next_multiple_of(threads))
    }

    #[inline]
    pub fn part(self, index: usize) -> Range<usize> {
        if self.parts == 1 {
            return 0..self.len;
        }
        let edge = |index: usize| (self.len.div_ceil(self.unit) * index / self.parts * self.unit).min(self.len);
        edge(index)..edge(index + 1)
    }

    pub fn longest(self) -> usize {
        self.len.div_ceil(self.unit).div_ceil(self.parts) * self.unit
    }

    pub fn iter(self) -> impl Iterator<Item = Range<usize>> {
        (0..self.parts).map(move |index| self.part(index))
    }
}

/// `range` in steps of `size`; the last may be shorter.
#[inline(always)]
pub(crate) fn chunks(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let (mut start, end) = (range.start, range.end);
    std::iter::from_fn(move || {
        let chunk = start..end.min(start + size);
        start = chunk.end;
        (!chunk.is_empty()).then_some(chunk)
    })
}
