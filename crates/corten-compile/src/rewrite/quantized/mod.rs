//! Quantised models. Every importer writes them as float operators between maps that dequantise and quantise, which
//! any backend can run as they are. These rewrites take out the floats where that is faster.

mod maps;
mod products;
mod stored;

use std::borrow::Cow;

use corten_ir::{DType, Graph, Result, Value};

use super::rewrite;

type Rule = fn(&mut Graph, Value) -> Result<Option<Value>>;

/// Readies a graph as an importer built it for [`optimize`](super::optimize) and then a backend, which may be one that
/// [multiplies integers](crate::Backend::multiplies_integers).
pub fn use_integers(graph: &Graph, multiplies_integers: bool) -> Result<Cow<'_, Graph>> {
    if !graph.values().any(|value| matches!(graph.dtype(value), DType::U8 | DType::I8 | DType::I16)) {
        return Ok(Cow::Borrowed(graph));
    }
    let mut rules: Vec<Rule> = vec![products::real_sums, maps::join, maps::stay_real];
    if multiplies_integers {
        rules.extend([products::multiply as Rule, products::pool, products::mean]);
    }
    let rewritten = rewrite(graph, |new, _, value| match new[value].is_constant {
        true => Ok(value),
        false => rules.iter().find_map(|rule| rule(new, value).transpose()).unwrap_or(Ok(value)),
    });
    rewritten.map(Cow::Owned)
}
