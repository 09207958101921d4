//! Moves transposes and reshapes below the nodes that do not care about them, where they meet and cancel.
//!
//! This is what keeps a channels-first model channels last from one convolution to the next.

use corten_ir::{Dim, Graph, Layout, Op, Result, Type, Value, inverse_order};

/// Recomputes `value` in the axis order that its leading input has in memory.
pub(super) fn sink_views(graph: &mut Graph, value: Value) -> Result<Value> {
    let is_view = |&leader: &Value| matches!(graph[leader].op, Op::View(_));
    let Some(leader) = leader(graph, value).filter(is_view) else { return Ok(value) };
    let order = memory_order(graph, &graph.viewed(leader).1);
    let Some(op) = permuted(&graph[value].op, &order) else { return Ok(value) };
    let pick = |shape: &[Dim]| order.iter().map(|&axis| shape[axis].clone()).collect::<Vec<_>>();
    let (node, shape) = (graph[value].clone(), pick(graph.shape(value)));
    let inputs: Vec<Value> = node.inputs.iter().map(|&input| graph.transpose(input, &order)).collect::<Result<_>>()?;
    let sunk = match op {
        Op::Map(expr) => {
            let own = shape_of_producer(graph, leader, &order, &inputs).unwrap_or(shape.clone());
            let inputs: Vec<Value> = inputs.iter().map(|&input| graph.reshape(input, &own)).collect::<Result<_>>()?;
            let mapped = graph.map(&expr, &inputs, &own)?;
            // The producer may be a view too, which the reshape hid.
            let is_hidden = own != shape && matches!(graph[graph.root(leader)].op, Op::View(_));
            let mapped = if is_hidden { sink_views(graph, mapped)? } else { mapped };
            graph.reshape(mapped, &shape)?
        }
        op => graph.add(op, &inputs, Type { shape, ..node.ty })?,
    };
    graph.transpose(sunk, &inverse_order(&order))
}

/// The input whose layout decides: of those computed at full size, the latest, since it may take a map as its epilogue.
fn leader(graph: &Graph, value: Value) -> Option<Value> {
    let is_broadcast = |input: Value| matches!(&graph[input].op, Op::View(layout) if layout.is_broadcast());
    let full_size = |&input: &Value| !graph[input].is_constant && !is_broadcast(input);
    let inputs = graph[value].inputs.iter().copied();
    inputs.filter(full_size).max_by_key(|&input| graph.root(input))
}

/// The axes from the largest stride to the smallest. Those of size one keep their places.
pub fn memory_order(graph: &Graph, layout: &Layout) -> Vec<usize> {
    let magnitude = |axis: usize| graph.guards.max(&layout.strides[axis], &layout.strides[axis] * -1);
    let places: Vec<usize> = (0..layout.rank()).filter(|&axis| !layout.shape[axis].is(1)).collect();
    let mut sorted: Vec<usize> = Vec::new();
    for &axis in &places {
        let position = sorted.iter().position(|&other| graph.guards.less(magnitude(other), magnitude(axis)));
        sorted.insert(position.unwrap_or(sorted.len()), axis);
    }
    let mut order: Vec<usize> = (0..layout.rank()).collect();
    places.into_iter().zip(sorted).for_each(|(place, axis)| order[place] = axis);
    order
}

/// `op` for inputs transposed by `order`, if it treats all axes alike.
fn permuted(op: &Op, order: &[usize]) -> Option<Op> {
    let moved = |axis: &usize| order.iter().position(|other| other == axis);
    Some(match op {
        Op::Map(_) => op.clone(),
        Op::Concat { axis } => Op::Concat { axis: moved(axis)? },
        Op::Pad { before, mode } => {
            Op::Pad { before: order.iter().map(|&axis| before[axis].clone()).collect(), mode: *mode }
        }
        Op::Reduce { reduction, axes } => Op::Reduce {
            reduction: *reduction,
            axes: (0..order.len()).filter(|&at| axes.contains(&order[at])).collect(),
        },
        Op::Resize { axes } => Op::Resize { axes: order.iter().map(|&axis| axes[axis]).collect() },
        Op::Accumulate { combine, axis } => Op::Accumulate { combine: *combine, axis: moved(axis)? },
        _ => return None,
    })
}

/// The shape of the tensor that `leader` views, if a map can read it whole and all `inputs` take that shape for free.
fn shape_of_producer(graph: &Graph, leader: Value, order: &[usize], inputs: &[Value]) -> Option<Vec<Dim>> {
    let (root, layout) = graph.viewed(leader);
    let shape = graph.shape(root);
    let whole = layout.permute(order).is_contiguous() && graph.count(root) == graph.count(leader);
    let free = |&input: &Value| graph.viewed(input).1.reshape(shape, &graph.guards).is_some();
    (whole && inputs.iter().all(free)).then(|| shape.to_vec())
}
