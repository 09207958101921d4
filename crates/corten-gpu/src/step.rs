//! One kernel of a program, and the memory that it works on.

use corten_compile::Work;
use corten_ir::{Dim, Fingerprint, Result, Sampling};

use crate::device::{Argument, Launch, Location, Resource};
use crate::kernels::{Loaded, Promise, kept};
use crate::lang::Parameter;
use crate::limits::check_extent;
use crate::tuner::Choice;

/// Memory that steps read and write.
pub enum Slot {
    /// The program's inputs, then its outputs.
    Port(usize),
    /// So many bytes of scratch memory.
    Temporary(Dim),
    /// A buffer and its size.
    Weights(Promise<(Resource, usize)>),
    /// The positions and weights by which an axis is resampled from one size to another.
    Taps(Sampling, [Dim; 2]),
}

pub struct Variant {
    /// It serves calls in which the step's decisive size is at most this.
    pub up_to: usize,
    pub choice: Choice,
    pub kernel: Promise<Loaded>,
}

pub struct Step {
    pub description: String,
    pub work: Work,
    /// The slot behind each of the kernel's operands.
    pub operands: Vec<usize>,
    /// The operators whose indices it checks.
    pub checks: Vec<String>,
    pub decisive_size: Dim,
    pub variants: Vec<Variant>,
}

impl Step {
    /// A step that is no part of a model.
    pub fn new(operands: Vec<usize>, kernel: Promise<Loaded>) -> Self {
        let variant =
            Variant { up_to: usize::MAX, choice: Choice { problem: Fingerprint::of(&()), tiling: 0 }, kernel };
        Self {
            description: String::new(),
            work: Work::default(),
            operands,
            checks: Vec::new(),
            decisive_size: Dim::ZERO,
            variants: vec![variant],
        }
    }

    pub fn variant(&self, symbols: &[i64]) -> &Variant {
        let size = self.decisive_size.evaluate(symbols) as usize;
        self.variants.iter().find(|variant| size <= variant.up_to).expect("the last variant has no bound")
    }

    /// Refuses sizes that the kernel cannot count to.
    pub fn check(&self, symbols: &[i64]) -> Result<()> {
        let Loaded { geometry, extents, .. } = kept(&self.variant(symbols).kernel);
        extents.iter().chain([&geometry.blocks]).try_for_each(|extent| check_extent(extent.evaluate(symbols)))
    }

    /// `locations` are those of the slots.
    pub fn launch(&self, locations: &[Location], symbols: &[i64], first_check: usize) -> Launch {
        let Loaded { function, geometry, parameters, shared_bytes, .. } = kept(&self.variant(symbols).kernel);
        let locate = |operand: usize| locations[self.operands[operand]].clone();
        let argument = |parameter: &Parameter| match parameter {
            Parameter::Operand(operand) => Argument::Memory(locate(*operand)),
            Parameter::Size(dim) => Argument::Size(dim.evaluate(symbols) as u32),
            Parameter::FirstCheck => Argument::Size(first_check as u32),
            Parameter::Fault => Argument::Fault,
            Parameter::TensorMap(map) => Argument::TensorMap(locate(map.operand), map.evaluate(symbols)),
        };
        Launch {
            function: function.clone(),
            blocks: (geometry.blocks.evaluate(symbols) as usize).min(geometry.most_blocks),
            threads: geometry.threads,
            cluster: geometry.cluster,
            shared_bytes: *shared_bytes,
            arguments: parameters.iter().map(argument).collect(),
            upcoming: None,
        }
    }
}
