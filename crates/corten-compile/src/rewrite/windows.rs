//! Gives convolutions the plainest form that they have.

use corten_ir::{Binary, Dim, Graph, Op, PadMode, Result, Scalar, Value, Window};

pub(super) fn plainest(graph: &mut Graph, value: Value) -> Result<Option<Value>> {
    let (Op::Conv { window, groups }, &[image, weights]) = (&graph[value].op, &graph[value].inputs[..]) else {
        return Ok(None);
    };
    let (mut window, groups, last) = (window.clone(), *groups, window.kernel.len() + 1);
    if let Some(inner) = absorb_padding(graph, image, Scalar::from(0.0), &mut window) {
        return graph.conv(inner, weights, window, groups).map(Some);
    }
    // One weight for each channel is a map, which fuses with its neighbours.
    let is_scaling = window == Window::new(&vec![1; last - 1]) && graph.count(weights) == Dim::from(groups);
    if !is_scaling || groups == 1 {
        return Ok(None);
    }
    let factors = graph.reshape(weights, &[groups.into()])?;
    graph.binary(Binary::Mul, image, factors).map(Some)
}

/// If `image` only has a border of `fill` around another, adds that border to the window and gives the other.
pub(super) fn absorb_padding(graph: &Graph, image: Value, fill: Scalar, window: &mut Window) -> Option<Value> {
    let Op::Pad { before, mode: PadMode::Constant(own) } = &graph[image].op else { return None };
    let (bare, last) = (graph[image].inputs[0], before.len() - 1);
    let (inner, outer) = (graph.shape(bare), graph.shape(image));
    if own.float() != fill.float() || inner[0] != outer[0] || inner[last] != outer[last] {
        return None;
    }
    for axis in 1..last {
        window.before[axis - 1] = &window.before[axis - 1] + &before[axis];
        window.after[axis - 1] = &window.after[axis - 1] + &outer[axis] - &inner[axis] - &before[axis];
    }
    Some(bare)
}
