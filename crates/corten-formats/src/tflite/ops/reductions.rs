//! Operators that fold, rank, accumulate or transform along axes.

use corten_ir::{DType, Graph, Reduction, Result, Value, bail};

use super::Call;
use super::Field::{self, Byte};
use crate::layers::searching::read_size;
use crate::layers::shapes::{self, fit};
use crate::layers::{fourier, indexing, running};
use crate::tflite::exact;

const KEEP: [Field; 1] = [Byte("keep")];

operators! {
    40 "MEAN" KEEP => reduce(Reduction::Mean),
    74 "SUM" KEEP => reduce(Reduction::Sum),
    81 "REDUCE_PROD" KEEP => reduce(Reduction::Product),
    82 "REDUCE_MAX" KEEP => reduce(Reduction::Max),
    89 "REDUCE_MIN" KEEP => reduce(Reduction::Min),
    91 "REDUCE_ANY" KEEP => reduce(Reduction::Max),
    140 "REDUCE_ALL" KEEP => reduce(Reduction::Min),
    56 "ARG_MAX" => |graph, op| best(graph, op, true),
    79 "ARG_MIN" => |graph, op| best(graph, op, false),
    48 "TOPK_V2" => top,
    128 "CUMSUM" [Byte("exclusive"), Byte("reverse")] => running_sum,
    131 "RFFT2D" => spectrum,
}

fn reduce(reduction: Reduction) -> impl Fn(&mut Graph, &Call) -> Result<Value> {
    move |graph, op| {
        // A single number has no axis to fold, whichever is named.
        let rank = graph.rank(op.input(0)?);
        let axes = if rank == 0 { Vec::new() } else { op.axes(graph, 1, rank)? };
        let folded = match reduction {
            Reduction::Sum | Reduction::Mean if op.is_exact(graph, 0)? => exact::sum(graph, op, &axes, reduction)?,
            _ => op.real(graph, 0).and_then(|x| graph.reduce(reduction, x, &axes))?,
        };
        if op.options.flag("keep") { Ok(folded) } else { graph.squeeze(folded, &axes) }
    }
}

/// `x` in the same order, in a type that every backend ranks quickly.
fn comparable(graph: &mut Graph, x: Value) -> Result<Value> {
    if graph.dtype(x).size() <= 2 { graph.cast(x, DType::F32) } else { Ok(x) }
}

fn best(graph: &mut Graph, op: &Call, largest: bool) -> Result<Value> {
    let axis = op.axis(graph, 1, graph.rank(op.input(0)?))?;
    let position = comparable(graph, op.input(0)?).and_then(|x| graph.top(x, axis, 1, largest))?;
    graph.squeeze(position, &[axis])
}

fn top(graph: &mut Graph, op: &Call) -> Result<Vec<Value>> {
    let (x, count) = (op.input(0)?, read_size(graph, op.input(1)?)?);
    let axis = shapes::axis(-1, graph.rank(x))?;
    let positions = comparable(graph, x).and_then(|x| graph.top(x, axis, count, true))?;
    Ok(vec![indexing::gather_elements(graph, x, positions, axis)?, positions])
}

fn running_sum(graph: &mut Graph, op: &Call) -> Result<Value> {
    let x = op.real(graph, 0)?;
    let axis = op.axis(graph, 1, graph.rank(x))?;
    running::totals(graph, Reduction::Sum, x, axis, ["exclusive", "reverse"].map(|name| op.options.flag(name)))
}

fn spectrum(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (x, rank) = (op.input(0)?, graph.rank(op.input(0)?));
    let (&[height @ 1..=i64::MAX, width @ 1..=i64::MAX], 2..) = (&op.pinned(graph, 1)?[..], rank) else {
        bail!(Model, "it needs two lengths, and a signal with two axes")
    };
    let x = fit(graph, x, rank - 2, height, 0.0).and_then(|x| fit(graph, x, rank - 1, width, 0.0))?;
    let rows = graph.unsqueeze(x, rank).and_then(|x| fourier::transform(graph, x, width as usize / 2 + 1, false))?;
    if height == 1 {
        return Ok(rows);
    }
    let columns = graph.move_axis(rows, rank - 2, rank - 1)?;
    fourier::transform(graph, columns, height as usize, false)
        .and_then(|both| graph.move_axis(both, rank - 2, rank - 1))
}
