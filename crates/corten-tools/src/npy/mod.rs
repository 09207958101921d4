//! NumPy's files: `.npy` holds one array, and `.npz` is a zip of those.

mod header;

use std::collections::HashSet;
use std::io::{self, Read, Seek, Write};

use corten::{DType, Result, Tensor};
use corten_ir::{Strided, bail, error, reference};
use zip::write::FullFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use self::header::Header;

pub(crate) const NPY_MAGIC: &[u8] = b"\x93NUMPY";
pub(crate) const NPZ_MAGIC: &[u8] = b"PK";

pub fn read_npy(mut file: impl Read) -> Result<Tensor> {
    let Header { dtype, shape, is_swapped, is_fortran } = Header::read(&mut file)?;
    let tensor = Tensor::filled(dtype, &shape, |bytes| {
        file.read_exact(bytes).map_err(|cause| match cause.kind() {
            io::ErrorKind::UnexpectedEof => {
                error!(Input, "the file is cut short: it lacks part of its {dtype} {shape:?}")
            }
            _ => error!(Io, "{cause}"),
        })?;
        if is_swapped {
            bytes.chunks_exact_mut(dtype.size()).for_each(<[u8]>::reverse);
        }
        Ok(())
    })?;
    if !is_fortran {
        return Ok(tensor);
    }
    let mut strides = Strided::dense(&Vec::from_iter(shape.iter().rev().copied())).strides;
    strides.reverse();
    reference::view(&tensor, &Strided { shape, strides, offset: 0 })
}

pub fn read_npz(file: impl Read + Seek) -> Result<Vec<(String, Tensor)>> {
    let damaged = |cause: &dyn std::fmt::Display| error!(Input, "damaged or incomplete .npz file: {cause}");
    let mut archive = ZipArchive::new(file).map_err(|cause| damaged(&cause))?;
    let count = archive.len();
    let read_entry = |index| {
        let mut entry = archive.by_index(index).map_err(|cause| damaged(&cause))?;
        let path = entry.name().map_err(|cause| damaged(&cause))?.into_owned();
        let Some(name) = path.strip_suffix(".npy") else { bail!(Input, "this zip is no .npz file: it holds {path:?}") };
        let is_renamed = safe_name(entry.comment()).is_some_and(|safe| name.starts_with(&safe));
        let name = if is_renamed { entry.comment() } else { name }.to_owned();
        let tensor = read_npy(&mut entry).map_err(|error| error.within(&path))?;
        // The checksum is compared only when a read reaches the end.
        entry.read(&mut [0]).map_err(|cause| damaged(&cause))?;
        Ok((name, tensor))
    };
    (0..count).map(read_entry).collect()
}

/// Types that NumPy lacks are written as `float32`, which holds each of their values exactly.
pub fn write_npy(mut file: impl Write, tensor: &Tensor) -> io::Result<()> {
    let Some(code) = header::code_of(tensor.dtype()) else {
        let wide = Tensor::from_fn(DType::F32, tensor.shape(), |position| tensor.get(position));
        return write_npy(file, &wide.map_err(io::Error::other)?);
    };
    file.write_all(&header::write(&code, tensor.shape()))?;
    file.write_all(tensor.bytes())
}

/// Another name for a tensor whose own, as a path, leads out of the folder that the archive is unpacked in.
fn safe_name(name: &str) -> Option<String> {
    // Some tools drop control characters, which can join two dots.
    let shown = name.replace(char::is_control, "");
    let parts = Vec::from_iter(shown.split(['/', '\\']));
    let is_absolute = parts.len() > 1 && (parts[0].is_empty() || parts[0].ends_with(':'));
    let kept = parts.iter().map(|part| part.trim_end_matches(':')).filter(|part| !["", ".", ".."].contains(part));
    (is_absolute || parts.contains(&"..")).then(|| Vec::from_iter(kept).join("/"))
}

/// A model may list one value twice, but a zip holds each name once. An entry that needs a [`safe_name`] keeps the
/// tensor's own as its comment.
pub fn write_npz<'a>(file: impl Write + Seek, tensors: impl Iterator<Item = (&'a str, &'a Tensor)>) -> io::Result<()> {
    let (mut archive, mut taken) = (ZipWriter::new(file), HashSet::new());
    let tensors = Vec::from_iter(tensors.filter(|&(name, _)| taken.insert(name.to_owned())));
    for (position, (name, tensor)) in tensors.into_iter().enumerate() {
        let mut options = FullFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
        let mut renamed = safe_name(name);
        if let Some(safe) = &mut renamed {
            while !taken.insert(safe.clone()) {
                *safe += &format!("#{position}");
            }
            options = options.with_file_comment(name);
        }
        archive.start_file(format!("{}.npy", renamed.as_deref().unwrap_or(name)), options)?;
        write_npy(&mut archive, tensor)?;
    }
    archive.finish()?.flush()
}
