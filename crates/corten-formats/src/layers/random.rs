//! Random numbers as a hash of their position, so that a call draws the same ones on every backend and plan.

use std::f64::consts::TAU;

use corten_ir::{Binary, DType, Dim, Graph, Math, Result, Unary, Value};

/// Mixes the bits of each `uint32`, by the constants of Wellons' `lowbias32`.
pub fn scramble(graph: &mut Graph, mut x: Value) -> Result<Value> {
    for (shift, factor) in [(16, 0x7feb_352d), (15, 0x846c_a68b), (16, 1)] {
        x = graph.compute(x.combine(Binary::Xor, x.combine(Binary::ShiftRight, shift)) * factor)?;
    }
    Ok(x)
}

/// `float32` numbers strictly between 0 and 1, which follow from `key`, a `uint32` scalar.
pub fn uniform(graph: &mut Graph, key: Value, shape: &[Dim]) -> Result<Value> {
    let (key, positions) = (scramble(graph, key)?, graph.iota(shape.iter().product::<Dim>())?);
    let bits = graph.compute(positions.to(DType::U32) + key).and_then(|bits| scramble(graph, bits))?;
    let bits = graph.compute(bits.combine(Binary::Xor, key)).and_then(|bits| scramble(graph, bits))?;
    let unit = graph.compute((bits.combine(Binary::ShiftRight, 9).to(DType::F32) + 0.5) / f64::from(1 << 23))?;
    graph.reshape(unit, shape)
}

/// Standard normal `float32` numbers, by the Box-Muller transform.
pub fn normal(graph: &mut Graph, key: Value, shape: &[Dim]) -> Result<Value> {
    let other_key = graph.compute(!key)?;
    let (radius, angle) = (uniform(graph, key, shape)?, uniform(graph, other_key, shape)?);
    graph.compute((radius.apply(Unary::Log) * -2.0).apply(Unary::Sqrt) * (angle * TAU).apply(Unary::Cos))
}
