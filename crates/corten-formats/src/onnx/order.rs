//! Which nodes a graph needs, and in what order. Tools that edit models leave dead nodes behind, and append new
//! ones wherever it suits them.

use std::collections::{HashMap, HashSet};

use corten_ir::{Result, ensure};

use super::proto;

/// The nodes that `results` need: in the file's order, except that each comes after those that it reads.
pub fn needed<'a>(nodes: &'a [proto::Node], results: impl Iterator<Item = &'a str>) -> Result<Vec<&'a proto::Node>> {
    let mut producers: HashMap<&str, usize> = HashMap::with_capacity(nodes.len());
    for (at, node) in nodes.iter().enumerate() {
        for name in node.output.iter().filter(|name| !name.is_empty()) {
            ensure!(producers.insert(name, at).is_none(), Model, "{name:?} is defined twice");
        }
    }
    let sources = |node| {
        let mut found = Vec::new();
        for_each_read(node, &mut |name| found.extend(producers.get(name)));
        found
    };
    let sources: Vec<Vec<usize>> = nodes.iter().map(sources).collect();
    let mut live = sources_first(&sources, results.filter_map(|name| producers.get(name).copied()));
    live.sort_unstable();
    Ok(sources_first(&sources, live.into_iter()).into_iter().map(|at| &nodes[at]).collect())
}

/// Visits the names that a node reads, and those that its subgraphs read and do not define themselves.
fn for_each_read(node: &proto::Node, visit: &mut dyn FnMut(&str)) {
    node.input.iter().for_each(|name| visit(name));
    for graph in node.attribute.iter().filter_map(|attribute| attribute.g.as_deref()) {
        let computed = graph.node.iter().flat_map(|inner| &inner.output).map(String::as_str);
        let own: HashSet<&str> =
            graph.input.iter().map(|input| &*input.name).chain(graph.weight_names()).chain(computed).collect();
        let mut visit_outer = |name: &str| {
            if !own.contains(name) {
                visit(name);
            }
        };
        graph.node.iter().for_each(|inner| for_each_read(inner, &mut visit_outer));
        graph.output.iter().for_each(|output| visit_outer(&output.name));
    }
}

/// All that `roots` lead to, each once and after its sources. A cycle is cut, and shows up later as a missing name.
fn sources_first(sources: &[Vec<usize>], roots: impl Iterator<Item = usize>) -> Vec<usize> {
    let (mut order, mut seen, mut pending) = (Vec::new(), vec![false; sources.len()], Vec::new());
    for root in roots {
        pending.push((root, false));
        while let Some((at, is_ready)) = pending.pop() {
            if is_ready {
                order.push(at);
            } else if !std::mem::replace(&mut seen[at], true) {
                pending.push((at, true));
                pending.extend(sources[at].iter().map(|&source| (source, false)));
            }
        }
    }
    order
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The order of the needed nodes of a graph whose result is `y`. Each node is its output and then its inputs.
    fn order(nodes: &[&str]) -> String {
        let node = |names: &&str| {
            let mut names = names.chars().map(String::from);
            proto::Node { output: names.next().into_iter().collect(), input: names.collect(), ..Default::default() }
        };
        let nodes: Vec<proto::Node> = nodes.iter().map(node).collect();
        needed(&nodes, ["y"].into_iter()).unwrap().iter().map(|node| node.output[0].as_str()).collect()
    }

    #[test]
    fn a_sound_order_is_kept() {
        assert_eq!(order(&["bx", "dx", "ax", "yab"]), "bay");
    }

    #[test]
    fn sources_move_ahead_of_their_readers() {
        assert_eq!(order(&["yab", "ba", "ax"]), "aby");
    }

    #[test]
    fn a_cycle_ends() {
        assert_eq!(order(&["ab", "ba", "ya"]), "bay");
    }
}
