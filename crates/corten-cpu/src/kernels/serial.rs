//! Primitives in which each element waits for the one before: running totals, ranking, scattering and suppression,
//! and also reductions of integers. They are plain loops, compiled for each of the common types.

use std::hint::select_unpredictable;
use std::marker::PhantomData;

use corten_ir::reference::{resolve_index, suppress_group};
use corten_ir::{Binary, DType, Dim, Graph, Op, Reduction, Result, Value, around};

use super::fits::contiguous_as;
use super::{Frame, Kernel, copy};
use crate::axes::Split;
use crate::lowering::Lowering;
use crate::ptr::Ptr;
use crate::simd::Simd;

trait Number: Copy + PartialOrd + Send + Sync + 'static {
    fn add(self, other: Self) -> Self;

    fn multiply(self, other: Self) -> Self;

    /// An integer that sorts as the number does. NaN is above every number.
    fn key(self) -> i64;

    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }

    #[inline(always)]
    fn join(self, op: Binary, other: Self) -> Self {
        match op {
            Binary::Add => self.add(other),
            Binary::Mul => self.multiply(other),
            Binary::Min if other < self || other.is_nan() => other,
            Binary::Max if other > self || other.is_nan() => other,
            _ => self,
        }
    }
}

macro_rules! numbers {
    ($($number:ty: $add:expr, $multiply:expr, $key:expr;)+) => {$(
        impl Number for $number {
            fn add(self, other: Self) -> Self {
                $add(self, other)
            }

            fn multiply(self, other: Self) -> Self {
                $multiply(self, other)
            }

            fn key(self) -> i64 {
                $key(self)
            }
        }
    )+};
}

numbers! {
    f32: std::ops::Add::add, std::ops::Mul::mul, float_key;
    i64: i64::wrapping_add, i64::wrapping_mul, i64::from;
    i32: i32::wrapping_add, i32::wrapping_mul, i64::from;
    u8: u8::wrapping_add, u8::wrapping_mul, i64::from;
}

#[inline(always)]
fn float_key(number: f32) -> i64 {
    // With no branch, which the signs of scores would defeat.
    let (size, sign) = (i64::from(number.abs().to_bits()), i64::from(number.to_bits() as i32 >> 31));
    if number.is_nan() { i64::MAX } else { (size ^ sign) - sign }
}

pub(super) fn supports(graph: &Graph, value: Value) -> bool {
    let dtype = graph.dtype(graph[value].inputs[0]);
    let combine = match graph[value].op {
        Op::Suppress => return dtype == DType::F32,
        Op::Reduce { reduction: Reduction::Mean, .. } => return false,
        Op::Reduce { reduction, .. } => Some(reduction.combine()),
        Op::Accumulate { combine, .. } => Some(combine),
        Op::Scatter { combine } => combine,
        _ => None,
    };
    let is_number = matches!(dtype, DType::F32 | DType::I64 | DType::I32 | DType::U8);
    match combine {
        None | Some(Binary::Min | Binary::Max) => is_number || dtype == DType::Bool,
        Some(op) => is_number && matches!(op, Binary::Add | Binary::Mul),
    }
}

pub(super) fn lower<S: Simd>(lowering: &mut Lowering<S>, value: Value) -> Result<()> {
    match lowering.graph.dtype(lowering.graph[value].inputs[0]) {
        DType::F32 => lower_as::<S, f32>(lowering, value),
        DType::I64 => lower_as::<S, i64>(lowering, value),
        DType::I32 => lower_as::<S, i32>(lowering, value),
        _ => lower_as::<S, u8>(lowering, value),
    }
}

fn lower_as<S: Simd, T: Number>(lowering: &mut Lowering<S>, value: Value) -> Result<()> {
    let graph = lowering.graph;
    let node = &graph[value];
    let (job, axes) = match node.op {
        Op::Reduce { reduction, ref axes } => (Job::Fold(reduction.combine()), axes[0]..axes[axes.len() - 1] + 1),
        Op::Accumulate { combine, axis } => (Job::Fold(combine), axis..axis + 1),
        Op::Scatter { combine } => (Job::Scatter(combine), 0..1),
        Op::Rank { largest } => (Job::Rank { largest }, graph.rank(value) - 1..graph.rank(value)),
        _ => (Job::Suppress, 2..3),
    };
    // Every operand as `[outer, len, inner]`.
    let planes = |value: Value| {
        let shape = graph.shape(value);
        let Some(inner) = shape.get(axes.end..) else { return [Dim::ONE; 3] };
        around(
            &[&shape[..axes.start], &[shape[axes.clone()].iter().product()], inner].concat(),
            axes.start..=axes.start,
        )
    };
    let inputs = node.inputs.iter().map(|&input| lowering.operand_fitting(input, contiguous_as(&planes(input))));
    let mut operands = inputs.collect::<Result<Vec<_>>>()?;
    operands.insert(0, lowering.target(value, contiguous_as(&planes(value))));
    if let Job::Scatter(_) = job {
        copy(lowering, operands.remove(1), operands[0].clone());
    }
    lowering.emit(Some(value), operands, Serial::<T> { job, name: node.op.name(), number: PhantomData });
    Ok(())
}

#[derive(Clone, Copy)]
enum Job {
    /// The result has a row for each of the input's, or only the last.
    Fold(Binary),
    Rank {
        largest: bool,
    },
    /// The result already holds the data; the other operands are the indices and the updates.
    Scatter(Option<Binary>),
    Suppress,
}

struct Serial<T> {
    job: Job,
    name: &'static str,
    number: PhantomData<T>,
}

/// A copy of an operand's elements from `first` on. The caller's arrays may be unaligned, or change under us.
unsafe fn read<T: Copy>(first: Ptr<T>, len: usize) -> impl Iterator<Item = T> {
    // SAFETY: the caller's promise that they may be read.
    (0..len).map(move |at| unsafe { first.add(at).read() })
}

impl<T: Number> Serial<T> {
    #[inline(always)]
    unsafe fn fold(frame: &Frame, op: Binary) {
        let ([outer, kept, inner], [_, len, _]) = (frame.shape(0), frame.shape(1));
        let down = if kept == 1 { 0 } else { inner };
        for plane in 0..outer {
            let (from, to) =
                (frame.first::<T>(1).add(plane * len * inner), frame.first::<T>(0).add(plane * kept * inner));
            // SAFETY: the caller's promise; these are the plane's elements.
            unsafe {
                to.copy_from(from, inner);
                if inner == 1 {
                    (1..len).fold(from.read(), |total, at| {
                        let total = total.join(op, from.add(at).read());
                        to.add(at * down).write(total);
                        total
                    });
                    continue;
                }
                for row in 1..len {
                    let (before, next, totals) = (to.add((row - 1) * down), from.add(row * inner), to.add(row * down));
                    (0..inner).for_each(|at| totals.add(at).write(before.add(at).read().join(op, next.add(at).read())));
                }
            }
        }
    }

    unsafe fn rank(frame: &Frame, largest: bool) -> Result<()> {
        let ([rows, count, _], [_, len, _]) = (frame.shape(0), frame.shape(1));
        corten_host::afford(len.min(2 * count) * rows.min(frame.team.size()) * size_of::<(i64, usize)>())?;
        let bands = Split::at_most(rows, 1, 4096 / len);
        frame.team.share(bands.parts, rows * len * 4, &|tasks| {
            let mut best: Vec<(i64, usize)> = Vec::new();
            for row in tasks.flat_map(|task| bands.part(task)) {
                // SAFETY: the caller's promise; this is one row of the input.
                let elements = unsafe { read(frame.first::<T>(1).add(row * len), len) };
                let keys = elements.map(|element| element.key() ^ -i64::from(largest)).enumerate();
                if count == 1 {
                    let better =
                        |best: (usize, i64), next: (usize, i64)| select_unpredictable(next.1 < best.1, next, best);
                    // SAFETY: each row of the result belongs to one task.
                    unsafe { frame.first::<i64>(0).add(row).write(keys.fold((0, i64::MAX), better).0 as i64) };
                    continue;
                }
                // Candidates pile up until there are twice too many. Most elements then fail one comparison.
                let mut bar = None;
                best.clear();
                for (position, key) in keys {
                    if bar.is_none_or(|bar| key < bar) {
                        best.push((key, position));
                        if best.len() == 2 * count {
                            bar = Some(best.select_nth_unstable(count - 1).1.0);
                            best.truncate(count);
                        }
                    }
                }
                best.sort_unstable();
                for (at, &(_, position)) in best[..count].iter().enumerate() {
                    // SAFETY: each row of the result belongs to one task.
                    unsafe { frame.first::<i64>(0).add(row * count + at).write(position as i64) };
                }
            }
        });
        Ok(())
    }

    unsafe fn scatter(frame: &Frame, combine: Option<Binary>) -> Result<()> {
        let ([_, rows, inner], [_, count, _]) = (frame.shape(0), frame.shape(2));
        // SAFETY: the caller's promise; each index is checked against the result as it is used.
        unsafe {
            for (update, index) in read(frame.first::<i64>(1), count).enumerate() {
                let to = frame.first::<T>(0).add(resolve_index(index, rows)? * inner);
                for (at, new) in read(frame.first::<T>(2).add(update * inner), inner).enumerate() {
                    to.add(at).write(combine.map_or(new, |op| to.add(at).read().join(op, new)));
                }
            }
        }
        Ok(())
    }
}

unsafe fn suppress(frame: &Frame) {
    let ([groups, most, _], [_, count, _], [all_boxes, ..]) = (frame.shape(0), frame.shape(2), frame.shape::<3>(1));
    // SAFETY: the caller's promise; each group has its own row of the result.
    unsafe {
        let boxes = Vec::from_iter(read(frame.first::<f32>(1).cast::<[f32; 4]>(), all_boxes));
        let (classes, overlap, least) = (groups * count / all_boxes, frame.first(3).read(), frame.first(4).read());
        frame.team.share(groups, groups * count * 8, &|tasks| {
            let mut kept = vec![0; most];
            for group in tasks {
                let scores = Vec::from_iter(read(frame.first::<f32>(2).add(group * count), count));
                suppress_group(&boxes[group / classes * count..][..count], &scores, overlap, least, &mut kept);
                frame.first::<i64>(0).add(group * most).copy_from(Ptr::of(&kept), most);
            }
        });
    }
}

impl<T: Number> Kernel for Serial<T> {
    fn describe(&self) -> String {
        self.name.to_owned()
    }

    unsafe fn run(&self, frame: &Frame) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.job {
                Job::Fold(Binary::Add) => Self::fold(frame, Binary::Add),
                Job::Fold(op) => Self::fold(frame, op),
                Job::Rank { largest } => Self::rank(frame, largest)?,
                Job::Scatter(combine) => Self::scatter(frame, combine)?,
                Job::Suppress => suppress(frame),
            }
        }
        Ok(())
    }
}
