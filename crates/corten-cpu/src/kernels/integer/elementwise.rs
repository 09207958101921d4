//! Maps that read or write small integers, on a block at a time. The common ones have loops of their own; any other
//! is widened to `float32`, interpreted and narrowed again.

use std::mem::MaybeUninit;

use corten_ir::reference::evaluate_expr;
use corten_ir::{Binary, DType, Expr, Layout, Scalar, Term, Unary};

use super::flip;
use super::line::{Known, Line};
use super::sink::Narrowing;
use crate::axes::chunks;
use crate::kernels::fits::with_adjacent_columns;
use crate::kernels::map::{Code, Plane};
use crate::ptr::{Ptr, Rows};
use crate::simd::integers::{IntegerSet, Integers, with_integers};
use crate::simd::{Simd, Vector};

/// How many elements of an operand are widened at a time, and of how many operands.
const BLOCK: usize = 1024;
const MOST_WIDENED: usize = 4;

pub(super) fn is_small_integer(dtype: DType) -> bool {
    matches!(dtype, DType::U8 | DType::I8 | DType::U16 | DType::I16)
}

/// A number in the expression, or an input that is the same all along each row.
#[derive(Clone, Copy)]
pub(super) enum Parameter {
    Number(f32),
    Input(usize),
}

pub(super) enum Elementwise {
    /// Any function from one byte to another.
    Table(Box<[u8; 256]>),
    /// A weighted sum of two inputs of unsigned bytes, with `shift` bits after the point.
    Sum {
        inputs: [usize; 2],
        weights: [i16; 2],
        offset: i32,
        shift: i32,
        narrowing: Narrowing,
    },
    /// `round(input / scale) + zero_point`.
    Quantize {
        input: usize,
        scale: Parameter,
        zero_point: Parameter,
        narrowing: Narrowing,
    },
    Interpreted(Code),
}

impl Elementwise {
    /// `inputs` gives each one's type and layout. `None` if the expression needs more than `float32`.
    pub fn compile(expr: &Expr, inputs: &[(DType, &Layout)]) -> Option<Self> {
        let (term, dtype) = expr.terms()[expr.result()];
        let is_adjacent = |layout: &Layout| with_adjacent_columns(layout).is_some();
        let are_bytes = dtype.is_byte() && inputs.iter().all(|&(dtype, layout)| dtype.is_byte() && is_adjacent(layout));
        let special = match inputs {
            [(from, _)] if are_bytes => Some(Self::table(expr, *from)),
            [_, _] if are_bytes => Self::sum(expr, inputs),
            _ => Self::quantize(expr, inputs)
                .filter(|map| matches!(*map, Self::Quantize { input, .. } if is_adjacent(inputs[input].1))),
        };
        special.or_else(|| match term {
            Term::Cast(real) if is_small_integer(dtype) => Code::compile(&expr.ending_at(real)).map(Self::Interpreted),
            _ => Code::compile(expr).filter(|_| dtype == DType::F32).map(Self::Interpreted),
        })
    }

    fn table(expr: &Expr, from: DType) -> Self {
        let mut terms = Vec::new();
        let entry = |byte: usize| evaluate_expr(expr, &mut terms, |_| Scalar::Int(byte as i128).cast(from)).int() as u8;
        Self::Table(Box::new(std::array::from_fn(entry)))
    }

    fn sum(expr: &Expr, inputs: &[(DType, &Layout)]) -> Option<Self> {
        let lines = Line::of_terms(expr, &[Known::Nothing, Known::Nothing]);
        let (line, narrowing) = Narrowing::of(expr, &lines, 512.0)?;
        let [(a, first), (b, second)] = &line.weights[..] else { return None };
        // The weights keep 15 bits. Where that leaves fewer than 12 after the point, errors would show.
        let shift = (14 - first[0].abs().max(second[0].abs()).log2().floor().clamp(-4.0, 9.0) as i32).min(18);
        let unit = f64::from(1 << shift);
        let [weights @ .., offset] =
            [first[0], second[0], line.offset[0] + f64::from(narrowing.flip) + 0.5].map(|x| x * unit);
        let rounded = weights.map(|weight| weight.round() as i16);
        // The sum is exact for inputs in the middle of their range.
        let middle = |at: usize, input: usize| {
            weights[at] * f64::from(128 - flip(inputs[input].0)) - f64::from(rounded[at]) * 128.0
        };
        let offset = (offset + middle(0, *a) + middle(1, *b)).round();
        (shift >= 12 && offset.abs() < 2e9).then_some(Self::Sum {
            inputs: [*a, *b],
            weights: rounded,
            offset: offset as i32,
            shift,
            narrowing,
        })
    }

    fn quantize(expr: &Expr, inputs: &[(DType, &Layout)]) -> Option<Self> {
        let parameter = |position: usize| match expr.terms()[position] {
            (Term::Constant(number), _) => Some(Parameter::Number(number.float() as f32)),
            (Term::Input(number), DType::F32) => {
                inputs[number].1.strides.last()?.is(0).then_some(Parameter::Input(number))
            }
            _ => None,
        };
        let operands = |position: usize, wanted: Binary| match expr.terms()[position] {
            (Term::Binary(op, a, b), DType::F32) if op == wanted => Some((a, b)),
            _ => None,
        };
        let (Term::Cast(limited), dtype) = expr.terms()[expr.result()] else { return None };
        let (floored, high) = operands(limited, Binary::Min)?;
        let (shifted, low) = operands(floored, Binary::Max)?;
        let (rounded, zero_point) = match operands(shifted, Binary::Add) {
            Some((rounded, zero_point)) => (rounded, parameter(zero_point)?),
            None => (shifted, Parameter::Number(0.0)),
        };
        let Term::Unary(Unary::Round, steps) = expr.term(rounded) else { return None };
        let (real, scale) = operands(steps, Binary::Div)?;
        let (Term::Input(input), narrowing) =
            (expr.term(real), Narrowing::new(dtype, [expr.constant(low)?, expr.constant(high)?])?)
        else {
            return None;
        };
        Some(Self::Quantize { input, scale: parameter(scale)?, zero_point, narrowing })
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Table(_) => "table",
            Self::Sum { .. } => "sum",
            Self::Quantize { .. } => "quantize",
            Self::Interpreted(_) => "map",
        }
    }

    /// A rough cost per vector.
    pub fn cycles(&self) -> usize {
        if let Self::Interpreted(code) = self { code.cycles() + 4 } else { 3 }
    }

    /// Computes `rows` by `columns` elements of `result`, whose columns are adjacent.
    ///
    /// # Safety
    /// That many elements lie inside `result` and each of the inputs, and no other thread is writing any of them.
    /// An input may be the result itself, but must not overlap it otherwise.
    pub unsafe fn run(&self, set: IntegerSet, inputs: &[Plane], result: Plane, mut rows: usize, mut columns: usize) {
        if inputs.iter().chain([&result]).all(|plane| plane.down == columns as isize * plane.across) {
            (rows, columns) = (1, rows * columns);
        }
        let block = Block { inputs, result, rows, columns };
        // SAFETY: the caller's promise.
        unsafe {
            with_integers!(set, |ints| match self {
                Self::Interpreted(code) => block.interpret(ints, code),
                _ => block.narrow(ints, self),
            })
        }
    }
}

#[derive(Clone, Copy)]
struct Block<'a> {
    inputs: &'a [Plane],
    result: Plane,
    rows: usize,
    columns: usize,
}

#[inline(always)]
fn bytes_of(plane: Plane) -> Rows<u8> {
    Rows { start: plane.start, stride: plane.down * plane.dtype.size() as isize }
}

impl Block<'_> {
    /// Stores `bytes(row, column, count)` for each register's worth of the result.
    #[inline(always)]
    unsafe fn fill<I: Integers>(self, ints: I, bytes: impl Fn(usize, usize, usize) -> I::W) {
        let (result, whole) = (bytes_of(self.result), self.columns / I::BYTES * I::BYTES);
        // SAFETY: the caller's promise.
        unsafe {
            for row in 0..self.rows {
                for vector in 0..whole / I::BYTES {
                    ints.store(result.at(row, vector * I::BYTES), bytes(row, vector * I::BYTES, I::BYTES));
                }
                if whole < self.columns {
                    ints.store_first(
                        result.at(row, whole),
                        bytes(row, whole, self.columns - whole),
                        self.columns - whole,
                    );
                }
            }
        }
    }

    /// Runs one of the maps that have their own loops.
    unsafe fn narrow<I: Integers>(self, ints: I, map: &Elementwise) {
        let floats = ints.floats();
        // SAFETY: the caller's promise.
        ints.enter(
            #[inline(always)]
            move || unsafe {
                match *map {
                    Elementwise::Table(ref table) => {
                        let (input, table) = (bytes_of(self.inputs[0]), **table);
                        self.fill(
                            ints,
                            #[inline(always)]
                            |row, column, count| ints.look_up(ints.load_first(input.at(row, column), count), &table),
                        );
                    }
                    Elementwise::Sum { inputs: [a, b], weights, offset, shift, narrowing } => {
                        let [a, b] = [self.inputs[a], self.inputs[b]];
                        let flips = [ints.splat_byte(flip(a.dtype)), ints.splat_byte(flip(b.dtype))];
                        let (a, b) = (bytes_of(a), bytes_of(b));
                        self.fill(
                            ints,
                            #[inline(always)]
                            |row, column, count| {
                                let a = ints.xor(ints.load_first(a.at(row, column), count), flips[0]);
                                let b = ints.xor(ints.load_first(b.at(row, column), count), flips[1]);
                                narrowing.limit(ints, ints.mix([a, b], weights, offset, shift))
                            },
                        );
                    }
                    Elementwise::Quantize { input, scale, zero_point, narrowing } => {
                        for row in 0..self.rows {
                            let [scale, zero_point] = [scale, zero_point].map(|parameter| match parameter {
                                Parameter::Number(number) => number,
                                Parameter::Input(number) => self.inputs[number].from(row, 0).start.cast::<f32>().read(),
                            });
                            let (input, shift) = (
                                self.inputs[input].from(row, 0).start.cast::<f32>(),
                                zero_point as i32 + i32::from(narrowing.flip),
                            );
                            Self { result: self.result.from(row, 0), rows: 1, ..self }.fill(
                                ints,
                                #[inline(always)]
                                |_, column, count| {
                                    let mut steps = [ints.splat(0); 4];
                                    for (part, steps) in steps.iter_mut().enumerate() {
                                        if part * I::LANES < count {
                                            let real = floats.load_first(
                                                input.add(column + part * I::LANES),
                                                I::LANES.min(count - part * I::LANES),
                                            );
                                            *steps = ints.add(
                                                ints.round((real / floats.splat(scale)).clamp(-1e9, 1e9)),
                                                ints.splat(shift),
                                            );
                                        }
                                    }
                                    narrowing.apply(ints, steps)
                                },
                            );
                        }
                    }
                    Elementwise::Interpreted(_) => unreachable!("the caller interprets it"),
                }
            },
        );
    }

    unsafe fn interpret<I: Integers>(self, ints: I, code: &Code) {
        #[repr(align(64))]
        struct Buffers([MaybeUninit<f32>; BLOCK * (MOST_WIDENED + 1)]);
        let mut buffers = Buffers([MaybeUninit::uninit(); _]);
        let buffers = Ptr::of_mut(&mut buffers.0).cast::<f32>();
        let is_widened = |plane: &&Plane| is_small_integer(plane.dtype) && plane.across == 1;
        let slot = |number: usize| {
            let earlier = self.inputs[..number].iter().filter(is_widened).count();
            (is_widened(&&self.inputs[number]) && earlier < MOST_WIDENED).then_some(earlier + 1)
        };
        for rows in chunks(0..self.rows, (BLOCK / self.columns).max(1)) {
            for columns in chunks(0..self.columns, BLOCK) {
                let part = |plane: Plane| plane.from(rows.start, columns.start);
                let (buffer, size) =
                    (|slot: usize| Rows::dense(buffers.add(slot * BLOCK), columns.len()), [rows.len(), columns.len()]);
                let (result, is_real) = (part(self.result), self.result.dtype == DType::F32);
                // SAFETY: the caller's promise; each buffer holds the part, and is written before it is read.
                unsafe {
                    for (number, &plane) in self.inputs.iter().enumerate() {
                        slot(number).inspect(|&slot| widen(ints, part(plane), buffer(slot), size));
                    }
                    let input =
                        |number: usize| slot(number).map_or(part(self.inputs[number]), |slot| Plane::of(buffer(slot)));
                    let real =
                        if is_real { Rows { start: result.start.cast(), stride: result.down } } else { buffer(0) };
                    code.run(ints.floats(), input, real, rows.len(), columns.len());
                    if !is_real {
                        truncate(ints, real, result, size);
                    }
                }
            }
        }
    }
}

/// A plain loop, which the compiler vectorises.
#[inline(always)]
unsafe fn convert<I: Integers, A: Copy, B: Copy>(
    ints: I,
    from: Rows<A>,
    to: Rows<B>,
    size: [usize; 2],
    change: impl Fn(A) -> B,
) {
    let is_unbroken = from.stride == size[1] as isize && to.stride == from.stride;
    let [rows, columns] = if is_unbroken { [1, size[0] * size[1]] } else { size };
    ints.enter(
        #[inline(always)]
        move || {
            for row in 0..rows {
                for column in 0..columns {
                    // SAFETY: the caller's promise.
                    unsafe { to.at(row, column).write(change(from.at(row, column).read())) };
                }
            }
        },
    );
}

fn typed<T>(plane: Plane) -> Rows<T> {
    Rows { start: plane.start.cast(), stride: plane.down }
}

unsafe fn widen<I: Integers>(ints: I, from: Plane, to: Rows, size: [usize; 2]) {
    // SAFETY: the caller's promise.
    unsafe {
        match from.dtype {
            DType::U8 => convert(ints, typed::<u8>(from), to, size, f32::from),
            DType::I8 => convert(ints, typed::<i8>(from), to, size, f32::from),
            DType::U16 => convert(ints, typed::<u16>(from), to, size, f32::from),
            _ => convert(ints, typed::<i16>(from), to, size, f32::from),
        }
    }
}

/// Casts as the reference does: toward zero, and wrapping.
unsafe fn truncate<I: Integers>(ints: I, from: Rows, to: Plane, size: [usize; 2]) {
    // SAFETY: the caller's promise, and `int32` holds every number that passes the test.
    unsafe {
        let whole = |x: f32| (if x.abs() < 2e9 { x } else { 0.0 }).to_int_unchecked::<i32>();
        match to.dtype.size() {
            1 => convert(ints, from, typed(to), size, |x| whole(x) as u8),
            _ => convert(ints, from, typed(to), size, |x| whole(x) as u16),
        }
    }
}
