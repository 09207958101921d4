//! The header of an `.npy` file, which is a Python dict of three entries.
//!
//! The crates for this parse all of Python's literals, in time that doubles with each open bracket.

use std::io::{self, Read};

use corten::{DType, Result};
use corten_ir::{bail, ensure, error};

use super::NPY_MAGIC;

/// The start of each NumPy type's name, and the letter that stands for it in a file.
const KINDS: [(&str, char); 4] = [("bool", 'b'), ("uint", 'u'), ("int", 'i'), ("float", 'f')];
const LONGEST: u32 = 1 << 16;
const NATIVE: char = if cfg!(target_endian = "little") { '<' } else { '>' };

pub(super) struct Header {
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// Whether each element's bytes are in the opposite of this machine's order.
    pub is_swapped: bool,
    pub is_fortran: bool,
}

/// Such as `f4`. `None` for a type that NumPy lacks.
pub(super) fn code_of(dtype: DType) -> Option<String> {
    let name = |start| if start == "bool" { "bool".to_owned() } else { format!("{start}{}", 8 * dtype.size()) };
    KINDS.into_iter().find_map(|(start, kind)| (name(start) == dtype.name()).then(|| format!("{kind}{}", dtype.size())))
}

pub(super) fn write(code: &str, shape: &[usize]) -> Vec<u8> {
    let sizes = String::from_iter(shape.iter().map(|size| format!("{size}, ")));
    let dict = format!("{{'descr': '{NATIVE}{code}', 'fortran_order': False, 'shape': ({sizes}), }}");
    // The elements start at a multiple of 64 bytes.
    let width = (dict.len() + 11).next_multiple_of(64) - 11;
    [NPY_MAGIC, &[1, 0], &(width as u16 + 1).to_le_bytes(), format!("{dict:width$}\n").as_bytes()].concat()
}

impl Header {
    pub fn read(file: impl Read) -> Result<Self> {
        let dict = read_dict(file).map_err(|cause| error!(Input, "damaged .npy header: {cause}"))?;
        let damaged = |key: &str| error!(Input, "damaged .npy header: its {key} cannot be read");
        let entry = |key: &str| {
            let rest = dict.split_once(&format!("'{key}'")).and_then(|(_, rest)| rest.trim_start().strip_prefix(':'));
            rest.map(str::trim_start).ok_or_else(|| damaged(key))
        };
        let between = |key: &str, open: char, close: char| -> Result<Option<&str>> {
            Ok(entry(key)?.strip_prefix(open).and_then(|rest| Some(rest.split_once(close)?.0)))
        };
        let stored: &str = between("descr", '\'', '\'')?.unwrap_or("a record");
        let code = stored.trim_start_matches(['<', '>', '|', '=']);
        let dtype = match DType::ALL.iter().find(|&&dtype| code_of(dtype).is_some_and(|own| own == code)) {
            Some(&dtype) => dtype,
            // NumPy saves `ml_dtypes` arrays as bare bytes. Of those types, only bfloat16 takes two.
            None if code == "V2" => DType::BF16,
            None => bail!(Input, "the array's type is {stored:?}, but a model takes booleans, integers or floats"),
        };
        let sizes = between("shape", '(', ')')?.ok_or_else(|| damaged("shape"))?.split(',').map(str::trim);
        // Python 2 wrote an L after each.
        let sizes = sizes.filter(|size| !size.is_empty()).map(|size| size.trim_end_matches('L').parse());
        let order = entry("fortran_order")?;
        ensure!(order.starts_with("True") || order.starts_with("False"), Input, "{}", damaged("fortran_order"));
        Ok(Self {
            dtype,
            shape: sizes.collect::<Result<_, _>>().map_err(|_| damaged("shape"))?,
            is_swapped: stored.starts_with(['<', '>']) && !stored.starts_with(NATIVE),
            is_fortran: order.starts_with("True"),
        })
    }
}

fn read_dict(mut file: impl Read) -> io::Result<String> {
    let (mut start, mut len) = ([0; 8], [0; 4]);
    file.read_exact(&mut start)?;
    match start.strip_prefix(NPY_MAGIC) {
        Some([1, _]) => file.read_exact(&mut len[..2])?,
        Some([2 | 3, _]) => file.read_exact(&mut len)?,
        _ => return Err(io::Error::other("it does not start as versions 1 to 3 do")),
    }
    let len = Some(u32::from_le_bytes(len)).filter(|&len| len <= LONGEST);
    let mut dict = vec![0; len.ok_or_else(|| io::Error::other("it is over 64 KiB long"))? as usize];
    file.read_exact(&mut dict)?;
    Ok(String::from_utf8_lossy(&dict).replace('"', "'"))
}
