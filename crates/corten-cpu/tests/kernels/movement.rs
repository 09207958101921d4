//! Views, concatenation, padding and gathers.

use corten_ir::{Binary, DType, Dim, PadMode, Result, Unary, Value, dims};

use crate::harness::{Case, Tolerance, check};

const EXACT: Tolerance = Tolerance::Each(0.0, 0.0);

fn tensor(case: &mut Case) -> Result<Value> {
    let dtype = case.pick(&[DType::F32, DType::F32, DType::U8, DType::F16, DType::I64]);
    let shape = [case.size(4, 1), case.pick(&[4, 6]).into(), case.size(4, 3)];
    let x = case.strided(dtype, &shape)?;
    if case.rng.bool() { case.graph.unary(Unary::Neg, x) } else { Ok(x) }
}

#[test]
fn chains_of_views() {
    check(100, EXACT, |case| {
        let mut x = tensor(case)?;
        for _ in 0..4 {
            let (shape, [from, to]) = (case.graph.shape(x).to_vec(), [(); 2].map(|()| case.rng.usize(..3)));
            x = match case.rng.u8(..4) {
                0 => case.graph.move_axis(x, from, to),
                1 => case.graph.slice(x, from, 0, shape[from].ceil_div(2), 2),
                2 => case.graph.reshape(x, &[shape[2].clone(), Dim::ONE, &shape[0] * &shape[1]]),
                _ => case.graph.unary(Unary::Abs, x),
            }?;
        }
        Ok(x)
    });
}

#[test]
fn concatenation() {
    check(60, EXACT, |case| {
        let (a, axis) = (tensor(case)?, case.rng.usize(..3));
        let mut shape = case.graph.shape(a).to_vec();
        shape[axis] = case.pick(&[0, 1, 5]).into();
        let b = case.strided(case.graph.dtype(a), &shape)?;
        let b = case.graph.unary(Unary::Abs, b)?;
        let parts = case.pick(&[vec![a, b], vec![b, a, b]]);
        case.graph.concat(&parts, axis)
    });
}

#[test]
fn concatenations_that_share_and_nest() {
    check(150, Tolerance::Overall(1e-5), |case| {
        let (shape, axis) = ([case.size(1, 1), 3.into(), 5.into()], case.rng.usize(1..3));
        let mut parts = vec![case.input(&shape)];
        for _ in 0..6 {
            let (start, end) = (case.pick(&[0, 0, parts.len() / 2]), parts.len() - case.rng.usize(..=parts.len() / 3));
            let joined = case.graph.concat(&parts[start.min(end - 1)..end], axis)?;
            let part = case.graph.slice(joined, axis, 1, 2, -1)?;
            let next = match case.rng.u8(..5) {
                0 => joined,
                1 => case.graph.unary(Unary::Tanh, part)?,
                2 => case.graph.softmax(joined, 2)?,
                3 => case.graph.pad(
                    joined,
                    &dims(&[0, 2 - axis, axis - 1]),
                    &dims(&[0; 3]),
                    PadMode::Constant(2.0.into()),
                )?,
                _ => case.graph.unary(Unary::Neg, joined)?,
            };
            parts.push(next);
        }
        case.graph.concat(&parts, axis)
    });
}

#[test]
fn padding() {
    check(80, EXACT, |case| {
        let x = tensor(case)?;
        let mode = case.pick(&[
            PadMode::Constant(2.0.into()),
            PadMode::Edge,
            PadMode::Reflect,
            PadMode::Symmetric,
            PadMode::Wrap,
        ]);
        let [before, after] = [(); 2].map(|()| dims(&[(); 3].map(|()| case.pick(&[0, 0, 1, 2]))));
        case.graph.pad(x, &before, &after, mode)
    });
}

#[test]
fn a_residual_that_gains_channels_is_not_copied() {
    let steps = check(10, Tolerance::Overall(1e-5), |case| {
        let (rows, narrow, extra) = (case.size(2, 3), case.rng.usize(2..30), case.rng.usize(1..20));
        let (x, weights) = (case.input(&[rows, 5.into()]), case.weights(&[5, narrow])?);
        let (x, weights) = (case.graph.matmul(x, weights)?, case.weights(&[narrow, narrow + extra])?);
        let residual = case.graph.pad(x, &dims(&[0, 0]), &dims(&[0, extra]), PadMode::Constant(0.0.into()))?;
        let product = case.graph.matmul(x, weights)?;
        case.graph.binary(Binary::Add, product, residual)
    });
    assert_eq!(steps.iter().filter(|step| *step == "copy").count(), 10, "only the zeros are written: {steps:?}");
}

#[test]
fn gathers() {
    check(40, EXACT, |case| {
        let (data, count) = (tensor(case)?, case.size(1, 1));
        let indices = match case.rng.bool() {
            true => case.strided(DType::I32, &[2.into(), count])?,
            false => {
                let (positions, one) = (case.graph.iota(&count)?, case.graph.size(DType::I64, count + 1)?);
                case.graph.binary(corten_ir::Binary::Div, positions, one)?
            }
        };
        case.graph.gather(data, indices, case.rng.usize(..3))
    });
}

#[test]
fn a_channel_shuffle_is_one_copy() {
    let steps = check(12, Tolerance::Overall(1e-5), |case| {
        let (batch, pixels, groups) = (Dim::from(case.pick(&[1, 2])), case.size(2, 3), case.pick(&[2, 3, 4]));
        let image = case.input(&[batch.clone(), pixels.clone(), groups.into(), 12.into()]);
        let shuffled = case.graph.transpose(image, &[0, 3, 2, 1])?;
        let planes = case.graph.reshape(shuffled, &[batch, (12 * groups).into(), pixels])?;
        let (image, weights) = (case.graph.move_axis(planes, 1, 2)?, case.weights(&[12 * groups, 5])?);
        case.graph.matmul(image, weights)
    });
    assert_eq!(steps.iter().filter(|step| *step == "copy").count(), 12, "{steps:?}");
}
