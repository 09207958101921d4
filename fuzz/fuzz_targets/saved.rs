//! A `.corten` file without its checksums, or only the sections of a forged one whose graphs this build would use.

#![cfg_attr(fuzzing, no_main)]

use std::sync::LazyLock;

use corten::{Model, Result};
use corten_fuzz::{options, run};
use twox_hash::XxHash3_64;

/// What this build names its sections of graphs and constants.
static STAMP: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let old = corten::include_model!("../../crates/corten/tests/files/linear-v1.corten");
    let file = Model::from_bytes(old, &options()).and_then(|model| model.to_bytes()).expect("the file is sound");
    let is_stamp = |name: &&[u8]| name.iter().all(u8::is_ascii_hexdigit);
    file.windows(32).find(is_stamp).expect("the directory has the stamp").to_vec()
});

/// Lines that say so divide the input into the graphs, their constants and the model's own file.
fn forged(mut input: &[u8]) -> Vec<u8> {
    let mut until = |divider: &[u8]| {
        let end = input.windows(divider.len()).position(|window| window == divider).unwrap_or(input.len());
        let part;
        (part, input) = (&input[..end], input.get(end + divider.len()..).unwrap_or_default());
        part
    };
    let sections = [(4u32, &STAMP[..], until(b"\nconstants\n")), (5, &STAMP, until(b"\nmodel\n")), (1, b"m", input)];
    let mut end = 24 + sections.iter().map(|(_, name, _)| 24 + name.len() as u64).sum::<u64>();
    let mut directory = Vec::new();
    for (kind, name, contents) in sections {
        directory.extend([kind, name.len() as u32].map(u32::to_le_bytes).as_flattened());
        directory.extend([end, contents.len() as u64].map(u64::to_le_bytes).as_flattened());
        directory.extend(name);
        end += contents.len() as u64;
    }
    let head = [b"\x89CORTEN\n\x01\0\0\0\x03\0\0\0", &end.to_le_bytes()[..], &directory];
    sealed([head, sections.map(|(_, _, contents)| contents)].concat().concat())
}

/// A body of under one block, with its checksum.
fn sealed(body: Vec<u8>) -> Vec<u8> {
    let checksum = XxHash3_64::oneshot(&body).to_le_bytes();
    [&body[..], &checksum].concat()
}

fn load_and_run(file: Vec<u8>) -> Result<()> {
    run(&Model::from_bytes(file, &options())?)
}

corten_fuzz::target!(|bytes| match bytes.starts_with(b"\x89CORTEN\n") {
    true => load_and_run(sealed(bytes.to_vec())),
    false => load_and_run(forged(bytes)),
});
