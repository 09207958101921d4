//! Packing codes into words, and back.

use corten_ir::{Binary, DType, Graph, Math, Reduction, Result, Tensor, Value, bail, ensure};

use super::Call;
use crate::layers::searching::read_size;
use crate::layers::shapes::{fit, join_axes};

operators! {
    "Pack" => pack,
    "Unpack" => unpack,
}

/// How codes are packed: `group` digits of `radix` make a number of `width` bits.
struct Packing {
    radix: i64,
    group: u32,
    width: u32,
}

impl Packing {
    fn of(op: &Call) -> Result<Self> {
        let (radix, group) = match op.int("bits") {
            Some(bits) => (2i64.saturating_pow(bits as u32), 1),
            None => (op.required("radix", Call::int)?, op.required("group_size", Call::int)?.clamp(0, 64) as u32),
        };
        match radix.checked_pow(group) {
            Some(numbers @ 2..) if (2..=256).contains(&radix) => {
                Ok(Self { radix, group, width: (numbers - 1).ilog2() + 1 })
            }
            _ => bail!(Model, "groups of {group} digits of radix {radix} cannot be packed"),
        }
    }
}

fn powers(graph: &mut Graph, radix: i64, count: u32) -> Result<Value> {
    Ok(graph.constant(Tensor::new(&[count as usize], (0..count).map(|power| radix.pow(power)).collect())?))
}

/// Replaces each number of the last axis by its `count` digits, lowest first.
fn digits(graph: &mut Graph, x: Value, radix: i64, count: u32) -> Result<Value> {
    let (rank, powers) = (graph.rank(x), powers(graph, radix, count)?);
    let digits = graph.unsqueeze(x, rank).and_then(|x| graph.compute((x / powers).combine(Binary::Rem, radix)))?;
    join_axes(graph, digits, rank - 1)
}

/// The inverse of [`digits`]. A last, partial number is filled with zeros.
fn numbers(graph: &mut Graph, x: Value, radix: i64, count: u32) -> Result<Value> {
    let (last, powers) = (graph.rank(x) - 1, powers(graph, radix, count)?);
    let len = graph.shape(x)[last].ceil_div(count as usize);
    let whole = fit(graph, x, last, &len * count as usize, 0.0)?;
    let grouped = graph.reshape(whole, &[&graph.shape(x)[..last], &[len, (count as usize).into()]].concat())?;
    let sums = graph.compute(grouped * powers).and_then(|terms| graph.reduce(Reduction::Sum, terms, &[last + 1]))?;
    graph.squeeze(sums, &[last + 1])
}

/// Applies `change` to the input as `int64` rows, and gives the result the type `dtype`.
fn along_codes(
    graph: &mut Graph,
    op: &Call,
    dtype: DType,
    change: impl Fn(&mut Graph, Value) -> Result<Value>,
) -> Result<Value> {
    let x = graph.cast(op.input(0)?, DType::I64)?;
    let (axis, last) = (op.axis(-1, graph.rank(x))?, graph.rank(x) - 1);
    let changed = graph.move_axis(x, axis, last).and_then(|rows| change(graph, rows))?;
    graph.move_axis(changed, last, axis).and_then(|result| graph.cast(result, dtype))
}

fn pack(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (Packing { radix, group, width }, word) = (Packing::of(op)?, op.dtype("output_type")?.unwrap_or(DType::U8));
    ensure!(matches!(word, DType::U8 | DType::U32), Model, "codes cannot be packed into {word}");
    along_codes(graph, op, word, |graph, codes| {
        let bits = numbers(graph, codes, radix, group).and_then(|groups| digits(graph, groups, 2, width))?;
        numbers(graph, bits, 2, word.bits() as u32)
    })
}

fn unpack(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (Packing { radix, group, width }, word) = (Packing::of(op)?, graph.dtype(op.input(0)?));
    ensure!(matches!(word, DType::U8 | DType::U32), Model, "codes cannot be packed into {word}");
    let count = read_size(graph, op.input(1)?)?;
    along_codes(graph, op, DType::U8, |graph, words| {
        let groups = digits(graph, words, 2, word.bits() as u32).and_then(|bits| numbers(graph, bits, 2, width))?;
        let codes = digits(graph, groups, radix, group)?;
        graph.slice(codes, graph.rank(codes) - 1, 0, &count, 1)
    })
}
