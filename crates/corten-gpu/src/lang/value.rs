//! Scalars, and the arithmetic on them.

use std::ops;

use corten_ir::{Binary, DType, Dim, Scalar, reference};

use super::tracer::{counts_to, with};
use super::{Operation, Parameter, Register, Statement};

/// A scalar that each thread has: a register or a constant.
///
/// Indices are `U32` and may be the sum of both, so that the constant can end up inside an address. They wrap, which
/// lets one comparison check both ends of an axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Val {
    pub dtype: DType,
    pub register: Option<Register>,
    /// The constant, as its type stores it.
    pub bits: u64,
}

/// The type of the registers in which elements of `dtype` are computed.
pub fn computed_as(dtype: DType) -> DType {
    match dtype {
        DType::F16 | DType::BF16 => DType::F32,
        DType::U8 | DType::I8 | DType::U16 | DType::I16 => DType::I32,
        _ => dtype,
    }
}

/// What may stand beside a [`Val`]. A Rust number takes its type.
pub trait Operand {
    fn typed(self, dtype: DType) -> Val;
}

impl Operand for Val {
    fn typed(self, dtype: DType) -> Val {
        debug_assert_eq!(self.dtype, dtype);
        self
    }
}

impl Operand for usize {
    fn typed(self, dtype: DType) -> Val {
        Val::constant(dtype, self as i64)
    }
}

impl Operand for f64 {
    fn typed(self, dtype: DType) -> Val {
        Val::constant(dtype, self)
    }
}

/// A size that differs between calls becomes a parameter of the kernel.
impl Operand for &Dim {
    fn typed(self, dtype: DType) -> Val {
        if let Some(size) = self.as_fixed().filter(|_| dtype != DType::U32) {
            return Val::constant(dtype, size);
        }
        counts_to(self);
        if dtype == DType::U32 { word(self) } else { word(self).cast(DType::I32).cast(dtype) }
    }
}

/// The low 32 bits of a number that each call gives, however large it is.
pub fn word(number: &Dim) -> Val {
    if let Some(number) = number.as_fixed() {
        return Val::constant(DType::U32, number);
    }
    given(Parameter::Size(number.clone()), number.known_factor().trailing_zeros().min(32))
}

pub fn first_check() -> Val {
    given(Parameter::FirstCheck, 0)
}

fn given(parameter: Parameter, zeros: u32) -> Val {
    with(|tracer| {
        let operation = Operation::Size(tracer.parameter(parameter));
        tracer.compute(operation, DType::U32, Vec::new(), zeros).into()
    })
}

pub fn index(value: impl Operand) -> Val {
    value.typed(DType::U32)
}

/// The thread's number in its block.
pub fn thread() -> Val {
    Val::compute(Operation::Thread, DType::U32, &[])
}

/// The block's share of the work.
pub fn block() -> Val {
    in_order(started_as(), blocks())
}

/// Which of `count` pieces of work comes at this `turn`.
pub fn in_order(turn: Val, count: Val) -> Val {
    if with(|tracer| tracer.manner.is_backwards) {
        Val::compute(Operation::Copy, DType::U32, &[count - 1 - turn])
    } else {
        turn
    }
}

/// The block's number in the order in which blocks start.
pub fn started_as() -> Val {
    Val::compute(Operation::Block, DType::U32, &[])
}

/// How many blocks were started.
pub fn blocks() -> Val {
    Val::compute(Operation::Blocks, DType::U32, &[])
}

impl From<Register> for Val {
    fn from(register: Register) -> Self {
        Self { dtype: register.dtype, register: Some(register), bits: 0 }
    }
}

impl Val {
    pub const TRUE: Self = Self { dtype: DType::Bool, register: None, bits: 1 };
    pub const FALSE: Self = Self { bits: 0, ..Self::TRUE };

    pub fn constant(dtype: DType, value: impl Into<Scalar>) -> Self {
        let mut bytes = [0; 8];
        value.into().store(dtype, &mut bytes, 0);
        Self { dtype, register: None, bits: u64::from_le_bytes(bytes) }
    }

    pub fn float(value: f64) -> Self {
        Self::constant(DType::F32, value)
    }

    pub fn zero(dtype: DType) -> Self {
        Self { dtype, register: None, bits: 0 }
    }

    pub fn as_constant(self) -> Option<Scalar> {
        self.register.is_none().then(|| Scalar::load(self.dtype, &self.bits.to_le_bytes(), 0))
    }

    /// An index plus a constant.
    pub(super) fn offset(self, by: usize) -> Self {
        Self { bits: (self.bits as u32).wrapping_add(by as u32).into(), ..self }
    }

    /// An index without its constant.
    pub(super) fn base(self) -> Self {
        Self { bits: 0, ..self }
    }

    /// How many low bits of an index are known to be zero.
    pub fn zeros(self) -> u32 {
        let of_register =
            self.register.map_or(32, |register| with(|tracer| tracer.registers[register.number as usize].0));
        of_register.min(self.bits.trailing_zeros())
    }

    /// The same number as a register alone or a constant alone.
    pub(super) fn settled(self) -> Self {
        if self.register.is_none() || self.bits == 0 {
            return self;
        }
        let parts = [self.base(), Self { register: None, ..self }];
        Self::aligned(Operation::Binary(Binary::Add), self.dtype, &parts, self.zeros())
    }

    pub(super) fn compute(operation: Operation, dtype: DType, arguments: &[Self]) -> Self {
        Self::aligned(operation, dtype, arguments, 0)
    }

    fn aligned(operation: Operation, dtype: DType, arguments: &[Self], zeros: u32) -> Self {
        let arguments = arguments.iter().map(|argument| argument.settled()).collect();
        with(|tracer| tracer.compute(operation, dtype, arguments, zeros.min(32))).into()
    }

    /// The arguments from which `wanted` computed this value, if it did.
    pub(super) fn made_by(self, wanted: Operation) -> Option<Vec<Self>> {
        let register = self.register.filter(|_| self.bits == 0)?;
        with(|tracer| match tracer.body.get(tracer.registers[register.number as usize].1) {
            Some(Statement::Let(to, operation, arguments)) if (*to, *operation) == (register, wanted) => {
                Some(arguments.clone())
            }
            _ => None,
        })
    }

    pub fn apply(self, operation: Operation) -> Self {
        Self::compute(operation, self.dtype, &[self])
    }

    pub fn cast(self, dtype: DType) -> Self {
        match self.as_constant() {
            _ if dtype == self.dtype => self,
            Some(constant) => Self::constant(dtype, constant),
            None if dtype == DType::Bool => !self.equals(0),
            None if self.dtype == DType::Bool => self.select(1.typed(dtype), 0),
            None => Self::compute(Operation::Cast, dtype, &[self]),
        }
    }

    pub fn bitcast(self, dtype: DType) -> Self {
        if self.register.is_none() { Self { dtype, ..self } } else { Self::compute(Operation::Bitcast, dtype, &[self]) }
    }

    /// `if_true` where this condition holds.
    pub fn select(self, if_true: Self, if_false: impl Operand) -> Self {
        let if_false = if_false.typed(if_true.dtype);
        match self {
            Self::TRUE => if_true,
            Self::FALSE => if_false,
            _ if if_true.dtype == DType::Bool => (self & if_true) | (!self & if_false),
            _ => Self::compute(Operation::Select, if_true.dtype, &[self, if_true, if_false]),
        }
    }

    pub fn mul_add(self, factor: impl Operand, term: impl Operand) -> Self {
        let (factor, term) = (factor.typed(self.dtype), term.typed(self.dtype));
        match self.dtype.is_float() {
            true => Self::compute(Operation::MultiplyAdd, self.dtype, &[self, factor, term]),
            false => self * factor + term,
        }
    }

    pub fn binary(self, op: Binary, other: impl Operand) -> Self {
        let (a, b) = (self, other.typed(self.dtype));
        let dtype = if op.is_comparison() { DType::Bool } else { a.dtype };
        match (a.as_constant(), b.as_constant()) {
            (Some(a), Some(b)) => Self::constant(dtype, reference::binary(op, a, b)),
            (Some(_), None) if op.commutes() => b.binary(op, a),
            _ if a.dtype == DType::U32 => a.on_indices(op, b),
            (_, Some(known)) if a.dtype == DType::Bool && matches!(op, Binary::And | Binary::Or) => {
                if known.is_true() == (op == Binary::And) { a } else { b }
            }
            _ if a == b && matches!(op, Binary::And | Binary::Or) => a,
            _ => Self::compute(Operation::Binary(op), dtype, &[a, b]),
        }
    }

    /// Keeps constants outside, so that neighbouring elements share all their arithmetic.
    fn on_indices(self, op: Binary, b: Self) -> Self {
        let a = self;
        let plain = |op, a: Self, b: Self, zeros| Self::aligned(Operation::Binary(op), DType::U32, &[a, b], zeros);
        let known = b.register.is_none().then_some(b.bits as usize);
        let common = a.base().zeros().min(b.base().zeros());
        // The part of `a`'s constant that is too small to carry it past a multiple of `b`.
        let low = a.bits as usize & ((1 << a.base().zeros().min(b.zeros()).min(31)) - 1);
        let floor = a.offset(low.wrapping_neg());
        match (op, known) {
            (Binary::Add, Some(b)) => a.offset(b),
            (Binary::Sub, Some(b)) => a.offset(b.wrapping_neg()),
            (Binary::Add, _) => plain(op, a.base(), b.base(), common).offset((a.bits + b.bits) as usize),
            (Binary::Sub, _) => plain(op, a.base(), b.base(), common).offset(a.bits.wrapping_sub(b.bits) as usize),
            (Binary::Mul, Some(0)) | (Binary::Rem, Some(1)) => index(0),
            (Binary::Mul | Binary::Div, Some(1)) => a,
            (Binary::Mul, Some(factor)) => {
                plain(op, a.base(), b, a.base().zeros() + b.zeros()).offset(a.bits as usize * factor)
            }
            (Binary::Mul, _) => plain(op, a, b, a.zeros() + b.zeros()),
            (Binary::Div, Some(b)) if b.is_power_of_two() => {
                plain(Binary::ShiftRight, floor, index(b.ilog2() as usize), floor.zeros().saturating_sub(b.ilog2()))
            }
            (Binary::Div, _) => plain(op, floor, b, 0),
            (Binary::Rem, Some(b)) if b.is_power_of_two() => {
                plain(Binary::And, floor, index(b - 1), floor.zeros()).offset(low)
            }
            (Binary::Rem, _) => a - a / b * b,
            (Binary::Less, _) => Self::compute(Operation::Binary(op), DType::Bool, &[floor, b]),
            _ if op.is_comparison() => Self::compute(Operation::Binary(op), DType::Bool, &[a, b]),
            _ => plain(op, a, b, 0),
        }
    }

    pub fn div_rem(self, divisor: impl Operand) -> (Self, Self) {
        let divisor = divisor.typed(self.dtype);
        (self / divisor, self % divisor)
    }

    pub fn abs(self) -> Self {
        self.apply(Operation::Abs)
    }

    pub fn is_nan(self) -> Self {
        !self.equals(self)
    }
}

macro_rules! methods {
    ($($method:ident $op:ident,)+) => {
        impl Val {$(
            pub fn $method(self, other: impl Operand) -> Self {
                self.binary(Binary::$op, other)
            }
        )+}
    };
}

methods! { min Min, max Max, equals Equal, below Less, at_most LessOrEqual, }

macro_rules! operators {
    ($($operator:ident $method:ident $op:ident,)+) => {$(
        impl<T: Operand> ops::$operator<T> for Val {
            type Output = Val;

            fn $method(self, other: T) -> Val {
                self.binary(Binary::$op, other)
            }
        }
    )+};
}

operators! {
    Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, Rem rem Rem, BitAnd bitand And, BitOr bitor Or,
    BitXor bitxor Xor, Shl shl ShiftLeft, Shr shr ShiftRight,
}

impl ops::Neg for Val {
    type Output = Val;

    fn neg(self) -> Val {
        if self.dtype.is_float() { self.apply(Operation::Neg) } else { Self::zero(self.dtype) - self }
    }
}

impl ops::Not for Val {
    type Output = Val;

    fn not(self) -> Val {
        match self {
            Self::TRUE => Self::FALSE,
            Self::FALSE => Self::TRUE,
            _ => self.apply(Operation::Not),
        }
    }
}
