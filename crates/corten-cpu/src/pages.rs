//! Memory for packed weights and arenas.
//!
//! Streaming weights through small pages costs up to a tenth of a model's time in TLB misses. But in a virtual machine
//! a fresh huge page can take a millisecond to arrive. So memory starts in small pages, and moves to huge ones in the
//! background once the model has been run a few times.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use corten_ir::{Buffer, Result, error};
use memmap2::{MmapOptions, MmapRaw};
use parking_lot::Mutex;

use crate::ptr::Ptr;

const HUGE_PAGE: usize = 2 << 20;
/// After this many runs, a model is taken to be in steady use.
const RUNS_UNTIL_HOT: usize = 3;

/// Zeroed bytes that start on a cache line.
#[derive(Clone)]
pub(crate) struct Pages {
    map: Arc<MmapRaw>,
    offset: usize,
    len: usize,
}

impl Pages {
    pub fn new(len: usize) -> Result<Self> {
        let slack = if len < HUGE_PAGE / 2 { 0 } else { HUGE_PAGE };
        let map = MmapOptions::new().len(len.saturating_add(2 * slack).max(1)).map_anon();
        let map = MmapRaw::from(map.map_err(|cause| error!(Memory, "cannot allocate {len} bytes: {cause}"))?);
        Ok(Self { offset: map.as_ptr().align_offset(slack.max(1)), map: Arc::new(map), len })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn start<T>(&self) -> Ptr<T> {
        Ptr::new(self.map.as_mut_ptr().wrapping_add(self.offset), self.len).cast()
    }

    pub fn first(&self, len: usize) -> Self {
        Self { len: len.min(self.len), ..self.clone() }
    }

    /// Asks for a range's pages in one call, which is quicker than a fault for each. If refused, the faults remain.
    pub fn populate(&self, _start: usize, _len: usize) {
        #[cfg(target_os = "linux")]
        let _ = self.map.advise_range(memmap2::Advice::PopulateWrite, self.offset + _start, _len);
    }

    /// Moves the bytes to huge pages where the system allows it: at once from Linux 6.1 on, else in its own time.
    fn promote(&self) {
        #[cfg(target_os = "linux")]
        if self.map.len() > HUGE_PAGE {
            const MADV_COLLAPSE: i32 = 25;
            let start =
                self.map.as_mut_ptr().wrapping_add(self.offset).map_addr(|address| address / HUGE_PAGE * HUGE_PAGE);
            let end = (self.map.as_ptr().addr() + self.offset + self.len).next_multiple_of(HUGE_PAGE);
            for advice in [libc::MADV_HUGEPAGE, MADV_COLLAPSE] {
                // SAFETY: `new` left slack for whole huge pages on both sides, and neither advice changes any byte.
                unsafe { libc::madvise(start.cast(), end - start.addr(), advice) };
            }
        }
    }
}

/// One model's memory. Weights are cut from large mappings, so that they lie in the order in which they are read.
#[derive(Default)]
pub(crate) struct Slab {
    rest: Mutex<Option<Pages>>,
    /// What has been handed out since the last promotion, and how many runs there have been since.
    fresh: Mutex<Vec<Pages>>,
    runs: AtomicUsize,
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
        self.promote_later(rest.first(len));
        Ok(Pages { len, ..rest })
    }

    pub fn promote_later(&self, pages: Pages) {
        let mut fresh = self.fresh.lock();
        // The count is not put back for later pages, or a model that keeps making plans would never let these go.
        if fresh.is_empty() {
            self.runs.store(0, Relaxed);
        }
        fresh.push(pages);
    }

    pub fn count_run(&self) {
        if self.runs.load(Relaxed) < RUNS_UNTIL_HOT && self.runs.fetch_add(1, Relaxed) + 1 == RUNS_UNTIL_HOT {
            let mut fresh = std::mem::take(&mut *self.fresh.lock());
            fresh.retain(|pages| pages.map.len() > HUGE_PAGE);
            if !fresh.is_empty() {
                // Without the thread, the pages only stay small.
                let _ = std::thread::Builder::new().spawn(move || promote_gently(&fresh));
            }
        }
    }
}

/// At its usual priority, this thread would take a core from the model and halve its speed for as long as it ran.
fn promote_gently(pages: &[Pages]) {
    #[cfg(target_os = "linux")]
    // SAFETY: the call touches no memory, and on Linux changes the calling thread alone.
    unsafe {
        libc::nice(15);
    }
    pages.iter().for_each(Pages::promote);
}
