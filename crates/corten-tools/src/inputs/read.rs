//! Reads a file of tensors or a picture, telling its kind from its content.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Cursor, Read, Seek};
use std::path::{Path, PathBuf};

use corten::{Error, Result, Scalar, Tensor};
use corten_ir::{bail, ensure, error};

use super::numbers;
use super::pixels::{self, Picture};
use crate::{npy, text_file};

/// A protobuf cannot be longer, and an endless pipe must not fill the memory.
const MOST_BYTES: u64 = 1 << 31;
const TOO_LONG: &str = "it has over 2 GiB, which only a .npy file, or an .npz that is no pipe, may have";

pub(crate) enum Content {
    Array(Tensor),
    /// Text has neither a type nor a shape.
    Numbers(Vec<Scalar>),
    Picture(Picture),
}

/// Something that a file holds.
pub(crate) struct Entry {
    pub name: Option<String>,
    /// Whether the name was meant for the reader. Those inside `.pb` and text files often match nothing.
    pub is_firm: bool,
    pub content: Content,
}

impl Entry {
    fn unnamed(content: Content) -> Vec<Self> {
        vec![Self { name: None, is_firm: false, content }]
    }
}

/// The file itself or, in a folder of ONNX's test data, `{stem}_0.pb` and so on.
pub(super) fn files_at(path: &Path, stem: &str) -> Vec<PathBuf> {
    if !path.is_dir() {
        return vec![path.to_owned()];
    }
    (0..).map(|number| path.join(format!("{stem}_{number}.pb"))).take_while(|file| file.exists()).collect()
}

/// Reads all the [`files_at`] a path.
pub(crate) fn read_path(path: &Path, stem: &str) -> Result<Vec<Entry>> {
    let read = |path: &Path| read_file(path).map_err(|error| error.within(path.display()));
    let files = files_at(path, stem);
    ensure!(!files.is_empty(), Input, "{}: cannot read it: it is a folder, with no {stem}_0.pb", path.display());
    Ok(files.iter().map(|file| read(file)).collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
}

trait Rewindable: BufRead + Seek {}

impl<T: BufRead + Seek> Rewindable for T {}

fn unreadable(cause: std::io::Error) -> Error {
    error!(Io, "cannot read it: {cause}")
}

/// Adds the rest of a file to the `bytes` that it starts with, unless it has more than `most` in all.
fn read_rest(file: File, mut bytes: Vec<u8>, (most, refusal): (u64, &str)) -> Result<Vec<u8>> {
    ensure!(file.metadata().map_or(0, |metadata| metadata.len()) <= most, Input, "{refusal}");
    file.take(most).read_to_end(&mut bytes).map_err(unreadable)?;
    ensure!(bytes.len() as u64 <= most, Input, "{refusal}");
    Ok(bytes)
}

fn read_file(path: &Path) -> Result<Vec<Entry>> {
    let (mut file, mut head) = (File::open(path).map_err(unreadable)?, Vec::new());
    (&mut file).take(16).read_to_end(&mut head).map_err(unreadable)?;
    ensure!(!head.is_empty(), Input, "the file is empty");
    if head.starts_with(npy::NPY_MAGIC) {
        return Ok(Entry::unnamed(Content::Array(npy::read_npy(head.chain(file))?)));
    }
    let format = pixels::format_of(&head)?;
    if format.is_none() && !head.starts_with(npy::NPZ_MAGIC) {
        // A `TensorProto` starts with its sizes or its type.
        ensure!(matches!(head[0], 0x08..=0x10 | 0x20..0x7f | 0xc2..=0xf4), Input, "{UNKNOWN}");
        // Their tags are control characters.
        let is_text = head.iter().all(|byte| !byte.is_ascii_control() || byte.is_ascii_whitespace());
        let limit = if is_text { (text_file::MOST_BYTES, text_file::TOO_LONG) } else { (MOST_BYTES, TOO_LONG) };
        return text_or_protobuf(read_rest(file, head, limit)?);
    }
    let whole: Box<dyn Rewindable> = match file.rewind() {
        Ok(()) => Box::new(BufReader::new(file)),
        Err(_pipe) => Box::new(Cursor::new(read_rest(file, head, (MOST_BYTES, TOO_LONG))?)),
    };
    if let Some(format) = format {
        return Ok(Entry::unnamed(Content::Picture(Picture::decode(whole, format)?)));
    }
    // `numpy.savez` calls arrays that have no name arr_0, arr_1 and so on.
    let is_name = |key: &String| key.strip_prefix("arr_").is_none_or(|rest| rest.parse::<usize>().is_err());
    let entry = |(key, array)| Entry { name: Some(key).filter(is_name), is_firm: true, content: Content::Array(array) };
    Ok(npy::read_npz(whole)?.into_iter().map(entry).collect())
}

const UNKNOWN: &str = "not a .npy, .npz, PNG or JPEG file, an ONNX .pb tensor, or numbers as UTF-8 text";

fn text_or_protobuf(bytes: Vec<u8>) -> Result<Vec<Entry>> {
    let is_plain = |text: &&str| text.chars().all(|letter| !letter.is_control() || letter.is_whitespace());
    if let Some(text) = str::from_utf8(&bytes).ok().filter(is_plain) {
        let entry = |(name, numbers)| Entry { name, is_firm: false, content: Content::Numbers(numbers) };
        return Ok(numbers::parse(text)?.into_iter().map(entry).collect());
    }
    #[cfg(feature = "onnx")]
    if let Some((name, tensor)) = corten_formats::onnx::parse_tensor(std::sync::Arc::new(bytes))? {
        return Ok(vec![Entry { name: Some(name), is_firm: false, content: Content::Array(tensor) }]);
    }
    bail!(Input, "{UNKNOWN}")
}

impl Picture {
    /// For a file that can be nothing else.
    pub(crate) fn open(path: &Path) -> Result<Self> {
        ensure!(fs::metadata(path).map_err(unreadable)?.is_file(), Input, "it is not a file");
        let mut file = BufReader::new(File::open(path).map_err(unreadable)?);
        let head = file.fill_buf().map_err(unreadable)?;
        ensure!(!head.is_empty(), Input, "the file is empty");
        let Some(format) = pixels::format_of(head)? else { bail!(Input, "it is not a PNG or JPEG picture") };
        Self::decode(file, format)
    }
}
