//! Matmul, and convolution as a matmul whose left operand is a view of overlapping windows.

mod band;
mod border;
mod factors;
mod kernel;
mod tasks;

use corten_ir::{Dim, Layout, Result, Value, Window};

pub(crate) use self::border::pads_itself;
use self::factors::Factors;
use self::kernel::Product;
use super::epilogue::Epilogue;
use super::fits::with_adjacent_columns;
use super::pack::Packed;
use crate::lowering::Lowering;
use crate::program::Operand;
use crate::simd::Simd;

pub(super) fn lower_matmul<S: Simd>(lowering: &mut Lowering<S>, value: Value, epilogue: Option<Value>) -> Result<()> {
    let graph = lowering.graph;
    let left = lowering.operand_fitting(graph[value].inputs[0], with_adjacent_columns)?;
    let factors = Factors::of_matmul(graph, value, left);
    let shape = [&factors.left_groups, &factors.rows, &factors.columns].map(|axes| axes.shape.iter().product());
    emit(lowering, "matmul", value, factors, epilogue, |layout| layout.reshape(&shape, &graph.guards))
}

pub(super) fn lower_conv<S: Simd>(
    lowering: &mut Lowering<S>,
    value: Value,
    window: &Window,
    groups: usize,
    epilogue: Option<Value>,
) -> Result<()> {
    let graph = lowering.graph;
    let left = lowering.operand_fitting(graph[value].inputs[0], with_adjacent_columns)?;
    let (factors, shape) = (Factors::of_conv(graph, value, left, window, groups), graph.shape(value));
    let split = [shape[..shape.len() - 1].iter().product(), groups.into(), factors.columns.shape[0].clone()];
    let name = format!("conv {:?}", window.kernel);
    emit(lowering, &name, value, factors, epilogue, |layout| {
        Some(layout.reshape(&split, &graph.guards)?.permute(&[1, 0, 2]))
    })
}

fn emit<S: Simd>(
    lowering: &mut Lowering<S>,
    name: &str,
    value: Value,
    mut factors: Factors,
    epilogue: Option<Value>,
    arrange: impl Fn(&Layout) -> Option<Layout>,
) -> Result<()> {
    let mut operands = vec![Operand { store: factors.left.store, layout: factors.left_layout() }];
    let layout = factors.right_layout();
    let Factors { left, left_groups, rows, left_depth: depth, border, right, right_groups, .. } = factors;
    let border = border.map(|(border, _)| border);
    operands.extend(border.is_some().then_some(left));

    let is_fixed =
        layout.shape.iter().chain(&layout.strides).chain([&layout.offset]).all(|size| size.as_fixed().is_some());
    let packed = if lowering.graph[right].is_constant && is_fixed {
        let runs = depth.shape[..depth.rank() - 1].iter().product::<Dim>().as_fixed().unwrap_or(1) as usize;
        let runs = depth.strides[depth.rank() - 1].is(1).then_some(runs);
        Some(Packed::of_constant(lowering, right, &layout, right_groups.rank(), runs)?)
    } else {
        operands.push(Operand { store: lowering.stored(right)?, layout });
        None
    };
    let epilogue = Epilogue::fuse(lowering, value, epilogue, arrange, &mut operands)?;
    let (group_rank, row_rank) = (left_groups.rank(), rows.rank());
    lowering.emit(
        Some(value),
        operands,
        Product { simd: lowering.simd, name: name.to_owned(), group_rank, row_rank, border, packed, epilogue },
    );
    Ok(())
}
