//! Strided addressing: the one form of transpose, slice, broadcast and reshape.

use alloc::vec;
use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use crate::{Dim, Guards, Result, evaluate_shape, limits};

/// Element `index` of a view is element `offset + Σ index[axis] * strides[axis]` of a dense tensor.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Layout {
    pub shape: Vec<Dim>,
    pub strides: Vec<Dim>,
    pub offset: Dim,
}

impl Layout {
    /// Axes of size one get stride zero, so that equal layouts are written alike.
    pub fn new(shape: Vec<Dim>, mut strides: Vec<Dim>, offset: Dim) -> Self {
        shape.iter().zip(&mut strides).filter(|(size, _)| size.is(1)).for_each(|(_, stride)| *stride = Dim::ZERO);
        Self { shape, strides, offset }
    }

    /// Row-major order.
    pub fn dense(shape: &[Dim]) -> Self {
        let mut strides = vec![Dim::ONE; shape.len()];
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = &strides[axis] * &shape[axis];
        }
        Self::new(shape.to_vec(), strides, Dim::ZERO)
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// Whether the elements follow each other without gaps, from any offset.
    pub fn is_contiguous(&self) -> bool {
        let mut axes = self.shape.iter().zip(&self.strides).rev();
        let follows = |run: Dim, (size, stride): (&Dim, &Dim)| {
            if size.is(1) { stride.is(0).then_some(run) } else { (*stride == run).then(|| run * size) }
        };
        axes.try_fold(Dim::ONE, follows).is_some()
    }

    /// Whether `axis` is longer than one and repeats the same elements.
    pub fn repeats(&self, axis: usize) -> bool {
        self.strides[axis].is(0) && !self.shape[axis].is(1)
    }

    pub fn is_broadcast(&self) -> bool {
        (0..self.rank()).any(|axis| self.repeats(axis))
    }

    /// Axis `order[i]` becomes axis `i`.
    pub fn permute(&self, order: &[usize]) -> Self {
        let pick = |dims: &[Dim]| order.iter().map(|&axis| dims[axis].clone()).collect();
        Self { shape: pick(&self.shape), strides: pick(&self.strides), offset: self.offset.clone() }
    }

    /// The same elements in the same order, on as few axes as possible.
    pub fn coalesce(&self) -> Self {
        let (mut shape, mut strides): (Vec<Dim>, Vec<Dim>) = (Vec::new(), Vec::new());
        for (size, stride) in self.shape.iter().zip(&self.strides).filter(|(size, _)| !size.is(1)) {
            match (shape.last_mut(), strides.last_mut()) {
                (Some(outer_size), Some(outer_stride)) if *outer_stride == stride * size => {
                    (*outer_size, *outer_stride) = (&*outer_size * size, stride.clone());
                }
                _ => {
                    shape.push(size.clone());
                    strides.push(stride.clone());
                }
            }
        }
        Self { shape, strides, offset: self.offset.clone() }
    }

    /// The single layout that reads what `outer` would read from a dense copy of this view, if there is one.
    ///
    /// Each of `outer`'s axes must walk along one axis of this view and never carry into the next.
    pub fn compose(&self, outer: &Self, guards: &Guards) -> Option<Self> {
        let inner = self.coalesce();
        if matches!(&inner.strides[..], [stride] if stride.is(1)) {
            return Some(Self::new(outer.shape.clone(), outer.strides.clone(), &outer.offset + &self.offset));
        }
        let units = Self::dense(&inner.shape).strides;
        let (mut offset, mut rest) = (inner.offset.clone(), outer.offset.clone());
        let mut reach = Vec::new();
        for (unit, stride) in units.iter().zip(&inner.strides) {
            let start = &rest / unit;
            rest = rest - &start * unit;
            offset = offset + &start * stride;
            reach.push((start.clone(), start));
        }
        let mut strides = vec![Dim::ZERO; outer.rank()];
        for (axis, stride) in outer.strides.iter().enumerate().filter(|(_, stride)| !stride.is(0)) {
            let (along, step) = units.iter().enumerate().find_map(|(at, unit)| Some((at, stride.exact_div(unit)?)))?;
            let (lowest, highest) = &mut reach[along];
            let end = if guards.less(&step, 0) { lowest } else { highest };
            *end = &*end + &step * (&outer.shape[axis] - 1);
            strides[axis] = step * &inner.strides[along];
        }
        let mut bounded = reach.iter().zip(&inner.shape).skip(1);
        let inside = bounded.all(|((lowest, highest), size)| !guards.less(lowest, 0) && guards.less(highest, size));
        inside.then(|| Self::new(outer.shape.clone(), strides, offset))
    }

    /// The same elements under another shape, if no copy is needed.
    pub fn reshape(&self, shape: &[Dim], guards: &Guards) -> Option<Self> {
        self.compose(&Self::dense(shape), guards)
    }

    pub fn evaluate(&self, symbols: &[i64]) -> Strided {
        Strided {
            shape: evaluate_shape(&self.shape, symbols),
            strides: self.strides.iter().map(|stride| stride.evaluate(symbols) as isize).collect(),
            offset: self.offset.evaluate(symbols) as isize,
        }
    }
}

/// The order of axes that undoes `order`.
pub fn inverse_order(order: &[usize]) -> Vec<usize> {
    let mut inverse = vec![0; order.len()];
    order.iter().enumerate().for_each(|(position, &axis)| inverse[axis] = position);
    inverse
}

/// A [`Layout`] in one call, in elements.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Strided {
    pub shape: Vec<usize>,
    pub strides: Vec<isize>,
    pub offset: isize,
}

impl Strided {
    pub fn dense(shape: &[usize]) -> Self {
        let mut strides = vec![1; shape.len()];
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = strides[axis] * shape[axis] as isize;
        }
        Self { shape: shape.to_vec(), strides, offset: 0 }
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// Fails if the shape is past a limit. A plan's later calls may have any sizes.
    pub fn check(&self) -> Result<()> {
        limits::check_shape(self.shape.iter().copied())
    }

    /// The view's first `rank` axes.
    pub fn leading(&self, rank: usize) -> Self {
        Self { shape: self.shape[..rank].to_vec(), strides: self.strides[..rank].to_vec(), offset: self.offset }
    }

    /// Where the element at row-major position `index` lies.
    #[inline]
    pub fn position(&self, mut index: usize) -> isize {
        let mut position = self.offset;
        for (size, stride) in self.shape.iter().zip(&self.strides).skip(1).rev() {
            position += (index % size) as isize * stride;
            index /= size;
        }
        position + self.strides.first().map_or(0, |stride| index as isize * stride)
    }

    /// Whether every element lies within a tensor of `len` elements. No view with too many elements does.
    pub fn fits(&self, len: usize) -> bool {
        if self.check().is_err() {
            return false;
        }
        let (mut lowest, mut highest) = (self.offset as i128, self.offset as i128);
        for (&size, &stride) in self.shape.iter().zip(&self.strides) {
            *if stride < 0 { &mut lowest } else { &mut highest } += stride as i128 * (size as i128 - 1);
        }
        self.shape.contains(&0) || (lowest >= 0 && highest < len as i128)
    }
}
