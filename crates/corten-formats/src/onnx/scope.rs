//! Lowers graphs node by node, and keeps what each name holds.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use corten_ir::{Graph, Result, Value, bail, ensure, error, limits};

use super::call::{Call, Item};
use super::model::{Block, Node, Slot};

/// A node may have any number of inputs, attribute values and tensors in sequences. So many count as one operator.
const ENTRIES_PER_OPERATOR: usize = 256;

/// The state of one lowering.
pub struct Scope {
    slots: RefCell<Vec<Item>>,
    names: Arc<[Box<str>]>,
    /// See [`Source::is_random`](corten_ir::Source::is_random).
    seed: Option<Value>,
    /// How many times the seed has been asked for.
    draws: Cell<usize>,
    /// The work so far, in entries. Loops are unrolled, so one that never ends must be stopped.
    work: Cell<usize>,
}

impl Scope {
    pub fn new(names: Arc<[Box<str>]>, seed: Option<Value>) -> Self {
        let (draws, work) = Default::default();
        Self { slots: RefCell::new(vec![Item::Absent; names.len()]), names, seed, draws, work }
    }

    /// Lowers a graph on `inputs`, and returns its outputs.
    pub fn run(&self, graph: &mut Graph, block: &Block, inputs: Vec<Item>) -> Result<Vec<Item>> {
        let (expected, given) = (block.inputs.len(), inputs.len());
        ensure!(expected == given, Model, "its subgraph takes {expected} inputs, but is given {given}");
        self.count(ENTRIES_PER_OPERATOR + block.inputs.len() + block.constants.len())?;
        block.inputs.iter().zip(inputs).for_each(|(&slot, item)| self.slots.borrow_mut()[slot] = item);
        for (slot, tensor) in &block.constants {
            // A loop's later rounds find them in place.
            if let absent @ Item::Absent = &mut self.slots.borrow_mut()[*slot] {
                *absent = graph.constant(tensor.clone()).into();
            }
        }
        let outer = graph.origin.take();
        for node in &block.nodes {
            graph.origin = Some(node.origin.clone());
            self.lower(graph, node).map_err(|error| error.within(&node.origin))?;
        }
        graph.origin = outer;
        self.count_reads(block.outputs.iter().copied())?;
        Ok(block.outputs.iter().map(|&slot| self.get(slot)).collect())
    }

    pub fn get(&self, slot: Slot) -> Item {
        self.slots.borrow()[slot].clone()
    }

    /// The call's seed, and a number that tells this use of it from the others.
    pub fn seed(&self) -> Result<(Value, usize)> {
        self.draws.update(|draws| draws + 1);
        Ok((self.seed.ok_or_else(|| error!(Model, "there is no seed"))?, self.draws.get()))
    }

    fn lower(&self, graph: &mut Graph, node: &Node) -> Result<()> {
        let listed: usize = node.attributes.iter().map(|(_, attribute)| 1 + attribute.count()).sum();
        self.count(ENTRIES_PER_OPERATOR + listed + node.inputs.len() + node.outputs.len())?;
        self.count_reads(node.inputs.iter().flatten().copied())?;
        let mut results = Call::lower(graph, node, self)?.into_iter();
        for (number, slot) in node.outputs.iter().enumerate() {
            match (slot, results.next()) {
                (Some(slot), Some(result)) => {
                    if let Item::Tensor(value) = result {
                        graph.name(&self.names[*slot], value);
                    }
                    self.slots.borrow_mut()[*slot] = result;
                }
                (Some(_), None) => bail!(Unsupported, "its output {number} is not supported"),
                (None, _) => {}
            }
        }
        Ok(())
    }

    fn count_reads(&self, read: impl Iterator<Item = Slot>) -> Result<()> {
        let slots = self.slots.borrow();
        self.count(read.map(|slot| slots[slot].tensors().len().max(1)).sum())
    }

    fn count(&self, entries: usize) -> Result<()> {
        self.work.update(|work| work.saturating_add(entries));
        corten_host::tick()?;
        limits::OPERATORS.check(self.work.get() / ENTRIES_PER_OPERATOR)
    }
}
