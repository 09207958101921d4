//! Decides which values reach memory, and which of those may be held in 16 bits.

use corten_compile::{Uses, unreshaped};
use corten_ir::{Binary, DType, Expr, Graph, Op, PadMode, Result, Term, Value};

/// A chain of values computed inside their reader is no longer than this.
const DEEPEST: usize = 8;
/// Nor does it read more tensors than this, counting each time that it reads one.
const BROADEST: usize = 64;
/// A concatenation of more parts is written one part at a time.
pub const MOST_PARTS: usize = 8;

/// What a float tensor's values can be expected to be like.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Range {
    /// Inputs, constants, positions and sums, whose precision may matter.
    Exact,
    /// What follows from the results of layers.
    Activation,
    /// What follows from a constant beyond the range of `float16`, such as a mask.
    Huge,
}

pub struct Storage {
    ranges: Vec<Range>,
    is_stored: Vec<bool>,
    /// For a map that is a kernel's epilogue, the node that it finishes.
    hosts: Vec<Option<Value>>,
}

/// Whether a value is folded on the host. A large one that only repeats rows of a table is not worth its memory.
pub fn is_weights(graph: &Graph, value: Value) -> bool {
    let node = &graph[value];
    let repeats = || graph.count(value).as_fixed() > graph.count(node.inputs[0]).as_fixed().max(Some(1 << 18));
    node.is_constant && !matches!(node.op, Op::View(_)) && !(matches!(node.op, Op::Gather { .. }) && repeats())
}

/// Whether a kernel can compute any one element of this node where it needs it.
fn is_light(graph: &Graph, value: Value) -> bool {
    match graph[value].op {
        Op::Concat { .. } => graph[value].inputs.len() <= MOST_PARTS,
        Op::View(_) | Op::Map(_) | Op::Pad { .. } | Op::Gather { .. } | Op::Resize { .. } => true,
        _ => false,
    }
}

fn takes_epilogue(op: &Op) -> bool {
    matches!(op, Op::MatMul | Op::Conv { .. } | Op::Norm { .. } | Op::Pool { .. } | Op::Softmax)
}

fn is_huge(number: f64) -> bool {
    number.abs() > DType::F16.largest()
}

/// Bounds and thresholds never become part of a result.
fn has_huge_constant(expr: &Expr) -> bool {
    let is_bound = |term: Term| matches!(term, Term::Binary(op, ..) if op.is_comparison() || matches!(op, Binary::Min | Binary::Max));
    let mut operands = expr.terms().iter().filter(|(term, _)| !is_bound(*term)).flat_map(|(term, _)| term.operands());
    operands.any(|operand| expr.constant(operand).is_some_and(is_huge))
}

impl Storage {
    /// Ranges are only looked into if the backend `narrows` tensors. A kernel may touch so many `operands`.
    pub fn plan(graph: &Graph, uses: &Uses, narrows: bool, operands: usize) -> Result<Self> {
        let count = graph.values().len();
        let mut storage =
            Self { ranges: vec![Range::Exact; count], is_stored: vec![false; count], hosts: vec![None; count] };
        // For each value that is computed where it is read: how long that chain is, and how many tensors it reads.
        let (mut depths, mut breadths) = (vec![0; count], vec![1; count]);
        // A kernel may have such a chain before it and one after it, beside its own operands.
        let broadest = (operands.saturating_sub(4) / 2).min(BROADEST);
        for value in graph.values().filter(|&value| uses.is_needed(value) && !graph[value].is_constant) {
            let (node, at) = (&graph[value], value.index());
            if narrows && node.ty.dtype == DType::F32 {
                storage.ranges[at] = storage.find_range(graph, value)?;
            }
            if let Op::Map(_) = node.op {
                let hosts = node.inputs.iter().filter_map(|&input| {
                    let host = unreshaped(graph, input);
                    let is_alone = sole_reader(graph, uses, host) == Some(value);
                    (is_alone && takes_epilogue(&graph[host].op) && !graph[host].is_constant).then_some(host)
                });
                storage.hosts[at] = hosts.max();
            }
            depths[at] = 1 + node.inputs.iter().map(|input| depths[input.index()]).max().unwrap_or(0);
            let breadth = |breadths: &[usize]| node.inputs.iter().map(|input| breadths[input.index()]).sum::<usize>();
            if is_light(graph, value) && node.inputs.len() > 1 && breadth(&breadths) > broadest {
                for &input in node.inputs.iter().filter(|input| breadths[input.index()] > 1).collect::<Vec<_>>() {
                    (storage.is_stored[graph.viewed(input).0.index()], breadths[input.index()]) = (true, 1);
                }
            }
            breadths[at] = breadth(&breadths).max(1);
            storage.is_stored[at] = match node.op {
                Op::Input(_) | Op::Sizes(_) | Op::Iota | Op::View(_) => false,
                _ if !is_light(graph, value) || storage.hosts[at].is_some() || depths[at] > DEEPEST => true,
                _ => sole_reader(graph, uses, value).is_none() && !is_mask(graph, uses, value),
            };
            if storage.is_stored[at] {
                (depths[at], breadths[at]) = (0, 1);
            }
            storage.hosts[at].into_iter().for_each(|host| storage.is_stored[host.index()] = false);
        }
        Ok(storage)
    }

    fn find_range(&self, graph: &Graph, value: Value) -> Result<Range> {
        let node = &graph[value];
        let of_input = |&input: &Value| {
            let root = graph.viewed(input).0;
            let is_mixed_in = matches!(node.op, Op::Map(_) | Op::Concat { .. }) && graph.dtype(root) == DType::F32;
            let holds_huge = || graph.fold(root)?.values::<f32>().map(|all| all.iter().any(|&x| is_huge(x.into())));
            Ok(if is_mixed_in && is_weights(graph, root) && holds_huge()? { Range::Huge } else { self.range(input) })
        };
        let widest =
            node.inputs.iter().map(of_input).collect::<Result<Vec<_>>>()?.into_iter().max().unwrap_or(Range::Exact);
        Ok(match &node.op {
            Op::Norm { .. } | Op::Softmax | Op::Attention { .. } => Range::Activation,
            Op::Map(expr) if has_huge_constant(expr) => Range::Huge,
            Op::Pad { mode: PadMode::Constant(fill), .. } if is_huge(fill.float()) => Range::Huge,
            _ if widest == Range::Huge => widest,
            // Of depth one, it is an outer product, as of positions and frequencies.
            Op::MatMul if graph.shape(node.inputs[0]).last().is_some_and(|depth| depth.is(1)) => widest,
            Op::MatMul | Op::Conv { .. } => Range::Activation,
            Op::Reduce { .. } | Op::Accumulate { .. } | Op::Pool { reduction: corten_ir::Reduction::Sum, .. } => {
                Range::Exact
            }
            _ => widest,
        })
    }

    pub fn range(&self, value: Value) -> Range {
        self.ranges[value.index()]
    }

    /// Whether a value is written to memory even if no reader insists.
    pub fn is_stored(&self, value: Value) -> bool {
        self.is_stored[value.index()]
    }

    /// The node whose kernel writes `value`.
    pub fn host(&self, value: Value) -> Value {
        self.hosts[value.index()].unwrap_or(value)
    }
}

/// The one node that reads `value`, perhaps through views, if it needs no element more than once.
pub fn sole_reader(graph: &Graph, uses: &Uses, value: Value) -> Option<Value> {
    let user = uses.only_user(value)?;
    match &graph[user].op {
        Op::View(layout) => sole_reader(graph, uses, user).filter(|_| !layout.is_broadcast()),
        _ => Some(user),
    }
}

/// A choice between constants, which is cheaper to make again than to load.
fn is_mask(graph: &Graph, uses: &Uses, value: Value) -> bool {
    let node = &graph[value];
    matches!(&node.op, Op::Map(expr) if expr.terms().len() <= 4)
        && matches!(node.inputs[..], [condition] if graph.dtype(condition) == DType::Bool)
        && node.ty.dtype.is_float()
        && !uses.is_result(value)
}
