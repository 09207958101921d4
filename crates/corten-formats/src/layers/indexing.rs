//! Gathers and scatters by several coordinates, as ones by a single position in the flattened tensor.

use corten_ir::{Binary, DType, Dim, Graph, Layout, Math, Result, Value, bail, ensure};

use super::shapes::{along_axis, axis, flat, pick};

/// `0, 1, ..` along `axis` of `shape`, ready to broadcast.
pub fn coordinates(graph: &mut Graph, shape: &[Dim], axis: usize) -> Result<Value> {
    let steps = graph.iota(&shape[axis])?;
    along_axis(graph, steps, axis, shape.len())
}

/// Indices into an axis of `size`, none negative. Picking them from `0..size` keeps a wrong one an error.
pub fn resolved(graph: &mut Graph, indices: Value, size: &Dim) -> Result<Value> {
    let all = graph.iota(size)?;
    graph.gather(all, indices, 0)
}

/// The row-major position in `sizes` of each set of coordinates, as a tensor of `shape`.
fn positions(graph: &mut Graph, coordinates: &[Value], sizes: &[Dim], shape: &[Dim]) -> Result<Value> {
    let mut position = graph.scalar(DType::I64, 0i64)?;
    for (axis, &coordinate) in coordinates.iter().enumerate() {
        position = graph.compute(position + coordinate * sizes[axis + 1..].iter().product::<Dim>())?;
    }
    graph.broadcast(position, shape)
}

/// `data` with its first `addressed` axes joined into one.
fn table(graph: &mut Graph, data: Value, addressed: usize) -> Result<Value> {
    let (leading, rest) = graph.shape(data).split_at(addressed);
    let shape = [&[leading.iter().product()], rest].concat();
    graph.reshape(data, &shape)
}

/// `data` as a table, and the rows that `indices` name when each stands for its own coordinate along `axis`.
fn element_rows(graph: &mut Graph, data: Value, indices: Value, axis: usize) -> Result<(Value, Value)> {
    let (sizes, Layout { shape, strides, .. }) = (graph.shape(data).to_vec(), graph.viewed(indices).1);
    let inside = |at: usize| at == axis || !graph.guards.less(&sizes[at], &shape[at]);
    let fits = sizes.len() == shape.len() && (0..shape.len()).all(inside);
    ensure!(fits, Model, "indices {shape:?} do not fit {sizes:?}");
    // Exporters pick whole rows by repeating an index along them.
    let is_whole = |&at: &usize| strides[at].is(0) && !shape[at].is(0) && graph.guards.equal(&sizes[at], &shape[at]);
    let addressed = shape.len() - (axis + 1..shape.len()).rev().take_while(is_whole).count();
    let indices = (addressed..shape.len()).try_fold(indices, |indices, _| pick(graph, indices, addressed, 0))?;
    let shape = &shape[..addressed];
    let coordinate =
        |at| if at == axis { resolved(graph, indices, &sizes[axis]) } else { coordinates(graph, shape, at) };
    let coordinates: Vec<Value> = (0..addressed).map(coordinate).collect::<Result<_>>()?;
    Ok((table(graph, data, addressed)?, positions(graph, &coordinates, &sizes[..addressed], shape)?))
}

/// `data` with the axes that `indices [batch.., .., coordinates]` address joined into one, and the rows that they name.
fn rows(graph: &mut Graph, data: Value, indices: Value, batch: usize) -> Result<(Value, Value)> {
    let (sizes, full) = (graph.shape(data).to_vec(), graph.shape(indices).to_vec());
    let (depth, shape) = match full.split_last().map(|(depth, shape)| (graph.guards.pin(depth) as usize, shape)) {
        Some((depth, shape))
            if batch <= shape.len()
                && batch + depth <= sizes.len()
                && graph.guards.same_shape(&sizes[..batch], &shape[..batch]) =>
        {
            (depth, shape)
        }
        _ => bail!(Model, "indices {full:?} do not fit {sizes:?}"),
    };
    let mut all: Vec<Value> = (0..batch).map(|axis| coordinates(graph, shape, axis)).collect::<Result<_>>()?;
    for at in 0..depth {
        let column = pick(graph, indices, shape.len(), at)?;
        all.push(if batch + depth == 1 {
            graph.cast(column, DType::I64)?
        } else {
            resolved(graph, column, &sizes[batch + at])?
        });
    }
    Ok((table(graph, data, batch + depth)?, positions(graph, &all, &sizes[..batch + depth], shape)?))
}

/// NumPy's `take_along_axis`.
pub fn gather_elements(graph: &mut Graph, data: Value, indices: Value, axis: usize) -> Result<Value> {
    let (table, rows) = element_rows(graph, data, indices, axis)?;
    graph.gather(table, rows, 0)
}

/// The last axis of `indices` holds coordinates into the axes of `data` that follow the `batch` shared ones.
pub fn gather_nd(graph: &mut Graph, data: Value, indices: Value, batch: usize) -> Result<Value> {
    let (table, rows) = rows(graph, data, indices, batch)?;
    graph.gather(table, rows, 0)
}

/// Writes `updates` to those rows of `data`'s table.
fn scatter(
    graph: &mut Graph,
    [data, updates]: [Value; 2],
    (table, rows): (Value, Value),
    combine: Option<Binary>,
) -> Result<Value> {
    let (rows, shape) = (flat(graph, rows)?, graph.shape(data).to_vec());
    let updates = graph.reshape(updates, &[graph.shape(rows), &graph.shape(table)[1..]].concat())?;
    graph.scatter(table, rows, updates, combine).and_then(|scattered| graph.reshape(scattered, &shape))
}

/// The inverse of [`gather_elements`].
pub fn scatter_elements(
    graph: &mut Graph,
    [data, indices, updates]: [Value; 3],
    axis: usize,
    combine: Option<Binary>,
) -> Result<Value> {
    element_rows(graph, data, indices, axis).and_then(|places| scatter(graph, [data, updates], places, combine))
}

/// The inverse of [`gather_nd`].
pub fn scatter_nd(graph: &mut Graph, [data, indices, updates]: [Value; 3], combine: Option<Binary>) -> Result<Value> {
    rows(graph, data, indices, 0).and_then(|places| scatter(graph, [data, updates], places, combine))
}

/// Reverses the start of the `time` axis, for as many steps as `lengths` gives each position of the `batch` axis.
pub fn reverse_sequence(graph: &mut Graph, [x, lengths]: [Value; 2], [time, batch]: [i64; 2]) -> Result<Value> {
    let (shape, rank) = (graph.shape(x).to_vec(), graph.rank(x));
    let (time, batch, lengths) = (axis(time, rank)?, axis(batch, rank)?, graph.cast(lengths, DType::I64)?);
    let (steps, lengths) = (coordinates(graph, &shape, time)?, along_axis(graph, lengths, batch, rank)?);
    let sources = graph.compute(steps.below(lengths).pick(lengths - 1 - steps, steps))?;
    graph.broadcast(sources, &shape).and_then(|sources| gather_elements(graph, x, sources, time))
}
