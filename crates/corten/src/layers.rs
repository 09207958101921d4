//! The tensors inside a model, under the names that its file gives them.

use std::collections::HashMap;
use std::sync::Arc;

use corten_ir::{DType, Graph, Item, Op, Port, Result, Value, bail, evaluate_shape};

/// A tensor that one of the model's operators computes.
#[derive(Clone, Debug)]
pub struct Layer {
    /// As [`Model::run_to`](crate::Model::run_to) takes it. A name that a loop repeats gets `#2`, `#3` and so on.
    pub name: String,
    /// The operator that computes it.
    pub source: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// Its place in the graph that it was listed from.
    pub value: Value,
}

/// Each named tensor, in the order of computing. If the format names none, each operator's result takes its name.
fn named(graph: &Graph) -> Vec<(String, Value)> {
    let mut names = graph.names.clone().unwrap_or_default();
    if names.is_empty() {
        let computed = graph.values().filter(|&value| !graph[value].is_constant);
        let origins: Vec<(Arc<str>, Value)> =
            computed.filter_map(|value| Some((graph[value].origin.clone()?, value))).collect();
        names.extend(origins.chunk_by(|a, b| a.0 == b.0).filter_map(|run| run.last().cloned()));
    }
    let mut counts: HashMap<&str, usize> = HashMap::new();
    let numbered =
        names.iter().map(|(name, value)| match *counts.entry(name).and_modify(|seen| *seen += 1).or_insert(1) {
            1 => (name.to_string(), *value),
            count => (format!("{name}#{count}"), *value),
        });
    numbered.collect()
}

impl Layer {
    /// The layers of a [graph](crate::Model::graph) that its results need and that depend on the inputs' contents.
    pub fn all(graph: &Graph) -> Vec<Self> {
        let needed = graph.needed_by(graph.results());
        let is_computed = |&(_, value): &(String, Value)| {
            needed[value.index()]
                && !graph[value].is_constant
                && !matches!(graph[value].op, Op::Sizes(_) | Op::Input(_))
        };
        let layer = |(name, value): (String, Value)| Self {
            name,
            value,
            source: graph[value].origin.as_deref().unwrap_or_default().to_owned(),
            dtype: graph.dtype(value),
            shape: evaluate_shape(graph.shape(value), graph.call_symbols()),
        };
        named(graph).into_iter().filter(is_computed).map(layer).collect()
    }
}

/// TFLite's converter joins the names of all that it fuses.
fn first_of(name: &str) -> &str {
    name.split_once(';').map_or(name, |(first, _)| first)
}

/// What each of `wanted` names: one of the model's `outputs`, a tensor, or the last tensor of an operator.
pub(crate) fn find(
    graph: &Graph,
    (ports, outputs): (&[Port], &[Item<Value>]),
    wanted: &[String],
) -> Result<Vec<Item<Value>>> {
    let named = named(graph);
    let by_name: HashMap<&str, Value> = named.iter().map(|(name, value)| (&**name, *value)).collect();
    let find = |name: &String| {
        if let Some(position) = ports.iter().position(|port| port.name == *name) {
            return Ok(outputs[position].clone());
        }
        let is_operator = |origin: &str| origin == name || origin.split_once(' ').is_some_and(|(_, own)| own == name);
        let of_operator = || named.iter().rfind(|(_, value)| graph[*value].origin.as_deref().is_some_and(is_operator));
        let shortened = || match Vec::from_iter(named.iter().filter(|(own, _)| first_of(own) == name))[..] {
            [only] => Some(only),
            _ => None,
        };
        if let Some(&value) = by_name.get(&**name).or_else(|| of_operator().or_else(shortened).map(|(_, value)| value))
        {
            return Ok(Item::Tensor(value));
        }
        let part = name.to_lowercase();
        let similar = named.iter().map(|(name, _)| first_of(name)).filter(|name| name.to_lowercase().contains(&part));
        match &Vec::from_iter(similar.take(5))[..] {
            [] => bail!(Input, "the model computes no tensor {name:?}; `corten inspect --tensors` lists them"),
            similar => bail!(Input, "the model computes no tensor {name:?}; it has, for example, {similar:?}"),
        }
    };
    wanted.iter().map(find).collect()
}
