//! A product as tasks for the templates. Its sizes stay open, so that one kernel serves all that are aligned alike.

use corten_compile::{Gemm, Matrix, RowGemm};
use corten_ir::{Binary, DType, Dim, Expr, Layout, PadMode, Reduction, Result, Term, ensure};

use crate::lang::Space;
use crate::limits::{MOST_ELEMENTS, check_extent};
use crate::target::Target;
use crate::templates::map::Map;
use crate::templates::product::{Product, Right};
use crate::templates::reduce::Reduce;
use crate::templates::{Context, Sink, Source, Stored, Template};

/// The symbols of a call are [`RowGemm::numbers`], two words each for alpha and beta, and the parts.
pub const ALPHA: usize = 13;
pub const BETA: usize = 15;
const PARTS: usize = 17;

/// The operands of the kernels, and their slots.
pub const LEFT: usize = 0;
pub const RIGHT: usize = 1;
pub const ADDEND: usize = 2;
pub const RESULT: usize = 3;
pub const PARTIAL_SUMS: usize = 4;
/// And the next: aligned copies of the factors.
const COPIES: usize = 5;

/// The halves in 16 bytes, to which Hopper's copy engine wants lines aligned.
const ALIGNMENT: usize = 8;

/// All that a kernel takes for granted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Class {
    pub dtype: DType,
    pub runs_deep: [bool; 2],
    /// What each of the numbers is a multiple of, or zero if it is one.
    factors: [usize; ALPHA],
    /// For each factor, whether one matrix serves the whole batch.
    is_shared: [bool; 2],
    pub has_addend: bool,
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
        gemm.matrices.iter().try_for_each(|lines| check_extent(lines.end as i64))?;
        let (numbers, widest) = (gemm.numbers(), (16 / dtype.size()).max(4));
        let factors = std::array::from_fn(|at| match (at, numbers[at]) {
            (0..3, 1) => 0,
            (0, _) => 1,
            // The strides of a batch of one play no part.
            (6 | 9 | 12, _) if gemm.batch == 1 => 1,
            (_, number) => widest.min(1 << number.trailing_zeros().min(3)),
        });
        let runs_deep = [!gemm.matrices[0].are_columns, gemm.matrices[1].are_columns];
        let is_shared = [LEFT, RIGHT].map(|factor| gemm.batch == 1 || gemm.matrices[factor].stride == 0);
        let class = Class { dtype, runs_deep, factors, is_shared, has_addend: gemm.beta != 0.0, is_in_place };
        Ok(Self { gemm: *gemm, class })
    }

    /// The product of dense matrices that has the same shape. One in place adds to its result.
    pub fn dense(gemm: &Gemm, dtype: DType, is_in_place: bool, target: &Target) -> Result<Self> {
        let is_empty = [gemm.batch, gemm.m, gemm.n, gemm.k].contains(&0);
        ensure!(!is_empty, Input, "a product with a size of zero needs no kernel");
        let dense = |Matrix { transposed, .. }| Matrix { transposed, ..Matrix::default() };
        let [a, b, c] = [gemm.a, gemm.b, gemm.c].map(dense);
        let gemm = Gemm { a, b, c, alpha: 1.0, beta: is_in_place.into(), ..*gemm };
        Self::new(&gemm.by_rows()?, dtype, is_in_place, target)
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

    pub fn dim(&self, at: usize) -> Dim {
        if self.class.factors[at] == 0 { Dim::ONE } else { Self::symbol(at) * self.class.factors[at] }
    }

    fn layout(&self, matrix: usize) -> (Layout, Dim) {
        let mut layout = self.gemm.layouts(|at| self.dim(at))[matrix].clone();
        if self.class.is_shared.get(matrix) == Some(&true) {
            layout.strides[0] = Dim::ZERO;
        }
        (layout, MOST_ELEMENTS.into())
    }

    fn matrix(&self, operand: usize) -> Source {
        let (layout, count) = self.layout(operand);
        Source::Stored(Stored { operand, dtype: self.class.dtype, space: Space::Input }).view(&layout, count)
    }

    /// If a factor is not aligned: the task that copies it, and how to read the copy.
    pub fn aligned(&self, factor: usize) -> Option<(Map, Source)> {
        let ((layout, count), dtype) = (self.layout(factor), self.class.dtype);
        let order = if self.gemm.matrices[factor].are_columns { [0, 2, 1] } else { [0, 1, 2] };
        let mut lines = layout.permute(&order);
        if lines.strides[..2].iter().chain([&lines.offset]).all(|step| step.known_factor() % ALIGNMENT as u64 == 0) {
            return None;
        }
        let shape = lines.shape.clone();
        if self.class.is_shared[factor] {
            lines.shape[0] = Dim::ONE;
        }
        let padded = [&lines.shape[..2], &[lines.shape[2].ceil_div(ALIGNMENT) * ALIGNMENT]].concat();
        let source = Source::Pad {
            of: Source::Stored(Stored { operand: factor, dtype, space: Space::Input }).view(&lines, count).into(),
            inner: lines.shape,
            outer: padded.clone(),
            before: vec![Dim::ZERO; 3],
            mode: PadMode::Constant(0.0.into()),
        };
        let copy = |space| Stored { operand: COPIES + factor, dtype, space };
        let layout = Layout::new(shape, Layout::dense(&padded).strides, Dim::ZERO).permute(&order);
        let view = Source::Stored(copy(Space::Input)).view(&layout, padded.iter().product());
        Some((Map { name: "copy", shape: padded, source, sink: Sink::plain(copy(Space::Output)) }, view))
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

    pub fn product(&self, is_split: bool, aligns: bool, target: &Target) -> Product {
        let factor =
            |factor| aligns.then(|| self.aligned(factor)).flatten().map_or_else(|| self.matrix(factor), |copy| copy.1);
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
            a: factor(LEFT),
            b: Right::Source(factor(RIGHT)),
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
}
