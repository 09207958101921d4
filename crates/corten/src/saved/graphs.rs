//! The optimised graphs in a saved model. They are a cache: whatever they cannot serve is lowered from the source.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use corten_compile::Backend;
use corten_ir::{DType, Graph, Guard, Item, Memory, Port, Record, Result, Source, Tensor, Value, bail, error};
use serde::{Deserialize, Serialize};

use super::constants::{Constants, Place};
use super::deferred::Description;
use crate::inputs;
use crate::planner::{self, Imported, Planned, Recipe};
use crate::recording::Phases;

/// Names the builds whose IR, importers and rewrites are this one's.
pub(super) const STAMP: &str = env!("CORTEN_STAMP");
/// A model that is loaded, run and saved again and again keeps only its latest graphs.
const MOST_GRAPHS: usize = 32;

/// What a graph is made for: a recipe, and all the symbols of one call.
pub(crate) type Call = (Recipe, Vec<i64>);

#[derive(Serialize, Deserialize)]
struct Entry {
    recipe: Recipe,
    symbols: Vec<i64>,
    form: Vec<i64>,
    guards: Vec<Guard>,
    results: Vec<Item<Value>>,
    /// The length of its [`Record`], which is decoded only when a call needs it.
    bytes: usize,
}

impl Entry {
    /// Whether a call passes the guards that its symbols so far can answer.
    fn accepts(&self, recipe: Recipe, symbols: &[i64]) -> bool {
        let holds = |guard: &Guard| guard.symbols_needed() > symbols.len() || guard.holds(symbols);
        recipe == self.recipe && symbols.starts_with(&self.form) && self.guards.iter().all(holds)
    }

    /// Whether its symbols are those of some call on these inputs and state, and its results are a model's.
    fn suits(&self, described: &Description) -> bool {
        let (ports, results) = ([&described.inputs[..], &described.state].concat(), described.outputs.len());
        form_of(&ports, &self.symbols) == Some(&self.form) && self.results.len() == results + described.state.len()
    }
}

/// The counts and ranks that start a call's symbols, if the ports allow them and the sizes that follow.
fn form_of<'a>(ports: &[Port], symbols: &'a [i64]) -> Option<&'a [i64]> {
    let (counts, mut rest) = symbols.split_at_checked(ports.len())?;
    let ranks =
        rest.split_off(..counts.iter().try_fold(0usize, |sum, &count| sum.checked_add(count.max(0) as usize))?)?;
    let mut next_ranks = ranks.iter();
    for (port, &count) in ports.iter().zip(counts) {
        let least = if port.is_optional { -1 } else { 0 };
        (count >= least && (port.is_sequence || count == 1 || count == -1)).then_some(())?;
        for &rank in next_ranks.by_ref().take(count.max(0) as usize) {
            let sizes = rest.split_off(..usize::try_from(rank).ok()?)?;
            let shape: Vec<usize> = sizes.iter().map(|&size| size.try_into().ok()).collect::<Option<_>>()?;
            inputs::allows_shape(port, &shape).then_some(())?;
        }
    }
    Some(&symbols[..counts.len() + ranks.len()])
}

/// Starts the section. The records follow it.
#[derive(Serialize, Deserialize)]
struct Index {
    entries: Vec<Entry>,
    places: Vec<Place>,
    has_copies: bool,
}

fn encoded(value: &impl Serialize) -> Vec<u8> {
    postcard::to_allocvec(value).expect("every list knows its length")
}

/// Lowers the model again for each of `calls`, so that a model which is never saved keeps no graphs. Returns the
/// section of graphs and that of constants.
pub(super) fn encode(
    source: &dyn Source,
    signature: Option<String>,
    calls: impl Iterator<Item = Call>,
    mut constants: Constants,
) -> Result<[Vec<u8>; 2]> {
    let (mut entries, mut records) = (Vec::<Entry>::new(), Vec::new());
    for (recipe, symbols) in calls {
        if entries.len() == MOST_GRAPHS || entries.iter().any(|entry| entry.accepts(recipe, &symbols)) {
            continue;
        }
        let Imported { graph, form, results, .. } =
            planner::import_with(source, recipe, &symbols, Some(recall(symbols.clone())), false)?;
        let graph = recipe.optimize(&graph)?;
        let record = encoded(&Record::of(&graph, |tensor| constants.keep(tensor)));
        entries.push(Entry { recipe, symbols, form, guards: graph.guards.to_vec(), results, bytes: record.len() });
        records.extend(record);
    }
    let index = Index { entries, places: constants.places, has_copies: constants.has_copies };
    Ok([[encoded(&(Description::all_of(source, signature), index)), records].concat(), constants.written])
}

/// Answers with the sizes that a call read when it ran.
fn recall(symbols: Vec<i64>) -> corten_ir::Oracle {
    Rc::new(move |graph: &Graph, value: Value| {
        let (known, count) = (graph.call_symbols().len(), graph.count(value).evaluate(graph.call_symbols()) as usize);
        let Some(read) = symbols.get(known..known + count) else {
            bail!(NeedsData, "a size depends on an input's data")
        };
        Tensor::from_fn(DType::I64, &[count], |index| read[index].into())
    })
}

pub(super) struct Graphs {
    index: Index,
    section: Arc<dyn Memory>,
    first_record: usize,
    /// The model's files, then the section of constants.
    files: Vec<Arc<dyn Memory>>,
    is_abandoned: AtomicBool,
}

impl Graphs {
    pub fn decode(section: Arc<dyn Memory>, files: Vec<Arc<dyn Memory>>) -> Option<(Vec<Description>, Self)> {
        let ((descriptions, index), records) =
            postcard::take_from_bytes::<(Vec<Description>, Index)>(section.bytes()).ok()?;
        // With no graphs, the source is better parsed at once, while other threads check the file.
        let (described, count) = (descriptions.first()?, index.entries.len());
        ((1..=MOST_GRAPHS).contains(&count) && index.entries.iter().all(|entry| entry.suits(described)))
            .then_some(())?;
        let first_record = section.size() - records.len();
        Some((descriptions, Self { index, section, first_record, files, is_abandoned: AtomicBool::new(false) }))
    }

    pub fn calls(&self) -> impl Iterator<Item = Call> {
        self.index.entries.iter().map(|entry| (entry.recipe, entry.symbols.clone()))
    }

    /// A plan for the call that has these `symbols`, if a graph here serves it.
    pub fn plan(&self, source: &dyn Source, backends: &[Arc<dyn Backend>], symbols: &[i64]) -> Result<Option<Planned>> {
        let wanted = |entry: &Entry| entry.accepts(Recipe::of(backends), symbols);
        let found = self.index.entries.iter().position(wanted).filter(|_| !self.is_abandoned.load(Ordering::Relaxed));
        let Some(number) = found else { return Ok(None) };
        self.section.check_unchanged()?;
        let mut phases = Phases::default();
        // If the call's sizes break a shape rule, the importer says so better.
        let Ok(optimized) = phases.time("read the saved graph", || self.replay(source, number, symbols)) else {
            return Ok(None);
        };
        Ok(Some(Planned::of(optimized, source, backends, phases)?).filter(|planned| planned.accepts(symbols)))
    }

    fn replay(&self, source: &dyn Source, number: usize, symbols: &[i64]) -> Result<Imported> {
        let Index { entries, places, .. } = &self.index;
        let (entry, damaged) = (&entries[number], || error!(Model, "a saved graph is damaged"));
        let start = entries[..number].iter().fold(self.first_record, |start, entry| start.saturating_add(entry.bytes));
        let bytes = self.section.bytes().get(start..).ok_or_else(damaged)?;
        let record: Record = postcard::from_bytes(bytes).map_err(|_| damaged())?;

        // Backends tune for the sizes that they see: this call's, and the saved call's where it has yet to read them.
        let mut mixed = entry.symbols.clone();
        mixed.iter_mut().zip(symbols).for_each(|(saved, own)| *saved = *own);
        let symbols = if entry.accepts(entry.recipe, &mixed) { mixed } else { entry.symbols.clone() };
        let (mut begun, inputs) = planner::begin(source, entry.recipe, &symbols, None)?;
        let graph = &mut begun.graph;
        let (inputs, read) =
            (Vec::from_iter(inputs.iter().flat_map(Item::tensors).copied()), &symbols[graph.call_symbols().len()..]);

        // Small constants are copied, and any number of them may overlap in the file.
        let mut allowance = self.files.iter().map(|file| file.size()).sum::<usize>().saturating_mul(4);
        let find = |number: usize| {
            let tensor = places.get(number).ok_or_else(damaged)?.tensor(&self.files)?;
            let copied = if tensor.is_small() { tensor.bytes().len() } else { 0 };
            allowance = allowance.checked_sub(copied).ok_or_else(damaged)?;
            Ok(tensor)
        };
        record.replay(graph, &inputs, (&entry.guards, read), find)?;
        self.files.iter().for_each(|file| file.release(0..file.size()));

        let mut outputs = graph.outputs.iter().copied();
        begun.results = entry.results.iter().map(|item| item.refill(&mut outputs)).collect();
        // The state becomes the next call's input without another check.
        let is_state = |(port, item): (&Port, &Item<Value>)| match item {
            Item::Tensor(value) => graph.dtype(*value) == port.dtype,
            other => matches!(other, Item::Absent),
        };
        let mut state = source.state().iter().zip(&begun.results[source.outputs().len()..]);
        if outputs.next().is_none() && state.all(is_state) { Ok(begun) } else { Err(damaged()) }
    }

    /// Stops serving calls if plans from the source could not share their weights with those from here. Says whether
    /// that is news.
    pub fn yield_to_source(&self) -> bool {
        self.index.has_copies && !self.is_abandoned.swap(true, Ordering::Relaxed)
    }
}
