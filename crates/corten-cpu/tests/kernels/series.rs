//! Resizing, running totals, ranking, scattering, recurrent cells and packed weights.

use corten_ir::{Alignment, Binary, CellStep, DType, Dim, Filter, Graph, Math, Real, Reduction, Rounding, Sampling};
use corten_ir::{Tensor, Type, Unary, dims};

use crate::harness::{Tolerance, assert_reached, check};

#[test]
fn resize() {
    let steps = check(60, Tolerance::Overall(1e-5), |case| {
        let filter = case.pick(&[Filter::Nearest(Rounding::Down), Filter::Linear, Filter::Cubic(Real(-0.75))]);
        let dtype = if let Filter::Nearest(_) = filter { case.pick(&[DType::F32, DType::U8]) } else { DType::F32 };
        let shape = [case.size(1, 1), case.size(2, 1), case.size(1, 2)];
        let alignment = case.pick(&[Alignment::HalfPixel, Alignment::Corners, Alignment::Origin]);
        let sampling = Sampling { antialias: case.rng.bool(), ..Sampling::new(filter, alignment) };
        let (x, first) = (case.strided(dtype, &shape)?, case.rng.usize(..2));
        case.graph.resize(x, &[(first, &shape[first] * 2, sampling), (first + 1, &shape[first + 1] / 2 + 1, sampling)])
    });
    assert_reached(&steps, &["resize"]);
}

#[test]
fn bytes_are_resized_as_floats() {
    let steps = check(10, Tolerance::Step, |case| {
        let (dtype, filter) =
            (case.pick(&[DType::U8, DType::I8]), case.pick(&[Filter::Linear, Filter::Cubic(Real(-0.75))]));
        let (shape, sampling) =
            ([case.size(5, 1), case.size(5, 1), 3.into()], Sampling::new(filter, Alignment::HalfPixel));
        let x = case.strided(dtype, &shape)?;
        case.graph.resize(x, &[(0, &shape[0] * 2, sampling), (1, &shape[1] * 2, sampling)])
    });
    assert_reached(&steps, &["resize"]);
}

#[test]
fn serial_primitives() {
    let steps = check(200, Tolerance::Overall(1e-5), |case| {
        let dtype = case.pick(&[DType::F32, DType::I64, DType::I32, DType::U8]);
        let shape = [case.size(4, 1), case.pick(&[1, 3]).into(), case.size(2, 4)];
        let (x, axis) = (case.strided(dtype, &shape)?, case.pick(&[0, 2]));
        let reduction = case.pick(&[Reduction::Sum, Reduction::Min, Reduction::Max]);
        let count = case.pick(&[Dim::ONE, &shape[axis] / 2, shape[axis].clone()]);
        match case.rng.u8(..4) {
            0 => case.graph.accumulate(reduction.combine(), x, axis),
            1 => case.graph.top(x, axis, count, case.rng.bool()),
            2 => case.graph.reduce(reduction, x, &[1, axis]),
            _ => {
                let updates = case.strided(dtype, &[&[5.into()], &shape[1..]].concat())?;
                let (indices, combine) =
                    (case.typed_input(DType::I64, &dims(&[5])), case.pick(&[None, Some(Binary::Mul)]));
                case.graph.scatter(x, indices, updates, combine)
            }
        }
    });
    assert_reached(&steps, &["accumulate", "rank", "reduce", "scatter"]);
}

#[test]
fn suppression() {
    let steps = check(10, Tolerance::Overall(0.0), |case| {
        let count = case.size(1, 3);
        let (boxes, scores) =
            (case.input(&[2.into(), count.clone(), 4.into()]), case.input(&[2.into(), 3.into(), count]));
        let limits = [case.graph.scalar(DType::F32, 0.3)?, case.input(&[])];
        case.graph.suppress([boxes, scores, limits[0], limits[1]], 9.into())
    });
    assert_reached(&steps, &["suppress"]);
}

#[test]
fn recurrent_cells() {
    let mut scratch = Graph::default();
    let [x, h, c, gate, fresh] = std::array::from_fn(|lane| scratch.input(lane, Type::new(DType::F32, Vec::new())));
    let updates = [c * (gate * 0.1).apply(Unary::Sigmoid) + x, (fresh * 0.02 + c).apply(Unary::Tanh) - h * 0.1];
    let [memory, output] =
        updates.map(|update| scratch.compute(update).and_then(|value| scratch.as_expr(value)).unwrap());
    let cell = vec![CellStep::Multiply(0), CellStep::Update(1, memory), CellStep::Update(0, output)];
    let steps = check(20, Tolerance::Overall(1e-4), |case| {
        let (len, batch, width) = (case.size(1, 1), case.pick(&[1, 3, 50]), case.pick(&[5, 16, 70, 130]));
        let sequence = case.strided(DType::F32, &[&[len / 4 + 1], &dims(&[batch, 1, width])[..]].concat())?;
        let (state, weights) = (case.input(&dims(&[batch, 2, width])), case.weights(&[width, 2, width])?);
        case.graph.recurrent(cell.clone(), sequence, state, &[weights])
    });
    assert_reached(&steps, &["recurrent"]);
}

#[test]
fn packed_weights() {
    let steps = check(80, Tolerance::Overall(2e-5), |case| {
        let (bits, block, blocks) = (case.pick(&[2, 4, 8]), case.pick(&[16, 32, 128]), case.rng.usize(1..6));
        let (columns, depth) = (case.rng.usize(2..150), blocks * block - case.pick(&[0, 0, 5]));
        let bytes = Tensor::from_fn(DType::U8, &[columns, blocks, block * bits / 8], |_| case.rng.i64(0..256).into())?;
        let scales =
            if case.rng.u8(..5) == 0 { case.input(&dims(&[blocks])) } else { case.weights(&[columns, blocks])? };
        let zero_points =
            if case.rng.bool() { case.weights(&[columns, blocks])? } else { case.graph.scalar(DType::F32, 3.0)? };
        let rows = [1.into(), 2.into(), case.size(1, 2)];
        let shape = [Dim::ONE, case.pick(&rows), depth.into()];
        let (x, graph) = (case.strided(DType::F32, &shape)?, &mut case.graph);
        let packed = graph.constant(bytes);
        let weights = graph.unpack(bits, packed, scales, zero_points)?;
        let weights = graph.reshape(weights, &dims(&[columns, blocks * block]))?;
        let weights = graph.slice(weights, 1, 0, depth, 1).and_then(|weights| graph.transpose(weights, &[1, 0]))?;
        let product =
            graph.matmul(x, weights).and_then(|product| graph.compute(product / f64::from(1 << (bits + 4))))?;
        case.epilogue(product)
    });
    assert_reached(&steps, &["matmul 2-bit", "matmul 4-bit", "matmul 8-bit", "unpack"]);
}

#[test]
fn maps_of_every_type_are_exact() {
    use Binary::*;
    let steps = check(400, Tolerance::Overall(0.0), |case| {
        let (dtype, result) = (case.pick(&DType::ALL[..13]), case.pick(&DType::ALL[..11]));
        let shape = [case.size(1, 6), case.size(1, 1)];
        let (a, b) = (case.strided(dtype, &shape)?, case.input(&shape[1..]));
        let arithmetic = [Add, Sub, Mul, Min, Max, Equal, Less, LessOrEqual, Div, Mod];
        let op =
            case.pick(&[&arithmetic[..], if dtype.is_float() { &[] } else { &[And, Or, Xor, ShiftRight] }].concat());
        case.graph.compute(a.combine(op, (b * 3.0).to(dtype)).to(result))
    });
    assert_reached(&steps, &["scalar map"]);
}
