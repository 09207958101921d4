//! Matmul, and convolution as a matmul whose left operand is a view of overlapping windows.

mod band;
mod border;
mod kernel;
mod tasks;

use std::ops::Range;

use corten_ir::{Dim, Layout, Result, Value, Window};

use self::border::Border;
pub(crate) use self::border::pads_itself;
use self::kernel::Product;
use super::epilogue::Epilogue;
use super::fits::with_adjacent_columns;
use super::pack::Packed;
use crate::lowering::Lowering;
use crate::program::Operand;
use crate::simd::Simd;

/// Some axes of a layout, without its offset.
fn part(layout: &Layout, axes: Range<usize>) -> Layout {
    Layout::new(layout.shape[axes.clone()].to_vec(), layout.strides[axes].to_vec(), Dim::ZERO)
}

fn join(parts: &[&Layout], offset: &Dim) -> Layout {
    let (shape, strides) =
        parts.iter().flat_map(|part| part.shape.iter().cloned().zip(part.strides.iter().cloned())).unzip();
    Layout::new(shape, strides, offset.clone())
}

fn axis(size: impl Into<Dim>, stride: impl Into<Dim>) -> Layout {
    Layout::new(vec![size.into()], vec![stride.into()], Dim::ZERO)
}

/// The operands of a product, by the part that their axes play.
struct Factors {
    left: Operand,
    left_groups: Layout,
    rows: Layout,
    left_depth: Layout,
    /// For windows that hang over the edge of `left`: which taps do, and where the first window starts.
    border: Option<(Border, Dim)>,
    /// The node whose elements the right operand's axes address.
    right: Value,
    right_offset: Dim,
    right_groups: Layout,
    right_depth: Layout,
    columns: Layout,
}

pub(super) fn lower_matmul<S: Simd>(lowering: &mut Lowering<S>, value: Value, epilogue: Option<Value>) -> Result<()> {
    let graph = lowering.graph;
    let left = lowering.operand_fitting(graph[value].inputs[0], with_adjacent_columns)?;
    let (right, layout) = graph.viewed(graph[value].inputs[1]);
    let rank = layout.rank();
    // Leading axes over which the right operand only repeats are just more rows.
    let groups = layout.strides[..rank - 2].iter().rposition(|stride| !stride.is(0)).map_or(0, |last| last + 1);
    let factors = Factors {
        left_groups: part(&left.layout, 0..groups),
        rows: part(&left.layout, groups..rank - 1),
        left_depth: part(&left.layout, rank - 1..rank),
        border: None,
        left,
        right,
        right_groups: part(&layout, 0..groups),
        right_depth: part(&layout, rank - 2..rank - 1),
        columns: part(&layout, rank - 1..rank),
        right_offset: layout.offset,
    };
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
    let ((right, layout), shape) = (graph.viewed(graph[value].inputs[1]), graph.shape(value));
    let last = shape.len() - 1;
    let (depth, filters) = (&layout.shape[last - 1], &shape[last] / groups);
    let spaced = |by: &[usize]| left.layout.strides[1..last].iter().zip(by).map(|(stride, &by)| stride * by).collect();
    let pixels = Layout::new(shape[1..last].to_vec(), spaced(&window.strides), Dim::ZERO);
    let taps = Layout::new(corten_ir::dims(&window.kernel), spaced(&window.dilations), Dim::ZERO);
    let overhang: Dim =
        window.before.iter().zip(&left.layout.strides[1..]).map(|(before, stride)| before * stride).sum();
    let factors = Factors {
        border: window.is_padded().then(|| (Border::new(window), &left.layout.offset - overhang)),
        left_groups: axis(groups, depth),
        rows: join(&[&part(&left.layout, 0..1), &pixels], &Dim::ZERO),
        left_depth: join(&[&taps, &axis(depth, 1)], &Dim::ZERO),
        left,
        right,
        right_groups: axis(groups, &filters * &layout.strides[last]),
        right_depth: part(&layout, 0..last),
        columns: axis(&filters, &layout.strides[last]),
        right_offset: layout.offset,
    };
    let split = [shape[..last].iter().product(), groups.into(), filters];
    let name = format!("conv {:?}", window.kernel);
    emit(lowering, &name, value, factors, epilogue, |layout| {
        Some(layout.reshape(&split, &graph.guards)?.permute(&[1, 0, 2]))
    })
}

fn emit<S: Simd>(
    lowering: &mut Lowering<S>,
    name: &str,
    value: Value,
    factors: Factors,
    epilogue: Option<Value>,
    arrange: impl Fn(&Layout) -> Option<Layout>,
) -> Result<()> {
    let Factors { left, left_groups, mut rows, left_depth: mut depth, border, right, right_groups, .. } = factors;
    let (border, first) = border.unzip();
    // A border is found from the axes as they are.
    if border.is_none() {
        rows = rows.coalesce();
        depth = Some(depth.coalesce()).filter(|depth| depth.rank() > 0).unwrap_or_else(|| axis(1, 0));
    }
    let layout = join(&[&left_groups, &rows, &depth], first.as_ref().unwrap_or(&left.layout.offset));
    let mut operands = vec![Operand { store: left.store, layout }];
    operands.extend(border.is_some().then_some(left));

    let layout = join(&[&right_groups, &factors.right_depth.coalesce(), &factors.columns], &factors.right_offset);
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
