//! Reads the text files that users name, which may be pipes or devices with no end.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use corten::Result;
use corten_ir::{ensure, error};

pub(crate) const MOST_BYTES: u64 = 256 << 20;
pub(crate) const TOO_LONG: &str = "it has over 256 MiB, the limit for text";
const MOST_LINES: usize = 1 << 24;

/// The whole text, without a byte-order mark.
pub fn read(path: &Path) -> Result<String> {
    let (name, mut text) = (path.display(), String::new());
    let read = File::open(path).and_then(|file| file.take(MOST_BYTES + 1).read_to_string(&mut text));
    let len = read.map_err(|cause| error!(Io, "cannot read {name}: {cause}"))?;
    ensure!(len as u64 <= MOST_BYTES, Input, "{name}: {TOO_LONG}");
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// Its lines, trimmed, with any line ending.
pub(crate) fn read_lines(path: &Path) -> Result<Vec<String>> {
    let text = read(path)?;
    let lines = text.trim_end().lines().flat_map(|line| line.split('\r'));
    ensure!(lines.clone().nth(MOST_LINES).is_none(), Input, "{}: it has over {MOST_LINES} lines", path.display());
    Ok(lines.map(|line| line.trim().to_owned()).collect())
}
