//! A source that is parsed only if some call fits none of the saved graphs.

use std::sync::Arc;

use corten_ir::{Graph, Item, Port, Result, Source, Value, ensure, limits};
use once_cell::race::OnceBox;
use serde::{Deserialize, Serialize};

use super::Files;

/// All that a source tells without being lowered.
#[derive(Serialize, Deserialize)]
pub(super) struct Description {
    signature: Option<String>,
    format: String,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    pub state: Vec<Port>,
    metadata: Vec<(String, String)>,
    operators: Vec<(String, usize)>,
    is_random: bool,
}

impl Description {
    /// That of `source`, then those of its signatures, which share its metadata and its operators.
    pub fn all_of(source: &dyn Source, signature: Option<String>) -> Vec<Self> {
        let describe = |signature: Option<String>, source: &dyn Source| Self {
            signature,
            format: source.format().to_owned(),
            inputs: source.inputs().to_vec(),
            outputs: source.outputs().to_vec(),
            state: source.state().to_vec(),
            metadata: Vec::new(),
            operators: Vec::new(),
            is_random: source.is_random(),
        };
        let first = Self { metadata: source.metadata(), operators: source.operators(), ..describe(signature, source) };
        let others = source.signatures().into_iter().map(|(name, source)| describe(Some(name), &*source));
        [first].into_iter().chain(others).collect()
    }

    /// Whether `source` takes and gives what is described.
    fn is_true_of(&self, source: &dyn Source) -> bool {
        [source.inputs(), source.outputs(), source.state()] == [&self.inputs, &self.outputs, &self.state]
            && source.is_random() == self.is_random
    }
}

struct Shared {
    files: Arc<Files>,
    format: &'static str,
    descriptions: Vec<Description>,
    /// A failure is not kept, as the call may only have been stopped.
    parsed: OnceBox<Box<dyn Source>>,
}

pub(super) struct Deferred {
    shared: Arc<Shared>,
    /// Which of the descriptions is this source's.
    number: usize,
}

impl Deferred {
    pub fn new(files: Arc<Files>, descriptions: Vec<Description>) -> Option<Self> {
        let name = &descriptions.first()?.format;
        let (format, _) = corten_formats::FORMATS.into_iter().find(|(format, _)| format == name)?;
        // Calls are planned on these ports before any importer has seen them.
        let ranks = descriptions.iter().flat_map(|own| &own.inputs).filter_map(|port| Some(port.shape.as_ref()?.len()));
        limits::RANK.check(ranks.max().unwrap_or(0)).ok()?;
        let is_variable = |port: &Port| port.is_optional && !port.is_sequence && port.shape.is_none();
        descriptions
            .iter()
            .all(|own| own.state == descriptions[0].state && own.state.iter().all(is_variable))
            .then_some(())?;
        Some(Self { shared: Arc::new(Shared { files, format, descriptions, parsed: OnceBox::new() }), number: 0 })
    }

    fn own(&self) -> &Description {
        &self.shared.descriptions[self.number]
    }

    fn with_source<T>(&self, work: impl FnOnce(&dyn Source) -> Result<T>) -> Result<T> {
        let Shared { files, parsed, format, .. } = &*self.shared;
        let parse = || files.parse().map_err(|error| error.within(format_args!("the saved {format} model")));
        let whole = &**parsed.get_or_try_init(|| parse().map(Box::new))?;
        let signature = self.own().signature.as_ref().map(|name| super::signature_of(whole, name)).transpose()?;
        let source = signature.as_deref().unwrap_or(whole);
        ensure!(self.own().is_true_of(source), Model, "the file is damaged: it describes another model than it holds");
        work(source)
    }
}

impl Source for Deferred {
    fn format(&self) -> &'static str {
        self.shared.format
    }

    fn inputs(&self) -> &[Port] {
        &self.own().inputs
    }

    fn outputs(&self) -> &[Port] {
        &self.own().outputs
    }

    fn state(&self) -> &[Port] {
        &self.own().state
    }

    fn signatures(&self) -> Vec<(String, Box<dyn Source>)> {
        let open = |(number, description): (usize, &Description)| {
            Some((description.signature.clone()?, Box::new(Self { shared: self.shared.clone(), number }) as _))
        };
        self.shared.descriptions.iter().enumerate().skip(1).filter_map(open).collect()
    }

    fn metadata(&self) -> Vec<(String, String)> {
        self.shared.descriptions[0].metadata.clone()
    }

    fn operators(&self) -> Vec<(String, usize)> {
        self.shared.descriptions[0].operators.clone()
    }

    fn lower(&self, graph: &mut Graph, inputs: &[Value]) -> Result<Vec<Value>> {
        self.with_source(|source| source.lower(graph, inputs))
    }

    fn lower_items(&self, graph: &mut Graph, inputs: Vec<Item<Value>>) -> Result<Vec<Item<Value>>> {
        self.with_source(|source| source.lower_items(graph, inputs))
    }

    fn is_random(&self) -> bool {
        self.own().is_random
    }
}
