//! A plug-in's part of a graph, as a list of steps.

use std::collections::HashSet;
use std::sync::Arc;

use corten_compile::{Program, Spares, StepList, extract, is_free};
use corten_ir::{Graph, Layout, Op, Result, Tensor, Value, evaluate_shape};

use crate::Plugin;
use crate::library::Prepared;
use crate::offer::Offer;

pub(crate) fn compile(plugin: &Plugin, graph: &Graph) -> Result<Box<dyn Program>> {
    let needed = graph.needed_by(graph.results());
    let mut builder = Builder { plugin, graph, stored: HashSet::new(), steps: StepList::new(graph) };
    for value in graph.values().filter(|&value| needed[value.index()] && !is_free(graph, value)) {
        builder.call(value)?;
    }
    graph.outputs.iter().try_for_each(|&output| builder.store(output))?;
    Ok(builder.steps.finish())
}

struct Builder<'a> {
    plugin: &'a Plugin,
    graph: &'a Graph,
    stored: HashSet<Value>,
    steps: StepList<'a>,
}

impl Builder<'_> {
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
        inputs.iter().try_for_each(|&input| self.store(input))?;
        self.stored.insert(value);
        let (name, spares) = (prepared.offer.name(), Arc::default());
        self.steps.step(name, inputs, value, move |symbols, operands| run(&prepared, &spares, symbols, operands));
        Ok(())
    }

    /// Gives `value` a dense tensor, unless it has one.
    fn store(&mut self, value: Value) -> Result<()> {
        let graph = self.graph;
        match graph[value].op {
            _ if !self.stored.insert(value) => {}
            Op::Input(number) => self.steps.input(value, number),
            _ if graph[value].is_constant => {
                let tensor = self.plugin.constant(graph, value, &Layout::dense(graph.shape(value)))?;
                self.steps.constant(value, tensor);
            }
            // Corten's own backend writes out what strides cannot give the plug-in, such as a view that is a result.
            _ => {
                let is_input = |source: Value| matches!(graph[source].op, Op::Input(_)) || !is_free(graph, source);
                let mut piece = graph.sibling();
                let inputs = extract(graph, &[value], is_input, &mut piece)?;
                inputs.iter().try_for_each(|&input| self.store(input))?;
                let copy = self.plugin.helper.compile(&piece)?;
                self.steps.step("copy".into(), inputs, value, move |symbols, operands| {
                    Ok(copy.run(symbols, &operands)?.remove(0))
                });
            }
        }
        Ok(())
    }
}

fn run(prepared: &Prepared, spares: &Arc<Spares>, symbols: &[i64], operands: Vec<Tensor>) -> Result<Tensor> {
    let result = &prepared.offer.result;
    let shape = evaluate_shape(&result.layout.shape, symbols);
    let mut bytes = spares.results([Tensor::byte_len(result.dtype, &shape)].into_iter())?.remove(0);
    if !bytes.is_empty() {
        prepared.run(symbols, operands, &mut bytes)?;
    }
    Tensor::from_memory(result.dtype, &shape, Arc::new(bytes), 0)
}
