//! Grows a graph step by step. A step that does not suit the tensor that it picked is left out.

use corten_ir::{Binary, DType, Dim, Graph, Math, Result, Tensor, Unary, Value, ensure};

use super::{layers, movement};

const MOST_STEPS: usize = 24;
/// In each node, counted as elements or as operations.
const MOST_WORK: usize = 1 << 19;
const MOST_ELEMENTS: usize = 1 << 14;
/// Past this, the tolerance would hide faults, so no step goes on from there.
const MOST_GAIN: f64 = 500.0;

/// A number from -1 to 1 that follows from its arguments.
pub fn noise(seed: usize, index: usize) -> f64 {
    let mix = |bits: u64| (bits ^ bits >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mix(mix(mix(seed as u64 + 1) ^ index as u64)) >> 40) as f64 / f64::from(1 << 23) - 1.0
}

/// The bytes that are left. Once they run out, every choice is the first.
pub struct Choices<'a>(pub &'a [u8]);

impl Choices<'_> {
    pub fn below(&mut self, count: usize) -> usize {
        self.0.split_off_first().map_or(0, |&byte| usize::from(byte) % count.max(1))
    }

    pub fn flip(&mut self) -> bool {
        self.below(2) == 1
    }

    pub fn pick<T: Clone>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())].clone()
    }
}

/// A `float32` tensor.
#[derive(Clone, Copy)]
pub struct Known {
    pub value: Value,
    /// Roughly bounds both its magnitude and its rounding error, where those of an input are one.
    pub gain: f64,
    /// Every backend gives the same bits, so it may be compared, rounded or sorted.
    pub is_exact: bool,
}

impl Known {
    /// The same numbers in other places.
    pub fn moved(self, value: Value) -> Self {
        Self { value, ..self }
    }

    pub fn computed(value: Value, gain: f64) -> Self {
        Self { value, gain, is_exact: false }
    }
}

pub type Step = fn(&mut Builder, Known) -> Result<Known>;

pub struct Builder<'a> {
    pub graph: &'a mut Graph,
    pub choices: Choices<'a>,
    known: Vec<Known>,
}

impl<'a> Builder<'a> {
    pub fn new(graph: &'a mut Graph, choices: Choices<'a>, inputs: &[Value]) -> Result<Self> {
        let zero_point = if graph.dtype(inputs[2]) == DType::U8 { 120.0 } else { -3.0 };
        let real = graph.compute((inputs[2].to(DType::F32) - zero_point) * (1.0 / 128.0))?;
        let known = [real, inputs[1], inputs[0]].map(|value| Known { value, gain: 1.0, is_exact: true });
        Ok(Self { graph, choices, known: known.into() })
    }

    /// The last tensor, and two of any.
    pub fn build(mut self) -> [Known; 3] {
        let steps: Vec<Step> =
            [&[unary, binary, with_weights, decide, quantize], movement::STEPS, layers::STEPS].concat();
        let kept = [0, self.choices.below(8), self.choices.below(8)];
        for _ in 0..MOST_STEPS {
            if self.choices.0.is_empty() {
                break;
            }
            let (step, x) = (self.choices.pick(&steps), self.operand());
            if let Ok(result) = x.and_then(|x| step(&mut self, x))
                && self.is_small(result.value)
            {
                self.known.push(result);
            }
        }
        kept.map(|back| self.known[self.known.len().saturating_sub(back + 1)])
    }

    /// The choice goes through guards, so a plan serves only calls for which it would be the same.
    fn is_small(&self, result: Value) -> bool {
        let (graph, needed) = (&*self.graph, self.graph.needed_by([result]));
        let is_quick = |value: Value| {
            let [count, each] = graph.operations(value);
            graph.guards.less(count * each, MOST_WORK) && graph.guards.less(graph.count(value), MOST_WORK)
        };
        graph.guards.less(graph.count(result), MOST_ELEMENTS)
            && graph.values().filter(|value| needed[value.index()]).all(is_quick)
    }

    /// Mostly the latest tensor.
    pub fn operand(&mut self) -> Result<Known> {
        let back = if self.choices.flip() { self.choices.below(self.known.len()) } else { 0 };
        let x = self.known[self.known.len() - 1 - back];
        ensure!(x.gain <= MOST_GAIN, Model, "it is too uncertain");
        Ok(x)
    }

    pub fn axis(&mut self, x: Known) -> Result<usize> {
        ensure!(self.graph.rank(x.value) > 0, Model, "it has no axis");
        Ok(self.choices.below(self.graph.rank(x.value)))
    }

    /// The size of the last axis, on which the plan then depends.
    pub fn depth(&self, x: Known) -> usize {
        self.graph.shape(x.value).last().map_or(1, |size| self.graph.guards.pin(size) as usize)
    }

    /// Numbers up to `scale`: plain, or such as kernels pack into halves or bytes.
    pub fn weights(&mut self, shape: &[usize], scale: f64) -> Result<Value> {
        ensure!(shape.iter().product::<usize>() < MOST_ELEMENTS * 2, Model, "they are too many");
        let (seed, stored) =
            (self.choices.below(4), self.choices.pick(&[DType::F32, DType::I8, DType::BF16, DType::U8]));
        if !stored.is_byte() {
            let element = |index| corten_ir::Scalar::from(noise(seed, index) * scale).cast(stored);
            return self.graph.table(DType::F32, shape, element);
        }
        let zero_point = if stored == DType::U8 { 128.0 } else { 0.0 };
        let codes = self.graph.table(stored, shape, |index| (noise(seed, index) * 127.0 + zero_point).into())?;
        let each = if self.choices.flip() { &shape[shape.len().saturating_sub(1)..] } else { &[] };
        let step = |index| (scale / 128.0 * (0.75 + noise(9, index) / 4.0)).into();
        let steps = self.graph.constant(Tensor::from_fn(DType::F32, each, step)?);
        self.graph.compute((codes.to(DType::F32) - zero_point) * steps)
    }
}

fn unary(builder: &mut Builder, Known { value: x, gain, .. }: Known) -> Result<Known> {
    use Unary::{Abs, Cos, Erf, Exp, Gelu, GeluTanh, Log1p, Neg, Sigmoid, Silu, Sin, Sqrt, Tanh};
    let formula = match builder.choices.below(8) {
        0 => x.at_least(0.0),
        1 => x.at_least(-0.5).at_most(0.75),
        2 => x * x.apply(Sigmoid),
        3 => x * (x * (1.0 / 6.0) + 0.5).at_least(0.0).at_most(1.0),
        4 => x.below(0.0).pick(x * 0.1, x),
        5 => (-x.apply(Abs)).apply(Exp).apply(Log1p) / (x.apply(Abs) + 1.0).apply(Sqrt),
        _ => x.apply(builder.choices.pick(&[Abs, Cos, Erf, Gelu, GeluTanh, Neg, Sigmoid, Silu, Sin, Tanh])),
    };
    Ok(Known::computed(builder.graph.compute(formula)?, gain * 1.5))
}

fn combine(builder: &mut Builder, mut pair: [Known; 2]) -> Result<Known> {
    let op = builder.choices.pick(&[Binary::Add, Binary::Mul, Binary::Sub, Binary::Max, Binary::Min]);
    pair.rotate_left(builder.choices.below(2));
    let [a, b] = pair;
    let gain = if op == Binary::Mul { 2.0 * a.gain * b.gain } else { a.gain + b.gain };
    Ok(Known::computed(builder.graph.binary(op, a.value, b.value)?, gain))
}

fn binary(builder: &mut Builder, x: Known) -> Result<Known> {
    builder.operand().and_then(|other| combine(builder, [x, other]))
}

fn with_weights(builder: &mut Builder, x: Known) -> Result<Known> {
    let shape = builder.graph.shape(x.value).to_vec();
    let own = |size: &Dim| if builder.choices.flip() { builder.graph.guards.pin(size) as usize } else { 1 };
    let shape = Vec::from_iter(shape.iter().map(own));
    builder.weights(&shape, 1.0).and_then(|weights| combine(builder, [x, Known::computed(weights, 1.0)]))
}

/// Arithmetic in integers and booleans.
fn decide(builder: &mut Builder, x: Known) -> Result<Known> {
    use DType::{F32, F64, I8, I16, I32, I64, U8};
    let (other, dtype) = (builder.operand()?, builder.choices.pick(&[I32, I64, I16, I8, U8, F64]));
    ensure!(x.is_exact && other.is_exact, Model, "rounding could tip it");
    let whole = |x: Value| (x * 8.0).apply(Unary::Floor).at_least(-9.0).at_most(9.0).to(I32).to(dtype);
    let op = builder.choices.pick(&[Binary::Add, Binary::Mul, Binary::Mod, Binary::Max, Binary::Less, Binary::Equal]);
    let result = whole(x.value).combine(op, whole(other.value).at_least(1)).to(F32) / 256.0;
    Ok(Known { value: builder.graph.compute(result)?, gain: 1.0, is_exact: true })
}

/// Rounds to a byte and back. Unless `x` is exact, that may go to the next step.
fn quantize(builder: &mut Builder, x: Known) -> Result<Known> {
    const STEP: f64 = 1.0 / 64.0;
    let (stored, zero_point) = builder.choices.pick(&[(DType::U8, 128.0), (DType::I8, 5.0), (DType::U8, 0.0)]);
    let (least, most) = stored.range().into_inner();
    let steps = (x.value / STEP).apply(Unary::Round) + zero_point;
    let codes = builder.graph.compute(steps.at_least(least as f64).at_most(most as f64).to(stored))?;
    let value = builder.graph.compute((codes.to(DType::F32) - zero_point) * STEP)?;
    Ok(if x.is_exact { x.moved(value) } else { Known::computed(value, x.gain + STEP / super::TOLERANCE) })
}
