//! Pooling, reductions, norms, softmax and attention.

use corten_ir::{Binary, DType, Dim, Reduction, Window};

use crate::harness::{Tolerance, assert_reached, check};
use crate::products::{image, window};

#[test]
fn pooling() {
    let steps = check(40, Tolerance::Overall(1e-5), |case| {
        let rank = case.pick(&[1, 2, 2, 3]);
        let (window, reduction) = (window(case, rank, &[1, 2, 3]), case.pick(&[Reduction::Sum, Reduction::Max]));
        let channels = if rank == 3 { 2 } else { case.rng.usize(1..40) };
        let x = image(case, &window, channels)?;
        let pooled = case.graph.pool(reduction, x, window)?;
        if reduction == Reduction::Sum { case.epilogue(pooled) } else { Ok(pooled) }
    });
    assert_reached(&steps, &["sum pool", "max pool"]);
}

#[test]
fn large_pools_take_one_axis_at_a_time() {
    let steps = check(16, Tolerance::Overall(1e-5), |case| {
        let (window, reduction) = (window(case, 2, &[7, 9]), case.pick(&[Reduction::Sum, Reduction::Max]));
        let window = Window { strides: vec![1, 1], ..window };
        let channels = case.pick(&[1, 3, 5, 5]);
        let x = image(case, &window, channels)?;
        case.graph.pool(reduction, x, window)
    });
    assert!(steps.iter().any(|step| step.contains("pool [1, ")), "{steps:?}");
    assert_reached(&steps, &["map"]);
}

#[test]
fn softmax_of_short_rows() {
    check(20, Tolerance::Overall(2e-6), |case| {
        let shape = [case.size(2, 12), case.rng.usize(2..35).into()];
        let x = case.strided(DType::F32, &shape)?;
        case.graph.softmax(x, 1)
    });
}

#[test]
fn layers_of_which_one_row_is_read() {
    check(10, Tolerance::Overall(2e-5), |case| {
        let shape = [case.pick(&[1, 3]).into(), case.size(2, 3), 24.into()];
        let (x, weights, row) = (case.input(&shape), case.weights(&[24, 24])?, case.pick(&[0, 1]));
        let product = case.graph.norm(x, true, 1e-5).and_then(|normed| case.graph.matmul(normed, weights))?;
        let sum = case.graph.compute(product + x)?;
        case.graph.slice(sum, 1, row, 1, 1)
    });
}

#[test]
fn reductions() {
    check(100, Tolerance::Overall(2e-5), |case| {
        let reduction =
            case.pick(&[Reduction::Sum, Reduction::Mean, Reduction::Min, Reduction::Max, Reduction::Product]);
        let spreads = if reduction == Reduction::Product { [1, 1] } else { case.pick(&[[1, 8], [20, 1]]) };
        let shape =
            [case.pick(&[1, 3]).into(), case.size(1, spreads[0]), case.pick(&[1, 2]).into(), case.size(1, spreads[1])];
        let axes: Vec<usize> =
            (0..4).filter(|&axis| case.rng.bool() && (axis > 1 || reduction != Reduction::Product)).collect();
        let x = case.strided(DType::F32, &shape)?;
        case.graph.reduce(reduction, x, &axes)
    });
}

#[test]
fn norms_and_softmax() {
    let steps = check(80, Tolerance::Overall(2e-5), |case| {
        let shape = [case.pick(&[1, 2]).into(), case.size(1, 2), case.size(4, 10)];
        let x = case.strided(DType::F32, &shape)?;
        let result = match case.rng.usize(..5) {
            axis @ 0..3 => case.graph.softmax(x, axis),
            kind => case.graph.norm(x, kind == 3, 1e-5),
        };
        case.epilogue(result?)
    });
    assert_reached(&steps, &["softmax", "layer norm + ", "rms norm"]);
}

#[test]
fn causal_attention_over_many_tiles() {
    check(4, Tolerance::Overall(2e-5), |case| {
        let (len, fill) = (case.size(200, 4), case.pick(&[f32::NEG_INFINITY, f32::MIN]));
        let operands = [(); 3].map(|()| case.input(&[Dim::ONE, len.clone(), Dim::ONE, 8.into()]));
        let keys = case.graph.iota(len)?;
        let queries = case.graph.unsqueeze(keys, 1)?;
        let is_later = case.graph.binary(Binary::Less, queries, keys)?;
        let (fill, zero) = (case.graph.scalar(DType::F32, f64::from(fill))?, case.graph.scalar(DType::F32, 0.0)?);
        let bias = case.graph.select(is_later, fill, zero)?;
        case.graph.attention(operands, Some(bias), 0.3, false)
    });
}

#[test]
fn attention() {
    check(60, Tolerance::Overall(2e-5), |case| {
        let [batch, groups, sharing] = [(); 3].map(|()| Dim::from(case.pick(&[1, 1, 2])));
        let queries = if case.rng.bool() { case.size(1, 5) } else { case.pick(&[1, 2]).into() };
        let (keys, [depth, width]) = (case.size(1, 14), [(); 2].map(|()| Dim::from(case.pick(&[5, 16, 24, 72]))));
        let heads = &groups * sharing;
        let q = case.strided(DType::F32, &[&batch, &queries, &heads, &depth].map(Dim::clone))?;
        let k = case.strided(DType::F32, &[&batch, &keys, &groups, &depth].map(Dim::clone))?;
        let v = case.strided(DType::F32, &[&batch, &keys, &groups, &width].map(Dim::clone))?;
        let shape = [batch, heads, queries, keys].map(|size| if case.rng.u8(..3) == 0 { Dim::ONE } else { size });
        let bias = match case.rng.u8(..3) {
            0 => None,
            1 => Some(case.strided(DType::F32, &shape)?),
            _ => {
                let (mask, fill) = (case.typed_input(DType::Bool, &shape), case.pick(&[f32::NEG_INFINITY, f32::MIN]));
                let (zero, fill) =
                    (case.graph.scalar(DType::F32, 0.0)?, case.graph.scalar(DType::F32, f64::from(fill))?);
                Some(case.graph.select(mask, zero, fill)?)
            }
        };
        case.graph.attention([q, k, v], bias, 0.3, case.rng.bool())
    });
}

#[test]
fn group_norms_of_a_channels_last_image_transpose_nothing() {
    let steps = check(12, Tolerance::Overall(2e-5), |case| {
        let (batch, channels, groups) = (case.pick(&[1, 2]), case.pick(&[24, 72]), case.pick(&[1, 4, 24]));
        let (height, width) = (case.size(46, 1), case.size(46, 1));
        let image = case.input(&[batch.into(), height.clone(), width.clone(), channels.into()]);
        let planes = case.graph.move_axis(image, 3, 1)?;
        let rows =
            case.graph.reshape(planes, &[batch.into(), groups.into(), &height * &width * (channels / groups)])?;
        let normed = case.graph.norm(rows, true, 1e-5)?;
        let planes = case.graph.reshape(normed, &[batch.into(), channels.into(), height, width])?;
        case.graph.move_axis(planes, 1, 3).and_then(|image| case.epilogue(image))
    });
    assert!(steps.iter().all(|step| !step.contains("norm")), "{steps:?}");
    assert_reached(&steps, &["reduce mean"]);
}
