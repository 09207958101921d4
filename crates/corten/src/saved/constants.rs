//! Where the saved graphs' constants lie. Most are in the model's own files, and only the others are written again.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

use corten_ir::{DType, Fingerprint, Memory, Result, Tensor, error};
use memchr::memmem;
use serde::{Deserialize, Serialize};

use super::container::{ALIGNMENT, Draft};

/// Importers copy small tensors out of their files. Only in files up to this size do those matter enough to look for.
const MOST_SEARCHED: usize = 1 << 25;
/// A shorter tensor is as cheap to write as to look for.
const LEAST_SOUGHT: usize = 256;

#[derive(Serialize, Deserialize)]
pub(super) struct Place {
    dtype: DType,
    shape: Vec<usize>,
    /// A position among the model's files. The section of constants follows the last.
    file: usize,
    offset: usize,
}

impl Place {
    pub fn tensor(&self, files: &[Arc<dyn Memory>]) -> Result<Tensor> {
        let file = files.get(self.file).ok_or_else(|| error!(Model, "there is no file {}", self.file))?;
        corten_formats::stored::tensor(self.dtype, &self.shape, file, self.offset)
    }
}

pub(super) struct Constants<'a> {
    /// Each piece of the model's files: its file, its offset there, and its bytes.
    pieces: Vec<(usize, usize, &'a [u8])>,
    file_count: usize,
    are_searched: bool,
    numbers: HashMap<Fingerprint, usize>,
    pub places: Vec<Place>,
    /// The section of constants.
    pub written: Vec<u8>,
    /// Whether some large constant is one that the importer makes anew each time that it parses the files.
    pub has_copies: bool,
}

impl<'a> Constants<'a> {
    pub fn new(files: &'a [Draft]) -> Self {
        let mut pieces = Vec::new();
        for (number, file) in files.iter().enumerate() {
            file.pieces.iter().map(Cow::as_ref).fold(0, |offset, piece| {
                pieces.push((number, offset, piece));
                offset + piece.len()
            });
        }
        let are_searched = pieces.iter().map(|(_, _, piece)| piece.len()).sum::<usize>() <= MOST_SEARCHED;
        let (numbers, places, written) = Default::default();
        Self { pieces, file_count: files.len(), are_searched, numbers, places, written, has_copies: false }
    }

    /// The tensor's position in `places`.
    pub fn keep(&mut self, tensor: &Tensor) -> usize {
        let number = *self.numbers.entry(Fingerprint::of(tensor)).or_insert(self.places.len());
        if number == self.places.len() {
            let bytes = tensor.bytes();
            let shared =
                self.find(|piece| piece.element_offset(bytes.first()?).filter(|at| at + bytes.len() <= piece.len()));
            self.has_copies |= shared.is_none() && !tensor.is_small();
            let (file, offset) = shared.or_else(|| self.find_equal(bytes)).unwrap_or_else(|| self.write(tensor));
            self.places.push(Place { dtype: tensor.dtype(), shape: tensor.shape().to_vec(), file, offset });
        }
        number
    }

    fn find(&self, within: impl Fn(&[u8]) -> Option<usize>) -> Option<(usize, usize)> {
        self.pieces.iter().find_map(|&(file, offset, piece)| Some((file, offset + within(piece)?)))
    }

    fn find_equal(&self, bytes: &[u8]) -> Option<(usize, usize)> {
        match self.are_searched && bytes.len() >= LEAST_SOUGHT {
            true => self.find(|piece| memmem::find(piece, bytes)),
            false => self.find(|piece| (piece == bytes).then_some(0)),
        }
    }

    fn write(&mut self, tensor: &Tensor) -> (usize, usize) {
        let offset = self.written.len().next_multiple_of(if tensor.is_small() { 1 } else { ALIGNMENT });
        self.written.resize(offset, 0);
        self.written.extend_from_slice(tensor.bytes());
        (self.file_count, offset)
    }
}
