//! Einstein summation as matrix products, from left to right.

use std::collections::BTreeMap;

use corten_ir::{Dim, Graph, Layout, Reduction, Result, Value, bail, ensure, limits};

/// A letter, or a position in an ellipsis counted from its end.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    Broadcast(isize),
    Letter(u8),
}

struct Operand {
    value: Value,
    labels: Vec<Label>,
}

pub fn einsum(graph: &mut Graph, equation: &str, inputs: &[Value]) -> Result<Value> {
    let equation: String = equation.split_whitespace().collect();
    let (terms, result) = equation.split_once("->").map_or((&equation[..], None), |(left, right)| (left, Some(right)));
    ensure!(terms.split(',').count() == inputs.len(), Model, "{equation:?} does not have {} inputs", inputs.len());
    let mut operands = Vec::new();
    for (term, &value) in terms.split(',').zip(inputs) {
        let letters = term.bytes().filter(u8::is_ascii_alphabetic).count();
        let labels = labels(term, graph.rank(value).saturating_sub(letters))?;
        ensure!(labels.len() == graph.rank(value), Model, "{term:?} does not fit shape {:?}", graph.shape(value));
        operands.push(Operand { value, labels });
    }
    let mut all: Vec<Label> = operands.iter().flat_map(|operand| operand.labels.clone()).collect();
    all.sort_unstable();
    let groups = all.chunk_by(Label::eq);
    let wanted = match result {
        Some(term) => labels(term, groups.filter(|group| matches!(group[0], Label::Broadcast(_))).count())?,
        None => groups.filter(|group| matches!(group, [_] | [Label::Broadcast(_), ..])).map(|group| group[0]).collect(),
    };

    let mut total = Operand { value: graph.scalar(graph.dtype(inputs[0]), 1i64)?, labels: Vec::new() };
    let uses =
        operands.iter().enumerate().flat_map(|(number, own)| own.labels.iter().map(move |&label| (label, number)));
    let last_uses: BTreeMap<Label, usize> = uses.collect();
    for (number, operand) in operands.iter().enumerate() {
        let later = last_uses.iter().filter(|&(_, &last)| last > number).map(|(label, _)| label);
        let kept: Vec<Label> = later.chain(&wanted).copied().collect();
        let operand = operand.keeping(graph, &[&kept[..], &total.labels].concat())?;
        total = total.times(graph, &operand, &kept)?;
    }
    ensure!(total.labels.len() == wanted.len(), Model, "the result of {equation:?} has an unknown or repeated letter");
    total.ordered(graph, &wanted)
}

fn labels(term: &str, broadcast_rank: usize) -> Result<Vec<Label>> {
    let (before, after, rank) = term.split_once("...").map_or((term, "", 0), |(a, b)| (a, b, broadcast_rank));
    ensure!(before.bytes().chain(after.bytes()).all(|c| c.is_ascii_alphabetic()), Model, "{term:?} is not a term");
    limits::RANK.check(before.len() + rank + after.len())?;
    let ellipsis = (-(rank as isize)..0).map(Label::Broadcast);
    Ok(before.bytes().map(Label::Letter).chain(ellipsis).chain(after.bytes().map(Label::Letter)).collect())
}

impl Operand {
    /// Takes diagonals where a label repeats, and sums over the labels that are not `kept`.
    fn keeping(&self, graph: &mut Graph, kept: &[Label]) -> Result<Self> {
        let dense = Layout::dense(graph.shape(self.value));
        let (mut labels, mut shape, mut strides): (Vec<Label>, Vec<Dim>, Vec<Dim>) = Default::default();
        for ((&label, size), stride) in self.labels.iter().zip(dense.shape).zip(dense.strides) {
            match labels.iter().position(|&known| known == label) {
                Some(axis) if graph.guards.equal(&shape[axis], &size) => strides[axis] = &strides[axis] + stride,
                Some(axis) => bail!(Model, "a diagonal's axes have the sizes {:?} and {size:?}", shape[axis]),
                None => {
                    labels.push(label);
                    shape.push(size);
                    strides.push(stride);
                }
            }
        }
        let diagonal = graph.view(self.value, Layout::new(shape, strides, Dim::ZERO))?;
        let summed = Vec::from_iter((0..labels.len()).filter(|&axis| !kept.contains(&labels[axis])));
        let sums = graph.reduce(Reduction::Sum, diagonal, &summed)?;
        labels.retain(|label| kept.contains(label));
        Ok(Self { value: graph.squeeze(sums, &summed)?, labels })
    }

    fn ordered(&self, graph: &mut Graph, order: &[Label]) -> Result<Value> {
        let axes = order.iter().filter_map(|label| self.labels.iter().position(|own| own == label));
        graph.transpose(self.value, &Vec::from_iter(axes))
    }

    /// The product, summed over the shared labels that are not `kept`.
    fn times(&self, graph: &mut Graph, other: &Self, kept: &[Label]) -> Result<Self> {
        let (shared, rows): (Vec<Label>, Vec<Label>) =
            self.labels.iter().partition(|label| other.labels.contains(label));
        let (batch, summed): (Vec<Label>, Vec<Label>) = shared.iter().partition(|label| kept.contains(label));
        let columns = Vec::from_iter(other.labels.iter().copied().filter(|label| !shared.contains(label)));
        let a = self.ordered(graph, &[&batch[..], &rows, &summed].concat())?;
        let b = other.ordered(graph, &[&batch[..], &summed, &columns].concat())?;

        let (left, right) = (graph.shape(a).to_vec(), graph.shape(b).to_vec());
        let ((a_batch, a_rest), (b_batch, b_rest)) = (left.split_at(batch.len()), right.split_at(batch.len()));
        let ((height, a_depth), (b_depth, width)) = (a_rest.split_at(rows.len()), b_rest.split_at(summed.len()));
        let (outer, depth) = (graph.broadcast_shape(a_batch, b_batch)?, graph.broadcast_shape(a_depth, b_depth)?);
        let mut matrices = |x: Value, batch: &[Dim], rows: &[Dim], columns: &[Dim]| {
            let full = graph.broadcast(x, &[batch, rows, columns].concat())?;
            graph.reshape(full, &[batch, &[rows.iter().product(), columns.iter().product()]].concat())
        };
        let (a, b) = (matrices(a, a_batch, height, &depth)?, matrices(b, b_batch, &depth, width)?);
        let product = if summed.is_empty() { graph.compute(a * b)? } else { graph.matmul(a, b)? };
        let value = graph.reshape(product, &[&outer[..], height, width].concat())?;
        Ok(Self { value, labels: [batch, rows, columns].concat() })
    }
}
