//! Axes, slices and products by NumPy's rules.

use corten_ir::{Dim, Graph, PadMode, Result, Scalar, Value, bail, ensure, error, limits};

/// The axis that `index` names, counting from the end if it is negative.
pub fn axis(index: i64, rank: usize) -> Result<usize> {
    let position = if index < 0 { index + rank as i64 } else { index };
    ensure!((0..rank as i64).contains(&position), Model, "axis {index} is outside a shape of rank {rank}");
    Ok(position as usize)
}

/// Reshapes `x`. One size may be -1, for whatever is left.
pub fn reshape(graph: &mut Graph, x: Value, mut shape: Vec<Dim>) -> Result<Value> {
    limits::RANK.check(shape.len())?;
    let open: Vec<usize> = (0..shape.len()).filter(|&at| graph.guards.less(&shape[at], 0)).collect();
    match open[..] {
        [] => {}
        [at] if graph.guards.equal(&shape[at], -1) => {
            let rest: Dim = shape[..at].iter().chain(&shape[at + 1..]).product();
            let size = graph.count(x) / &rest;
            let fits = graph.guards.equal(&size * rest, graph.count(x));
            ensure!(fits, Model, "cannot reshape {:?} to {shape:?}", graph.shape(x));
            shape[at] = size;
        }
        _ => bail!(Model, "{shape:?} is not a shape"),
    }
    graph.reshape(x, &shape)
}

/// Joins the axes from `first` on into one.
pub fn flatten_from(graph: &mut Graph, x: Value, first: usize) -> Result<Value> {
    let (outer, inner) = graph.shape(x).split_at(first);
    let shape = [outer, &[inner.iter().product()]].concat();
    graph.reshape(x, &shape)
}

/// A vector laid along `axis` of a tensor of `rank`, ready to broadcast.
pub fn along_axis(graph: &mut Graph, vector: Value, axis: usize, rank: usize) -> Result<Value> {
    let mut shape = vec![Dim::ONE; rank.saturating_sub(axis).max(1)];
    shape[0] = graph.count(vector);
    graph.reshape(vector, &shape)
}

/// `x[start:end:step]` along `axis`: negative bounds count from the end, and bounds outside the axis are clamped.
pub fn slice(graph: &mut Graph, x: Value, axis: usize, start: &Dim, end: &Dim, step: i64) -> Result<Value> {
    ensure!(step != 0, Model, "a slice cannot have a step of zero");
    // No axis is longer, and a longer step could overflow.
    let step = step.clamp(-(limits::ELEMENTS.most as i64), limits::ELEMENTS.most as i64);
    let (size, guards) = (&graph.shape(x)[axis], &graph.guards);
    let clamp = |bound: &Dim, least: i64, most: Dim| match guards.less(bound, 0) {
        true if guards.less(bound, size * -1) => guards.min(least, most),
        true => bound + size,
        false => guards.min(bound, most),
    };
    let (start, distance) = if step > 0 {
        let start = clamp(start, 0, size.clone());
        (start.clone(), clamp(end, 0, size.clone()) - start)
    } else {
        let start = clamp(start, 0, size - 1);
        (start.clone(), start - clamp(end, -1, size - 1))
    };
    let len = guards.max(distance, 0).ceil_div(step.abs());
    let step = if len.is(1) { 1 } else { step };
    graph.slice(x, axis, start, len, step)
}

/// Consecutive pieces of `axis`.
pub fn split(graph: &mut Graph, x: Value, axis: usize, sizes: &[Dim]) -> Result<Vec<Value>> {
    let whole = &graph.shape(x)[axis];
    ensure!(graph.guards.equal(sizes.iter().sum::<Dim>(), whole), Model, "cannot split {whole:?} into {sizes:?}");
    let mut end = Dim::ZERO;
    let piece = |size: &Dim| {
        end = &end + size;
        graph.slice(x, axis, &end - size, size, 1)
    };
    sizes.iter().map(piece).collect()
}

/// Joins tensors of one shape along a new axis.
pub fn stack(graph: &mut Graph, parts: &[Value], axis: usize) -> Result<Value> {
    let parts: Vec<Value> = parts.iter().map(|&part| graph.unsqueeze(part, axis)).collect::<Result<_>>()?;
    graph.concat(&parts, axis)
}

/// Swaps the last two axes.
pub fn transpose_matrices(graph: &mut Graph, x: Value) -> Result<Value> {
    graph.move_axis(x, axis(-1, graph.rank(x))?, axis(-2, graph.rank(x))?)
}

/// A matrix product in which either operand may be a vector.
pub fn matmul(graph: &mut Graph, a: Value, b: Value) -> Result<Value> {
    if graph.rank(b) == 1 {
        let column = graph.unsqueeze(b, 1)?;
        let product = matmul(graph, a, column)?;
        return graph.squeeze(product, &[graph.rank(product) - 1]);
    }
    if graph.rank(a) == 1 {
        let row = graph.unsqueeze(a, 0)?;
        let product = graph.matmul(row, b)?;
        return graph.squeeze(product, &[graph.rank(product) - 2]);
    }
    graph.matmul(a, b)
}

/// The sizes of a tensor that must have rank `N`.
pub fn sizes<const N: usize>(graph: &Graph, x: Value) -> Result<[Dim; N]> {
    let shape = graph.shape(x);
    shape.to_vec().try_into().map_err(|_| error!(Model, "expected a tensor of rank {N}, got shape {shape:?}"))
}

/// All elements as a vector.
pub fn flat(graph: &mut Graph, x: Value) -> Result<Value> {
    graph.reshape(x, &[graph.count(x)])
}

/// Position `index` of `axis`, without that axis.
pub fn pick(graph: &mut Graph, x: Value, axis: usize, index: impl Into<Dim>) -> Result<Value> {
    let picked = graph.slice(x, axis, index, 1, 1)?;
    graph.squeeze(picked, &[axis])
}

/// Reverses `axis`.
pub fn flip(graph: &mut Graph, x: Value, axis: usize) -> Result<Value> {
    let size = graph.shape(x)[axis].clone();
    graph.slice(x, axis, &size - 1, size, -1)
}

/// The amounts before and those after, from a list that has a pair of them for each axis.
pub fn sides(pairs: &[Dim]) -> [Vec<Dim>; 2] {
    [0, 1].map(|side| pairs.iter().skip(side).step_by(2).cloned().collect())
}

/// Adds `fill` before and after one axis. A negative amount removes elements.
pub fn pad_axis(graph: &mut Graph, x: Value, axis: usize, [before, after]: [Dim; 2], fill: f64) -> Result<Value> {
    let only =
        |amount: Dim| Vec::from_iter((0..graph.rank(x)).map(|at| if at == axis { amount.clone() } else { Dim::ZERO }));
    graph.pad(x, &only(before), &only(after), PadMode::Constant(Scalar::from(fill).cast(graph.dtype(x))))
}

/// Cuts `axis` to `len`, or fills it up to that.
pub fn fit(graph: &mut Graph, x: Value, axis: usize, len: impl Into<Dim>, fill: f64) -> Result<Value> {
    let size = &graph.shape(x)[self::axis(axis as i64, graph.rank(x))?];
    pad_axis(graph, x, axis, [Dim::ZERO, len.into() - size], fill)
}

/// Divides `axis` into `outer` groups, making two axes of it.
pub fn split_axis(graph: &mut Graph, x: Value, axis: usize, outer: impl Into<Dim>) -> Result<Value> {
    let (mut shape, outer) = (graph.shape(x).to_vec(), outer.into());
    ensure!(axis < shape.len(), Model, "shape {shape:?} has no axis {axis}");
    shape[axis] = &shape[axis] / &outer;
    shape.insert(axis, outer);
    graph.reshape(x, &shape)
}

/// Joins `axis` with the next one.
pub fn join_axes(graph: &mut Graph, x: Value, axis: usize) -> Result<Value> {
    let mut shape = graph.shape(x).to_vec();
    ensure!(axis + 1 < shape.len(), Model, "shape {shape:?} has no axis {}", axis + 1);
    shape[axis] = shape.remove(axis) * &shape[axis];
    graph.reshape(x, &shape)
}

/// Repeats each position of `axis` `times` times in a row.
pub fn repeat(graph: &mut Graph, x: Value, axis: usize, times: impl Into<Dim>) -> Result<Value> {
    let spread = graph.unsqueeze(x, axis + 1)?;
    let mut shape = graph.shape(spread).to_vec();
    shape[axis + 1] = times.into();
    let repeated = graph.broadcast(spread, &shape)?;
    join_axes(graph, repeated, axis)
}

/// Repeats the whole of each axis.
pub fn tile(graph: &mut Graph, x: Value, times: &[Dim]) -> Result<Value> {
    let shape = graph.shape(x).to_vec();
    ensure!(times.len() == shape.len(), Model, "repeats {times:?} do not fit shape {shape:?}");
    let pairs = || times.iter().zip(&shape);
    let spread = graph.reshape(x, &Vec::from_iter(pairs().flat_map(|(_, size)| [Dim::ONE, size.clone()])))?;
    let repeated = graph.broadcast(spread, &Vec::from_iter(pairs().flat_map(|(a, b)| [a.clone(), b.clone()])))?;
    graph.reshape(repeated, &Vec::from_iter(pairs().map(|(times, size)| times * size)))
}

/// Reshapes to `split`, orders those axes, and reshapes to `joined`.
pub fn rearrange(graph: &mut Graph, x: Value, split: &[Dim], order: &[usize], joined: &[Dim]) -> Result<Value> {
    let split = graph.reshape(x, split)?;
    let ordered = graph.transpose(split, order)?;
    graph.reshape(ordered, joined)
}
