//! Runs [`Code`] on a block of vectors at a time, so that each instruction is decoded once per block.

use std::mem::MaybeUninit;

use corten_ir::{Binary, DType, Scalar, Unary, reference};

use super::code::{Code, Instruction, MOST_INPUTS, MOST_SLOTS, Source};
use crate::axes::{Axes, chunks};
use crate::kernels::Frame;
use crate::ptr::{Ptr, Rows};
use crate::simd::{MOST_LANES, Quad, Simd, Vector, math};

/// Vectors in the accumulator.
pub(super) const BLOCK: usize = 8;

/// Two axes of an operand of any type. Strides count elements.
#[derive(Clone, Copy)]
pub(in crate::kernels) struct Plane {
    pub start: Ptr<u8>,
    pub dtype: DType,
    pub down: isize,
    pub across: isize,
}

impl Plane {
    #[inline(always)]
    pub fn of(rows: Rows) -> Self {
        Self { start: rows.start.cast(), dtype: DType::F32, down: rows.stride, across: 1 }
    }

    /// The last two axes of a step's operand, at position `index` among its others.
    #[inline]
    pub fn of_operand(frame: &Frame, operand: usize, dtype: DType, index: usize) -> Self {
        let (layout, start) = (&frame.layouts[operand], frame.first_byte(operand, dtype.size()));
        let outer = layout.shape.len() - 2;
        let first = Self { start, dtype, down: layout.strides[outer], across: layout.strides[outer + 1] };
        first.moved(Axes::of(layout, ..outer).offset(index))
    }

    #[inline(always)]
    pub fn moved(self, elements: isize) -> Self {
        Self { start: self.start.offset(elements * self.dtype.size() as isize), ..self }
    }

    #[inline(always)]
    pub fn from(self, row: usize, column: usize) -> Self {
        self.moved(row as isize * self.down + column as isize * self.across)
    }

    /// # Safety
    /// The first element lies inside the operand.
    #[inline(always)]
    pub unsafe fn read(self) -> Scalar {
        let size = self.dtype.size();
        // SAFETY: the caller's promise.
        Scalar::load(self.dtype, unsafe { std::slice::from_raw_parts(self.start.span(size), size) }, 0)
    }
}

/// The elements that fill the accumulator: `count` vectors of `lanes`, one below the other or side by side.
#[derive(Clone, Copy)]
struct Patch {
    row: usize,
    column: usize,
    stacked: bool,
    count: usize,
    lanes: usize,
}

impl Patch {
    /// Where the first vector lies in a plane with these strides, and how far each next one is from it.
    #[inline(always)]
    fn walk<S: Simd>(self, down: isize, across: isize) -> (isize, isize) {
        (
            self.row as isize * down + self.column as isize * across,
            if self.stacked { down } else { S::LANES as isize * across },
        )
    }
}

/// Sets each vector of an accumulator.
macro_rules! each {
    ($block:ident[$index:ident] = $value:expr) => {
        for $index in 0..BLOCK {
            $block[$index] = $value;
        }
    };
}

/// Applies a long function to an accumulator.
macro_rules! by_fours {
    ($simd:ident, $block:ident = $function:path) => {
        if const { S::IS_FALLBACK } {
            $block.iter_mut().for_each(|vector| *vector = $simd.enter(|| $function(*vector)));
        } else {
            for four in $block.as_chunks_mut().0 {
                *four = $function(Quad::of(*four)).split();
            }
        }
    };
}

impl Code {
    /// Computes `rows` by `columns` elements of `result`.
    ///
    /// # Safety
    /// That many elements lie inside `result` and each of the inputs, and no other thread is writing any of them.
    /// An input may be the result itself, but must not overlap it otherwise.
    #[inline(always)]
    pub unsafe fn run<S: Simd>(
        &self,
        simd: S,
        input: impl Fn(usize) -> Plane,
        result: Rows,
        rows: usize,
        columns: usize,
    ) {
        if let Some((activation, number)) = self.activation
            && let Plane { start, dtype: DType::F32, down, across: 1 } = input(number)
        {
            let is_unbroken = down == columns as isize && result.stride == down;
            let size = if is_unbroken { (1, rows * columns) } else { (rows, columns) };
            // SAFETY: the caller's promise.
            return unsafe { activation.run(simd, Rows { start: start.cast(), stride: down }, result, size) };
        }
        let mut planes = [Plane::of(result); MOST_INPUTS];
        (0..self.inputs).for_each(|number| planes[number] = input(number));
        // SAFETY: the caller's promise.
        unsafe { self.run_planes(simd, &planes[..self.inputs], result, rows, columns) }
    }

    unsafe fn run_planes<S: Simd>(&self, simd: S, inputs: &[Plane], result: Rows, mut rows: usize, mut columns: usize) {
        let unbroken = |plane: &Plane| plane.down == columns as isize * plane.across;
        if result.stride == columns as isize && inputs.iter().all(unbroken) {
            (rows, columns) = (1, rows * columns);
        }
        let whole_vectors = columns / S::LANES;
        simd.enter(
            #[inline(always)]
            move || {
                let mut slots = [MaybeUninit::uninit(); MOST_SLOTS];
                for band in chunks(0..rows, BLOCK) {
                    // A band too low to fill the accumulator is taken row by row, if that needs fewer blocks.
                    let per_row = whole_vectors.div_ceil(BLOCK);
                    let by_rows = if band.len() * per_row < whole_vectors { band.len() * per_row } else { 0 };
                    let stacked_from = if by_rows > 0 { whole_vectors } else { 0 };
                    for index in 0..by_rows + columns.div_ceil(S::LANES) - stacked_from {
                        let patch = if index < by_rows {
                            let (row, vector) =
                                if band.len() == 1 { (0, index) } else { (index / per_row, index % per_row) };
                            let count = BLOCK.min(whole_vectors - vector * BLOCK);
                            Patch {
                                row: band.start + row,
                                column: vector * BLOCK * S::LANES,
                                stacked: false,
                                count,
                                lanes: S::LANES,
                            }
                        } else {
                            let column = (index - by_rows + stacked_from) * S::LANES;
                            Patch {
                                row: band.start,
                                column,
                                stacked: true,
                                count: band.len(),
                                lanes: S::LANES.min(columns - column),
                            }
                        };
                        // SAFETY: the patch lies within `rows` and `columns`.
                        unsafe { self.run_patch(simd, inputs, &mut slots, result, patch) };
                    }
                }
            },
        );
    }

    #[inline(always)]
    unsafe fn run_patch<S: Simd>(&self, simd: S, inputs: &[Plane], slots: &mut Slots<S>, result: Rows, patch: Patch) {
        let mut x = [simd.splat(0.0); BLOCK];
        // SAFETY: the patch lies inside every operand, and the compiler saves each slot before it is read.
        unsafe {
            for instruction in &self.instructions {
                match *instruction {
                    Instruction::Load(source) => x = fetch(simd, source, inputs, slots, patch),
                    Instruction::Save(slot) => _ = slots[slot].write(x),
                    Instruction::Unary(op) => x = unary(simd, op, x),
                    Instruction::Binary(Binary::Pow, Source::Constant(power)) if power.fract().abs() > 0.0 => {
                        x = fractional_power(simd, x, power);
                    }
                    Instruction::Binary(op, source) => {
                        x = binary(simd, op, x, fetch(simd, source, inputs, slots, patch))
                    }
                    Instruction::Reversed(op, source) => {
                        x = binary(simd, op, fetch(simd, source, inputs, slots, patch), x)
                    }
                    Instruction::Select(a, b) => {
                        let (a, b) = (fetch(simd, a, inputs, slots, patch), fetch(simd, b, inputs, slots, patch));
                        each!(x[i] = S::V::select(x[i].equal(simd.splat(0.0)), b[i], a[i]));
                    }
                    Instruction::Line { factor, addend, low, high } => {
                        each!(x[i] = x[i].mul_add(simd.splat(factor), simd.splat(addend)).clamp(low, high));
                    }
                }
            }
            let (first, step) = patch.walk::<S>(result.stride, 1);
            for (index, vector) in x.iter().enumerate() {
                if index < patch.count {
                    vector.store_first(result.start.offset(first + index as isize * step), patch.lanes);
                }
            }
        }
    }
}

type Block<S> = [<S as Simd>::V; BLOCK];
type Slots<S> = [MaybeUninit<Block<S>>; MOST_SLOTS];

#[inline(always)]
unsafe fn fetch<S: Simd>(simd: S, source: Source, inputs: &[Plane], slots: &Slots<S>, patch: Patch) -> Block<S> {
    // SAFETY: the caller's promise.
    unsafe {
        if const { S::IS_FALLBACK } {
            return simd.enter(|| read_block(simd, source, inputs, slots, patch));
        }
        read_block(simd, source, inputs, slots, patch)
    }
}

#[inline(always)]
unsafe fn read_block<S: Simd>(simd: S, source: Source, inputs: &[Plane], slots: &Slots<S>, patch: Patch) -> Block<S> {
    let mut block = [simd.splat(0.0); BLOCK];
    // SAFETY: the caller's promise. Vectors beyond the patch's count repeat its last.
    unsafe {
        let plane = match source {
            Source::Constant(constant) => return [simd.splat(constant); BLOCK],
            Source::Slot(slot) => return slots[slot].assume_init(),
            Source::Input(number) => &inputs[number],
        };
        let (first, step) = patch.walk::<S>(plane.down, plane.across);
        let start = plane.start.cast::<f32>().offset(first);
        let within = |index: usize| start.offset(index.min(patch.count - 1) as isize * step);
        match (plane.dtype, plane.across) {
            (DType::F32, 1) if patch.count == BLOCK => {
                each!(block[i] = simd.load_first(start.offset(i as isize * step), patch.lanes))
            }
            (DType::F32, 1) => each!(block[i] = simd.load_first(within(i), patch.lanes)),
            (DType::F32, 0) => each!(block[i] = simd.splat(within(i).read())),
            (DType::F16, 1) if patch.lanes == S::LANES => {
                each!(
                    block[i] = simd.load_f16(plane.moved(first + i.min(patch.count - 1) as isize * step).start.cast())
                )
            }
            _ => {
                let staged = stage(plane.moved(first), step, patch);
                each!(block[i] = simd.load(Ptr::of(&staged[i])));
            }
        }
    }
    block
}

/// Reads a patch of another type, or one whose lanes are not adjacent, element by element.
#[inline(never)]
unsafe fn stage(plane: Plane, step: isize, patch: Patch) -> [[f32; MOST_LANES]; BLOCK] {
    let mut staged = [[0.0; MOST_LANES]; BLOCK];
    for (index, lanes) in staged[..patch.count].iter_mut().enumerate() {
        let (vector, lanes) = (plane.moved(index as isize * step), lanes[..patch.lanes].iter_mut().enumerate());
        let at = |lane: usize| lane as isize * plane.across;
        // SAFETY: the caller's promise.
        unsafe {
            match plane.dtype {
                DType::F32 => lanes.for_each(|(lane, x)| *x = vector.start.cast::<f32>().offset(at(lane)).read()),
                DType::U8 => lanes.for_each(|(lane, x)| *x = vector.start.offset(at(lane)).read().into()),
                DType::Bool => lanes.for_each(|(lane, x)| *x = (vector.start.offset(at(lane)).read() != 0).into()),
                DType::I64 => {
                    lanes.for_each(|(lane, x)| *x = vector.start.cast::<i64>().offset(at(lane)).read() as f32)
                }
                _ => lanes.for_each(|(lane, x)| *x = vector.moved(at(lane)).read().float() as f32),
            }
        }
    }
    staged
}

#[inline(always)]
fn unary<S: Simd>(simd: S, op: Unary, mut x: Block<S>) -> Block<S> {
    let (zero, one) = (simd.splat(0.0), simd.splat(1.0));
    match op {
        Unary::Neg => each!(x[i] = x[i].flip_sign(simd.splat(-1.0))),
        Unary::Abs => each!(x[i] = x[i].abs()),
        Unary::Sign => each!(x[i] = S::V::select(zero.less(x[i].abs()), one.flip_sign(x[i]), x[i].abs())),
        Unary::Not => each!(x[i] = S::V::select(x[i].equal(zero), one, zero)),
        Unary::Floor => each!(x[i] = x[i].floor()),
        Unary::Ceil => each!(x[i] = (zero - x[i]).floor().flip_sign(simd.splat(-1.0))),
        Unary::Round => each!(x[i] = x[i].round()),
        Unary::Sqrt => each!(x[i] = x[i].sqrt()),
        Unary::Exp => by_fours!(simd, x = math::exp),
        Unary::Log => by_fours!(simd, x = math::log),
        Unary::Log1p => by_fours!(simd, x = math::log1p),
        Unary::Tanh => by_fours!(simd, x = math::tanh),
        Unary::Erf => by_fours!(simd, x = math::erf),
        Unary::Sigmoid => by_fours!(simd, x = math::sigmoid),
        Unary::Silu => by_fours!(simd, x = math::silu),
        Unary::Gelu => by_fours!(simd, x = math::gelu),
        Unary::GeluTanh => by_fours!(simd, x = math::gelu_tanh),
        Unary::Sin if within_reduction::<S>(x) => by_fours!(simd, x = math::sin),
        Unary::Cos if within_reduction::<S>(x) => by_fours!(simd, x = math::cos),
        _ => x = by_lanes(simd, x, x, &|x, _| reference::unary(op, x, DType::F32)),
    }
    x
}

/// It loops over a copy, so that the accumulator can stay in registers.
#[inline(always)]
fn fractional_power<S: Simd>(simd: S, x: Block<S>, power: f32) -> Block<S> {
    simd.enter(
        #[inline(always)]
        move || {
            let mut powers = x;
            for vector in &mut powers {
                *vector = math::fractional_power(*vector, power);
            }
            powers
        },
    )
}

#[inline(always)]
fn within_reduction<S: Simd>(x: Block<S>) -> bool {
    let mut largest = x[0].abs();
    for vector in x {
        largest = vector.abs().max_or_nan(largest);
    }
    let zero = largest.like(0.0);
    S::V::select(largest.less(largest.like(math::TRIGONOMETRY_RANGE)), zero, largest.like(1.0)).sum() == 0.0
}

#[inline(always)]
fn binary<S: Simd>(simd: S, op: Binary, mut a: Block<S>, b: Block<S>) -> Block<S> {
    let (zero, one) = (simd.splat(0.0), simd.splat(1.0));
    match op {
        Binary::Add => each!(a[i] = a[i] + b[i]),
        Binary::Sub => each!(a[i] = a[i] - b[i]),
        Binary::Mul => each!(a[i] = a[i] * b[i]),
        Binary::Div => each!(a[i] = a[i] / b[i]),
        Binary::Min => each!(a[i] = a[i].min_or_nan(b[i])),
        Binary::Max => each!(a[i] = a[i].max_or_nan(b[i])),
        Binary::Equal => each!(a[i] = S::V::select(a[i].equal(b[i]), one, zero)),
        Binary::Less => each!(a[i] = S::V::select(a[i].less(b[i]), one, zero)),
        Binary::LessOrEqual => each!(a[i] = S::V::select(a[i].less_or_equal(b[i]), one, zero)),
        _ => a = by_lanes(simd, a, b, &|a, b| reference::binary(op, a, b)),
    }
    a
}

/// Leaves a rare operation to the reference.
#[inline(always)]
fn by_lanes<S: Simd>(simd: S, mut a: Block<S>, b: Block<S>, apply: &dyn Fn(Scalar, Scalar) -> Scalar) -> Block<S> {
    #[inline(never)]
    fn combine(
        a: &mut [[f32; MOST_LANES]],
        b: &[[f32; MOST_LANES]],
        lanes: usize,
        apply: &dyn Fn(Scalar, Scalar) -> Scalar,
    ) {
        let pairs = a.iter_mut().zip(b).flat_map(|(a, b)| a[..lanes].iter_mut().zip(b));
        pairs.for_each(|(a, &b)| *a = apply(f64::from(*a).into(), f64::from(b).into()).float() as f32);
    }
    let (mut left, mut right) = ([[0.0; MOST_LANES]; BLOCK], [[0.0; MOST_LANES]; BLOCK]);
    each!(left[i] = a[i].to_array());
    each!(right[i] = b[i].to_array());
    combine(&mut left, &right, S::LANES, apply);
    // SAFETY: each array has room for the widest vector.
    unsafe { each!(a[i] = simd.load(Ptr::of(&left[i]))) };
    a
}
