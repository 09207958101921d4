//! Memory for packed weights and arenas, on huge pages where the system has them.
//!
//! Streaming through small pages costs a TLB miss every few rows of a panel, and a fault each on the first run.

use std::sync::Arc;

use corten_ir::{Buffer, Result, error};
use memmap2::{MmapOptions, MmapRaw};
use parking_lot::Mutex;

use crate::ptr::Ptr;

const HUGE_PAGE: usize = 2 << 20;

/// Zeroed bytes that start on a cache line.
pub(crate) struct Pages {
    map: Arc<MmapRaw>,
    offset: usize,
    len: usize,
}

impl Pages {
    pub fn new(len: usize) -> Result<Self> {
        // A small model should not pay for a whole huge page.
        let slack = if len < HUGE_PAGE / 2 { 0 } else { HUGE_PAGE };
        let map = MmapOptions::new().len(len.saturating_add(2 * slack).max(1)).map_anon();
        let map = MmapRaw::from(map.map_err(|cause| error!(Memory, "cannot allocate {len} bytes: {cause}"))?);
        #[cfg(target_os = "linux")]
        if slack > 0 {
            // Refused advice only leaves the pages small.
            let _ = map.advise(memmap2::Advice::HugePage);
        }
        Ok(Self { offset: map.as_ptr().align_offset(slack.max(1)), map: Arc::new(map), len })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn start<T>(&self) -> Ptr<T> {
        Ptr::new(self.map.as_mut_ptr().wrapping_add(self.offset), self.len).cast()
    }
}

/// Cuts one model's weights from large mappings, so that they lie in the order in which they are read.
#[derive(Default)]
pub(crate) struct Slab {
    rest: Mutex<Option<Pages>>,
}

impl Slab {
    const FIRST: usize = 1 << 19;
    /// Untouched pages cost nothing.
    const LATER: usize = 64 << 20;

    pub fn take(&self, len: usize) -> Result<Pages> {
        let (mut slot, padded) = (self.rest.lock(), len.next_multiple_of(Buffer::ALIGNMENT));
        let rest = match slot.take() {
            Some(rest) if rest.len >= padded => rest,
            Some(_) => Pages::new(padded.max(Self::LATER))?,
            None => Pages::new(padded.max(Self::FIRST))?,
        };
        *slot = Some(Pages { map: rest.map.clone(), offset: rest.offset + padded, len: rest.len - padded });
        Ok(Pages { len, ..rest })
    }
}
