//! Loops that give one element of a result. They read operands through closures and are inlined where they are used,
//! so sizes are constants, bytes are widened as they are read, and wide sums never reach memory.

use crate::{Error, Number, Result};

#[inline(always)]
pub fn fold<T>(count: usize, start: T, mut step: impl FnMut(T, usize) -> T) -> T {
    let mut total = start;
    for at in 0..count {
        total = step(total, at);
    }
    total
}

/// `start` plus the products of `count` pairs.
#[inline(always)]
pub fn dot<T: Number>(count: usize, start: T, a: impl Fn(usize) -> T, b: impl Fn(usize) -> T) -> T {
    fold(
        count,
        start,
        #[inline(always)]
        |sum, at| sum.plus(a(at).times(b(at))),
    )
}

/// A window that slides over images with their channels last. Pairs are of a height and a width.
pub struct Window {
    pub image: [usize; 2],
    pub result: [usize; 2],
    pub kernel: [usize; 2],
    pub strides: [usize; 2],
    pub dilations: [usize; 2],
    pub before: [usize; 2],
}

impl Window {
    /// Folds over the taps of the result's `pixel` that lie inside the image, giving each with the pixel under it.
    #[inline(always)]
    pub fn fold<T>(&self, pixel: usize, start: T, mut step: impl FnMut(T, usize, usize) -> T) -> T {
        let (line, column) = (pixel / self.result[1], pixel % self.result[1]);
        let (batch, row) = (line / self.result[0], line % self.result[0]);
        let mut total = start;
        for down in 0..self.kernel[0] {
            let Some(y) = self.source(0, row, down) else { continue };
            for across in 0..self.kernel[1] {
                let Some(x) = self.source(1, column, across) else { continue };
                total = step(total, down * self.kernel[1] + across, (batch * self.image[0] + y) * self.image[1] + x);
            }
        }
        total
    }

    #[inline(always)]
    fn source(&self, axis: usize, position: usize, tap: usize) -> Option<usize> {
        let source = (position * self.strides[axis] + tap * self.dilations[axis]).wrapping_sub(self.before[axis]);
        (source < self.image[axis]).then_some(source)
    }

    /// Element `index` of a convolution whose weights are `[filters, kernel.., channels / groups]`.
    #[inline(always)]
    pub fn convolve<T: Number>(
        &self,
        [channels, filters, groups]: [usize; 3],
        index: usize,
        image: impl Fn(usize) -> T,
        weights: impl Fn(usize) -> T,
    ) -> T {
        let (filter, depth, taps) = (index % filters, channels / groups, self.kernel[0] * self.kernel[1]);
        let first_channel = filter / (filters / groups) * depth;
        self.fold(
            index / filters,
            T::zeroed(),
            #[inline(always)]
            |sum, tap, pixel| {
                let (from, own) = (pixel * channels + first_channel, (filter * taps + tap) * depth);
                dot(
                    depth,
                    sum,
                    #[inline(always)]
                    |at| image(from + at),
                    #[inline(always)]
                    |at| weights(own + at),
                )
            },
        )
    }
}

/// The position that `index` names on an axis of `size`; negative ones count from the end.
#[inline(always)]
pub fn resolve(index: i64, size: usize) -> Result<usize> {
    let position = if index < 0 { index + size as i64 } else { index };
    usize::try_from(position).ok().filter(|&position| position < size).ok_or(Error::IndexOutsideAxis { index, size })
}

/// The position of the element of a row that comes in this `place`. Equal ones keep their order, and NaN is highest.
pub fn rank<T: Number>(len: usize, place: usize, largest: bool, row: impl Fn(usize) -> T) -> i64 {
    let is_above = |a: T, b: T| a > b || (a.is_nan() && !b.is_nan());
    let beats = |a: usize, b: usize| if largest { is_above(row(a), row(b)) } else { is_above(row(b), row(a)) };
    let precedes = |a: usize, b: usize| if a < b { !beats(b, a) } else { beats(a, b) };
    let best = fold(place + 1, None, |last: Option<usize>, _| {
        let left = (0..len).filter(|&at| last.is_none_or(|last| precedes(last, at)));
        left.reduce(|best, at| if precedes(at, best) { at } else { best })
    });
    best.map_or(0, |position| position as i64)
}
