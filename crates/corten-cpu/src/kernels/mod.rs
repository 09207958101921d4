//! The table of kernels: which nodes the backend takes, and what computes each.
//!
//! A kernel is a `lower` function, which picks its operands' layouts and packs its weights, and a [`Kernel`] that runs.

mod attention;
mod blocks;
mod chain;
mod codes;
mod copy;
mod epilogue;
mod fits;
mod gather;
mod integer;
mod kernel;
mod map;
mod pack;
mod paired;
mod product;
mod recurrent;
mod reduce;
mod resize;
mod rows;
mod serial;
mod sink;
mod slide;
mod tile;
mod window;
mod winograd;

use corten_ir::{DType, Graph, Op, PadMode, Result, Value, bail};

pub(crate) use self::chain::link;
pub(crate) use self::copy::copy;
pub(crate) use self::kernel::{Frame, Kernel};
pub(crate) use self::product::pads_itself;
pub(crate) use self::resize::mixes;
use crate::lowering::Lowering;
use crate::simd::Simd;

pub(crate) fn supports(graph: &Graph, value: Value) -> bool {
    let node = &graph[value];
    match &node.op {
        _ if integer::supports(graph, value) => true,
        Op::Map(_) | Op::Concat { .. } | Op::Gather { .. } | Op::Iota => true,
        Op::Pad { mode: PadMode::Constant(_) | PadMode::Edge, .. } => true,
        // A border that is one slice of the input.
        Op::Pad { before, .. } => (graph.shape(node.inputs[0]).iter().zip(before).zip(&node.ty.shape))
            .all(|((len, before), size)| graph.guards.less(before, len) && graph.guards.less(size - before, len * 2)),
        Op::MatMul | Op::Conv { .. } | Op::Pool { .. } => node.ty.dtype == DType::F32,
        Op::Reduce { .. } => node.ty.dtype == DType::F32 || serial::supports(graph, value),
        Op::Accumulate { .. } | Op::Rank { .. } | Op::Scatter { .. } | Op::Suppress => serial::supports(graph, value),
        Op::Resize { axes } => resize::supports(graph, value, axes),
        Op::Recurrent { cell } => recurrent::supports(graph, value, cell),
        Op::Unpack { .. } => node.ty.dtype == DType::F32,
        Op::Norm { .. } | Op::Softmax | Op::Attention { .. } => node.ty.dtype == DType::F32,
        _ => false,
    }
}

/// Adds the steps that compute `value`.
pub(crate) fn lower<S: Simd>(lowering: &mut Lowering<S>, value: Value) -> Result<()> {
    integer::lower(lowering, value)?;
    if lowering.is_done(value) {
        return Ok(());
    }
    let graph = lowering.graph;
    let host = graph[value].inputs.iter().copied().filter(|&input| hosts(lowering, input) == Some(value)).max();
    if let Some(host) = host {
        lower_with(lowering, host, Some(value))?;
    }
    // A host declines an epilogue whose operands it cannot address.
    if lowering.is_done(value) { Ok(()) } else { lower_with(lowering, value, None) }
}

fn lower_with<S: Simd>(lowering: &mut Lowering<S>, value: Value, epilogue: Option<Value>) -> Result<()> {
    let graph = lowering.graph;
    match &graph[value].op {
        Op::Map(expr) => map::lower(lowering, value, expr),
        Op::Concat { .. } => copy::lower_concat(lowering, value),
        Op::Pad { before, mode: PadMode::Constant(fill) } => copy::lower_pad(lowering, value, before, *fill),
        Op::Gather { axis } => gather::lower(lowering, value, *axis),
        Op::Iota | Op::Sizes(_) => gather::lower_integers(lowering, value),
        Op::Reduce { .. } if graph.dtype(value) != DType::F32 => serial::lower(lowering, value),
        Op::Accumulate { .. } | Op::Rank { .. } | Op::Scatter { .. } | Op::Suppress => serial::lower(lowering, value),
        Op::Resize { axes } => resize::lower(lowering, value, axes),
        Op::Recurrent { cell } => recurrent::lower(lowering, value, cell),
        Op::Unpack { bits } => codes::lower_unpack(lowering, value, *bits),
        Op::MatMul if let Some(unpacked) = codes::packed_operand(graph, value) => {
            codes::lower_matmul(lowering, value, unpacked, epilogue)
        }
        Op::Reduce { reduction, axes } => reduce::lower(lowering, value, *reduction, axes),
        Op::MatMul => product::lower_matmul(lowering, value, epilogue),
        Op::Conv { window, groups } => match method::<S>(graph, value) {
            Method::Product => product::lower_conv(lowering, value, window, *groups, epilogue),
            Method::Depthwise => window::lower(lowering, value, window, epilogue),
            Method::Winograd(size) => winograd::lower(lowering, value, window, [*groups, size], epilogue),
        },
        Op::Pool { window, .. } => window::lower(lowering, value, window, epilogue),
        Op::Norm { .. } | Op::Softmax => rows::lower(lowering, value, epilogue),
        Op::Attention { scale, nan_is_zero } => attention::lower(lowering, value, scale.0 as f32, *nan_is_zero),
        op => bail!(Backend, "the CPU backend has no kernel for {}", op.name()),
    }
}

/// The map that `value`'s kernel could apply before it stores its result.
fn hosts<S: Simd>(lowering: &Lowering<S>, value: Value) -> Option<Value> {
    let node = &lowering.graph[value];
    let takes_epilogue = matches!(node.op, Op::MatMul | Op::Conv { .. } | Op::Pool { .. } | Op::Norm { .. });
    lowering
        .uses
        .epilogue(lowering.graph, value)
        .filter(|_| takes_epilogue && !node.is_constant && node.ty.dtype.is_float())
}

/// Whether the kernel of `value`'s only user might compute `value` too.
pub(crate) fn may_fuse_into_user<S: Simd>(lowering: &Lowering<S>, value: Value) -> bool {
    hosts(lowering, value).is_some()
        || reduce::summands(lowering, value).is_some()
        || integer::may_fuse_into_user(lowering, value)
}

/// The ways to convolve.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Method {
    /// As a matrix product over a view of the input, which must be padded already unless it [`pads_itself`].
    Product,
    Depthwise,
    /// With output tiles of this many pixels a side.
    Winograd(usize),
}

pub(crate) fn method<S: Simd>(graph: &Graph, conv: Value) -> Method {
    if window::is_depthwise(graph, conv) {
        return Method::Depthwise;
    }
    winograd::tile_size::<S>(graph, conv).map_or(Method::Product, Method::Winograd)
}
