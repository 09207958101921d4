//! A graph as plain data, to be stored. The encoding follows from the IR's types, and so changes with them.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use crate::{Dim, Graph, Guard, Op, Read, Result, Tensor, Type, Value, ensure, error};

/// The nodes that a graph's results need. Its constants are kept elsewhere, and known by their numbers.
#[derive(Serialize, Deserialize)]
pub struct Record {
    origins: Vec<Arc<str>>,
    nodes: Vec<Entry>,
    outputs: Vec<Value>,
    reads: Vec<Read>,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    value: Value,
    op: Op,
    inputs: Vec<Value>,
    ty: Type,
    origin: Option<usize>,
    constant: Option<usize>,
}

/// What a decoded [`Op::Constant`] holds until its tensor is found.
pub(crate) fn kept_elsewhere() -> Tensor {
    Tensor::new::<u8>(&[0], Vec::new()).expect("no elements fill an empty shape")
}

impl Record {
    /// `keep` stores a constant and returns its number.
    pub fn of(graph: &Graph, mut keep: impl FnMut(&Tensor) -> usize) -> Self {
        let (needed, mut origins, mut numbers) = (graph.needed_by(graph.results()), Vec::new(), BTreeMap::new());
        let mut number = |origin: &Arc<str>| {
            *numbers.entry(origin.clone()).or_insert_with(|| {
                origins.push(origin.clone());
                origins.len() - 1
            })
        };
        let entry = |value: Value| {
            let node = graph[value].clone();
            let constant = if let Op::Constant(tensor) = &node.op { Some(keep(tensor)) } else { None };
            let origin = node.origin.as_ref().map(&mut number);
            Entry { value, op: node.op, inputs: node.inputs, ty: node.ty, origin, constant }
        };
        let nodes = graph.values().filter(|value| needed[value.index()]).map(entry).collect();
        Self { origins, nodes, outputs: graph.outputs.clone(), reads: graph.reads.clone() }
    }

    /// Builds the graph again, for a call whose `symbols` pass the `guards` that it had.
    pub fn replay(
        self,
        symbols: Vec<i64>,
        guards: &[Guard],
        mut find: impl FnMut(usize) -> Result<Tensor>,
    ) -> Result<Graph> {
        let (mut graph, mut built) = (Graph::new(symbols, None), BTreeMap::new());
        graph.guards.extend(guards);
        let earlier = |built: &BTreeMap<Value, Value>, value: &Value| {
            built.get(value).copied().ok_or_else(|| error!(Model, "node {} is read before it is made", value.index()))
        };
        for Entry { value, mut op, inputs, mut ty, origin, constant } in self.nodes {
            if let Some(number) = constant {
                op = Op::Constant(find(number)?);
            }
            for size in sizes_in(&mut op).into_iter().chain(&mut ty.shape) {
                let (needed, symbols) = (size.formula.as_ref().map(|own| own.symbols_needed()), graph.call_symbols());
                ensure!(needed.unwrap_or(0) <= symbols.len(), Model, "a size depends on a symbol that the call lacks");
                size.value = size.evaluate(symbols);
            }
            graph.origin = origin.and_then(|number| self.origins.get(number).cloned());
            let inputs: Vec<Value> = inputs.iter().map(|input| earlier(&built, input)).collect::<Result<_>>()?;
            built.insert(value, graph.add_checked(op, &inputs, &ty)?);
        }
        graph.outputs = self.outputs.iter().map(|output| earlier(&built, output)).collect::<Result<_>>()?;
        for Read { value, first_symbol } in self.reads {
            graph.reads.push(Read { value: earlier(&built, &value)?, first_symbol });
        }
        Ok(graph)
    }
}

fn sizes_in(op: &mut Op) -> Vec<&mut Dim> {
    match op {
        Op::Sizes(sizes) | Op::Pad { before: sizes, .. } => sizes.iter_mut().collect(),
        Op::View(layout) => layout.shape.iter_mut().chain(&mut layout.strides).chain([&mut layout.offset]).collect(),
        Op::Conv { window, .. } | Op::Pool { window, .. } => {
            window.before.iter_mut().chain(&mut window.after).collect()
        }
        Op::IntegerProduct(product) => sizes_in(product),
        _ => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DType, Math, Unary, dims};

    /// `exp(x @ w)` for `x` of `rows` by two, and `w`.
    fn recorded() -> (Record, Vec<Guard>, Tensor) {
        let (mut graph, weights) = (Graph::new([5].into(), None), Tensor::new(&[2, 3], [1f32; 6].into()).unwrap());
        let x = graph.input(0, Type::new(DType::F32, [Dim::symbol(0, 5), 2.into()].into()));
        let w = graph.constant(weights.clone());
        let product = graph.matmul(x, w).unwrap();
        graph.outputs = [graph.compute(product.apply(Unary::Exp)).unwrap()].into();
        (Record::of(&graph, |_| 0), graph.guards.to_vec(), weights)
    }

    #[test]
    fn a_graph_is_replayed_for_the_new_call() {
        let (record, guards, weights) = recorded();
        let graph = record.replay([9].into(), &guards, |_| Ok(weights.clone())).unwrap();
        assert_eq!(graph.shape(graph.outputs[0]), [Dim::symbol(0, 9), 3.into()]);
        assert_eq!(graph.guards.to_vec(), guards);
    }

    #[test]
    fn a_record_that_breaks_a_shape_rule_is_refused() {
        let forgeries: [fn(&mut [Entry]); 5] = [
            |nodes| nodes[0].ty.shape[1] = 7.into(),
            |nodes| nodes[0].ty.shape[0] = Dim::symbol(4, 5),
            |nodes| nodes[2].ty.shape = dims(&[500, 3]),
            |nodes| nodes[2].inputs[0] = nodes[3].value,
            |nodes| nodes[3].inputs.clear(),
        ];
        for forge in forgeries {
            let (mut record, guards, weights) = recorded();
            forge(&mut record.nodes);
            assert!(record.replay([5].into(), &guards, |_| Ok(weights.clone())).is_err());
        }
    }
}
