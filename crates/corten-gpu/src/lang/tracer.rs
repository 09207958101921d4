//! The kernel that the current thread is tracing.

use std::cell::RefCell;

use corten_ir::{DType, Dim};
use rustc_hash::FxHashMap;

use super::{Array, Geometry, Kernel, Operation, Parameter, Register, Statement, Val};
use crate::limits::MOST_ELEMENTS;
use crate::target::Target;

/// Something that need not be done twice.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Memo {
    Let(Operation, DType, Vec<Val>),
    /// An aligned vector of a read-only array, under a guard.
    Load(Array, Val, Val),
    /// A branch on a condition that need be taken only once.
    Branch(Val),
}

#[derive(Clone, Copy, Default, Hash)]
pub struct Manner {
    /// Functions need only be as exact as a 16-bit float.
    pub is_approximate: bool,
    /// The work is done from its end, where the previous kernel has left its results in the cache.
    pub is_backwards: bool,
}

pub(super) struct Tracer {
    pub target: Target,
    pub manner: Manner,
    pub body: Vec<Statement>,
    pub parameters: Vec<Parameter>,
    pub extents: Vec<Dim>,
    pub shared: Vec<(Array, usize)>,
    pub shared_bytes: usize,
    /// For each register, how many of its low bits are known to be zero, and the statement that defines it.
    pub registers: Vec<(u32, usize)>,
    /// Where in the body each thing was done, for those still in scope.
    pub memos: FxHashMap<Memo, usize>,
    pub has_inputs: bool,
    /// Only loads and what they need are kept.
    pub rehearsing: bool,
}

thread_local! {
    static TRACER: RefCell<Option<Tracer>> = const { RefCell::new(None) };
}

pub(super) fn with<T>(action: impl FnOnce(&mut Tracer) -> T) -> T {
    TRACER.with_borrow_mut(|tracer| action(tracer.as_mut().expect("kernel code runs inside `trace`")))
}

/// Records what `template` does.
pub fn trace(target: &Target, manner: Manner, template: impl FnOnce() -> Geometry) -> Kernel {
    TRACER.set(Some(Tracer {
        target: target.clone(),
        manner,
        body: Vec::new(),
        parameters: Vec::new(),
        extents: Vec::new(),
        shared: Vec::new(),
        shared_bytes: 0,
        registers: Vec::new(),
        memos: FxHashMap::default(),
        has_inputs: false,
        rehearsing: false,
    }));
    let geometry = template();
    let Tracer { body, parameters, extents, shared, shared_bytes, registers, .. } =
        TRACER.take().expect("it was just set");
    let registers = registers.len();
    Kernel { geometry, parameters, extents, shared, shared_bytes, registers, body: without_dead_code(body, registers) }
}

pub fn target() -> Target {
    with(|tracer| tracer.target.clone())
}

pub fn is_approximate() -> bool {
    with(|tracer| tracer.manner.is_approximate)
}

/// Notes that an index may get as large as `extent`.
pub fn counts_to(extent: &Dim) {
    if extent.as_fixed().is_none_or(|extent| extent.unsigned_abs() > MOST_ELEMENTS as u64) {
        with(|tracer| {
            if !tracer.extents.contains(extent) {
                tracer.extents.push(extent.clone());
            }
        });
    }
}

/// Appends a statement that has an effect.
pub(super) fn emit(statement: Statement) {
    with(|tracer| {
        if !tracer.rehearsing {
            tracer.body.push(statement);
        }
    });
}

impl Tracer {
    /// A register for the statement that comes next.
    pub fn register(&mut self, dtype: DType, zeros: u32) -> Register {
        self.registers.push((zeros, self.body.len()));
        Register { number: self.registers.len() as u32 - 1, dtype }
    }

    pub fn parameter(&mut self, parameter: Parameter) -> usize {
        self.parameters.iter().position(|known| *known == parameter).unwrap_or_else(|| {
            self.parameters.push(parameter);
            self.parameters.len() - 1
        })
    }

    pub fn compute(&mut self, operation: Operation, dtype: DType, arguments: Vec<Val>, zeros: u32) -> Register {
        let memo = Memo::Let(operation, dtype, arguments.clone());
        if let Some(Statement::Let(known, ..)) = self.memos.get(&memo).map(|&at| &self.body[at]) {
            return *known;
        }
        let result = self.register(dtype, zeros);
        self.memos.insert(memo, self.body.len());
        self.body.push(Statement::Let(result, operation, arguments));
        result
    }
}

/// Drops what nothing reads, and cuts each load down to the aligned runs of elements that are used.
fn without_dead_code(body: Vec<Statement>, registers: usize) -> Vec<Statement> {
    let (mut live, mut kept) = (vec![false; registers], Vec::with_capacity(body.len()));
    for statement in body.into_iter().rev() {
        let is_live = |register: &Register| live[register.number as usize];
        let before = kept.len();
        match statement {
            Statement::Let(result, ..) if !is_live(&result) => {}
            Statement::Load { to, array, index, guard } => {
                let mut lane = 0;
                while lane < to.len() {
                    let whole = |&run: &usize| lane % run == 0 && to[lane..].iter().take(run).all(is_live);
                    let run = (0..=to.len().ilog2()).rev().map(|power| 1 << power).find(whole);
                    kept.extend(run.map(|run| Statement::Load {
                        to: to[lane..][..run].to_vec(),
                        array,
                        index: index.offset(lane),
                        guard,
                    }));
                    lane += run.unwrap_or(1);
                }
            }
            statement => kept.push(statement),
        }
        kept[before..].iter().flat_map(reads).for_each(|register| live[register.number as usize] = true);
    }
    kept.reverse();
    kept
}

fn reads(statement: &Statement) -> Vec<Register> {
    let values = match statement {
        Statement::Let(_, _, arguments) => arguments.clone(),
        Statement::Declare(_, Some(value))
        | Statement::Set(_, value)
        | Statement::If(value)
        | Statement::BreakUnless(value) => vec![*value],
        Statement::Load { index, guard, .. } => vec![*index, *guard],
        Statement::Store { values, index, guard, .. } => [&values[..], &[*index, *guard]].concat(),
        Statement::Ptx(_, registers) => return registers.clone(),
        _ => Vec::new(),
    };
    values.into_iter().filter_map(|value| value.register).collect()
}
