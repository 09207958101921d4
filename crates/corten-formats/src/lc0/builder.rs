//! The layers that bodies and heads share. A board is `[batch, 64, channels]`.

use corten_ir::{DType, Dim, Graph, Math, Result, Unary, Value, Window, ensure};

use super::header::{Activation, Header};
use super::layer::Layer;
use super::proto::{Convolution, Encoder, FeedForward, Smolgen, Weights};
use crate::layers::shapes::{flatten_from, join_axes, reshape, split_axis, transpose_matrices};
use crate::layers::windows::kernel_first;

pub struct Builder<'a> {
    pub graph: &'a mut Graph,
    pub header: &'a Header,
    pub weights: &'a Weights,
}

impl Builder<'_> {
    /// Names the nodes that `build` adds, and its errors.
    pub fn part<T>(&mut self, name: &str, build: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.graph.origin = Some(name.into());
        build(self).map_err(|error| error.within(name))
    }

    /// The layer as `[rows, columns..]`, with as many rows as it fills.
    pub fn rows(&mut self, layer: &Layer, columns: &[Dim]) -> Result<Value> {
        ensure!(layer.is_present(), Model, "its weights are missing");
        let all = self.graph.constant(layer.tensor()?);
        reshape(self.graph, all, [&[Dim::fixed(-1)], columns].concat())
    }

    /// One number for each channel of `x`.
    fn per_channel(&mut self, x: Value, layer: &Layer, absent: f64) -> Result<Value> {
        if !layer.is_present() {
            return self.graph.scalar(DType::F32, absent);
        }
        let all = self.graph.constant(layer.tensor()?);
        self.graph.reshape(all, &[self.channels(x)])
    }

    pub fn channels(&self, x: Value) -> Dim {
        self.graph.shape(x)[self.graph.rank(x) - 1].clone()
    }

    pub fn activate(&mut self, activation: Activation, x: Value) -> Result<Value> {
        self.graph.compute(activation.of(x))
    }

    pub fn project(&mut self, x: Value, weights: &Layer) -> Result<Value> {
        let weights = self.rows(weights, &[self.channels(x)])?;
        let weights = transpose_matrices(self.graph, weights)?;
        self.graph.matmul(x, weights)
    }

    pub fn dense(&mut self, x: Value, [weights, bias]: [&Layer; 2], activation: Activation) -> Result<Value> {
        let product = self.project(x, weights)?;
        self.finish(product, bias, activation)
    }

    /// A dense layer over a whole board, whose weights take the channels first.
    pub fn dense_by_channel(
        &mut self,
        x: Value,
        [weights, bias]: [&Layer; 2],
        activation: Activation,
    ) -> Result<Value> {
        let weights = self.rows(weights, &[self.channels(x), 64.into()])?;
        let weights = self.graph.transpose(weights, &[2, 1, 0]).and_then(|rows| join_axes(self.graph, rows, 0))?;
        let product = flatten_from(self.graph, x, 1).and_then(|x| self.graph.matmul(x, weights))?;
        self.finish(product, bias, activation)
    }

    fn finish(&mut self, product: Value, bias: &Layer, activation: Activation) -> Result<Value> {
        let bias = self.per_channel(product, bias, 0.0)?;
        self.graph.compute(product + bias).and_then(|sum| self.activate(activation, sum))
    }

    pub fn convolve(&mut self, x: Value, layer: &Convolution, side: usize, activation: Activation) -> Result<Value> {
        let weights = self.rows(&layer.weights, &[self.channels(x), side.into(), side.into()])?;
        let (image, weights) = (split_axis(self.graph, x, 1, 8)?, kernel_first(self.graph, weights)?);
        let padding = vec![Dim::from(side / 2); 2];
        let window = Window { before: padding.clone(), after: padding, ..Window::new(&[side, side]) };
        let mut y = self.graph.conv(image, weights, window, 1)?;
        let mut shift = self.per_channel(y, &layer.bias, 0.0)?;
        if layer.means.is_present() {
            let (means, variances) =
                (self.per_channel(y, &layer.means, 0.0)?, self.per_channel(y, &layer.variances, 1.0)?);
            let (gamma, beta) = (self.per_channel(y, &layer.gamma, 1.0)?, self.per_channel(y, &layer.beta, 0.0)?);
            let scale = self.graph.compute(gamma / (variances + 1e-5).apply(Unary::Sqrt))?;
            (y, shift) = (self.graph.compute(y * scale)?, self.graph.compute((shift - means) * scale + beta)?);
        }
        let y = self.graph.compute(y + shift).and_then(|y| self.activate(activation, y))?;
        join_axes(self.graph, y, 1)
    }

    pub fn norm(&mut self, x: Value, [gamma, beta]: [&Layer; 2], epsilon: f64) -> Result<Value> {
        let (gamma, beta) = (self.per_channel(x, gamma, 1.0)?, self.per_channel(x, beta, 0.0)?);
        let normal = self.graph.norm(x, true, epsilon)?;
        self.graph.compute(normal * gamma + beta)
    }

    pub fn feed_forward(&mut self, x: Value, layers: &FeedForward, activation: Activation) -> Result<Value> {
        let hidden = self.dense(x, [&layers.hidden_weights, &layers.hidden_bias], activation)?;
        self.dense(hidden, [&layers.weights, &layers.bias], Activation::None)
    }

    /// The norm of `x + share * change`.
    pub fn merge(&mut self, x: Value, change: Value, share: f64, norm: [&Layer; 2]) -> Result<Value> {
        let sum = self.graph.compute(change * share + x)?;
        self.norm(sum, norm, if self.header.has_dense_embedding { 1e-3 } else { 1e-6 })
    }

    /// A transformer layer. `share` weighs each of its two parts against the skip connection.
    pub fn encode(&mut self, x: Value, layer: &Encoder, heads: u32, share: f64, usual: Activation) -> Result<Value> {
        let own = &layer.attention;
        let is_relative = [&own.relative_queries, &own.relative_keys, &own.relative_values].map(Layer::is_present);
        ensure!(!is_relative.contains(&true), Unsupported, "relative position weights");
        ensure!(heads > 0, Model, "the number of attention heads is missing");
        let heads = heads as usize;
        let mut split =
            |layer| self.dense(x, layer, Activation::None).and_then(|all| split_axis(self.graph, all, 2, heads));
        let q = split([&own.query_weights, &own.query_bias])?;
        let k = split([&own.key_weights, &own.key_bias])?;
        let v = split([&own.value_weights, &own.value_bias])?;
        let activation = self.header.smolgen_activation.unwrap_or(usual);
        let bias = own.smolgen.as_ref().map(|smolgen| self.smolgen(x, smolgen, heads, activation)).transpose()?;
        let depth = self.graph.guards.pin(&self.channels(q)) as f64;
        let mixed = self.graph.attention([q, k, v], bias, depth.sqrt().recip(), false)?;
        let mixed = join_axes(self.graph, mixed, 2)?;
        let change = self.dense(mixed, [&own.weights, &own.bias], Activation::None)?;
        let x = self.merge(x, change, share, [&layer.attention_gamma, &layer.attention_beta])?;
        let change = self.feed_forward(x, &layer.ffn, self.header.ffn_activation.unwrap_or(usual))?;
        self.merge(x, change, share, [&layer.ffn_gamma, &layer.ffn_beta])
    }

    /// The attention's bias `[batch, heads, 64, 64]`, generated from the whole board.
    fn smolgen(&mut self, x: Value, layers: &Smolgen, heads: usize, activation: Activation) -> Result<Value> {
        let x = self.project(x, &layers.compression).and_then(|x| flatten_from(self.graph, x, 1))?;
        let x = self.dense(x, [&layers.first_weights, &layers.first_bias], activation)?;
        let x = self.norm(x, [&layers.first_gamma, &layers.first_beta], 1e-3)?;
        let x = self.dense(x, [&layers.second_weights, &layers.second_bias], activation)?;
        let x = self.norm(x, [&layers.second_gamma, &layers.second_beta], 1e-3)?;
        let x = split_axis(self.graph, x, 1, heads).and_then(|x| self.project(x, &self.weights.smolgen))?;
        split_axis(self.graph, x, 2, 64)
    }
}
