//! Finds the taps of a convolution that lie in its padding, so that the image need not be copied to be padded.

use std::ops::Range;

use corten_ir::{Graph, Value, Window};

/// With fewer channels, a tap is too short to be worth a test, and adjacent ones are better read as one.
const FEWEST_CHANNELS: i64 = 8;

/// Whether the kernel can take this padded convolution's image as it is.
///
/// A padded line is no different from a longer one, so its producer can write it in place.
pub(crate) fn pads_itself(graph: &Graph, window: &Window, weights: Value) -> bool {
    graph[weights].is_constant
        && window.kernel.len() > 1
        && window.kernel.iter().product::<usize>() <= u64::BITS as usize
        && graph.shape(weights)[window.kernel.len()].as_fixed() >= Some(FEWEST_CHANNELS)
}

pub(super) struct Border {
    window: Window,
    /// For each axis and each position along it in the window, a bit for every tap that has that position.
    taps_at: Vec<Vec<u64>>,
}

impl Border {
    pub fn new(window: &Window) -> Self {
        let kernel = &window.kernel;
        let taps_at = |axis: usize, position: usize| {
            let inner: usize = kernel[axis + 1..].iter().product();
            let own = (0..kernel.iter().product()).filter(|tap: &usize| tap / inner % kernel[axis] == position);
            own.map(|tap| 1 << tap).sum()
        };
        let along = |axis: usize| (0..kernel[axis]).map(|position| taps_at(axis, position)).collect();
        Self { window: window.clone(), taps_at: (0..kernel.len()).map(along).collect() }
    }

    /// Sets a bit in `masks` for each tap of each of `pixels` that lies outside the `image`.
    ///
    /// The pixels count through the batch of `results`. Both shapes are of the spatial axes alone.
    pub fn mark(&self, symbols: &[i64], [image, results]: [&[usize]; 2], pixels: Range<usize>, masks: &mut [u64]) {
        let (window, masks, mut inner) = (&self.window, &mut masks[..pixels.len()], 1);
        masks.fill(0);
        for (axis, taps_at) in self.taps_at.iter().enumerate().rev() {
            let (before, reach) = (window.before[axis].evaluate(symbols) as usize, window.span(axis) - 1);
            let (mut along, mut run) = (pixels.start / inner % results[axis], inner - pixels.start % inner);
            let mut rest = &mut *masks;
            while let Some(run_masks) = rest.split_off_mut(..run.min(rest.len())).filter(|masks| !masks.is_empty()) {
                // Positions before the image wrap around to huge ones.
                let first = (along * window.strides[axis]).wrapping_sub(before);
                let is_outside = |distance: usize| first.wrapping_add(distance) >= image[axis];
                if is_outside(0) || is_outside(reach) {
                    let outside = taps_at.iter().enumerate().filter(|(at, _)| is_outside(at * window.dilations[axis]));
                    let taps: u64 = outside.map(|(_, taps)| taps).sum();
                    run_masks.iter_mut().for_each(|mask| *mask |= taps);
                }
                (along, run) = (if along + 1 == results[axis] { 0 } else { along + 1 }, inner);
            }
            inner *= results[axis];
        }
    }
}
