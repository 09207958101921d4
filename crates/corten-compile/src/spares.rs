//! Reuses the memory of results that the caller has dropped.
//!
//! An allocator gives large blocks back to the system, and faulting their pages in again costs ten times as much as
//! writing them. A decoder would pay that for its whole key/value cache at every token.

use std::collections::VecDeque;
use std::sync::Arc;

use corten_host::Lock;
use corten_ir::{Buffer, Home, Result};

/// The allocator does well below this many bytes.
const SMALLEST: usize = 4096;

/// Holds at most as many bytes as the latest call's results took.
#[derive(Default)]
pub struct Spares(Lock<Shelf>);

#[derive(Default)]
struct Shelf {
    /// Oldest first.
    buffers: VecDeque<Buffer>,
    bytes: usize,
    limit: usize,
}

impl Spares {
    /// A buffer of each length, for one call's results. Each holds zeros or an earlier result.
    pub fn results(self: &Arc<Self>, lens: impl Iterator<Item = Result<usize>>) -> Result<Vec<Buffer>> {
        let (mut shelf, mut taken) = (self.0.lock(), 0);
        let buffer = |len: Result<usize>| {
            let len = len?;
            if len < SMALLEST {
                return Buffer::zeroed(len);
            }
            // The room to spare, which costs nothing until it is touched, lets a growing result keep its buffer.
            let mut buffer = shelf.take(len).map_or_else(|| Buffer::zeroed(len + len / 8), Ok)?;
            buffer.set_len(len);
            taken += buffer.capacity();
            Ok(buffer)
        };
        let mut buffers: Vec<Buffer> = lens.map(buffer).collect::<Result<_>>()?;
        shelf.limit = taken;
        shelf.trim();
        // Only now: a buffer that came home after a failed allocation would find the shelf locked.
        for buffer in buffers.iter_mut().filter(|buffer| buffer.len() >= SMALLEST) {
            buffer.set_home(Arc::downgrade(self) as _);
        }
        Ok(buffers)
    }
}

impl Home for Spares {
    fn take_back(&self, buffer: Buffer) {
        let mut shelf = self.0.lock();
        shelf.bytes += buffer.capacity();
        shelf.buffers.push_back(buffer);
        shelf.trim();
    }
}

impl Shelf {
    fn take(&mut self, len: usize) -> Option<Buffer> {
        let index = self.buffers.iter().position(|buffer| (len..=len + len / 4).contains(&buffer.capacity()))?;
        self.buffers.remove(index).inspect(|buffer| self.bytes -= buffer.capacity())
    }

    fn trim(&mut self) {
        while self.bytes > self.limit {
            self.bytes -= self.buffers.pop_front().expect("the bytes are those of the buffers").capacity();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn call(spares: &Arc<Spares>, len: usize) -> Buffer {
        spares.results([Ok(len)].into_iter()).unwrap().remove(0)
    }

    #[test]
    fn only_a_dropped_result_is_reused() {
        let spares = Arc::default();
        let mut first = call(&spares, 8000);
        first.fill(7);
        let second = call(&spares, 8000);
        assert_eq!(second[0], 0);
        drop(first);
        let longer = call(&spares, 8100);
        assert_eq!((longer.len(), longer[0]), (8100, 7));
        drop(spares);
        assert_eq!(longer[7999], 7);
    }

    #[test]
    fn at_most_one_calls_worth_is_kept() {
        let spares = Arc::default();
        drop(Vec::from_iter((0..10).map(|_| call(&spares, 1 << 20))));
        assert_eq!(spares.0.lock().buffers.len(), 1);
        drop(call(&spares, 8000));
        assert_eq!(spares.0.lock().bytes, 9000);
    }
}
