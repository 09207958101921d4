//! Operators that fold or order an axis.

use corten_ir::{Binary, DType, Graph, Reduction, Result, Value, bail, ensure};

use super::Call;
use crate::layers::indexing::gather_elements;
use crate::layers::shapes::flat;

operators! {
    "all reduce_all" "X axis|dim keepdim|keep_dim" => reduce(Reduction::Min),
    "any reduce_any" "X axis|dim keepdim|keep_dim" => reduce(Reduction::Max),
    "argmax arg_max" "X axis" => |graph, op| extreme(graph, op, true),
    "argmin arg_min" "X axis" => |graph, op| extreme(graph, op, false),
    "cumsum" "X axis" => |graph, op| {
        ensure!(!op.flag("exclusive") && !op.flag("reverse"), Unsupported, "exclusive or reversed running sums");
        along_or_flat(graph, op).and_then(|(x, axis)| graph.accumulate(Binary::Add, x, axis))
    },
    "max reduce_max" "X axis|dim keepdim|keep_dim" => reduce(Reduction::Max),
    "mean reduce_mean" "X axis|dim keepdim|keep_dim" => reduce(Reduction::Mean),
    "min reduce_min" "X axis|dim keepdim|keep_dim" => reduce(Reduction::Min),
    "prod reduce_prod" "X axis|dim keepdim|keep_dim" => reduce(Reduction::Product),
    "sum reduce_sum" "X axis|dim keepdim|keep_dim dtype|out_dtype" => reduce(Reduction::Sum),
    "topk top_k_v2" "X k|K" => top_k,
}

fn reduce(reduction: Reduction) -> impl Fn(&mut Graph, &Call) -> Result<Value> {
    move |graph, op| {
        let x = op.x()?;
        let (rank, own) = (graph.rank(x), graph.dtype(x));
        let counts = reduction == Reduction::Sum && matches!(own, DType::Bool | DType::I32);
        let x = graph.cast(x, op.dtype()?.unwrap_or(if counts { DType::I64 } else { own }))?;
        let named = op.axes(graph, "axis", rank.max(1))?;
        let axes =
            Vec::from_iter((0..rank).filter(|axis| named.is_empty() || op.flag("reduce_all") || named.contains(axis)));
        let folded = graph.reduce(reduction, x, &axes)?;
        if op.flag("keepdim") { Ok(folded) } else { graph.squeeze(folded, &axes) }
    }
}

fn along_or_flat(graph: &mut Graph, op: &Call) -> Result<(Value, usize)> {
    let x = op.x()?;
    Ok(if op.flag("flatten") { (flat(graph, x)?, 0) } else { (x, op.axis(graph, -1, graph.rank(x))?) })
}

fn extreme(graph: &mut Graph, op: &Call, largest: bool) -> Result<Value> {
    let (x, axis) = along_or_flat(graph, op)?;
    let position = graph.top(x, axis, 1, largest)?;
    let position = graph.cast(position, op.dtype()?.unwrap_or(DType::I64))?;
    match (op.flag("keepdims"), op.flag("flatten")) {
        (true, true) => graph.reshape(position, &vec![1.into(); graph.rank(op.x()?)]),
        (true, false) => Ok(position),
        (false, _) => graph.squeeze(position, &[axis]),
    }
}

fn top_k(graph: &mut Graph, op: &Call) -> Result<Vec<Value>> {
    let (x, axis) = along_or_flat(graph, op)?;
    let Some(count) = op.sizes(graph, "k")?.pop() else { bail!(Model, "k is missing") };
    let positions = graph.top(x, axis, count, op.float("largest", 1.0) != 0.0)?;
    Ok(vec![gather_elements(graph, x, positions, axis)?, positions])
}
