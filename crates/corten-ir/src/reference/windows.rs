//! The meaning of convolution and pooling.

use super::binary;
use super::layers::Factors;
use crate::{Reduction, Result, Scalar, Tensor, Window, evaluate_shape, fallible};

/// Computes each output element from its channel and from the `(tap, input pixel)` pairs that lie inside the image.
fn slide(
    image: &Tensor,
    window: &Window,
    shape: &[usize],
    symbols: &[i64],
    mut element: impl FnMut(usize, &[(usize, usize)]) -> Scalar,
) -> Result<Tensor> {
    let (before, channels) = (evaluate_shape(&window.before, symbols), shape[shape.len() - 1]);
    let source = |mut pixel: usize, mut tap: usize| {
        let (mut source, mut stride) = (0, 1);
        for axis in (0..window.kernel.len()).rev() {
            let (outputs, inputs, taps) = (shape[axis + 1], image.shape()[axis + 1], window.kernel[axis]);
            let position = pixel % outputs * window.strides[axis] + tap % taps * window.dilations[axis];
            source += position.checked_sub(before[axis]).filter(|&position| position < inputs)? * stride;
            (pixel, tap, stride) = (pixel / outputs, tap / taps, stride * inputs);
        }
        Some(source + pixel * stride)
    };
    let taps = 0..window.kernel.iter().product();
    let mut inside = fallible::with_room(taps.len())?;
    Tensor::from_fn(image.dtype(), shape, |index| {
        if index % channels == 0 {
            inside.clear();
            inside.extend(taps.clone().filter_map(|tap| Some((tap, source(index / channels, tap)?))));
        }
        element(index % channels, &inside)
    })
}

pub(super) fn conv(
    image: &Tensor,
    weights: &Tensor,
    window: &Window,
    groups: usize,
    shape: &[usize],
    symbols: &[i64],
) -> Result<Tensor> {
    let last = shape.len() - 1;
    let (depth, filters) = (image.shape()[last] / groups, shape[last]);
    let (factors, each) = (Factors::new(image, weights)?, filters / groups);
    let mut sums = fallible::repeat(Scalar::Int(0), each)?;
    slide(image, window, shape, symbols, |filter, inside| {
        let group = filter / each;
        let pairs = inside.iter().flat_map(|&(tap, pixel)| {
            (0..depth).map(move |at| ((pixel * groups + group) * depth + at, (tap * depth + at) * filters + filter))
        });
        match filter % each {
            _ if each == 1 => return factors.dot(pairs),
            0 => factors.dots(pairs, &mut sums),
            _ => {}
        }
        sums[filter % each]
    })
}

pub(super) fn pool(
    reduction: Reduction,
    image: &Tensor,
    window: &Window,
    shape: &[usize],
    symbols: &[i64],
) -> Result<Tensor> {
    let channels = shape[shape.len() - 1];
    slide(image, window, shape, symbols, |channel, inside| {
        let elements = inside.iter().map(|&(_, pixel)| image.get(pixel * channels + channel));
        elements.fold(reduction.identity(image.dtype()), |total, next| binary(reduction.combine(), total, next))
    })
}
