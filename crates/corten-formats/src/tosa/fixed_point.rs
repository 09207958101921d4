//! Finds TOSA's rounding operators in a bit-exact graph, which spells them out in `int64` and `float64`.

use std::collections::HashMap;

use corten_ir::{
    Binary, DType, Formula, Math, Op, Reduction, Result, Scalar, Tensor, Term, Unary, Value, Window, reference,
};

use super::program::{Code, Id, PROPAGATE, Setting};
use super::{Exporter, offset};

const SINGLE_ROUND: i32 = 1;
const DOUBLE_ROUND: i32 = 3;

/// `x * multiplier >> shift`, with one pair for all or one for each position of the last axis.
struct Rescaling {
    x: Value,
    multipliers: Vec<i64>,
    shifts: Vec<i64>,
    rounding: i32,
}

/// `clamp(core + shift, low, high)`
struct Clamped {
    core: Value,
    shift: f64,
    low: f64,
    high: f64,
}

impl Exporter {
    /// The operator that computes `value` together with some of the maps before it, if there is one.
    pub fn fused(&mut self, value: Value) -> Result<Option<Id>> {
        let dtype = self.graph.dtype(value);
        if dtype.is_byte() {
            return self.table(value)?.map_or_else(|| self.narrowed(value), |table| Ok(Some(table)));
        }
        if let Some([sums, bias]) = self.binary_of(value, Binary::Add)
            && matches!(self.graph[sums].op, Op::Conv { .. })
            && let Some(bias) = self.per_channel(bias)
        {
            return self.product(sums, Some(bias)).map(Some);
        }
        if let Some(rescaling) = self.rescaling(value) {
            return self.rescale(&rescaling, DType::I32, 0).map(Some);
        }
        if let Some(factors) = self.high_product(value) {
            return self.apply_shifted(value, Code::Mul, &[], &factors, 31).map(Some);
        }
        if let Some([x, times]) = self.halving(value) {
            // No `int32` survives a shift by more than TOSA allows.
            let (size, bounded) = (self.graph.compute(x.apply(Unary::Abs))?, self.graph.compute(times.at_most(31))?);
            let halved = self.apply(value, Code::ArithmeticRightShift, &[Setting::Flag(true)], &[size, bounded])?;
            let sign = self.compute(times.above(31).pick(0, x.apply(Unary::Sign)))?;
            let shift = self.program.numbers(DType::I8, &[0])?;
            return Ok(Some(self.program.convert(Code::Mul, &[], &[halved, sign, shift], DType::I32)));
        }
        if let Some(operands) = self.rounding_shift(value) {
            return self.apply(value, Code::ArithmeticRightShift, &[Setting::Flag(true)], &operands).map(Some);
        }
        if let Some(x) = self.top_bit_of(value) {
            let zeros = self.apply(value, Code::Clz, &[], &[x])?;
            let last =
                self.graph.full(DType::I32, &vec![1.into(); self.graph.rank(x)], 31i64).and_then(|it| self.id(it))?;
            return Ok(Some(self.program.convert(Code::BitwiseXor, &[], &[zeros, last], DType::I32)));
        }
        let Some(x) = self.rounded(value).filter(|_| dtype == DType::F32) else { return Ok(None) };
        let (size, floor) = (|| x.apply(Unary::Abs), || x.apply(Unary::Abs).apply(Unary::Floor));
        self.compute((size() - floor()).below(0.5).pick(floor(), floor() + 1.0) * x.apply(Unary::Sign)).map(Some)
    }

    /// Between a port's `uint8` and the `int8` that holds it.
    pub fn change_sign(&mut self, x: Id, is_input: bool) -> Result<Id> {
        let zero_points = if is_input { [-128, 0] } else { [0, -128] };
        self.emit_rescale(x, (&[1 << 30], &[30], SINGLE_ROUND), DType::I8, zero_points, [is_input, !is_input])
    }

    fn rescale(&mut self, own: &Rescaling, dtype: DType, zero_point: i64) -> Result<Id> {
        let x = self.id(own.x)?;
        self.emit_rescale(x, (&own.multipliers, &own.shifts, own.rounding), dtype, [0, zero_point], [false; 2])
    }

    fn emit_rescale(
        &mut self,
        x: Id,
        (multipliers, shifts, rounding): (&[i64], &[i64], i32),
        dtype: DType,
        [from, to]: [i64; 2],
        [from_unsigned, to_unsigned]: [bool; 2],
    ) -> Result<Id> {
        let program = &mut self.program;
        let (scale, shift) = (program.numbers(DType::I32, multipliers)?, program.numbers(DType::I8, shifts)?);
        let inputs = [x, scale, shift, program.numbers(program[x].dtype, &[from])?, program.numbers(dtype, &[to])?];
        let [per_channel, from_unsigned, to_unsigned] =
            [shifts.len() > 1, from_unsigned, to_unsigned].map(Setting::Flag);
        let settings = [Setting::Flag(true), Setting::Int(rounding), per_channel, from_unsigned, to_unsigned];
        Ok(program.convert(Code::Rescale, &settings, &inputs, dtype))
    }

    /// Bytes that follow from one tensor of bytes by maps alone are looked up.
    fn table(&mut self, value: Value) -> Result<Option<Id>> {
        let (mut steps, mut pending, mut source) = (Vec::new(), vec![value], None);
        while let Some(next) = pending.pop() {
            match self.graph[next].op {
                _ if steps.contains(&next) => {}
                _ if next != value && self.graph.dtype(next).is_byte() && *source.get_or_insert(next) == next => {}
                Op::Map(_) if next == value || !self.graph.dtype(next).is_byte() => {
                    steps.push(next);
                    pending.extend(&self.graph[next].inputs);
                }
                _ => return Ok(None),
            }
        }
        let Some(source) = source else { return Ok(None) };
        steps.sort();
        let (from, to) = (offset(self.graph.dtype(source)), offset(self.graph.dtype(value)));
        let entry = |held: i64| {
            let mut known = HashMap::from([(source, Scalar::from(held + from))]);
            for (&step, node) in steps.iter().map(|step| (step, &self.graph[*step])) {
                let Op::Map(expr) = &node.op else { continue };
                known.insert(step, reference::evaluate_expr(expr, &mut Vec::new(), |at| known[&node.inputs[at]]));
            }
            known[&value].int() as i64 - to
        };
        let (entries, x) = (Vec::from_iter((-128..128).map(entry)), self.id(source)?);
        if entries.iter().copied().eq(-128..128) {
            return Ok(Some(x));
        }
        let table = self.program.numbers(DType::I8, &entries)?;
        Ok(Some(self.program.convert(Code::Table, &[], &[x, table], DType::I8)))
    }

    /// A rescaling or an average that is clamped and stored as bytes.
    fn narrowed(&mut self, value: Value) -> Result<Option<Id>> {
        let Some(wide) = self.cast_of(value) else { return Ok(None) };
        let (Clamped { core, shift, low, high }, offset) = (self.clamped(wide), offset(self.graph.dtype(value)));
        let [shift, low, high] = [shift, low, high].map(|number| number - offset as f64);
        if ![shift, low, high].iter().all(|number| number.fract() == 0.0 && (-128.0..128.0).contains(number))
            || low > high
        {
            return Ok(None);
        }
        let bytes = match self.rescaling(core) {
            Some(rescaling) => self.rescale(&rescaling, DType::I8, shift as i64)?,
            None if let Some((sums, bytes, window)) = self.average(core) => {
                self.average_bytes(sums, bytes, &window, shift as i64)?
            }
            None => return Ok(None),
        };
        let [least, most] = [low, high].map(|bound| Setting::Bytes(vec![bound as i8 as u8]));
        let is_whole_range = (low, high) == (-128.0, 127.0);
        Ok(Some(if is_whole_range {
            bytes
        } else {
            self.program.convert(Code::Clamp, &[least, most, PROPAGATE], &[bytes], DType::I8)
        }))
    }

    fn clamped(&mut self, core: Value) -> Clamped {
        let mut own = Clamped { core, shift: 0.0, low: f64::NEG_INFINITY, high: f64::INFINITY };
        while let Some((Term::Binary(op, ..), operands)) = self.operation(own.core)
            && let Some(number) = self.graph.as_scalar(operands[1]).map(Scalar::float)
        {
            match op {
                Binary::Add => own.shift += number,
                Binary::Max => own.low = own.low.max(number + own.shift).min(own.high),
                Binary::Min => own.high = own.high.min(number + own.shift).max(own.low),
                _ => break,
            }
            own.core = operands[0];
        }
        own
    }

    /// If `value` is the rounded mean of windows of bytes, padding left out: their sums, the bytes and the window.
    fn average(&mut self, value: Value) -> Option<(Value, Value, Window)> {
        let [sums, counts] = self.rounded(value).and_then(|mean| self.binary_of(mean, Binary::Div))?;
        let node = self.graph[sums].clone();
        let Op::Pool { reduction: Reduction::Sum, window } = node.op else { return None };
        let bytes = self.cast_of(node.inputs[0]).filter(|&bytes| self.graph.dtype(bytes).is_byte())?;
        let ones =
            self.graph.full_like(DType::F32, bytes, 1.0).and_then(|ones| self.graph.slice(ones, 3, 0, 1, 1)).ok()?;
        let expected = self.graph.pool(Reduction::Sum, ones, window.clone()).ok()?;
        let agrees = self.graph.compute(expected.equals(counts)).and_then(|all| self.graph.fold(all)).ok()?;
        (super::windows::is_plain(&window) && agrees.scalars().all(Scalar::is_true)).then_some((sums, bytes, window))
    }

    fn rescaling(&mut self, value: Value) -> Option<Rescaling> {
        let (x, multipliers, shifts, rounding) = if let Some(real) = self.cast_of(value).and_then(|it| self.rounded(it))
        {
            let [x, factors] = self.binary_of(real, Binary::Mul).filter(|_| self.graph.dtype(real) == DType::F64)?;
            let factors = self.per_channel(factors)?.to_floats();
            let shifts = Vec::from_iter(factors.iter().map(|factor| (30.0 - factor.log2().floor()) as i64));
            let scaled =
                |(factor, &shift): (&f64, &i64)| (factor * (shift as f64).exp2()).round().min(i32::MAX.into()) as i64;
            (self.cast_of(x)?, factors.iter().zip(&shifts).map(scaled).collect(), shifts, SINGLE_ROUND)
        } else {
            let halving = self.halving(value);
            let [x, factors] = self.high_product(halving.map_or(value, |[x, _]| x))?;
            let integers = |tensor: Tensor| Vec::from_iter(tensor.scalars().map(|number| number.int() as i64));
            let times = halving.map_or(Some(vec![0]), |[_, times]| self.per_channel(times).map(integers))?;
            let factors = integers(self.per_channel(factors)?);
            // A factor above one has its exponent in the multiplier.
            let pair = |at: usize| {
                let factor = factors[at % factors.len()];
                let excess = i64::from(factor.max(1).ilog2().saturating_sub(30));
                // TOSA bounds the input by the shift, even where the result is zero whatever the input.
                (factor >> excess, if factor == 0 { 62 } else { 31 + times[at % times.len()] - excess })
            };
            let (multipliers, shifts): (Vec<i64>, Vec<i64>) = (0..factors.len().max(times.len())).map(pair).unzip();
            (x, multipliers, shifts, DOUBLE_ROUND)
        };
        let fits = shifts.iter().all(|shift| (2..=62).contains(shift)) && multipliers.iter().all(|&factor| factor >= 0);
        (fits && !self.graph.dtype(x).is_float()).then_some(Rescaling { x, multipliers, shifts, rounding })
    }

    /// The factors of `(a * b + 2^30) >> 31`.
    fn high_product(&mut self, value: Value) -> Option<[Value; 2]> {
        let sum =
            self.with_number(value, Binary::ShiftRight, 31.0).filter(|&sum| self.graph.dtype(sum) == DType::I64)?;
        self.with_number(sum, Binary::Add, 30f64.exp2()).and_then(|product| self.binary_of(product, Binary::Mul))
    }

    /// `x` and `times` of `(x + 2^(times - 1)) >> times`, whose sum may pass `int32`.
    fn rounding_shift(&mut self, value: Value) -> Option<[Value; 2]> {
        let [sum, times] =
            self.binary_of(value, Binary::ShiftRight).filter(|_| self.graph.dtype(value) == DType::I64)?;
        let half = (self.graph.as_scalar(times)?.float() - 1.0).exp2();
        self.with_number(sum, Binary::Add, half).map(|x| [x, times])
    }

    /// `x` and `times` of `((|x| + half) >> times) * sign(x)`, which halves `x` and rounds away from zero.
    fn halving(&mut self, value: Value) -> Option<[Value; 2]> {
        let [size, sign] = self.binary_of(value, Binary::Mul)?;
        let (x, [sum, times]) = (self.unary_of(sign, Unary::Sign)?, self.binary_of(size, Binary::ShiftRight)?);
        let [size, half] = self.binary_of(sum, Binary::Add).unwrap_or([sum, self.graph.scalar(DType::I64, 0i64).ok()?]);
        let expected = self.graph.compute(Formula::from(1).combine(Binary::ShiftLeft, times) / 2).ok()?;
        let is_half =
            expected == half || self.per_channel(expected)?.to_floats() == self.per_channel(half)?.to_floats();
        (is_half && self.unary_of(size, Unary::Abs)? == x).then_some([x, times])
    }

    /// The `x` of `floor(|x| + 0.5) * sign(x)`, where the sum is taken in `float64`.
    fn rounded(&mut self, value: Value) -> Option<Value> {
        let [size, sign] = self.binary_of(value, Binary::Mul)?;
        let (x, floor) = (self.unary_of(sign, Unary::Sign)?, self.cast_of(size).unwrap_or(size));
        let sum = self.unary_of(floor, Unary::Floor).filter(|&sum| self.graph.dtype(sum) == DType::F64)?;
        let wide = self.with_number(sum, Binary::Add, 0.5).and_then(|size| self.unary_of(size, Unary::Abs))?;
        (wide == x || self.cast_of(wide)? == x).then_some(x)
    }

    /// The integer `x` of `log(x + 0.5) / log(2)`, rounded down.
    fn top_bit_of(&mut self, value: Value) -> Option<Value> {
        let real = self.cast_of(value).filter(|_| self.graph.dtype(value) == DType::I64)?;
        let sum = self.with_number(real, Binary::Div, 2f64.ln()).and_then(|log| self.unary_of(log, Unary::Log))?;
        let x = self.with_number(sum, Binary::Add, 0.5).and_then(|real| self.cast_of(real))?;
        (self.graph.dtype(x) == DType::I64).then_some(x)
    }
}
