//! Changes of element type.

use corten_ir::{Binary, DType, Graph, Math, Result, Unary, Value, bail, error};

use super::Call;

operators! {
    "BitCast" => |graph, op| graph.reinterpret(op.input(0)?, target(op)?),
    "Cast" => |graph, op| cast(graph, op, op.input(0)?, target(op)?),
    "CastLike" => |graph, op| cast(graph, op, op.input(0)?, graph.dtype(op.input(1)?)),
}

fn target(op: &Call) -> Result<DType> {
    op.dtype("to")?.ok_or_else(|| error!(Model, "the attribute to is missing"))
}

/// Casts by the operator's rules for 8-bit floats.
pub(super) fn cast(graph: &mut Graph, op: &Call, x: Value, dtype: DType) -> Result<Value> {
    let saturates = op.int("saturate") != Some(0);
    let wide = if graph.dtype(x) == DType::F64 { DType::F64 } else { DType::F32 };
    match dtype {
        _ if dtype == graph.dtype(x) => Ok(x),
        DType::F8E8M0 => to_power_of_two(graph, x, op.text("round_mode").unwrap_or("up"), saturates),
        _ if dtype.is_float() && dtype.is_narrow() && saturates => {
            let x = graph.cast(x, wide)?;
            let clamped = x.at_least(-dtype.largest()).at_most(dtype.largest());
            // Until opset 24, infinity becomes NaN in the types that have one zero.
            let spares_infinity = (19..24).contains(&op.opset()) && matches!(dtype, DType::F8E4M3Uz | DType::F8E5M2Uz);
            let is_infinite = x.apply(Unary::Abs).equals(f64::INFINITY);
            graph.compute((if spares_infinity { is_infinite.pick(x, clamped) } else { clamped }).to(dtype))
        }
        // ONNX leaves a float that does not fit undefined. It becomes zero, as in ml_dtypes.
        _ if !dtype.is_float() && dtype.is_narrow() && graph.dtype(x).is_float() => {
            let (x, (least, most)) = (graph.cast(x, wide)?, dtype.range().into_inner());
            graph.compute((x.above(least as f64 - 1.0) & x.below(most as f64 + 1.0)).pick(x, 0.0).to(dtype))
        }
        _ => graph.cast(x, dtype),
    }
}

/// An 8-bit exponent is a `float32`'s own, once its mantissa has been rounded away.
fn to_power_of_two(graph: &mut Graph, x: Value, rounding: &str, saturates: bool) -> Result<Value> {
    let carry = match rounding {
        "up" => (1 << 23) - 1,
        "nearest" => 1 << 22,
        "down" => 0,
        _ => bail!(Model, "there is no round_mode {rounding:?}"),
    };
    let x = graph.cast(x, DType::F32)?;
    let bits = graph.reinterpret(x, DType::U32)?;
    let exponent = ((bits & 0x7fff_ffff) + carry).combine(Binary::ShiftRight, 23).at_most(255 - i64::from(saturates));
    let is_number = if saturates { x.equals(x) } else { x.above(0.0) };
    let byte = graph.compute(is_number.pick(exponent, 255).to(DType::U8))?;
    graph.reinterpret(byte, DType::F8E8M0)
}
