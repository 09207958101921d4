//! Matmul, and convolution by each method.

use corten_ir::{DType, Dim, PadMode, Result, Unary, Value, Window, dims};

use crate::harness::{Case, Tolerance, assert_reached, check};

#[test]
fn matmul() {
    let steps = check(200, Tolerance::Overall(1e-4), |case| {
        let (k, n) = (case.pick(&[1, 7, 33, 70, 70, 1600]), case.rng.usize(1..150));
        let (batch, rows) = (case.pick(&[vec![], vec![2], vec![2, 3]]), case.pick(&[1, 1, 1, 20]));
        let m = case.size(1, if k * n < 3000 { rows } else { 1 });
        let a = case.strided(DType::F32, &[dims(&batch), vec![m, k.into()]].concat())?;
        let shared = case.rng.usize(..=batch.len());
        let shape = [&batch[shared..], &[k, n]].concat();
        let b = if case.rng.u8(..3) == 0 { case.strided(DType::F32, &dims(&shape)) } else { case.weights(&shape) }?;
        let product = case.graph.matmul(a, b)?;
        case.epilogue(product)
    });
    assert_reached(&steps, &["matmul + "]);
}

pub fn window(case: &mut Case, rank: usize, kernels: &[usize]) -> Window {
    let mut each = |choices: &[usize]| (0..rank).map(|_| case.pick(choices)).collect::<Vec<_>>();
    let (before, after) = (dims(&each(&[0, 1, 2])), dims(&each(&[0, 1, 3])));
    Window { kernel: each(kernels), strides: each(&[1, 1, 2, 2, 3]), dilations: each(&[1, 1, 1, 2]), before, after }
}

pub fn image(case: &mut Case, window: &Window, channels: usize) -> Result<Value> {
    let (rank, batch) = (window.kernel.len(), case.pick(&[1, 1, 2]));
    let space = (0..rank).map(|axis| case.size(window.span(axis), if rank == 1 { 6 } else { 1 })).collect();
    case.strided(DType::F32, &[vec![Dim::from(batch)], space, vec![channels.into()]].concat())
}

fn convolve(case: &mut Case, window: Window, [groups, depth, filters]: [usize; 3], constant: bool) -> Result<Value> {
    let x = image(case, &window, groups * depth)?;
    let shape = [&window.kernel[..], &[depth, groups * filters]].concat();
    let weights = if constant { case.weights(&shape) } else { case.strided(DType::F32, &dims(&shape)) }?;
    let result = case.graph.conv(x, weights, window, groups)?;
    case.epilogue(result)
}

#[test]
fn dense_and_grouped_convolution() {
    let steps = check(150, Tolerance::Overall(5e-5), |case| {
        let rank = case.pick(&[1, 2, 2, 2, 3]);
        let window = window(case, rank, &[1, 1, 2, 3, 5][..6 - rank]);
        let sizes = match rank {
            1 => [case.pick(&[1, 2]), case.pick(&[3, 20, 300]), case.pick(&[1, 9, 18])],
            2 => [case.pick(&[1, 1, 3, 4]), case.pick(&[1, 3, 8, 9]), case.pick(&[2, 16, 70])],
            _ => [case.pick(&[1, 2]), case.pick(&[1, 2, 8]), case.pick(&[1, 3])],
        };
        let constant = case.rng.u8(..5) > 0;
        convolve(case, window, sizes, constant)
    });
    assert_reached(&steps, &["conv"]);
}

#[test]
fn padded_convolution_of_many_channels_copies_nothing() {
    let steps = check(6, Tolerance::Overall(5e-5), |case| {
        let (window, channels) = (Window { strides: vec![2, 2], ..window(case, 2, &[2, 3]) }, case.pick(&[100, 800]));
        let shape = [2.into(), case.size(5, 1), 6.into(), channels.into()];
        let (x, weights) = (case.input(&shape), case.weights(&[window.kernel[0], window.kernel[1], channels, 80])?);
        case.graph.conv(x, weights, window, 1)
    });
    assert!(steps.iter().all(|step| step.starts_with("conv")), "{steps:?}");
}

#[test]
fn taps_that_never_reach_the_image_are_dropped() {
    let steps = check(40, Tolerance::Overall(5e-5), |case| {
        let (mut window, groups) = (window(case, 2, &[3, 5]), case.pick(&[1, 1, 8]));
        window.before = dims(&[0, 1].map(|axis| window.span(axis) / 2 + case.pick(&[0, 0, 1])));
        window.after = dims(&[0, 1].map(|axis| window.span(axis) / 2 + case.pick(&[0, 0, 2])));
        let shape = dims(&[2, case.pick(&[1, 1, 2]), case.pick(&[1, 2, 7]), 8]);
        let (x, weights) = (case.input(&shape), case.weights(&[window.kernel[0], window.kernel[1], 8 / groups, 16])?);
        let result = case.graph.conv(x, weights, window, groups)?;
        case.epilogue(result)
    });
    assert_reached(&steps, &["conv [1, "]);
}

#[test]
fn widely_dilated_convolution_is_a_sum_over_taps() {
    let steps = check(12, Tolerance::Overall(5e-5), |case| {
        let gaps = [(); 2].map(|()| case.pick(&[4, 5, 9]));
        let (before, after) = (dims(&gaps.map(|gap| gap + case.pick(&[0, 0, 1]))), dims(&gaps));
        let window = Window { dilations: gaps.into(), before, after, ..Window::new(&[3, 3]) };
        let shape = [case.pick(&[1, 2]).into(), case.size(4, 1), case.size(5, 1), 200.into()];
        let (x, weights) = (case.input(&shape), case.weights(&[3, 3, 200, 20])?);
        let result = case.graph.conv(x, weights, window, 1)?;
        case.epilogue(result)
    });
    assert_reached(&steps, &["conv [1, 1]"]);
}

#[test]
fn convolution_with_few_filters() {
    let steps = check(20, Tolerance::Overall(2e-5), |case| {
        let (window, filters) = (window(case, 1, &[3, 7]), case.pick(&[1, 2, 3]));
        convolve(case, window, [1, 5, filters], true)
    });
    assert!(
        steps
            .iter()
            .any(|step| !["conv [3]", "conv [7]"].iter().any(|plain| step.starts_with(plain))
                && step.starts_with("conv")),
        "{steps:?}"
    );
}

#[test]
fn depthwise_convolution() {
    let steps = check(200, Tolerance::Overall(1e-5), |case| {
        let (rank, channels) = (case.pick(&[1, 2, 2]), case.rng.usize(2..40));
        let window = window(case, rank, &[2, 3, 3, 5, 5, 7]);
        let filters = case.pick(&[1, 1, 1, 2]);
        convolve(case, window, [channels, 1, filters], true)
    });
    assert_reached(&steps, &["depthwise [3, 3]", "depthwise [1, 5]"]);
}

#[test]
fn a_border_of_zeros_joins_the_window_and_one_tap_is_a_map() {
    let steps = check(20, Tolerance::Overall(1e-5), |case| {
        let (window, channels) = (window(case, 2, &[2, 3]), case.rng.usize(2..40));
        let shape = [1.into(), case.size(5, 1), case.size(5, 1), channels.into()];
        let (x, zeros) = (case.input(&shape), PadMode::Constant(0.0.into()));
        let padded = case.graph.pad(x, &dims(&[0, 1, 0, 0]), &dims(&[0, 2, 1, 0]), zeros)?;
        let [taps, factors] =
            [&window.kernel[..], &[1, 1]].map(|kernel| case.weights(&[kernel, &[1, channels]].concat()));
        let filtered = case.graph.conv(padded, taps?, window, channels)?;
        case.graph.conv(filtered, factors?, Window::new(&[1, 1]), channels)
    });
    assert!(steps.len() == 20 && steps.iter().all(|step| step.starts_with("depthwise")), "{steps:?}");
}

#[test]
fn winograd_convolution() {
    let steps = check(40, Tolerance::Overall(1e-4), |case| {
        let window = Window { strides: vec![1, 1], dilations: vec![1, 1], ..window(case, 2, &[3]) };
        let dense = [1, case.pick(&[24, 32, 37]), case.pick(&[25, 32, 70])];
        let sizes = case.pick(&[dense, dense, [3, 16, 16], [2, 24, 20], [8, 4, 4]]);
        convolve(case, window, sizes, true)
    });
    assert_reached(&steps, &["winograd 2x2", "winograd 4x4"]);
}

#[test]
fn winograd_convolution_of_volumes() {
    let steps = check(8, Tolerance::Overall(1e-4), |case| {
        let mut window = window(case, 3, &[3]);
        (window.kernel[0], window.strides[1], window.strides[2], window.dilations) =
            (case.pick(&[2, 3]), 1, 1, vec![case.pick(&[1, 2]), 1, 1]);
        let (x, weights) = (case.input(&dims(&[2, 6, 5, 6, 16])), case.weights(&[window.kernel[0], 3, 3, 16, 32])?);
        let result = case.graph.conv(x, weights, window, 1)?;
        case.epilogue(result)
    });
    assert_reached(&steps, &["winograd"]);
}

#[test]
fn chains_of_expansion_depthwise_and_projection() {
    let steps = check(8, Tolerance::Overall(2e-5), |case| {
        let (window, channels) = (window(case, 2, &[3, 3, 5]), case.pick(&[40, 72]));
        let shape = [case.pick(&[1, 2]).into(), case.size(36, 1), case.size(70, 1), 3.into()];
        let (x, weights) = (case.input(&shape), case.weights(&[1, 1, 3, channels])?);
        let expanded = case.graph.conv(x, weights, Window::new(&[1, 1]), 1)?;
        let expanded = case.graph.unary(Unary::Silu, expanded)?;
        let weights = case.weights(&[window.kernel[0], window.kernel[1], 1, channels])?;
        let (filtered, weights) =
            (case.graph.conv(expanded, weights, window, channels)?, case.weights(&[1, 1, channels, 4])?);
        let projected = case.graph.conv(filtered, weights, Window::new(&[1, 1]), 1)?;
        case.epilogue(projected)
    });
    assert!(steps.iter().any(|step| step.matches('→').count() == 2), "{steps:?}");
}

#[test]
fn a_matrix_by_a_vector_is_one_reduction() {
    let steps = check(20, Tolerance::Overall(2e-5), |case| {
        let (rows, depth) = (case.size(2, 4), case.size(32, 9));
        let (matrix, vector) = (case.input(&[rows, depth.clone()]), case.input(&[Dim::ONE, depth]));
        let (left, right) = case.pick(&[(matrix, vector), (vector, matrix)]);
        case.graph.transpose(right, &[1, 0]).and_then(|right| case.graph.matmul(left, right))
    });
    assert!(steps.iter().all(|step| step == "reduce sum"), "{steps:?}");
}
