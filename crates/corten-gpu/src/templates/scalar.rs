//! A map's expression in the kernel language.

use corten_ir::{Binary, DType, Expr, Term, Unary};

use crate::lang::{Operation, Val, computed_as, is_approximate, math};

/// Whether kernels can evaluate `expr`. Doubles have arithmetic, but no transcendental functions.
pub fn can_compute(expr: &Expr) -> bool {
    use Unary::{Abs, Ceil, Floor, Neg, Not, Round, Sign, Sqrt};
    expr.terms().iter().all(|&(term, dtype)| match term {
        Term::Unary(Neg | Abs | Sign | Not | Floor | Ceil | Round | Sqrt, _) => true,
        Term::Unary(..) | Term::Binary(Binary::Pow, ..) => dtype != DType::F64,
        _ => true,
    })
}

pub fn evaluate(expr: &Expr, mut input: impl FnMut(usize) -> Val) -> Val {
    let mut values: Vec<Val> = Vec::new();
    for &(term, dtype) in expr.terms() {
        // Arithmetic on 16-bit floats keeps its extra bits, but integers wrap.
        let wrapped = |value: Val| if dtype.is_float() { value } else { convert(value, dtype) };
        values.push(match term {
            Term::Input(number) => input(number),
            Term::Constant(constant) => Val::constant(computed_as(dtype), constant),
            Term::Cast(a) => convert(values[a], dtype),
            Term::Unary(op, a) => wrapped(unary(op, values[a])),
            Term::Binary(op, a, b) => wrapped(binary(op, values[a], values[b])),
            Term::Select(condition, a, b) => values[condition].select(values[a], values[b]),
        });
    }
    values[expr.result()]
}

/// `value` as `dtype` would hold it.
fn convert(value: Val, dtype: DType) -> Val {
    let wide = computed_as(dtype);
    value.cast(wide).cast(dtype).cast(wide)
}

fn is_signed(dtype: DType) -> bool {
    !matches!(dtype, DType::Bool | DType::U32 | DType::U64)
}

fn unary(op: Unary, x: Val) -> Val {
    let function = match (op, x.dtype.is_float()) {
        (Unary::Neg, _) => return -x,
        (Unary::Abs, _) => return if is_signed(x.dtype) { x.abs() } else { x },
        (Unary::Sign, _) => {
            let [zero, one, minus_one] = [0, 1, -1i64].map(|value| Val::constant(x.dtype, value));
            return zero.below(x).select(one, x.below(zero).select(minus_one, x));
        }
        (Unary::Not, true) => return x.equals(0).cast(x.dtype),
        (Unary::Not, false) => return !x,
        (Unary::Floor | Unary::Ceil | Unary::Round, false) => return x,
        (_, false) => return unary(op, x.cast(DType::F32)).cast(x.dtype),
        (Unary::Floor, _) => return x.apply(Operation::Floor),
        (Unary::Ceil, _) => return x.apply(Operation::Ceil),
        (Unary::Round, _) => return x.apply(Operation::Round),
        (Unary::Sqrt, _) => return x.apply(Operation::Sqrt),
        (Unary::Sin, _) => return math::sin_cos(x).0,
        (Unary::Cos, _) => return math::sin_cos(x).1,
        (Unary::Tan, _) => return math::sin_cos(x).0 / math::sin_cos(x).1,
        (Unary::Exp, _) => math::exp,
        (Unary::Log, _) => math::log,
        (Unary::Log1p, _) => math::log1p,
        (Unary::Asin, _) => math::asin,
        (Unary::Acos, _) => math::acos,
        (Unary::Atan, _) => math::atan,
        (Unary::Sinh, _) => math::sinh,
        (Unary::Cosh, _) => math::cosh,
        (Unary::Tanh, _) => math::tanh,
        (Unary::Asinh, _) => math::asinh,
        (Unary::Acosh, _) => math::acosh,
        (Unary::Atanh, _) => math::atanh,
        (Unary::Erf, _) => math::erf,
        (Unary::Sigmoid, _) => math::sigmoid,
        (Unary::Silu, _) => math::silu,
        (Unary::Gelu, _) => math::gelu,
        (Unary::GeluTanh, _) => math::gelu_tanh,
    };
    function(x)
}

pub fn binary(op: Binary, a: Val, b: Val) -> Val {
    let (dtype, is_float) = (a.dtype, a.dtype.is_float());
    match op {
        Binary::And | Binary::Or | Binary::Xor if !is_float => a.binary(op, b),
        _ if dtype == DType::Bool => binary(op, a.cast(DType::I32), b.cast(DType::I32)).cast(DType::Bool),
        Binary::Div if dtype == DType::F32 && is_approximate() => match b.as_constant() {
            Some(divisor) => a * (1.0 / divisor.float()),
            None => a * math::reciprocal(b),
        },
        Binary::Rem if is_float => {
            let reduce = |rest: Val, _| {
                let quotient = (rest / b.abs()).apply(Operation::Floor);
                quotient.equals(0).select(rest, (-quotient).mul_add(b.abs(), rest))
            };
            // A quotient is rounded, so each round takes off only its leading bits, and the last may take too much.
            let rest = (0..6).fold(a.abs(), reduce);
            let rest = rest.below(0).select(rest + b.abs(), rest);
            a.below(0).select(-rest, rest)
        }
        Binary::Mod if is_signed(dtype) => {
            let rest = binary(Binary::Rem, a, b);
            (!rest.equals(0) & (rest.below(0) ^ b.below(0))).select(rest + b, rest)
        }
        Binary::Div | Binary::Rem | Binary::Mod if !is_float => {
            // Processors that run OpenCL trap on dividing the lowest integer by minus one.
            let flips = if is_signed(dtype) { b.equals(Val::constant(dtype, -1i64)) } else { Val::FALSE };
            let divisor = (b.equals(0) | flips).select(Val::constant(dtype, 1i64), b);
            let result = if op == Binary::Div { flips.select(-a, a / divisor) } else { a % divisor };
            b.equals(0).select(Val::zero(dtype), result)
        }
        Binary::Pow if is_float => math::pow(a, b),
        Binary::Pow => {
            let square = |(power, square): (Val, Val), bit: usize| {
                (((b >> bit) & 1).equals(0).select(power, power * square), square * square)
            };
            let (power, _) = (0..8 * dtype.size()).fold((Val::constant(dtype, 1i64), a), square);
            (b.below(0) & !(a * a).equals(1)).select(Val::zero(dtype), power)
        }
        Binary::ShiftLeft | Binary::ShiftRight => {
            let last = 8 * dtype.size() - 1;
            let beyond = if op == Binary::ShiftRight && is_signed(dtype) { a >> last } else { Val::zero(dtype) };
            (b.at_most(last) & !b.below(0)).select(a.binary(op, b & last), beyond)
        }
        _ => a.binary(op, b),
    }
}
