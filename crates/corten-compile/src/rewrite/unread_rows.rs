//! Where only some rows of a tensor are read, as one token's are by a classifier, computes only those.
//!
//! A row is a run of the last axis. Some rows of a tensor are a layout that counts in rows.

use std::collections::HashMap;

use corten_ir::{Dim, Graph, Layout, Op, Result, Type, Value};

use super::{repeated_constant, rewrite};
use crate::Uses;

/// The new graph, if there were such rows.
pub fn drop_unread_rows(graph: &Graph) -> Result<Option<Graph>> {
    let wanted = wanted_rows(graph);
    if wanted.keys().all(|&value| matches!(graph[value].op, Op::View(_))) {
        return Ok(None);
    }
    let (mut copies, mut shortened) = (HashMap::new(), HashMap::new());
    rewrite(graph, |new, old, copy| {
        let node = &graph[old];
        let Some(rows) = wanted.get(&old) else {
            // Any other reader of a shortened value is a view of just those rows.
            let result = node.inputs.first().and_then(|input| shortened.get(input)).map_or(copy, |&short| short);
            copies.insert(old, result);
            return Ok(result);
        };
        let take = |new: &mut Graph, input: &Value| match shortened.get(input) {
            Some(&short) => Ok(short),
            None => new.view(copies[input], in_elements(rows, width(graph, *input))),
        };
        let short = match &node.op {
            Op::View(_) => take(new, &node.inputs[0])?,
            Op::MatMul => {
                let (root, layout) = repeated_constant(graph, node.inputs[1], 2).expect("it works row by row");
                let (left, weights) = (take(new, &node.inputs[0])?, new.view(copies[&root], layout)?);
                new.matmul(left, weights)?
            }
            op => {
                let inputs: Vec<Value> = node.inputs.iter().map(|input| take(new, input)).collect::<Result<_>>()?;
                let shape = new.shape(inputs[0]).to_vec();
                match op {
                    Op::Map(expr) => new.map(expr, &inputs, &shape)?,
                    _ => new.add(op.clone(), &inputs, Type { shape, ..node.ty })?,
                }
            }
        };
        shortened.insert(old, short);
        Ok(copy)
    })
    .map(Some)
}

/// The values that work row by row and whose readers all want the same few rows, with those rows.
fn wanted_rows(graph: &Graph) -> HashMap<Value, Layout> {
    let (uses, mut wanted) = (Uses::of(graph), HashMap::<Value, Layout>::new());
    for value in graph.values().rev().filter(|&value| !uses.is_result(value) && works_by_rows(graph, value)) {
        let mut read = uses.users(value).iter().map(|user| wanted.get(user).cloned().or_else(|| picks(graph, *user)));
        if let Some(rows) = read.next().flatten().filter(|rows| read.all(|other| other.as_ref() == Some(rows))) {
            wanted.insert(value, rows);
        }
    }
    wanted
}

fn width(graph: &Graph, value: Value) -> &Dim {
    &graph.shape(value)[graph.rank(value) - 1]
}

/// Whether each row of `value` follows from the same row of its inputs, and perhaps from weights.
fn works_by_rows(graph: &Graph, value: Value) -> bool {
    let node = &graph[value];
    let is_by_rows = match &node.op {
        Op::Map(_) | Op::Norm { .. } | Op::Softmax => true,
        Op::MatMul => repeated_constant(graph, node.inputs[1], 2).is_some(),
        Op::View(layout) => {
            let is_whole = layout.is_contiguous() && graph.count(value) == graph.count(node.inputs[0]);
            is_whole && layout.shape.last() == graph.shape(node.inputs[0]).last()
        }
        _ => false,
    };
    is_by_rows && graph.rank(value) >= 2 && !node.is_constant
}

/// The rows that `view` reads, if it takes whole ones, and no more than half of all.
fn picks(graph: &Graph, view: Value) -> Option<Layout> {
    let Op::View(Layout { shape, strides, offset }) = &graph[view].op else { return None };
    let (of, (len, shape), (step, strides)) = (graph[view].inputs[0], shape.split_last()?, strides.split_last()?);
    let is_half = || !graph.guards.less(graph.count(of), graph.count(view) * 2);
    if !(len == width(graph, of) && step.is(1) && !shape.is_empty() && is_half()) {
        return None;
    }
    let strides = strides.iter().map(|stride| stride.exact_div(len)).collect::<Option<_>>()?;
    Some(Layout::new(shape.to_vec(), strides, offset.exact_div(len)?))
}

fn in_elements(rows: &Layout, width: &Dim) -> Layout {
    let strides = rows.strides.iter().map(|stride| stride * width).chain([Dim::ONE]).collect();
    Layout::new([&rows.shape[..], std::slice::from_ref(width)].concat(), strides, &rows.offset * width)
}
