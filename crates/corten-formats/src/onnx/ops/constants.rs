//! Tensors made from attributes and sizes.

use corten_ir::{DType, Dim, Graph, Math, Op, Result, Scalar, Tensor, Term, Unary, Value, bail, ensure};

use super::Call;
use crate::layers::indexing::coordinates;
use crate::layers::searching::read_size;
use crate::layers::shapes::{flat, pick, sizes};

operators! {
    "Constant" => constant,
    "ConstantOfShape" => constant_of_shape,
    "EyeLike" => eye_like,
    "OneHot" => one_hot,
    "Range" => range,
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
    let given = op.tensor("value").and_then(|value| Some((value.dtype(), value.scalars().next()?)));
    let (dtype, value) = given.unwrap_or((DType::F32, Scalar::Int(0)));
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
    graph.compute(classes.equals(indices.below(0).pick(indices + depth, indices)).pick(on, off))
}

/// A scalar that is a whole number by its making, as `int64`. Exporters count in floats that they cast from sizes.
fn whole(graph: &mut Graph, x: Value) -> Result<Option<Value>> {
    let source = match &graph[x].op {
        Op::Map(expr) if matches!(expr.terms(), [(Term::Input(_), _), (Term::Cast(_), _)]) => graph[x].inputs[0],
        _ => x,
    };
    let is_whole =
        |x: Value| !graph.dtype(x).is_float() || graph.as_scalar(x).is_some_and(|x| x.float().fract() == 0.0);
    [x, source].into_iter().find(|&x| is_whole(x)).map(|x| graph.cast(x, DType::I64)).transpose()
}

fn range(graph: &mut Graph, op: &Call) -> Result<Value> {
    let [start, limit, step] = op.inputs()?;
    let (dtype, wide) = (graph.dtype(start), graph.dtype(start).accumulator());
    let len = if let (Some(start), Some(limit), Some(step)) =
        (whole(graph, start)?, whole(graph, limit)?, whole(graph, step)?)
    {
        let step = read_size(graph, step).map(|step| graph.guards.pin(&step))?;
        ensure!(step != 0, Model, "its step is zero");
        let distance = graph.compute(limit - start).and_then(|distance| read_size(graph, distance))?;
        (distance * step.signum()).ceil_div(step.saturating_abs())
    } else {
        let steps = ((limit.to(wide) - start.to(wide)) / step.to(wide)).apply(Unary::Ceil);
        graph.compute(steps.to(DType::I64)).and_then(|steps| read_size(graph, steps))?
    };
    let steps = graph.iota(graph.guards.max(len, Dim::ZERO))?;
    graph.compute((steps.to(wide) * step.to(wide) + start.to(wide)).to(dtype))
}
