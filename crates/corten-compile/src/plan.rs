//! A graph compiled for its backends, with the conditions under which it serves a call.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use corten_ir::{Graph, Guard, Op, Result, Tensor, Value};

use crate::partition::Partition;
use crate::{Backend, Cost, MemoryMap, Program, Tally, Work};

/// A compiled part. Tensors pass between parts in numbered slots, of which the call's inputs are the first.
struct Segment {
    backend: Arc<dyn Backend>,
    /// The backend's position in the order of preference.
    rank: usize,
    program: Box<dyn Program>,
    /// The work of the whole, if the program does not account for its steps.
    work: Option<Work>,
    /// How many symbols it is given. It binds again only when one of those changes.
    symbols: usize,
    inputs: Vec<usize>,
    outputs: Vec<usize>,
    /// The inputs that nothing reads later.
    spent: Vec<usize>,
}

/// What can run once some prefix of the symbols is known.
#[derive(Default)]
struct Stage {
    /// The length of that prefix.
    symbols: usize,
    guards: Vec<Guard>,
    segments: Vec<Segment>,
    /// The slot whose elements are the next stage's new symbols.
    read: Option<usize>,
}

pub struct Plan {
    stages: Vec<Stage>,
    slots: usize,
    outputs: Vec<usize>,
}

/// A size that was read from data failed a guard. These are the call's symbols, up to and including that size.
#[derive(Debug)]
pub struct Diverged(pub Vec<i64>);

/// One step of a plan, for people.
#[derive(Clone, Debug)]
pub struct PlannedStep {
    pub backend: String,
    pub description: String,
}

/// What one of a plan's programs does in one call.
#[derive(Clone, Debug)]
pub struct Account {
    pub backend: String,
    /// The backend's position in the order of preference.
    pub rank: usize,
    /// Each step's kernel and cost.
    pub steps: Vec<(String, Cost)>,
    pub memory: Option<MemoryMap>,
}

impl Plan {
    /// Gives each node of `graph`, which takes `input_count` inputs, to the first of `backends` that supports it.
    pub fn compile(graph: &Graph, input_count: usize, backends: &[Arc<dyn Backend>]) -> Result<Self> {
        let partition = Partition::of(graph, backends)?;
        let mut slots: HashMap<Value, usize> = HashMap::new();
        let mut slot = |value: Value| match graph[value].op {
            Op::Input(number) => number,
            _ => {
                let next = input_count + slots.len();
                *slots.entry(value).or_insert(next)
            }
        };
        let reads = graph.reads.iter().map(|read| (read.first_symbol, Some(slot(read.value))));
        let ends = reads.chain([(graph.call_symbols().len(), None)]);
        let mut stages: Vec<Stage> = ends.map(|(symbols, read)| Stage { symbols, read, ..Stage::default() }).collect();
        for (index, part) in partition.parts.iter().enumerate() {
            corten_host::check()?;
            let ((piece, inputs), backend) = (partition.extract(graph, index)?, backends[part.backend].clone());
            let stage = &mut stages[part.stage];
            let program = backend.compile(&piece)?;
            let whole = || {
                let mut tally = Tally::new(&piece, None);
                piece.outputs.iter().for_each(|&output| tally.stores(output));
                tally.step(None)
            };
            stage.segments.push(Segment {
                work: program.work().is_empty().then(whole),
                program,
                rank: part.backend,
                symbols: piece.symbols_needed().min(stage.symbols),
                backend,
                inputs: inputs.into_iter().map(&mut slot).collect(),
                outputs: part.outputs.iter().copied().map(&mut slot).collect(),
                spent: Vec::new(),
            });
        }
        for guard in graph.guards.to_vec() {
            let stage = graph.reads.partition_point(|read| read.first_symbol < guard.symbols_needed());
            stages[stage].guards.push(guard);
        }
        let outputs: Vec<usize> = graph.outputs.iter().copied().map(&mut slot).collect();
        let mut needed: HashSet<usize> = outputs.iter().copied().chain(0..input_count).collect();
        for stage in stages.iter_mut().rev() {
            needed.extend(stage.read);
            for segment in stage.segments.iter_mut().rev() {
                segment.spent = segment.inputs.iter().copied().filter(|&slot| needed.insert(slot)).collect();
            }
        }
        Ok(Self { stages, slots: input_count + slots.len(), outputs })
    }

    /// Whether a call passes the guards that its symbols so far can answer.
    ///
    /// Plans of one model that agree up to a read make the same read, so the symbols may come from another plan's run.
    pub fn accepts(&self, symbols: &[i64]) -> bool {
        self.stages.iter().take_while(|stage| stage.symbols <= symbols.len()).all(|stage| stage.accepts(symbols))
    }

    /// Runs a call that the plan [accepts](Self::accepts).
    pub fn run(&self, symbols: &[i64], inputs: &[Tensor]) -> Result<Result<Vec<Tensor>, Diverged>> {
        self.run_with(symbols, inputs, |program, symbols, inputs| program.run(symbols, inputs))
    }

    /// As [`run`](Self::run), leaving it to `launch` to run each program in turn.
    pub fn run_with(
        &self,
        symbols: &[i64],
        inputs: &[Tensor],
        mut launch: impl FnMut(&dyn Program, &[i64], &[Tensor]) -> Result<Vec<Tensor>>,
    ) -> Result<Result<Vec<Tensor>, Diverged>> {
        let mut symbols = Cow::Borrowed(&symbols[..self.stages[0].symbols]);
        let mut slots: Vec<Option<Tensor>> = inputs.iter().cloned().map(Some).collect();
        slots.resize(self.slots, None);
        let fetch = |slots: &[Option<Tensor>], wanted: &[usize]| -> Vec<Tensor> {
            wanted.iter().map(|&slot| slots[slot].clone().expect("parts run after those that they read")).collect()
        };
        for (index, stage) in self.stages.iter().enumerate() {
            if index > 0 && !stage.accepts(&symbols) {
                return Ok(Err(Diverged(symbols.into_owned())));
            }
            for (position, segment) in stage.segments.iter().enumerate() {
                if index + position > 0 {
                    corten_host::check()?;
                }
                let inputs = fetch(&slots, &segment.inputs);
                if !segment.backend.takes_device_memory() {
                    inputs.iter().try_for_each(|input| input.memory().fetch())?;
                }
                let results = launch(&*segment.program, &symbols[..segment.symbols], &inputs)?;
                segment.outputs.iter().zip(results).for_each(|(&slot, result)| slots[slot] = Some(result));
                segment.spent.iter().for_each(|&slot| slots[slot] = None);
            }
            for sizes in fetch(&slots, stage.read.as_slice()) {
                sizes.memory().fetch()?;
                symbols.to_mut().extend(sizes.scalars().map(|size| size.int() as i64));
            }
        }
        Ok(Ok(fetch(&slots, &self.outputs)))
    }

    /// An account of each program, for a call that ended with these symbols.
    pub fn accounts(&self, symbols: &[i64]) -> Result<Vec<Account>> {
        let account = |Segment { backend, rank, program, work, symbols: count, .. }: &Segment| {
            let (symbols, kernels) = (&symbols[..*count], program.steps());
            let steps = match work {
                Some(_) if kernels.is_empty() => Vec::new(),
                Some(whole) => vec![(kernels.join(", "), whole.evaluate(symbols))],
                None => kernels.into_iter().zip(program.work().iter().map(|work| work.evaluate(symbols))).collect(),
            };
            Ok(Account { backend: backend.name().to_owned(), rank: *rank, steps, memory: program.memory(symbols)? })
        };
        self.stages.iter().flat_map(|stage| &stage.segments).map(account).collect()
    }

    pub fn steps(&self) -> Vec<PlannedStep> {
        let segments = self.stages.iter().flat_map(|stage| &stage.segments);
        let describe = |segment: &Segment| {
            let backend = segment.backend.name().to_owned();
            segment
                .program
                .steps()
                .into_iter()
                .map(move |description| PlannedStep { backend: backend.clone(), description })
        };
        segments.flat_map(describe).collect()
    }
}

impl Stage {
    fn accepts(&self, symbols: &[i64]) -> bool {
        self.guards.iter().all(|guard| guard.holds(symbols))
    }
}
