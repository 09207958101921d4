//! Training leaves subnormal weights in dead channels. They stall processors, and add nothing to a sum of normal numbers.

use corten_ir::{Binary, DType, Expr, Graph, Op, Result, Tensor, Term, Value};

use crate::simd::Simd;

pub(crate) fn flush<S: Simd>(simd: S, numbers: &mut [f32]) {
    simd.enter(
        #[inline(always)]
        || {
            for number in numbers {
                *number = if number.abs() < f32::MIN_POSITIVE { 0.0 } else { *number };
            }
        },
    );
}

/// Flushes a map's factors and biases. A single number may be an epsilon, and stays; so do divisors and bounds.
pub(crate) fn flush_in_map<S: Simd>(simd: S, graph: &mut Graph, map: Value) -> Result<Value> {
    let mut inputs = graph[map].inputs.clone();
    for (number, input) in inputs.iter_mut().enumerate() {
        let (Op::Map(expr), Op::Constant(weights)) = (&graph[map].op, &graph[graph.root(*input)].op) else { continue };
        if weights.dtype() != DType::F32 || !weights.is_small() || !only_scales_or_shifts(expr, number) {
            continue;
        }
        let numbers = weights.values::<f32>()?;
        if numbers.iter().fold(false, |found, number| found | number.is_subnormal()) {
            let mut numbers = numbers.into_owned();
            flush(simd, &mut numbers);
            let (flushed, layout) = (Tensor::new(weights.shape(), numbers)?, graph.viewed(*input).1);
            let flushed = graph.constant(flushed);
            *input = graph.view(flushed, layout)?;
        }
    }
    if inputs == graph[map].inputs { Ok(map) } else { graph.add_like(&graph[map].clone(), &inputs) }
}

fn only_scales_or_shifts(expr: &Expr, input: usize) -> bool {
    let reads = |term: &Term| term.operands().any(|operand| expr.term(operand) == Term::Input(input));
    let mut readers = expr.terms().iter().map(|&(term, _)| term).filter(reads);
    readers.all(|term| matches!(term, Term::Binary(Binary::Mul | Binary::Add | Binary::Sub, ..)))
}
