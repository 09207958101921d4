//! Rewrites that suit every backend. Each matches structure, and changes no result beyond rounding.

mod affine;
mod attention;
mod entries;
mod fuse;
mod matching;
mod norms;
mod quantized;
mod siblings;
mod simplify;
mod sink;
mod strided_norms;
mod uniform;
mod unread_rows;
mod widen;
mod windows;

use std::borrow::Borrow;

use corten_ir::{Graph, Result, Value};

pub use self::entries::one_entry;
pub use self::matching::{repeated_constant, unreshaped};
pub use self::quantized::use_integers;
pub use self::siblings::merge_siblings;
pub use self::sink::memory_order;
pub use self::strided_norms::split_strided_norms;
pub use self::unread_rows::drop_unread_rows;
pub use self::widen::widen_halves;

/// Turns a graph as an importer built it into the form that backends expect.
///
/// Patterns are found first, while each map is still one operation. Then views sink below the maps, which leaves
/// convolutions next to their biases and activations, so that those can fold and fuse.
pub fn optimize(imported: impl Borrow<Graph>) -> Result<Graph> {
    let mut graph = rewrite(imported.borrow(), |new, _, value| {
        for find in [
            uniform::find,
            uniform::drop_neutral,
            norms::find_norm,
            norms::find_softmax,
            norms::find_log_sum,
            attention::find,
        ] {
            if let Some(found) = find(new, value)? {
                return Ok(found);
            }
        }
        Ok(value)
    })?;
    // Each graph is dropped once the next is built, which can then have its memory.
    drop(imported);
    graph = rewrite(&graph, |new, _, value| {
        windows::plainest(new, value)?.map_or_else(|| sink::sink_views(new, value), Ok)
    })?;
    graph = affine::fold_into_weights(&graph)?;
    fuse::fuse_maps(&graph)
}

/// Copies `graph` node by node. `rule` is given the new graph, a node of the old one and its copy, and returns the
/// value that the node's users shall see: the copy, or something of equal type that it builds.
pub fn rewrite(graph: &Graph, mut rule: impl FnMut(&mut Graph, Value, Value) -> Result<Value>) -> Result<Graph> {
    rebuild(graph, |new, old, moved| {
        let inputs: Vec<Value> = graph[old].inputs.iter().map(|&input| moved(input)).collect();
        let copy = new.add_from(graph, old, &inputs)?;
        rule(new, old, copy).map(Some)
    })
}

/// Builds a new graph from the needed nodes of `graph`. `build` may skip a node that no later one will ask for.
fn rebuild(
    graph: &Graph,
    mut build: impl FnMut(&mut Graph, Value, &dyn Fn(Value) -> Value) -> Result<Option<Value>>,
) -> Result<Graph> {
    let (mut new, is_needed) = (graph.sibling(), graph.needed_by(graph.results()));
    let mut moved: Vec<Option<Value>> = Vec::new();
    let find = |moved: &[Option<Value>], old: Value| moved[old.index()].expect("a skipped node has no users");
    for old in graph.values() {
        new.origin = graph[old].origin.clone();
        let built = if is_needed[old.index()] { build(&mut new, old, &|old| find(&moved, old))? } else { None };
        moved.push(built);
    }
    new.outputs = graph.outputs.iter().map(|&output| find(&moved, output)).collect();
    new.reads = graph.reads.clone();
    new.reads.iter_mut().for_each(|read| read.value = find(&moved, read.value));
    Ok(new)
}
