//! NumPy's files: `.npy` holds one array, and `.npz` is a zip of those.

use std::collections::HashSet;
use std::io::{self, Read, Seek, Write};

use corten::{DType, Result, Tensor};
use corten_ir::{bail, error};
use npyz::{Endianness, NpyHeader, Order, TypeChar, TypeStr, WriteOptions, WriterBuilder};
use zip::write::FullFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

pub(crate) const NPY_MAGIC: &[u8] = b"\x93NUMPY";
pub(crate) const NPZ_MAGIC: &[u8] = b"PK";

/// The start of each NumPy type's name, and the letter that stands for it in a file.
const KINDS: [(&str, TypeChar); 4] =
    [("bool", TypeChar::Bool), ("uint", TypeChar::Uint), ("int", TypeChar::Int), ("float", TypeChar::Float)];

/// `None` for a type that NumPy lacks.
fn kind_of(dtype: DType) -> Option<TypeChar> {
    let name = |start| if start == "bool" { "bool".to_owned() } else { format!("{start}{}", 8 * dtype.size()) };
    KINDS.into_iter().find_map(|(start, kind)| (name(start) == dtype.name()).then_some(kind))
}

fn dtype_of(stored: &TypeStr) -> Option<DType> {
    // NumPy saves `ml_dtypes` arrays as bare bytes. Of those types, only bfloat16 takes two.
    if (stored.type_char(), stored.size_field()) == (TypeChar::RawData, 2) {
        return Some(DType::BF16);
    }
    let matches =
        |dtype: &DType| kind_of(*dtype) == Some(stored.type_char()) && Some(dtype.size()) == stored.num_bytes();
    DType::ALL.iter().copied().find(matches)
}

pub fn read_npy(mut file: impl Read) -> Result<Tensor> {
    let header = NpyHeader::from_reader(&mut file).map_err(|cause| error!(Input, "damaged .npy header: {cause}"))?;
    let stored = header.dtype();
    let plain = if let npyz::DType::Plain(stored) = &stored { Some(stored) } else { None };
    let Some((dtype, endianness)) = plain.and_then(|stored| Some((dtype_of(stored)?, stored.endianness()))) else {
        bail!(Input, "the array's type is {}, but a model takes booleans, integers or floats", stored.descr());
    };
    let shape: Vec<usize> = header.shape().iter().map(|&size| size.try_into().unwrap_or(usize::MAX)).collect();
    let tensor = Tensor::filled(dtype, &shape, |bytes| {
        file.read_exact(bytes).map_err(|cause| match cause.kind() {
            io::ErrorKind::UnexpectedEof => {
                error!(Input, "the file is cut short: it lacks part of its {dtype} {shape:?}")
            }
            _ => error!(Io, "{cause}"),
        })?;
        if ![Endianness::of_machine(), Endianness::Irrelevant].contains(&endianness) {
            bytes.chunks_exact_mut(dtype.size()).for_each(<[u8]>::reverse);
        }
        Ok(())
    })?;
    match header.order() {
        Order::C => Ok(tensor),
        Order::Fortran => gather(&tensor, header.strides()),
    }
}

/// A row-major copy of elements that are stored with these strides.
fn gather(stored: &Tensor, strides: &[u64]) -> Result<Tensor> {
    let (shape, size, source) = (stored.shape(), stored.dtype().size(), stored.bytes());
    Tensor::filled(stored.dtype(), shape, |bytes| {
        for (position, element) in bytes.chunks_exact_mut(size).enumerate() {
            let step = |(rest, offset), (&len, &stride)| (rest / len, offset + rest % len * stride as usize);
            let (_, offset): (usize, usize) = shape.iter().zip(strides).rfold((position, 0), step);
            element.copy_from_slice(&source[offset * size..][..size]);
        }
        Ok(())
    })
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
    let Some(kind) = kind_of(tensor.dtype()) else {
        let wide = Tensor::from_fn(DType::F32, tensor.shape(), |position| tensor.get(position));
        return write_npy(file, &wide.map_err(io::Error::other)?);
    };
    let stored = format!("{}{kind}{}", Endianness::of_machine(), tensor.dtype().size());
    let stored = npyz::DType::Plain(stored.parse().map_err(io::Error::other)?);
    let shape: Vec<u64> = tensor.shape().iter().map(|&size| size as u64).collect();
    WriteOptions::new_header_only().dtype(stored).shape(&shape).writer(&mut file).write_header_only()?;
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
