//! Unpacks a network's file.

use std::io::{self, Read};

use corten_ir::{Error, Result, error, limits};
use flate2::read::MultiGzDecoder;

/// Weights shrink by far less. What goes on after this many times the packed size is measured before it is kept.
const USUAL_RATIO: u64 = 16;

fn failure(cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::OutOfMemory => error!(Memory, "there is not enough memory to unpack the Lc0 file"),
        _ => error!(Model, "the Lc0 file cannot be unpacked ({cause}): was its download complete?"),
    }
}

pub fn unpack(file: &[u8]) -> Result<Vec<u8>> {
    let (limit, mut bytes) = (limits::UNPACKED_BYTES, Vec::new());
    let usual = (file.len() as u64 * USUAL_RATIO).min(limit.most);
    let mut unpacked = MultiGzDecoder::new(file).take(limit.most + 1);
    unpacked.by_ref().take(usual).read_to_end(&mut bytes).map_err(failure)?;
    let rest = io::copy(&mut unpacked, &mut io::sink()).map_err(failure)?;
    if rest > 0 {
        limit.check(usual + rest)?;
        bytes.clear();
        MultiGzDecoder::new(file).take(limit.most).read_to_end(&mut bytes).map_err(failure)?;
    }
    Ok(bytes)
}
