//! Folds per-channel constants that follow a convolution or matmul, such as batch norm, into its weights and one bias.

use std::collections::HashMap;

use corten_ir::{Binary, Dim, Graph, Layout, Op, Result, Term, Value, inverse_order};

use super::matching::{Operand, single};
use super::rewrite;
use super::sink::memory_order;
use crate::Uses;

/// `product + bias`, where the bias is a constant vector over the product's last axis.
#[derive(Clone, Copy)]
struct Biased {
    product: Value,
    bias: Value,
}

pub(super) fn fold_into_weights(graph: &Graph) -> Result<Graph> {
    let uses = Uses::of(graph);
    // By node of the old graph; only those that one node reads, since a second reader would need the old weights too.
    let mut foldable: HashMap<Value, Biased> = HashMap::new();
    rewrite(graph, |new, old, copy| {
        let has_constant_weights =
            matches!(new[copy].op, Op::Conv { .. } | Op::MatMul) && new[new[copy].inputs[1]].is_constant;
        let biased = if has_constant_weights && new.dtype(copy).is_float() {
            Some(Biased { product: copy, bias: new.scalar(new.dtype(copy), 0.0)? })
        } else if let Some(number) = graph[old].inputs.iter().position(|input| foldable.contains_key(input)) {
            absorb(new, foldable[&graph[old].inputs[number]], copy, number)?
        } else {
            None
        };
        let Some(biased) = biased else { return Ok(copy) };
        if uses.only_user(old).is_some() {
            foldable.insert(old, biased);
        }
        new.binary(Binary::Add, biased.product, biased.bias)
    })
}

/// `map` as a product and a bias, if its input `number` is `source` and its other operand is a per-channel constant.
fn absorb(graph: &mut Graph, source: Biased, map: Value, number: usize) -> Result<Option<Biased>> {
    let Some((Term::Binary(op, ..), operands)) = single(graph, map) else { return Ok(None) };
    let own = graph[map].inputs.get(number).map(|&input| Operand::Tensor(input));
    let other = match operands[..] {
        [first, other] if Some(first) == own => other,
        [other, _] if op.commutes() => other,
        _ => return Ok(None),
    };
    let Some(constant) = per_channel(graph, other, map)? else { return Ok(None) };
    let product = match op {
        Binary::Add | Binary::Sub => source.product,
        Binary::Mul | Binary::Div if !is_packed(graph, source.product) && is_tame(graph, constant, op)? => {
            let product = graph[source.product].clone();
            let weights = in_memory_order(graph, op, product.inputs[1], constant)?;
            graph.add_like(&product, &[product.inputs[0], weights])?
        }
        _ => return Ok(None),
    };
    Ok(Some(Biased { product, bias: graph.binary(op, source.bias, constant)? }))
}

/// The operand as a scalar or a vector, if it is a constant that varies along the last axis only.
fn per_channel(graph: &mut Graph, operand: Operand, map: Value) -> Result<Option<Value>> {
    let value = match operand {
        Operand::Number(number) => return graph.scalar(graph.dtype(map), number).map(Some),
        Operand::Tensor(value) => value,
    };
    let (root, layout) = graph.viewed(value);
    let (Some((step, outer)), Some(channels)) = (layout.strides.split_last(), layout.shape.last()) else {
        return Ok(None);
    };
    if !outer.iter().all(|stride| *stride == Dim::ZERO) {
        return Ok(None);
    }
    let vector = graph.view(root, Layout::new(vec![channels.clone()], vec![step.clone()], layout.offset.clone()))?;
    Ok(graph[vector].is_constant.then_some(vector))
}

/// `weights op constant`, beneath any transpose of the weights, so that folding reads them front to back.
fn in_memory_order(graph: &mut Graph, op: Binary, weights: Value, constant: Value) -> Result<Value> {
    let layout = graph.viewed(weights).1;
    let (order, constant) = (memory_order(graph, &layout), graph.broadcast(constant, &layout.shape)?);
    let (weights, constant) = (graph.transpose(weights, &order)?, graph.transpose(constant, &order)?);
    graph.binary(op, weights, constant).and_then(|scaled| graph.transpose(scaled, &inverse_order(&order)))
}

/// Scaled weights would no longer be codes that a kernel can keep small.
fn is_packed(graph: &Graph, product: Value) -> bool {
    matches!(graph[graph.root(graph[product].inputs[1])].op, Op::Unpack { .. })
}

/// Whether weights can take this factor or divisor without overflowing where the unfolded graph would not.
fn is_tame(graph: &Graph, constant: Value, op: Binary) -> Result<bool> {
    let limit = if graph.dtype(constant).size() < 4 { 16.0 } else { 1e12 };
    let factors = graph.fold(constant)?.to_floats();
    Ok(factors.into_iter().all(|x| if op == Binary::Div { 1.0 / x } else { x }.abs() <= limit))
}
