//! Gathers and scatters by several coordinates, as ones by a single position in the flattened tensor.

use corten_ir::{Binary, DType, Dim, Graph, Result, Value, bail, ensure};

use super::shapes::{along_axis, flat};

/// `0, 1, ..` along `axis` of `shape`, ready to broadcast.
pub fn coordinates(graph: &mut Graph, shape: &[Dim], axis: usize) -> Result<Value> {
    let steps = graph.iota(&shape[axis])?;
    along_axis(graph, steps, axis, shape.len())
}

/// Indices into an axis of `size`, none negative. Picking them from `0..size` keeps a wrong one an error.
fn resolved(graph: &mut Graph, indices: Value, size: &Dim) -> Result<Value> {
    let all = graph.iota(size)?;
    graph.gather(all, indices, 0)
}

/// The row-major position in `sizes` of each set of coordinates, as a tensor of `shape`.
fn positions(graph: &mut Graph, coordinates: &[Value], sizes: &[Dim], shape: &[Dim]) -> Result<Value> {
    let mut position = graph.scalar(DType::I64, 0i64)?;
    for (&coordinate, size) in coordinates.iter().zip(sizes) {
        position = graph.compute(position * size + coordinate)?;
    }
    graph.broadcast(position, shape)
}

/// Where each of `indices` points in flattened `data`, when it stands for its own coordinate along `axis`.
fn element_positions(graph: &mut Graph, data: Value, indices: Value, axis: usize) -> Result<Value> {
    let (sizes, shape) = (graph.shape(data).to_vec(), graph.shape(indices).to_vec());
    let inside = |at: usize| at == axis || !graph.guards.less(&sizes[at], &shape[at]);
    ensure!(
        sizes.len() == shape.len() && (0..shape.len()).all(inside),
        Model,
        "indices {shape:?} do not fit {sizes:?}"
    );
    let coordinate =
        |at| if at == axis { resolved(graph, indices, &sizes[axis]) } else { coordinates(graph, &shape, at) };
    let coordinates: Vec<Value> = (0..shape.len()).map(coordinate).collect::<Result<_>>()?;
    positions(graph, &coordinates, &sizes, &shape)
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
        let column = graph.slice(indices, shape.len(), at, 1, 1)?;
        let column = graph.reshape(column, shape)?;
        all.push(if batch + depth == 1 {
            graph.cast(column, DType::I64)?
        } else {
            resolved(graph, column, &sizes[batch + at])?
        });
    }
    let (addressed, rest) = sizes.split_at(batch + depth);
    let table = graph.reshape(data, &[&[addressed.iter().product()], rest].concat())?;
    Ok((table, positions(graph, &all, addressed, shape)?))
}

/// NumPy's `take_along_axis`.
pub fn gather_elements(graph: &mut Graph, data: Value, indices: Value, axis: usize) -> Result<Value> {
    let (positions, data) = (element_positions(graph, data, indices, axis)?, flat(graph, data)?);
    graph.gather(data, positions, 0)
}

/// The last axis of `indices` holds coordinates into the axes of `data` that follow the `batch` shared ones.
pub fn gather_nd(graph: &mut Graph, data: Value, indices: Value, batch: usize) -> Result<Value> {
    let (table, rows) = rows(graph, data, indices, batch)?;
    graph.gather(table, rows, 0)
}

/// The inverse of [`gather_elements`].
pub fn scatter_elements(
    graph: &mut Graph,
    [data, indices, updates]: [Value; 3],
    axis: usize,
    combine: Option<Binary>,
) -> Result<Value> {
    let (positions, shape) = (element_positions(graph, data, indices, axis)?, graph.shape(data).to_vec());
    let (table, positions, updates) = (flat(graph, data)?, flat(graph, positions)?, flat(graph, updates)?);
    let scattered = graph.scatter(table, positions, updates, combine)?;
    graph.reshape(scattered, &shape)
}

/// The inverse of [`gather_nd`].
pub fn scatter_nd(graph: &mut Graph, [data, indices, updates]: [Value; 3], combine: Option<Binary>) -> Result<Value> {
    let ((table, rows), shape) = (rows(graph, data, indices, 0)?, graph.shape(data).to_vec());
    let rows = flat(graph, rows)?;
    let updates = graph.reshape(updates, &[graph.shape(rows), &graph.shape(table)[1..]].concat())?;
    let scattered = graph.scatter(table, rows, updates, combine)?;
    graph.reshape(scattered, &shape)
}
