//! The loop that slides a window along one or two rows of the result.

use corten_ir::Dim;

use crate::axes::chunks;
use crate::kernels::sink::Sink;
use crate::kernels::slide::Slide;
use crate::ptr::{Ptr, Rows};
use crate::simd::{Simd, Vector};

/// Output pixels of each row that are summed in registers at a time.
pub(super) const RUN: usize = 8;

/// How a window's pixels combine.
pub(super) const WEIGHTED: u8 = 0;
pub(super) const SUM: u8 = 1;
pub(super) const MAX: u8 = 2;

/// Part of a row of the result, and perhaps the same part of the next.
pub(super) struct Lines {
    /// The image's first row.
    pub image: Rows,
    pub per_pixel: isize,
    pub height: usize,
    pub width: usize,
    /// Where the first window starts. Positions in the padding wrap around to huge ones.
    pub y: usize,
    pub x: usize,
    pub pixels: usize,
    pub channels: usize,
    pub sink: Sink,
    /// How many pixels later the second row starts in the sink. Its windows overlap the first's, and are not dilated.
    pub second: Option<usize>,
}

type Sums<S> = [[<S as Simd>::V; 1]; RUN];

impl Lines {
    /// With `TAPS` above one, the window has that width and `STRIDE`, and each pixel is loaded once for all the
    /// outputs that use it. With one, any window is taken a tap at a time.
    ///
    /// # Safety
    /// The image may be read, the weights are padded to vectors, and these pixels of the sink are this thread's.
    pub unsafe fn slide<S: Simd, const COMBINE: u8, const TAPS: usize, const STRIDE: usize>(
        &self,
        simd: S,
        [down, across]: [&Slide<Dim>; 2],
        weights: Ptr<f32>,
    ) {
        simd.enter(
            #[inline(always)]
            move || {
                let (groups, spacing) = if TAPS > 1 { (1, 1) } else { (across.taps, across.stride) };
                let second = self.second.filter(|_| S::PANEL_VECTORS == 4);
                let (step, lag) = (self.per_pixel * spacing as isize, second.map_or(down.taps, |_| down.stride));
                let (rows, per_row) = (down.taps + second.map_or(0, |_| lag), across.taps * S::LANES);
                for pixels in chunks(0..self.pixels, RUN) {
                    for lanes in chunks(0..self.channels, S::LANES) {
                        let blank = [[simd.splat(if COMBINE == MAX { f32::NEG_INFINITY } else { 0.0 })]; RUN];
                        let (mut upper, mut lower) = (blank, blank);
                        let weights = weights.add(lanes.start * down.taps * across.taps);
                        // Each row of the image is read once, for the rows of the result that it serves.
                        macro_rules! take {
                            ($rows:expr, $($sums:ident $lag:expr),+) => {
                                for row in $rows {
                                    let y = self.y.wrapping_add(row * down.dilation);
                                    for group in 0..if y < self.height { groups } else { 0 } {
                                        let x = pixels.start * across.stride + group * across.dilation;
                                        let x = self.x.wrapping_add(x);
                                        let from = self.image.at(y, lanes.start).offset(x as isize * self.per_pixel);
                                        let run = Run { from, step, lanes: lanes.len(), x, spacing, width: self.width };
                                        let sums = [$((&mut $sums, weights.add((row - $lag) * per_row + group * S::LANES))),+];
                                        // SAFETY: the caller's promise; the row is inside the image.
                                        unsafe { run.accumulate::<S, COMBINE, TAPS, STRIDE, _>(simd, sums) };
                                    }
                                }
                            };
                        }
                        take!(0..lag, upper 0);
                        let size = (pixels.len(), lanes.len());
                        if let Some(distance) = second {
                            take!(lag..down.taps, upper 0, lower lag);
                            take!(down.taps..rows, lower lag);
                            // SAFETY: the caller's promise.
                            unsafe { self.sink.store(simd, lower, (distance + pixels.start, lanes.start), size) };
                        }
                        // SAFETY: the caller's promise.
                        unsafe { self.sink.store(simd, upper, (pixels.start, lanes.start), size) };
                    }
                }
            },
        );
    }
}

/// One vector of each pixel in a row of the image that a run of outputs reads.
#[derive(Clone, Copy)]
struct Run {
    from: Ptr<f32>,
    step: isize,
    lanes: usize,
    /// The pixels are at `x` and then `spacing` apart. Those below `width` are inside the image.
    x: usize,
    spacing: usize,
    width: usize,
}

/// For all methods: the pixels inside the image may be read, and so may a row of weights for each row of sums.
impl Run {
    #[inline(always)]
    unsafe fn accumulate<S: Simd, const COMBINE: u8, const TAPS: usize, const STRIDE: usize, const ROWS: usize>(
        self,
        simd: S,
        sums: [(&mut Sums<S>, Ptr<f32>); ROWS],
    ) {
        let inside = |pixel: usize| self.x.wrapping_add(pixel * self.spacing) < self.width;
        // SAFETY: the caller's promise.
        unsafe {
            if const { S::LACKS_MASKS } && self.lanes == S::LANES && inside(0) && inside((RUN - 1) * STRIDE + TAPS - 1)
            {
                Self { lanes: S::LANES, ..self }
                    .accumulate_where::<S, COMBINE, TAPS, STRIDE, ROWS>(simd, sums, |_| true)
            } else {
                self.accumulate_where::<S, COMBINE, TAPS, STRIDE, ROWS>(simd, sums, inside)
            }
        }
    }

    #[inline(always)]
    unsafe fn accumulate_where<
        S: Simd,
        const COMBINE: u8,
        const TAPS: usize,
        const STRIDE: usize,
        const ROWS: usize,
    >(
        self,
        simd: S,
        rows: [(&mut Sums<S>, Ptr<f32>); ROWS],
        inside: impl Fn(usize) -> bool,
    ) {
        let mut factors = [[simd.splat(1.0); TAPS]; ROWS];
        // Spelled out, since the sums stay in registers only if this loop is unrolled.
        macro_rules! pixels {
            ($($pixel:literal)+) => {$(
                if $pixel < (RUN - 1) * STRIDE + TAPS && inside($pixel) {
                    let value = simd.load_first(self.from.offset($pixel * self.step), self.lanes);
                    for row in 0..ROWS {
                        for tap in 0..TAPS {
                            let start = usize::wrapping_sub($pixel, tap);
                            if start % STRIDE == 0 && let Some([sum]) = rows[row].0.get_mut(start / STRIDE) {
                                *sum = match COMBINE {
                                    WEIGHTED => sum.accumulate(value, factors[row][tap]),
                                    SUM => value + *sum,
                                    _ => value.max_or_nan(*sum),
                                };
                            }
                        }
                    }
                }
            )+};
        }
        // SAFETY: the caller's promise.
        unsafe {
            for (row, factors) in factors.iter_mut().enumerate().filter(|_| COMBINE == WEIGHTED) {
                for (tap, factor) in factors.iter_mut().enumerate() {
                    *factor = simd.load(rows[row].1.add(tap * S::LANES));
                }
            }
            pixels!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18);
        }
    }
}
