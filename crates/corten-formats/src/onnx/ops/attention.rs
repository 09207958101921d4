//! The standard attention operators.

use corten_ir::{DType, Dim, Formula, Graph, Math, Result, Unary, Value, bail, ensure};

use super::Call;
use crate::layers::attention::{self, Attention, swap_heads};
use crate::layers::shapes::{self, fit, join_axes, pick, repeat, sizes, split_axis};

operators! {
    "Attention" => attention,
    "LinearAttention" => linear_attention,
    "RotaryEmbedding" => rotary_embedding,
    "TensorScatter" => tensor_scatter,
    "ai.onnx.preview.FlexAttention" => flex_attention,
}

/// `[batch, positions, heads, depth]`, from `[batch, heads, positions, depth]` or from the heads side by side.
pub(super) fn split_heads(graph: &mut Graph, op: &Call, x: Value, count: &str) -> Result<Value> {
    if graph.rank(x) == 4 { swap_heads(graph, x) } else { split_axis(graph, x, 2, op.required(count, Call::int)?) }
}

/// Undoes [`split_heads`] for a tensor that had this `rank`.
pub(super) fn join_heads(graph: &mut Graph, x: Value, rank: usize) -> Result<Value> {
    if rank == 4 { swap_heads(graph, x) } else { join_axes(graph, x, 2) }
}

/// Appends keys or values to their `past`. Gives the whole as attention takes it, and as a cache.
pub(super) fn remember(graph: &mut Graph, past: Option<Value>, new: Value) -> Result<[Value; 2]> {
    let parts = Vec::from_iter(past.into_iter().chain([swap_heads(graph, new)?]));
    let present = graph.concat(&parts, 2)?;
    Ok([swap_heads(graph, present)?, present])
}

fn attention(graph: &mut Graph, op: &Call) -> Result<Vec<Value>> {
    let [query, k, v] = op.inputs()?;
    let q = split_heads(graph, op, query, "q_num_heads")?;
    let (k, v) = (split_heads(graph, op, k, "kv_num_heads")?, split_heads(graph, op, v, "kv_num_heads")?);
    let ([_, queries, ..], [_, new_keys, ..]) = (sizes::<4>(graph, q)?, sizes::<4>(graph, k)?);
    let ([k, present_k], [v, present_v]) = (remember(graph, op.optional(4), k)?, remember(graph, op.optional(5), v)?);
    let (keys, dtype) = (graph.shape(k)[1].clone(), graph.dtype(q));

    let mut attention = Attention::new([q, k, v], op.float("scale"));
    attention.cap = op.float("softcap").filter(|&cap| cap > 0.0);
    if let Some(mask) = op.optional(3) {
        let is_bool = graph.dtype(mask) == DType::Bool;
        let bias = graph.compute((if is_bool { mask.pick(0.0, f64::NEG_INFINITY) } else { mask.into() }).to(dtype))?;
        let bias = if graph.rank(bias) == 0 {
            bias
        } else {
            fit(graph, bias, graph.rank(bias) - 1, &keys, f64::NEG_INFINITY)?
        };
        attention.add_bias(graph, bias)?;
    }
    let mut offset = Formula::from(keys - new_keys);
    if let Some(lengths) = op.optional(6) {
        let (lengths, keys) = (Attention::per_batch(graph, lengths)?, attention.keys(graph)?);
        attention.mask(graph, keys.below(lengths), f64::NEG_INFINITY)?;
        offset = lengths - queries;
    }
    let bound = |name| op.int(name).filter(|&size| size >= 0);
    let ahead = if op.flag("is_causal") { Some(0) } else { bound("right_window_size") };
    attention.window(graph, offset, bound("left_window_size"), ahead)?;

    let attended = attention.finish(graph)?;
    let mut results = vec![join_heads(graph, attended, graph.rank(query))?, present_k, present_v];
    if op.wants(3) {
        let (stages, mode) = (attention.stages(graph)?, op.int("qk_matmul_output_mode").unwrap_or(0));
        let Some(&stage) = stages.get(mode as usize) else { bail!(Model, "there is no qk_matmul_output_mode {mode}") };
        results.push(graph.cast(stage, dtype)?);
    }
    Ok(results)
}

fn flex_attention(graph: &mut Graph, op: &Call) -> Result<Value> {
    let [q, k, v] = op.inputs()?;
    let operands = [swap_heads(graph, q)?, swap_heads(graph, k)?, swap_heads(graph, v)?];
    let attention = Attention::new(operands, op.float("scale"));
    if op.block("score_mod").or(op.block("prob_mod")).is_none() {
        return attention.finish(graph).and_then(|attended| swap_heads(graph, attended));
    }
    let modify = |graph: &mut Graph, name: &str, x: Value| match op.block(name) {
        Some(_) => op.run(graph, name, vec![x.into()])?.pop().unwrap_or_default().into_tensor(),
        None => Ok(x),
    };
    let scores = attention.products(graph)?;
    let scores = graph.cast(scores, op.dtype("softmax_precision")?.unwrap_or(graph.dtype(scores)))?;
    let weights = modify(graph, "score_mod", scores).and_then(|scores| graph.softmax(scores, 3))?;
    let mixed = modify(graph, "prob_mod", weights).and_then(|weights| attention.mix(graph, weights))?;
    swap_heads(graph, mixed)
}

fn rotary_embedding(graph: &mut Graph, op: &Call) -> Result<Value> {
    let [input, mut cos, mut sin] = op.inputs()?;
    let x = split_heads(graph, op, input, "num_heads")?;
    if let Some(positions) = op.optional(3) {
        (cos, sin) = (graph.gather(cos, positions, 0)?, graph.gather(sin, positions, 0)?);
    }
    let ([.., depth], [.., pairs]) = (sizes::<4>(graph, x)?, sizes::<3>(graph, cos)?);
    let turned = op.int("rotary_embedding_dim").filter(|&depth| depth > 0).map_or(depth, Dim::from);
    ensure!(graph.guards.equal(&turned / 2, &pairs), Model, "{pairs:?} angles cannot turn {turned:?} depths");
    let rotated = attention::rotate(graph, x, [cos, sin], op.flag("interleaved"))?;
    join_heads(graph, rotated, graph.rank(input))
}

fn tensor_scatter(graph: &mut Graph, op: &Call) -> Result<Value> {
    let [cache, update] = op.inputs()?;
    let axis = op.axis(-2, graph.rank(cache).min(graph.rank(update)))?;
    let starts = graph.compute(op.input_or(2, 0.0).to(DType::I64))?;
    attention::write_cache(graph, [cache, update, starts], axis, op.is_other("mode", ["linear", "circular"])?)
}

/// Unrolled over time, as each step multiplies by the state that the one before left.
fn linear_attention(graph: &mut Graph, op: &Call) -> Result<Vec<Value>> {
    let [query, key, value] = op.inputs()?;
    let (query_heads, key_heads) = (op.required("q_num_heads", Call::int)?, op.required("kv_num_heads", Call::int)?);
    let heads = op.int("v_num_heads").filter(|&heads| heads > 0).unwrap_or(key_heads);
    // As `[batch, time, at least as many heads as the state has, depth, 1]`.
    let columns = |graph: &mut Graph, x: Value, own: i64| {
        let x = graph.cast(x, DType::F32).and_then(|x| split_axis(graph, x, 2, own))?;
        repeat(graph, x, 2, (heads / own.max(1)).max(1)).and_then(|x| graph.unsqueeze(x, 4))
    };
    let (q, k, v) =
        (columns(graph, query, query_heads)?, columns(graph, key, key_heads)?, columns(graph, value, heads)?);
    let ([batch, time, _, depth, _], [.., width, _]) = (sizes(graph, k)?, sizes::<5>(graph, v)?);
    let rule = op.text("update_rule").unwrap_or("gated_delta");
    ensure!(matches!(rule, "linear" | "gated" | "delta" | "gated_delta"), Model, "there is no update_rule {rule:?}");
    let decay = rule.contains("gated").then(|| columns(graph, op.input(4)?, heads)).transpose()?;
    let rates = |graph: &mut Graph, x: Value| columns(graph, x, graph.guards.pin(&sizes::<3>(graph, x)?[2]));
    let rate = rule.contains("delta").then(|| rates(graph, op.input(5)?)).transpose()?;
    let scale =
        op.float("scale").filter(|&scale| scale != 0.0).unwrap_or((graph.guards.pin(&depth) as f64).sqrt().recip());

    let shape = [batch.clone(), heads.into(), depth.clone(), width.clone()];
    let mut state =
        graph.compute(op.input_or(3, 0.0).to(DType::F32)).and_then(|state| graph.broadcast(state, &shape))?;
    let sharing = &graph.shape(q)[2] / heads;
    let mut outputs =
        vec![graph.full(DType::F32, &[batch.clone(), Dim::ZERO, heads.into(), sharing.clone(), width], 0.0)?];
    let mut states = vec![graph.full(DType::F32, &[&[batch.clone(), Dim::ZERO], &shape[1..]].concat(), 0.0)?];
    for now in 0..graph.guards.pin(&time) {
        if let Some(decay) = decay {
            state = pick(graph, decay, 1, now).and_then(|decay| graph.compute(state * decay.apply(Unary::Exp)))?;
        }
        let k = pick(graph, k, 1, now)?;
        let mut news = pick(graph, v, 1, now).and_then(|v| shapes::transpose_matrices(graph, v))?;
        if let Some(rate) = rate {
            let known = shapes::transpose_matrices(graph, k).and_then(|k| graph.matmul(k, state))?;
            news = pick(graph, rate, 1, now).and_then(|rate| graph.compute(rate * (news - known)))?;
        }
        state = graph.compute(state + k * news)?;
        let rows = [batch.clone(), heads.into(), sharing.clone(), depth.clone()];
        let output =
            pick(graph, q, 1, now).and_then(|q| graph.reshape(q, &rows)).and_then(|q| graph.matmul(q, state))?;
        outputs.push(graph.unsqueeze(output, 1)?);
        states.push(graph.unsqueeze(state, 1)?);
    }
    let outputs = graph.concat(&outputs, 1).and_then(|outputs| shapes::flatten_from(graph, outputs, 2))?;
    let (states, kept) = (graph.concat(&states, 1)?, graph.dtype(op.optional(3).unwrap_or(query)));
    Ok(vec![
        graph.compute((outputs * scale).to(graph.dtype(query)))?,
        graph.cast(state, kept)?,
        graph.cast(states, kept)?,
    ])
}
