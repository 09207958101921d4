//! Computes constants by the reference loops, within a budget.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec;
use alloc::vec::Vec;

use crate::{DType, Fingerprint, Graph, Op, Result, Scalar, Tensor, Value, ensure, limits, reference};

/// Nodes that read and write at most this many elements fold as they are built. Larger ones wait for a backend,
/// which packs the result and drops it, so that no plan keeps a second copy of the weights.
const EAGER_ELEMENTS: i64 = 4096;

/// Weights of two bits grow sixteen times as they widen, and then pass through several steps.
const BYTES_PER_STORED_BYTE: u64 = 256;
/// However small its result, a node takes as long as this many bytes do. One that is folded again counts as no more.
const LEAST_BYTES: u64 = 256;
/// A product does this many multiply-adds in the time that a map takes for one element.
const PRODUCTS_PER_ELEMENT: u64 = 32;

/// What the graphs of one plan have folded, in bytes, and what their weights have added to the limit.
#[derive(Default)]
pub(crate) struct Ledger {
    spent: u64,
    earned: u64,
    /// The large nodes that have been counted. Rewrites look at a weight once for each of its uses.
    counted: BTreeSet<Fingerprint>,
}

impl Graph {
    /// Computes a [constant](crate::Node::is_constant) value. The result may point into the model's file.
    pub fn fold(&self, value: Value) -> Result<Tensor> {
        ensure!(self[value].is_constant, Unsupported, "a tensor that must be constant is computed at run time");
        let mut readers = self.sources_of(value);
        self.afford(readers.keys().copied())?;
        let mut known: BTreeMap<Value, Tensor> = BTreeMap::new();
        for next in Vec::from_iter(readers.keys().copied()) {
            let node = &self[next];
            let inputs: Vec<Tensor> = node.inputs.iter().map(|input| known[input].clone()).collect();
            known.insert(next, reference::evaluate(node, &inputs, &[])?);
            for &input in &node.inputs {
                if *readers.entry(input).and_modify(|count| *count -= 1).or_default() == 0 {
                    known.remove(&input);
                }
            }
        }
        for (&source, _) in readers.range(..value) {
            if let Op::Constant(tensor) = &self[source].op {
                tensor.release();
            }
        }
        Ok(known[&value].clone())
    }

    /// One element of a constant, by its row-major `position`, if a few steps find it. Maps and views are not folded.
    pub fn element(&self, value: Value, position: usize) -> Option<Scalar> {
        self.element_within(value, position, &mut 64)
    }

    fn element_within(&self, value: Value, position: usize, steps: &mut usize) -> Option<Scalar> {
        let node = Some(&self[value]).filter(|node| node.is_constant && position < self.count(value).value as usize)?;
        *steps = steps.checked_sub(1)?;
        match &node.op {
            Op::View(layout) => {
                self.element_within(node.inputs[0], layout.evaluate(&[]).position(position) as usize, steps)
            }
            Op::Map(expr) => {
                let inputs = node.inputs.iter().map(|&input| self.element_within(input, position, steps));
                let inputs: Vec<Scalar> = inputs.collect::<Option<_>>()?;
                Some(reference::evaluate_expr(expr, &mut Vec::new(), |number| inputs[number]))
            }
            _ => Some(self.fold(value).ok()?.get(position)),
        }
    }

    /// Counts the folding of `value` against [`limits::FOLDED_BYTES`], for a backend that does it by other means.
    ///
    /// Each large weight raises the limit in proportion to its size, so only a small file can reach it.
    pub fn afford_folding(&self, value: Value) -> Result<()> {
        self.afford(self.sources_of(value).into_keys())
    }

    /// A constant that an importer works out itself, element by element.
    pub fn table(&mut self, dtype: DType, shape: &[usize], element: impl FnMut(usize) -> Scalar) -> Result<Value> {
        self.spend(Tensor::byte_len(dtype, shape)? as u64, 0)?;
        Ok(self.constant(Tensor::from_fn(dtype, shape, element)?))
    }

    pub(super) fn fold_if_small(&mut self, value: Value) -> Result<Option<Value>> {
        let small = |value| self.count(value).as_fixed().is_some_and(|count| count <= EAGER_ELEMENTS);
        let at_hand = |&input: &Value| {
            small(input) && matches!(&self[self.root(input)].op, Op::Constant(tensor) if tensor.is_small())
        };
        let node = &self[value];
        // Quantised weights stay in their bytes, for an integer kernel to find.
        let is_weights = |&input: &Value| self.dtype(input).is_byte() && self.rank(self.root(input)) > 1;
        if !(node.is_constant && small(value) && node.inputs.iter().all(at_hand)) || node.inputs.iter().any(is_weights)
        {
            return Ok(None);
        }
        let (tensor, ty) = (self.fold(value)?, node.ty.clone());
        Ok(Some(self.intern(Op::Constant(tensor), &[], ty)))
    }

    /// `value` and all that it needs, with how often each is read on the way.
    fn sources_of(&self, value: Value) -> BTreeMap<Value, usize> {
        let (mut readers, mut pending) = (BTreeMap::new(), vec![value]);
        while let Some(next) = pending.pop() {
            if *readers.entry(next).and_modify(|count| *count += 1).or_insert(1) == 1 {
                pending.extend(&self[next].inputs);
            }
        }
        readers
    }

    fn afford(&self, members: impl Iterator<Item = Value>) -> Result<()> {
        let (mut spent, mut earned, mut large) = (0u64, 0u64, Vec::new());
        for member in members {
            let node = &self[member];
            let (total, bytes) = match &node.op {
                Op::Constant(tensor) if tensor.is_small() => continue,
                Op::Constant(tensor) => {
                    (&mut earned, (tensor.len() * tensor.dtype().size()) as u64 * BYTES_PER_STORED_BYTE)
                }
                _ => (&mut spent, self.folding_cost(member)),
            };
            let is_fresh = bytes > LEAST_BYTES && !self.ledger.borrow().counted.contains(&node.fingerprint);
            *total = total.saturating_add(if is_fresh { bytes } else { LEAST_BYTES });
            large.extend(is_fresh.then_some(node.fingerprint));
        }
        self.spend(spent, earned)?;
        self.ledger.borrow_mut().counted.extend(large);
        Ok(())
    }

    /// The bytes of a node's result, or those that a map would write in the same time.
    fn folding_cost(&self, value: Value) -> u64 {
        let (node, count) = (&self[value], self.count(value).value as u64);
        let steps = self.operations(value).map(|factor| factor.value as u64);
        let elements = count.max(steps[0].saturating_mul(steps[1]) / (2 * PRODUCTS_PER_ELEMENT));
        elements.saturating_mul(node.ty.dtype.size().max(4) as u64)
    }

    fn spend(&self, spent: u64, earned: u64) -> Result<()> {
        let ledger = &mut *self.ledger.borrow_mut();
        let (spent, earned) = (ledger.spent.saturating_add(spent), ledger.earned.saturating_add(earned));
        limits::FOLDED_BYTES.check(spent.saturating_sub(earned))?;
        (ledger.spent, ledger.earned) = (spent, earned);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_element_is_what_folding_gives() {
        let mut graph = Graph::default();
        let row = graph.iota(100).unwrap();
        let column = graph.unsqueeze(row, 1).unwrap();
        let table = graph.compute(row * 3 - column * column).and_then(|table| graph.move_axis(table, 0, 1)).unwrap();
        let whole = graph.fold(table).unwrap();
        assert!((0..10_000).step_by(37).all(|position| graph.element(table, position) == Some(whole.get(position))));
        assert_eq!(graph.element(table, 10_000), None);
    }

    #[test]
    fn a_constant_counts_once_however_often_it_is_folded() {
        let mut graph = Graph::default();
        let [first, second] = [0, 1].map(|extra| graph.iota(limits::FOLDED_BYTES.most as i64 / 12 + extra).unwrap());
        (0..100).for_each(|_| graph.afford_folding(first).unwrap());
        (0..2).for_each(|_| assert!(graph.afford_folding(second).is_err()));
    }
}
