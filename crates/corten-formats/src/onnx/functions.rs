//! A model's local functions, and how large it is once they are inlined.

use std::collections::HashMap;

use corten_ir::{Result, limits};
use prost::Message;

use super::proto::{self, domain};

/// The domain, the name and the overload.
type Key<'a> = (&'a str, &'a str, &'a str);

fn called_by(node: &proto::Node) -> Key<'_> {
    (domain(&node.domain), &node.op_type, &node.overload)
}

pub struct Functions<'a>(HashMap<Key<'a>, &'a proto::Function>);

impl<'a> Functions<'a> {
    /// Fails, before anything is inlined, if `graph` would be past a limit.
    pub fn of(model: &'a proto::Model, graph: &'a proto::Graph) -> Result<Self> {
        let entry = |own: &'a proto::Function| ((domain(&own.domain), &*own.name, &*own.overload), own);
        let functions = Self(model.functions.iter().map(entry).collect());
        let size = Survey { functions: &functions, known: HashMap::new() }.nodes(&graph.node, 0)?;
        let stored: usize = model.functions.iter().map(Message::encoded_len).sum();
        limits::OPERATORS.check(size.operators)?;
        limits::INLINED_BYTES.check(size.bytes.saturating_sub(stored))?;
        Ok(functions)
    }

    pub fn called_by(&self, node: &'a proto::Node) -> Option<&'a proto::Function> {
        self.0.get(&called_by(node)).copied()
    }
}

#[derive(Clone, Copy, Default)]
struct Size {
    operators: usize,
    /// Of the functions, each as often as it is inlined.
    bytes: usize,
}

impl Size {
    fn and(self, other: Self) -> Self {
        Self {
            operators: self.operators.saturating_add(other.operators),
            bytes: self.bytes.saturating_add(other.bytes),
        }
    }
}

struct Survey<'a, 'f> {
    functions: &'f Functions<'a>,
    known: HashMap<Key<'a>, Size>,
}

impl<'a> Survey<'a, '_> {
    fn nodes(&mut self, nodes: &'a [proto::Node], depth: usize) -> Result<Size> {
        limits::NESTING.check(depth)?;
        nodes.iter().try_fold(Size { operators: nodes.len(), bytes: 0 }, |size, node| {
            Ok(size.and(self.subgraphs(&node.attribute, depth)?).and(self.inlined(node, depth)?))
        })
    }

    fn subgraphs(&mut self, attributes: &'a [proto::Attribute], depth: usize) -> Result<Size> {
        let mut graphs = attributes.iter().filter_map(|attribute| attribute.g.as_deref());
        graphs.try_fold(Size::default(), |size, graph| Ok(size.and(self.nodes(&graph.node, depth + 1)?)))
    }

    fn inlined(&mut self, call: &'a proto::Node, depth: usize) -> Result<Size> {
        let Some(function) = self.functions.called_by(call) else { return Ok(Size::default()) };
        if let Some(&size) = self.known.get(&called_by(call)) {
            return Ok(size);
        }
        let own = Size { operators: 0, bytes: function.encoded_len() };
        let size =
            own.and(self.nodes(&function.node, depth + 1)?).and(self.subgraphs(&function.attribute_proto, depth)?);
        self.known.insert(called_by(call), size);
        Ok(size)
    }
}
