//! Opens the files that a model names. A stranger's model must not get at the other files of the machine.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use corten_ir::{Memory, Result, ensure, error};

use crate::mapping;

/// Opens the file that lies at `name` from the folder of `model`.
pub(crate) fn open(model: &Path, name: &Path) -> Result<Arc<dyn Memory>> {
    let path = model.with_file_name(name);
    let real = |path: &Path| path.canonicalize().map_err(|cause| error!(Io, "cannot read {}: {cause}", path.display()));
    let (file, folder) = (real(&path)?, real(&model.with_file_name("."))?);
    ensure!(
        file.starts_with(&folder) || stores(&folder, &real(model)?).iter().any(|store| file.starts_with(store)),
        Model,
        "{} is a link to a file outside the model's folder: put the file itself, or a hard link, in its place",
        name.display()
    );
    // Opening a pipe would wait for a writer.
    ensure!(file.is_file(), Io, "{} is not a regular file", path.display());
    mapping::open(&file)
}

/// Where else a model's files may really be, if `folder` holds links to them and its own file is really at `model`.
fn stores(folder: &Path, model: &Path) -> Vec<PathBuf> {
    let mut stores = Vec::from_iter(model.parent().map(Path::to_owned));
    stores.extend(model.ancestors().find(|store| store.ends_with(".git/annex/objects")).map(Path::to_owned));
    // A Hugging Face cache keeps some files with their repository, and others in a store for all repositories.
    let repository = folder.ancestors().find(|own| own.ends_with("snapshots")).and_then(Path::parent);
    let is_cached = |own: &&Path| own.file_name().is_some_and(|name| name.to_string_lossy().contains("--"));
    stores.extend(
        repository.filter(is_cached).iter().flat_map(|own| own.ancestors().take(2)).map(|own| own.join("blobs")),
    );
    stores
}
