//! Gathering and scattering.

use corten_ir::{Binary, DType, Graph, Math, Result, Value, bail, ensure};

use super::Call;
use crate::layers::indexing::{self, coordinates};

operators! {
    "Gather" => gather,
    "GatherElements" => gather_elements,
    "GatherND" => gather_nd,
    "ReverseSequence" => reverse_sequence,
    "Scatter" => scatter_elements,
    "ScatterElements" => scatter_elements,
    "ScatterND" => |graph, op| scatter(graph, op, indexing::scatter_nd),
    "Trilu" => triangle,
}

fn gather(graph: &mut Graph, op: &Call) -> Result<Value> {
    let [data, indices] = op.inputs()?;
    graph.gather(data, indices, op.axis(0, graph.rank(data))?)
}

fn gather_elements(graph: &mut Graph, op: &Call) -> Result<Value> {
    let [data, indices] = op.inputs()?;
    indexing::gather_elements(graph, data, indices, op.axis(0, graph.rank(data))?)
}

fn gather_nd(graph: &mut Graph, op: &Call) -> Result<Value> {
    indexing::gather_nd(graph, op.input(0)?, op.input(1)?, op.int("batch_dims").unwrap_or(0) as usize)
}

fn scatter_elements(graph: &mut Graph, op: &Call) -> Result<Value> {
    let axis = op.axis(0, graph.rank(op.input(0)?))?;
    scatter(graph, op, |graph, operands, combine| indexing::scatter_elements(graph, operands, axis, combine))
}

fn scatter(
    graph: &mut Graph,
    op: &Call,
    write: impl Fn(&mut Graph, [Value; 3], Option<Binary>) -> Result<Value>,
) -> Result<Value> {
    let [data, indices, updates] = op.inputs()?;
    let dtype = graph.dtype(data);
    let combine = match op.text("reduction").unwrap_or("none") {
        "none" => None,
        "add" => Some(Binary::Add),
        "mul" => Some(Binary::Mul),
        "max" => Some(Binary::Max),
        "min" => Some(Binary::Min),
        "mean" => {
            let wide = if dtype.is_float() { DType::F64 } else { DType::I64 };
            let mut sum = |change: &dyn Fn(&mut Graph, Value) -> Result<Value>| {
                let operands = [change(graph, data)?, indices, change(graph, updates)?];
                write(graph, operands, Some(Binary::Add))
            };
            let sums = sum(&|graph, x| graph.cast(x, wide))?;
            let counts = sum(&|graph, x| graph.full(wide, &graph[x].ty.shape.clone(), 1i64))?;
            let rest = if dtype.is_float() { 0.0.into() } else { sums.combine(Binary::Mod, counts) };
            return graph.compute(((sums - rest) / counts).to(dtype));
        }
        other => bail!(Model, "there is no reduction {other:?}"),
    };
    write(graph, [data, indices, updates], combine)
}

fn reverse_sequence(graph: &mut Graph, op: &Call) -> Result<Value> {
    let axes = [op.int("time_axis").unwrap_or(0), op.int("batch_axis").unwrap_or(1)];
    indexing::reverse_sequence(graph, op.inputs()?, axes)
}

fn triangle(graph: &mut Graph, op: &Call) -> Result<Value> {
    let x = op.input(0)?;
    ensure!(graph.rank(x) >= 2, Model, "{:?} is not a matrix", graph.shape(x));
    let matrix = graph.shape(x)[graph.rank(x) - 2..].to_vec();
    let above = coordinates(graph, &matrix, 1)? - coordinates(graph, &matrix, 0)?;
    let dropped =
        if op.int("upper") == Some(0) { above.above(op.input_or(1, 0.0)) } else { above.below(op.input_or(1, 0.0)) };
    graph.compute(dropped.pick(0.0, x))
}
