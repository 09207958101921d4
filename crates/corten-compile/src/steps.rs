//! A program that plans nothing: each step takes whole tensors and makes a new one.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use corten_ir::{Graph, Result, Tensor, Value};

use crate::{Program, Stopwatch, Tally, Work};

/// Takes a call's symbols and a step's operands.
type Action = Box<dyn Fn(&[i64], Vec<Tensor>) -> Result<Tensor> + Send + Sync>;

struct Step {
    name: String,
    action: Action,
    inputs: Vec<Value>,
    result: Value,
    /// The inputs that nothing reads later.
    spent: Vec<Value>,
    origin: Option<Arc<str>>,
    work: Work,
}

#[derive(Default)]
struct Steps {
    inputs: Vec<(Value, usize)>,
    constants: Vec<(Value, Arc<Tensor>)>,
    steps: Vec<Step>,
    outputs: Vec<Value>,
}

/// Builds such a program for a graph. Each value is added before the steps that read it.
pub struct StepList<'a> {
    graph: &'a Graph,
    tally: Tally<'a>,
    program: Steps,
}

impl<'a> StepList<'a> {
    pub fn new(graph: &'a Graph) -> Self {
        Self { graph, tally: Tally::new(graph, None), program: Steps::default() }
    }

    pub fn input(&mut self, value: Value, number: usize) {
        self.program.inputs.push((value, number));
    }

    pub fn constant(&mut self, value: Value, tensor: Arc<Tensor>) {
        self.program.constants.push((value, tensor));
    }

    pub fn step(
        &mut self,
        name: String,
        inputs: Vec<Value>,
        result: Value,
        action: impl Fn(&[i64], Vec<Tensor>) -> Result<Tensor> + Send + Sync + 'static,
    ) {
        let (work, origin) = (self.tally.step(Some(result)), self.graph[result].origin.clone());
        let step = Step { name, action: Box::new(action), inputs, result, spent: Vec::new(), origin, work };
        self.program.steps.push(step);
    }

    pub fn finish(self) -> Box<dyn Program> {
        let mut program = Steps { outputs: self.graph.outputs.clone(), ..self.program };
        let mut needed = HashSet::<_>::from_iter(program.outputs.iter().copied());
        for step in program.steps.iter_mut().rev() {
            step.spent = step.inputs.iter().copied().filter(|&input| needed.insert(input)).collect();
        }
        Box::new(program)
    }
}

impl Steps {
    fn execute(&self, symbols: &[i64], inputs: &[Tensor], mut lap: impl FnMut()) -> Result<Vec<Tensor>> {
        let given = self.inputs.iter().map(|&(value, number)| (value, inputs[number].clone()));
        let constants = self.constants.iter().map(|(value, tensor)| (*value, Tensor::clone(tensor)));
        let mut live: HashMap<Value, Tensor> = given.chain(constants).collect();
        for step in &self.steps {
            corten_host::check()?;
            let operands = step.inputs.iter().map(|input| live[input].clone()).collect();
            step.spent.iter().for_each(|input| drop(live.remove(input)));
            let place = step.origin.as_deref().unwrap_or(&step.name);
            live.insert(step.result, (step.action)(symbols, operands).map_err(|error| error.within(place))?);
            lap();
        }
        Ok(self.outputs.iter().map(|output| live[output].clone()).collect())
    }
}

impl Program for Steps {
    fn run(&self, symbols: &[i64], inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.execute(symbols, inputs, || {})
    }

    fn run_timed(&self, symbols: &[i64], inputs: &[Tensor], watch: &mut dyn Stopwatch) -> Result<Vec<Tensor>> {
        watch.start();
        self.execute(symbols, inputs, || watch.lap())
    }

    fn work(&self) -> Vec<&Work> {
        self.steps.iter().map(|step| &step.work).collect()
    }

    fn steps(&self) -> Vec<String> {
        self.steps.iter().map(|step| step.name.clone()).collect()
    }
}
