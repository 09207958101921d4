//! Finds a model's two files, and reads the one with the weights.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use corten_ir::{Element, Memory, Result, Tensor, bail, ensure, error};
use prost::Message;

use super::{program, proto};

const EXTENSION: &str = "pdiparams";

/// The file that holds the graph, if `path` is a model's folder or its weights; otherwise `path` itself.
pub fn graph_file(path: &Path) -> Result<PathBuf> {
    let is_weights = |path: &Path| path.extension().is_some_and(|extension| extension == EXTENSION) && path.is_file();
    let beside = |weights: &Path| {
        let graph =
            ["json", "pdmodel"].map(|extension| weights.with_extension(extension)).into_iter().find(|it| it.is_file());
        graph.ok_or_else(|| {
            error!(Io, "{} holds only weights, and no .json or .pdmodel lies beside it", weights.display())
        })
    };
    let Ok(folder) = path.read_dir() else { return if is_weights(path) { beside(path) } else { Ok(path.to_owned()) } };
    // macOS leaves a hidden twin beside each file that it archives.
    let visible = folder.flatten().filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    match &Vec::from_iter(visible.map(|entry| entry.path()).filter(|path| is_weights(path)))[..] {
        [only] => beside(only),
        [] => bail!(Io, "cannot read {}: it is a directory with no Paddle model (.{EXTENSION}) in it", path.display()),
        all => bail!(Io, "{} holds {} Paddle models: name the file of one", path.display(), all.len()),
    }
}

pub fn weights_file(graph: &Path) -> PathBuf {
    graph.with_extension(EXTENSION)
}

/// The tensors, which follow each other without names.
pub fn read(file: &Arc<dyn Memory>) -> Result<Vec<Tensor>> {
    if let Some(what) = crate::lookalikes::describe(file.bytes()).filter(|_| !file.bytes().starts_with(&[0; 12])) {
        bail!(Model, "the file is {what}");
    }
    let (mut rest, mut tensors) = (file.bytes(), Vec::new());
    while !rest.is_empty() {
        ensure!(number::<u32>(&mut rest)? == 0, Model, "it does not hold Paddle's inference weights");
        // Offsets into sequences, which weights do not use.
        for _ in 0..number::<u64>(&mut rest)? {
            number::<u64>(&mut rest).and_then(|len| take(&mut rest, len as usize))?;
        }
        let _version = number::<u32>(&mut rest)?;
        let header = number::<u32>(&mut rest).and_then(|len| take(&mut rest, len as usize))?;
        let header = proto::Tensor::decode(header).map_err(|cause| error!(Model, "it is damaged: {cause}"))?;
        let (dtype, shape) =
            (program::dtype(header.dtype)?, Vec::from_iter(header.sizes.iter().map(|&size| size as usize)));
        let offset = file.bytes().len() - rest.len();
        take(&mut rest, Tensor::byte_len(dtype, &shape)?)?;
        let tensor = Tensor::from_memory(dtype, &shape, file.clone(), offset)?;
        tensors.push(if tensor.is_small() { tensor.duplicate()? } else { tensor });
    }
    file.release(0..file.bytes().len());
    Ok(tensors)
}

fn take<'a>(rest: &mut &'a [u8], len: usize) -> Result<&'a [u8]> {
    rest.split_off(..len).ok_or_else(|| error!(Model, "it is cut short: was its download complete?"))
}

fn number<T: Element>(rest: &mut &[u8]) -> Result<T> {
    take(rest, size_of::<T>()).map(T::read)
}
