//! Memory for packed weights and arenas.
//!
//! Streaming weights through small pages costs up to a tenth of a model's time in TLB misses. But in a virtual machine
//! a fresh huge page can take a millisecond to arrive. So memory starts in small pages, and moves to huge ones in the
//! background once the model has been run a few times.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use corten_host::{Claim, Lock, guards};
use corten_ir::{Buffer, Result, error};
use memmap2::{MmapOptions, MmapRaw};

use crate::ptr::Ptr;

const HUGE_PAGE: usize = 2 << 20;
/// After this many runs, a model is taken to be in steady use.
const RUNS_UNTIL_HOT: usize = 3;

/// Zeroed bytes that start on a cache line.
pub(crate) struct Pages {
    map: Arc<MmapRaw>,
    offset: usize,
    len: usize,
    /// As many of them as may have been written.
    claim: Claim,
}

impl Pages {
    /// Only addresses. Their bytes must be claimed before they are written.
    pub fn reserve(len: usize) -> Result<Self> {
        let slack = if len < HUGE_PAGE / 2 { 0 } else { HUGE_PAGE };
        let map = MmapOptions::new().len(len.saturating_add(2 * slack).max(1)).map_anon();
        let map = MmapRaw::from(map.map_err(|cause| error!(Memory, "cannot allocate {len} bytes: {cause}"))?);
        Ok(Self { offset: map.as_ptr().align_offset(slack.max(1)), map: Arc::new(map), len, claim: Claim::new(0)? })
    }

    pub fn with_claim(mut self, claim: Claim) -> Self {
        self.claim = claim;
        self
    }

    pub fn claim_more(&self, bytes: usize) -> Result<()> {
        Ok(self.claim.add(bytes)?)
    }

    pub fn claim_first(&self, bytes: usize) -> Result<()> {
        if bytes > self.claim.bytes() { self.claim_more(bytes - self.claim.bytes()) } else { Ok(()) }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn start<T>(&self) -> Ptr<T> {
        Ptr::new(self.map.as_mut_ptr().wrapping_add(self.offset), self.len).cast()
    }

    pub fn truncated(mut self, len: usize) -> Self {
        self.drop_guard();
        self.len = len.min(self.len);
        self
    }

    fn drop_guard(&self) {
        guards::allow(self.start::<u8>().span(0), self.len.next_multiple_of(Buffer::ALIGNMENT) + guards::GAP);
    }

    /// Asks for a range's pages in one call, which is quicker than a fault for each. If refused, the faults remain.
    pub fn populate(&self, _start: usize, _len: usize) {
        #[cfg(target_os = "linux")]
        let _ = self.map.advise_range(memmap2::Advice::PopulateWrite, self.offset + _start, _len);
    }
}

impl Drop for Pages {
    /// The weights of a plan that has failed or gone must not stay in memory for the sake of their neighbours.
    fn drop(&mut self) {
        self.drop_guard();
        #[cfg(target_os = "linux")]
        if Arc::strong_count(&self.map) > 1 {
            /// No system's pages are larger.
            const PAGE: usize = 64 << 10;
            let base = self.map.as_ptr().addr();
            let start = (base + self.offset).next_multiple_of(PAGE);
            if let Some(len @ 1..) = ((base + self.offset + self.len) / PAGE * PAGE).checked_sub(start) {
                // SAFETY: these whole pages lie inside bytes that nothing will read again.
                _ = unsafe { self.map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, start - base, len) };
            }
        }
    }
}

/// Bytes of a mapping, which they do not keep alive.
type Span = (Weak<MmapRaw>, Range<usize>);

/// One model's memory. Weights are cut from large mappings, so that they lie in the order in which they are read.
#[derive(Default)]
pub(crate) struct Slab {
    rest: Lock<Option<Pages>>,
    /// What has been handed out since the last promotion, and how many runs there have been since.
    fresh: Lock<Vec<Span>>,
    runs: AtomicUsize,
}

impl Slab {
    const FIRST: usize = 1 << 19;
    /// Untouched pages cost nothing.
    const LATER: usize = 64 << 20;

    pub fn take(&self, len: usize) -> Result<Pages> {
        let (claim, mut slot) = (Claim::new(len)?, self.rest.lock());
        let padded = len.next_multiple_of(Buffer::ALIGNMENT) + guards::GAP;
        let mut rest = match slot.take() {
            Some(rest) if rest.len >= padded => rest,
            Some(_) => Pages::reserve(padded.max(Self::LATER))?,
            None => Pages::reserve(padded.max(Self::FIRST))?,
        };
        let pages = Pages { map: rest.map.clone(), offset: rest.offset, len, claim };
        guards::forbid(rest.start::<u8>().add(len).span(0), padded - len);
        (rest.offset, rest.len) = (rest.offset + padded, rest.len - padded);
        *slot = Some(rest);
        self.promote_later(&pages, len);
        Ok(pages)
    }

    /// The first `len` bytes of `pages`.
    pub fn promote_later(&self, pages: &Pages, len: usize) {
        if cfg!(target_os = "linux") && pages.map.len() > HUGE_PAGE {
            let mut fresh = self.fresh.lock();
            // The count is not put back for later pages, or a model that keeps making plans would never get there.
            if fresh.is_empty() {
                self.runs.store(0, Relaxed);
            }
            fresh.push((Arc::downgrade(&pages.map), pages.offset..pages.offset + len));
        }
    }

    pub fn count_run(&self) {
        if self.runs.load(Relaxed) < RUNS_UNTIL_HOT && self.runs.fetch_add(1, Relaxed) + 1 == RUNS_UNTIL_HOT {
            let fresh = std::mem::take(&mut *self.fresh.lock());
            if !fresh.is_empty() {
                // Without the thread, the pages only stay small.
                _ = corten_host::spawn("corten-pages".to_owned(), move || promote(&fresh));
            }
        }
    }
}

/// Moves the bytes to huge pages where the system allows it: at once from Linux 6.1 on, else in its own time.
#[cfg(target_os = "linux")]
fn promote(spans: &[Span]) {
    const MADV_COLLAPSE: i32 = 25;
    // At its usual priority, this thread would take a core from the model and halve its speed for as long as it ran.
    // SAFETY: the call touches no memory, and on Linux changes the calling thread alone.
    unsafe { libc::nice(15) };
    for (map, bytes) in spans.iter().filter_map(|(map, bytes)| Some((map.upgrade()?, bytes))) {
        let start = map.as_mut_ptr().wrapping_add(bytes.start).map_addr(|address| address / HUGE_PAGE * HUGE_PAGE);
        let end = (map.as_ptr().addr() + bytes.end).next_multiple_of(HUGE_PAGE);
        for advice in [libc::MADV_HUGEPAGE, MADV_COLLAPSE] {
            // SAFETY: `reserve` left slack for whole huge pages on both sides, and neither advice changes any byte.
            unsafe { libc::madvise(start.cast(), end - start.addr(), advice) };
        }
    }
}

#[cfg(not(target_os = "linux"))]
fn promote(_spans: &[Span]) {}
