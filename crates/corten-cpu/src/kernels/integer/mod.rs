//! Kernels for quantised models: products and pools of bytes, and the maps that lead to and from them.
//!
//! The inner loops work on unsigned activations, except for Arm's dot products, which take signed ones. The other kind
//! have their top bits flipped on the way in and out.

mod depthwise;
mod elementwise;
mod epilogue;
mod image;
mod line;
mod map;
mod pool;
mod product;
mod range;
mod sink;
mod sum;
mod tile;
mod weights;
mod winograd;

use corten_ir::{DType, Graph, Op, Reduction, Result, Value};

pub(super) use self::map::lower as lower_map;
use crate::lowering::Lowering;
use crate::simd::Simd;
use crate::simd::integers::IntegerSet;

/// What makes a byte of this type unsigned and keeps its order, when they are xored.
fn flip(dtype: DType) -> u8 {
    if dtype == DType::I8 { 0x80 } else { 0 }
}

/// As [`flip`], for the kind of byte that the set's dot product takes.
fn flip_for_dot(set: IntegerSet, dtype: DType) -> u8 {
    flip(dtype) ^ if set.is_signed() && dtype.is_byte() { 0x80 } else { 0 }
}

fn set_of<S: Simd>(lowering: &Lowering<S>) -> IntegerSet {
    IntegerSet::best(S::LANES, lowering.shared.vnni)
}

pub(super) fn supports(graph: &Graph, value: Value) -> bool {
    match &graph[value].op {
        Op::IntegerProduct(_) => true,
        Op::Pool { reduction: Reduction::Max, .. } => graph.dtype(value).is_byte(),
        _ => false,
    }
}

/// The integer product that can apply `map` before it stores anything.
fn host<S: Simd>(lowering: &Lowering<S>, map: Value) -> Option<Value> {
    let graph = lowering.graph;
    let hosts = |&input: &Value| {
        matches!(graph[input].op, Op::IntegerProduct(_)) && lowering.uses.epilogue(graph, input) == Some(map)
    };
    graph[map].inputs.iter().copied().filter(hosts).max()
}

/// The map of bytes, such as a residual sum, that a product can apply after its own `map`.
fn follower<S: Simd>(lowering: &Lowering<S>, map: Value) -> Option<Value> {
    let graph = lowering.graph;
    let follows = |&next: &Value| graph.dtype(map).is_byte() && graph.dtype(next).is_byte();
    lowering.uses.epilogue(graph, map).filter(follows).filter(|_| host(lowering, map).is_some())
}

/// Whether the kernel of `value`'s only user might compute `value` too.
pub(super) fn may_fuse_into_user<S: Simd>(lowering: &Lowering<S>, value: Value) -> bool {
    let is_product = matches!(lowering.graph[value].op, Op::IntegerProduct(_));
    let is_summed = |user: Value| sum::summed_bytes(lowering.graph, user).is_some();
    (is_product && lowering.uses.epilogue(lowering.graph, value).is_some())
        || follower(lowering, value).is_some()
        || lowering.uses.only_user(value).is_some_and(is_summed)
}

/// Adds the steps that compute `value`, if it is these kernels' to compute.
pub(super) fn lower<S: Simd>(lowering: &mut Lowering<S>, value: Value) -> Result<()> {
    let node = &lowering.graph[value];
    match &node.op {
        Op::IntegerProduct(_) => lower_product(lowering, value, &[]),
        Op::Pool { window, .. } if supports(lowering.graph, value) => pool::lower(lowering, value, window),
        Op::Reduce { .. } if let Some(bytes) = sum::summed_bytes(lowering.graph, value) => {
            sum::lower(lowering, value, bytes)
        }
        Op::Reduce { .. } => range::lower(lowering, value),
        Op::Map(_) => {
            let leads = |&input: &Value| follower(lowering, input) == Some(value) && !lowering.is_done(input);
            let maps: Vec<Value> = node.inputs.iter().copied().filter(leads).max().into_iter().chain([value]).collect();
            match host(lowering, maps[0]).filter(|&product| !lowering.is_done(product)) {
                Some(product) => lower_product(lowering, product, &maps),
                None => Ok(()),
            }
        }
        _ => Ok(()),
    }
}

/// Computes an integer product, and as many of `maps` as it can.
fn lower_product<S: Simd>(lowering: &mut Lowering<S>, value: Value, maps: &[Value]) -> Result<()> {
    let graph = lowering.graph;
    let Op::IntegerProduct(product) = &graph[value].op else { unreachable!("the caller matched it") };
    match &**product {
        Op::Conv { window, groups } if *groups > 1 && depthwise::has_one_filter_each(graph, value, *groups) => {
            depthwise::lower(lowering, value, window, maps)
        }
        Op::Conv { window, groups: 1 } if winograd::lower(lowering, value, window, maps)? => Ok(()),
        Op::Conv { window, groups } => product::lower(lowering, value, Some(window), *groups, maps),
        _ => product::lower(lowering, value, None, 1, maps),
    }
}
