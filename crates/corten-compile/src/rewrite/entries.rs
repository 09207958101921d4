//! Finds that a graph treats each entry of a batch on its own, and gives the graph of one.

use std::collections::HashSet;

use corten_ir::{Dim, Graph, Layout, Node, Op, Result, Type, Value, error};

use super::rebuild;

/// The graph of one entry and the number of entries, if every input and output is a batch of several.
///
/// Each of the new graph's inputs and outputs is then one of that many equal runs of the old one's elements.
pub fn one_entry(graph: &Graph) -> Option<(Graph, Dim)> {
    let first_input = graph.values().find(|&value| matches!(graph[value].op, Op::Input(_)))?;
    let entries = graph.shape(first_input).first().filter(|&entries| graph.guards.less(1, entries))?.clone();
    let mut batched: HashSet<Value> = HashSet::new();
    let entry = rebuild(graph, |new, old, moved| {
        let node = &graph[old];
        let mut inputs = Vec::from_iter(node.inputs.iter().map(|&input| moved(input)));
        if !matches!(node.op, Op::Input(_)) && !node.inputs.iter().any(|input| batched.contains(input)) {
            return new.add_like(node, &inputs).map(Some);
        }
        let mut own = Node { ty: Type::new(node.ty.dtype, shrunk(&node.ty.shape, &entries)?), ..node.clone() };
        for (number, (&input, copy)) in node.inputs.iter().zip(&mut inputs).enumerate() {
            match (role(graph, node, number), batched.contains(&input)) {
                (Some(Role::Batch), true) | (Some(Role::Whole), false) => {}
                (Some(Role::Batch), false) => *copy = repeated_part(new, *copy, &entries)?,
                _ => return Err(mixes()),
            }
        }
        if let Op::View(layout) = &mut own.op {
            if &layout.strides[0] * &layout.shape[0] != graph.count(node.inputs[0]) {
                return Err(mixes());
            }
            *layout = Layout::new(own.ty.shape.clone(), layout.strides.clone(), layout.offset.clone());
        }
        batched.insert(old);
        match own.op {
            Op::Input(number) => Ok(new.input(number, own.ty)),
            Op::View(layout) => new.view(inputs[0], layout),
            _ => new.add_like(&own, &inputs),
        }
        .map(Some)
    });
    entry.ok().filter(|_| graph.outputs.iter().all(|output| batched.contains(output))).map(|entry| (entry, entries))
}

fn mixes() -> corten_ir::Error {
    error!(Unsupported, "the entries of the batch are not independent")
}

/// One entry's part of a shape whose first axis runs through all entries.
fn shrunk(shape: &[Dim], entries: &Dim) -> Result<Vec<Dim>> {
    let first = shape.first().and_then(|first| first.exact_div(entries)).ok_or_else(mixes)?;
    Ok([&[first], &shape[1..]].concat())
}

/// One entry's part of a value that is the same all along its first axis.
fn repeated_part(graph: &mut Graph, value: Value, entries: &Dim) -> Result<Value> {
    let (root, layout) = graph.viewed(value);
    let shape = shrunk(&layout.shape, entries)?;
    if layout.strides[0].is(0) {
        graph.view(root, Layout::new(shape, layout.strides, layout.offset))
    } else {
        Err(mixes())
    }
}

enum Role {
    /// The operand's first axis is the result's.
    Batch,
    /// Every entry reads all of it.
    Whole,
}

/// `None` if the node works across its first axis.
fn role(graph: &Graph, node: &Node, operand: usize) -> Option<Role> {
    let (rank, first) = (node.ty.shape.len(), graph.shape(node.inputs[0]));
    let batch_if = |is_batch: bool| Some(if is_batch { Role::Batch } else { Role::Whole });
    let keeps_entries = match if let Op::IntegerProduct(product) = &node.op { product } else { &node.op } {
        Op::Conv { .. } => return batch_if(operand.is_multiple_of(2)),
        Op::MatMul => return batch_if(rank > 2 || operand.is_multiple_of(2)),
        Op::Gather { axis } => {
            return batch_if((*axis > 0) == (operand == 0)).filter(|_| *axis > 0 || rank >= first.len());
        }
        Op::View(_) | Op::Map(_) | Op::Reinterpret | Op::Pool { .. } | Op::Attention { .. } => true,
        Op::Norm { .. } | Op::Softmax | Op::Rank { .. } => rank > 1,
        Op::Concat { axis } | Op::Accumulate { axis, .. } => *axis > 0,
        Op::Reduce { axes, .. } => !axes.contains(&0),
        Op::Pad { before, .. } => before[0].is(0) && first[0] == node.ty.shape[0],
        Op::Resize { axes } => axes[0].is_none(),
        _ => false,
    };
    keeps_entries.then_some(Role::Batch)
}
