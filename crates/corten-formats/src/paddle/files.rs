//! Finds a model's two files from either of them, or from their folder.

use std::path::{Path, PathBuf};

use corten_ir::{Result, bail, error};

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
