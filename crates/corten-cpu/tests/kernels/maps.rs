//! Elementwise maps and the vectorised functions.

use corten_ir::{Binary, DType, Dim, Unary};

use crate::harness::{Tolerance, assert_reached, check};

#[test]
fn random_expressions() {
    let steps = check(200, Tolerance::Overall(1e-5), |case| {
        let dtype = case.pick(&[DType::F32, DType::F32, DType::F32, DType::I32]);
        let spread = case.pick(&[1, 12]);
        let shape = [case.pick(&[1, 3]).into(), case.size(1, 1), case.size(1, spread)];
        let mut pool = vec![case.strided(dtype, &shape)?];
        for _ in 0..3 {
            let own = shape.clone().map(|size| if case.rng.bool() { size } else { Dim::ONE });
            let stored = case.pick(&[dtype, dtype, DType::U8, DType::I64, DType::Bool]);
            let input = case.strided(stored, &own)?;
            pool.extend([case.graph.cast(input, dtype)?, case.graph.scalar(dtype, case.rng.f64() * 4.0 - 2.0)?]);
        }
        for _ in 0..case.rng.usize(1..14) {
            let (last, [a, b]) = (pool[pool.len() - 1], [(); 2].map(|()| case.pick(&pool)));
            let (a, b) = if case.rng.bool() { (last, a) } else { (b, last) };
            let op = case.pick(&[Binary::Add, Binary::Sub, Binary::Mul, Binary::Min, Binary::Max]);
            pool.push(match case.rng.u8(..6) {
                0 => {
                    let op = case.pick(&[Unary::Neg, Unary::Abs, Unary::Tanh]);
                    case.graph.unary(op, last)?
                }
                1 => {
                    let comparison = case.pick(&[Binary::Less, Binary::LessOrEqual, Binary::Equal]);
                    let condition = case.graph.binary(comparison, pool[0], pool[1])?;
                    case.graph.select(condition, a, b)?
                }
                _ => case.graph.binary(op, a, b)?,
            });
        }
        case.graph.binary(Binary::Add, pool[0], pool[pool.len() - 1])
    });
    assert_reached(&steps, &["map", "scalar map"]);
}

#[test]
fn functions_are_right_to_a_few_last_places_over_the_whole_range() {
    use Unary::*;
    let magnitudes =
        (-1600..1600).map(|step| 1.02f32.powi(step)).chain([0.0, 1e-40, 0.5, 2.5, 88.7, f32::MAX, f32::INFINITY]);
    let points: Vec<f32> = magnitudes.flat_map(|x| [x, -x]).chain([f32::NAN]).collect();
    let relative = [Neg, Abs, Sign, Floor, Ceil, Round, Sqrt, Exp, Log, Log1p, Tanh, Erf, Tan].map(|op| (op, 1e-44));
    let absolute = [Sigmoid, Silu, Gelu, GeluTanh, Sin, Cos].map(|op| (op, 1.5e-7));
    for (op, amount) in relative.into_iter().chain(absolute) {
        println!("{op:?}");
        check(1, Tolerance::Each(4e-7, amount), |case| {
            // Zero times infinity has no right answer.
            let defined = |x: &f32| *x != f32::NEG_INFINITY || !matches!(op, Silu | Gelu | GeluTanh);
            let points: Vec<f32> = points.iter().copied().filter(defined).collect();
            let x = case.given(&[points.len()], points);
            case.graph.unary(op, x)
        });
    }
}

#[test]
fn fractional_powers_are_right_over_the_whole_range() {
    let special = [0.0, 1.0, -2.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
    let points = Vec::from_iter((-400..400).map(|step| 1.08f32.powi(step)).chain(special));
    for power in [-0.75, 1.0 / 3.0, 2.2] {
        check(1, Tolerance::Each(1e-5, 0.0), |case| {
            let x = case.given(&[points.len()], points.clone());
            case.graph.binary_scalar(Binary::Pow, x, power)
        });
    }
}

#[test]
fn binary_operations_agree_on_special_values() {
    use Binary::*;
    let special = [0.0, 1.5, -2.0, 7.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
    for op in [Add, Sub, Mul, Div, Rem, Mod, Pow, Min, Max, Equal, Less, LessOrEqual] {
        check(8, Tolerance::Each(if op == Pow { 5e-7 } else { 2e-7 }, 0.0), |case| {
            let a = case.given(&[49], special.iter().flat_map(|&x| [x; 7]).collect());
            let constant = f64::from(case.pick(&special));
            let b = if case.rng.bool() {
                case.given(&[49], special.repeat(7))
            } else {
                case.graph.scalar(DType::F32, constant)?
            };
            let result = case.graph.binary(op, a, b)?;
            case.graph.cast(result, DType::F32)
        });
    }
}

#[test]
fn casts_of_floats_agree_to_the_bit() {
    let ordinary = (-300..300).map(|step| step as f32 * 0.37 * 1.03f32.powi(step));
    for extremes in [vec![-0.0, 1e-40, 65520.0, 3e9], vec![1e19, -1e30, f32::INFINITY, f32::NAN]] {
        let points = Vec::from_iter(ordinary.clone().chain(extremes));
        for dtype in [DType::Bool, DType::I32, DType::I64, DType::U32, DType::F16, DType::F64] {
            check(1, Tolerance::Each(0.0, 0.0), |case| {
                let x = case.given(&[points.len()], points.clone());
                case.graph.cast(x, dtype)
            });
        }
    }
}

#[test]
fn integer_division_agrees_for_every_sign() {
    let special = [0.0, 1.0, -1.0, 3.0, -7.0, 20.0, i64::MIN as f32];
    for op in [Binary::Div, Binary::Rem, Binary::Mod, Binary::Min, Binary::Max] {
        check(1, Tolerance::Each(0.0, 0.0), |case| {
            let a = case.given(&[49], special.iter().flat_map(|&x| [x; 7]).collect());
            let b = case.given(&[49], special.repeat(7));
            let (a, b) = (case.graph.cast(a, DType::I64)?, case.graph.cast(b, DType::I64)?);
            case.graph.binary(op, a, b)
        });
    }
}
