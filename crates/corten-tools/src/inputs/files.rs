//! Decides which input each file feeds, and fits its content to that input.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};

use clap::Args;
use corten::{Extent, Model, Port, Result};
use corten_ir::{bail, ensure};

use super::convert::convert;
use super::read::files_at;
use super::{Content, Entry, Input, PictureArgs, SizeArgs, numbers, read_path};

#[derive(Args, Clone, Default)]
pub struct FileArgs {
    /// Pictures (PNG, JPEG) or tensors (.npy, .npz, ONNX .pb, text); those without a name feed the remaining inputs in
    /// order
    #[arg(value_name = "[NAME=]FILE")]
    pub files: Vec<PathBuf>,

    /// Take the numbers for a quantised input as real values, and quantise them
    #[arg(short, long, help_heading = "Inputs")]
    pub quantize: bool,

    #[command(flatten)]
    pub picture: PictureArgs,
}

impl FileArgs {
    pub fn new(files: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        Self { files: files.into_iter().map(Into::into).collect(), ..Self::default() }
    }

    /// Every file that [`read`](Self::read) opens.
    pub fn paths(&self, ports: &[Port]) -> Vec<PathBuf> {
        self.files.iter().flat_map(|argument| files_at(split(argument, ports).1, "input")).collect()
    }

    /// The inputs that the files give, and generated ones for the rest.
    pub fn read_or_generate(&self, model: &Model, sizes: &SizeArgs) -> Result<Vec<Input>> {
        sizes.complete(model.inputs(), self.read(model, sizes)?)
    }

    /// The inputs that the files give. Whether they are all there is for the engine to say.
    pub fn read(&self, model: &Model, sizes: &SizeArgs) -> Result<Vec<Input>> {
        let ports = &sizes.narrow(model.inputs())?;
        let has = |ports: &[Port], name: &String| ports.iter().any(|port| port.name == *name);
        let mut items: Vec<(&Path, Option<String>, Content)> = Vec::new();
        for (wanted, path) in self.files.iter().map(|argument| split(argument, ports)) {
            let entries = read_path(path, "input")?;
            if let Some(name) = wanted {
                let content = choose(entries, name).map_err(|error| error.within(path.display()))?;
                items.push((path, Some(name.to_owned()), content));
                continue;
            }
            for Entry { name, is_firm, content } in entries {
                // One archive often holds a call's inputs together with the outputs that are expected of it.
                if !is_firm || name.as_ref().is_none_or(|name| has(ports, name) || !has(model.outputs(), name)) {
                    items.push((path, name.filter(|name| is_firm || has(ports, name)), content));
                }
            }
        }
        let is_free = |port: &&Port| items.iter().all(|(_, name, _)| name.as_ref() != Some(&port.name));
        let mut free: VecDeque<&Port> = ports.iter().filter(is_free).collect();
        let names = || Vec::from_iter(ports.iter().map(|port| &port.name));

        let bind = |(path, name, content): (&Path, Option<String>, Content)| {
            let file = path.display().to_string();
            let port = match &name {
                Some(name) => ports.iter().find(|port| port.name == *name),
                None => free.pop_front(),
            };
            let port = match (port, name) {
                (Some(port), _) => port,
                (None, Some(name)) => bail!(Input, "{file}: the model has no input {name:?}; it takes {:?}", names()),
                (None, None) => bail!(Input, "{file}: no input is left for it; the model takes {:?}", names()),
            };
            let input = self.fit(content, port, model, !sizes.shapes.is_empty());
            let input =
                input.map_err(|error| error.within(format_args!("{file} for input {:?} ({port})", port.name)))?;
            Ok(input.read_from(&file))
        };
        items.into_iter().map(bind).collect()
    }

    fn fit(&self, content: Content, port: &Port, model: &Model, is_narrowed: bool) -> Result<Input> {
        let quantization = port.quantization.filter(|_| self.quantize && !port.dtype.is_float());
        let input = match content {
            Content::Picture(picture) => {
                let (tensor, steps) = self.picture.as_stated_by(model, port).fit(&picture, port)?;
                Input { picture: Some(steps), ..Input::new(&port.name, tensor) }
            }
            Content::Numbers(numbers) => {
                let shape = numbers::shape_for(port, numbers.len())?;
                let tensor = convert(numbers.into_iter(), &shape, port, quantization)?;
                Input {
                    converted: quantization.map(|_| "quantised from text".into()),
                    ..Input::new(&port.name, tensor)
                }
            }
            Content::Array(array) => Input::from_array(port, array, quantization)?,
        };
        let differs = |(extent, &size): (&Extent, &usize)| extent.as_fixed().is_some_and(|own| own != size);
        let clashes = is_narrowed && port.shape.iter().flatten().zip(input.tensor.shape()).any(differs);
        ensure!(!clashes, Input, "its shape is {:?}", input.tensor.shape());
        Ok(input)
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

/// The entry called `name`, or the only one.
fn choose(mut entries: Vec<Entry>, name: &str) -> Result<Content> {
    let Some(index) = entries.iter().position(|entry| entry.name.as_deref() == Some(name) || entries.len() == 1) else {
        let names = Vec::from_iter(entries.iter().filter_map(|entry| entry.name.as_ref()));
        bail!(Input, "none of its {} arrays is called {name:?}; their names are {names:?}", entries.len());
    };
    Ok(entries.swap_remove(index).content)
}
