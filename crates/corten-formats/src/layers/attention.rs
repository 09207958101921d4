//! What surrounds attention: masks, rotary positions, and the variants that the primitive does not cover.
//!
//! Queries, keys and values are `[batch, positions, heads, depth]`.

use corten_ir::{Binary, DType, Dim, Formula, Graph, Math, Result, Unary, Value};

use super::indexing::{coordinates, scatter_elements};
use super::shapes::{along_axis, fit, join_axes, repeat, sizes, stack};

/// Swaps positions and heads.
pub fn swap_heads(graph: &mut Graph, x: Value) -> Result<Value> {
    graph.transpose(x, &[0, 2, 1, 3])
}

/// One attention, as its parts are gathered.
pub struct Attention {
    pub operands: [Value; 3],
    /// By default, one over the root of the depth.
    pub scale: Option<f64>,
    /// Scores become `cap * tanh(score / cap)` before the bias is added.
    pub cap: Option<f64>,
    /// Broadcasts to `[batch, heads, queries, keys]`.
    pub bias: Option<Value>,
    /// `[heads]`: the score of one more key, whose value is zero.
    pub sink: Option<Value>,
}

impl Attention {
    pub fn new(operands: [Value; 3], scale: Option<f64>) -> Self {
        Self { operands, scale, cap: None, bias: None, sink: None }
    }

    pub fn add_bias(&mut self, graph: &mut Graph, term: impl Into<Formula>) -> Result<()> {
        let term = term.into().to(graph.dtype(self.operands[0]));
        self.bias = Some(graph.compute(self.bias.map_or(term.clone(), |bias| bias + term))?);
        Ok(())
    }

    /// Adds `penalty` to the scores that are not `allowed`.
    pub fn mask(&mut self, graph: &mut Graph, allowed: impl Math, penalty: f64) -> Result<()> {
        self.add_bias(graph, allowed.pick(0.0, penalty))
    }

    /// The position of each key, ready to compare with [`Self::per_batch`] values.
    pub fn keys(&self, graph: &mut Graph) -> Result<Value> {
        graph.iota(sizes::<4>(graph, self.operands[1])?[1].clone())
    }

    /// An integer vector with one element per batch entry, ready to broadcast with scores.
    pub fn per_batch(graph: &mut Graph, vector: Value) -> Result<Value> {
        graph.cast(vector, DType::I64).and_then(|vector| along_axis(graph, vector, 0, 4))
    }

    /// Lets each query see keys up to `behind` before and `ahead` after itself. The first query is at `offset`.
    pub fn window(
        &mut self,
        graph: &mut Graph,
        offset: Formula,
        behind: Option<i64>,
        ahead: Option<i64>,
    ) -> Result<()> {
        let ([_, queries, ..], [_, keys, ..]) =
            (sizes::<4>(graph, self.operands[0])?, sizes::<4>(graph, self.operands[1])?);
        // A decoder's one new query is the last position, so nothing lies ahead of it.
        let ahead = ahead.filter(|_| !matches!(&offset, Formula::Size(offset) if offset + 1 == keys));
        let own = coordinates(graph, &[queries, keys], 0)? + offset;
        let lag = self.keys(graph).and_then(|keys| graph.compute(own - keys))?;
        if let Some(behind) = behind {
            self.mask(graph, !lag.above(behind), f64::NEG_INFINITY)?;
        }
        ahead.map_or(Ok(()), |ahead| self.mask(graph, !lag.below(-ahead), f64::NEG_INFINITY))
    }

    fn scale(&self, graph: &Graph) -> Result<f64> {
        let [.., depth] = sizes::<4>(graph, self.operands[0])?;
        Ok(self.scale.unwrap_or_else(|| (graph.guards.pin(&depth) as f64).sqrt().recip()))
    }

    /// Keys or values as `[batch, heads, keys, depth]`, repeated for the queries that share them.
    fn for_each_head(&self, graph: &mut Graph, x: Value) -> Result<Value> {
        let sharing = &sizes::<4>(graph, self.operands[0])?[2] / &sizes::<4>(graph, x)?[2];
        repeat(graph, x, 2, sharing).and_then(|x| swap_heads(graph, x))
    }

    /// The scaled products `[batch, heads, queries, keys]`, in a type wide enough for them.
    pub fn products(&self, graph: &mut Graph) -> Result<Value> {
        let wide = graph.dtype(self.operands[0]).accumulator();
        let q = graph.cast(self.operands[0], wide).and_then(|q| swap_heads(graph, q))?;
        let k = graph.cast(self.operands[1], wide).and_then(|k| self.for_each_head(graph, k))?;
        let products = graph.move_axis(k, 2, 3).and_then(|k| graph.matmul(q, k))?;
        graph.compute(products * self.scale(graph)?)
    }

    /// The products, then those capped, then biased, then as weights. A row that sees no key weighs nothing.
    pub fn stages(&self, graph: &mut Graph) -> Result<[Value; 4]> {
        let products = self.products(graph)?;
        let ([batch, heads, queries, keys], wide) = (sizes(graph, products)?, graph.dtype(products));
        let capped = self.cap.map_or(Ok(products), |cap| graph.compute((products / cap).apply(Unary::Tanh) * cap))?;
        let biased = self.bias.map_or(Ok(capped), |bias| graph.compute(capped + bias.to(wide)))?;
        let mut scores = vec![biased];
        if let Some(sink) = self.sink {
            let sink = graph.cast(sink, wide).and_then(|sink| along_axis(graph, sink, 1, 4))?;
            scores.push(graph.broadcast(sink, &[batch, heads, queries, Dim::ONE])?);
        }
        let weights = graph.concat(&scores, 3).and_then(|scores| graph.softmax(scores, 3))?;
        let weights = fit(graph, weights, 3, keys, 0.0)?;
        Ok([products, capped, biased, graph.compute(weights.equals(weights).pick(weights, 0.0))?])
    }

    /// The values mixed by `weights [batch, heads, queries, keys]`.
    pub fn mix(&self, graph: &mut Graph, weights: Value) -> Result<Value> {
        let v = graph.cast(self.operands[2], graph.dtype(weights)).and_then(|v| self.for_each_head(graph, v))?;
        let mixed = graph.matmul(weights, v).and_then(|mixed| graph.cast(mixed, graph.dtype(self.operands[0])))?;
        swap_heads(graph, mixed)
    }

    pub fn finish(&self, graph: &mut Graph) -> Result<Value> {
        if self.cap.is_some() || self.sink.is_some() {
            let [.., weights] = self.stages(graph)?;
            return self.mix(graph, weights);
        }
        let [q, k, v] = self.operands;
        let v = graph.cast(v, graph.dtype(q))?;
        graph.attention([q, k, v], self.bias, self.scale(graph)?, self.bias.is_some())
    }
}

/// Turns pairs of `x`'s leading depths by angles whose `cos` and `sin` are `[batch, positions, pairs]`.
///
/// A pair is two neighbours if `interleaved`, else one depth from each half.
pub fn rotate(graph: &mut Graph, x: Value, [cos, sin]: [Value; 2], interleaved: bool) -> Result<Value> {
    let ([.., depth], [.., pairs]) = (sizes::<4>(graph, x)?, sizes::<3>(graph, cos)?);
    let (cos, sin) = (graph.unsqueeze(cos, 2)?, graph.unsqueeze(sin, 2)?);
    let (second, step) = if interleaved { (Dim::ONE, 2) } else { (pairs.clone(), 1) };
    let (a, b) = (graph.slice(x, 3, 0, &pairs, step)?, graph.slice(x, 3, second, &pairs, step)?);
    let mut parts = vec![graph.compute(a * cos - b * sin)?, graph.compute(a * sin + b * cos)?];
    if interleaved {
        parts = vec![stack(graph, &parts, 4).and_then(|pairs| join_axes(graph, pairs, 3))?];
    }
    parts.push(graph.slice(x, 3, &pairs * 2, depth - &pairs * 2, 1)?);
    graph.concat(&parts, 3)
}

/// `cache` with `update` written along `axis`, in each batch entry from its own position in `starts` on.
pub fn write_cache(graph: &mut Graph, [cache, update, starts]: [Value; 3], axis: usize, wraps: bool) -> Result<Value> {
    let shape = graph.shape(update).to_vec();
    let positions = along_axis(graph, starts, 0, shape.len())?.to(DType::I64) + coordinates(graph, &shape, axis)?;
    let positions = if wraps { positions.combine(Binary::Mod, &graph.shape(cache)[axis]) } else { positions };
    let positions = graph.compute(positions).and_then(|positions| graph.broadcast(positions, &shape))?;
    scatter_elements(graph, [cache, positions, update], axis, None)
}
