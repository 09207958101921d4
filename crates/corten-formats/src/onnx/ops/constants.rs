//! Tensors made from attributes and sizes.

use corten_ir::{DType, Graph, Result, Scalar, Tensor, Value, bail};

use super::Call;

operators! {
    "Constant" => constant,
    "ConstantOfShape" => constant_of_shape,
}

fn constant(graph: &mut Graph, op: &Call) -> Result<Value> {
    let tensor = match op.tensor("value").or(op.tensor("sparse_value")) {
        Some(tensor) => tensor.clone(),
        None if let Some(value) = op.floats("value_float") => Tensor::new(&[], value.to_vec())?,
        None if let Some(value) = op.ints("value_int") => Tensor::new(&[], value.to_vec())?,
        None if let Some(values) = op.floats("value_floats") => Tensor::new(&[values.len()], values.to_vec())?,
        None if let Some(values) = op.ints("value_ints") => Tensor::new(&[values.len()], values.to_vec())?,
        None => bail!(Unsupported, "tensors of strings"),
    };
    Ok(graph.constant(tensor))
}

fn constant_of_shape(graph: &mut Graph, op: &Call) -> Result<Value> {
    let shape = graph.read_sizes(op.input(0)?)?;
    let given = op.tensor("value").and_then(|value| Some((value.dtype(), value.scalars().next()?)));
    let (dtype, value) = given.unwrap_or((DType::F32, Scalar::Int(0)));
    graph.full(dtype, &shape, value)
}
