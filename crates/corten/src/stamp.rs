//! Tells whether an open file still holds what it held, without reading it all.
//!
//! Its size and its time of modification can both be put back, as `cp -p` and reproducible archives do. Unix's time of
//! change cannot. But that also moves when the file is renamed, linked or deleted, which does no harm. A new
//! mode or owner is not excused, since `cp -p` sets those right after it writes.

use std::fs::{File, Metadata};
use std::io;
use std::path::Path;
use std::time::SystemTime;

pub(crate) struct Stamp {
    outline: (u64, Option<SystemTime>),
    #[cfg(unix)]
    inode: inode::Inode,
}

fn outline(metadata: &Metadata) -> (u64, Option<SystemTime>) {
    (metadata.len(), metadata.modified().ok())
}

impl Stamp {
    pub fn of(file: &File, _path: &Path) -> io::Result<Self> {
        let metadata = file.metadata()?;
        Ok(Self {
            outline: outline(&metadata),
            #[cfg(unix)]
            inode: inode::Inode::of(file, metadata, _path)?,
        })
    }

    pub fn still_fits(&self, file: &File) -> bool {
        let Ok(now) = file.metadata() else { return false };
        let fits = outline(&now) == self.outline;
        #[cfg(unix)]
        let fits = fits && self.inode.still_fits(file, &now);
        fits
    }
}

#[cfg(unix)]
mod inode {
    use std::fs::{self, File, Metadata};
    use std::io;
    use std::os::unix::fs::{FileExt, MetadataExt};
    use std::path::{Path, PathBuf};

    use twox_hash::XxHash3_64;

    pub struct Inode {
        then: Metadata,
        path: PathBuf,
        sample: u64,
    }

    impl Inode {
        pub fn of(file: &File, then: Metadata, path: &Path) -> io::Result<Self> {
            #[cfg(target_os = "linux")]
            let_the_clock_pass(changed(&then));
            Ok(Self { sample: sample(file, then.len())?, then, path: std::path::absolute(path)? })
        }

        /// A change is harmless if something other than a write accounts for it, and a sample is still the same.
        pub fn still_fits(&self, file: &File, now: &Metadata) -> bool {
            let has_moved = || fs::metadata(&self.path).map_or(true, |there| there.ino() != now.ino());
            changed(now) == changed(&self.then)
                || ((now.nlink() != self.then.nlink() || has_moved())
                    && sample(file, now.len()).is_ok_and(|sample| sample == self.sample))
        }
    }

    fn changed(file: &Metadata) -> (i64, i64) {
        (file.ctime(), file.ctime_nsec())
    }

    fn sample(file: &File, len: u64) -> io::Result<u64> {
        let mut pieces = [[0; 512]; 8];
        for (piece, place) in pieces.iter_mut().zip((1..16).step_by(2)) {
            file.read_exact_at(piece, len / 16 * place)?;
        }
        Ok(XxHash3_64::oneshot(pieces.as_flattened()))
    }

    /// Linux stamps files by a clock that ticks every few milliseconds. If the file was written in this very tick, a
    /// second write could leave no trace.
    #[cfg(target_os = "linux")]
    #[allow(unsafe_code, clippy::useless_conversion)]
    fn let_the_clock_pass((seconds, nanoseconds): (i64, i64)) {
        const LONGEST_TICK: i128 = 10_000_000;
        let total = |seconds: i64, nanoseconds: i64| i128::from(seconds) * 1_000_000_000 + i128::from(nanoseconds);
        let ahead = || {
            // SAFETY: zeros are a valid time, which the call overwrites.
            let now = unsafe {
                let mut now: libc::timespec = std::mem::zeroed();
                libc::clock_gettime(libc::CLOCK_REALTIME_COARSE, &mut now);
                now
            };
            total(seconds, nanoseconds) - total(now.tv_sec.into(), now.tv_nsec.into())
        };
        // The rounds are counted, in case the clock has been stopped for a test.
        for _ in (0..80).take_while(|_| (0..=LONGEST_TICK).contains(&ahead())) {
            std::thread::sleep(std::time::Duration::from_micros(250));
        }
    }
}
