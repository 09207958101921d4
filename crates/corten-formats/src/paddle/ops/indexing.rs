//! Reading and writing parts of a tensor.

use corten_ir::{Dim, Graph, Math, Result, Value, ensure, limits};

use super::Call;
use super::constants::literal;
use crate::layers::indexing::gather_nd;
use crate::layers::searching::nonzero;
use crate::layers::shapes::{self, transpose_matrices};

operators! {
    "embedding lookup_table_v2" "X|Ids W" => embedding,
    "gather index_select" "X Index axis|Axis|dim" => |graph, op| {
        let (x, index) = (op.x()?, op.input("Index")?);
        let index = if graph.rank(index) > 1 { graph.squeeze(index, &[1])? } else { index };
        op.axis(graph, 0, graph.rank(x)).and_then(|axis| graph.gather(x, index, axis))
    },
    "gather_nd" "X Index" => |graph, op| gather_nd(graph, op.x()?, op.input("Index")?, 0),
    "nonzero where_index" "X|Condition" => |graph, op| {
        nonzero(graph, op.x()?).and_then(|columns| transpose_matrices(graph, columns))
    },
    "set_value" "X|Input starts|StartsTensorList ends|EndsTensorList steps|StepsTensorList ValueTensor \
        values|fp32_values|fp64_values|int32_values|int64_values|bool_values" => set_value,
    "set_value_with_tensor" "X ValueTensor starts ends steps" => set_value,
    "slice strided_slice" "X|Input starts|StartsTensor|StartsTensorList ends|EndsTensor|EndsTensorList \
        steps|StridesTensor|StridesTensorList|strides" => |graph, op| {
        let part = ranges(graph, op)?.iter().try_fold(op.x()?, |x, range| range.of(graph, x, range.axis))?;
        op.axes(graph, "decrease_axis", graph.rank(part)).and_then(|axes| graph.squeeze(part, &axes))
    },
}

fn embedding(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (words, padding) = (op.x()?, op.int(graph, "padding_idx", -1)?);
    let rows = graph.gather(op.input("W")?, words, 0)?;
    if padding < 0 {
        return Ok(rows);
    }
    let words = graph.unsqueeze(words, graph.rank(words))?;
    graph.compute(words.equals(padding).pick(0.0, rows))
}

struct Range {
    axis: usize,
    start: Dim,
    end: Dim,
    step: i64,
}

impl Range {
    fn of(&self, graph: &mut Graph, x: Value, axis: usize) -> Result<Value> {
        shapes::slice(graph, x, axis, &self.start, &self.end, self.step)
    }
}

fn ranges(graph: &mut Graph, op: &Call) -> Result<Vec<Range>> {
    let axes = op.axes(graph, "axes", graph.rank(op.x()?))?;
    limits::RANK.check(axes.len())?;
    let (starts, ends, steps) = (op.sizes(graph, "starts")?, op.sizes(graph, "ends")?, op.ints(graph, "steps")?);
    ensure!(starts.len() == axes.len() && ends.len() == axes.len(), Model, "its bounds do not fit axes {axes:?}");
    let range = |(number, ((axis, start), mut end)): (usize, ((usize, Dim), Dim))| {
        let step = steps.get(number).copied().unwrap_or(1);
        // Paddle 2 writes the index -1 as the range from there to 0, and the open end of a backward range as -1.
        let is_open = if step > 0 { start.is(-1) && end.is(0) } else { end.is(-1) };
        if is_open {
            end = (i64::from(i32::MAX) * step.signum()).into();
        }
        Range { axis, start, end, step }
    };
    Ok(axes.into_iter().zip(starts).zip(ends).enumerate().map(range).collect())
}

fn set_value(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (x, ranges) = (op.x()?, ranges(graph, op)?);
    let value = op.optional("ValueTensor")?.map_or_else(|| literal(graph, op, graph.dtype(x)), Ok)?;
    let part = ranges.iter().try_fold(x, |x, range| range.of(graph, x, range.axis))?;

    // The value fits the part as its author saw it: less the axes of single indices, and with any new ones.
    let single = op.axes(graph, "decrease_axes", graph.rank(x))?;
    let (shape, new, mut seen) = (graph.shape(part).to_vec(), op.ints(graph, "none_axes")?, Vec::new());
    for axis in 0..=shape.len() {
        seen.extend(new.iter().filter(|&&at| (at as usize).min(shape.len()) == axis).map(|_| Dim::ONE));
        seen.extend(shape.get(axis).filter(|_| !single.contains(&axis)).cloned());
    }
    let spare = Vec::from_iter(0..graph.rank(value).saturating_sub(seen.len()));
    let value = graph.squeeze(value, &spare).and_then(|value| graph.cast(value, graph.dtype(x)))?;
    let value = graph.broadcast(value, &seen).and_then(|value| graph.reshape(value, &shape))?;
    replace(graph, x, &ranges, value)
}

/// `x` with `value` in place of the part that `ranges` select.
fn replace(graph: &mut Graph, x: Value, ranges: &[Range], value: Value) -> Result<Value> {
    let Some((range, others)) = ranges.split_first() else { return Ok(value) };
    let (axis, size) = (range.axis, graph.shape(x)[range.axis].clone());
    let part = range.of(graph, x, axis).and_then(|part| replace(graph, part, others, value))?;
    if range.step == 1 {
        let before = shapes::slice(graph, x, axis, &Dim::ZERO, &range.start, 1)?;
        let end = &graph.shape(before)[axis] + &graph.shape(part)[axis];
        let after = graph.slice(x, axis, &end, size - &end, 1)?;
        return graph.concat(&[before, part, after], axis);
    }
    let rows = graph.iota(size).and_then(|all| range.of(graph, all, 0))?;
    let (x, part) = (graph.move_axis(x, axis, 0)?, graph.move_axis(part, axis, 0)?);
    graph.scatter(x, rows, part, None).and_then(|x| graph.move_axis(x, 0, axis))
}
