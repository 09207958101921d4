//! Tensors made from attributes and sizes.

use corten_ir::{DType, Graph, Math, Result, Scalar, Tensor, Value, bail};

use super::Call;
use crate::layers::indexing::coordinates;
use crate::layers::ranges::range;
use crate::layers::searching::read_size;
use crate::layers::shapes::{flat, pick, sizes};

operators! {
    "Constant" => constant,
    "ConstantOfShape" => constant_of_shape,
    "EyeLike" => eye_like,
    "OneHot" => one_hot,
    "Range" => |graph, op| range(graph, op.inputs()?),
}

fn constant(graph: &mut Graph, op: &Call) -> Result<Value> {
    let tensor = match op.tensor("value").or(op.tensor("sparse_value")) {
        Some(tensor) => tensor.clone(),
        None if let Some(value) = op.floats("value_float") => Tensor::new(&[], value.to_vec())?,
        None if let Some(value) = op.ints("value_int") => Tensor::new(&[], value.to_vec())?,
        None if let Some(values) = op.floats("value_floats") => Tensor::new(&[values.len()], values.to_vec())?,
        None if let Some(values) = op.ints("value_ints") => Tensor::new(&[values.len()], values.to_vec())?,
        None => bail!(Model, "it has no value"),
    };
    Ok(graph.constant(tensor))
}

fn constant_of_shape(graph: &mut Graph, op: &Call) -> Result<Value> {
    let shape = graph.read_sizes(op.input(0)?)?;
    let (dtype, value) = match op.tensor("value") {
        None => (DType::F32, Scalar::Int(0)),
        Some(value) if value.len() == 1 => (value.dtype(), value.get(0)),
        Some(value) => bail!(Model, "its value, of shape {:?}, is not one number", value.shape()),
    };
    graph.full(dtype, &shape, value)
}

fn eye_like(graph: &mut Graph, op: &Call) -> Result<Value> {
    let shape = sizes::<2>(graph, op.input(0)?)?;
    let above = coordinates(graph, &shape, 1)? - coordinates(graph, &shape, 0)?;
    graph.compute(above.equals(op.int("k").unwrap_or(0)).to(op.dtype("dtype")?.unwrap_or(graph.dtype(op.input(0)?))))
}

fn one_hot(graph: &mut Graph, op: &Call) -> Result<Value> {
    let [indices, depth, values] = op.inputs()?;
    let axis = op.axis(-1, graph.rank(indices) + 1)?;
    let depth = graph.cast(depth, DType::I64).and_then(|depth| read_size(graph, depth))?;
    let indices = graph.cast(indices, DType::I64).and_then(|indices| graph.unsqueeze(indices, axis))?;
    let mut shape = graph.shape(indices).to_vec();
    shape[axis] = depth.clone();
    let (classes, values) = (coordinates(graph, &shape, axis)?, flat(graph, values)?);
    let (off, on) = (pick(graph, values, 0, 0)?, pick(graph, values, 0, 1)?);
    let indices = if op.opset() < 11 { indices.into() } else { indices.below(0).pick(indices + depth, indices) };
    graph.compute(classes.equals(indices).pick(on, off))
}
