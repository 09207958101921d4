//! Decides which values are stored. Each of the others is computed where it is read.

use corten_ir::{Binary, Graph, Op, Term, Value};

/// A cast, less a zero point, times a scale.
const LONGEST_WIDENING: usize = 3;
/// The most nodes in a row that one step computes. Spelling them recurses, here and in the compiler.
const DEEPEST: usize = 128;

/// How often each element of a value is wanted.
#[derive(Clone, Copy, PartialEq)]
enum Demand {
    Never,
    /// Once, by maps that all go over the elements together with this value.
    Once(Value),
    Often,
}

impl Demand {
    fn and(self, other: Self) -> Self {
        if self == Self::Never || self == other { other } else { Self::Often }
    }
}

/// For each node, whether it has a place in the buffer.
pub(crate) fn stored(graph: &Graph) -> Vec<bool> {
    let is_cheap = cheap(graph);
    let (mut demands, mut stored) = (vec![Demand::Never; is_cheap.len()], vec![false; is_cheap.len()]);
    // How many nodes lie between each and the farthest step that computes it.
    let mut depths = vec![0; is_cheap.len()];
    graph.outputs.iter().for_each(|output| stored[output.index()] = true);
    for value in graph.values().rev() {
        let (node, mut demand) = (&graph[value], demands[value.index()]);
        stored[value.index()] |= match node.op {
            Op::Input(_) => true,
            _ if demand == Demand::Never || is_cheap[value.index()] => false,
            // The first can fail, and the others work on whole rows.
            Op::Gather { .. } | Op::Softmax | Op::Norm { .. } => true,
            _ => demand == Demand::Often || depths[value.index()] >= DEEPEST,
        };
        if stored[value.index()] {
            (demand, depths[value.index()]) = (Demand::Once(value), 0);
        }
        let passed = match (&node.op, demand) {
            (_, Demand::Never) => continue,
            (Op::Map(_) | Op::Reinterpret, _) | (_, Demand::Often) => demand,
            (Op::View(layout), _) if !layout.is_broadcast() => Demand::Once(value),
            (Op::Concat { .. } | Op::Pad { .. } | Op::Reduce { .. } | Op::Softmax | Op::Norm { .. }, _) => {
                Demand::Once(value)
            }
            _ => Demand::Often,
        };
        for input in node.inputs.iter().filter(|_| !node.is_constant) {
            demands[input.index()] = demands[input.index()].and(passed);
            depths[input.index()] = depths[input.index()].max(depths[value.index()] + 1);
        }
    }
    stored
}

/// For each node, whether it is better computed again than stored: constants, views, and narrow numbers made wide.
fn cheap(graph: &Graph) -> Vec<bool> {
    // How many maps have passed since a widening cast.
    let mut widening: Vec<Option<usize>> = Vec::new();
    for value in graph.values() {
        let node = &graph[value];
        let varying = Vec::from_iter(node.inputs.iter().copied().filter(|&input| !graph[input].is_constant));
        widening.push(match (&node.op, &varying[..]) {
            (Op::View(_), &[x]) => widening[x.index()],
            (Op::Map(expr), &[x]) if expr.terms().len() <= 3 => match expr.term(expr.result()) {
                Term::Cast(_) if graph.dtype(x).size() < node.ty.dtype.size() => Some(1),
                Term::Binary(Binary::Add | Binary::Sub | Binary::Mul, ..) => {
                    widening[x.index()].filter(|&maps| maps < LONGEST_WIDENING).map(|maps| maps + 1)
                }
                _ => None,
            },
            _ => None,
        });
    }
    let is_cheap = |(value, widening): (Value, Option<usize>)| {
        widening.is_some() || graph[value].is_constant || matches!(graph[value].op, Op::View(_))
    };
    graph.values().zip(widening).map(is_cheap).collect()
}
