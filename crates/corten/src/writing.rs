//! Writes a file whole or not at all. The command shares this.

use std::fs::{self, File};
use std::io::{self, Cursor, Seek, Write};
use std::path::Path;

use corten_ir::{Result, error};

/// Somewhere that a file's contents can go.
pub trait Sink: Write + Seek {}

impl<T: Write + Seek> Sink for T {}

pub fn write(path: &Path, fill: impl FnOnce(&mut dyn Sink) -> io::Result<()>) -> Result<()> {
    let written = match fs::metadata(path) {
        // A pipe or a device can be neither replaced nor rewound.
        Ok(existing) if !existing.is_file() => {
            let mut bytes = Cursor::new(Vec::new());
            fill(&mut bytes).and_then(|()| fs::write(path, bytes.into_inner()))
        }
        _ => replace(path, |mut file| fill(&mut file)),
    };
    written.map_err(|cause| error!(Io, "cannot write {}: {cause}", path.display()))
}

/// Writes beside the file that `path` leads to, then renames.
fn replace(path: &Path, write: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
    let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    let draft = tempfile::Builder::new().make_in(path.parent().unwrap_or(&path), |draft| File::create_new(draft))?;
    if let Ok(existing) = fs::metadata(&path) {
        draft.as_file().set_permissions(existing.permissions())?;
    }
    write(draft.as_file())?;
    draft.as_file().sync_all()?;
    draft.persist(path)?;
    Ok(())
}
