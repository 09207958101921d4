//! Operators that read or write where other tensors point.

use corten_ir::{Binary, DType, Dim, Graph, Math, Reduction, Result, Tensor, Value, ensure};

use super::Call;
use super::Field::Int;
use crate::layers::indexing::{self, coordinates};
use crate::layers::searching::{self, read_size};
use crate::layers::shapes::{self, along_axis, axis, flat};

operators! {
    36 "GATHER" [Int("axis"), Int("batch")] => gather,
    107 "GATHER_ND" => |graph, op| indexing::gather_nd(graph, op.input(0)?, op.input(1)?, 0),
    7 "EMBEDDING_LOOKUP" => embed,
    122 "SCATTER_ND" => scatter,
    68 "SPARSE_TO_DENSE" => sparse_to_dense,
    151 "DYNAMIC_UPDATE_SLICE" => update_slice,
    85 "ONE_HOT" [Int("axis")] => one_hot,
    109 "WHERE" => |graph, op| searching::nonzero(graph, op.input(0)?).and_then(|found| graph.transpose(found, &[1, 0])),
    103 "UNIQUE" => unique,
    112 "REVERSE_SEQUENCE" [Int("time"), Int("batch")] => reverse_sequence,
    113 "MATRIX_DIAG" => |graph, op| with_diagonal(graph, None, op.input(0)?),
    115 "MATRIX_SET_DIAG" => |graph, op| with_diagonal(graph, Some(op.input(0)?), op.input(1)?),
    125 "SEGMENT_SUM" => segments(Reduction::Sum),
    155 "UNSORTED_SEGMENT_SUM" => segments(Reduction::Sum),
    153 "UNSORTED_SEGMENT_PROD" => segments(Reduction::Product),
    154 "UNSORTED_SEGMENT_MAX" => segments(Reduction::Max),
    157 "UNSORTED_SEGMENT_MIN" => segments(Reduction::Min),
}

fn gather(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (data, indices, batch) = (op.input(0)?, op.input(1)?, op.options.int("batch"));
    let (along, rank) = (axis(op.options.int("axis"), graph.rank(data))?, graph.rank(indices));
    let batch = if batch < 0 { batch + rank as i64 } else { batch } as usize;
    ensure!(batch <= along.min(rank), Model, "it has {batch} batch axes, and gathers along axis {along}");
    if batch == 0 {
        return graph.gather(data, indices, along);
    }
    let (data, indices) = (graph.move_axis(data, along, batch)?, graph.unsqueeze(indices, rank)?);
    let picked = indexing::gather_nd(graph, data, indices, batch)?;
    let skipped = rank..rank + along - batch;
    let order =
        Vec::from_iter((0..batch).chain(skipped.clone()).chain(batch..rank).chain(skipped.end..graph.rank(picked)));
    graph.transpose(picked, &order)
}

/// Only the rows that are picked are dequantised.
fn embed(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (indices, spec) = (op.input(0)?, op.spec(1)?);
    let rows = graph.gather(op.input(1)?, indices, 0)?;
    match &spec.quantization {
        _ if !op.output()?.dtype.is_float() => Ok(rows),
        Some(own) if own.scales.len() > 1 && own.axis == 0 => {
            let scales = graph.constant(Tensor::new(&[own.scales.len()], own.scales.clone())?);
            let scales =
                graph.gather(scales, indices, 0).and_then(|picked| along_axis(graph, picked, 0, graph.rank(rows)))?;
            graph.compute(rows.to(DType::I8).to(DType::F32) * scales)
        }
        _ => op.weights(graph, 1, rows),
    }
}

fn scatter(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (updates, shape) = (op.input(1)?, op.sizes(graph, 2)?);
    let zeros = graph.full(graph.dtype(updates), &shape, 0i64)?;
    indexing::scatter_nd(graph, [zeros, op.input(0)?, updates], Some(Binary::Add))
}

fn sparse_to_dense(graph: &mut Graph, op: &Call) -> Result<Value> {
    let shape = op.sizes(graph, 1)?;
    let indices = shapes::reshape(graph, op.input(0)?, vec![(-1).into(), shape.len().into()])?;
    let values = graph.broadcast(op.input(2)?, &[graph.shape(indices)[0].clone()])?;
    let default = op.single(graph, 3).and_then(|default| graph.broadcast(default, &shape))?;
    indexing::scatter_nd(graph, [default, indices, values], None)
}

/// The start moves so that the update lies inside.
fn update_slice(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (whole, mut part, starts) = (op.input(0)?, op.input(1)?, op.sizes(graph, 2)?);
    let (outer, inner) = (graph.shape(whole).to_vec(), graph.shape(part).to_vec());
    ensure!(starts.len() == outer.len() && inner.len() == outer.len(), Model, "{inner:?} does not fit into {outer:?}");
    let start = |axis: usize| graph.guards.max(graph.guards.min(&starts[axis], &outer[axis] - &inner[axis]), 0);
    let starts = Vec::from_iter((0..outer.len()).map(start));
    for axis in (0..outer.len()).rev() {
        let band = (0..axis).try_fold(whole, |x, axis| graph.slice(x, axis, &starts[axis], &inner[axis], 1))?;
        let end = &starts[axis] + &inner[axis];
        let (before, after) =
            (graph.slice(band, axis, 0, &starts[axis], 1)?, graph.slice(band, axis, &end, &outer[axis] - &end, 1)?);
        part = graph.concat(&[before, part, after], axis)?;
    }
    Ok(part)
}

fn one_hot(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (indices, rank) = (op.input(0)?, graph.rank(op.input(0)?) + 1);
    let (along, classes) = (axis(op.options.int("axis"), rank)?, read_size(graph, op.input(1)?)?);
    let classes = graph.iota(classes).and_then(|classes| along_axis(graph, classes, along, rank))?;
    let (indices, on, off) = (graph.unsqueeze(indices, along)?, op.single(graph, 2)?, op.single(graph, 3)?);
    graph.compute(indices.to(DType::I64).equals(classes).pick(on, off))
}

fn unique(graph: &mut Graph, op: &Call) -> Result<Vec<Value>> {
    let rows = graph.unsqueeze(op.input(0)?, 1)?;
    let distinct = searching::distinct_rows(graph, rows, false)?;
    Ok(vec![graph.gather(op.input(0)?, distinct.firsts, 0)?, distinct.inverse])
}

fn reverse_sequence(graph: &mut Graph, op: &Call) -> Result<Value> {
    indexing::reverse_sequence(graph, [op.input(0)?, op.input(1)?], ["time", "batch"].map(|name| op.options.int(name)))
}

/// `matrices`, or square ones of zeros, with `diagonal` on their diagonals.
fn with_diagonal(graph: &mut Graph, matrices: Option<Value>, diagonal: Value) -> Result<Value> {
    let last = axis(-1, graph.rank(diagonal))?;
    let square = [graph.shape(diagonal), &graph.shape(diagonal)[last..]].concat();
    let matrices = matrices.map_or_else(|| graph.full(graph.dtype(diagonal), &square, 0i64), Ok)?;
    let shape = graph.shape(matrices).to_vec();
    ensure!(shape.len() == square.len(), Model, "a diagonal {:?} does not fit {shape:?}", graph.shape(diagonal));
    let (rows, columns) = (coordinates(graph, &shape, last)?, coordinates(graph, &shape, last + 1)?);
    let diagonal = shapes::fit(graph, diagonal, last, &shape[last + 1], 0.0).and_then(|x| graph.unsqueeze(x, last))?;
    graph.compute(rows.equals(columns).pick(diagonal, matrices))
}

/// Folds the rows that have the same number. Those with a negative one go to a spare segment, which is dropped.
fn segments(reduction: Reduction) -> impl Fn(&mut Graph, &Call) -> Result<Value> {
    move |graph, op| {
        let (data, numbers, dtype) = (op.input(0)?, flat(graph, op.input(1)?)?, op.spec(0)?.dtype);
        let count = match op.optional(2) {
            Some(count) => read_size(graph, count)?,
            None => graph.reduce(Reduction::Max, numbers, &[0]).and_then(|last| read_size(graph, last))? + 1,
        };
        let row = graph.shape(data).get(graph.rank(op.input(1)?)..).unwrap_or_default().to_vec();
        let rows = |count: Dim| [&[count], &row[..]].concat();
        let identity = reduction.identity(dtype).float().clamp(-dtype.largest() - 1.0, dtype.largest());
        let (start, data) =
            (graph.full(dtype, &rows(&count + 1), identity)?, graph.reshape(data, &rows(graph.count(numbers)))?);
        let numbers = graph.compute(numbers.at_least(-1))?;
        let folded = graph.scatter(start, numbers, data, Some(reduction.combine()))?;
        graph.slice(folded, 0, 0, count, 1)
    }
}
