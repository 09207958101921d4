//! Tensors that are made from numbers and sizes.

use corten_ir::{DType, Dim, Formula, Graph, Math, Result, Tensor, Value, ensure, error};

use super::Call;
use crate::layers::ranges::range;
use crate::paddle::program;

operators! {
    "arange range" "Start End Step" => |graph, op| {
        let bounds = [op.input("Start")?, op.input("End")?, op.input("Step")?];
        let [start, end, step] = bounds.map(|bound| graph.reshape(bound, &[]));
        let all = range(graph, [start?, end?, step?])?;
        graph.cast(all, op.dtype()?.unwrap_or(graph.dtype(all)))
    },
    "assign_value" "X values|fp32_values|fp64_values|int32_values|int64_values|bool_values" => |graph, op| {
        literal(graph, op, op.dtype()?.unwrap_or(DType::F32))
    },
    "full full_with_tensor fill_constant" "value|ValueTensor shape|ShapeTensor|ShapeTensorList" => |graph, op| {
        op.sizes(graph, "shape").and_then(|shape| fill(graph, op, &shape, DType::F32))
    },
    "full_int_array" "value" => |graph, op| {
        let values = op.sizes(graph, "value")?;
        graph.sizes(op.dtype()?.unwrap_or(DType::I64), &[values.len()], values)
    },
    "full_like fill_any_like" "X value" => |graph, op| {
        let like = graph[op.x()?].ty.clone();
        fill(graph, op, &like.shape, like.dtype)
    },
    "one_hot one_hot_v2" "X depth|depth_tensor" => one_hot,
    "shape" "X|Input" => |graph, op| shape(graph, op, DType::I32),
    "shape64" "X|Input" => |graph, op| shape(graph, op, DType::I64),
}

/// The tensor whose `shape` and `values` are attributes.
pub(super) fn literal(graph: &mut Graph, op: &Call, dtype: DType) -> Result<Value> {
    let shape = Vec::from_iter(op.ints(graph, "shape")?.into_iter().map(|size| size as usize));
    let (values, bytes) = (op.numbers("values"), Tensor::byte_len(dtype, &shape)?);
    ensure!(values.len() * dtype.size() == bytes, Model, "{} values do not fill {shape:?}", values.len());
    Ok(graph.constant(Tensor::from_fn(dtype, &shape, |index| values[index])?))
}

fn fill(graph: &mut Graph, op: &Call, shape: &[Dim], usual: DType) -> Result<Value> {
    let dtype = op.dtype()?.unwrap_or(usual);
    // The text keeps digits that the number, a `float32`, may have lost.
    let value = match program::number(op.text("str_value")) {
        Some(number) if op.optional("value")?.is_none() => Formula::from(number).to(dtype),
        _ => op.number(graph, "value", dtype, 0.0)?,
    };
    graph.compute(value).and_then(|value| graph.broadcast(value, shape))
}

fn one_hot(graph: &mut Graph, op: &Call) -> Result<Value> {
    let depth = op.sizes(graph, "depth")?.pop().ok_or_else(|| error!(Model, "it has no depth"))?;
    let (x, classes) = (op.x()?, graph.iota(depth)?);
    let indices = graph.unsqueeze(x, graph.rank(x))?;
    graph.compute(classes.equals(indices.to(DType::I64)).to(DType::F32))
}

fn shape(graph: &mut Graph, op: &Call, dtype: DType) -> Result<Value> {
    let sizes = graph.shape(op.x()?).to_vec();
    graph.sizes(dtype, &[sizes.len()], sizes)
}
