//! Joins neighbouring maps into one, so that their intermediate values never reach memory.

use std::collections::HashMap;

use corten_ir::{Expr, Graph, Op, Result, Term, Value};

use super::quantized::is_code;
use super::rebuild;
use super::simplify::simplify;
use crate::Uses;

/// Bounds on a fused map, which keep its values in registers and its operands in a small table.
const MOST_TERMS: usize = 64;
const MOST_INPUTS: usize = 12;

pub(super) fn fuse_maps(graph: &Graph) -> Result<Graph> {
    let ends = group(graph);
    rebuild(graph, |new, old, moved| match ends.get(&old) {
        Some(&end) if end != old => Ok(None),
        Some(_) => {
            let mut fusion = Fusion { graph, ends: &ends, end: old, inputs: Vec::new(), terms: HashMap::new() };
            let mut expr = Expr::default();
            let result = fusion.term_for(&mut expr, old);
            let inputs: Vec<Value> = fusion.inputs.into_iter().map(moved).collect();
            new.map(&simplify(&expr.ending_at(result)), &inputs, graph.shape(old)).map(Some)
        }
        None => {
            let inputs: Vec<Value> = graph[old].inputs.iter().map(|&input| moved(input)).collect();
            new.add_from(graph, old, &inputs).map(Some)
        }
    })
}

/// For each map, the last map of its group. A map joins a group that holds all of its users.
fn group(graph: &Graph) -> HashMap<Value, Value> {
    let uses = Uses::of(graph);
    let maps: Vec<(Value, &Expr)> =
        (graph.values().filter(|&value| uses.is_needed(value) && !graph[value].is_constant))
            .filter_map(|value| if let Op::Map(expr) = &graph[value].op { Some((value, expr)) } else { None })
            .collect();

    // The latest kernel that each map could be the epilogue of. Maps that follow different kernels stay apart.
    let mut hosts: HashMap<Value, Option<Value>> = HashMap::new();
    for &(map, _) in &maps {
        let host = |input: &Value| match graph[*input].op {
            _ if is_code(graph.dtype(*input)) => None,
            Op::MatMul | Op::IntegerProduct(_) | Op::Conv { .. } | Op::Norm { .. } => Some(*input),
            _ => hosts.get(input).copied().flatten(),
        };
        hosts.insert(map, graph[map].inputs.iter().filter_map(host).max());
    }

    let mut ends: HashMap<Value, Value> = HashMap::new();
    let mut sizes: HashMap<Value, (usize, usize)> = HashMap::new();
    for &(map, expr) in maps.iter().rev() {
        let mut user_ends = uses.users(map).iter().map(|user| ends.get(user).copied());
        // A quantised tensor is cheap to store, and the maps on either side of it have kernels of their own.
        let is_stored = uses.is_result(map) || graph.dtype(map).is_byte();
        let shared = user_ends.next().flatten().filter(|&end| !is_stored && user_ends.all(|other| other == Some(end)));
        let (terms, inputs) = (expr.terms().len() - graph[map].inputs.len(), graph[map].inputs.len());
        let fits = |end: &Value| sizes[end].0 + terms <= MOST_TERMS && sizes[end].1 + inputs - 1 <= MOST_INPUTS;
        let end = shared.filter(|end| fits(end) && (hosts[&map].is_none() || hosts[&map] == hosts[end])).unwrap_or(map);
        let size = sizes.entry(end).or_insert((0, 1));
        *size = (size.0 + terms, size.1 + inputs - 1);
        ends.insert(map, end);
    }
    ends
}

/// The expression of one group, as it is put together.
struct Fusion<'a> {
    graph: &'a Graph,
    ends: &'a HashMap<Value, Value>,
    end: Value,
    inputs: Vec<Value>,
    terms: HashMap<Value, usize>,
}

impl Fusion<'_> {
    fn term_for(&mut self, expr: &mut Expr, value: Value) -> usize {
        if let Some(&term) = self.terms.get(&value) {
            return term;
        }
        let node = &self.graph[value];
        let term = match &node.op {
            Op::Map(body) if self.ends.get(&value) == Some(&self.end) => {
                expr.inline(body, |expr, number, _| self.term_for(expr, node.inputs[number]))
            }
            _ => {
                self.inputs.push(value);
                expr.push(Term::Input(self.inputs.len() - 1), node.ty.dtype)
            }
        };
        self.terms.insert(value, term);
        term
    }
}
