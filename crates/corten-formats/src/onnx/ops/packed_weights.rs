//! Weights that are packed into fewer bits than a byte.

use corten_ir::{DType, Dim, Graph, Math, Result, Tensor, Value, bail, ensure};

use super::Call;
use crate::layers::shapes::{self, fit, flat, join_axes, repeat, split_axis};

operators! {
    "com.microsoft.GatherBlockQuantized" => gather_block_quantized,
    "com.microsoft.MatMulBnb4" => matmul_bnb4,
    "com.microsoft.MatMulNBits" => matmul_n_bits,
}

/// The first `count` codes of each row, as numbers of `dtype`.
fn codes(graph: &mut Graph, packed: Value, bits: i64, dtype: DType, count: &Dim) -> Result<Value> {
    let (one, zero) = (graph.scalar(dtype, 1.0)?, graph.scalar(dtype, 0.0)?);
    let all = graph.unpack(bits as usize, packed, one, zero)?;
    graph.slice(all, graph.rank(all) - 1, 0, count, 1)
}

/// Rows of packed codes as real numbers. `scales` has one entry for each `block` codes, and so have the zero points,
/// which may be packed too.
fn dequantize_rows(
    graph: &mut Graph,
    [packed, scales]: [Value; 2],
    zero_points: Option<Value>,
    bits: i64,
    block: i64,
) -> Result<Value> {
    ensure!(matches!(bits, 2 | 4 | 8), Unsupported, "weights of {bits} bits");
    ensure!((8..1 << 30).contains(&block) && block % 8 == 0, Model, "there are no blocks of {block} weights");
    let (dtype, last) = (graph.dtype(scales), shapes::axis(-1, graph.rank(scales).min(graph.rank(packed)))?);
    let blocks = graph.shape(scales)[last].clone();
    let zero_points = match zero_points {
        Some(packed) if graph.dtype(packed) == DType::U8 => codes(graph, packed, bits, dtype, &blocks)?,
        Some(plain) => plain,
        None => graph.scalar(dtype, 1i64 << (bits - 1))?,
    };
    let packed = fit(graph, packed, last, &blocks * (block * bits / 8), 0.0)?;
    let packed = split_axis(graph, packed, last, blocks)?;
    graph.unpack(bits as usize, packed, scales, zero_points).and_then(|real| join_axes(graph, real, last))
}

fn matmul_n_bits(graph: &mut Graph, op: &Call) -> Result<Value> {
    ensure!(op.optional(4).is_none(), Unsupported, "weights reordered by g_idx");
    let [a, packed, scales] = op.inputs()?;
    let (depth, columns) = (op.required("K", Call::int)?, op.required("N", Call::int)?);
    let mut rows = |x: Value| flat(graph, x).and_then(|x| split_axis(graph, x, 0, columns));
    let (operands, zero_points) = ([rows(packed)?, rows(scales)?], op.optional(3).map(rows).transpose()?);
    let (bits, block) = (op.int("bits").unwrap_or(4), op.required("block_size", Call::int)?);
    let weights = dequantize_rows(graph, operands, zero_points, bits, block)?;
    let weights = graph.slice(weights, 1, 0, depth, 1).and_then(|weights| graph.transpose(weights, &[1, 0]))?;
    shapes::matmul(graph, a, weights).and_then(|product| graph.compute(product + op.input_or(5, 0.0)))
}

fn gather_block_quantized(graph: &mut Graph, op: &Call) -> Result<Value> {
    let [data, indices, scales] = op.inputs()?;
    let (rank, dtype, block) = (graph.rank(data), graph.dtype(scales), op.int("block_size").unwrap_or(128));
    let axis = shapes::axis(op.int("gather_axis").unwrap_or(0), rank)?;
    let blocked = shapes::axis(op.int("quantize_axis").unwrap_or(1), rank)?;
    let fits = [scales].into_iter().chain(op.optional(3)).all(|own| graph.rank(own) == rank);
    ensure!(fits, Model, "its scales or zero points do not fit {:?}", graph.shape(data));

    // An index outside the table gives zeros.
    let size = graph.shape(data)[axis].clone();
    let indices = graph.cast(indices, DType::I64)?;
    let known = graph.compute(indices.below(&size) & !indices.below(&size * -1))?;
    let indices = graph.compute(known.pick(indices, 0))?;
    let known = graph.reshape(known, &[graph.shape(known), &vec![Dim::ONE; rank - axis - 1]].concat())?;

    let real = if graph.dtype(data) == DType::U8 {
        ensure!(axis == 0 && blocked + 1 == rank && rank > 1, Model, "packed rows are gathered whole");
        let mut rows = |x: Value| graph.gather(x, indices, 0);
        let (operands, zero_points) = ([rows(data)?, rows(scales)?], op.optional(3).map(rows).transpose()?);
        let bits = op.int("bits").unwrap_or(4);
        let real = dequantize_rows(graph, operands, zero_points, bits, block)?;
        graph.slice(real, graph.rank(real) - 1, 0, &graph.shape(data)[blocked] * (8 / bits), 1)?
    } else {
        let len = graph.shape(data)[blocked].clone();
        let block = if block == 0 { len.clone() } else { block.into() };
        let mut spread = |x: Value| {
            if axis == blocked {
                let from_start = indices.below(0).pick(indices + &size, indices);
                return graph.compute(from_start / &block).and_then(|blocks| graph.gather(x, blocks, axis));
            }
            let rows = if graph.shape(x)[axis].is(1) { graph.compute(indices * 0)? } else { indices };
            let picked = graph.gather(x, rows, axis)?;
            let along = if blocked < axis { blocked } else { graph.rank(picked) + blocked - rank };
            repeat(graph, picked, along, &block).and_then(|picked| graph.slice(picked, along, 0, &len, 1))
        };
        let (scales, zero_points) = (spread(scales)?, op.optional(3).map(spread).transpose()?);
        let codes = graph.gather(data, indices, axis)?.to(dtype);
        graph.compute(zero_points.map_or(codes.clone(), |zero_points| codes - zero_points.to(dtype)) * scales)?
    };
    graph.compute(known.pick(real, 0.0))
}

/// The levels of bitsandbytes' two 4-bit types. The second half of FP4 is the first, negated.
const FP4: [f32; 8] = [0.0, 1.0 / 192.0, 2.0 / 3.0, 1.0, 1.0 / 3.0, 0.5, 1.0 / 6.0, 0.25];
#[rustfmt::skip]
const NF4: [f32; 16] = [
    -1.0, -0.696_192_8, -0.525_073_05, -0.394_917_5, -0.284_441_38, -0.184_773_43, -0.091_050_036, 0.0,
    0.079_580_3, 0.160_930_2, 0.246_112_3, 0.337_915_24, 0.440_709_83, 0.562_617, 0.722_956_84, 1.0,
];

fn matmul_bnb4(graph: &mut Graph, op: &Call) -> Result<Value> {
    let [a, packed, scales] = op.inputs()?;
    let level: fn(usize) -> f32 = match op.required("quant_type", Call::int)? {
        0 => |code| if code < 8 { FP4[code] } else { -FP4[code - 8] },
        1 => |code| NF4[code],
        other => bail!(Model, "there is no quant_type {other}"),
    };
    // Each byte's two levels, high bits first.
    let pair =
        |index: usize| f64::from(level(if index.is_multiple_of(2) { index / 32 } else { index / 2 % 16 })).into();
    let table = graph.constant(Tensor::from_fn(graph.dtype(scales), &[256, 2], pair)?);
    let levels = graph.gather(table, packed, 0).and_then(|levels| flat(graph, levels))?;

    let (depth, columns) = (Dim::from(op.required("K", Call::int)?), Dim::from(op.required("N", Call::int)?));
    let (blocks, count) = (graph.count(scales), &depth * &columns);
    let levels = fit(graph, levels, 0, &blocks * op.required("block_size", Call::int)?, 0.0)?;
    let (levels, scales) = (split_axis(graph, levels, 0, blocks)?, shapes::along_axis(graph, scales, 0, 2)?);
    let weights = graph.compute(levels * scales).and_then(|weights| flat(graph, weights))?;
    let weights = graph.slice(weights, 0, 0, count, 1).and_then(|weights| graph.reshape(weights, &[columns, depth]))?;
    let weights = graph.transpose(weights, if op.int("transB") == Some(0) { &[0, 1] } else { &[1, 0] })?;
    shapes::matmul(graph, a, weights)
}
