//! Results that were saved earlier, perhaps by another engine.

use std::collections::HashSet;
use std::path::Path;

use corten::{DType, Model, Outputs, Result, Tensor};
use corten_ir::{bail, ensure};

use super::judge::by_name;
use super::{Checked, Judge};
use crate::inputs::{Content, Entry, Input, read_path};

/// Outputs or intermediate tensors by name, or outputs in order. The inputs that gave them may be there too.
pub struct Expected {
    pub(super) title: String,
    entries: Vec<Entry>,
}

impl Expected {
    pub fn new(tensors: impl IntoIterator<Item = (String, Tensor)>) -> Self {
        let entry = |(name, tensor)| Entry { name: Some(name), is_firm: true, content: Content::Array(tensor) };
        Self { title: "the given tensors".to_owned(), entries: tensors.into_iter().map(entry).collect() }
    }

    /// Reads an `.npz`, `.npy`, `.pb` or text file, or a folder of ONNX's test data.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        Ok(Self { title: path.as_ref().display().to_string(), entries: read_path(path.as_ref(), "output")? })
    }

    /// `inputs`, with the file's own in place of generated ones, for which no saved result can hold.
    pub(super) fn with_own_inputs(&self, model: &Model, inputs: &[Input]) -> Result<Vec<Input>> {
        let settle = |input: &Input| {
            if !input.generated {
                return Ok(input.clone());
            }
            let (name, title) = (&input.name, &self.title);
            let own = self.entries.iter().find(|entry| entry.name.as_ref() == Some(name));
            let Some(Entry { content: Content::Array(tensor), .. }) = own else {
                bail!(Input, "{title} holds results for particular inputs: give those too, starting with {name:?}");
            };
            let port = model.inputs().iter().find(|port| port.name == *name).expect("it was generated for a port");
            Input::from_array(port, tensor.clone(), None).map(|input| input.read_from(title))
        };
        inputs.iter().map(settle).collect()
    }

    pub(super) fn check(
        &self,
        model: &Model,
        inputs: &[Input],
        outputs: &Outputs,
        judge: &Judge,
    ) -> Result<Vec<Checked>> {
        let mut results = by_name(outputs);
        let is_known = |name: &str| results.contains_key(name) || judge.place(name).is_some();
        let is_input = |name: &str| !is_known(name) && model.inputs().iter().any(|port| port.name == name);
        let entries = Vec::from_iter(self.entries.iter().filter(|entry| !entry.name.as_deref().is_some_and(is_input)));
        ensure!(!entries.is_empty(), Input, "{} holds no results to compare with", self.title);
        let given =
            Vec::from_iter(entries.iter().map(|it| it.name.as_deref().filter(|name| it.is_firm || is_known(name))));
        let claimed = HashSet::<_>::from_iter(given.iter().flatten());
        let mut unclaimed = outputs.iter().map(|(name, _)| name).filter(|name| !claimed.contains(name));
        let Some(names) = given.iter().map(|name| name.or_else(|| unclaimed.next())).collect::<Option<Vec<_>>>() else {
            bail!(Input, "{} holds more tensors without a name than the model has outputs", self.title);
        };

        let inner = Vec::from_iter(names.iter().copied().filter(|name| !results.contains_key(name)));
        let run = || model.fork().run_to(inner.iter().copied(), inputs.iter().map(Input::named));
        let inner = (!inner.is_empty()).then(run).transpose().map_err(|error| error.within(&self.title))?;
        results.extend(inner.iter().flat_map(Outputs::iter));
        let check = |(name, entry): (&str, &Entry)| {
            let Some(actual) = results.get(name) else {
                bail!(
                    Input,
                    "{}: {name:?} is a sequence, whose tensors are called \"{name}[0]\" and so on",
                    self.title
                );
            };
            let expected = match &entry.content {
                Content::Array(tensor) => tensor.clone(),
                Content::Numbers(numbers) => {
                    let shape = if numbers.len() == actual.len() { actual.shape() } else { &[numbers.len()] };
                    Tensor::from_fn(DType::F64, shape, |position| numbers[position])?
                }
                Content::Picture(_) => bail!(Input, "{} is a picture, not a model's result", self.title),
            };
            Ok(judge.check(name, actual, Some(&expected)))
        };
        names.into_iter().zip(entries).map(check).collect()
    }
}
