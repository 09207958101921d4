//! Finds the step that computes each operator which a rewrite absorbed, such as a batch norm folded into weights.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use corten_compile::Account;
use corten_ir::{Graph, Op};

/// Gives each operator of `imported` that no step names to the first step that depends on it directly.
pub(crate) fn complete(imported: &Graph, accounts: &mut [Account]) {
    let needed = imported.needed_by(imported.results());
    let origin = |value: corten_ir::Value| {
        let node = &imported[value];
        node.origin.as_ref().filter(|_| !node.is_constant && !matches!(node.op, Op::Input(_) | Op::Sizes(_)))
    };
    // Each operator's place in the model, and the operators that it reads.
    let mut operators: HashMap<&Arc<str>, (usize, Vec<&Arc<str>>)> = HashMap::new();
    for value in imported.values().filter(|value| needed[value.index()]) {
        if let Some(own) = origin(value) {
            let read = imported[value].inputs.iter().filter_map(|&input| origin(input));
            operators.entry(own).or_insert((value.index(), Vec::new())).1.extend(read);
        }
    }
    let mut steps = Vec::from_iter(accounts.iter_mut().flat_map(|account| &mut account.steps));
    let mut placed: HashSet<Arc<str>> = steps.iter().flat_map(|(_, cost)| cost.sources.clone()).collect();
    for (_, cost) in &mut steps {
        let mut pending = cost.sources.clone();
        while let Some(source) = pending.pop() {
            let read = operators.get(&source).into_iter().flat_map(|(_, read)| read);
            for &absorbed in read.filter(|&&earlier| placed.insert(earlier.clone())) {
                cost.sources.push(absorbed.clone());
                pending.push(absorbed.clone());
            }
        }
        cost.sources.sort_by_key(|source| operators.get(source).map(|&(place, _)| place));
    }
}
