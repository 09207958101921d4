//! A product as tasks for the templates. Its sizes stay open, so that one kernel serves all that are aligned alike.

use std::sync::Arc;

use corten_compile::RowGemm;
use corten_ir::{Binary, DType, Dim, Expr, Layout, Reduction, Result, Term, ensure};
use serde::{Deserialize, Serialize};

use crate::Gpu;
use crate::kernels::Jobs;
use crate::lang::Space;
use crate::program::{MOST_ELEMENTS, Slot, Step, Steps};
use crate::target::Target;
use crate::templates::product::{Product, Right, Tiling};
use crate::templates::rows::Reduce;
use crate::templates::{Context, Sink, Source, Stored, Template, ranked};

/// The symbols of a call are [`RowGemm::numbers`], two words each for alpha and beta, and the parts.
pub const ALPHA: usize = 13;
pub const BETA: usize = 15;
const PARTS: usize = 17;

/// The operands of the kernels, and their slots.
pub const LEFT: usize = 0;
pub const RIGHT: usize = 1;
pub const ADDEND: usize = 2;
const RESULT: usize = 3;
pub const PARTIAL_SUMS: usize = 4;

const MOST_PARTIAL_SUMS: usize = 16 << 20;
const SHORTEST_PART: usize = 32;

/// A way to compute a product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Choice {
    pub tiling: Tiling,
    /// So many blocks share out the depth of a tile. A second kernel adds up their sums, always in the same order.
    pub parts: usize,
}

/// All that a kernel takes for granted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Class {
    pub dtype: DType,
    pub runs_deep: [bool; 2],
    /// What each of the numbers is a multiple of, or zero if it is one.
    factors: [usize; ALPHA],
    has_addend: bool,
    /// The result takes the addend's place, and is not dense.
    is_in_place: bool,
}

pub struct Problem {
    pub gemm: RowGemm,
    pub class: Class,
}

impl Problem {
    pub fn new(gemm: &RowGemm, dtype: DType, is_in_place: bool, target: &Target) -> Result<Self> {
        RowGemm::check_type(dtype)?;
        ensure!(target.computes_in(dtype), Unsupported, "the device has no {dtype}");
        let end = gemm.matrices.iter().map(|lines| lines.end).max().unwrap_or(0);
        ensure!(
            end as i64 <= MOST_ELEMENTS,
            Unsupported,
            "a buffer has {end} elements; on a GPU it may have {MOST_ELEMENTS}"
        );
        let (numbers, widest) = (gemm.numbers(), (16 / dtype.size()).max(4));
        let factors = std::array::from_fn(|at| match (at, numbers[at]) {
            (0..3, 1) => 0,
            (0, _) => 1,
            // The strides of a batch of one play no part.
            (6 | 9 | 12, _) if gemm.batch == 1 => 1,
            (_, number) => widest.min(1 << number.trailing_zeros().min(3)),
        });
        let runs_deep = [!gemm.matrices[0].are_columns, gemm.matrices[1].are_columns];
        Ok(Self { gemm: *gemm, class: Class { dtype, runs_deep, factors, has_addend: gemm.beta != 0.0, is_in_place } })
    }

    /// The batch, rows, columns and depth.
    pub fn sizes(&self) -> [usize; 4] {
        [self.gemm.batch, self.gemm.rows, self.gemm.columns, self.gemm.depth]
    }

    pub fn symbols(&self, parts: usize) -> Vec<i64> {
        let multiples =
            self.gemm.numbers().into_iter().zip(self.class.factors).map(|(number, factor)| number / factor.max(1));
        let words = [self.gemm.alpha, self.gemm.beta].into_iter().flat_map(|number| match self.class.dtype {
            DType::F64 => [number.to_bits() as u32, (number.to_bits() >> 32) as u32],
            _ => [(number as f32).to_bits(), 0],
        });
        multiples.chain(words.map(|word| word as usize)).chain([parts]).map(|number| number as i64).collect()
    }

    /// A symbol's value is part of a kernel's key, so it gets one that is the same in all calls.
    pub fn symbol(at: usize) -> Dim {
        Dim::symbol(at, 100)
    }

    fn dim(&self, at: usize) -> Dim {
        if self.class.factors[at] == 0 { Dim::ONE } else { Self::symbol(at) * self.class.factors[at] }
    }

    fn layout(&self, matrix: usize) -> (Layout, Dim) {
        (self.gemm.layouts(|at| self.dim(at))[matrix].clone(), MOST_ELEMENTS.into())
    }

    fn matrix(&self, operand: usize) -> Source {
        let (layout, count) = self.layout(operand);
        Source::Stored(Stored { operand, dtype: self.class.dtype, space: Space::Input }).view(&layout, count)
    }

    /// Scales the sums, and adds the addend.
    fn sink(&self) -> Sink {
        let Class { dtype, has_addend, is_in_place, .. } = self.class;
        let number =
            |first: usize| Source::Number((first..).take(dtype.size().div_ceil(4)).map(Self::symbol).collect());
        let (mut expr, mut inputs) = (Expr::default(), vec![Source::Computed, number(ALPHA)]);
        let mut scaled = |input: usize| {
            let [value, factor] = [input, input + 1].map(|input| expr.push(Term::Input(input), dtype));
            expr.push(Term::Binary(Binary::Mul, value, factor), dtype)
        };
        let product = scaled(0);
        if has_addend {
            inputs.extend([self.matrix(ADDEND), number(BETA)]);
            let addend = scaled(2);
            expr.push(Term::Binary(Binary::Add, product, addend), dtype);
        }
        let to = Stored { operand: if is_in_place { ADDEND } else { RESULT }, dtype, space: Space::Output };
        Sink { to, epilogue: Source::Map(expr, inputs), part: is_in_place.then(|| self.layout(ADDEND)) }
    }

    fn partial_sums(&self, space: Space) -> Stored {
        Stored { operand: PARTIAL_SUMS, dtype: self.class.dtype.accumulator(), space }
    }

    pub fn product(&self, is_split: bool, target: &Target) -> Product {
        let (Class { dtype, runs_deep, .. }, [batch, rows, columns, depth]) =
            (self.class, [0, 1, 2, 3].map(|at| self.dim(at)));
        Product {
            batch,
            rows,
            columns,
            depth,
            parts: if is_split { Self::symbol(PARTS) } else { Dim::ONE },
            dtype,
            half: (dtype.is_half() && target.has_mma() && !is_split).then_some(dtype),
            a: self.matrix(LEFT),
            b: Right::Source(self.matrix(RIGHT)),
            runs_deep,
            batch_is_inner: false,
            sink: if is_split { Sink::plain(self.partial_sums(Space::Output)) } else { self.sink() },
        }
    }

    /// Adds up the parts.
    pub fn total(&self, parts: usize, target: &Target) -> (Reduce, <Reduce as Template>::Tiling) {
        let total = Reduce {
            reduction: Reduction::Sum,
            dtype: self.class.dtype.accumulator(),
            shape: [self.dim(0) * self.dim(1), Self::symbol(PARTS), self.dim(2)],
            count: Dim::ONE,
            source: Source::Stored(self.partial_sums(Space::Input)),
            sink: self.sink(),
        };
        let tiling = total.tilings(&Context { target, symbols: &self.symbols(parts), decisive: None })[0];
        (total, tiling)
    }

    pub fn partial_bytes(&self) -> Dim {
        self.dim(0) * self.dim(1) * self.dim(2) * Self::symbol(PARTS) * self.class.dtype.accumulator().size()
    }

    fn can_split(&self, parts: usize) -> bool {
        let sums = self.gemm.shape().iter().product::<usize>().saturating_mul(parts);
        parts == 1 || ((2..=self.gemm.depth / SHORTEST_PART).contains(&parts) && sums <= MOST_PARTIAL_SUMS)
    }

    pub fn admits(&self, &Choice { tiling, parts }: &Choice, target: &Target) -> bool {
        let context = Context { target, symbols: &self.symbols(parts), decisive: None };
        self.can_split(parts) && self.product(parts > 1, target).admits(&tiling, &context)
    }

    /// The ways worth trying, the most promising first.
    pub fn choices(&self, target: &Target) -> Vec<Choice> {
        let (tasks, mut priced) = ([false, true].map(|is_split| self.product(is_split, target)), Vec::new());
        let splits = [1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32, 48, 64, 96, 128, 256];
        for parts in splits.into_iter().filter(|&parts| self.can_split(parts)) {
            let (task, symbols) = (&tasks[usize::from(parts > 1)], self.symbols(parts));
            let (context, sums) = (
                Context { target, symbols: &symbols, decisive: None },
                self.gemm.shape().iter().product::<usize>() * parts,
            );
            let adding_up = if parts > 1 { 4300.0 + 0.4 * (sums / target.units) as f64 } else { 0.0 };
            let price = |(tiling, cycles)| (Choice { tiling, parts }, cycles + adding_up);
            priced.extend(task.priced_tilings(&context).into_iter().map(price));
        }
        ranked(priced, |&(_, cycles)| cycles).into_iter().map(|(choice, _)| choice).collect()
    }

    /// The ports are the factors, then any addend, then the result.
    pub fn steps(&self, gpu: &Gpu, jobs: &mut Jobs, &Choice { tiling, parts }: &Choice) -> Result<Steps> {
        let (target, operands) = (gpu.target(), || (0..=PARTIAL_SUMS).collect());
        let name = || format!("a product of {} × {} × {}", self.gemm.rows, self.gemm.columns, self.gemm.depth);
        let product = jobs.kernel(&Arc::new(self.product(parts > 1, &target)), &tiling, false, name())?;
        let (mut steps, mut sums) = (vec![Step::new(operands(), product)], Dim::ZERO);
        if parts > 1 {
            let (total, tiling) = self.total(parts, &target);
            steps.push(Step::new(operands(), jobs.kernel(&Arc::new(total), &tiling, false, name())?));
            sums = self.partial_bytes();
        }
        let ports = [LEFT, RIGHT, ADDEND, if self.class.has_addend { RESULT } else { ADDEND }];
        let slots = ports.into_iter().map(Slot::Port).chain([Slot::Temporary(sums)]).collect();
        let result = (self.class.dtype, (0..3).map(|at| self.dim(at)).collect());
        Ok(Steps::new(gpu, slots, steps, vec![result], Vec::new()))
    }
}
