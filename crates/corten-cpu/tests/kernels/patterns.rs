//! Layers as exporters spell them: each must be found, and keep its value.

use std::f64::consts::SQRT_2;

use corten_ir::Binary::{Add, Div, Equal, Less, Max, Min, Mul, Pow, Sub};
use corten_ir::{DType, Dim, Reduction, Result, Tensor, Unary, Value, Window, dims};

use crate::harness::{Case, Tolerance, check};

/// Asserts that each graph compiles to steps that start with these words, and to no others.
fn assert_compiles_to(expected: &[&str], build: impl Fn(&mut Case) -> Result<Value>) {
    const CASES: usize = 16;
    let steps = check(CASES as u64, Tolerance::Overall(2e-5), build);
    let matches = steps.iter().zip(expected.iter().cycle()).all(|(step, words)| step.starts_with(words));
    assert!(matches && steps.len() == CASES * expected.len(), "{steps:#?}");
}

fn spelled_norm(case: &mut Case, centered: bool) -> Result<Value> {
    let shape = [case.size(2, 1), 24.into()];
    let (mut x, gain, choices) = (case.input(&shape), case.weights(&[24])?, [(); 3].map(|()| case.rng.bool()));
    let graph = &mut case.graph;
    if centered {
        let mean = graph.reduce(Reduction::Mean, x, &[1])?;
        x = graph.binary(Sub, x, mean)?;
    }
    let squares = if choices[0] { graph.binary_scalar(Pow, x, 2.0) } else { graph.binary(Mul, x, x) }?;
    let variance = graph.reduce(Reduction::Mean, squares, &[1])?;
    let variance = graph.binary_scalar(Add, variance, 1e-5)?;
    let (root, one) = (graph.unary(Unary::Sqrt, variance)?, graph.scalar(DType::F32, 1.0)?);
    let reciprocal = graph.binary(Div, one, root)?;
    let normed = if choices[1] { graph.binary(Div, x, root) } else { graph.binary(Mul, reciprocal, x) }?;
    if choices[2] { graph.binary(Mul, gain, normed) } else { graph.binary_scalar(Mul, normed, 0.5) }
}

#[test]
fn layer_norm() {
    assert_compiles_to(&["layer norm + (mul)"], |case| spelled_norm(case, true));
}

#[test]
fn rms_norm() {
    assert_compiles_to(&["rms norm + (mul)"], |case| spelled_norm(case, false));
}

/// `x * gate / 2`, grouped in any of three ways.
fn halved_product(case: &mut Case, x: Value, curve: Value) -> Result<Value> {
    let (gate, half) = (case.graph.binary_scalar(Add, curve, 1.0)?, case.graph.scalar(DType::F32, 0.5)?);
    let [a, b, c] = case.pick(&[[x, gate, half], [half, x, gate], [gate, half, x]]);
    let partial = case.graph.binary(Mul, a, b)?;
    case.graph.binary(Mul, c, partial)
}

#[test]
fn gelu() {
    assert_compiles_to(&["map (gelu)"], |case| {
        let (x, (op, constant)) = (case.input(&dims(&[50])), case.pick(&[(Div, SQRT_2), (Mul, 1.0 / SQRT_2)]));
        let scaled = case.graph.binary_scalar(op, x, constant)?;
        let curve = case.graph.unary(Unary::Erf, scaled)?;
        halved_product(case, x, curve)
    });
}

#[test]
fn gelu_by_tanh() {
    assert_compiles_to(&["map (gelutanh)"], |case| {
        let x = case.input(&dims(&[50]));
        let cube = case.graph.binary_scalar(Pow, x, 3.0)?;
        let cube = case.graph.binary_scalar(Mul, cube, 0.044715)?;
        let sum = case.graph.binary(Add, x, cube)?;
        let scaled = case.graph.binary_scalar(Mul, sum, 0.797_884_560_8)?;
        let curve = case.graph.unary(Unary::Tanh, scaled)?;
        halved_product(case, x, curve)
    });
}

#[test]
fn leaky_relu_and_hard_swish() {
    assert_compiles_to(&["map (mul max)", "softmax", "map (mul add max min mul)"], |case| {
        let shape = [case.size(1, 1), case.size(1, 6)];
        let (x, graph) = (case.input(&shape), &mut case.graph);
        let (is_negative, leaked) = (graph.binary_scalar(Less, x, 0.0)?, graph.binary_scalar(Mul, x, 0.1)?);
        let leaky = graph.select(is_negative, leaked, x)?;
        let x = graph.softmax(leaky, 1)?;
        let line = [(Mul, 9.0), (Add, -0.1), (Max, 0.0), (Min, 1.0)];
        let gate = line.into_iter().try_fold(x, |y, (op, constant)| graph.binary_scalar(op, y, constant))?;
        graph.binary(Mul, x, gate)
    });
}

#[test]
fn a_near_miss_of_gelu_is_left_alone() {
    assert_compiles_to(&["map (mul erf"], |case| {
        let x = case.input(&dims(&[50]));
        let scaled = case.graph.binary_scalar(Mul, x, 0.7)?;
        let curve = case.graph.unary(Unary::Erf, scaled)?;
        let gate = case.graph.binary_scalar(Add, curve, 1.0)?;
        case.graph.binary(Mul, x, gate)
    });
}

#[test]
fn attention_needs_no_copies() {
    assert_compiles_to(&["attention"], |case| {
        let (len, sharing, choices) = (case.size(2, 2), case.pick(&[1, 2]), [(); 3].map(|()| case.rng.bool()));
        let shape = |heads: usize, repeats: usize| [2.into(), len.clone(), heads.into(), repeats.into(), 8.into()];
        let [mut q, mut k, v] = [1, sharing, sharing].map(|repeats| {
            let stored = case.input(&shape(4 / repeats, 1));
            let repeated = case.graph.broadcast(stored, &shape(4 / repeats, repeats)).unwrap();
            let heads = case.graph.reshape(repeated, &[2.into(), len.clone(), 4.into(), 8.into()]).unwrap();
            case.graph.transpose(heads, &[0, 2, 1, 3]).unwrap()
        });
        let mask = match case.rng.bool() {
            true => case.input(&[2.into(), Dim::ONE, Dim::ONE, len.clone()]),
            false => case.graph.constant(Tensor::new(&[4, 1, 1], vec![0f32; 4])?),
        };
        let graph = &mut case.graph;
        k = graph.transpose(k, &[0, 1, 3, 2])?;
        if choices[0] {
            (q, k) = (graph.binary_scalar(Mul, q, 0.6)?, graph.binary_scalar(Mul, k, 0.6)?);
        }
        let mut scores = graph.matmul(q, k)?;
        scores = graph.binary_scalar(Div, scores, 2.0)?;
        scores = if choices[1] { graph.binary(Add, mask, scores)? } else { scores };
        let mut weights = graph.softmax(scores, 3)?;
        if choices[2] {
            let (is_number, zero) = (graph.binary(Equal, weights, weights)?, graph.scalar(DType::F32, 0.0)?);
            let is_nan = graph.unary(Unary::Not, is_number)?;
            weights = graph.select(is_nan, zero, weights)?;
        }
        let attended = graph.matmul(weights, v)?;
        graph.transpose(attended, &[0, 2, 1, 3])
    });
}

#[test]
fn a_gate_on_a_large_image_moves_onto_the_weights() {
    assert_compiles_to(&["map (mul)", "conv"], |case| {
        let shape = [Dim::ONE, case.size(8, 1), case.size(8, 1), 20.into()];
        let (image, gate, weights) = (case.input(&shape), case.input(&shape[3..]), case.weights(&[1, 1, 20, 7])?);
        let gated = case.graph.binary(Mul, image, gate)?;
        case.graph.conv(gated, weights, Window::new(&[1, 1]), 1)
    });
}

#[test]
fn a_channels_first_block_stays_channels_last_and_folds_its_batch_norms() {
    assert_compiles_to(&["conv [1, 1] + (add silu)", "conv [1, 1] + (add add max)"], |case| {
        let shape = [Dim::ONE, case.size(2, 1), case.size(2, 1), 8.into()];
        let stored = case.input(&shape);
        let input = case.graph.move_axis(stored, 3, 1)?;
        let layer = |case: &mut Case, x: Value| {
            let (weights, last) = (case.weights(&[1, 1, 8, 8])?, case.graph.move_axis(x, 1, 3)?);
            let product = case.graph.conv(last, weights, Window::new(&[1, 1]), 1)?;
            [Add, Sub, Mul, Add].into_iter().try_fold(case.graph.move_axis(product, 3, 1)?, |x, op| {
                let constant = case.weights(&[8, 1, 1])?;
                case.graph.binary(op, x, constant)
            })
        };
        let first = layer(case, input)?;
        let gate = case.graph.unary(Unary::Sigmoid, first)?;
        let activated = case.graph.binary(Mul, first, gate)?;
        let second = layer(case, activated)?;
        let sum = case.graph.binary(Add, input, second)?;
        let result = case.graph.binary_scalar(Max, sum, 0.0)?;
        case.graph.move_axis(result, 1, 3)
    });
}
