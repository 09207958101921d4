//! Finds the step that computes each operator which a rewrite absorbed, such as a batch norm folded into weights.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use corten_compile::Account;
use corten_ir::{Graph, Op, Value};

struct Operator<'a> {
    /// From 0 for one that holds a product, to 3 for a mere view.
    lightness: u8,
    place: Value,
    read: Vec<&'a Arc<str>>,
}

/// Gives each operator of `imported` that no step names to the first step that depends on it directly, and puts each
/// step's weightiest operators first.
pub(crate) fn complete(imported: &Graph, accounts: &mut [Account]) {
    let needed = imported.needed_by(imported.results());
    let origin = |value: Value| {
        let node = &imported[value];
        node.origin.as_ref().filter(|_| !node.is_constant && !matches!(node.op, Op::Input(_) | Op::Sizes(_)))
    };
    let mut operators: HashMap<&Arc<str>, Operator> = HashMap::new();
    for value in imported.values().filter(|value| needed[value.index()]) {
        if let Some(own) = origin(value) {
            let lightness = match imported[value].op {
                Op::View(_) => 3,
                Op::Map(_) => 2,
                ref op if op.is_heavy() => 0,
                _ => 1,
            };
            let operator = operators.entry(own).or_insert(Operator { lightness, place: value, read: Vec::new() });
            operator.lightness = operator.lightness.min(lightness);
            operator.read.extend(imported[value].inputs.iter().filter_map(|&input| origin(input)));
        }
    }
    let mut steps = Vec::from_iter(accounts.iter_mut().flat_map(|account| &mut account.steps));
    let mut placed: HashSet<Arc<str>> = steps.iter().flat_map(|(_, cost)| cost.sources.clone()).collect();
    for (_, cost) in &mut steps {
        let mut pending = cost.sources.clone();
        while let Some(source) = pending.pop() {
            let read = operators.get(&source).into_iter().flat_map(|operator| &operator.read);
            for &absorbed in read.filter(|&&earlier| placed.insert(earlier.clone())) {
                cost.sources.push(absorbed.clone());
                pending.push(absorbed.clone());
            }
        }
        cost.sources.sort_by_key(|source| operators.get(source).map_or((4, None), |it| (it.lightness, Some(it.place))));
    }
}
