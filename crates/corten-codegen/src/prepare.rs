//! Rewrites a graph into the nodes that have loops.

use corten_compile::{optimize, rewrite, widen_halves};
use corten_ir::reference::padded_source;
use corten_ir::{DType, Formula, Graph, Layout, Op, PadMode, Result, Sampling, Tensor, Value, dims, evaluate_shape};

/// Whether the graph's results may turn on the last bit of a float, as when one is rounded to a step.
pub(crate) fn is_quantized(graph: &Graph) -> bool {
    graph.values().any(|value| matches!(graph.dtype(value), DType::U8 | DType::I8 | DType::I16))
}

pub(crate) fn prepare(graph: &Graph) -> Result<Graph> {
    let mut graph = widen_halves(graph)?;
    // A quantised graph stays as its importer wrote it, which is what the reference backend runs.
    if !is_quantized(&graph) {
        let optimized = optimize(&graph)?;
        if optimized.values().all(|value| !matches!(optimized[value].op, Op::Attention { .. })) {
            graph = optimized;
        }
    }
    rewrite(&graph, |graph, _, value| {
        let (node, shape) = (graph[value].clone(), evaluate_shape(graph.shape(value), &[]));
        match node.op {
            _ if node.is_constant => Ok(value),
            Op::Resize { axes } if node.ty.dtype.is_float() || axes.iter().flatten().all(is_nearest) => {
                let mut sampled = axes.iter().enumerate().filter_map(|(axis, sampling)| Some((axis, (*sampling)?)));
                sampled.try_fold(node.inputs[0], |x, (axis, sampling)| resize(graph, x, axis, shape[axis], sampling))
            }
            Op::Pad { before, mode } if !matches!(mode, PadMode::Constant(_)) => {
                evaluate_shape(&before, &[]).into_iter().enumerate().try_fold(node.inputs[0], |x, (axis, before)| {
                    let size = evaluate_shape(graph.shape(x), &[])[axis];
                    let source = |at: usize| padded_source(mode, at as isize - before as isize, size);
                    if size == shape[axis] { Ok(x) } else { pick(graph, x, axis, (0..shape[axis]).filter_map(source)) }
                })
            }
            _ => Ok(value),
        }
    })
}

fn is_nearest(sampling: &Sampling) -> bool {
    matches!(sampling.filter, corten_ir::Filter::Nearest(_))
}

fn pick(graph: &mut Graph, x: Value, axis: usize, positions: impl Iterator<Item = usize>) -> Result<Value> {
    let positions = Vec::from_iter(positions.map(|position| position as i64));
    let indices = graph.constant(Tensor::new(&[positions.len()], positions)?);
    graph.gather(x, indices, axis)
}

/// A weighted sum of gathers.
fn resize(graph: &mut Graph, x: Value, axis: usize, size: usize, sampling: Sampling) -> Result<Value> {
    let taps = sampling.taps(evaluate_shape(graph.shape(x), &[])[axis], size)?;
    let mut along = vec![1; graph.rank(x)];
    along[axis] = size;
    let mut sum = Formula::from(0.0);
    for tap in 0..taps.width {
        let picked = pick(graph, x, axis, taps.sources.iter().copied().skip(tap).step_by(taps.width))?;
        if taps.width == 1 {
            return Ok(picked);
        }
        let weights = Tensor::from_fn(graph.dtype(x), &[size], |at| taps.weights[at * taps.width + tap].into())?;
        let weights = graph.constant(weights);
        sum = sum + picked * graph.view(weights, Layout::dense(&dims(&along)))?;
    }
    graph.compute(sum)
}
