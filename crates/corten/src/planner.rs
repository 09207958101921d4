//! Lowers a model for the sizes of one call, giving a plan that serves as many other calls as it can.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use corten_compile::{Backend, Plan, Reference, optimize};
use corten_ir::{Dim, Extent, Graph, Guards, Oracle, Port, Result, Source, Tensor, Type, Value};

/// A call's first symbols: the rank of each input, then each size of each input.
pub(crate) fn symbols_of<'a>(shapes: impl Iterator<Item = &'a [usize]> + Clone) -> Vec<i64> {
    shapes.clone().map(<[usize]>::len).chain(shapes.flatten().copied()).map(|size| size as i64).collect()
}

/// Without `inputs`, a model in which a size depends on data fails with `NeedsData`.
pub(crate) fn plan(
    source: &dyn Source,
    backends: &[Arc<dyn Backend>],
    symbols: &[i64],
    inputs: Option<&[Tensor]>,
) -> Result<Plan> {
    // The oracle's plans are kept until the real one is made, which then finds their weights already packed.
    let trials = Rc::new(RefCell::new(Vec::new()));
    let oracle = inputs.map(|inputs| oracle(inputs.to_vec(), backends.to_vec(), trials.clone()));
    let mut graph = Graph::new(symbols.to_vec(), oracle);
    let values = add_inputs(&mut graph, source.inputs(), symbols);
    graph.outputs = source.lower(&mut graph, &values)?;
    compile(&graph, values.len(), backends)
}

fn compile(graph: &Graph, input_count: usize, backends: &[Arc<dyn Backend>]) -> Result<Plan> {
    // Asked for by name, the reference runs the graph as imported, so that it can judge the rewrites too.
    match backends[0].name() {
        Reference::NAME => Plan::compile(graph, input_count, backends),
        _ => Plan::compile(&optimize(graph)?, input_count, backends),
    }
}

/// Open sizes become symbols, except that 0 and 1 get plans of their own: broadcasting treats them differently.
fn add_inputs(graph: &mut Graph, ports: &[Port], symbols: &[i64]) -> Vec<Value> {
    let mut sizes = (ports.len()..).map(|index| Dim::symbol(index, symbols[index]));
    let mut named: Vec<(&str, Dim)> = Vec::new();
    let mut values = Vec::new();
    for (number, port) in ports.iter().enumerate() {
        let guards = &graph.guards;
        let rank = guards.pin(&Dim::symbol(number, symbols[number])) as usize;
        let dim = |(axis, size): (usize, Dim)| match port.shape.as_ref().map(|shape| &shape[axis]) {
            Some(Extent::Fixed(fixed)) => Dim::from(*fixed),
            _ if guards.less(&size, 2) => Dim::fixed(guards.pin(&size)),
            Some(Extent::Named(name)) => {
                named.push((name, size.clone()));
                let namesake = named.iter().find(|(other, earlier)| other == name && guards.equal(earlier, &size));
                namesake.map_or(size, |(_, earlier)| earlier.clone())
            }
            _ => size,
        };
        let shape = sizes.by_ref().take(rank).enumerate().map(dim).collect();
        values.push(graph.input(number, Type::new(port.dtype, shape)));
    }
    values
}

/// Computes a value of a half-built graph by compiling and running what it needs.
fn oracle(inputs: Vec<Tensor>, backends: Vec<Arc<dyn Backend>>, trials: Rc<RefCell<Vec<Plan>>>) -> Oracle {
    Rc::new(move |graph: &Graph, value: Value| {
        let mut trial = graph.clone();
        (trial.outputs, trial.reads, trial.guards) = (vec![value], Vec::new(), Guards::default());
        let plan = compile(&trial, inputs.len(), &backends)?;
        let results = plan.run(graph.call_symbols(), &inputs)?;
        trials.borrow_mut().push(plan);
        Ok(results.and_then(|mut results| results.pop()).expect("a plan that reads nothing always finishes"))
    })
}
