//! The kernel language. A template is an ordinary Rust function: run inside [`trace`], its arithmetic on [`Val`]s
//! leaves a list of statements, which a printer turns into source.
//!
//! Tracing folds constants, shares equal expressions and tracks which indices are aligned. So templates speak of single
//! elements, and neighbouring loads and stores become vectors wherever that is provably right.

mod control;
pub mod math;
mod memory;
pub mod nvidia;
mod tracer;
mod value;

use corten_ir::{Binary, DType, Dim};

pub use control::{
    Var, admit_next, await_inputs, barrier, branch, hoist_loads, once_when, prefetch_upcoming, repeat, when,
};
pub use memory::{Array, Space};
pub use tracer::{Manner, counts_to, is_approximate, target, trace};
pub use value::{Operand, Val, block, blocks, computed_as, first_check, in_order, index, started_as, thread, word};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Register {
    pub number: u32,
    pub dtype: DType,
}

/// A function of its arguments alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    Copy,
    /// Floats are truncated toward zero, and integers wrap.
    Cast,
    Bitcast,
    /// Any but `Mod`, `Pow` and the remainder of floats. Divisors are not zero, and shifts are shorter than the type.
    Binary(Binary),
    MultiplyAdd,
    Select,
    Neg,
    Abs,
    Not,
    Floor,
    Ceil,
    Round,
    Sqrt,
    /// This and the next three may be off by a few units in the last place of one, or of the result if that is larger,
    /// and flush tiny numbers to zero.
    Exp2,
    Log2,
    Reciprocal,
    ReciprocalSqrt,
    /// The 32-bit argument of the thread whose number differs in these bits. All threads of a subgroup compute it.
    Shuffle(usize),
    Thread,
    Block,
    Blocks,
    /// The kernel's parameter with this number.
    Size(usize),
    /// An instruction that only PTX has, on the arguments in order.
    Ptx(&'static str),
    /// Two 16-bit elements as one word. Only PTX has it.
    Join,
}

#[derive(Clone, Debug)]
pub enum Statement {
    Let(Register, Operation, Vec<Val>),
    /// Declares a variable, with or without a first value.
    Declare(Register, Option<Val>),
    Set(Register, Val),
    /// Reads consecutive elements, which are aligned to their number, or gives zeros unless `guard` holds.
    Load {
        to: Vec<Register>,
        array: Array,
        index: Val,
        guard: Val,
    },
    Store {
        values: Vec<Val>,
        array: Array,
        index: Val,
        guard: Val,
    },
    If(Val),
    Else,
    Loop,
    BreakUnless(Val),
    End,
    Barrier,
    AwaitInputs,
    /// Lets the next kernel start, and do what it can before it awaits its inputs.
    AdmitNext,
    /// Starts to bring this block's share of a later kernel's weights into the L2 cache.
    PrefetchUpcoming,
    /// Instructions that only PTX has, and the registers that they read.
    Ptx(String, Vec<Register>),
}

/// What a launch must supply.
#[derive(Clone, Debug, PartialEq)]
pub enum Parameter {
    /// The memory of the step's operand with this number.
    Operand(usize),
    Size(Dim),
    TensorMap(nvidia::TensorMap<Dim>),
    /// Four words in which a kernel reports an index outside its axis: the check's number, the axis's size and the index.
    Fault,
    /// The number of the step's first check. Those of a program are counted from one.
    FirstCheck,
}

impl Parameter {
    /// Otherwise it is memory.
    pub fn is_word(&self) -> bool {
        matches!(self, Self::Size(_) | Self::FirstCheck)
    }
}

/// How a kernel is launched. Grids and blocks have one axis.
#[derive(Clone, Debug)]
pub struct Geometry {
    pub threads: usize,
    pub blocks: Dim,
    /// For a kernel whose blocks loop over the work: how many are worth starting.
    pub most_blocks: usize,
    /// Blocks that run together and reach each other's shared memory.
    pub cluster: usize,
    /// How many blocks must fit on one unit at once, which bounds their registers.
    pub resident: usize,
    /// It gains nothing from the L1 cache, which may all serve as shared memory. Only kernels that agree on that
    /// division can run side by side.
    pub spares_l1: bool,
}

impl Geometry {
    pub fn new(threads: usize, blocks: Dim) -> Self {
        Self { threads, blocks, most_blocks: usize::MAX, cluster: 1, resident: 0, spares_l1: false }
    }
}

#[derive(Clone, Debug)]
pub struct Kernel {
    pub geometry: Geometry,
    pub parameters: Vec<Parameter>,
    /// The sizes that it counts to, which must be within the [limits](crate::limits).
    pub extents: Vec<Dim>,
    /// Each array in shared memory, and its length.
    pub shared: Vec<(Array, usize)>,
    pub shared_bytes: usize,
    pub registers: usize,
    pub body: Vec<Statement>,
}

impl Kernel {
    /// What printers call the entry point.
    pub const NAME: &str = "corten";

    /// Each load and store: its array, its number of elements, and whether it is a store.
    pub fn accesses(&self) -> impl Iterator<Item = (Array, usize, bool)> {
        self.body.iter().filter_map(|statement| match statement {
            Statement::Load { to, array, .. } => Some((*array, to.len(), false)),
            Statement::Store { values, array, .. } => Some((*array, values.len(), true)),
            _ => None,
        })
    }

    /// Whether it stores to the memory that is its parameter with this number.
    pub fn writes(&self, parameter: usize) -> bool {
        self.accesses().any(|(array, _, is_store)| is_store && array.space != Space::Shared && array.place == parameter)
    }
}
