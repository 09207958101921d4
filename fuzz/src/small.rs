//! Keeps the fuzzer from spending its time on models that are only large.

use std::rc::Rc;

use corten_ir::{Dim, Graph, Item, Port, Result, Source, Value, ensure};

/// Elements and arithmetic: some tens of milliseconds of the reference loops.
const MOST_WORK: f64 = 2e6;

pub fn afford(work: f64) -> Result<()> {
    ensure!(work <= MOST_WORK, Unsupported, "it is too large to run while fuzzing");
    Ok(())
}

fn afford_graph(graph: &Graph) -> Result<()> {
    let symbols = graph.call_symbols();
    let size = |size: Dim| size.evaluate(symbols) as f64;
    afford(
        graph
            .values()
            .map(|value| size(graph.count(value)) + graph.operations(value).map(size).iter().product::<f64>())
            .sum(),
    )
}

/// A model that is lowered in full, but then refused if it would take long to run.
pub struct Small(pub Box<dyn Source>);

impl Source for Small {
    fn format(&self) -> &'static str {
        self.0.format()
    }

    fn inputs(&self) -> &[Port] {
        self.0.inputs()
    }

    fn outputs(&self) -> &[Port] {
        self.0.outputs()
    }

    fn state(&self) -> &[Port] {
        self.0.state()
    }

    fn metadata(&self) -> Vec<(String, String)> {
        self.0.metadata()
    }

    fn operators(&self) -> Vec<(String, usize)> {
        self.0.operators()
    }

    fn is_random(&self) -> bool {
        self.0.is_random()
    }

    fn lower(&self, graph: &mut Graph, inputs: &[Value]) -> Result<Vec<Value>> {
        self.0.lower(graph, inputs)
    }

    fn lower_items(&self, graph: &mut Graph, inputs: Vec<Item<Value>>) -> Result<Vec<Item<Value>>> {
        // Sizes that depend on data are computed in the middle of lowering.
        graph.oracle = graph.oracle.take().map(|oracle| {
            Rc::new(move |graph: &Graph, value| {
                afford((graph.values().len() * graph.reads.len() * 100) as f64)?;
                afford_graph(graph).and_then(|()| oracle(graph, value))
            }) as _
        });
        let results = self.0.lower_items(graph, inputs)?;
        afford_graph(graph).map(|()| results)
    }
}
