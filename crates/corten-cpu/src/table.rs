//! A large constant of which each call reads a few rows, such as a vocabulary's embeddings.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use corten_host::Lock;
use corten_ir::{Result, Tensor};

use crate::pages::Pages;

const BLOCK: usize = 4096;

/// A copy that is made a block at a time, as calls need it. Most of a vocabulary then costs neither time nor memory.
pub(crate) struct Table {
    pub pages: Arc<Pages>,
    source: Tensor,
    is_loaded: Vec<AtomicBool>,
    loading: Lock<()>,
}

impl Table {
    /// A smaller one is quickly copied whole.
    pub const FEWEST_BYTES: usize = 2 << 20;

    pub fn new(source: Tensor) -> Result<Self> {
        let len = source.len() * source.dtype().size();
        let is_loaded = (0..len.div_ceil(BLOCK)).map(|_| AtomicBool::new(false)).collect();
        Ok(Self { pages: Arc::new(Pages::reserve(len)?), source, is_loaded, loading: Lock::default() })
    }

    /// Makes these bytes of the pages ready to read.
    #[inline]
    pub fn load(&self, bytes: Range<usize>) -> Result<()> {
        let blocks = bytes.start / BLOCK..bytes.end.div_ceil(BLOCK);
        let is_ready = self.is_loaded[blocks.clone()].iter().all(|flag| flag.load(Ordering::Acquire));
        if is_ready { Ok(()) } else { self.read(blocks) }
    }

    #[cold]
    fn read(&self, blocks: Range<usize>) -> Result<()> {
        let _alone = self.loading.lock();
        for block in blocks.filter(|&block| !self.is_loaded[block].load(Ordering::Relaxed)) {
            let (start, len) = (block * BLOCK, BLOCK.min(self.pages.len() - block * BLOCK));
            self.pages.claim_more(len)?;
            // SAFETY: the block lies inside the pages. Nothing reads it until it is loaded, or writes it without the lock.
            let room = unsafe { std::slice::from_raw_parts_mut(self.pages.start::<u8>().add(start).span(len), len) };
            self.source.read_into(start, room)?;
            self.is_loaded[block].store(true, Ordering::Release);
        }
        Ok(())
    }
}
