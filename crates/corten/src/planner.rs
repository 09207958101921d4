//! Lowers a model for the sizes of one call, giving a plan that serves as many other calls as it can.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use corten_compile::{Backend, Plan, Reference, optimize, use_integers, widen_halves};
use corten_ir::{
    DType, Dim, Extent, Graph, Item, Port, Result, Source, Tensor, Type, Value, dims, evaluate_shape, limits,
};
use serde::{Deserialize, Serialize};

use crate::layers;
use crate::oracle::Oracle;
use crate::outputs::Arrangement;
use crate::recording::Phases;

/// All that the backends have to say in how a model is imported and optimised.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Recipe {
    /// Asked for by name, the reference runs the graph as imported, so that it can judge the rewrites too.
    is_reference: bool,
    lacks_halves: bool,
    multiplies_integers: bool,
}

impl Recipe {
    pub fn of(backends: &[Arc<dyn Backend>]) -> Self {
        let (first, is_reference) = (&backends[0], backends[0].name() == Reference::NAME);
        Self { is_reference, lacks_halves: first.lacks_halves(), multiplies_integers: first.multiplies_integers() }
    }

    pub fn optimize(self, graph: &Graph) -> Result<Cow<'_, Graph>> {
        if self.is_reference {
            return Ok(Cow::Borrowed(graph));
        }
        let widens = self.lacks_halves && graph.values().any(|value| graph.dtype(value).is_half());
        let widened = widens.then(|| widen_halves(graph)).transpose()?;
        let graph = use_integers(widened.as_ref().unwrap_or(graph), self.multiplies_integers)?;
        optimize(graph).map(Cow::Owned)
    }
}

/// A plan, with the form of the calls that it takes and of their results.
pub(crate) struct Planned {
    /// The leading symbols, which say how the others are laid out.
    form: Vec<i64>,
    pub plan: Plan,
    pub outputs: Arc<Arrangement>,
    /// The form of the next state, whose tensors follow the outputs'.
    pub state: Vec<Item<Value>>,
    /// The tensors that it computes in place of the model's outputs.
    pub wanted: Option<Vec<String>>,
    /// Those of the call that it was made for.
    pub symbols: Vec<i64>,
    pub phases: Phases,
}

/// A model as its importer lowered it for one call.
pub(crate) struct Imported {
    pub graph: Graph,
    pub input_count: usize,
    pub form: Vec<i64>,
    /// The outputs, then the next state.
    pub results: Vec<Item<Value>>,
}

impl Planned {
    /// From a graph that is optimised already.
    pub fn of(
        optimized: Imported,
        source: &dyn Source,
        backends: &[Arc<dyn Backend>],
        mut phases: Phases,
    ) -> Result<Self> {
        let Imported { graph, input_count, form, mut results } = optimized;
        let state = results.split_off(source.outputs().len());
        let outputs = Arc::new(Arrangement::new(source.outputs().iter().map(|port| &port.name), results));
        let plan = phases.time("compile and pack", || Plan::compile(&graph, input_count, backends))?;
        Ok(Self { form, plan, outputs, state, wanted: None, symbols: graph.call_symbols().to_vec(), phases })
    }

    pub fn accepts(&self, symbols: &[i64]) -> bool {
        symbols.starts_with(&self.form) && self.plan.accepts(symbols)
    }
}

/// A call's first symbols: how many tensors each input holds (-1 if it is absent), their ranks, then their sizes.
pub(crate) fn symbols_of<T>(inputs: &[Item<T>], shape: impl Fn(&T) -> &[usize] + Copy) -> Vec<i64> {
    let counts = inputs.iter().map(|item| if let Item::Absent = item { -1 } else { item.tensors().len() as i64 });
    let shapes = inputs.iter().flat_map(Item::tensors).map(shape);
    let sizes = shapes.clone().map(<[usize]>::len).chain(shapes.flatten().copied());
    counts.chain(sizes.map(|size| size as i64)).collect()
}

/// `symbols` may go on with sizes that were read from `inputs`. Without those, a model in which a size depends on
/// data fails with `NeedsData`.
pub(crate) fn plan(
    source: &dyn Source,
    backends: &[Arc<dyn Backend>],
    symbols: &[i64],
    inputs: Option<&[Tensor]>,
    wanted: Option<&[String]>,
) -> Result<Planned> {
    let mut phases = Phases::default();
    let mut imported = phases.time("import", || import(source, backends, symbols, inputs, wanted.is_some()))?;
    let mut arrangement = None;
    if let Some(names) = wanted {
        let (outputs, state) = imported.results.split_at(source.outputs().len());
        let found = layers::find(&imported.graph, (source.outputs(), outputs), names)?;
        imported.graph.outputs = found.iter().chain(state).flat_map(Item::tensors).copied().collect();
        arrangement = Some(Arc::new(Arrangement::new(names.iter(), found)));
    }
    // The imported graph lasts until the plan is made, as its oracle holds weights that are packed already.
    let graph = phases.time("optimise", || optimized(&imported.graph, backends))?.into_owned();
    let planned = Planned::of(Imported { graph, ..imported }, source, backends, phases)?;
    Ok(Planned { outputs: arrangement.unwrap_or(planned.outputs), wanted: wanted.map(<[String]>::to_vec), ..planned })
}

pub(crate) fn import(
    source: &dyn Source,
    backends: &[Arc<dyn Backend>],
    symbols: &[i64],
    inputs: Option<&[Tensor]>,
    keeps_names: bool,
) -> Result<Imported> {
    let oracle = inputs.map(|inputs| {
        let oracle = RefCell::new(Oracle::new(inputs, backends, symbols));
        Rc::new(move |graph: &Graph, value: Value| oracle.borrow_mut().answer(graph, value)) as _
    });
    import_with(source, Recipe::of(backends), symbols, oracle, keeps_names)
}

pub(crate) fn import_with(
    source: &dyn Source,
    recipe: Recipe,
    symbols: &[i64],
    oracle: Option<corten_ir::Oracle>,
    keeps_names: bool,
) -> Result<Imported> {
    let (mut imported, inputs) = begin(source, recipe, symbols, oracle)?;
    imported.graph.names = keeps_names.then(Vec::new);
    imported.results = source.lower_items(&mut imported.graph, inputs)?;
    imported.graph.outputs = imported.results.iter().flat_map(Item::tensors).copied().collect();
    Ok(imported)
}

/// A graph that has nothing but its inputs, and those inputs.
pub(crate) fn begin(
    source: &dyn Source,
    recipe: Recipe,
    symbols: &[i64],
    oracle: Option<corten_ir::Oracle>,
) -> Result<(Imported, Vec<Item<Value>>)> {
    let ports = [source.inputs(), source.state()].concat();
    let counts = &symbols[..ports.len()];
    let mut input_count = counts.iter().map(|&count| count.max(0) as usize).sum();
    let form = &symbols[..counts.len() + input_count];
    let given = form.len() + form[counts.len()..].iter().sum::<i64>() as usize;

    let mut graph = Graph::new(symbols[..given].to_vec(), oracle);
    graph.is_bit_exact = recipe.is_reference;
    let mut items = add_inputs(&mut graph, &ports, form);
    graph
        .values()
        .try_for_each(|input| limits::check_shape(evaluate_shape(graph.shape(input), symbols).into_iter()))?;
    if source.is_random() {
        items.push(graph.input(input_count, Type::new(DType::U32, dims(&[2]))).into());
        input_count += 1;
    }
    Ok((Imported { graph, input_count, form: form.to_vec(), results: Vec::new() }, items))
}

pub(crate) fn compile(graph: &Graph, input_count: usize, backends: &[Arc<dyn Backend>]) -> Result<Plan> {
    Plan::compile(&*optimized(graph, backends)?, input_count, backends)
}

pub(crate) fn optimized<'a>(graph: &'a Graph, backends: &[Arc<dyn Backend>]) -> Result<Cow<'a, Graph>> {
    Recipe::of(backends).optimize(graph)
}

/// Open sizes become symbols, except that 0 and 1 get plans of their own: broadcasting treats them differently.
fn add_inputs(graph: &mut Graph, ports: &[Port], form: &[i64]) -> Vec<Item<Value>> {
    let (counts, ranks) = form.split_at(ports.len());
    let symbols = graph.call_symbols().to_vec();
    let mut sizes = (form.len()..).map(|index| Dim::symbol(index, symbols[index]));
    let mut ranks = ranks.iter().map(|&rank| rank as usize).enumerate();
    let mut named: HashMap<(&str, i64), Dim> = HashMap::new();
    let mut items = Vec::new();
    for (port, &count) in ports.iter().zip(counts) {
        let mut values = Vec::new();
        for (number, rank) in ranks.by_ref().take(count.max(0) as usize) {
            let guards = &graph.guards;
            let declared = port.shape.as_ref().filter(|_| !port.is_sequence);
            let dim = |(axis, size): (usize, Dim)| match declared.map(|shape| &shape[axis]) {
                Some(Extent::Fixed(fixed)) => Dim::from(*fixed),
                _ if guards.less(&size, 2) => Dim::fixed(guards.pin(&size)),
                Some(Extent::Named(name)) => {
                    let namesake = named.entry((name, size.evaluate(&symbols))).or_insert_with(|| size.clone());
                    if guards.equal(&*namesake, &size) { namesake.clone() } else { size }
                }
                _ => size,
            };
            let shape = sizes.by_ref().take(rank).enumerate().map(dim).collect();
            values.push(graph.input(number, Type::new(port.dtype, shape)));
        }
        items.push(match count {
            -1 => Item::Absent,
            _ if port.is_sequence => Item::Sequence(values),
            _ => Item::Tensor(values[0]),
        });
    }
    items
}
