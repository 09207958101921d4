//! A graph as plain data, to be stored. The encoding follows from the IR's types, and so changes with them.

use alloc::collections::BTreeMap;
use alloc::rc::Rc;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::slice;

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

    /// Builds the record's nodes in `graph`, which holds only a call's `inputs` so far. Nothing here is trusted.
    ///
    /// The graph had these `guards`, and `read` are the sizes that the call reads from data.
    pub fn replay(
        self,
        graph: &mut Graph,
        inputs: &[Value],
        (guards, read): (&[Guard], &[i64]),
        mut find: impl FnMut(usize) -> Result<Tensor>,
    ) -> Result<()> {
        let (mut known, mut built) = (graph.symbols.len(), BTreeMap::new());
        Rc::make_mut(&mut graph.symbols).extend(read);
        let symbols = graph.symbols.clone();
        let holds = |guard: &Guard| guard.symbols_needed() <= symbols.len() && guard.holds(&symbols);
        ensure!(guards.iter().all(holds), Model, "the call does not pass the graph's guards");
        graph.guards.extend(guards);
        // With each node goes how many symbols it and all before it need.
        let earlier = |built: &BTreeMap<Value, (Value, usize)>, value: &Value| {
            built.get(value).copied().ok_or_else(|| error!(Model, "node {} is read before it is made", value.index()))
        };
        for Entry { value, mut op, inputs: operands, mut ty, origin, constant } in self.nodes {
            if let Some(number) = constant {
                op = Op::Constant(find(number)?);
            }
            let (operands, needs): (Vec<Value>, Vec<usize>) =
                operands.iter().map(|input| earlier(&built, input)).collect::<Result<_>>()?;
            let mut needed = needs.into_iter().max().unwrap_or(0);
            for size in sizes_in(&mut op).into_iter().chain(&mut ty.shape) {
                needed = needed.max(size.formula.as_ref().map_or(0, |formula| formula.symbols_needed()));
                ensure!(needed <= symbols.len(), Model, "a size depends on a symbol that the call lacks");
                size.value = size.evaluate(&symbols);
                graph.guards.tame(slice::from_mut(size));
            }
            graph.settle(&mut ty.shape)?;
            graph.origin = origin.and_then(|number| self.origins.get(number).cloned());
            let made = match op {
                Op::Input(number) => *inputs.get(number).ok_or_else(|| error!(Model, "there is no input {number}"))?,
                _ => graph.add_checked(op, &operands, &ty)?,
            };
            built.insert(value, (made, needed));
        }
        graph.outputs = self.outputs.iter().map(|output| Ok(earlier(&built, output)?.0)).collect::<Result<_>>()?;
        for Read { value, first_symbol } in self.reads {
            let (value, needed) = earlier(&built, &value)?;
            let is_next = first_symbol == known && needed <= known && !graph.dtype(value).is_float();
            ensure!(is_next, Model, "sizes are read out of turn");
            known += graph.guards.pin(&graph.count(value)) as usize;
            graph.reads.push(Read { value, first_symbol });
        }
        ensure!(known == symbols.len(), Model, "the graph reads {known} sizes, not {}", symbols.len());
        Ok(())
    }
}

/// Stores an [`Op::IntegerProduct`]'s operation in a form that cannot hold another, so that decoding it has an end.
pub(crate) mod product {
    use alloc::boxed::Box;

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use crate::Op;

    pub fn serialize<S: Serializer>(op: &Op, to: S) -> Result<S::Ok, S::Error> {
        if let Op::Conv { window, groups } = op { Some((window, groups)) } else { None }.serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Box<Op>, D::Error> {
        Ok(Box::new(Option::deserialize(from)?.map_or(Op::MatMul, |(window, groups)| Op::Conv { window, groups })))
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
mod tests;
