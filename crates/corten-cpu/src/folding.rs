//! Computes large constants, such as weights with a batch norm folded in, with the backend's own kernels.

use std::collections::HashMap;
use std::sync::Arc;

use corten_compile::Backend;
use corten_ir::{Op, Result, Tensor, Value};

use crate::lowering::Lowering;
use crate::simd::Simd;
use crate::{Cpu, Shared, kernels};

/// Up to this many elements, the reference loops are done before a program would be compiled.
const FEW_ELEMENTS: i64 = 4096;

impl<S: Simd> Lowering<'_, S> {
    /// As [`corten_ir::Graph::fold`], but fast.
    pub fn fold(&self, value: Value) -> Result<Tensor> {
        let graph = self.graph;
        let has_kernel = |value: Value| match graph[value].op {
            _ if graph[value].inputs.is_empty() => false,
            Op::View(_) => !graph.is_empty(value),
            _ => kernels::supports(graph, value),
        };
        let is_large = |&value: &Value| graph.count(value).as_fixed() > Some(FEW_ELEMENTS);
        if !has_kernel(value) || !graph[value].inputs.iter().any(is_large) {
            return graph.fold(value);
        }
        graph.afford_folding(value)?;
        let (mut members, mut pending) = (std::collections::BTreeSet::new(), vec![value]);
        while let Some(next) = pending.pop() {
            if members.insert(next) && has_kernel(next) {
                pending.extend(&graph[next].inputs);
            }
        }
        // What has no kernel becomes an input, so that nothing in the piece is constant.
        let (mut piece, mut copies, mut inputs) = (graph.sibling(), HashMap::new(), Vec::new());
        for member in members {
            let node = &graph[member];
            let copy = if has_kernel(member) {
                piece.add_like(node, &node.inputs.iter().map(|input| copies[input]).collect::<Vec<_>>())?
            } else {
                inputs.push(graph.fold(member)?);
                piece.input(inputs.len() - 1, node.ty.clone())
            };
            copies.insert(member, copy);
        }
        piece.outputs = vec![copies[&value]];
        let backend =
            Cpu { simd: self.simd, shared: Arc::new(Shared { threads: self.shared.threads, ..Shared::default() }) };
        let mut results = backend.compile(&piece)?.run(&[], &inputs)?;
        inputs.iter().for_each(Tensor::release);
        Ok(results.remove(0))
    }
}
