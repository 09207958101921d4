//! Batches that run one entry at a time, and those that must not.

use corten_compile::{one_entry, optimize};
use corten_ir::{Binary, Dim, Reduction, Result, Unary, Value, Window, dims};

use crate::harness::{Case, Tolerance, check};

/// A small network, which ends in the `ending`th way.
fn network(case: &mut Case, ending: usize) -> Result<Value> {
    let batch = if case.rng.bool() {
        case.pick(&[2, 3, 4, 7]).into()
    } else {
        Dim::symbol(2, case.graph.call_symbols()[2]) + 2
    };
    let (x, weights) = (case.input(&[batch.clone(), 2.into(), 48.into(), 48.into()]), case.weights(&[1, 1, 2, 16])?);
    let x = case.graph.move_axis(x, 1, 3)?;
    let x = case.graph.conv(x, weights, Window::new(&[1, 1]), 1)?;
    let means = case.graph.reduce(Reduction::Mean, x, &[1, 2])?;
    let gate = case.graph.unary(Unary::Sigmoid, means)?;
    let x = case.graph.binary(Binary::Mul, x, gate)?;
    let rows = case.graph.reshape(x, &[&batch * 2304, 16.into()])?;
    match ending {
        0 => case.weights(&[16, 3]).and_then(|weights| case.graph.matmul(rows, weights)),
        1 => case.graph.slice(x, 2, 40, 9, -3),
        2 => case.graph.reduce(Reduction::Sum, x, &[0]).and_then(|sums| case.graph.binary(Binary::Sub, x, sums)),
        3 => case.graph.slice(x, 0, &batch - 1, &batch, -1),
        4 => case.graph.concat(&[means, gate], 0),
        _ => {
            let positions =
                case.graph.iota(&batch).and_then(|positions| case.graph.cast(positions, case.graph.dtype(x)))?;
            let positions = case.graph.reshape(positions, &[vec![batch], dims(&[1, 1, 1])].concat())?;
            case.graph.binary(Binary::Add, x, positions)
        }
    }
}

#[test]
fn only_independent_entries_run_apart() {
    for ending in 0..6 {
        check(if ending < 2 { 3 } else { 1 }, Tolerance::Overall(1e-5), |case| {
            case.graph.outputs = vec![network(case, ending)?];
            assert_eq!(one_entry(&optimize(&case.graph)?).is_some(), ending < 2, "ending {ending}");
            Ok(case.graph.outputs[0])
        });
    }
}
