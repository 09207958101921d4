//! A strided view as slices, reversals, a transpose and repeats.

use corten_ir::{DType, Result, Strided, Tensor, Value, ensure};

use super::program::{Code, Id, Setting, ints};
use super::{Exporter, HIGHEST_RANK};

/// An axis of the view, longer than one, and the axis of the source that it walks along.
struct Walk {
    axis: usize,
    start: usize,
    len: usize,
    source_len: usize,
}

impl Exporter {
    pub fn view(&mut self, source: Value, layout: &Strided) -> Result<Id> {
        let (x, count) = (self.id(source)?, self.shape(source).iter().product());
        let once = Strided { shape: without_repeats(layout), ..layout.clone() };
        let merged = merge_axes(&once);
        let mut picked = match walks(&merged, count) {
            Some((walks, rest)) if walks.len() < HIGHEST_RANK => self.walk(x, &merged, &walks, rest),
            _ => {
                let positions =
                    Tensor::from_fn(DType::I32, &[1, once.count()], |at| (once.position(at) as i64).into())?;
                let (table, positions) = (self.program.reshape(x, &[1, count, 1]), self.program.constant(positions));
                self.gather_rows(table, positions)?
            }
        };
        // Repeating one axis at a time keeps the rank low.
        let (all, mut outer) = (merge_axes(layout), 1);
        for (&size, &stride) in all.shape.iter().zip(&all.strides) {
            if stride == 0 {
                let inner = self.program[picked].shape.iter().product::<usize>() / outer;
                let inputs = [self.program.reshape(picked, &[outer, 1, inner]), self.program.sizes(&[1, size, 1])];
                picked = self.program.run(Code::Tile, &[], &inputs, &[outer, size, inner]);
            }
            outer *= size;
        }
        Ok(self.program.reshape(picked, &layout.shape))
    }

    /// Inside the walks, the source has an axis of `size`, of which only position `start` is read.
    fn walk(&mut self, mut x: Id, layout: &Strided, walks: &[Walk], [start, size]: [usize; 2]) -> Id {
        let rest = (size > 1).then_some([size, start, 1]);
        let axes = Vec::from_iter(walks.iter().map(|walk| [walk.source_len, walk.start, walk.len]).chain(rest));
        let [whole, starts, part] = [0, 1, 2].map(|column| Vec::from_iter(axes.iter().map(|axis| axis[column])));
        if whole != part {
            let inputs = [self.program.reshape(x, &whole), self.program.sizes(&starts), self.program.sizes(&part)];
            x = self.program.run(Code::Slice, &[], &inputs, &part);
        }
        let shape = Vec::from_iter(walks.iter().map(|walk| walk.len));
        x = self.program.reshape(x, &shape);
        for (position, _) in walks.iter().enumerate().filter(|(_, walk)| layout.strides[walk.axis] < 0) {
            x = self.program.run(Code::Reverse, &[Setting::Int(position as i32)], &[x], &shape);
        }
        let mut order = Vec::from_iter(0..walks.len());
        order.sort_by_key(|&position| walks[position].axis);
        if order.is_sorted() { x } else { self.program.run(Code::Transpose, &[ints(order)], &[x], &layout.shape) }
    }

    /// The rows of `table [1, rows, width]` that `positions [1, count]` name.
    pub fn gather_rows(&mut self, table: Id, positions: Id) -> Result<Id> {
        ensure!(self.program[table].dtype != DType::Bool, Unsupported, "gathering booleans");
        let shape = [1, self.program[positions].shape[1], self.program[table].shape[2]];
        Ok(self.program.run(Code::Gather, &[], &[table, positions], &shape))
    }
}

/// The view's shape with one position of each axis that only repeats.
pub fn without_repeats(layout: &Strided) -> Vec<usize> {
    layout.shape.iter().zip(&layout.strides).map(|(&size, &stride)| if stride == 0 { 1 } else { size }).collect()
}

fn merge_axes(layout: &Strided) -> Strided {
    let mut merged = Strided { offset: layout.offset, ..Strided::default() };
    for (&size, &stride) in layout.shape.iter().zip(&layout.strides).filter(|&(&size, _)| size > 1) {
        match merged.shape.last_mut().zip(merged.strides.last_mut()) {
            Some((outer, step)) if *step == stride * size as isize => (*outer, *step) = (*outer * size, stride),
            _ => {
                merged.shape.push(size);
                merged.strides.push(stride);
            }
        }
    }
    merged
}

/// Divides a source of `count` elements into axes along which the view walks, if its strides nest.
fn walks(layout: &Strided, count: usize) -> Option<(Vec<Walk>, [usize; 2])> {
    let ends = layout.shape.iter().zip(&layout.strides).map(|(&size, &stride)| (size as isize - 1) * stride.min(0));
    let first = (layout.offset + ends.sum::<isize>()) as usize;
    let mut axes = Vec::from_iter(0..layout.shape.len());
    axes.sort_by_key(|&axis| -layout.strides[axis].abs());
    let (mut span, mut walks) = (count, Vec::new());
    for axis in axes {
        let (stride, len) = (layout.strides[axis].unsigned_abs(), layout.shape[axis]);
        let walk = Walk { axis, start: first % span / stride, len, source_len: span / stride };
        if !span.is_multiple_of(stride) || walk.start + len > walk.source_len {
            return None;
        }
        walks.push(walk);
        span = stride;
    }
    Some((walks, [first % span, span]))
}
