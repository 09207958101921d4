//! Joins products of one tensor with several weights, such as those that give queries, keys and values.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use corten_ir::{Dim, Fingerprint, Graph, Op, Result, Value};

use super::{repeated_constant, rewrite};
use crate::Uses;
use crate::partition::ancestry;

/// A product with constant weights, and its epilogue if it has one.
#[derive(Clone, Copy)]
struct Sibling {
    product: Value,
    end: Value,
}

/// Takes and gives an [optimised](super::optimize) graph. Each sibling becomes a slice of one wider product.
pub fn merge_siblings(graph: &Graph) -> Result<Graph> {
    let uses = Uses::of(graph);
    let mut families: HashMap<Fingerprint, Vec<Sibling>> = HashMap::new();
    for product in graph.values().filter(|&value| uses.is_needed(value) && !graph[value].is_constant) {
        let sibling = Sibling { product, end: uses.epilogue(graph, product).unwrap_or(product) };
        if let Some(family) = family(graph, sibling).filter(|_| !uses.is_result(sibling.end)) {
            families.entry(family).or_default().push(sibling);
        }
    }
    let width = |value: Value| &graph.shape(value)[graph.rank(value) - 1];
    // Each sibling's family, and its first column in their product.
    let mut members: HashMap<Value, (&[Sibling], Dim)> = HashMap::new();
    for family in families.values().filter(|family| family.len() > 1) {
        family.iter().fold(Dim::ZERO, |start, own| {
            members.insert(own.end, (family, start.clone()));
            start + width(own.end)
        });
    }
    let (mut copies, mut wholes) = (HashMap::<Value, Value>::new(), HashMap::new());
    rewrite(graph, |new, old, copy| {
        let result = match members.get(&old) {
            Some((family, start)) => {
                let whole = match wholes.entry(family[0].end) {
                    Entry::Occupied(whole) => *whole.get(),
                    Entry::Vacant(place) => {
                        *place.insert(merge(graph, new, family, copies[&graph[family[0].product].inputs[0]])?)
                    }
                };
                new.slice(whole, graph.rank(old) - 1, start, width(old), 1)?
            }
            None => copy,
        };
        copies.insert(old, result);
        Ok(result)
    })
}

/// What siblings have in common: the left operand, and an epilogue that differs only in constants for each column.
fn family(graph: &Graph, Sibling { product, end }: Sibling) -> Option<Fingerprint> {
    let (Op::MatMul, &[left, weights]) = (&graph[product].op, &graph[product].inputs[..]) else { return None };
    repeated_constant(graph, weights, 2)?;
    let operands = if end == product { &[][..] } else { &graph[end].inputs };
    let fits = operands.iter().all(|&operand| operand == product || repeated_constant(graph, operand, 1).is_some());
    fits.then(|| Fingerprint::of(&(left, &graph[end].op, operands.iter().position(|&operand| operand == product))))
}

fn merge(graph: &Graph, new: &mut Graph, family: &[Sibling], left: Value) -> Result<Value> {
    let joined = |new: &mut Graph, rank: usize, pick: &dyn Fn(&Sibling) -> Value| {
        let part = |sibling| {
            let (root, layout) = repeated_constant(graph, pick(sibling), rank).expect("the family was checked");
            import(graph, new, root).and_then(|root| new.view(root, layout))
        };
        let parts: Vec<Value> = family.iter().map(part).collect::<Result<_>>()?;
        new.concat(&parts, rank - 1)
    };
    let weights = joined(new, 2, &|sibling| graph[sibling.product].inputs[1])?;
    let (product, first) = (new.matmul(left, weights)?, &graph[family[0].end]);
    let Op::Map(expr) = &first.op else { return Ok(product) };
    let operand = |(number, &input): (usize, &Value)| match input == family[0].product {
        true => Ok(product),
        false => joined(new, 1, &|sibling| graph[sibling.end].inputs[number]),
    };
    let operands: Vec<Value> = first.inputs.iter().enumerate().map(operand).collect::<Result<_>>()?;
    let shape = new.shape(product).to_vec();
    new.map(expr, &operands, &shape)
}

/// Copies a constant ahead of its turn.
fn import(graph: &Graph, new: &mut Graph, value: Value) -> Result<Value> {
    let mut copies = HashMap::new();
    for member in ancestry(graph, &[value], |_| true) {
        let inputs = Vec::from_iter(graph[member].inputs.iter().map(|input| copies[input]));
        copies.insert(member, new.add_like(&graph[member], &inputs)?);
    }
    Ok(copies[&value])
}
