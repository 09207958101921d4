//! The attention operators that ONNX Runtime's optimiser and model builder write.

use corten_ir::{DType, Dim, Formula, Graph, Math, Result, Value, bail, ensure};

use super::Call;
use super::attention::{join_heads, remember, split_heads};
use super::quantized::dequantize;
use crate::layers::attention::{self, Attention, swap_heads};
use crate::layers::shapes::{self, fit, flat, join_axes, pick, sizes, split_axis, stack};

operators! {
    "com.microsoft.Attention" => |graph, op| projected(graph, op, op.inputs()?, [3, 4, 5].map(|at| op.optional(at))),
    "com.microsoft.GroupQueryAttention" => group_query,
    "com.microsoft.MultiHeadAttention" => multi_head,
    "com.microsoft.QAttention" => quantized,
    "com.microsoft.RotaryEmbedding" => rotary_embedding,
}

/// A scale of zero stands for the default.
fn new_attention(op: &Call, operands: [Value; 3]) -> Attention {
    Attention::new(operands, op.float("scale").filter(|&scale| scale != 0.0))
}

/// Attention with a padding mask in any of its forms, a bias, and perhaps causality. Gives the heads side by side.
fn masked(
    graph: &mut Graph,
    op: &Call,
    operands: [Value; 3],
    mask: Option<Value>,
    bias: Option<Value>,
) -> Result<Value> {
    let ([batch, queries, ..], [_, keys, ..]) = (sizes::<4>(graph, operands[0])?, sizes::<4>(graph, operands[1])?);
    let mut attention = new_attention(op, operands);
    attention.bias = bias;
    if let Some(mask) = mask {
        let allowed = match graph.shape(mask).to_vec()[..] {
            [ref len] => {
                let (has_starts, positions) = (graph.guards.equal(len, &batch * 2), attention.keys(graph)?);
                let mut bounds =
                    |first: &Dim| graph.slice(mask, 0, first, &batch, 1).and_then(|x| Attention::per_batch(graph, x));
                let before_end = positions.below(bounds(&Dim::ZERO)?);
                if has_starts { before_end & !positions.below(bounds(&batch)?) } else { before_end }
            }
            [ref rows, ref columns] => {
                graph.reshape(mask, &[rows.clone(), Dim::ONE, Dim::ONE, columns.clone()])?.above(0)
            }
            [_, _, _] => graph.unsqueeze(mask, 1)?.above(0),
            ref shape => bail!(Unsupported, "an attention mask of shape {shape:?}"),
        };
        attention.mask(graph, allowed, op.float("mask_filter_value").unwrap_or(-10000.0))?;
    }
    attention.window(graph, (keys - queries).into(), None, op.flag("unidirectional").then_some(0))?;
    attention.finish(graph).and_then(|attended| join_axes(graph, attended, 2))
}

/// Self-attention that begins with one product for queries, keys and values.
fn projected(
    graph: &mut Graph,
    op: &Call,
    [x, weights]: [Value; 2],
    [mask, past, bias]: [Option<Value>; 3],
) -> Result<Vec<Value>> {
    let all = graph.matmul(x, weights).and_then(|product| graph.compute(product + op.input_or(2, 0.0)))?;
    let [.., width] = sizes::<3>(graph, all)?;
    let widths = op.ints("qkv_hidden_sizes").map_or(vec![width / 3; 3], corten_ir::dims);
    let [q, k, v] = shapes::split(graph, all, 2, &widths)?[..] else { bail!(Model, "{widths:?} are not three sizes") };
    let q = split_heads(graph, op, q, "num_heads")?;
    let mut extend = |which: usize, new: Value| {
        let past = past.map(|past| pick(graph, past, 0, which)).transpose()?;
        split_heads(graph, op, new, "num_heads").and_then(|new| remember(graph, past, new))
    };
    let ([k, present_k], [v, present_v]) = (extend(0, k)?, extend(1, v)?);
    let mut results = vec![masked(graph, op, [q, k, v], mask, bias)?];
    if op.wants(1) {
        results.push(stack(graph, &[present_k, present_v], 0)?);
    }
    Ok(results)
}

fn quantized(graph: &mut Graph, op: &Call) -> Result<Vec<Value>> {
    let x = dequantize(graph, op.input(0)?, op.input(3)?, op.optional(6), 0)?;
    let weights = dequantize(graph, op.input(1)?, op.input(4)?, op.optional(7), 1)?;
    projected(graph, op, [x, weights], [op.optional(5), op.optional(8), None])
}

fn multi_head(graph: &mut Graph, op: &Call) -> Result<Vec<Value>> {
    ensure!(op.optional(8).or(op.optional(9)).is_none(), Unsupported, "a cache that is shared or reordered in place");
    let (mut operands, mut biased) = (Vec::new(), Dim::ZERO);
    for given in (0..3).filter_map(|number| op.optional(number)) {
        let parts = match graph.shape(given) {
            [_, _, _, count, _] => (0..graph.guards.pin(count)).map(|part| pick(graph, given, 3, part)).collect(),
            _ => split_heads(graph, op, given, "num_heads").map(|part| vec![part]),
        };
        for mut part in parts? {
            let head = graph.shape(part)[2..].to_vec();
            let width: Dim = head.iter().product();
            // Keys and values that come with their heads first are an earlier call's, and have their bias.
            if let Some(bias) = op.optional(3).filter(|_| graph.rank(given) != 4) {
                let bias = graph.slice(bias, 0, &biased, &width, 1).and_then(|bias| graph.reshape(bias, &head))?;
                part = graph.compute(part + bias)?;
            }
            biased = biased + width;
            operands.push(part);
        }
    }
    let [q, k, v] = operands[..] else { bail!(Model, "it needs queries, keys and values") };
    let ([k, present_k], [v, present_v]) = (remember(graph, op.optional(6), k)?, remember(graph, op.optional(7), v)?);
    Ok(vec![masked(graph, op, [q, k, v], op.optional(4), op.optional(5))?, present_k, present_v])
}

/// Rotates `x` by the rows of the cosine and sine tables that `positions [batch, positions]` name.
fn rotate(graph: &mut Graph, x: Value, tables: [Value; 2], positions: Value, interleaved: bool) -> Result<Value> {
    let angles = [graph.gather(tables[0], positions, 0)?, graph.gather(tables[1], positions, 0)?];
    attention::rotate(graph, x, angles, interleaved)
}

/// `[batch or 1, count]`: consecutive positions from `first`.
fn positions_from(graph: &mut Graph, first: Formula, count: &Dim) -> Result<Value> {
    let steps = graph.iota(count).and_then(|steps| graph.unsqueeze(steps, 0))?;
    let first = graph.compute(first.to(DType::I64)).and_then(|first| shapes::along_axis(graph, first, 0, 2))?;
    graph.compute(first + steps)
}

fn rotary_embedding(graph: &mut Graph, op: &Call) -> Result<Value> {
    let [input, mut positions, mut cos, mut sin] = op.inputs()?;
    if let Some(turned) = op.int("rotary_embedding_dim").filter(|&turned| turned > 0) {
        (cos, sin) = (graph.slice(cos, 1, 0, turned / 2, 1)?, graph.slice(sin, 1, 0, turned / 2, 1)?);
    }
    let x = match (graph.shape(input), sizes(graph, cos)?) {
        ([_, _, width], [_, pairs]) if !op.flag("num_heads") => split_axis(graph, input, 2, width / (pairs * 2))?,
        _ => split_heads(graph, op, input, "num_heads")?,
    };
    if graph.rank(positions) < 2 {
        positions = positions_from(graph, positions.into(), &sizes::<4>(graph, x)?[1])?;
    }
    let rotated = rotate(graph, x, [cos, sin], positions, op.flag("interleaved"))?;
    join_heads(graph, rotated, graph.rank(input))
}

/// The queries, keys and values of a grouped-query attention, which may come packed in one tensor.
fn grouped_operands(graph: &mut Graph, op: &Call) -> Result<[Value; 3]> {
    let (heads, groups) = (op.required("num_heads", Call::int)?, op.required("kv_num_heads", Call::int)?);
    let counts = [heads, groups, groups].map(Dim::from);
    let mut operands = match op.optional(1).filter(|&key| !graph.is_empty(key)) {
        Some(_) => (0..3).map(|at| split_axis(graph, op.input(at)?, 2, &counts[at])).collect::<Result<_>>()?,
        None => split_axis(graph, op.input(0)?, 2, counts.iter().sum::<Dim>())
            .and_then(|all| shapes::split(graph, all, 2, &counts))?,
    };
    for (at, name) in ["q_norm_epsilon", "k_norm_epsilon"].into_iter().enumerate() {
        if let Some(weight) = op.optional(14 + at) {
            let normed =
                graph.norm(operands[at], false, op.float(name).or(op.float("qk_norm_epsilon")).unwrap_or(1e-6))?;
            operands[at] = graph.compute(normed * weight)?;
        }
    }
    Ok([operands[0], operands[1], operands[2]])
}

fn group_query(graph: &mut Graph, op: &Call) -> Result<Vec<Value>> {
    ensure!(
        [12, 13, 16].iter().all(|&at| op.optional(at).is_none()),
        Unsupported,
        "a quantised cache or query_seqlens"
    );
    let [mut q, mut k, v] = grouped_operands(graph, op)?;
    let [_, queries, ..] = sizes::<4>(graph, q)?;

    // Every layer builds these same nodes, so the plan pauses once.
    let lengths = flat(graph, op.input(5)?).and_then(|last| graph.compute(last.to(DType::I64) + 1))?;
    let total = flat(graph, op.input(6)?).and_then(|total| graph.cast(total, DType::I64))?;
    let read = graph.concat(&[total, lengths], 0).and_then(|both| graph.read_sizes(both))?;
    let [total, each @ ..] = &read[..] else { bail!(Model, "the total length is missing") };
    let cached = op.optional(3).map_or(Ok(Dim::ZERO), |past| sizes::<4>(graph, past).map(|shape| shape[2].clone()))?;
    let total = if graph.guards.equal(total, &cached + &queries) { &cached + &queries } else { total.clone() };
    let is_even = each.iter().all(|length| graph.guards.equal(length, &total));
    let fits = !graph.guards.less(&cached + &queries, &total) && !graph.guards.less(&total, &queries);
    ensure!(fits, Input, "{cached:?} cached and {queries:?} new positions do not make {total:?}");
    // A prompt is padded on the right; after it, each entry goes on from its own length.
    let starts =
        (!is_even && !graph.guards.equal(&total, &queries)).then(|| graph.compute(lengths - &queries)).transpose()?;
    let offset = |starts: Option<Value>| starts.map_or(Formula::from(&total - &queries), Formula::from);

    if op.flag("do_rotary") {
        let positions = match op.optional(9) {
            Some(given) if graph.guards.equal(&total, &queries) => flat(graph, given)
                .and_then(|all| pick(graph, all, 0, 0))
                .and_then(|first| positions_from(graph, first.into(), &queries))?,
            Some(given) => given,
            None => positions_from(graph, offset(starts), &queries)?,
        };
        let (tables, interleaved) = ([op.input(7)?, op.input(8)?], op.flag("rotary_interleaved"));
        (q, k) = (rotate(graph, q, tables, positions, interleaved)?, rotate(graph, k, tables, positions, interleaved)?);
    }

    // The cache may be a buffer that is longer than its contents.
    let room = graph.guards.max(&total, &cached);
    let mut extend = |past: Option<Value>, new: Value| -> Result<[Value; 2]> {
        let present = match (past, starts) {
            (Some(past), Some(starts)) => {
                let (past, new) = (fit(graph, past, 2, &room, 0.0)?, swap_heads(graph, new)?);
                attention::write_cache(graph, [past, new, starts], 2, false)?
            }
            _ => {
                let past = past.map(|past| fit(graph, past, 2, &total - &queries, 0.0)).transpose()?;
                remember(graph, past, new).and_then(|[_, present]| fit(graph, present, 2, &room, 0.0))?
            }
        };
        Ok([graph.slice(present, 2, 0, &total, 1).and_then(|used| swap_heads(graph, used))?, present])
    };
    let ([k, present_k], [v, present_v]) = (extend(op.optional(3), k)?, extend(op.optional(4), v)?);

    let mut attention = new_attention(op, [q, k, v]);
    attention.cap = op.float("softcap").filter(|&cap| cap > 0.0);
    attention.bias = op.optional(10).map(|bias| graph.slice(bias, 3, 0, &total, 1)).transpose()?;
    let smooth = (op.int("smooth_softmax") == Some(1)).then(|| graph.scalar(graph.dtype(q), 0.0)).transpose()?;
    attention.sink = op.optional(11).or(smooth);
    if !is_even {
        let (lengths, keys) = (Attention::per_batch(graph, lengths)?, attention.keys(graph)?);
        attention.mask(graph, keys.below(lengths), f64::NEG_INFINITY)?;
    }
    let starts = starts.map(|starts| Attention::per_batch(graph, starts)).transpose()?;
    let behind = op.int("local_window_size").filter(|&size| size > 0).map(|size| size - 1);
    attention.window(graph, offset(starts), behind, (op.int("causal") != Some(0)).then_some(0))?;
    Ok(vec![attention.finish(graph).and_then(|attended| join_axes(graph, attended, 2))?, present_k, present_v])
}
