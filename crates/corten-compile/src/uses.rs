//! Who reads each value.

use corten_ir::{Graph, Op, Value};

/// The users of every value that a graph's results need.
pub struct Uses {
    users: Vec<Vec<Value>>,
    is_result: Vec<bool>,
}

impl Uses {
    pub fn of(graph: &Graph) -> Self {
        let needed = graph.needed_by(graph.results());
        let mut uses = Self { users: vec![Vec::new(); needed.len()], is_result: vec![false; needed.len()] };
        graph.results().for_each(|result| uses.is_result[result.index()] = true);
        for value in graph.values().filter(|value| needed[value.index()]) {
            graph[value].inputs.iter().for_each(|input| uses.users[input.index()].push(value));
        }
        uses
    }

    /// The nodes that read `value`, once for each time they do.
    pub fn users(&self, value: Value) -> &[Value] {
        &self.users[value.index()]
    }

    /// Whether the caller sees `value`, so that it must be stored.
    pub fn is_result(&self, value: Value) -> bool {
        self.is_result[value.index()]
    }

    pub fn is_needed(&self, value: Value) -> bool {
        self.is_result(value) || !self.users(value).is_empty()
    }

    /// The node that reads `value`, if nothing else does and it does so once.
    pub fn only_user(&self, value: Value) -> Option<Value> {
        match self.users(value) {
            &[user] if !self.is_result(value) => Some(user),
            _ => None,
        }
    }

    /// The map that alone reads `value`, which a kernel can therefore apply before it stores anything.
    pub fn epilogue(&self, graph: &Graph, value: Value) -> Option<Value> {
        self.only_user(value).filter(|&user| matches!(graph[user].op, Op::Map(_)))
    }
}
