//! Turns a graph into steps. Each stored value gets a kernel, into which everything light around it is fused.

mod gates;
mod layers;
mod products;
mod sources;
mod storage;
mod weights;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use corten_compile::{Precision, Tally, Uses, unreshaped};
use corten_ir::{DType, Dim, Filter, Fingerprint, Graph, Node, Op, Result, Value, ensure};

use self::storage::{Range, Storage};
use crate::Gpu;
use crate::kernels::Jobs;
use crate::lang::{Manner, Space};
use crate::limits::Shapes;
use crate::program::Steps;
use crate::rewrite::prepare;
use crate::step::{Slot, Step, Variant};
use crate::target::Target;
use crate::templates::{Context, Source, Stored, Template, can_compute};

/// For a step with a decisive size: up to which value each variant serves, and the value that it is made for.
const BANDS: [(usize, usize); 3] = [(512, 128), (4096, 2048), (usize::MAX, 16384)];

/// Steps that touch this much memory go through it in alternate directions.
const LARGE_STEP_BYTES: i64 = 12 << 20;

pub fn supports(graph: &Graph, value: Value, target: &Target) -> bool {
    let node = &graph[value];
    let dtypes = || node.inputs.iter().chain([&value]).map(|&value| graph.dtype(value));
    let (dtype, has_doubles) = (node.ty.dtype, dtypes().any(|dtype| dtype == DType::F64));
    let has_kernel = match &node.op {
        Op::Map(expr) => can_compute(expr) && expr.terms().iter().all(|term| target.computes_in(term.1)),
        Op::Reinterpret | Op::Iota | Op::Concat { .. } | Op::Pad { .. } | Op::Gather { .. } => true,
        Op::Scatter { .. } | Op::Accumulate { .. } | Op::Pool { .. } => true,
        Op::MatMul | Op::Conv { .. } | Op::Reduce { .. } => dtype != DType::Bool,
        Op::Norm { .. } | Op::Softmax | Op::Attention { .. } => !has_doubles,
        Op::Resize { axes } => {
            // Each axis that mixes positions multiplies the code for the others.
            let mixing = axes.iter().flatten().filter(|axis| !matches!(axis.filter, Filter::Nearest(_))).count();
            mixing == 0 || (mixing <= 5 && dtype.is_float() && !has_doubles)
        }
        Op::Rank { .. } => graph.dtype(node.inputs[0]).size() <= 4 && graph.dtype(node.inputs[0]) != DType::U32,
        _ => false,
    };
    has_kernel && dtypes().all(|dtype| target.computes_in(dtype))
}

/// A tensor in one of the program's slots.
#[derive(Clone, Copy)]
struct Held {
    slot: usize,
    dtype: DType,
}

/// What a step's kernel knows only by number, so that steps can share it.
#[derive(Default)]
struct Operands {
    slots: Vec<usize>,
    checks: Vec<String>,
}

impl Operands {
    fn add(&mut self, Held { slot, dtype }: Held, space: Space) -> Stored {
        let operand = self.slots.iter().position(|&known| known == slot).unwrap_or_else(|| {
            self.slots.push(slot);
            self.slots.len() - 1
        });
        Stored { operand, dtype, space }
    }

    fn written(&mut self, held: Held) -> Stored {
        self.add(held, Space::Output)
    }

    /// A number for the check of this node's indices.
    fn check(&mut self, node: &Node) -> usize {
        self.checks.push(node.origin.as_deref().unwrap_or("the model").to_owned());
        self.checks.len() - 1
    }
}

struct Lowering<'a> {
    gpu: &'a Gpu,
    target: &'a Target,
    graph: &'a Graph,
    uses: Uses,
    storage: Storage,
    /// The type in which `float32` activations are held, if it is another.
    narrow: Option<DType>,
    jobs: Jobs<'a>,
    slots: Vec<Slot>,
    steps: Vec<Step>,
    tally: Tally<'a>,
    /// The direction of the latest large step.
    is_backwards: bool,
    /// The port to which a value is to be written.
    ports: HashMap<Value, usize>,
    held: HashMap<Value, Held>,
    /// Dense copies of values in other types.
    copies: HashMap<(Value, DType), Held>,
    /// For a mean over pixels, the partial sums that its input's kernel left, and how many there are for each image.
    partial_sums: HashMap<Value, (Held, Dim)>,
}

pub fn lower(gpu: &Gpu, target: &Target, graph: &Graph) -> Result<Steps> {
    let narrow = match gpu.precision {
        Precision::Exact => None,
        Precision::F16 => Some(DType::F16),
        Precision::BF16 => Some(DType::BF16),
    };
    let input_count = graph.values().filter(|&value| matches!(graph[value].op, Op::Input(_))).count();
    let graph = &prepare(graph, target, narrow)?;
    let uses = Uses::of(graph);
    let shapes = Shapes::of(graph, &uses);
    shapes.check(graph.call_symbols())?;
    let mut lowering = Lowering {
        gpu,
        target,
        graph,
        storage: Storage::plan(graph, &uses, narrow.is_some(), target.operands)?,
        uses,
        narrow,
        jobs: Jobs::new(gpu),
        slots: Vec::new(),
        steps: Vec::new(),
        tally: Tally::new(graph, narrow),
        is_backwards: false,
        ports: HashMap::new(),
        held: HashMap::new(),
        copies: HashMap::new(),
        partial_sums: HashMap::new(),
    };
    lowering.add_steps(input_count)?;
    let Lowering { jobs, slots, steps, .. } = lowering;
    jobs.finish()?;
    let outputs = graph.outputs.iter().map(|&output| (graph.dtype(output), graph.shape(output).to_vec())).collect();
    Ok(Steps::new(gpu, slots, steps, outputs, shapes))
}

/// Kernels move types that they cannot compute with as bytes.
fn storable(dtype: DType) -> DType {
    if dtype.is_narrow() { DType::U8 } else { dtype }
}

impl Lowering<'_> {
    fn add_steps(&mut self, input_count: usize) -> Result<()> {
        let graph = self.graph;
        let outputs =
            || graph.outputs.iter().copied().zip(input_count..).filter(|&(output, _)| !graph.is_empty(output));
        for (output, port) in outputs() {
            self.ports.entry(unreshaped(graph, output)).or_insert(port);
        }
        let in_gates: HashSet<Value> =
            graph.values().filter_map(|value| self.gate(value)).flat_map(|gate| [gate.mean, gate.hidden]).collect();
        for value in graph.values().filter(|value| !in_gates.contains(value)) {
            if self.storage.is_stored(value) {
                self.hold(value)?;
            }
        }
        for (output, port) in outputs() {
            let held = self.held.get(&unreshaped(graph, output));
            if !held.is_some_and(|held| matches!(self.slots[held.slot], Slot::Port(own) if own == port)) {
                let to = Held { slot: self.slot(Slot::Port(port)), dtype: storable(graph.dtype(output)) };
                self.copy(output, to)?;
            }
        }
        Ok(())
    }

    fn slot(&mut self, slot: Slot) -> usize {
        self.slots.push(slot);
        self.slots.len() - 1
    }

    fn temporary(&mut self, dtype: DType, count: Dim) -> Held {
        Held { slot: self.slot(Slot::Temporary(count * dtype.size())), dtype }
    }

    /// Room for `value`: the port that it is bound for, or else scratch memory.
    fn place(&mut self, value: Value) -> Held {
        let dtype = storable(self.graph.dtype(value));
        match self.ports.get(&value) {
            Some(&port) => Held { slot: self.slot(Slot::Port(port)), dtype },
            None => {
                let narrow = self.narrow.filter(|_| self.storage.range(value) == Range::Activation);
                self.temporary(narrow.unwrap_or(dtype), self.graph.count(value))
            }
        }
    }

    fn read(&self, operands: &mut Operands, held: Held) -> Source {
        Source::Stored(self.readable(operands, held))
    }

    fn readable(&self, operands: &mut Operands, held: Held) -> Stored {
        let is_weights = matches!(self.slots[held.slot], Slot::Weights(_) | Slot::Taps(..));
        operands.add(held, if is_weights { Space::Weights } else { Space::Input })
    }

    fn context(&self, decisive: Option<usize>) -> Context<'_> {
        Context { target: self.target, symbols: self.graph.call_symbols(), decisive }
    }

    fn push(&mut self, task: impl Template, operands: Operands) -> Result<()> {
        self.push_tiled(task, operands).map(drop)
    }

    /// Adds a step, and returns the tiling of its last variant.
    fn push_tiled<T: Template>(&mut self, task: T, operands: Operands) -> Result<T::Tiling> {
        let (task, symbols) = (Arc::new(task), self.graph.call_symbols());
        let bands = match task.decisive_size() {
            Some(_) => BANDS.map(|(up_to, typical)| (up_to, Some(typical))).to_vec(),
            None => vec![(usize::MAX, None)],
        };
        let bytes =
            |&slot: &usize| if let Slot::Temporary(bytes) = &self.slots[slot] { bytes.evaluate(symbols) } else { 0 };
        let strains_cache = operands.slots.iter().map(bytes).sum::<i64>() >= LARGE_STEP_BYTES;
        self.is_backwards ^= strains_cache;
        let manner = Manner {
            is_approximate: self.narrow.is_some() && task.sink().to.dtype.is_half(),
            is_backwards: strains_cache && self.is_backwards,
        };
        let (mut variants, mut last) = (Vec::new(), None);
        for (up_to, decisive) in bands {
            let mut tilings = task.tilings(&self.context(decisive));
            ensure!(!tilings.is_empty(), Unsupported, "the device is too small for {}", task.describe());
            let choice = self.gpu.tuner.choose(Fingerprint::of(&(&task, task.describe(), decisive)), &*task, &tilings);
            let tiling = tilings.swap_remove(choice.tiling);
            variants.push(Variant {
                up_to,
                choice,
                kernel: self.jobs.kernel(&task, &tiling, manner, task.describe())?,
            });
            last = Some(tiling);
        }
        let decisive_size = task.decisive_size().cloned().unwrap_or(Dim::ZERO);
        let (work, Operands { slots: operands, checks }) = (self.tally.step(None), operands);
        self.steps.push(Step { description: task.describe(), work, operands, checks, decisive_size, variants });
        Ok(last.expect("there is at least one band"))
    }
}
