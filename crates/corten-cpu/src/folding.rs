//! Computes large constants, such as weights with a batch norm folded in, with the backend's own kernels.

use std::sync::Arc;

use corten_compile::{Backend, extract};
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
        // What has no kernel becomes an input, so that nothing in the piece is constant.
        let mut piece = graph.sibling();
        let inputs = extract(graph, &[value], |member| !has_kernel(member), &mut piece)?;
        let inputs: Vec<Tensor> = inputs.into_iter().map(|input| graph.fold(input)).collect::<Result<_>>()?;
        let backend =
            Cpu { simd: self.simd, shared: Arc::new(Shared { threads: self.shared.threads, ..Shared::default() }) };
        let mut results = backend.compile(&piece)?.run(&[], &inputs)?;
        inputs.iter().for_each(Tensor::release);
        Ok(results.remove(0))
    }
}
