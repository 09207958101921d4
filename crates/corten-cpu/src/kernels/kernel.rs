//! What every kernel offers, and what it is given to run.

use std::sync::Arc;

use corten_ir::{Result, Strided};

use super::chain;
use crate::pool::Team;
use crate::program::{Operand, Step};
use crate::ptr::{Ptr, Rows};

pub(crate) trait Kernel: Send + Sync + 'static {
    fn describe(&self) -> String;

    /// How many floats of scratch memory each thread needs for operands with these layouts.
    fn scratch(&self, _layouts: &[Strided]) -> usize {
        0
    }

    /// Where the weights start that one of `threads` threads will stream first, for an earlier step to prefetch.
    fn first_weights(&self, _layouts: &[Strided], _worker: usize, _threads: usize) -> Option<Ptr<u8>> {
        None
    }

    /// The size of its packed weights, if that may differ much from their size in the graph.
    fn weight_bytes(&self) -> Option<usize> {
        None
    }

    /// The kernel as a part of a chain, if it can be one.
    fn as_stage(&self) -> Option<&dyn chain::Stage> {
        None
    }

    /// Whether this operand may reach outside its tensor, being read only where another operand lies too.
    fn overhangs(&self, _operand: usize) -> bool {
        false
    }

    /// Whether the result may take the place of this operand, if the two have the same layout.
    fn may_overwrite(&self, _operand: usize) -> bool {
        false
    }

    /// # Safety
    /// The frame's operands are those that the kernel was lowered with. Each lies inside memory that nothing else
    /// writes during the call; results overlap no other operand, except as [`Kernel::may_overwrite`] allows.
    unsafe fn run(&self, frame: &Frame) -> Result<()>;
}

/// What a kernel is given to run once.
pub(crate) struct Frame<'a> {
    pub team: &'a Team,
    pub symbols: &'a [i64],
    pub layouts: &'a [Strided],
    pub operands: &'a [Operand],
    /// Where each store starts.
    pub starts: &'a [Ptr<u8>],
    pub scratch: Ptr<u8>,
    pub scratch_each: usize,
    /// The steps after this one, and their operands' layouts.
    pub later: (&'a [Step], &'a [Arc<[Strided]>]),
    /// Within a chain, where the first two operands start instead.
    pub windows: [Option<Ptr<u8>>; 2],
}

// SAFETY: threads share a frame only to read these fields, and none of them calls the team.
unsafe impl Sync for Frame<'_> {}

impl Frame<'_> {
    /// The first element of an operand whose elements are `size` bytes long.
    #[inline]
    pub fn first_byte(&self, operand: usize, size: usize) -> Ptr<u8> {
        let window = self.windows.get(operand).copied().flatten();
        window.unwrap_or(self.starts[self.operands[operand].store]).offset(self.layouts[operand].offset * size as isize)
    }

    #[inline]
    pub fn first<T>(&self, operand: usize) -> Ptr<T> {
        self.first_byte(operand, size_of::<T>()).cast()
    }

    /// The last two axes of an operand.
    #[inline]
    pub fn rows(&self, operand: usize) -> Rows {
        let strides = &self.layouts[operand].strides;
        Rows { start: self.first(operand), stride: strides[strides.len() - 2] }
    }

    /// An operand's sizes, when it was lowered with `N` axes.
    #[inline]
    pub fn shape<const N: usize>(&self, operand: usize) -> [usize; N] {
        std::array::from_fn(|axis| self.layouts[operand].shape[axis])
    }

    #[inline]
    pub fn strides<const N: usize>(&self, operand: usize) -> [isize; N] {
        std::array::from_fn(|axis| self.layouts[operand].strides[axis])
    }

    /// The weights that a thread will stream next, if that is within a few steps.
    pub fn upcoming_weights(&self, worker: usize) -> Option<Ptr<u8>> {
        let mut soon = self.later.0.iter().zip(self.later.1).take(6);
        soon.find_map(|(step, layouts)| step.kernel.first_weights(layouts, worker, self.team.size()))
    }

    /// One thread's scratch memory, which starts on a cache line.
    #[inline]
    pub fn scratch(&self, worker: usize) -> Ptr<f32> {
        Ptr::new(self.scratch.add(worker * self.scratch_each).span(0), self.scratch_each).cast()
    }
}
