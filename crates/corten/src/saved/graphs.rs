//! The optimised graphs in a saved model. They are a cache: whatever they cannot serve is lowered from the source.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use corten_compile::Backend;
use corten_ir::{DType, Graph, Guard, Item, Memory, Record, Result, Source, Tensor, Value, bail, error};
use serde::{Deserialize, Serialize};

use super::constants::{Constants, Place};
use super::deferred::Description;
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
    input_count: usize,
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
        let Imported { graph, input_count, form, results } =
            planner::import_with(source, recipe, &symbols, Some(recall(symbols.clone())), false)?;
        let graph = recipe.optimize(&graph)?;
        let record = encoded(&Record::of(&graph, |tensor| constants.keep(tensor)));
        entries.push(Entry {
            recipe,
            symbols,
            form,
            input_count,
            guards: graph.guards.to_vec(),
            results,
            bytes: record.len(),
        });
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
        let ((descriptions, index), records) = postcard::take_from_bytes::<(_, Index)>(section.bytes()).ok()?;
        // With no graphs, the source is better parsed at once, while other threads check the file.
        index.entries.first()?;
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
        let Ok(optimized) = phases.time("read the saved graph", || self.replay(number, symbols)) else {
            return Ok(None);
        };
        Ok(Some(Planned::of(optimized, source, backends, phases)?).filter(|planned| planned.accepts(symbols)))
    }

    fn replay(&self, number: usize, symbols: &[i64]) -> Result<Imported> {
        let Index { entries, places, .. } = &self.index;
        let (entry, damaged) = (&entries[number], || error!(Model, "a saved graph is damaged"));
        let start = entries[..number].iter().fold(self.first_record, |start, entry| start.saturating_add(entry.bytes));
        let bytes = self.section.bytes().get(start..).ok_or_else(damaged)?;
        let record: Record = postcard::from_bytes(bytes).map_err(|_| damaged())?;

        // Backends tune for the sizes that they see: this call's, and the saved call's where it has yet to read them.
        let mut mixed = entry.symbols.clone();
        mixed.iter_mut().zip(symbols).for_each(|(saved, own)| *saved = *own);
        let symbols = if entry.accepts(entry.recipe, &mixed) { mixed } else { entry.symbols.clone() };
        let find = |number: usize| places.get(number).ok_or_else(damaged)?.tensor(&self.files);
        let graph = record.replay(symbols, &entry.guards, find)?;
        self.files.iter().for_each(|file| file.release(0..file.size()));
        Ok(Imported { graph, input_count: entry.input_count, form: entry.form.clone(), results: entry.results.clone() })
    }

    /// Stops serving calls if plans from the source could not share their weights with those from here. Says whether
    /// that is news.
    pub fn yield_to_source(&self) -> bool {
        self.index.has_copies && !self.is_abandoned.swap(true, Ordering::Relaxed)
    }
}
