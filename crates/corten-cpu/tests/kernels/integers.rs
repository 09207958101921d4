//! Quantised graphs, as importers write them: float operators between maps.

use corten_ir::{DType, Dim, Formula, Math, PadMode, Reduction, Result, Scalar, Tensor, Unary, Value, Window, dims};

use crate::harness::{Case, Tolerance, assert_reached, check};
use crate::products::window;

const BYTES: [DType; 2] = [DType::U8, DType::I8];

fn code(case: &mut Case, dtype: DType) -> Scalar {
    let (least, most) = dtype.range().into_inner();
    let any = case.rng.i128(least..=most);
    Scalar::Int(case.pick(&[least, most, 0, any, any, any]))
}

fn codes(case: &mut Case, dtype: DType, shape: &[usize]) -> Result<Value> {
    let tensor = Tensor::from_fn(dtype, shape, |_| code(case, dtype))?;
    Ok(case.graph.constant(tensor))
}

/// Bytes less a zero point, which may be computed at run time.
fn centered(case: &mut Case, x: Value, dtype: DType) -> Formula {
    let stored = case.graph.dtype(x);
    let zero_point =
        if case.rng.u8(..4) == 0 { case.typed_input(stored, &[]).to(dtype) } else { code(case, stored).into() };
    x.to(dtype) - zero_point
}

/// Weights, stored in any order of their axes, less no zero point, one, or one per column.
fn weights(case: &mut Case, shape: &[usize], dtype: DType) -> Result<Formula> {
    let (stored, last) = (case.pick(&BYTES), shape.len() - 1);
    let weights = match case.rng.bool() {
        true => codes(case, stored, shape)?,
        false => codes(case, stored, &[&shape[last..], &shape[..last]].concat())
            .and_then(|x| case.graph.move_axis(x, 0, last))?,
    };
    let zero_points = match case.rng.u8(..4) {
        0 => codes(case, stored, &shape[last..])?.to(dtype),
        1 => code(case, stored).into(),
        _ => 0.into(),
    };
    Ok(weights.to(dtype) - zero_points)
}

fn quantize(case: &mut Case, x: impl Math, scale: f64) -> Result<Value> {
    let dtype = case.pick(&BYTES);
    let (least, most) = dtype.range().into_inner();
    let steps = (x.into() / scale).apply(Unary::Round) + Scalar::Int(least + case.rng.i128(60..190));
    case.graph.compute(steps.at_least(Scalar::Int(least)).at_most(Scalar::Int(most)).to(dtype))
}

/// About -2 to 2.
fn real(case: &mut Case, x: Value) -> Formula {
    let zero_point = code(case, case.graph.dtype(x));
    (x.to(DType::F32) - zero_point) * (0.005 + 0.005 * case.rng.f64())
}

fn image(case: &mut Case, window: &Window, channels: usize) -> Result<Value> {
    let (rank, batch, dtype) = (window.kernel.len(), case.pick(&[1, 1, 2]), case.pick(&BYTES));
    let space = (0..rank).map(|axis| case.size(window.span(axis), if rank == 1 { 30 } else { 1 })).collect();
    case.strided(dtype, &[vec![Dim::from(batch)], space, vec![channels.into()]].concat())
}

/// A layer's input, the shape of its weights, and how to apply them.
struct Layer {
    x: Value,
    shape: Vec<usize>,
    window: Option<(Window, usize)>,
}

impl Layer {
    fn random(case: &mut Case) -> Result<Self> {
        let (rank, kind) = (case.pick(&[1, 2, 2, 2]), case.rng.u8(..4));
        let [groups, depth, filters] = match kind {
            0 => {
                let (depth, columns, dtype) =
                    (case.pick(&[1, 7, 32, 70, 2100]), case.rng.usize(2..150), case.pick(&BYTES));
                let rows = case.size(1, if depth * columns < 2000 { 30 } else { 1 });
                let batch = dims(&case.pick(&[vec![], vec![2]]));
                let x = case.strided(dtype, &[batch, vec![rows, depth.into()]].concat())?;
                return Ok(Self { x, shape: vec![depth, columns], window: None });
            }
            1 => [case.pick(&[1, 1, 3]), case.pick(&[1, 3, 8, 24]), case.pick(&[2, 16, 33])],
            _ => [case.pick(&[2, 9, 16, 32, 40, 70, 400 / rank / rank]), 1, 1],
        };
        let window = window(case, rank, if kind == 1 { &[1, 1, 2, 3] } else { &[1, 2, 3, 3, 3, 3, 5] });
        let (x, shape) =
            (image(case, &window, groups * depth)?, [&window.kernel[..], &[depth, groups * filters]].concat());
        Ok(Self { x, shape, window: Some((window, groups)) })
    }

    fn apply(self, case: &mut Case, x: Formula, weights: Formula) -> Result<Value> {
        let (x, weights) = (case.graph.compute(x)?, case.graph.compute(weights)?);
        match self.window {
            Some((window, groups)) => case.graph.conv(x, weights, window, groups),
            None => case.graph.matmul(x, weights),
        }
    }

    /// Real sums of about one, with a bias.
    fn real(case: &mut Case) -> Result<Value> {
        let layer = Self::random(case)?;
        let (columns, depth) =
            layer.shape.split_last().map(|(&columns, rest)| (columns, rest.iter().product::<usize>())).unwrap();
        let scales = case.weights(&[columns])?.apply(Unary::Abs) * (0.01 / depth as f64);
        let (x, weights) =
            (centered(case, layer.x, DType::F32) * 0.01, weights(case, &layer.shape, DType::F32)? * scales);
        let (sums, bias) = (layer.apply(case, x, weights)?, case.weights(&[columns])?);
        case.graph.compute(sums + bias)
    }
}

#[test]
fn sums_are_exact() {
    let steps = check(120, Tolerance::Each(0.0, 0.0), |case| {
        let layer = Layer::random(case)?;
        let (x, weights) = (centered(case, layer.x, DType::I32), weights(case, &layer.shape, DType::I32)?);
        layer.apply(case, x, weights)
    });
    assert_reached(
        &steps,
        &["integer matmul to int32", "integer conv", "integer depthwise [3, 3]", "integer depthwise [1, 5]"],
    );
}

/// The instruction that multiplies pairs of bytes would saturate on these.
#[test]
fn the_largest_products_are_exact() {
    // At 128 channels Winograd's sums would need over 26 bits, and at 112 they just fit.
    let layers = [(1, 64, 5, "conv"), (64, 64, 5, "depthwise"), (1, 112, 26, "winograd"), (1, 128, 26, "conv")];
    for ((groups, channels, side, kernel), weight) in
        layers.into_iter().flat_map(|layer| [(layer, -128i64), (layer, 127)])
    {
        let steps = check(1, Tolerance::Each(0.0, 0.0), |case| {
            let shape = [3, 3, channels / groups, 64];
            let weights = case.graph.constant(Tensor::from_fn(DType::I8, &shape, |_| weight.into())?);
            let x = case.given(&[1, side, side, channels], vec![255.0; side * side * channels]).to(DType::U8);
            let layer = Layer { x: weights, shape: shape.into(), window: Some((Window::new(&[3, 3]), groups)) };
            layer.apply(case, x.to(DType::I32), weights.to(DType::I32))
        });
        assert_reached(&steps, &[&format!("integer {kernel}")]);
    }
}

#[test]
fn winograd_is_exact() {
    let steps = check(8, Tolerance::Each(0.0, 0.0), |case| {
        let window = Window { strides: vec![1, 1], dilations: vec![1, 1], ..window(case, 2, &[3]) };
        let (dtype, shape) = (case.pick(&BYTES), vec![3, 3, case.pick(&[32, 37, 70]), case.pick(&[60, 64, 110])]);
        let sizes = [case.pick(&[1, 1, 2]), case.rng.usize(21..27), case.pick(&[25, 26, 39]), shape[2]];
        let x = case.strided(dtype, &dims(&sizes))?;
        let (centered, weights) = (centered(case, x, DType::I32), weights(case, &shape, DType::I32)?);
        Layer { x, shape, window: Some((window, 1)) }.apply(case, centered, weights)
    });
    assert_reached(&steps, &["integer winograd", "integer conv"]);
}

#[test]
fn means() {
    let steps = check(30, Tolerance::Overall(1e-5), |case| {
        let channels = case.rng.usize(2..150);
        let x = image(case, &Window::new(&[2, 2]), channels)?;
        let x = real(case, x);
        case.graph.compute(x).and_then(|x| case.graph.reduce(Reduction::Mean, x, &[1, 2]))
    });
    assert_reached(&steps, &["integer mean"]);
}

#[test]
fn requantised_layers() {
    let steps = check(120, Tolerance::Step, |case| {
        let sums = Layer::real(case)?;
        let activated = case.pick(&[sums.into(), sums.at_least(0.0).at_most(1.3), sums.apply(Unary::Silu)]);
        let bytes = quantize(case, activated, 0.03 * std::f64::consts::FRAC_PI_3)?;
        let (first, dtype) = (real(case, bytes), case.pick(&BYTES));
        let shape = case.graph.shape(bytes).to_vec();
        let residual = case.strided(dtype, &shape)?;
        match case.rng.u8(..3) {
            0 => Ok(bytes),
            1 => quantize(case, first.apply(Unary::Tanh), 0.011),
            _ => {
                let second = real(case, residual);
                quantize(case, first + second, 0.02)
            }
        }
    });
    let reached = |ending: &str| steps.iter().any(|step| step.ends_with(ending));
    assert!(
        ["to uint8", "to int8", "int8 + sum", "int8 + table", "float32 + map + sum"].into_iter().all(reached),
        "{steps:?}"
    );
}

#[test]
fn inverted_bottlenecks() {
    let steps = check(16, Tolerance::Each(0.0, 0.0), |case| {
        let (narrow, wide, window) = (case.pick(&[3, 8]), case.pick(&[20, 72]), window(case, 2, &[3, 3, 5]));
        let (dtype, sizes) =
            (case.pick(&BYTES), [case.pick(&[1, 2]), case.rng.usize(40..60), case.pick(&[11, 30]), narrow]);
        let (mut x, one) = (case.typed_input(dtype, &dims(&sizes)), Window::new(&[1, 1]));
        for (window, groups, filters) in
            [(one.clone(), [1, narrow], wide), (window, [wide, 1], wide), (one, [1, wide], narrow)]
        {
            let shape = [&window.kernel[..], &[groups[1], filters]].concat();
            let (centered, weights) = (centered(case, x, DType::F32), weights(case, &shape, DType::F32)?);
            let sums = Layer { x, shape, window: Some((window, groups[0])) }.apply(case, centered, weights)?;
            // No sum is then near a tie, so that every layer is exact.
            x = quantize(case, sums + 0.5, 1024.0)?;
        }
        Ok(x)
    });
    assert!(steps.iter().any(|step| step.matches('→').count() == 2), "{steps:?}");
}

#[test]
fn layers_with_real_results() {
    check(60, Tolerance::Overall(1e-5), |case| Layer::real(case).and_then(|sums| case.epilogue(sums)));
}

#[test]
fn dynamic_quantisation() {
    let steps = check(40, Tolerance::Overall(1e-5), |case| {
        let (rows, depth, columns) = (case.size(1, 8), case.pick(&[5, 64, 300]), case.rng.usize(2..99));
        let (x, axes) = (case.input(&[rows, depth.into()]), case.pick(&[vec![0, 1], vec![1]]));
        let (least, most) =
            (case.graph.reduce(Reduction::Min, x, &axes)?, case.graph.reduce(Reduction::Max, x, &axes)?);
        let scale = case.graph.compute((most - least) / 255.0)?;
        let zero_point =
            case.graph.compute((-least / scale).apply(Unary::Round).at_least(0.0).at_most(255.0).to(DType::U8))?;
        let steps = (x / scale).apply(Unary::Round) + zero_point.to(DType::F32);
        let x = case.graph.compute(steps.at_least(0.0).at_most(255.0).to(DType::U8))?;
        let weights = weights(case, &[depth, columns], DType::I32)?;
        let sums = Layer { x, shape: Vec::new(), window: None }.apply(
            case,
            x.to(DType::I32) - zero_point.to(DType::I32),
            weights,
        )?;
        let (scales, bias) = (case.weights(&[columns])?, case.weights(&[columns])?);
        case.graph.compute(sums.to(DType::F32) * (scale * scales) + bias)
    });
    assert_reached(&steps, &["range", "integer quantize", "integer matmul to float32"]);
}

#[test]
fn padding_moves_into_the_window() {
    let steps = check(20, Tolerance::Each(0.0, 0.0), |case| {
        let (window, fill) = (window(case, 2, &[1, 3]), 7i64);
        let (x, shape) = (image(case, &window, 5)?, [&window.kernel[..], &[5, 9]].concat());
        let x = case.graph.pad(x, &dims(&[0, 1, 2, 0]), &dims(&[0, 2, 0, 0]), PadMode::Constant(fill.into()))?;
        let (zero_point, weights) = (case.pick(&[fill, fill, 9]), weights(case, &shape, DType::I32)?);
        Layer { x, shape, window: Some((window, 1)) }.apply(case, x.to(DType::I32) - zero_point, weights)
    });
    assert_reached(&steps, &["integer conv"]);
}

#[test]
fn pools() {
    let steps = check(60, Tolerance::Step, |case| {
        let (rank, channels, reduction) =
            (case.pick(&[1, 2, 2]), case.rng.usize(2..90), case.pick(&[Reduction::Max, Reduction::Sum]));
        let window = window(case, rank, &[2, 3, 5]);
        let window = Window { before: dims(&vec![1; rank]), after: dims(&vec![0; rank]), ..window };
        let x = image(case, &window, channels)?;
        let x = real(case, x);
        let pooled = case.graph.compute(x).and_then(|x| case.graph.pool(reduction, x, window))?;
        quantize(case, pooled, 0.07)
    });
    assert_reached(&steps, &["integer max pool", "integer depthwise"]);
}

#[test]
fn maps() {
    let steps = check(120, Tolerance::Step, |case| {
        let (shape, kind) = ([case.size(1, 3), case.size(1, 9)], case.rng.u8(..5));
        let mut operand = |dtypes: &[DType]| {
            let dtype = case.pick(dtypes);
            case.strided(dtype, &shape).and_then(|x| {
                let x = if dtype.is_float() { x.into() } else { real(case, x) };
                case.graph.compute(x)
            })
        };
        let formula = match (kind, operand(&BYTES)?) {
            (0, x) => x * x.apply(Unary::Sigmoid),
            (1, x) => (x - operand(&BYTES)?).at_least(-1.0),
            (2, x) => x * operand(&[DType::U8, DType::I8, DType::I16, DType::F32])?,
            (3, x) => return case.graph.compute((x * 200.0).to(DType::I16)),
            _ => operand(&[DType::F32])?.into(),
        };
        quantize(case, formula, 0.013)
    });
    assert_reached(&steps, &["integer table", "integer sum", "integer map", "integer quantize"]);
}

#[test]
fn requantising_to_the_same_scale_costs_nothing() {
    let steps = check(1, Tolerance::Each(0.0, 0.0), |case| {
        let x = case.typed_input(DType::U8, &dims(&[6, 20]));
        let turned =
            case.graph.compute((x.to(DType::F32) - 9.0) * 0.3).and_then(|real| case.graph.transpose(real, &[1, 0]))?;
        case.graph.compute(((turned / 0.3).apply(Unary::Round) + 9.0).at_least(0.0).at_most(255.0).to(DType::U8))
    });
    assert_eq!(steps, ["copy"]);
}

#[test]
fn sixteen_bit_activations() {
    let steps = check(30, Tolerance::Overall(1e-5), |case| {
        let (window, channels) = (window(case, 2, &[1, 3]), case.pick(&[3, 16, 33, 150]));
        let shape = [window.kernel[0], window.kernel[1], channels, case.pick(&[5, 20, 70])];
        let size = [1, 7, 8, channels];
        let (is_extreme, count) = (case.rng.bool(), size.iter().product());
        let levels = (0..count).map(|_| if is_extreme { i16::MIN } else { case.rng.i16(..) }.into()).collect();
        let x = case.given(&size, levels).to(DType::I16).to(DType::F32) * 1e-3;
        let weights = match is_extreme {
            true => case.graph.constant(Tensor::new(&shape, vec![i8::MIN; shape.iter().product()])?),
            false => codes(case, DType::I8, &shape)?,
        };
        let (x, weights) = (case.graph.compute(x)?, case.graph.compute(weights.to(DType::F32) * 0.01)?);
        case.graph.conv(x, weights, window, 1)
    });
    // The deepest sums could overflow, and stay in floats.
    assert_reached(&steps, &["integer conv [3, 3] of int16", "integer conv [1, 1] of int16", "conv"]);
}
