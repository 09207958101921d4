//! Accounts for a program's steps: which nodes each computes, and how much arithmetic and traffic that is.

use std::sync::Arc;

use corten_ir::{DType, Dim, Graph, Op, Value};

/// What one step does, for any sizes of its plan.
#[derive(Clone, Debug, Default)]
pub struct Work {
    sources: Vec<Arc<str>>,
    /// The primitive that costs most, and the type of its first operand.
    heart: Option<(&'static str, DType)>,
    /// Pairs of factors, whose products might overflow a `Dim`.
    flops: Vec<[Dim; 2]>,
    reads: Vec<Traffic>,
    writes: Vec<Traffic>,
    weight_bytes: Vec<Dim>,
}

/// So many bytes, of a value if they belong to one.
type Traffic = (Option<Value>, Dim);

/// A step's [`Work`] in one call.
#[derive(Clone, Debug, Default)]
pub struct Cost {
    /// The model's own operators that it computes.
    pub sources: Vec<Arc<str>>,
    /// The primitive that costs most, and the type of its first operand.
    pub heart: Option<(&'static str, DType)>,
    /// By the textbook's count, in which a multiply-add is two. A kernel such as Winograd's does fewer.
    pub flops: f64,
    /// Each element that it reads or writes counts once.
    pub activation_bytes: f64,
    pub weight_bytes: f64,
}

impl Work {
    /// Moving so many bytes, for the sake of the operator called `source`.
    pub fn copy(bytes: Dim, source: Option<Arc<str>>) -> Self {
        let traffic = vec![(None, bytes)];
        Self { sources: Vec::from_iter(source), reads: traffic.clone(), writes: traffic, ..Self::default() }
    }

    /// For a kernel that holds its weights in another form than the graph does.
    pub fn with_weight_bytes(self, bytes: usize) -> Self {
        Self { weight_bytes: vec![bytes.into()], ..self }
    }

    /// The same, done this many times.
    pub fn repeat(&mut self, times: &Dim) {
        let traffic = self.reads.iter_mut().chain(&mut self.writes).map(|(_, bytes)| bytes);
        let amounts = self.flops.iter_mut().map(|[_, each]| each).chain(traffic).chain(&mut self.weight_bytes);
        amounts.for_each(|amount| *amount = &*amount * times);
    }

    /// Two steps made one, so that what passes between them never reaches memory.
    pub fn then(mut self, mut next: Self) -> Self {
        next.reads.retain(|(read, _)| self.writes.iter().all(|(written, _)| written != read));
        next.sources.retain(|source| !self.sources.contains(source));
        self.sources.append(&mut next.sources);
        self.flops.append(&mut next.flops);
        self.reads.append(&mut next.reads);
        self.weight_bytes.append(&mut next.weight_bytes);
        Self { writes: next.writes, heart: self.heart.or(next.heart), ..self }
    }

    pub fn evaluate(&self, symbols: &[i64]) -> Cost {
        let size = |dim: &Dim| dim.evaluate(symbols) as f64;
        let total = |sizes: &mut dyn Iterator<Item = f64>| sizes.fold(0.0, |sum, size| sum + size);
        Cost {
            sources: self.sources.clone(),
            heart: self.heart,
            flops: total(&mut self.flops.iter().map(|[count, each]| size(count) * size(each))),
            activation_bytes: total(&mut self.reads.iter().chain(&self.writes).map(|(_, bytes)| size(bytes))),
            weight_bytes: total(&mut self.weight_bytes.iter().map(size)),
        }
    }
}

/// Tells a backend the [`Work`] of each step, from no more than the values that the step stores.
///
/// Steps come after those that they read, so whatever a step's results need and no earlier step has computed must have
/// been fused into it.
pub struct Tally<'a> {
    graph: &'a Graph,
    is_counted: Vec<bool>,
    stored: Vec<Value>,
    narrow: Option<DType>,
}

impl<'a> Tally<'a> {
    /// `narrow` is the type in which the backend holds `float32` tensors, if it is another.
    pub fn new(graph: &'a Graph, narrow: Option<DType>) -> Self {
        Self { graph, is_counted: vec![false; graph.values().len()], stored: Vec::new(), narrow }
    }

    /// Notes that the coming step stores `value`.
    pub fn stores(&mut self, value: Value) {
        self.stored.push(value);
    }

    /// Notes that `value` is in memory without a step of its own, as a concatenation may be.
    pub fn skip(&mut self, value: Value) {
        self.is_counted[value.index()] = true;
    }

    /// The work of the coming step. If it stores no value, it is a partial result of `unfinished`.
    pub fn step(&mut self, unfinished: Option<Value>) -> Work {
        let (graph, mut work, mut members) = (self.graph, Work::default(), Vec::new());
        let mut stored = std::mem::take(&mut self.stored);
        stored.extend(unfinished.filter(|_| stored.is_empty()));
        work.writes.extend(stored.iter().map(|&value| (Some(value), self.bytes(value, graph.count(value)))));
        // Each value, and the one whose size bounds how much of it is needed.
        let mut pending = Vec::from_iter(stored.iter().map(|&value| (value, value)));
        let mut weights = Vec::new();
        while let Some((value, bound)) = pending.pop() {
            let (node, bound) = (&graph[value], self.smaller(value, bound));
            let is_own = stored.contains(&value) && !self.is_counted[value.index()];
            match node.op {
                _ if node.is_constant && !is_own => {
                    if !weights.contains(&value) {
                        weights.push(value);
                        work.weight_bytes.push(self.weight_bytes(value, bound));
                    }
                }
                _ if self.is_counted[value.index()] || matches!(node.op, Op::Input(_)) => {
                    if !members.contains(&value) && !work.reads.iter().any(|(read, _)| *read == Some(value)) {
                        work.reads.push((Some(value), self.bytes(value, graph.count(bound))));
                    }
                }
                Op::View(_) if !is_own => pending.push((node.inputs[0], bound)),
                _ => {
                    self.is_counted[value.index()] = true;
                    members.push(value);
                    let picks = matches!(node.op, Op::Gather { .. } | Op::View(_));
                    pending.extend(node.inputs.iter().map(|&input| (input, if picks { value } else { input })));
                }
            }
        }
        members.sort();
        work.flops.extend(members.iter().map(|&member| graph.operations(member)));
        let symbols = graph.call_symbols();
        let weight = |&(value, [count, each]): &(&Value, &[Dim; 2])| {
            let flops = count.evaluate(symbols).saturating_mul(each.evaluate(symbols));
            (!matches!(graph[*value].op, Op::Map(_) | Op::View(_)) && flops > 0, flops)
        };
        let heart = members.iter().zip(&work.flops).max_by_key(weight).map(|(&value, _)| &graph[value]);
        work.heart = heart.map(|node| (node.op.name(), node.inputs.first().map_or(node.ty.dtype, |&x| graph.dtype(x))));
        for origin in members.iter().chain(&stored).filter_map(|&value| graph[value].origin.as_ref()) {
            if !work.sources.contains(origin) {
                work.sources.push(origin.clone());
            }
        }
        work
    }

    fn smaller(&self, a: Value, b: Value) -> Value {
        let count = |value: Value| -> i64 {
            self.graph.shape(value).iter().map(|size| size.evaluate(self.graph.call_symbols())).product()
        };
        if a == b || count(a) <= count(b) { a } else { b }
    }

    fn bytes(&self, value: Value, count: Dim) -> Dim {
        let dtype = self.graph.dtype(value);
        count * self.narrow.filter(|_| dtype == DType::F32).unwrap_or(dtype).size()
    }

    /// Packed codes stay packed, and a repeated constant is held once.
    fn weight_bytes(&self, value: Value, bound: Value) -> Dim {
        let root = self.graph.viewed(value).0;
        match self.graph[root].op {
            Op::Unpack { .. } => self.graph[root].inputs.iter().map(|&part| self.weight_bytes(part, part)).sum(),
            _ => self.bytes(value, self.graph.count(self.smaller(root, bound))),
        }
    }
}
