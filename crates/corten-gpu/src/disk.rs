//! Compiled kernels and tuning results, kept between processes.
//!
//! The cache only saves time. An entry that cannot be read, or does not match its checksum, counts as missing.

use std::fs;
use std::hash::Hash;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use corten_ir::{Error, Fingerprint, Result, error};
use etcetera::BaseStrategy;
use tempfile::NamedTempFile;

const MOST_BYTES: u64 = 512 << 20;

/// `CORTEN_CACHE`, or else a folder in the user's cache.
pub fn root() -> Option<PathBuf> {
    let chosen = std::env::var_os("CORTEN_CACHE").filter(|path| !path.is_empty()).map(PathBuf::from);
    chosen.or_else(|| Some(etcetera::choose_base_strategy().ok()?.cache_dir().join("corten")))
}

fn unwritable(path: &Path, cause: io::Error) -> Error {
    error!(Io, "cannot write to the cache at {}: {cause}", path.display())
}

/// One kind of entry, for one device and driver.
pub struct Shelf {
    folder: Option<PathBuf>,
    identity: String,
}

impl Shelf {
    pub fn new(kind: &str, identity: &str) -> Self {
        Self { folder: root().map(|root| root.join(kind)), identity: identity.to_owned() }
    }

    fn name(&self, key: &impl Hash) -> String {
        Fingerprint::of(&(&self.identity, key)).to_string()
    }

    fn checksum(name: &str, contents: &[u8]) -> String {
        format!("{}\n", Fingerprint::of(&(name, contents)))
    }

    pub fn get(&self, key: &impl Hash) -> Option<Vec<u8>> {
        self.read(&self.name(key))
    }

    fn read(&self, name: &str) -> Option<Vec<u8>> {
        let entry = fs::read(self.folder.as_ref()?.join(name)).ok()?;
        let (checksum, contents) = entry.split_at_checked(name.len() + 1)?;
        (checksum == Self::checksum(name, contents).as_bytes()).then(|| contents.to_vec())
    }

    /// Every entry of this kind, whatever its device.
    pub fn all(&self) -> impl Iterator<Item = Vec<u8>> {
        self.listing().filter_map(|entry| self.read(entry.file_name().to_str()?))
    }

    /// Files that are not named like entries are left alone.
    fn listing(&self) -> impl Iterator<Item = fs::DirEntry> {
        let is_entry = |name: &str| name.len() == 32 && name.bytes().all(|byte| byte.is_ascii_hexdigit());
        let listing = self.folder.iter().flat_map(fs::read_dir).flatten().flatten();
        listing.filter(move |entry| entry.file_name().to_str().is_some_and(is_entry))
    }

    /// Other processes see the old entry or the new one, and never a part of it.
    pub fn put(&self, key: &impl Hash, contents: &[u8]) -> Result<()> {
        let name = self.name(key);
        let draft = self.draft(&[Self::checksum(&name, contents).as_bytes(), contents].concat())?;
        let path = draft.path().with_file_name(name);
        draft.persist(&path).map(drop).map_err(|cause| unwritable(&path, cause.error))
    }

    /// Fails if an entry could not be put now, so that a long search need not be in vain.
    pub fn check_writable(&self) -> Result<()> {
        self.draft(&[0]).map(drop)
    }

    fn draft(&self, bytes: &[u8]) -> Result<NamedTempFile> {
        let folder =
            self.folder.as_ref().ok_or_else(|| error!(Io, "there is no folder for the cache: set CORTEN_CACHE"))?;
        let file = fs::create_dir_all(folder).and_then(|()| NamedTempFile::new_in(folder));
        file.and_then(|mut file| file.write_all(bytes).map(|()| file)).map_err(|cause| unwritable(folder, cause))
    }

    /// Removes the oldest entries of an overfull shelf.
    pub fn trim(&self) {
        let facts =
            |entry: fs::DirEntry| entry.metadata().and_then(|facts| Ok((facts.modified()?, facts.len(), entry.path())));
        let mut entries: Vec<_> = self.listing().flat_map(facts).collect();
        entries.sort();
        let mut total = 0;
        for (_, bytes, path) in entries.into_iter().rev() {
            total += bytes;
            if total > MOST_BYTES {
                let _ = fs::remove_file(path);
            }
        }
    }
}
