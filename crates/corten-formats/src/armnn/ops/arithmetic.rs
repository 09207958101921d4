//! Elementwise layers.

use corten_ir::{Binary, DType, Graph, Math, Result, Unary, Value, bail};

use super::Call;
use crate::flatbuffer::Field::{self, Byte, Float};
use crate::layers::activations::{elu, hard_swish, leaky_relu, softplus};

const OPERATION: [Field; 1] = [Byte("operation")];

layers! {
    47 "Abs" => |graph, op| unary(graph, op, 0),
    1 "Activation" [Byte("function"), Float("a"), Float("b")] => activation,
    2 "Addition" => |graph, op| binary(graph, op, 0),
    62 "Cast" => |graph, op| op.number(graph, 0),
    53 "Comparison" OPERATION => |graph, op| compare(graph, op, op.options.int("operation")),
    38 "Dequantize" => |graph, op| op.real(graph, 0),
    17 "Division" => |graph, op| binary(graph, op, 1),
    70 "ElementwiseBinary" OPERATION => |graph, op| binary(graph, op, op.options.int("operation")),
    55 "ElementwiseUnary" OPERATION => |graph, op| unary(graph, op, op.options.int("operation")),
    19 "Equal" => |graph, op| compare(graph, op, 0),
    24 "Floor" => |graph, op| op.real(graph, 0).and_then(|x| graph.unary(Unary::Floor, x)),
    25 "Greater" => |graph, op| compare(graph, op, 1),
    60 "LogicalBinary" OPERATION => |graph, op| {
        graph.binary(if op.options.flag("operation") { Binary::Or } else { Binary::And }, op.stored(0)?, op.stored(1)?)
    },
    20 "Maximum" => |graph, op| binary(graph, op, 2),
    18 "Minimum" => |graph, op| binary(graph, op, 3),
    10 "Multiplication" => |graph, op| binary(graph, op, 4),
    43 "Prelu" => |graph, op| operands(graph, op).and_then(|[x, slope]| graph.compute(leaky_relu(x, slope))),
    37 "Quantize" => |graph, op| op.real(graph, 0),
    23 "Rsqrt" => |graph, op| unary(graph, op, 1),
    27 "Subtraction" => |graph, op| binary(graph, op, 5),
}

fn activation(graph: &mut Graph, op: &Call) -> Result<Value> {
    let (x, a, b) = (op.real(graph, 0)?, op.options.float("a"), op.options.float("b"));
    graph.compute(match op.options.int("function") {
        0 => x.apply(Unary::Sigmoid),
        1 => (x * b).apply(Unary::Tanh) * a,
        2 => x * a + b,
        3 => x.at_least(0.0),
        4 => x.at_least(b).at_most(a),
        5 => softplus(x),
        6 => leaky_relu(x, a),
        7 => x.apply(Unary::Abs),
        8 => x.apply(Unary::Sqrt),
        9 => x * x,
        10 => elu(x, a),
        11 => hard_swish(x),
        other => bail!(Unsupported, "activation {other}"),
    })
}

fn unary(graph: &mut Graph, op: &Call, operation: i64) -> Result<Value> {
    let x = op.real(graph, 0)?;
    graph.compute(match operation {
        0 => x.apply(Unary::Abs),
        1 => 1.0 / x.apply(Unary::Sqrt),
        2 => x.apply(Unary::Sqrt),
        3 => x.apply(Unary::Exp),
        4 => -x,
        5 => !x.to(DType::Bool),
        6 => x.apply(Unary::Log),
        7 => x.apply(Unary::Sin),
        8 => x.apply(Unary::Ceil),
        other => bail!(Unsupported, "unary operation {other}"),
    })
}

fn operands(graph: &mut Graph, op: &Call) -> Result<[Value; 2]> {
    Ok([op.number(graph, 0)?, op.number(graph, 1)?])
}

fn binary(graph: &mut Graph, op: &Call, operation: i64) -> Result<Value> {
    let [x, y] = operands(graph, op)?;
    graph.compute(match operation {
        0 => x + y,
        1 => x / y,
        2 => x.at_least(y),
        3 => x.at_most(y),
        4 => x * y,
        5 => x - y,
        6 => (x - y) * (x - y),
        7 => x.combine(Binary::Pow, y),
        other => bail!(Unsupported, "binary operation {other}"),
    })
}

fn compare(graph: &mut Graph, op: &Call, operation: i64) -> Result<Value> {
    let [x, y] = operands(graph, op)?;
    graph.compute(match operation {
        0 => x.equals(y),
        1 => x.above(y),
        2 => y.combine(Binary::LessOrEqual, x),
        3 => x.below(y),
        4 => x.combine(Binary::LessOrEqual, y),
        5 => !x.equals(y),
        other => bail!(Unsupported, "comparison {other}"),
    })
}
