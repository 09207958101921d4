//! Products must round as well as an ordinary sum does, whatever the sizes of their operands.

use corten_ir::Tensor;
use fastrand::Rng;

use crate::harness::{Tolerance, check};

const ROWS: usize = 27;
const DEPTH: usize = 200;
const COLUMNS: usize = 150;

/// Every term is positive, so an ordinary sum gets each element to a few last places.
fn assert_rounds_well(left: impl Fn(usize, usize) -> f32, right: impl Fn(usize, usize) -> f32) {
    let matrix = |rng: &mut Rng, [rows, columns]: [usize; 2], size: &dyn Fn(usize, usize) -> f32| -> Vec<f32> {
        (0..rows * columns).map(|index| (0.1 + rng.f32()) * size(index / columns, index % columns)).collect()
    };
    check(2, Tolerance::Each(3e-6, 0.0), |case| {
        let (a, b) = (matrix(&mut case.rng, [ROWS, DEPTH], &left), matrix(&mut case.rng, [DEPTH, COLUMNS], &right));
        let (a, b) = (case.given(&[ROWS, DEPTH], a), case.graph.constant(Tensor::new(&[DEPTH, COLUMNS], b)?));
        case.graph.matmul(a, b)
    });
}

fn decade(index: usize) -> f32 {
    10f32.powi(index as i32 % 21 - 10)
}

#[test]
fn rows_and_columns_of_any_size() {
    assert_rounds_well(|row, _| decade(row), |_, column| decade(column));
}

#[test]
fn features_whose_weights_make_up_for_their_size() {
    assert_rounds_well(|_, step| decade(step), |step, _| 1.0 / decade(step));
    assert_rounds_well(|_, step| if step == 3 { 1e6 } else { 1.0 }, |step, _| if step == 3 { 0.0 } else { 1.0 });
}

#[test]
fn a_filter_bank_on_a_spectrum_with_one_loud_bin() {
    assert_rounds_well(
        |_, step| if step == 3 { 1e9 } else { 1.0 },
        |step, column| f32::from(step.abs_diff(column) < 5),
    );
}

#[test]
fn a_running_sum_does_not_feel_later_steps() {
    assert_rounds_well(|_, step| if step == 195 { 1e9 } else { 1.0 }, |step, column| f32::from(step <= column + 180));
}

#[test]
fn zeros_stay_zero_and_infinities_stay_in_their_rows() {
    let left = |row, step| match (row, step) {
        (4, _) => 0.0,
        (9, 5) => f32::INFINITY,
        (11, 7) => f32::NAN,
        _ => 1.0,
    };
    assert_rounds_well(left, |_, column| f32::from(column != 70));
}
