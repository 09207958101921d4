//! Elementwise arithmetic, casts and matrix products.

use corten_ir::{Binary, DType, Dim, Formula, Graph, Math, Result, Unary, Value, ensure, error};

use super::Call;
use super::activations::of;
use crate::layers::division::floored_quotient;
use crate::layers::shapes::{self, transpose_matrices};

operators! {
    "abs" "X" => unary(Unary::Abs),
    "add elementwise_add" "X Y" => binary(Binary::Add),
    "bitwise_and" "X Y" => binary(Binary::And),
    "bitwise_not" "X" => unary(Unary::Not),
    "bitwise_or" "X Y" => binary(Binary::Or),
    "cast" "X dtype|out_dtype" => |graph, op| {
        graph.cast(op.x()?, op.dtype()?.ok_or_else(|| error!(Model, "it names no type"))?)
    },
    "ceil" "X" => unary(Unary::Ceil),
    "clip" "X min|Min max|Max" => clip,
    "cos" "X" => unary(Unary::Cos),
    "divide elementwise_div" "X Y" => binary(Binary::Div),
    "elementwise_pow" "X Y" => binary(Binary::Pow),
    "equal" "X Y" => binary(Binary::Equal),
    "erf" "X" => unary(Unary::Erf),
    "exp" "X" => unary(Unary::Exp),
    "floor" "X" => unary(Unary::Floor),
    "floor_divide elementwise_floordiv" "X Y" => floor_divide,
    "greater_equal" "X Y" => pair(|x, y| y.combine(Binary::LessOrEqual, x)),
    "greater_than" "X Y" => pair(|x, y| x.above(y)),
    "increment" "X value|step" => of(|x, op| x + op.float("value", 1.0)),
    "less_equal" "X Y" => binary(Binary::LessOrEqual),
    "less_than" "X Y" => binary(Binary::Less),
    "log" "X" => unary(Unary::Log),
    "logical_and" "X Y" => pair(|x, y| x.to(DType::Bool) & y.to(DType::Bool)),
    "logical_not" "X" => of(|x, _| !x.to(DType::Bool)),
    "logical_or" "X Y" => pair(|x, y| x.to(DType::Bool) | y.to(DType::Bool)),
    "matmul matmul_v2 bmm" "X Y transpose_x|trans_x|transpose_X transpose_y|trans_y|transpose_Y" => matmul,
    "maximum elementwise_max" "X Y" => binary(Binary::Max),
    "minimum elementwise_min" "X Y" => binary(Binary::Min),
    "multiply elementwise_mul" "X Y" => binary(Binary::Mul),
    "not_equal" "X Y" => pair(|x, y| !x.equals(y)),
    "pow" "X y|FactorTensor|factor" => |graph, op| {
        let x = op.x()?;
        op.number(graph, "y", graph.dtype(x), 1.0).and_then(|power| graph.compute(x.combine(Binary::Pow, power)))
    },
    "reciprocal" "X" => of(|x, _| 1.0 / x),
    "remainder elementwise_mod" "X Y" => binary(Binary::Mod),
    "rsqrt" "X" => of(|x, _| 1.0 / x.apply(Unary::Sqrt)),
    "scale" "X scale|ScaleTensor" => scale,
    "sin" "X" => unary(Unary::Sin),
    "sqrt" "X" => unary(Unary::Sqrt),
    "square" "X" => of(|x, _| x * x),
    "subtract elementwise_sub" "X Y" => binary(Binary::Sub),
    "where" "Condition X Y" => |graph, op| graph.select(op.input("Condition")?, op.x()?, op.input("Y")?),
}

pub(super) fn unary(operation: Unary) -> impl Fn(&mut Graph, &Call) -> Result<Value> {
    of(move |x, _| x.apply(operation))
}

fn binary(operation: Binary) -> impl Fn(&mut Graph, &Call) -> Result<Value> {
    pair(move |x, y| x.combine(operation, y))
}

/// The operand of lower rank lines up with the other at `axis`, or at the end.
fn pair(formula: impl Fn(Value, Value) -> Formula) -> impl Fn(&mut Graph, &Call) -> Result<Value> {
    move |graph, op| {
        let (mut operands, axis) = ([op.x()?, op.input("Y")?], op.int(graph, "axis", -1)?);
        let rank = graph.rank(operands[0]).max(graph.rank(operands[1]));
        for operand in operands.iter_mut().filter(|_| axis >= 0) {
            let mut shape = graph.shape(*operand).to_vec();
            if shape.len() < rank {
                ensure!(axis as usize <= rank, Model, "axis {axis} is outside a shape of rank {rank}");
                shape.resize(rank - axis as usize, Dim::ONE);
                *operand = graph.reshape(*operand, &shape)?;
            }
        }
        // Of two float types, the wider serves both.
        let [a, b] = operands.map(|operand| graph.dtype(operand));
        if a.is_float() && b.is_float() {
            let wide = if a.size() < b.size() { b } else { a };
            operands = [graph.cast(operands[0], wide)?, graph.cast(operands[1], wide)?];
        }
        graph.compute(formula(operands[0], operands[1]))
    }
}

fn floor_divide(graph: &mut Graph, op: &Call) -> Result<Value> {
    let dtype = graph.dtype(op.x()?);
    let quotient = |x: Value, y| match dtype.is_float() {
        true => ((x - x.combine(Binary::Mod, y)) / y).apply(Unary::Round),
        false => floored_quotient(x, y, dtype),
    };
    pair(quotient)(graph, op)
}

fn clip(graph: &mut Graph, op: &Call) -> Result<Value> {
    let x = op.x()?;
    let least = op.number(graph, "min", DType::F64, f64::NEG_INFINITY)?;
    let most = op.number(graph, "max", DType::F64, f64::INFINITY)?;
    // A bound that an integer type cannot hold would wrap around.
    let dtype = graph.dtype(x);
    let limit = if dtype.is_float() { f64::INFINITY } else { dtype.largest().min(2f64.powi(62)) };
    graph.compute(x.at_least(least.at_least(-limit).to(dtype)).at_most(most.at_most(limit).to(dtype)))
}

fn scale(graph: &mut Graph, op: &Call) -> Result<Value> {
    let x = op.x()?;
    let (factor, bias) = (op.number(graph, "scale", graph.dtype(x), 1.0)?, op.float("bias", 0.0));
    graph.compute(if op.float("bias_after_scale", 1.0) == 0.0 { (x + bias) * factor } else { x * factor + bias })
}

fn matmul(graph: &mut Graph, op: &Call) -> Result<Value> {
    let mut operand = |name, turned| match op.input(name)? {
        matrix if op.flag(turned) && graph.rank(matrix) > 1 => transpose_matrices(graph, matrix),
        other => Ok(other),
    };
    let (x, y) = (operand("X", "transpose_x")?, operand("Y", "transpose_y")?);
    shapes::matmul(graph, x, y).and_then(|product| graph.compute(product * op.float("alpha", 1.0)))
}
