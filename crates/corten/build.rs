//! Stamps the build with a hash of all source that shapes a graph. Saved graphs serve only builds of the same stamp.

use std::hash::Hash;
use std::path::Path;
use std::{fs, io};

use siphasher::sip128::{Hasher128, SipHasher13};

const FOLDERS: [&str; 4] = ["../corten-ir/src", "../corten-formats/src", "../corten-compile/src", "src"];

fn main() -> io::Result<()> {
    let mut hasher = SipHasher13::new();
    for folder in FOLDERS {
        println!("cargo::rerun-if-changed={folder}");
        add(Path::new(folder), &mut hasher)?;
    }
    println!("cargo::rustc-env=CORTEN_STAMP={:032x}", hasher.finish128().as_u128());
    Ok(())
}

fn add(path: &Path, hasher: &mut SipHasher13) -> io::Result<()> {
    if path.is_dir() {
        let mut entries = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        entries.sort();
        entries.iter().try_for_each(|entry| add(entry, hasher))?;
    } else if path.extension().is_some_and(|extension| extension == "rs") {
        // By lines, so that a checkout on Windows gets the same stamp.
        fs::read_to_string(path)?.lines().for_each(|line| line.hash(hasher));
    }
    Ok(())
}
