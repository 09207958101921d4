//! A lowered graph: binds its steps to a call's sizes, and runs them.

mod batch;
mod binding;
mod call;
#[cfg(corten_guards)]
mod guards;
mod lifetimes;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use corten_compile::{MemoryMap, Program, Recent, Spares, Stopwatch, Work};
use corten_ir::{DType, Dim, Layout, Result, Tensor, Type};

use self::binding::Binding;
use self::call::{Boundary, Call};
use crate::Shared;
use crate::kernels::Kernel;
use crate::lowering::Fit;
use crate::pages::Pages;
use crate::pool::Team;
use crate::ptr::Ptr;

const BINDINGS_KEPT: usize = 8;

pub(crate) enum Storage {
    Input(usize),
    Weight(Arc<Pages>),
    Arena,
    /// Never whole in memory: a chain keeps a few lines of it per thread.
    Windows,
    Output(usize),
}

/// A run of elements that steps read or write.
pub(crate) struct Store {
    pub storage: Storage,
    pub dtype: DType,
    pub count: Dim,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Operand {
    pub store: usize,
    pub layout: Layout,
}

impl Operand {
    pub fn fitted(self, fit: impl Fit) -> Self {
        Self { layout: fit(&self.layout).expect("the layout is dense, or was seen to fit"), ..self }
    }
}

pub(crate) struct Step {
    pub kernel: Box<dyn Kernel>,
    pub operands: Vec<Operand>,
    pub origin: Option<Arc<str>>,
    pub work: Work,
}

pub(crate) struct CpuProgram {
    stores: Vec<Store>,
    steps: Vec<Step>,
    /// The arena's stores with their first and last steps, in the order of the first.
    lifetimes: Vec<(usize, usize, usize)>,
    /// For each step, the first whose operands have the same layouts. Repeated layers then bind once.
    twins: Vec<usize>,
    outputs: Vec<Type>,
    /// The steps run this many times, each on its own equal part of every input and output.
    entries: Dim,
    bindings: Recent<Binding>,
    spares: Arc<Spares>,
    shared: Arc<Shared>,
}

impl CpuProgram {
    pub fn new(stores: Vec<Store>, mut steps: Vec<Step>, outputs: Vec<Type>, shared: Arc<Shared>) -> Self {
        let lifetimes = lifetimes::plan(&stores, &mut steps);
        let mut firsts: HashMap<Vec<&Layout>, usize> = HashMap::new();
        let layouts = steps.iter().map(|step| step.operands.iter().map(|operand| &operand.layout).collect());
        let twins = layouts.enumerate().map(|(index, layouts)| *firsts.entry(layouts).or_insert(index)).collect();
        Self {
            stores,
            steps,
            lifetimes,
            twins,
            outputs,
            entries: Dim::ONE,
            bindings: Recent::new(BINDINGS_KEPT),
            spares: Arc::default(),
            shared,
        }
    }

    /// The program for a batch of so many `entries`, of which this one took one.
    pub fn for_each_of(mut self, entries: Dim) -> Self {
        self.outputs.iter_mut().for_each(|ty| ty.shape[0] = &ty.shape[0] * &entries);
        self.steps.iter_mut().for_each(|step| step.work.repeat(&entries));
        Self { entries, ..self }
    }

    /// `boundary` is as for [`Call::run`], for the entries in which the calling thread has a part.
    fn execute(&self, symbols: &[i64], inputs: &[Tensor], boundary: &mut Boundary) -> Result<Vec<Tensor>> {
        let known = self.bindings.find(|binding| binding.symbols == symbols);
        let binding = known.map_or_else(|| self.bind(symbols).map(|binding| self.bindings.insert(binding)), Ok)?;
        let shapes = self.outputs.iter().zip(&binding.output_shapes);
        let mut results = self.spares.results(shapes.clone().map(|(ty, shape)| Tensor::byte_len(ty.dtype, shape)))?;
        let outputs = Vec::from_iter(results.iter_mut().map(|result| Ptr::of_mut(result)));
        let (team, entries) = (Team::for_run(self.shared.threads), self.entries.evaluate(symbols) as usize);
        let call = Call { program: self, binding: &binding, inputs, outputs, entries };
        // SAFETY: this run holds the results alone, and the arena that it is lent.
        unsafe {
            match entries {
                1 => self.shared.with_arena(binding.room(team.size()), |arena| call.run(0, &team, arena, boundary)),
                _ => call.run_batch(&team, boundary),
            }
        }?;
        shapes
            .zip(results)
            .map(|((ty, shape), bytes)| Tensor::from_memory(ty.dtype, shape, Arc::new(bytes), 0))
            .collect()
    }
}

impl Program for CpuProgram {
    fn run(&self, symbols: &[i64], inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.execute(symbols, inputs, &mut |_| {})
    }

    fn run_timed(&self, symbols: &[i64], inputs: &[Tensor], watch: &mut dyn Stopwatch) -> Result<Vec<Tensor>> {
        if self.entries.is(1) {
            return self.execute(symbols, inputs, &mut |step| if step == 0 { watch.start() } else { watch.lap() });
        }
        // The calling thread's entries stand for those that others run at the same time.
        let results = self.run(symbols, inputs)?;
        watch.on_device(&mut || {
            let (mut seconds, mut latest) = (vec![0.0; self.steps.len()], Instant::now());
            self.execute(symbols, inputs, &mut |step| {
                let began = std::mem::replace(&mut latest, Instant::now());
                step.checked_sub(1).into_iter().for_each(|ended| seconds[ended] += (latest - began).as_secs_f64());
            })?;
            Ok(seconds)
        })?;
        Ok(results)
    }

    fn work(&self) -> Vec<&Work> {
        self.steps.iter().map(|step| &step.work).collect()
    }

    fn memory(&self, symbols: &[i64]) -> Result<Option<MemoryMap>> {
        let Binding { memory, scratch_each, .. } = self.bind(symbols)?;
        Ok(Some(MemoryMap { scratch_bytes: scratch_each * self.shared.threads, ..memory }))
    }

    fn steps(&self) -> Vec<String> {
        self.steps.iter().map(|step| step.kernel.describe()).collect()
    }
}
