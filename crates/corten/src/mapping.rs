//! Model files, mapped so that weights are read once and never copied on the way.

use std::fs::File;
use std::io::{self, Read};
#[cfg(unix)]
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use corten_host::Descriptor;
use corten_ir::{Memory, Result, ensure, error};
use memmap2::Mmap;

use crate::stamp::Stamp;

struct MappedFile {
    map: Mmap,
    file: File,
    _descriptor: Descriptor,
    path: PathBuf,
    stamp: Stamp,
}

/// A model keeps its files, to be saved. Up to this size, a copy is cheaper than a mapping and an open file.
const MOST_COPIED: u64 = 1 << 16;

/// A protobuf cannot be longer, and an endless pipe must not fill the memory.
const MOST_PIPED: u64 = 1 << 31;

/// Maps a file. A small one is read, as is a pipe, and one for which no descriptor can be spared.
pub(crate) fn open(path: &Path) -> Result<Arc<dyn Memory>> {
    let open = || -> io::Result<Arc<dyn Memory>> {
        let file = File::open(path)?;
        let metadata = file.metadata()?;
        #[cfg(unix)]
        if std::os::unix::fs::FileTypeExt::is_char_device(&metadata.file_type()) {
            return Err(io::Error::other("it is a device, not a file or a pipe"));
        }
        let is_large = metadata.is_file() && metadata.len() > MOST_COPIED;
        let Some(_descriptor) = is_large.then(Descriptor::reserve).flatten() else {
            let mut bytes = Vec::new();
            bytes.try_reserve_exact(metadata.len() as usize)?;
            file.take(MOST_PIPED.max(metadata.len())).read_to_end(&mut bytes)?;
            return Ok(Arc::new(bytes));
        };
        let stamp = Stamp::of(&file, path)?;
        // SAFETY: the mapping is read-only, and after parsing it is read only once `check_unchanged` has passed. No
        // process can rule out another writing to the file between that check and the read.
        let map = unsafe { Mmap::map(&file) }?;
        Ok(Arc::new(MappedFile { map, stamp, file, _descriptor, path: path.to_owned() }))
    };
    open().map_err(|cause| error!(Io, "cannot read {}: {cause}", path.display()))
}

impl Memory for MappedFile {
    fn bytes(&self) -> &[u8] {
        &self.map
    }

    fn check_unchanged(&self) -> Result<()> {
        let path = self.path.display();
        ensure!(self.stamp.still_fits(&self.file), Io, "{path} was overwritten while in use: load the model again");
        Ok(())
    }

    #[cfg(unix)]
    fn read_into(&self, start: usize, target: &mut [u8]) -> Result<()> {
        let outcome = std::os::unix::fs::FileExt::read_exact_at(&self.file, target, start as u64);
        self.check_unchanged()?;
        outcome.map_err(|cause| error!(Io, "cannot read {}: {cause}", self.path.display()))
    }

    #[cfg(unix)]
    fn release(&self, range: Range<usize>) {
        // Reading a page maps its neighbours too, up to a huge page of them. They go when the reader leaves that page.
        const SPREAD: usize = 2 << 20;
        let spread = range.start / SPREAD * SPREAD..range.end.next_multiple_of(SPREAD).min(self.map.len());
        let range = if spread.len() > SPREAD { spread } else { range };
        // SAFETY: the mapping is shared and read-only, so a dropped page comes back from the file with the same bytes.
        // If the advice is refused, the pages only stay longer.
        let _ =
            unsafe { self.map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, range.start, range.len()) };
    }
}
