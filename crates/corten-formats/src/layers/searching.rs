//! Operations whose result's size depends on the data. Each counts first, and reads the count as a size.

use corten_ir::{Binary, DType, Dim, Graph, Layout, Math, Reduction, Result, Value, bail};

use super::shapes::{flat, pad_axis, pick, sizes, stack};

/// The one element of an integer tensor, as a size.
pub fn read_size(graph: &mut Graph, value: Value) -> Result<Dim> {
    match &graph.read_sizes(value)?[..] {
        [size] => Ok(size.clone()),
        _ => bail!(Model, "expected one number, got shape {:?}", graph.shape(value)),
    }
}

/// As [`read_size`], for a number on which the plan's structure depends.
pub fn read_pinned_size(graph: &mut Graph, value: Value) -> Result<i64> {
    read_size(graph, value).map(|size| graph.guards.pin(&size))
}

/// Whether a condition holds in this call.
pub fn holds(graph: &mut Graph, condition: Value) -> Result<bool> {
    read_size(graph, condition).map(|condition| !graph.guards.equal(condition, 0))
}

/// The row-major positions of the elements that are not zero.
pub fn true_positions(graph: &mut Graph, x: Value) -> Result<Value> {
    let mask = graph.cast(x, DType::Bool).and_then(|mask| flat(graph, mask))?;
    let count = graph.cast(mask, DType::I64).and_then(|ones| graph.reduce(Reduction::Sum, ones, &[0]))?;
    let count = read_size(graph, count)?;
    graph.top(mask, 0, count, true)
}

/// Row-major positions in `shape` as one vector of coordinates per axis.
pub fn unravel(graph: &mut Graph, positions: Value, shape: &[Dim]) -> Result<Vec<Value>> {
    let coordinate = |(size, stride): (&Dim, Dim)| match size.is(1) {
        true => graph.compute(positions * 0),
        false => graph.compute((positions / stride).combine(Binary::Rem, size)),
    };
    shape.iter().zip(Layout::dense(shape).strides).map(coordinate).collect()
}

/// The coordinates of the elements that are not zero, as `[rank, count]`.
pub fn nonzero(graph: &mut Graph, x: Value) -> Result<Value> {
    let (positions, shape) = (true_positions(graph, x)?, graph.shape(x).to_vec());
    if shape.is_empty() {
        return graph.full(DType::I64, &[Dim::ZERO, graph.count(positions)], 0i64);
    }
    let coordinates = unravel(graph, positions, &shape)?;
    stack(graph, &coordinates, 0)
}

/// The distinct rows of a matrix.
pub struct Distinct {
    /// Where each first occurs.
    pub firsts: Value,
    /// Which of them each row of the matrix is.
    pub inverse: Value,
    pub counts: Value,
}

/// The distinct rows in ascending order if `sorted`, else in order of appearance.
pub fn distinct_rows(graph: &mut Graph, rows: Value, sorted: bool) -> Result<Distinct> {
    let [len, width] = sizes(graph, rows)?;
    let mut order = graph.iota(&len)?;
    if len.is(0) {
        return Ok(Distinct { firsts: order, inverse: order, counts: order });
    }
    // A stable sort by each column, last first, sorts by all of them.
    for column in (0..graph.guards.pin(&width)).rev() {
        let keys = pick(graph, rows, 1, column).and_then(|keys| graph.gather(keys, order, 0))?;
        order = graph.top(keys, 0, &len, false).and_then(|by_key| graph.gather(order, by_key, 0))?;
    }
    let ordered = graph.gather(rows, order, 0)?;
    let (earlier, later) = (graph.slice(ordered, 0, 0, &len - 1, 1)?, graph.slice(ordered, 0, 1, &len - 1, 1)?);
    let differs = graph.compute(!earlier.equals(later)).and_then(|any| graph.reduce(Reduction::Max, any, &[1]))?;
    let is_first = flat(graph, differs).and_then(|differs| pad_axis(graph, differs, 0, [Dim::ONE, Dim::ZERO], 1.0))?;

    let starts = true_positions(graph, is_first)?;
    let end = graph.sizes(DType::I64, &[1], vec![len.clone()])?;
    let count = graph.count(starts);
    let ends = graph.concat(&[starts, end], 0).and_then(|bounds| graph.slice(bounds, 0, 1, &count, 1))?;
    let groups = graph.cast(is_first, DType::I64).and_then(|ones| graph.accumulate(Binary::Add, ones, 0))?;
    let inverse = graph.compute(groups - 1).and_then(|groups| graph.scatter(order, order, groups, None))?;
    let (firsts, counts) = (graph.gather(order, starts, 0)?, graph.compute(ends - starts)?);
    if sorted {
        return Ok(Distinct { firsts, inverse, counts });
    }
    let appearance = graph.top(firsts, 0, &count, false)?;
    let renumbered = graph.top(appearance, 0, count, false)?;
    Ok(Distinct {
        firsts: graph.gather(firsts, appearance, 0)?,
        inverse: graph.gather(renumbered, inverse, 0)?,
        counts: graph.gather(counts, appearance, 0)?,
    })
}
