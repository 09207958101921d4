//! Compiles an expression for a machine with one accumulator, which the interpreter holds in registers.

use corten_ir::{Binary, DType, Expr, Term, Unary};

use super::activation::Activation;

pub(in crate::kernels) const MOST_INPUTS: usize = 16;
pub(super) const MOST_SLOTS: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Source {
    Input(usize),
    Slot(usize),
    Constant(f32),
}

/// Booleans are the floats 0 and 1.
#[derive(Clone, Copy)]
pub(super) enum Instruction {
    Load(Source),
    Save(usize),
    Unary(Unary),
    /// `accumulator op source`.
    Binary(Binary, Source),
    /// `source op accumulator`.
    Reversed(Binary, Source),
    /// The first source where the accumulator is true, else the second.
    Select(Source, Source),
    /// `clamp(accumulator * factor + addend)`, which any run of these operations with constants comes to.
    Line {
        factor: f32,
        addend: f32,
        low: f32,
        high: f32,
    },
}

pub(in crate::kernels) struct Code {
    pub(super) instructions: Vec<Instruction>,
    pub(super) inputs: usize,
    /// A compiled loop that does the same, and the input that it reads.
    pub(super) activation: Option<(Activation, usize)>,
}

impl Code {
    /// `None` if the expression needs more than `float32` can hold, or more room than the interpreter has.
    pub fn compile(expr: &Expr) -> Option<Self> {
        let mut compiler = Compiler::new(expr)?;
        for position in 0..expr.terms().len() {
            compiler.term(position)?;
        }
        compiler.load(expr.result());
        let numbers = expr
            .terms()
            .iter()
            .filter_map(|(term, _)| if let Term::Input(number) = term { Some(number + 1) } else { None });
        Some(Self {
            activation: Activation::of(&compiler.instructions),
            instructions: compiler.instructions,
            inputs: numbers.max().filter(|&inputs| inputs <= MOST_INPUTS)?,
        })
    }

    /// A rough cost per vector.
    pub fn cycles(&self) -> usize {
        let cost = |instruction: &Instruction| if let Instruction::Unary(_) = instruction { 8 } else { 1 };
        2 + self.instructions.iter().map(cost).sum::<usize>()
    }
}

struct Compiler<'a> {
    expr: &'a Expr,
    instructions: Vec<Instruction>,
    /// Where each term can be read, other than from the accumulator.
    sources: Vec<Option<Source>>,
    last_uses: Vec<usize>,
    accumulator: Option<usize>,
    /// The term that each slot holds.
    slots: Vec<usize>,
}

impl<'a> Compiler<'a> {
    fn new(expr: &'a Expr) -> Option<Self> {
        let mut last_uses = vec![0; expr.terms().len()];
        for (position, &(term, dtype)) in expr.terms().iter().enumerate() {
            term.operands().for_each(|operand| last_uses[operand] = position);
            let is_float = |dtype: DType| matches!(dtype, DType::F32 | DType::Bool);
            // Inputs of other types become floats as they are read.
            let fits = match term {
                Term::Input(_) => true,
                Term::Cast(a) => dtype == DType::F32 || (dtype == DType::Bool && expr.dtype(a) != DType::F64),
                _ => is_float(dtype) && term.operands().all(|operand| is_float(expr.dtype(operand))),
            };
            fits.then_some(())?;
        }
        let leaves = expr.terms().iter().map(|(term, _)| match term {
            Term::Input(number) => Some(Source::Input(*number)),
            Term::Constant(value) => Some(Source::Constant(value.float() as f32)),
            _ => None,
        });
        let sources = leaves.collect();
        let compiler =
            Self { expr, instructions: Vec::new(), sources, last_uses, accumulator: None, slots: Vec::new() };
        (expr.dtype(expr.result()) == DType::F32).then_some(compiler)
    }

    fn term(&mut self, position: usize) -> Option<()> {
        let (term, dtype) = self.expr.terms()[position];
        let first = match term {
            Term::Input(_) | Term::Constant(_) => return Some(()),
            Term::Binary(_, a, b) if self.accumulator == Some(b) || self.expr.constant(a).is_some() => b,
            Term::Cast(a) | Term::Unary(_, a) | Term::Binary(_, a, _) | Term::Select(a, ..) => a,
        };
        if let Some(held) = self.accumulator.filter(|&held| self.sources[held].is_none()) {
            let reads_here = term.operands().filter(|&operand| operand == held).count();
            if self.last_uses[held] > position || reads_here > usize::from(held == first) {
                self.save(held, position)?;
            }
        }
        self.load(first);
        // On zeros and ones, the logical operations are arithmetic ones.
        let term = match term {
            Term::Binary(Binary::And, a, b) if dtype == DType::Bool => Term::Binary(Binary::Mul, a, b),
            Term::Binary(Binary::Or, a, b) if dtype == DType::Bool => Term::Binary(Binary::Max, a, b),
            _ => term,
        };
        let source = |operand: usize| self.sources[operand].expect("a term that is still needed was saved");
        match term {
            Term::Cast(_) if dtype == DType::Bool => {
                self.instructions.extend([Instruction::Unary(Unary::Not), Instruction::Unary(Unary::Not)]);
            }
            Term::Unary(op, _) => self.instructions.push(Instruction::Unary(op)),
            Term::Binary(op, a, b) if a == first => self.binary(op, source(b)),
            Term::Binary(op, a, _) if op.commutes() => self.binary(op, source(a)),
            Term::Binary(op, a, _) => self.instructions.push(Instruction::Reversed(op, source(a))),
            Term::Select(_, a, b) => self.instructions.push(Instruction::Select(source(a), source(b))),
            Term::Input(_) | Term::Constant(_) | Term::Cast(_) => {}
        }
        self.accumulator = Some(position);
        Some(())
    }

    fn load(&mut self, term: usize) {
        if self.accumulator.replace(term) != Some(term) {
            self.instructions.extend(self.sources[term].map(Instruction::Load));
        }
    }

    fn save(&mut self, term: usize, now: usize) -> Option<()> {
        let slot = self.slots.iter().position(|&held| self.last_uses[held] < now).unwrap_or(self.slots.len());
        self.slots.resize(self.slots.len().max(slot + 1), term);
        (self.slots[slot], self.sources[term]) = (term, Some(Source::Slot(slot)));
        self.instructions.push(Instruction::Save(slot));
        (slot < MOST_SLOTS).then_some(())
    }

    /// Extends the line before it where the operation is a later part of one.
    fn binary(&mut self, op: Binary, source: Source) {
        const PLAIN: [f32; 4] = [1.0, -0.0, f32::NEG_INFINITY, f32::INFINITY];
        let (part, constant) = match (op, source) {
            (_, Source::Constant(constant)) if constant.is_nan() => {
                return self.instructions.push(Instruction::Binary(op, source));
            }
            (Binary::Mul, Source::Constant(constant)) => (0, constant),
            (Binary::Add, Source::Constant(constant)) => (1, constant),
            (Binary::Sub, Source::Constant(constant)) => (1, -constant),
            (Binary::Max, Source::Constant(constant)) => (2, constant),
            (Binary::Min, Source::Constant(constant)) => (3, constant),
            _ => return self.instructions.push(Instruction::Binary(op, source)),
        };
        let mut parts = PLAIN;
        if let Some(&Instruction::Line { factor, addend, low, high }) = self.instructions.last()
            && [factor, addend, low, high][part..] == PLAIN[part..]
        {
            parts = [factor, addend, low, high];
            self.instructions.pop();
        }
        parts[part] = constant;
        let [factor, addend, low, high] = parts;
        self.instructions.push(Instruction::Line { factor, addend, low, high });
    }
}
