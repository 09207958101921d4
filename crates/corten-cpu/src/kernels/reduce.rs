//! Reductions over adjacent axes.

use corten_compile::unreshaped;
use corten_ir::{Binary, DType, Dim, Graph, Layout, Op, Reduction, Result, Term, Value, around};

use super::fits::{contiguous_as, with_adjacent_columns};
use super::rows::{across_lanes, fold};
use super::{Frame, Kernel};
use crate::axes::{Split, chunks};
use crate::lowering::Lowering;
use crate::ptr::{Ptr, Rows};
use crate::simd::{Simd, Vector};

/// A long axis is reduced in this many parts first, which threads can share and which keeps rounding errors small.
const PARTS: usize = 8;
const SHORTEST_PART: usize = 16;

pub(super) fn lower<S: Simd>(
    lowering: &mut Lowering<S>,
    value: Value,
    reduction: Reduction,
    axes: &[usize],
) -> Result<()> {
    let (simd, graph) = (lowering.simd, lowering.graph);
    let (input, [outer, len, inner]) = (graph[value].inputs[0], planes(graph, value, axes));
    let fit = |layout: &Layout| fitted(graph, layout, [&outer, &len, &inner]);
    let mut sources = Vec::new();
    for source in summands(lowering, unreshaped(graph, input)).map_or(vec![input], Vec::from) {
        sources.push(lowering.operand_fitting(source, fit)?);
    }
    if !inner.is(1) && !graph.guards.less(&len, PARTS * SHORTEST_PART) {
        let partial = lowering.temporary(DType::F32, &[outer.clone(), PARTS.into(), inner.clone()]);
        sources.insert(0, partial.clone());
        lowering.emit(Some(value), sources, Reduce { simd, reduction, divisor: Dim::ONE });
        sources = vec![partial];
    }
    let result = lowering.target(value, contiguous_as(&[outer, Dim::ONE, inner]));
    let divisor = if reduction == Reduction::Mean { len } else { Dim::ONE };
    sources.insert(0, result);
    lowering.emit(Some(value), sources, Reduce { simd, reduction, divisor });
    Ok(())
}

/// A reduction's input as `[outer, len, inner]`.
fn planes(graph: &Graph, reduced: Value, axes: &[usize]) -> [Dim; 3] {
    around(graph.shape(graph[reduced].inputs[0]), axes[0]..=axes[axes.len() - 1])
}

fn fitted(graph: &Graph, layout: &Layout, shape @ [.., inner]: [&Dim; 3]) -> Option<Layout> {
    let layout = layout.reshape(&shape.map(Dim::clone), &graph.guards)?;
    with_adjacent_columns(&if inner.is(1) { layout.permute(&[0, 2, 1]) } else { layout.clone() }).map(|_| layout)
}

/// The two operands of `map`, if its only user sums it and can compute it on the way.
///
/// That is their product if the sums run along rows, or `(x - center)²` down columns that each have one center.
pub(super) fn summands<S: Simd>(lowering: &Lowering<S>, map: Value) -> Option<[Value; 2]> {
    let (graph, mut user) = (lowering.graph, lowering.uses.only_user(map)?);
    if matches!(graph[user].op, Op::View(_)) && unreshaped(graph, user) == map {
        user = lowering.uses.only_user(user)?;
    }
    let (Op::Map(expr), Op::Reduce { reduction: Reduction::Sum | Reduction::Mean, axes }, &[a, b]) =
        (&graph[map].op, &graph[user].op, &graph[map].inputs[..])
    else {
        return None;
    };
    let (shape, terms) = (planes(graph, user, axes), Vec::from_iter(expr.terms().iter().map(|&(term, _)| term)));
    let layout = |input: Value| fitted(graph, &graph.viewed(input).1, shape.each_ref());
    let is_fused = match terms[..] {
        _ if graph[map].is_constant || expr.terms().iter().any(|&(_, dtype)| dtype != DType::F32) => false,
        [Term::Input(0), Term::Input(1), Term::Binary(Binary::Mul, 0, 1)] => {
            shape[2].is(1) && layout(a).is_some() && layout(b).is_some()
        }
        [Term::Input(0), Term::Input(1), Term::Binary(Binary::Sub, 0, 1), Term::Binary(Binary::Mul, 2, 2)] => {
            !shape[2].is(1) && layout(b)?.strides[1].is(0)
        }
        _ => false,
    };
    is_fused.then_some([a, b])
}

/// Operands: the result `[outer, parts, inner]` and the input `[outer, len, inner]`, or two [`summands`] of that shape.
struct Reduce<S> {
    simd: S,
    reduction: Reduction,
    divisor: Dim,
}

impl<S: Simd> Kernel for Reduce<S> {
    fn describe(&self) -> String {
        format!("reduce {:?}", self.reduction).to_lowercase()
    }

    unsafe fn run(&self, frame: &Frame) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.reduction {
                Reduction::Sum | Reduction::Mean => self.run_with(frame, std::ops::Add::add),
                Reduction::Product => self.run_with(frame, std::ops::Mul::mul),
                Reduction::Min => self.run_with(frame, S::V::min_or_nan),
                Reduction::Max => self.run_with(frame, S::V::max_or_nan),
            }
        }
        Ok(())
    }
}

impl<S: Simd> Reduce<S> {
    unsafe fn run_with(&self, frame: &Frame, combine: impl Fn(S::V, S::V) -> S::V + Copy + Sync) {
        let ([outer, parts, inner], [_, len, _], [per_plane, per_row]) =
            (frame.shape(0), frame.shape(1), frame.strides(1));
        let (simd, start) = (self.simd, self.reduction.identity(DType::F32).float() as f32);
        let divisor = self.divisor.evaluate(frame.symbols) as f32;
        let along_rows = inner == 1 && per_row == 1;
        let (rows, planes) =
            (Split::new(len, 1, parts), Split::at_most(outer * parts, 1, 4096 * parts / (len * inner)));
        let columns = Split::at_most(
            inner,
            4 * S::LANES,
            if planes.parts > 1 { inner.next_multiple_of(4 * S::LANES) } else { 256 },
        );
        frame.team.share(planes.parts * columns.parts, frame.layouts[1].count() / S::LANES * 2, &|tasks| {
            for (planes, columns) in
                tasks.map(|task| (planes.part(task / columns.parts), columns.part(task % columns.parts)))
            {
                simd.enter(
                    #[inline(always)]
                    || {
                        for plane in planes {
                            let (rows, to) = (rows.part(plane % parts), frame.first::<f32>(0).add(plane * inner));
                            let from = frame.rows(1).from(rows.start, 0);
                            let from = Rows { start: from.start.offset((plane / parts) as isize * per_plane), ..from };
                            // SAFETY: the caller's promise; each task has its own part of the result.
                            unsafe {
                                let other = (frame.layouts.len() > 2).then(|| {
                                    frame.first::<f32>(2).offset((plane / parts) as isize * frame.layouts[2].strides[0])
                                });
                                if along_rows {
                                    let total = along_row(simd, (from.start, rows.len()), other, start, combine);
                                    to.write(total / divisor);
                                    continue;
                                }
                                for block in chunks(columns.clone(), 4 * S::LANES) {
                                    let (from, to) = (from.from(0, block.start), to.add(block.start));
                                    let centers = other.map(|centers| centers.add(block.start));
                                    let size = (rows.len(), block.len());
                                    down_columns(simd, (from, centers), size, (start, divisor), combine, to);
                                }
                            }
                        }
                    },
                );
            }
        });
    }
}

/// Reduces a row, or its products with `factors`.
#[inline(always)]
unsafe fn along_row<S: Simd>(
    simd: S,
    row: (Ptr<f32>, usize),
    factors: Option<Ptr<f32>>,
    start: f32,
    combine: impl Fn(S::V, S::V) -> S::V + Copy,
) -> f32 {
    // SAFETY: the caller's promise that both may be read.
    let vector = unsafe {
        match factors {
            Some(factors) => fold(
                simd,
                row,
                start,
                #[inline(always)]
                |at, lanes, x| x * simd.load_first(factors.add(at), lanes),
                combine,
            ),
            None => fold(
                simd,
                row,
                start,
                #[inline(always)]
                |_, _, x| x,
                combine,
            ),
        }
    };
    across_lanes::<S>(vector, combine).to_array()[0]
}

/// Reduces the rows of a block that is at most four vectors wide.
#[inline(always)]
unsafe fn down_columns<S: Simd>(
    simd: S,
    (from, centers): (Rows, Option<Ptr<f32>>),
    (rows, columns): (usize, usize),
    (start, divisor): (f32, f32),
    combine: impl Fn(S::V, S::V) -> S::V,
    to: Ptr<f32>,
) {
    let mut totals = [simd.splat(start); 4];
    let lanes = |vector: usize| (columns - vector * S::LANES).min(S::LANES);
    // SAFETY: the caller's promise.
    unsafe {
        for row in 0..rows {
            for (vector, total) in totals.iter_mut().enumerate() {
                if vector * S::LANES < columns {
                    let mut x = simd.load_first(from.at(row, vector * S::LANES), lanes(vector));
                    if let Some(centers) = centers {
                        x = x - simd.load_first(centers.add(vector * S::LANES), lanes(vector));
                        x = x * x;
                    }
                    *total = combine(x, *total);
                }
            }
        }
        for (vector, &total) in totals.iter().enumerate().take(columns.div_ceil(S::LANES)) {
            (total / simd.splat(divisor)).store_first(to.add(vector * S::LANES), lanes(vector));
        }
    }
}
