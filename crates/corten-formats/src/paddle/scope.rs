//! Lowers blocks node by node, and keeps track of the variables.

use std::cell::{Cell, RefCell};

use corten_ir::{Graph, Result, Value, error, limits};

use super::call::Call;
use super::program::{Block, Slot};
use crate::lowering::TENSORS_PER_OPERATOR;

pub struct Scope {
    /// What each variable holds now: one tensor, or a list of them.
    variables: RefCell<Vec<Option<Vec<Value>>>>,
    names: Vec<String>,
    /// The operators, blocks and long lists so far. Loops are unrolled, so one that never ends must be stopped.
    lowered: Cell<usize>,
}

impl Scope {
    pub fn new(names: Vec<String>) -> Self {
        Self { variables: RefCell::new(vec![None; names.len()]), names, lowered: Cell::new(0) }
    }

    fn count(&self, operators: usize) -> Result<()> {
        self.lowered.update(|lowered| lowered + operators);
        corten_host::tick()?;
        limits::OPERATORS.check(self.lowered.get())
    }

    pub fn set(&self, slots: &[Slot], values: Vec<Value>) {
        let mut variables = self.variables.borrow_mut();
        match slots {
            [only] if !values.is_empty() => variables[*only] = Some(values),
            _ => slots.iter().zip(values).for_each(|(&slot, value)| variables[slot] = Some(vec![value])),
        }
    }

    pub fn get(&self, slots: impl IntoIterator<Item = Slot>) -> Result<Vec<Value>> {
        let variables = self.variables.borrow();
        let lists: Option<Vec<&[Value]>> = slots.into_iter().map(|slot| variables[slot].as_deref()).collect();
        let lists = lists.ok_or_else(|| error!(Model, "it needs a value that inference does not compute"))?;
        // A list may be joined to itself again and again.
        self.count(lists.iter().map(|list| list.len()).sum::<usize>() / TENSORS_PER_OPERATOR)?;
        Ok(lists.concat())
    }

    /// Lowers a block, and returns what it yields.
    pub fn run(&self, graph: &mut Graph, block: &Block, arguments: Vec<Value>) -> Result<Vec<Value>> {
        self.count(1 + block.nodes.len())?;
        self.set(&block.arguments, arguments);
        for node in &block.nodes {
            graph.origin = Some(node.origin.clone());
            let results = (node.operator.lower)(graph, &Call { node, scope: self });
            let results = results.map_err(|error| error.within(&node.origin))?;
            node.results.iter().zip(&results).for_each(|(&slot, &value)| graph.name(&self.names[slot], value));
            self.set(&node.results, results);
        }
        self.get(block.yields.iter().copied())
    }
}
