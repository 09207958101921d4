//! From the input planes to the board that the heads read: a residual tower, a transformer, or one after the other.

use corten_ir::{Binary, DType, Dim, Math, Reduction, Result, Tensor, Unary, Value};

use super::builder::Builder;
use super::header::Activation;
use super::moves::Move;
use super::proto::Residual;
use crate::layers::shapes::{flatten_from, join_axes, split, split_axis, transpose_matrices};
use crate::layers::windows::channels_last;

/// The planes that show the current position's pieces.
const PIECE_PLANES: usize = 12;

impl Builder<'_> {
    pub fn body(&mut self, planes: Value) -> Result<Value> {
        let (header, weights) = (self.header, self.weights);
        let mut x = channels_last(self.graph, planes).and_then(|x| join_axes(self.graph, x, 1))?;
        let has_tower = !header.has_attention_body || !weights.blocks.is_empty();
        if has_tower {
            x = self.part("input convolution", |net| net.convolve(x, &weights.stem, 3, header.activation))?;
        }
        for (number, block) in weights.blocks.iter().enumerate() {
            x = self.part(&format!("residual block {number}"), |net| net.residual(x, block))?;
        }
        if header.has_attention_body {
            let share = (2.0 * weights.encoders.len() as f64).powf(-0.25);
            x = self.part("embedding", |net| {
                let tokens = if has_tower { x } else { net.with_positions(x)? };
                net.embed(tokens, share)
            })?;
            for (number, layer) in weights.encoders.iter().enumerate() {
                let encode = |net: &mut Self| net.encode(x, layer, weights.heads, share, header.activation);
                x = self.part(&format!("encoder {number}"), encode)?;
            }
        }
        Ok(x)
    }

    fn residual(&mut self, x: Value, block: &Residual) -> Result<Value> {
        let activation = self.header.activation;
        let hidden = self.convolve(x, &block.first, 3, activation)?;
        let mut change = self.convolve(hidden, &block.second, 3, Activation::None)?;
        if let Some(layers) = &block.excitation {
            let means = self.graph.reduce(Reduction::Mean, change, &[1])?;
            let (both, channels) = (self.feed_forward(means, layers, activation)?, self.channels(change));
            let halves = split(self.graph, both, 2, &[channels.clone(), channels])?;
            change = self.graph.compute(change * halves[0].apply(Unary::Sigmoid) + halves[1])?;
        }
        self.graph.compute(change + x).and_then(|sum| self.activate(activation, sum))
    }

    /// Appends to each square the values that tell it from the others.
    fn with_positions(&mut self, x: Value) -> Result<Value> {
        let positions = if self.header.has_dense_embedding {
            let pieces = self.graph.slice(x, 2, 0, PIECE_PLANES, 1).and_then(|x| flatten_from(self.graph, x, 1))?;
            let layer = [&self.weights.position_weights, &self.weights.position_bias];
            self.dense(pieces, layer, Activation::None).and_then(|all| split_axis(self.graph, all, 1, 64))?
        } else {
            let reach = |pair: usize| match (Move { from: pair / 64, to: pair % 64, promotion: None }) {
                Move { from, to, .. } if from == to => (-1.0).into(),
                step => step.plane().is_some().into(),
            };
            let table = self.graph.constant(Tensor::from_fn(DType::F32, &[64, 64], reach)?);
            self.graph.broadcast(table, &[self.graph.shape(x)[0].clone(), 64.into(), 64.into()])?
        };
        self.graph.concat(&[x, positions], 2)
    }

    fn embed(&mut self, x: Value, share: f64) -> Result<Value> {
        let (header, weights) = (self.header, self.weights);
        let mut x = self.dense(x, [&weights.embedding_weights, &weights.embedding_bias], header.activation)?;
        if header.has_dense_embedding {
            x = self.norm(x, [&weights.embedding_gamma, &weights.embedding_beta], 1e-3)?;
        }
        for (gate, op) in [(&weights.multiplying_gate, Binary::Mul), (&weights.adding_gate, Binary::Add)] {
            if gate.is_present() {
                let gate = self.rows(gate, &[Dim::fixed(64)]).and_then(|gate| transpose_matrices(self.graph, gate))?;
                x = self.graph.binary(op, x, gate)?;
            }
        }
        if !header.has_dense_embedding {
            return Ok(x);
        }
        let change =
            self.feed_forward(x, &weights.embedding_ffn, header.ffn_activation.unwrap_or(header.activation))?;
        self.merge(x, change, share, [&weights.embedding_ffn_gamma, &weights.embedding_ffn_beta])
    }
}
