//! The layout of a `.corten` file, which every later release must read. `docs/saving.md` specifies it.

use std::borrow::Cow;
use std::io::{self, Write};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use corten_ir::{Element, Memory, Result, Tensor, ensure, error};
use twox_hash::XxHash3_64;

const MAGIC: &[u8; 8] = b"\x89CORTEN\n";
const VERSION: u32 = 1;
const HEADER_BYTES: usize = 24;
const ENTRY_BYTES: usize = 24;
pub const ALIGNMENT: usize = 64;
/// Each block has a checksum of its own, so that threads can share the checking.
const BLOCK_BYTES: usize = 1 << 22;
/// More threads than this gain nothing, as memory sets the pace.
const MOST_CHECKERS: usize = 8;

/// What a section holds. A reader passes over kinds that it does not know.
#[derive(Clone, Copy)]
pub enum Kind {
    Model = 1,
    Neighbour = 2,
    Signature = 3,
    Graphs = 4,
    Constants = 5,
}

pub fn is_container(file: &[u8]) -> bool {
    file.starts_with(MAGIC)
}

/// A section that is yet to be written.
pub struct Draft<'a> {
    pub kind: Kind,
    pub name: &'a str,
    pub pieces: Vec<Cow<'a, [u8]>>,
}

pub fn write(sections: &[Draft], to: &mut dyn Write) -> io::Result<()> {
    let mut end = HEADER_BYTES + sections.iter().map(|section| ENTRY_BYTES + section.name.len()).sum::<usize>();
    let mut directory = Vec::new();
    for Draft { kind, name, pieces } in sections {
        let (start, len) = (end.next_multiple_of(ALIGNMENT), pieces.iter().map(|piece| piece.len()).sum::<usize>());
        directory.extend([*kind as u32, name.len() as u32].into_iter().flat_map(u32::to_le_bytes));
        directory.extend([start as u64, len as u64].into_iter().flat_map(u64::to_le_bytes));
        directory.extend(name.as_bytes());
        end = start + len;
    }
    let mut body = Blocks { to, block: Vec::new(), checksums: Vec::new() };
    let count = (sections.len() as u32).to_le_bytes();
    body.put(&[MAGIC, &VERSION.to_le_bytes()[..], &count, &(end as u64).to_le_bytes(), &directory].concat())?;
    for section in sections {
        body.put(&[0; ALIGNMENT][..body.block.len().wrapping_neg() % ALIGNMENT])?;
        section.pieces.iter().try_for_each(|piece| body.put(piece))?;
    }
    if !body.block.is_empty() {
        body.end_block()?;
    }
    body.to.write_all(body.checksums.as_flattened())
}

fn checksum(number: usize, block: &[u8]) -> [u8; 8] {
    XxHash3_64::oneshot_with_seed(number as u64, block).to_le_bytes()
}

struct Blocks<'a> {
    to: &'a mut dyn Write,
    block: Vec<u8>,
    checksums: Vec<[u8; 8]>,
}

impl Blocks<'_> {
    fn put(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while let Some(rest) = bytes.split_off(..BLOCK_BYTES - self.block.len()) {
            self.block.extend_from_slice(rest);
            self.end_block()?;
        }
        self.block.extend_from_slice(bytes);
        Ok(())
    }

    fn end_block(&mut self) -> io::Result<()> {
        self.checksums.push(checksum(self.checksums.len(), &self.block));
        self.to.write_all(&self.block).map(|()| self.block.clear())
    }
}

/// A file whose header has been read.
pub struct Container {
    file: Arc<dyn Memory>,
    /// The length of all that comes before the checksums.
    body: usize,
    sections: Vec<(u32, String, Arc<dyn Memory>)>,
}

impl Container {
    pub fn open(file: Arc<dyn Memory>) -> Result<Self> {
        let bytes = file.bytes();
        let cut_short = || error!(Model, "the file is damaged, or cut short at {} bytes", bytes.len());
        let mut rest = &bytes[MAGIC.len()..];
        let mut take = |len: usize| rest.split_off(..len).ok_or_else(cut_short);
        let size = |field: &[u8]| usize::try_from(u64::read(field)).map_err(|_| cut_short());

        let version = u32::read(take(4)?);
        let advice = "it is damaged, or needs a later release of Corten";
        ensure!(version == VERSION, Unsupported, "the file is of .corten version {version}, not {VERSION}: {advice}");
        let (count, body) = (u32::read(take(4)?), size(take(8)?)?);
        let expected = body.saturating_add(8 * body.div_ceil(BLOCK_BYTES));
        ensure!(bytes.len() >= expected, Model, "{}: was it copied whole?", cut_short());
        ensure!(bytes.len() == expected, Model, "the file is damaged: it has {} bytes, not {expected}", bytes.len());

        let mut sections = Vec::new();
        for _ in 0..count {
            let (kind, name_len) = (u32::read(take(4)?), u32::read(take(4)?));
            let (start, len) = (size(take(8)?)?, size(take(8)?)?);
            let (name, range) = (take(name_len as usize)?, start..start.saturating_add(len));
            ensure!(
                start >= HEADER_BYTES && range.end <= body,
                Model,
                "the file is damaged: a section lies outside it"
            );
            let section = Section { file: file.clone(), range, serial: Tensor::fresh_serial() };
            sections.push((kind, String::from_utf8_lossy(name).into_owned(), Arc::new(section) as _));
        }
        Ok(Self { file, body, sections })
    }

    /// The name and contents of each section of this kind.
    pub fn sections(&self, kind: Kind) -> impl Iterator<Item = (&str, &Arc<dyn Memory>)> {
        self.sections.iter().filter(move |section| section.0 == kind as u32).map(|(_, name, bytes)| (&**name, bytes))
    }

    /// Checks every byte on up to `threads` threads. The caller's own does `work` first, which uses one core anyway.
    pub fn check_during<T>(&self, threads: usize, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let (body, checksums) = self.file.bytes().split_at(self.body);
        let (checksums, next, damaged) =
            (checksums.as_chunks::<8>().0, AtomicUsize::new(0), AtomicUsize::new(usize::MAX));
        let block = |number: usize| number * BLOCK_BYTES..body.len().min((number + 1) * BLOCK_BYTES);
        let check = || {
            while let number = next.fetch_add(1, Ordering::Relaxed)
                && number < checksums.len()
            {
                if checksum(number, &body[block(number)]) != checksums[number] {
                    damaged.fetch_min(number, Ordering::Relaxed);
                }
                self.file.release(block(number));
            }
        };
        let outcome = thread::scope(|scope| {
            for _ in 1..threads.min(MOST_CHECKERS).min(checksums.len()) {
                // Where no thread can be had, the caller checks it all.
                drop(thread::Builder::new().spawn_scoped(scope, check));
            }
            let outcome = work();
            check();
            outcome
        });
        match damaged.into_inner() {
            usize::MAX => outcome,
            number => Err(error!(Model, "the file is damaged: bytes {:?} do not match their checksum", block(number))),
        }
    }
}

/// Part of a file, which an importer takes for a whole one.
struct Section {
    file: Arc<dyn Memory>,
    range: Range<usize>,
    serial: usize,
}

impl Memory for Section {
    fn bytes(&self) -> &[u8] {
        &self.file.bytes()[self.range.clone()]
    }

    fn check_unchanged(&self) -> Result<()> {
        self.file.check_unchanged()
    }

    fn serial(&self) -> Option<usize> {
        Some(self.serial)
    }

    fn read_into(&self, start: usize, target: &mut [u8]) -> Result<()> {
        self.file.read_into(self.range.start + start, target)
    }

    fn release(&self, range: Range<usize>) {
        self.file.release(self.range.start + range.start..self.range.start + range.end);
    }
}
