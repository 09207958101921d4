//! Quantised models. Every importer writes them as float operators between maps that dequantise and quantise, which
//! any backend can run as they are. These rewrites take out the floats where that is faster.

mod maps;
mod products;
mod stored;

use std::borrow::Cow;
use std::cell::LazyCell;

use corten_ir::{Graph, Result, Value};

pub(super) use self::stored::is_code;
use super::rewrite;
use crate::Uses;

type Rule = fn(&mut Graph, Value) -> Result<Option<Value>>;

/// Readies a graph as an importer built it for [`optimize`](super::optimize) and then a backend, which may be one that
/// [multiplies integers](crate::Backend::multiplies_integers).
pub fn use_integers(graph: &Graph, multiplies_integers: bool) -> Result<Cow<'_, Graph>> {
    if !graph.values().any(|value| is_code(graph.dtype(value))) {
        return Ok(Cow::Borrowed(graph));
    }
    let mut rules: Vec<Rule> = vec![products::real_sums, maps::join];
    if multiplies_integers {
        rules.extend([products::multiply as Rule, products::pool, products::mean]);
    }
    let uses = LazyCell::new(|| Uses::of(graph));
    let feeds_product = |steps: Value| {
        let mut readers = uses.users(steps).iter().flat_map(|&real| uses.users(real));
        multiplies_integers && readers.any(|&reader| products::is_ungrouped(&graph[reader].op))
    };
    let rewritten = rewrite(graph, |new, old, value| match maps::unstored_steps(new, value) {
        _ if new[value].is_constant => Ok(value),
        Some(steps) if !feeds_product(old) => Ok(steps),
        _ => rules.iter().find_map(|rule| rule(new, value).transpose()).unwrap_or(Ok(value)),
    });
    rewritten.map(Cow::Owned)
}
