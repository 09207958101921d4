//! Builds random graphs, and compares the optimised CPU plan with the reference's run of the graph as built.

use std::sync::Arc;

use corten_compile::{Backend, Plan, Precision, Reference, optimize, use_integers};
use corten_cpu::InstructionSet;
use corten_ir::{
    Binary, DType, Dim, Graph, Math, Op, Result, Scalar, Tensor, Type, Unary, Value, dims, evaluate_shape,
    inverse_order,
};
use fastrand::Rng;

const SYMBOLS: usize = 3;

/// One random graph, as it is built.
pub struct Case {
    pub graph: Graph,
    pub rng: Rng,
    inputs: Vec<Type>,
    given: Vec<Option<Tensor>>,
    /// How far each symbol's value is above the least that it may have.
    symbols: Vec<i64>,
    opened: usize,
}

fn random(rng: &mut Rng, dtype: DType, shape: &[usize]) -> Tensor {
    let element = |_| match dtype {
        DType::Bool => rng.bool().into(),
        _ if dtype.is_float() => Scalar::from(rng.f64() * 4.0 - 2.0),
        _ if dtype.is_byte() => rng.i64(..).into(),
        _ => rng.i64(-3..4).into(),
    };
    Tensor::from_fn(dtype, shape, element).unwrap()
}

impl Case {
    /// A size of at least `least` and below `least + 16 * spread`, which now and then differs between calls.
    pub fn size(&mut self, least: usize, spread: usize) -> Dim {
        if self.opened < SYMBOLS && self.rng.bool() {
            self.opened += 1;
            return Dim::symbol(self.opened - 1, self.symbols[self.opened - 1]) * spread + least;
        }
        (least + self.rng.usize(..16 * spread)).into()
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())].clone()
    }

    pub fn typed_input(&mut self, dtype: DType, shape: &[Dim]) -> Value {
        self.inputs.push(Type::new(dtype, shape.to_vec()));
        self.given.push(None);
        self.graph.input(self.inputs.len() - 1, Type::new(dtype, shape.to_vec()))
    }

    pub fn input(&mut self, shape: &[Dim]) -> Value {
        self.typed_input(DType::F32, shape)
    }

    /// An input that holds exactly these numbers.
    pub fn given(&mut self, shape: &[usize], values: Vec<f32>) -> Value {
        let value = self.input(&dims(shape));
        *self.given.last_mut().unwrap() = Some(Tensor::new(shape, values).unwrap());
        value
    }

    /// An input of `shape` that may be a transposed or sliced view of a larger one.
    pub fn strided(&mut self, dtype: DType, shape: &[Dim]) -> Result<Value> {
        let mut order: Vec<usize> = (0..shape.len()).collect();
        if self.rng.u8(..3) == 0 {
            self.rng.shuffle(&mut order);
        }
        let (sliced, step) = (self.rng.usize(..3 * shape.len()), self.pick(&[1, 1, 2, -1i64]));
        let stored = |&axis: &usize| if axis == sliced { &shape[axis] * step.abs() + 3 } else { shape[axis].clone() };
        let whole = self.typed_input(dtype, &order.iter().map(stored).collect::<Vec<_>>());
        let back = inverse_order(&order);
        let x = self.graph.transpose(whole, &back)?;
        let Some(len) = shape.get(sliced) else { return Ok(x) };
        self.graph.slice(x, sliced, if step < 0 { len.clone() } else { Dim::ONE }, len, step)
    }

    /// A constant, stored in any order of its axes, whose numbers may all fit a narrower type or be stored in it.
    pub fn weights(&mut self, shape: &[usize]) -> Result<Value> {
        let (precision, moved) = (self.pick(&[DType::F32, DType::F16, DType::BF16]), self.rng.usize(..shape.len()));
        let mut stored = shape.to_vec();
        let size = stored.remove(moved);
        stored.push(size);
        let (narrow, outlier) = (random(&mut self.rng, precision, &stored), self.rng.u8(..4) == 0);
        let element = |index| if outlier && index + 1 == narrow.len() { 0.123.into() } else { narrow.get(index) };
        let stored_as = if outlier || narrow.len() % 3 == 1 { DType::F32 } else { precision };
        let constant = self.graph.constant(Tensor::from_fn(stored_as, &stored, element)?);
        let constant = self.graph.cast(constant, DType::F32)?;
        self.graph.move_axis(constant, shape.len() - 1, moved)
    }

    /// Some of the things that follow a product in real models.
    pub fn epilogue(&mut self, mut x: Value) -> Result<Value> {
        let shape = self.graph.shape(x).to_vec();
        let channels = shape[shape.len() - 1].as_fixed().map(|channels| channels as usize);
        for step in 0..7 {
            let (op, other) = match (step, channels) {
                _ if self.rng.bool() => continue,
                (0, Some(channels)) => (Binary::Mul, self.weights(&[channels])?),
                (1, Some(channels)) => (Binary::Add, self.weights(&[channels])?),
                (2, _) => {
                    let residual = self.strided(DType::F32, &shape)?;
                    (Binary::Add, self.graph.softmax(residual, shape.len() - 1)?)
                }
                (3, _) => (Binary::Max, self.graph.scalar(DType::F32, -1.0)?),
                (4, _) => (Binary::Min, self.graph.scalar(DType::F32, 6.0)?),
                (5, _) => (Binary::Mul, self.graph.unary(Unary::Sigmoid, x)?),
                _ => (Binary::Sub, self.input(&[&shape[..1], &dims(&vec![1; shape.len() - 1])].concat())),
            };
            x = self.graph.binary(op, x, other)?;
            if let Some(channels) = channels.filter(|_| self.rng.u8(..8) == 0) {
                let slopes = self.weights(&[channels])?;
                x = self.graph.compute(x.below(0.0).pick(x * slopes, x))?;
            }
        }
        if self.rng.u8(..4) == 0 {
            let other = self.input(&shape);
            x = self.graph.concat(&[other, x], self.rng.usize(..shape.len()))?;
        }
        Ok(x)
    }

    fn feed(&mut self, symbols: &[i64]) -> Vec<Tensor> {
        let make = |(ty, given): (&Type, &Option<Tensor>)| {
            given.clone().unwrap_or_else(|| random(&mut self.rng, ty.dtype, &evaluate_shape(&ty.shape, symbols)))
        };
        self.inputs.iter().zip(&self.given).map(make).collect()
    }
}

/// How far a result may be from the reference's.
#[derive(Clone, Copy)]
pub enum Tolerance {
    /// As a share of the largest element.
    Overall(f64),
    /// As a share of each element, plus an absolute amount.
    Each(f64, f64),
    /// As `Overall`, with products in `bfloat16` where the processor has them.
    Rounded(f64),
    /// Quantised: a few elements may round to the next step.
    Step,
}

fn assert_close(got: &Tensor, want: &Tensor, tolerance: Tolerance, context: &dyn Fn() -> String) {
    assert_eq!((got.dtype(), got.shape()), (want.dtype(), want.shape()), "{}", context());
    let (got, want) = (got.to_floats(), want.to_floats());
    let largest = want.iter().filter(|x| x.is_finite()).fold(1.0, |largest, x| x.abs().max(largest));
    if let Tolerance::Step = tolerance {
        let moved = got.iter().zip(&want).filter(|(got, want)| got != want).count();
        assert!(moved <= 2 + got.len() / 100, "{moved} of {} elements differ\n{}", got.len(), context());
    }
    for (index, (got, want)) in got.into_iter().zip(want).enumerate() {
        let allowed = match tolerance {
            Tolerance::Overall(share) | Tolerance::Rounded(share) => share * largest,
            Tolerance::Each(share, amount) => share * want.abs() + amount,
            Tolerance::Step => 1.0,
        };
        let agrees =
            got == want || (got.is_nan() && want.is_nan()) || (want.is_finite() && (got - want).abs() <= allowed);
        assert!(agrees, "element {index} is {got}, not {want}\n{}", context());
    }
}

/// Emulated cores share the random cases out: `CORTEN_TEST_SHARE=0/3` runs every third.
fn is_own(seed: u64) -> bool {
    let Ok(share) = std::env::var("CORTEN_TEST_SHARE") else { return true };
    let (own, all) = share.split_once('/').expect("a share is written as 0/3");
    seed % all.parse::<u64>().unwrap() == own.parse::<u64>().unwrap()
}

fn describe(plan: &Plan) -> Vec<String> {
    plan.steps().into_iter().map(|step| step.description).collect()
}

/// Checks `cases` graphs, each also at other sizes if its plan takes them. Returns the steps of every plan.
pub fn check(cases: u64, tolerance: Tolerance, build: impl Fn(&mut Case) -> Result<Value>) -> Vec<String> {
    let mut steps = Vec::new();
    for seed in 0..cases {
        let mut rng = Rng::with_seed(seed);
        let calls = [(); 2].map(|()| Vec::from([(); SYMBOLS].map(|()| rng.i64(0..16))));
        let graph = Graph::new(calls[0].clone(), None);
        let mut case = Case { graph, rng, inputs: Vec::new(), given: Vec::new(), symbols: calls[0].clone(), opened: 0 };
        case.graph.outputs = vec![build(&mut case).unwrap()];
        let compile =
            |graph: &Graph, backend: Arc<dyn Backend>| Plan::compile(graph, case.inputs.len(), &[backend]).unwrap();
        let reference = compile(&case.graph, Arc::new(Reference::default()));
        let mut sets = InstructionSet::available();
        let optimized = optimize(use_integers(&case.graph, true).unwrap()).unwrap();
        if optimized.values().any(|value| matches!(optimized[value].op, Op::IntegerProduct(_))) {
            sets.extend(InstructionSet::available().into_iter().map(InstructionSet::without_vnni));
        }
        if let Tolerance::Rounded(_) = tolerance {
            sets = vec![sets[0].with_precision(Precision::BF16)];
        }
        let plans: Vec<_> = (sets.into_iter())
            .map(|set| (set.name, [1, 3].map(|threads| compile(&optimized, set.backend(threads)))))
            .collect();
        // The last has no dot product, without which Arm has a use for integer Winograd.
        let mut kinds = [plans.first(), plans.last()].map(|plans| describe(&plans.unwrap().1[0])).to_vec();
        kinds.dedup();
        steps.extend(kinds.concat());
        for symbols in calls.iter().filter(|symbols| reference.accepts(symbols) && (cases == 1 || is_own(seed))) {
            let inputs = case.feed(symbols);
            let run = |plan: &Plan| plan.run(symbols, &inputs).unwrap().unwrap().remove(0);
            let want = run(&reference);
            for (name, [alone, shared]) in
                plans.iter().filter(|(_, plans)| plans.iter().all(|plan| plan.accepts(symbols)))
            {
                let context = || format!("seed {seed}, {name}, sizes {symbols:?}, {:#?}\n{optimized:?}", alone.steps());
                let got = run(alone);
                assert_close(&got, &want, tolerance, &context);
                assert!(got.bytes() == run(shared).bytes(), "threads changed the result\n{}", context());
            }
        }
    }
    steps
}

/// Asserts that the cases reached each of these kernels.
pub fn assert_reached(steps: &[String], kernels: &[&str]) {
    for kernel in kernels {
        assert!(steps.iter().any(|step| step.starts_with(kernel)), "no case ran {kernel}");
    }
}
