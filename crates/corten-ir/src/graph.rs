//! The graph: nodes in an order in which they can run.

use alloc::collections::BTreeMap;
use alloc::rc::Rc;
use alloc::sync::Arc;
use alloc::vec;
use alloc::vec::Vec;
use core::cell::RefCell;
use core::hash::{Hash, Hasher};
use core::{fmt, ops};

use serde::{Deserialize, Serialize};

use crate::build::Ledger;
use crate::{DType, Dim, Fingerprint, Guards, Layout, Op, Result, Tensor};

/// A node, and the tensor that it computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Value(usize);

impl Value {
    /// The node's position in its graph. Inputs come before their users.
    pub fn index(self) -> usize {
        self.0
    }
}

#[derive(Clone, Debug, Hash, Serialize, Deserialize)]
pub struct Type {
    pub dtype: DType,
    pub shape: Vec<Dim>,
}

impl Type {
    pub fn new(dtype: DType, shape: Vec<Dim>) -> Self {
        Self { dtype, shape }
    }
}

#[derive(Clone, Debug)]
pub struct Node {
    pub op: Op,
    pub inputs: Vec<Value>,
    pub ty: Type,
    /// The result is the same in every call. Large ones stay unfolded until [`Graph::fold`] asks for them.
    pub is_constant: bool,
    pub fingerprint: Fingerprint,
    /// The model's own name for the operator that this came from.
    pub origin: Option<Arc<str>>,
}

/// Computes a value for the call being lowered, when a size depends on it.
pub type Oracle = Rc<dyn Fn(&Graph, Value) -> Result<Tensor>>;

/// An integer tensor whose elements become the symbols from `first_symbol` on. A plan pauses to read it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Read {
    pub value: Value,
    pub first_symbol: usize,
}

#[derive(Clone, Default)]
pub struct Graph {
    nodes: Vec<Node>,
    by_fingerprint: BTreeMap<Fingerprint, Value>,
    pub outputs: Vec<Value>,
    pub reads: Vec<Read>,
    pub guards: Guards,
    /// Given to the nodes that are added next.
    pub origin: Option<Arc<str>>,
    /// If it is `Some`, an importer lists here each tensor that an operator computes, under the file's name for it.
    pub names: Option<Vec<(Arc<str>, Value)>>,
    /// Asks an importer for the format's own integer arithmetic to the last bit, however slow. Otherwise quantised
    /// operators are written in `float32`, and may round to the neighbouring step.
    pub is_bit_exact: bool,
    /// Every symbol's value in the call being lowered. An unrolled loop has thousands, and as many siblings.
    pub(crate) symbols: Rc<Vec<i64>>,
    pub oracle: Option<Oracle>,
    /// For each value that [`Self::read_sizes`] has read, its first symbol.
    pub(crate) first_symbols: BTreeMap<Value, usize>,
    /// How many nodes have been asked for.
    pub(crate) steps: u64,
    pub(crate) ledger: Rc<RefCell<Ledger>>,
}

impl Graph {
    /// An empty graph for a call whose inputs have these sizes.
    pub fn new(symbols: Vec<i64>, oracle: Option<Oracle>) -> Self {
        Self { symbols: symbols.into(), oracle, ..Self::default() }
    }

    /// An empty graph for the same call, which adds to the same guards and folds within the same budget.
    pub fn sibling(&self) -> Self {
        let (symbols, guards, ledger) = (self.symbols.clone(), self.guards.clone(), self.ledger.clone());
        Self { symbols, guards, ledger, ..Self::default() }
    }

    /// Every symbol's value in the call being lowered: for running that call, and for choices that change no
    /// result at any size.
    pub fn call_symbols(&self) -> &[i64] {
        &self.symbols
    }

    /// Adds to [`names`](Self::names), if they are wanted.
    pub fn name(&mut self, name: impl fmt::Display, value: Value) {
        if let Some(names) = &mut self.names {
            names.push((alloc::format!("{name}").into(), value));
        }
    }

    /// How many leading symbols the nodes depend on.
    pub fn symbols_needed(&self) -> usize {
        let most = |dims: &[Dim]| dims.iter().filter_map(|dim| Some(dim.formula.as_ref()?.symbols_needed())).max();
        let needs = self.nodes.iter().map(|Node { op, ty, .. }| match op {
            Op::Sizes(sizes) => most(sizes),
            Op::View(layout) => {
                most(&[&layout.shape[..], &layout.strides, core::slice::from_ref(&layout.offset)].concat())
            }
            _ if op.is_fixed() || matches!(op, Op::Input(_)) => most(&ty.shape),
            _ => Some(self.symbols.len()),
        });
        needs.flatten().max().unwrap_or(0)
    }

    pub fn values(&self) -> impl DoubleEndedIterator<Item = Value> + ExactSizeIterator + use<> {
        (0..self.nodes.len()).map(Value)
    }

    pub fn dtype(&self, value: Value) -> DType {
        self[value].ty.dtype
    }

    pub fn shape(&self, value: Value) -> &[Dim] {
        &self[value].ty.shape
    }

    pub fn rank(&self, value: Value) -> usize {
        self.shape(value).len()
    }

    /// The number of elements.
    pub fn count(&self, value: Value) -> Dim {
        self.shape(value).iter().product()
    }

    pub fn is_empty(&self, value: Value) -> bool {
        self.shape(value).iter().any(|size| size.is(0))
    }

    /// The shape, if it is the same in every call.
    pub fn fixed_shape(&self, value: Value) -> Option<Vec<usize>> {
        self.shape(value).iter().map(|size| Some(size.as_fixed()? as usize)).collect()
    }

    /// The tensor that `value` views and the layout that it reads; or `value` itself, dense.
    pub fn viewed(&self, value: Value) -> (Value, Layout) {
        match &self[value].op {
            Op::View(layout) => (self[value].inputs[0], layout.clone()),
            _ => (value, Layout::dense(self.shape(value))),
        }
    }

    /// The tensor that `value` views, or `value` itself.
    pub fn root(&self, value: Value) -> Value {
        if let Op::View(_) = self[value].op { self[value].inputs[0] } else { value }
    }

    /// The values that must be computed: outputs, and what sizes are read from.
    pub fn results(&self) -> impl Iterator<Item = Value> {
        self.outputs.iter().copied().chain(self.reads.iter().map(|read| read.value))
    }

    /// For each node, whether one of `roots` needs it.
    pub fn needed_by(&self, roots: impl IntoIterator<Item = Value>) -> Vec<bool> {
        let mut needed = vec![false; self.nodes.len()];
        let mut pending: Vec<Value> = roots.into_iter().collect();
        while let Some(value) = pending.pop() {
            if !core::mem::replace(&mut needed[value.0], true) {
                pending.extend(&self[value].inputs);
            }
        }
        needed
    }

    /// Appends a node exactly as given, or finds the equal one.
    pub(crate) fn intern(&mut self, op: Op, inputs: &[Value], ty: Type) -> Value {
        let fingerprint = Fingerprint::of(&(&op, &ty, Sources(self, inputs)));
        self.intern_as(fingerprint, op, inputs, ty)
    }

    pub(crate) fn intern_as(&mut self, fingerprint: Fingerprint, op: Op, inputs: &[Value], ty: Type) -> Value {
        let is_constant = op.is_fixed()
            && ty.shape.iter().all(|size| size.as_fixed().is_some())
            && inputs.iter().all(|&input| self[input].is_constant);
        *self.by_fingerprint.entry(fingerprint).or_insert_with(|| {
            let origin = self.origin.clone();
            self.nodes.push(Node { op, inputs: inputs.to_vec(), ty, is_constant, fingerprint, origin });
            Value(self.nodes.len() - 1)
        })
    }
}

/// Hashes as the fingerprints of some nodes.
struct Sources<'a>(&'a Graph, &'a [Value]);

impl Hash for Sources<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.1.iter().for_each(|&input| self.0[input].fingerprint.hash(state));
    }
}

impl ops::Index<Value> for Graph {
    type Output = Node;

    fn index(&self, value: Value) -> &Node {
        &self.nodes[value.0]
    }
}

/// One line per node that the results need.
impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let needed = self.needed_by(self.results());
        for (index, Node { op, inputs, ty, .. }) in self.nodes.iter().enumerate().filter(|&(index, _)| needed[index]) {
            let inputs: Vec<usize> = inputs.iter().map(|input| input.0).collect();
            writeln!(f, "{index}: {} {:?} = {inputs:?} {op:?}", ty.dtype, ty.shape)?;
        }
        writeln!(f, "outputs: {:?}", self.outputs)
    }
}
