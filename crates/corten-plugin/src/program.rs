//! A plug-in's part of a graph, as a list of steps.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use corten_compile::{Program, Spares, Stopwatch, Tally, Uses, Work, extract, is_free};
use corten_ir::{Graph, Layout, Op, Result, Tensor, Value, evaluate_shape};

use crate::Plugin;
use crate::library::Prepared;
use crate::offer::Offer;

enum Action {
    Call(Box<Prepared>, Arc<Spares>),
    /// Corten's own backend writes out what strides cannot give the plug-in, such as a view that is a result.
    Copy(Box<dyn Program>),
}

struct Step {
    action: Action,
    inputs: Vec<Value>,
    result: Value,
    /// The inputs that nothing reads later.
    spent: Vec<Value>,
    origin: Option<Arc<str>>,
    work: Work,
}

#[derive(Default)]
pub(crate) struct Steps {
    inputs: Vec<(Value, usize)>,
    constants: Vec<(Value, Arc<Tensor>)>,
    steps: Vec<Step>,
    outputs: Vec<Value>,
}

struct Builder<'a> {
    plugin: &'a Plugin,
    graph: &'a Graph,
    tally: Tally<'a>,
    stored: HashSet<Value>,
    program: Steps,
}

impl Builder<'_> {
    fn push(&mut self, action: Action, inputs: Vec<Value>, result: Value) -> Result<()> {
        inputs.iter().try_for_each(|&input| self.store(input))?;
        let (work, origin) = (self.tally.step(Some(result)), self.graph[result].origin.clone());
        self.stored.insert(result);
        self.program.steps.push(Step { action, inputs, result, spent: Vec::new(), origin, work });
        Ok(())
    }

    fn call(&mut self, value: Value) -> Result<()> {
        let (plugin, graph) = (self.plugin, self.graph);
        let offer = Offer::of(graph, value).expect("the plug-in took it");
        let (mut inputs, mut constants) = (Vec::new(), Vec::new());
        for input in &offer.inputs {
            inputs.extend(input.copied.is_none().then_some(input.root));
            constants.push(input.copied.as_ref().map(|layout| plugin.constant(graph, input.root, layout)).transpose()?);
        }
        let prepared = Prepared::new(plugin.library.clone(), offer, constants, graph.call_symbols());
        let prepared = prepared.map_err(|error| error.within(graph[value].origin.as_deref().unwrap_or("the model")))?;
        self.push(Action::Call(Box::new(prepared), Arc::default()), inputs, value)
    }

    /// Gives `value` a dense tensor, unless it has one.
    fn store(&mut self, value: Value) -> Result<()> {
        let graph = self.graph;
        match graph[value].op {
            _ if !self.stored.insert(value) => {}
            Op::Input(number) => self.program.inputs.push((value, number)),
            _ if graph[value].is_constant => {
                let tensor = self.plugin.constant(graph, value, &Layout::dense(graph.shape(value)))?;
                self.program.constants.push((value, tensor));
            }
            _ => {
                let is_input = |source: Value| matches!(graph[source].op, Op::Input(_)) || !is_free(graph, source);
                let mut piece = graph.sibling();
                let inputs = extract(graph, &[value], is_input, &mut piece)?;
                self.push(Action::Copy(self.plugin.helper.compile(&piece)?), inputs, value)?;
            }
        }
        Ok(())
    }
}

impl Steps {
    pub fn compile(plugin: &Plugin, graph: &Graph) -> Result<Self> {
        let (uses, program) = (Uses::of(graph), Self { outputs: graph.outputs.clone(), ..Self::default() });
        let mut builder = Builder { plugin, graph, tally: Tally::new(graph, None), stored: HashSet::new(), program };
        for value in graph.values().filter(|&value| uses.is_needed(value) && !is_free(graph, value)) {
            builder.call(value)?;
        }
        graph.outputs.iter().try_for_each(|&output| builder.store(output))?;

        let (mut program, mut needed) = (builder.program, HashSet::<_>::from_iter(graph.outputs.iter().copied()));
        for step in program.steps.iter_mut().rev() {
            step.spent = step.inputs.iter().copied().filter(|&input| needed.insert(input)).collect();
        }
        Ok(program)
    }

    fn execute(&self, symbols: &[i64], inputs: &[Tensor], mut lap: impl FnMut()) -> Result<Vec<Tensor>> {
        let given = self.inputs.iter().map(|&(value, number)| (value, inputs[number].clone()));
        let constants = self.constants.iter().map(|(value, tensor)| (*value, Tensor::clone(tensor)));
        let mut live: HashMap<Value, Tensor> = given.chain(constants).collect();
        for step in &self.steps {
            let operands = step.inputs.iter().map(|input| live[input].clone()).collect();
            step.spent.iter().for_each(|input| drop(live.remove(input)));
            let result = step.action.run(symbols, operands);
            live.insert(
                step.result,
                result.map_err(|error| error.within(step.origin.as_deref().unwrap_or("the model")))?,
            );
            lap();
        }
        Ok(self.outputs.iter().map(|output| live[output].clone()).collect())
    }
}

impl Action {
    fn run(&self, symbols: &[i64], operands: Vec<Tensor>) -> Result<Tensor> {
        match self {
            Self::Copy(program) => Ok(program.run(symbols, &operands)?.remove(0)),
            Self::Call(prepared, spares) => {
                let result = &prepared.offer.result;
                let shape = evaluate_shape(&result.layout.shape, symbols);
                let mut bytes = spares.results([Tensor::byte_len(result.dtype, &shape)].into_iter())?.remove(0);
                if !bytes.is_empty() {
                    prepared.run(symbols, operands, &mut bytes)?;
                }
                Tensor::from_memory(result.dtype, &shape, Arc::new(bytes), 0)
            }
        }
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
        let describe = |step: &Step| match &step.action {
            Action::Call(prepared, _) => prepared.offer.name(),
            Action::Copy(_) => "copy".to_owned(),
        };
        self.steps.iter().map(describe).collect()
    }
}
