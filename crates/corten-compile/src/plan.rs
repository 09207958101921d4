//! A graph compiled for its backends, with the conditions under which it serves a call.

use std::collections::HashMap;
use std::sync::Arc;

use corten_ir::{Graph, Guard, Op, Result, Tensor, Value};

use crate::partition::Partition;
use crate::{Backend, Program};

/// A compiled part. Tensors pass between parts in numbered slots, of which the call's inputs are the first.
struct Segment {
    backend: Arc<dyn Backend>,
    program: Box<dyn Program>,
    inputs: Vec<usize>,
    outputs: Vec<usize>,
}

/// What can run once some prefix of the symbols is known.
#[derive(Default)]
struct Stage {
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

/// One step of a plan, for people.
#[derive(Clone, Debug)]
pub struct PlannedStep {
    pub backend: String,
    pub description: String,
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
        let mut stages: Vec<Stage> =
            graph.reads.iter().map(|read| Stage { read: Some(slot(read.value)), ..Stage::default() }).collect();
        stages.push(Stage::default());
        for (index, part) in partition.parts.iter().enumerate() {
            let ((piece, inputs), backend) = (partition.extract(graph, index)?, backends[part.backend].clone());
            stages[part.stage].segments.push(Segment {
                program: backend.compile(&piece)?,
                backend,
                inputs: inputs.into_iter().map(&mut slot).collect(),
                outputs: part.outputs.iter().copied().map(&mut slot).collect(),
            });
        }
        for guard in graph.guards.to_vec() {
            let stage = graph.reads.partition_point(|read| read.first_symbol < guard.symbols_needed());
            stages[stage].guards.push(guard);
        }
        let outputs = graph.outputs.iter().copied().map(&mut slot).collect();
        Ok(Self { stages, slots: input_count + slots.len(), outputs })
    }

    /// Whether inputs with these sizes pass the guards that can be checked before anything runs.
    pub fn accepts(&self, symbols: &[i64]) -> bool {
        self.stages[0].accepts(symbols)
    }

    /// Runs a call that the plan [accepts](Self::accepts). `None` means that a size read from data failed a guard.
    pub fn run(&self, symbols: &[i64], inputs: &[Tensor]) -> Result<Option<Vec<Tensor>>> {
        let mut symbols = std::borrow::Cow::Borrowed(symbols);
        let mut slots: Vec<Option<Tensor>> = inputs.iter().cloned().map(Some).collect();
        slots.resize(self.slots, None);
        let fetch = |slots: &[Option<Tensor>], wanted: &[usize]| -> Vec<Tensor> {
            wanted.iter().map(|&slot| slots[slot].clone().expect("parts run after those that they read")).collect()
        };
        for (index, stage) in self.stages.iter().enumerate() {
            if index > 0 && !stage.accepts(&symbols) {
                return Ok(None);
            }
            for segment in &stage.segments {
                let results = segment.program.run(&symbols, &fetch(&slots, &segment.inputs))?;
                segment.outputs.iter().zip(results).for_each(|(&slot, result)| slots[slot] = Some(result));
            }
            for sizes in fetch(&slots, stage.read.as_slice()) {
                symbols.to_mut().extend(sizes.scalars().map(|size| size.int() as i64));
            }
        }
        Ok(Some(fetch(&slots, &self.outputs)))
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
