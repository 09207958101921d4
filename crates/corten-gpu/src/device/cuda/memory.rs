//! The memory of tensors that are on a card.

use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use corten_ir::{Buffer, Memory, Result};
use cudarc::driver::sys;

use super::driver::{Card, Owned, check, synchronize};

/// Bytes on an NVIDIA card. Given as an input, they stay there, and so do the results.
///
/// Such a run is work in the card's default stream, and may still be under way when it returns.
pub struct CudaMemory {
    card: Card,
    address: u64,
    len: usize,
    fetched: OnceLock<Buffer>,
    /// Its owner reuses it only in the order of the default stream.
    is_ordered: bool,
    is_on_other_streams: AtomicBool,
    _owner: Box<dyn Send + Sync>,
}

impl CudaMemory {
    /// `len` bytes at `address` on the card with this `ordinal`, in its primary context. Dropping them waits for the
    /// default stream, unless the owner says that it `is_ordered` with that.
    ///
    /// # Safety
    ///
    /// The bytes must be allocated until `owner` is dropped.
    pub unsafe fn new(
        ordinal: usize,
        address: u64,
        len: usize,
        is_ordered: bool,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self> {
        let mut memory = Self::on(Card::open(ordinal)?, address, len, Box::new(owner));
        memory.is_ordered = is_ordered;
        Ok(memory)
    }

    pub(super) fn on(card: Card, address: u64, len: usize, owner: Box<dyn Send + Sync>) -> Self {
        Self {
            card,
            address,
            len,
            fetched: OnceLock::new(),
            is_ordered: true,
            is_on_other_streams: AtomicBool::new(false),
            _owner: owner,
        }
    }

    /// A copy on the same card.
    pub fn duplicate(&self) -> Result<Self> {
        let copy = Owned::device_memory(self.card, self.len.max(1))?;
        // SAFETY: both ranges have this length.
        let copy_bytes = || unsafe { sys::cuMemcpyDtoD_v2(copy.handle, self.address, self.len) };
        self.card.enter(|| check(copy_bytes()))?;
        Ok(Self::on(self.card, copy.handle, self.len, Box::new(copy)))
    }

    /// Says that a stream which is not ordered with the default one will use the bytes. Dropping them then waits for
    /// the whole card, so that no later run writes them too soon.
    pub fn share_with_other_streams(&self) {
        self.is_on_other_streams.store(true, Ordering::Relaxed);
    }

    /// Waits until the bytes have been written.
    pub fn wait(&self) -> Result<()> {
        self.card.enter(|| synchronize(ptr::null_mut()))
    }

    /// A copy of the bytes as they are now.
    pub fn to_host(&self) -> Result<Buffer> {
        let mut buffer = Buffer::zeroed(self.len)?;
        // SAFETY: both ranges have this length, and the call returns when the copy is complete.
        let mut copy_bytes = || unsafe { sys::cuMemcpyDtoH_v2(buffer.as_mut_ptr().cast(), self.address, self.len) };
        self.card.enter(|| check(copy_bytes()))?;
        Ok(buffer)
    }

    fn download(&self) -> Result<&Buffer> {
        self.fetched.get().map_or_else(|| self.to_host().map(|buffer| self.fetched.get_or_init(|| buffer)), Ok)
    }
}

impl Memory for CudaMemory {
    /// Panics if the card cannot be read. [`Memory::fetch`] reports that as an error.
    fn bytes(&self) -> &[u8] {
        self.download().unwrap_or_else(|error| panic!("cannot copy a tensor from the GPU: {error}"))
    }

    fn size(&self) -> usize {
        self.len
    }

    fn cuda_address(&self) -> Option<(usize, u64)> {
        Some((self.card.ordinal, self.address))
    }

    fn fetch(&self) -> Result<()> {
        self.download().map(drop)
    }
}

impl Drop for CudaMemory {
    fn drop(&mut self) {
        // If waiting fails, nothing runs on the card any more.
        if *self.is_on_other_streams.get_mut() {
            // SAFETY: the call has no arguments.
            let _ = self.card.enter(|| check(unsafe { sys::cuCtxSynchronize() }));
        } else if !self.is_ordered {
            let _ = self.wait();
        }
    }
}
