//! The products that `precision="bf16"` rounds.

use corten_cpu::InstructionSet;
use corten_ir::{DType, Dim, Tensor, Window, dims};

use crate::harness::{Tolerance, assert_reached, check};
use crate::products::{image, window};

fn has_bf16() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx512bf16");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

fn assert_rounded(steps: &[String], kernels: &[&str]) {
    let is_possible = has_bf16();
    assert_eq!(steps.iter().any(|step| step.contains("bf16")), is_possible);
    assert_reached(steps, if is_possible { kernels } else { &[] });
}

#[test]
fn matmul() {
    let steps = check(30, Tolerance::Rounded(1e-2), |case| {
        let (k, n) = (case.pick(&[33, 70, 128, 1601]), case.rng.usize(1..150));
        let shape = [case.pick(&[1, 2]).into(), case.size(1, 2), k.into()];
        let (a, b) = (case.strided(DType::F32, &shape)?, case.weights(&[k, n])?);
        case.graph.matmul(a, b)
    });
    assert_rounded(&steps, &["matmul bf16"]);
}

/// Fixed point, where the processor has it, rounds no more than `bfloat16` however the sizes of the numbers differ.
#[test]
fn matmul_of_uneven_numbers() {
    let steps = check(24, Tolerance::Rounded(1e-2), |case| {
        let (k, n) = (case.pick(&[200, 385, 1601]), case.pick(&[600, 641, 670, 680]));
        let shape = [case.size(1, 2), k.into()];
        let (a, b) = (case.input(&shape), case.weights(&[k, n])?);
        let powers = [(); 2].map(|()| Vec::from_iter((0..k).map(|_| 2f32.powi(case.rng.i32(-12..12)))));
        let (per_step, per_column) = (Tensor::new(&[k, 1], powers[0].clone())?, powers[1].iter().cycle().take(n));
        let per_column = Tensor::new(&[n], Vec::from_iter(per_column.copied()))?;
        let [per_step, per_column] = [per_step, per_column].map(|factors| case.graph.constant(factors));
        let (overall, across) = (case.pick(&[1e-25, 1.0, 1e25]), case.graph.transpose(per_step, &[1, 0])?);
        let (a, b) = (case.graph.compute(a / across * overall)?, case.graph.compute(b * per_step * per_column)?);
        let product = case.graph.matmul(a, b)?;
        case.graph.compute(product / overall / per_column)
    });
    let pairs = InstructionSet::available()[0].name.ends_with("paired") && has_bf16();
    assert_reached(&steps, if pairs { &["matmul int16"] } else { &[] });
}

#[test]
fn convolution() {
    let steps = check(30, Tolerance::Rounded(1.5e-2), |case| {
        let (mut window, mut groups) = (window(case, 2, &[1, 3]), case.pick(&[1, 2]));
        if case.rng.u8(..3) == 0 {
            (window, groups) = (Window { before: dims(&[1, 1]), ..Window::new(&[3, 3]) }, 1);
        }
        let (channels, filters) = (case.pick(&[19, 34, 48]), case.pick(&[40, 70]));
        let x = image(case, &window, groups * channels)?;
        let weights = case.weights(&[window.kernel[0], window.kernel[1], channels, groups * filters])?;
        case.graph.conv(x, weights, window, groups)
    });
    assert_rounded(&steps, &["conv [3, 3] bf16", "winograd 2x2 bf16"]);
}

#[test]
fn attention() {
    let steps = check(20, Tolerance::Rounded(2e-2), |case| {
        let (queries, keys) = (case.size(5, 5), case.size(1, 14));
        let [depth, width] = [(); 2].map(|()| Dim::from(case.pick(&[5, 16, 27, 72])));
        let operands = [(&queries, &depth), (&keys, &depth), (&keys, &width)]
            .map(|(len, size)| case.input(&[Dim::ONE, len.clone(), 2.into(), size.clone()]));
        let bias = case.rng.bool().then(|| case.input(&[Dim::ONE, Dim::ONE, queries, keys]));
        case.graph.attention(operands, bias, 0.2, false)
    });
    assert_rounded(&steps, &["attention bf16"]);
}
