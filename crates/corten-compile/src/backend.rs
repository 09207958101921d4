//! What a processor must offer to run graphs.

use std::fmt;
use std::str::FromStr;

use corten_ir::{Error, Graph, Result, Tensor, Value, error};

use crate::{MemoryMap, Work};

/// One processor, as one model uses it. It holds what that model's plans share, such as packed weights.
pub trait Backend: Send + Sync {
    fn name(&self) -> &str;

    /// The processor and its driver, for people, if the name does not say it all.
    fn device(&self) -> Option<String> {
        None
    }

    /// The arithmetic that it really uses, which may be finer than what was asked for.
    fn precision(&self) -> Precision {
        Precision::Exact
    }

    /// Whether it can compute this node. It is never asked about inputs, constants, sizes or views, which every
    /// backend must take, and no node that it is asked about has an empty result.
    fn supports(&self, graph: &Graph, value: Value) -> bool;

    /// Whether a model's 16-bit floats should be [widened](crate::widen_halves) when this backend is the first.
    fn lacks_halves(&self) -> bool {
        false
    }

    /// Whether it has kernels for [`Op::IntegerProduct`](corten_ir::Op::IntegerProduct). If not, a quantised model's
    /// products stay in `float32`, between maps.
    fn multiplies_integers(&self) -> bool {
        false
    }

    /// Prepares a graph of nodes that it supports. Questions asked of `graph.guards` become conditions of the plan.
    fn compile(&self, graph: &Graph) -> Result<Box<dyn Program>>;

    /// Whether its programs take tensors that are on a card. For other backends those are fetched first.
    fn takes_device_memory(&self) -> bool {
        false
    }

    /// Frees the memory that it keeps only to make later calls faster. Says whether there was any.
    fn free_idle_memory(&self) -> bool {
        false
    }
}

/// A compiled graph. Several threads may run it at once.
pub trait Program: Send + Sync {
    /// Computes the graph's outputs for the call that has these `symbols`, which pass the plan's guards.
    fn run(&self, symbols: &[i64], inputs: &[Tensor]) -> Result<Vec<Tensor>>;

    /// A few words on each step, in the order in which they run.
    fn steps(&self) -> Vec<String>;

    /// As [`run`](Self::run), timing each step. A program that times none is profiled as a whole.
    fn run_timed(&self, symbols: &[i64], inputs: &[Tensor], _watch: &mut dyn Stopwatch) -> Result<Vec<Tensor>> {
        self.run(symbols, inputs)
    }

    /// What each step does, as a [`Tally`](crate::Tally) tells it. If it is empty, the program is tallied as a whole.
    fn work(&self) -> Vec<&Work> {
        Vec::new()
    }

    /// Where the temporary tensors of a call lie, if they are in an arena.
    fn memory(&self, _symbols: &[i64]) -> Result<Option<MemoryMap>> {
        Ok(None)
    }
}

/// Takes the times of a program's steps, in order.
pub trait Stopwatch: Send {
    /// The first step starts.
    fn start(&mut self);

    /// A step has ended, and the next starts.
    fn lap(&mut self);

    /// For a device with a clock of its own: `measure` gives each step's seconds, and its own time does not count.
    fn on_device(&mut self, measure: &mut dyn FnMut() -> Result<Vec<f64>>) -> Result<()>;
}

/// The arithmetic that a backend may use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Precision {
    /// The types that the model declares.
    #[default]
    Exact,
    /// `float32` tensors may be held as `float16`. Sums, norms and softmax stay in `float32`.
    F16,
    /// As `F16`, with `bfloat16`.
    BF16,
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::Exact => "exact",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
        })
    }
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = [Self::Exact, Self::F16, Self::BF16].into_iter().find(|precision| precision.to_string() == name);
        known.ok_or_else(|| error!(Input, "unknown precision {name:?}: use exact, f16 or bf16"))
    }
}
