//! Plain loops that define what each primitive means. They fold constants and are what every backend is tested against.
//!
//! Sums are kept in `f64` or `i128` and rounded once, when stored.

mod elementwise;
mod layers;
mod movement;
mod series;
mod windows;

pub use elementwise::{binary, evaluate_expr, unary};
pub use movement::{padded_source, resolve_index, view};
pub use series::suppress_group;

use alloc::vec::Vec;

use crate::{DType, Node, Op, Result, Scalar, Tensor, evaluate_shape, fallible, host, limits};

fn floats(x: &Tensor) -> Result<Vec<f64>> {
    fallible::collect(x.scalars().map(Scalar::float))
}

/// Computes `node` on `inputs` in the call that has these `symbols`.
pub fn evaluate(node: &Node, inputs: &[Tensor], symbols: &[i64]) -> Result<Tensor> {
    let (dtype, shape) = (node.ty.dtype, &evaluate_shape(&node.ty.shape, symbols));
    limits::check_shape(shape.iter().copied())?;
    let result = match &node.op {
        Op::Input(_) => Ok(inputs[0].clone()),
        Op::Constant(tensor) => tensor.memory().check_unchanged().map(|()| tensor.clone()),
        Op::Sizes(sizes) => Tensor::from_fn(dtype, shape, |index| sizes[index].evaluate(symbols).into()),
        Op::Iota => Tensor::from_fn(dtype, shape, |index| Scalar::Int(index as i128)),
        Op::View(layout) => view(&inputs[0], &layout.coalesce().evaluate(symbols))?.reinterpret(dtype, shape),
        Op::Map(expr) => elementwise::map(expr, inputs, shape),
        Op::Reinterpret => inputs[0].reinterpret(dtype, shape),
        Op::Concat { axis } => movement::concat(inputs, *axis, shape),
        Op::Pad { before, mode } => movement::pad(&inputs[0], &evaluate_shape(before, symbols), *mode, shape),
        Op::Gather { axis } => movement::gather(&inputs[0], &inputs[1], *axis, shape),
        Op::Scatter { combine } => movement::scatter(&inputs[0], &inputs[1], &inputs[2], *combine),
        Op::Reduce { reduction, axes } => layers::reduce(*reduction, &inputs[0], axes, shape),
        Op::MatMul => layers::matmul(&inputs[0], &inputs[1], shape),
        Op::Conv { window, groups } => windows::conv(&inputs[0], &inputs[1], window, *groups, shape, symbols),
        Op::IntegerProduct(product) => {
            let wide = |number: usize| {
                let (codes, zero_points) = (&inputs[number], &inputs[number + 2]);
                let centered = |index| Scalar::Int(codes.get(index).int() - zero_points.get(index).int());
                Tensor::from_fn(DType::I32, codes.shape(), centered)
            };
            let sums = evaluate(&Node { op: Op::clone(product), ..node.clone() }, &[wide(0)?, wide(1)?], symbols)?;
            Tensor::from_fn(dtype, shape, |index| sums.get(index))
        }
        Op::Pool { reduction, window } => windows::pool(*reduction, &inputs[0], window, shape, symbols),
        Op::Norm { centered, epsilon } => layers::norm(&inputs[0], *centered, epsilon.0),
        Op::Softmax => layers::softmax(&inputs[0]),
        Op::Attention { scale, nan_is_zero } => layers::attention(inputs, scale.0, *nan_is_zero, shape),
        Op::Resize { axes } => series::resize(&inputs[0], axes, shape),
        Op::Accumulate { combine, axis } => series::accumulate(*combine, &inputs[0], *axis),
        Op::Rank { largest } => series::rank(&inputs[0], *largest, shape),
        Op::Recurrent { cell } => series::recurrent(cell, inputs, shape),
        Op::Suppress => series::suppress(inputs, shape),
        Op::Unpack { bits } => series::unpack(*bits, [&inputs[0], &inputs[1], &inputs[2]], shape),
    };
    host::stopped()?;
    result
}
