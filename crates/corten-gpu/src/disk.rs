//! Compiled kernels and tuning results, kept between processes.
//!
//! The cache only saves time. An entry that cannot be read, or does not match its checksum, counts as missing, and one
//! that cannot be written is dropped.

use std::fs;
use std::hash::Hash;
use std::io::{self, Write};
use std::path::PathBuf;

use corten_ir::Fingerprint;
use etcetera::BaseStrategy;

const MOST_BYTES: u64 = 512 << 20;

/// `CORTEN_CACHE`, or else a folder in the user's cache.
pub fn root() -> Option<PathBuf> {
    let chosen = std::env::var_os("CORTEN_CACHE").filter(|path| !path.is_empty()).map(PathBuf::from);
    chosen.or_else(|| Some(etcetera::choose_base_strategy().ok()?.cache_dir().join("corten")))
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

    pub fn put(&self, key: &impl Hash, contents: &[u8]) -> io::Result<()> {
        let (folder, name) = (self.folder.as_ref().ok_or(io::ErrorKind::NotFound)?, self.name(key));
        fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(&[Self::checksum(&name, contents).as_bytes(), contents].concat())?;
        file.persist(folder.join(name))?;
        Ok(())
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
