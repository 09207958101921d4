//! Reshapes convolutions of images with few channels, whose pixels are too short for vector loads.
//!
//! Each stride's worth of pixels becomes one pixel with more channels. The window's row is then a single run of memory,
//! which an overlapping view presents as yet more channels.

use corten_compile::rewrite;
use corten_ir::{Dim, Graph, Layout, Op, PadMode, Result, Scalar, Value, Window};

const LANES: usize = 8;

pub fn widen_stems(graph: &Graph) -> Result<Graph> {
    rewrite(graph, |new, _, value| match (&new[value].op, &new[value].inputs[..]) {
        (Op::Conv { window, groups: 1 }, &[image, weights])
            if window.dilations == [1, 1]
                && window.kernel != [1, 1]
                && new[weights].is_constant
                && new.shape(image)[3].as_fixed().is_some_and(|channels| channels < LANES as i64) =>
        {
            let (window, output) = (window.clone(), new.shape(value).to_vec());
            widen(new, image, weights, &window, &output)
        }
        _ => Ok(value),
    })
}

fn widen(graph: &mut Graph, image: Value, weights: Value, window: &Window, output: &[Dim]) -> Result<Value> {
    let taps = [0, 1].map(|axis| window.kernel[axis].div_ceil(window.strides[axis]));
    let cells = [0, 1].map(|axis| &output[1 + axis] + taps[axis] - 1);
    let image = fold_strides(graph, image, window, &window.before, cells)?;
    let mut rows = Layout::dense(graph.shape(image));
    let channels = &rows.shape[3] * taps[1];
    rows.strides[2] = rows.shape[3].clone();
    rows.shape.splice(2.., [output[2].clone(), channels.clone()]);
    let image = graph.view(image, rows)?;

    let filters_first = graph.move_axis(weights, 3, 0)?;
    let weights = fold_strides(graph, filters_first, window, &[Dim::ZERO; 2], taps.map(Dim::from))?;
    let weights = graph.reshape(weights, &[output[3].clone(), taps[0].into(), Dim::ONE, channels])?;
    let weights = graph.move_axis(weights, 0, 3)?;
    graph.conv(image, weights, Window::new(&[taps[0], 1]), 1)
}

/// Pads or crops `x [n, height, width, channels]` to so many `cells` of a stride each, and makes each cell a pixel.
fn fold_strides(graph: &mut Graph, x: Value, window: &Window, before: &[Dim], cells: [Dim; 2]) -> Result<Value> {
    let (shape, zeros) = (graph.shape(x).to_vec(), PadMode::Constant(Scalar::from(0.0)));
    let [down, across] = [0, 1].map(|axis| Dim::from(window.strides[axis]));
    let after = |axis: usize| &cells[axis] * window.strides[axis] - &shape[1 + axis] - &before[axis];
    let spatial = |height: Dim, width: Dim| [Dim::ZERO, height, width, Dim::ZERO];
    let x = graph.pad(x, &spatial(before[0].clone(), before[1].clone()), &spatial(after(0), after(1)), zeros)?;
    let (depth, [rows, columns]) = (&down * &across * &shape[3], cells);
    let x = graph.reshape(x, &[shape[0].clone(), rows.clone(), down, columns.clone(), across, shape[3].clone()])?;
    let x = graph.transpose(x, &[0, 1, 3, 2, 4, 5])?;
    let x = graph.reshape(x, &[shape[0].clone(), rows, columns, depth.clone()])?;
    graph.pad(x, &[Dim::ZERO; 4], &[Dim::ZERO, Dim::ZERO, Dim::ZERO, depth.ceil_div(LANES) * LANES - depth], zeros)
}
