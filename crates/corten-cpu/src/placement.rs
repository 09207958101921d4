//! Finds where a value can lie, inside a concatenation or with its axes in another order, so that it need not be copied.

use corten_compile::Uses;
use corten_ir::{Dim, Graph, Layout, Op, Value, inverse_order};

/// The latest node that holds `part`, and the number of its input at which `part` starts.
///
/// A concatenation is also held by a longer one that repeats its inputs, as when each layer reads all before it.
pub(crate) fn holder(graph: &Graph, uses: &Uses, part: Value) -> Option<(Value, usize)> {
    let run_in =
        |whole: Value, run: &[Value]| Some((whole, graph[whole].inputs.windows(run.len()).position(|own| own == run)?));
    let direct = uses.users(part).iter().filter_map(|&whole| match graph[whole].op {
        Op::Concat { .. } => run_in(whole, &[part]),
        Op::Pad { .. } if uses.only_user(part).is_some() || only_widens(graph, whole) => Some((whole, 0)),
        _ => None,
    });
    let inputs = &graph[part].inputs;
    let first = inputs.first().filter(|_| matches!(graph[part].op, Op::Concat { .. }));
    let longer = first.map_or(&[][..], |&first| uses.users(first)).iter().filter_map(|&whole| {
        let same_axis =
            matches!((&graph[part].op, &graph[whole].op), (Op::Concat { axis: a }, Op::Concat { axis: b }) if a == b);
        (same_axis && whole > part).then(|| run_in(whole, inputs)).flatten()
    });
    direct.chain(longer).max().filter(|_| !uses.is_result(part))
}

/// The part of `whole`, which lies at `layout`, that has `shape` and starts with its input `number`.
pub(crate) fn slot(graph: &Graph, whole: Value, layout: &Layout, number: usize, shape: &[Dim]) -> Layout {
    let offset: Dim = match &graph[whole].op {
        Op::Concat { axis } => graph[whole].inputs[..number]
            .iter()
            .map(|&earlier| &graph.shape(earlier)[*axis] * &layout.strides[*axis])
            .sum(),
        Op::Pad { before, .. } => before.iter().zip(&layout.strides).map(|(before, stride)| before * stride).sum(),
        _ => Dim::ZERO,
    };
    Layout::new(shape.to_vec(), layout.strides.clone(), offset + &layout.offset)
}

/// For a view that must be copied for other views to read it, as in a channel shuffle: a layout of the copy in which
/// all of them have adjacent columns, if the dense one is not.
pub(crate) fn reordered(graph: &Graph, uses: &Uses, view: Value) -> Option<Layout> {
    let layout_of = |value: Value| if let Op::View(layout) = &graph[value].op { Some(layout) } else { None };
    let shape = &layout_of(view)?.shape;
    let readers: Vec<&Layout> = uses.users(view).iter().map(|&user| layout_of(user)).collect::<Option<_>>()?;
    let across = readers.first()?.strides.last().filter(|across| !across.is(1) && !across.is(0))?;
    let end = 1 + Layout::dense(shape).strides.iter().position(|stride| stride == across)?;
    (0..end).rev().find_map(|start| {
        let order = Vec::from_iter((0..start).chain(end..shape.len()).chain(start..end));
        let stored = Layout::dense(&Vec::from_iter(order.iter().map(|&axis| shape[axis].clone())));
        let layout = stored.permute(&inverse_order(&order));
        let suits = |reader: &&Layout| {
            layout.compose(reader, &graph.guards).is_some_and(|own| own.strides.ends_with(&[Dim::ONE]))
        };
        readers.iter().all(suits).then_some(layout)
    })
}

/// Whether a padding only adds channels, which leaves its input evenly spaced rows that any other reader can take.
fn only_widens(graph: &Graph, pad: Value) -> bool {
    let outer = |value: Value| graph.shape(value).split_last().map(|(_, outer)| outer);
    outer(pad) == outer(graph[pad].inputs[0])
}
