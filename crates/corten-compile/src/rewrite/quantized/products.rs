//! Moves convolutions, matrix products and pools from dequantised numbers onto their bytes.

use corten_ir::{DType, Dim, Graph, Math, Op, Reduction, Result, Scalar, Tensor, Type, Value, Window, dims};

use super::stored::{Stored, uncast, varying_along};
use crate::rewrite::windows::absorb_padding;

/// A product of an 8-bit or 16-bit input and 8-bit weights as an [`Op::IntegerProduct`], times their scales.
pub(super) fn multiply(graph: &mut Graph, value: Value) -> Result<Option<Value>> {
    let (is_conv, last) = match &graph[value].op {
        Op::Conv { window, .. } if window.kernel.len() <= 2 => (true, window.kernel.len() + 1),
        Op::MatMul => (false, graph.rank(value) - 1),
        _ => return Ok(None),
    };
    let node = graph[value].clone();
    let (input, weights) = (node.inputs[0], node.inputs[1]);
    let Some(matrix) = varying_along(graph, weights, |axis| is_conv || axis + 1 >= last)? else { return Ok(None) };
    let depth = (graph.count(matrix) / &node.ty.shape[last]).as_fixed();
    if !graph[matrix].is_constant || depth.is_none_or(|depth| depth > Op::DEEPEST_INTEGER_SUM) {
        return Ok(None);
    }
    let (Some(left), Some(right)) = (Stored::of_any_width(graph, input)?, Stored::of(graph, weights)?) else {
        return Ok(None);
    };
    if graph.dtype(left.codes) == DType::I16 && !(is_ungrouped(&node.op) && shorts_fit(graph, left, right, is_conv)?) {
        return Ok(None);
    }
    let one = graph.scalar(node.ty.dtype, 1i64)?;
    let (Some(row_scales), Some(column_scales), Some(_), Some(_)) = (
        varying_along(graph, left.scales.unwrap_or(one), |axis| if is_conv { axis == 0 } else { axis < last })?,
        varying_along(graph, right.scales.unwrap_or(one), |axis| axis == last)?,
        varying_along(graph, left.zero_points, |axis| !is_conv && axis < last)?,
        varying_along(graph, right.zero_points, |axis| axis == last)?,
    ) else {
        return Ok(None);
    };
    let (left, op) = without_padding(graph, left, node.op)?;
    let (left, op) = one_filter_each(graph, left, op, &node.ty.shape[last])?;
    let operands = [left.codes, right.codes, left.zero_points, right.zero_points];
    let sums = graph.add(Op::IntegerProduct(Box::new(op)), &operands, node.ty)?;
    graph.compute(sums * column_scales * row_scales).map(Some)
}

pub(super) fn is_ungrouped(op: &Op) -> bool {
    matches!(op, Op::MatMul | Op::Conv { groups: 1, .. })
}

/// Whether no sum of 16-bit activations times these weights can overflow `int32`.
fn shorts_fit(graph: &mut Graph, left: Stored, right: Stored, is_conv: bool) -> Result<bool> {
    let is_centered = |stored: Stored| graph.as_scalar(stored.zero_points) == Some(Scalar::Int(0));
    if !is_centered(left) || !is_centered(right) || graph.dtype(right.codes) != DType::I8 {
        return Ok(false);
    }
    let rank = graph.rank(right.codes);
    let Some(matrix) = varying_along(graph, right.codes, |axis| is_conv || axis + 2 >= rank)? else { return Ok(false) };
    let codes = graph.fold(matrix)?;
    let mut reach = vec![0; codes.shape()[rank - 1]];
    for row in codes.bytes().chunks(reach.len()) {
        reach.iter_mut().zip(row).for_each(|(reach, code)| *reach += u32::from(code.cast_signed().unsigned_abs()));
    }
    Ok(reach.iter().all(|&reach| reach < 1 << 16))
}

/// Moves a border of zero points around a convolution's image into its window.
fn without_padding(graph: &mut Graph, image: Stored, mut op: Op) -> Result<(Stored, Op)> {
    let (Op::Conv { window, .. }, Some(fill)) = (&mut op, graph.as_scalar(image.zero_points)) else {
        return Ok((image, op));
    };
    let Some(codes) = absorb_padding(graph, image.codes, fill, window) else { return Ok((image, op)) };
    Ok((Stored { codes, zero_points: graph.full_like(graph.dtype(codes), codes, fill)?, scales: None }, op))
}

/// Repeats the channels of a convolution that has several filters for each, which makes it depthwise.
fn one_filter_each(graph: &mut Graph, image: Stored, mut op: Op, filters: &Dim) -> Result<(Stored, Op)> {
    let mut shape = graph.shape(image.codes).to_vec();
    let last = shape.len() - 1;
    let (Op::Conv { groups, .. }, Some(count)) = (&mut op, filters.as_fixed()) else { return Ok((image, op)) };
    if *groups == 1 || !shape[last].is(*groups as i64) || shape[last] == *filters {
        return Ok((image, op));
    }
    let spread = [&shape[..], &[filters / *groups]].concat();
    (shape[last], *groups) = (filters.clone(), count as usize);
    let mut repeat = |x: Value| {
        let repeated = graph.unsqueeze(x, last + 1).and_then(|x| graph.broadcast(x, &spread))?;
        graph.reshape(repeated, &shape)
    };
    Ok((Stored { codes: repeat(image.codes)?, zero_points: repeat(image.zero_points)?, scales: None }, op))
}

/// Integer sums that are only wanted as `float32`, computed as such.
pub(super) fn real_sums(graph: &mut Graph, value: Value) -> Result<Option<Value>> {
    let is_real = |&sums: &Value| (graph.dtype(sums), graph.dtype(value)) == (DType::I32, DType::F32);
    let Some((root, layout)) = uncast(graph, value).filter(is_real).map(|sums| graph.viewed(sums)) else {
        return Ok(None);
    };
    let mut node = graph[root].clone();
    match node.op {
        Op::IntegerProduct(_) => {}
        Op::MatMul | Op::Conv { .. } => {
            for input in &mut node.inputs {
                let Some(stored) = Stored::of(graph, *input)? else { return Ok(None) };
                *input = stored.steps(graph)?;
            }
        }
        _ => return Ok(None),
    }
    let real = graph.add(node.op, &node.inputs, Type::new(DType::F32, node.ty.shape))?;
    graph.view(real, layout).map(Some)
}

/// A maximum is that of the codes, and a sum is a depthwise convolution with ones.
pub(super) fn pool(graph: &mut Graph, value: Value) -> Result<Option<Value>> {
    let Op::Pool { reduction, window } = &graph[value].op else { return Ok(None) };
    let (reduction, window, node) = (*reduction, window.clone(), graph[value].clone());
    let found =
        Stored::uniform(graph, node.inputs[0])?.filter(|_| node.ty.dtype == DType::F32 && window.kernel.len() <= 2);
    let Some((codes, zero_point, scale)) = found else { return Ok(None) };
    let taps: Dim = window.kernel.iter().copied().product();
    let pooled = match (reduction, node.ty.shape[window.kernel.len() + 1].as_fixed()) {
        (Reduction::Max, _) => graph.pool(reduction, codes, window)?.to(DType::F32) - zero_point,
        (_, Some(channels)) if graph.guards.less(taps, 256) => {
            sum_windows(graph, codes, zero_point, window, channels as usize, node.ty)?.into()
        }
        _ => return Ok(None),
    };
    graph.compute(pooled * scale).map(Some)
}

/// A mean is that of the codes, which a kernel can then read as they are.
pub(super) fn mean(graph: &mut Graph, value: Value) -> Result<Option<Value>> {
    let Op::Reduce { reduction: Reduction::Mean, axes } = &graph[value].op else { return Ok(None) };
    let axes = axes.clone();
    let found = Stored::uniform(graph, graph[value].inputs[0])?.filter(|_| graph.dtype(value) == DType::F32);
    let Some((codes, zero_point, scale)) = found else { return Ok(None) };
    let means = graph.cast(codes, DType::F32).and_then(|wide| graph.reduce(Reduction::Mean, wide, &axes))?;
    graph.compute((means - zero_point) * scale).map(Some)
}

fn sum_windows(
    graph: &mut Graph,
    codes: Value,
    zero_point: Scalar,
    window: Window,
    groups: usize,
    ty: Type,
) -> Result<Value> {
    let shape = [&window.kernel[..], &[1, groups]].concat();
    let ones = graph.constant(Tensor::new(&shape, vec![1i8; shape.iter().product()])?);
    let zero_points = graph.full_like(graph.dtype(codes), codes, zero_point)?;
    let zeros = graph.full(DType::I8, &dims(&shape), 0i64)?;
    graph.add(Op::IntegerProduct(Box::new(Op::Conv { window, groups })), &[codes, ones, zero_points, zeros], ty)
}
