//! Maps, one operation at a time.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use corten_ir::{
    Binary, DType, Formula, Graph, Layout, Math, Op, Result, Scalar, Term, Unary, Value, bail, dims, ensure,
};

use super::program::{Action, Code, Id, PROPAGATE, Setting};
use super::views::without_repeats;
use super::{Exporter, held, offset};

/// The same graph with one map for each term.
pub fn split_maps(graph: &Graph) -> Result<Graph> {
    let (mut new, mut moved) = (graph.sibling(), Vec::<Value>::new());
    for node in graph.values().map(|value| &graph[value]) {
        new.origin = node.origin.clone();
        let inputs = Vec::from_iter(node.inputs.iter().map(|input| moved[input.index()]));
        let Op::Map(expr) = &node.op else {
            moved.push(new.add_like(node, &inputs)?);
            continue;
        };
        let mut terms: Vec<Value> = Vec::new();
        for &(term, dtype) in expr.terms() {
            terms.push(match term {
                Term::Input(number) => inputs[number],
                Term::Constant(number) => new.scalar(dtype, number)?,
                Term::Cast(x) => new.cast(terms[x], dtype)?,
                Term::Unary(op, x) => new.unary(op, terms[x])?,
                Term::Binary(op, a, b) => new.binary(op, terms[a], terms[b])?,
                Term::Select(condition, a, b) => new.select(terms[condition], terms[a], terms[b])?,
            });
        }
        moved.push(new.broadcast(terms[expr.result()], &node.ty.shape)?);
    }
    new.outputs = graph.outputs.iter().map(|output| moved[output.index()]).collect();
    Ok(new)
}

impl Exporter {
    /// `value` at the given rank, without the repeats that TOSA's broadcasting makes by itself.
    pub fn compact(&mut self, value: Value, rank: usize) -> Result<Value> {
        let (root, layout) = self.graph.viewed(value);
        let shape = without_repeats(&layout.evaluate(&[]));
        let once = self.graph.view(root, Layout { shape: dims(&shape), ..layout })?;
        self.graph.reshape(once, &dims(&[vec![1; rank - shape.len()], shape].concat()))
    }

    /// Computes `value` by one elementwise operator.
    pub fn apply(&mut self, value: Value, code: Code, settings: &[Setting], operands: &[Value]) -> Result<Id> {
        self.apply_shifted(value, code, settings, operands, 0)
    }

    /// As [`Self::apply`]. A product is rounded to its bits from `shift` on.
    pub fn apply_shifted(
        &mut self,
        value: Value,
        code: Code,
        settings: &[Setting],
        operands: &[Value],
        shift: i64,
    ) -> Result<Id> {
        let (shape, mut inputs) = (self.shape(value), Vec::new());
        for &operand in operands {
            inputs.push(self.compact(operand, shape.len()).and_then(|compact| self.id(compact))?);
        }
        if code == Code::Mul {
            inputs.push(self.program.numbers(DType::I8, &[shift])?);
        }
        Ok(self.program.push(Action::Run(code, settings.to_vec()), &inputs, held(self.graph.dtype(value)), &shape))
    }

    pub fn map(&mut self, value: Value) -> Result<Id> {
        let Some((term, operands)) = self.operation(value) else { bail!(Unsupported, "a map of several operations") };
        let (result, dtype) = (self.graph.dtype(value), self.graph.dtype(operands[operands.len() - 1]));
        ensure!(dtype != DType::F64 && result != DType::F64, Unsupported, "tensors of float64");
        let x = operands[0];
        match term {
            Term::Cast(_) => self.cast(value, x),
            Term::Select(..) => self.apply(value, Code::Select, &[], &operands),
            // TOSA does its integer arithmetic in 32 bits.
            Term::Unary(op, _) if dtype.size() < 4 && dtype != DType::Bool => {
                self.compute(x.to(wide(dtype)).apply(op).to(result))
            }
            Term::Binary(op, ..) if dtype.size() < 4 && (dtype != DType::Bool || op.is_comparison()) => {
                self.compute(x.to(wide(dtype)).combine(op, operands[1].to(wide(dtype))).to(result))
            }
            Term::Unary(op, _) => self.unary(value, op, x),
            Term::Binary(op, ..) => self.binary(value, op, [x, operands[1]]),
            Term::Input(_) | Term::Constant(_) => bail!(Unsupported, "a map of no operation"),
        }
    }

    fn cast(&mut self, value: Value, x: Value) -> Result<Id> {
        let (from, to) = (self.graph.dtype(x), self.graph.dtype(value));
        match (from, to) {
            _ if held(from) == held(to) && offset(from) == offset(to) => self.id(x),
            (DType::U8, DType::I32) => {
                let less = self.apply(value, Code::Cast, &[], &[x])?;
                let offset = self.graph.full(DType::I32, &dims(&vec![1; self.graph.rank(x)]), 128i64)?;
                self.id(offset).map(|offset| self.program.convert(Code::Add, &[], &[less, offset], DType::I32))
            }
            // This has the low byte of `x - 128`, which could overflow.
            (DType::I32, DType::U8) => self.compute(x.combine(Binary::Xor, 128).to(DType::I8)),
            (DType::U8, _) | (_, DType::U8) => self.compute(x.to(DType::I32).to(to)),
            (DType::Bool, _) if to.is_float() => self.compute(x.to(DType::I32).to(to)),
            (_, DType::Bool) if from.is_float() => self.compute(!x.equals(0.0)),
            // TOSA rounds to the nearest integer, and the primitive toward zero.
            _ if from.is_float() && !to.is_float() => {
                let whole = self.graph.compute(x.below(0.0).pick(x.apply(Unary::Ceil), x.apply(Unary::Floor)))?;
                self.apply(value, Code::Cast, &[], &[whole])
            }
            _ => self.apply(value, Code::Cast, &[], &[x]),
        }
    }

    fn unary(&mut self, value: Value, op: Unary, x: Value) -> Result<Id> {
        let dtype = self.graph.dtype(x);
        let code = match op {
            Unary::Abs => Code::Abs,
            Unary::Not if dtype == DType::Bool => Code::LogicalNot,
            Unary::Not => Code::BitwiseNot,
            Unary::Floor | Unary::Ceil | Unary::Round if !dtype.is_float() => return self.id(x),
            Unary::Floor => Code::Floor,
            Unary::Ceil => Code::Ceil,
            Unary::Exp => Code::Exp,
            Unary::Log => Code::Log,
            Unary::Sin => Code::Sin,
            Unary::Cos => Code::Cos,
            Unary::Tanh => Code::Tanh,
            Unary::Erf => Code::Erf,
            Unary::Sigmoid => Code::Sigmoid,
            Unary::Sqrt => {
                let inverse = self.apply(value, Code::Rsqrt, &[], &[x])?;
                return Ok(self.program.convert(Code::Reciprocal, &[], &[inverse], dtype));
            }
            _ => return self.compute(simpler(op, x, dtype)?),
        };
        self.apply(value, code, &[], &[x])
    }

    fn binary(&mut self, value: Value, op: Binary, [a, b]: [Value; 2]) -> Result<Id> {
        let dtype = self.graph.dtype(a);
        let (is_float, is_bool) = (dtype.is_float(), dtype == DType::Bool);
        let code = match op {
            Binary::And | Binary::Min | Binary::Mul if is_bool => Code::LogicalAnd,
            Binary::Or | Binary::Max | Binary::Add if is_bool => Code::LogicalOr,
            Binary::Xor if is_bool => Code::LogicalXor,
            Binary::Add => Code::Add,
            Binary::Sub => Code::Sub,
            Binary::Mul => Code::Mul,
            Binary::And => Code::BitwiseAnd,
            Binary::Or => Code::BitwiseOr,
            Binary::Xor => Code::BitwiseXor,
            Binary::ShiftLeft => Code::LogicalLeftShift,
            Binary::Equal => Code::Equal,
            Binary::Div if !is_float => Code::Intdiv,
            Binary::Div if self.graph.as_scalar(a) == Some(1.0.into()) => return self.reciprocal(value, b),
            Binary::Div => return self.compute(a * (1.0 / b)),
            Binary::Rem if !is_float => return self.compute(a - a / b * b),
            Binary::Mod if !is_float => return self.compute((a.combine(Binary::Rem, b) + b).combine(Binary::Rem, b)),
            Binary::Pow if is_float => return self.power(value, a, b),
            Binary::ShiftRight => {
                return self.apply(value, Code::ArithmeticRightShift, &[Setting::Flag(false)], &[a, b]);
            }
            Binary::Min => return self.apply(value, Code::Minimum, &[PROPAGATE], &[a, b]),
            Binary::Max => return self.apply(value, Code::Maximum, &[PROPAGATE], &[a, b]),
            Binary::Less => return self.apply(value, Code::Greater, &[], &[b, a]),
            Binary::LessOrEqual => return self.apply(value, Code::GreaterEqual, &[], &[b, a]),
            _ => bail!(Unsupported, "{op:?} of {dtype}"),
        };
        self.apply(value, code, &[], &[a, b])
    }

    fn reciprocal(&mut self, value: Value, x: Value) -> Result<Id> {
        match self.operation(x) {
            Some((Term::Unary(Unary::Sqrt, _), square)) => self.apply(value, Code::Rsqrt, &[], &square),
            _ => self.apply(value, Code::Reciprocal, &[], &[x]),
        }
    }

    /// TOSA's power is undefined for a negative base, which a whole exponent allows.
    fn power(&mut self, value: Value, base: Value, exponent: Value) -> Result<Id> {
        let is_whole = self.graph.as_scalar(exponent).map(Scalar::float).filter(|power| power.fract() == 0.0);
        match (is_whole, self.operation(base)) {
            (None, _) | (_, Some((Term::Unary(Unary::Abs, _), _))) => {
                self.apply(value, Code::Pow, &[], &[base, exponent])
            }
            (Some(power), _) => {
                let size = base.apply(Unary::Abs).combine(Binary::Pow, exponent);
                self.compute(if power % 2.0 == 0.0 { size } else { size * base.apply(Unary::Sign) })
            }
        }
    }
}

fn wide(dtype: DType) -> DType {
    if dtype.is_float() { DType::F32 } else { DType::I32 }
}

/// An operation that TOSA lacks, in those that it has.
fn simpler(op: Unary, x: Value, dtype: DType) -> Result<Formula> {
    let (floor, exp) = (|| x.apply(Unary::Floor), |sign: f64| (x * sign).apply(Unary::Exp));
    Ok(match op {
        Unary::Neg => x * -1,
        Unary::Sign if dtype.is_float() => x.above(0.0).pick(1.0, x.below(0.0).pick(-1.0, x)),
        Unary::Sign => x.at_least(-1).at_most(1),
        Unary::Round => {
            let is_odd = (floor() * 0.5).apply(Unary::Floor).below(floor() * 0.5);
            ((x - floor()).above(0.5) | ((x - floor()).equals(0.5) & is_odd)).pick(floor() + 1.0, floor())
        }
        Unary::Log1p => (x + 1.0).apply(Unary::Log),
        Unary::Tan => x.apply(Unary::Sin) / x.apply(Unary::Cos),
        Unary::Sinh => (exp(1.0) - exp(-1.0)) * 0.5,
        Unary::Cosh => (exp(1.0) + exp(-1.0)) * 0.5,
        Unary::Silu => x * x.apply(Unary::Sigmoid),
        Unary::Gelu => x * 0.5 * ((x * FRAC_1_SQRT_2).apply(Unary::Erf) + 1.0),
        Unary::GeluTanh => {
            x * 0.5 * (((x * x * 0.044715 + 1.0) * x * (FRAC_1_SQRT_2 * FRAC_2_SQRT_PI)).apply(Unary::Tanh) + 1.0)
        }
        _ => bail!(Unsupported, "{op:?}"),
    })
}
