//! Reads the files on the command line, and decides which input each one feeds.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{BufRead, BufReader, Cursor, Read, Seek};
use std::path::{Path, PathBuf};

use clap::Args;
use corten::{Port, Result, Tensor};
use corten_ir::{bail, error};

use super::Input;
use super::picture::PictureArgs;
use super::pixels::{self, Picture};
use crate::npy;

#[derive(Args)]
pub(crate) struct FileArgs {
    /// .npy, .npz, PNG or JPEG files; those without a name feed the remaining inputs in order
    #[arg(value_name = "[NAME=]FILE")]
    files: Vec<PathBuf>,

    #[command(flatten)]
    picture: PictureArgs,
}

enum Content {
    Array(Tensor),
    Picture(Picture),
}

/// Something that a file holds, and the input that it is meant for, if that was said.
type Item = (Option<String>, Content);

impl FileArgs {
    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    pub fn paths<'a>(&'a self, ports: &'a [Port]) -> impl Iterator<Item = &'a Path> {
        self.files.iter().map(|argument| split(argument, ports).1)
    }

    /// The inputs that the files give. Whether they suit the model, and are all there, is for the engine to say.
    pub fn read(&self, ports: &[Port]) -> Result<Vec<Input>> {
        let mut items: Vec<(&Path, Item)> = Vec::new();
        for (name, path) in self.files.iter().map(|argument| split(argument, ports)) {
            let contents = read_file(path, name).map_err(|error| error.within(path.display()))?;
            items.extend(contents.into_iter().map(|item| (path, item)));
        }
        let is_free = |port: &&Port| items.iter().all(|(_, (name, _))| name.as_ref() != Some(&port.name));
        let mut free: VecDeque<&Port> = ports.iter().filter(is_free).collect();
        let names = || Vec::from_iter(ports.iter().map(|port| &port.name));

        let bind = |(path, (name, content)): (&Path, Item)| {
            let file = path.display().to_string();
            let port = match &name {
                Some(name) => ports.iter().find(|port| port.name == *name),
                None => free.pop_front(),
            };
            let input = match (port, name, content) {
                (None, Some(name), _) => {
                    bail!(Input, "{file}: the model has no input {name:?}; it takes {:?}", names())
                }
                (None, None, _) => bail!(Input, "{file}: no input is left for it; the model takes {:?}", names()),
                (Some(port), _, Content::Array(tensor)) => Input::new(&port.name, tensor),
                (Some(port), _, Content::Picture(picture)) => {
                    let within = |error: corten::Error| error.within(format_args!("input {:?} ({port})", port.name));
                    let (tensor, steps) = self.picture.fit(&picture, port).map_err(within)?;
                    Input { picture: Some(steps), ..Input::new(&port.name, tensor) }
                }
            };
            Ok(Input { file: Some(file), ..input })
        };
        items.into_iter().map(bind).collect()
    }
}

/// Splits `NAME=FILE`, where both a name and a path may hold `=` themselves.
fn split<'a>(argument: &'a Path, ports: &[Port]) -> (Option<&'a str>, &'a Path) {
    let text = argument.to_str().unwrap_or_default();
    let mut splits = text.match_indices('=').map(|(at, _)| (&text[..at], &text[at + 1..]));
    let known = splits.clone().rfind(|(name, _)| ports.iter().any(|port| port.name == *name));
    match known.or_else(|| splits.next().filter(|(_, path)| !argument.exists() && Path::new(path).exists())) {
        Some((name, path)) => (Some(name), Path::new(path)),
        None => (None, argument),
    }
}

trait Rewindable: BufRead + Seek {}

impl<T: BufRead + Seek> Rewindable for T {}

fn read_file(path: &Path, name: Option<&str>) -> Result<Vec<Item>> {
    let unreadable = |cause| error!(Io, "cannot read it: {cause}");
    let (mut file, mut head) = (File::open(path).map_err(unreadable)?, Vec::new());
    (&mut file).take(16).read_to_end(&mut head).map_err(unreadable)?;
    let named = |content| Ok(vec![(name.map(str::to_owned), content)]);
    if head.starts_with(npy::NPY_MAGIC) {
        return named(Content::Array(npy::read_npy(head.chain(file))?));
    }
    let format = pixels::format_of(&head)?;
    if format.is_none() && !head.starts_with(npy::NPZ_MAGIC) {
        bail!(Input, "{}", if head.is_empty() { "the file is empty" } else { "not a .npy, .npz, PNG or JPEG file" });
    }
    let whole: Box<dyn Rewindable> = match file.rewind() {
        Ok(()) => Box::new(BufReader::new(file)),
        Err(_pipe) => Box::new(file.read_to_end(&mut head).map(|_| Cursor::new(head)).map_err(unreadable)?),
    };
    match format {
        Some(format) => named(Content::Picture(Picture::decode(whole, format)?)),
        None => choose(npy::read_npz(whole)?, name),
    }
}

/// The arrays of an `.npz` under their own names, or the one that `name` asks for.
fn choose(mut arrays: Vec<(String, Tensor)>, name: Option<&str>) -> Result<Vec<Item>> {
    let Some(name) = name else {
        // `numpy.savez` calls arrays that have no name arr_0, arr_1 and so on.
        let is_name = |key: &String| key.strip_prefix("arr_").is_none_or(|rest| rest.parse::<usize>().is_err());
        return Ok(arrays.into_iter().map(|(key, array)| (Some(key).filter(is_name), Content::Array(array))).collect());
    };
    let Some(index) = arrays.iter().position(|(key, _)| key == name || arrays.len() == 1) else {
        bail!(
            Input,
            "none of its arrays is called {name:?}; it has {:?}",
            Vec::from_iter(arrays.iter().map(|(key, _)| key))
        );
    };
    Ok(vec![(Some(name.to_owned()), Content::Array(arrays.swap_remove(index).1))])
}
