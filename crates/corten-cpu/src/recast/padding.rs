//! Spares a convolution its products with padding, where those are much of its work.

use corten_ir::{Binary, Dim, Graph, Op, PadMode, Result, Value, Window};

/// Storing a tap's results and adding them up takes as long as this many channels do.
const TAP_COST: usize = 48;
/// One map can add up so many results, with the convolution's own epilogue.
const MOST_TAPS: usize = 9;

/// The convolution without the outer taps that never reach its image, as when that is one pixel high.
pub(super) fn trim_window(graph: &mut Graph, conv: Value) -> Result<Option<Value>> {
    let (Op::Conv { window, groups }, &[image, mut weights]) = (&graph[conv].op, &graph[conv].inputs[..]) else {
        return Ok(None);
    };
    let (mut window, groups, whole) = (window.clone(), *groups, weights);
    for axis in 0..window.kernel.len() {
        let sizes =
            [&graph.shape(conv)[axis + 1], &graph.shape(image)[axis + 1], &window.before[axis], &window.after[axis]];
        let [Some(outputs), Some(size), Some(before), Some(after)] = sizes.map(Dim::as_fixed) else { continue };
        let [taps, stride, dilation] = [&window.kernel, &window.strides, &window.dilations].map(|own| own[axis] as i64);
        let early = (0..before / dilation).take_while(|tap| (outputs - 1) * stride + tap * dilation < before);
        let late = (0..after / dilation).take_while(|tap| (taps - 1 - tap) * dilation >= before + size);
        let (early, late) = (early.take(taps as usize).count() as i64, late.take(taps as usize).count() as i64);
        if (1..taps).contains(&(early + late)) {
            weights = graph.slice(weights, axis, early, taps - early - late, 1)?;
            window.kernel[axis] = (taps - early - late) as usize;
            (window.before[axis], window.after[axis]) =
                ((before - early * dilation).into(), (after - late * dilation).into());
        }
    }
    (weights != whole).then(|| graph.conv(image, weights, window, groups)).transpose()
}

/// A widely dilated convolution as a sum over its taps, each a product with only the pixels that it reaches.
pub(super) fn split_taps(graph: &mut Graph, conv: Value, window: &Window) -> Result<Option<Value>> {
    let (image, weights, shape) = (graph[conv].inputs[0], graph[conv].inputs[1], graph.shape(conv).to_vec());
    let (rank, taps) = (window.kernel.len(), window.kernel.iter().product::<usize>());
    let is_atrous = window.dilations.iter().all(|&gap| gap >= 4) && window.strides.iter().all(|&step| step == 1);
    // Lines mostly have open lengths, and far longer ones than their windows.
    if !(is_atrous && rank == 2 && window.is_padded() && (2..=MOST_TAPS).contains(&taps)) {
        return Ok(None);
    }
    // For each axis and each tap along it: its distance from an output, the first output that it serves, and how many.
    let reach = |axis: usize, tap: usize| {
        let (guards, shift) = (&graph.guards, Dim::from(tap * window.dilations[axis]) - &window.before[axis]);
        let (first, end) =
            (guards.max(&shift * -1, 0), guards.min(&graph.shape(image)[axis + 1] - &shift, &shape[axis + 1]));
        [shift, first.clone(), guards.max(end - first, 0)]
    };
    let reaches = [0, 1].map(|axis| Vec::from_iter((0..window.kernel[axis]).map(|tap| reach(axis, tap))));
    let served: Dim = reaches.iter().map(|taps| taps.iter().map(|[.., len]| len).sum::<Dim>()).product();
    let (all, channels) = (&shape[1] * &shape[2] * taps, &graph.shape(image)[3]);
    if !graph.guards.less(served * channels * 8 + &all * TAP_COST * 8, all * channels * 7) {
        return Ok(None);
    }

    let mut parts = Vec::new();
    for tap in (0..taps).map(|tap| [tap / window.kernel[1], tap % window.kernel[1]]) {
        if (0..rank).any(|axis| graph.guards.equal(&reaches[axis][tap[axis]][2], 0)) {
            continue;
        }
        let (mut pixels, mut matrix, [mut before, mut after]) = (image, weights, [(); 2].map(|()| vec![Dim::ZERO; 4]));
        for axis in 0..rank {
            let [shift, first, len] = &reaches[axis][tap[axis]];
            (pixels, matrix) =
                (graph.slice(pixels, axis + 1, first + shift, len, 1)?, graph.slice(matrix, axis, tap[axis], 1, 1)?);
            (before[axis + 1], after[axis + 1]) = (first.clone(), &shape[axis + 1] - first - len);
        }
        let part = graph.conv(pixels, matrix, Window::new(&[1, 1]), 1)?;
        parts.push(graph.pad(part, &before, &after, PadMode::Constant(0.0.into()))?);
    }
    let Some(first) = parts.pop() else { return Ok(None) };
    parts.into_iter().try_fold(first, |sum, part| graph.binary(Binary::Add, sum, part)).map(Some)
}
