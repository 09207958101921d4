//! The policy, value and moves-left heads.

use std::mem::take;

use corten_ir::{Result, Tensor, Unary, Value, ensure};

use super::builder::Builder;
use super::header::{Activation, Policy};
use super::moves::{self, MOVES, Move};
use super::proto::{PolicyHead, ScalarHead, Weights};
use crate::layers::shapes::{flatten_from, transpose_matrices};

/// The planes of a convolutional policy that hold moves.
const POLICY_PLANES: usize = 73;

pub struct Heads {
    policy: PolicyHead,
    value: ScalarHead,
    moves_left: ScalarHead,
}

impl Heads {
    /// Of several heads, takes those that Lc0 plays with by default.
    pub fn take_from(weights: &mut Weights) -> Self {
        let policy = match weights.policy_heads.take() {
            Some(heads) if heads.vanilla.weights.is_present() => heads.vanilla,
            Some(heads) => PolicyHead { weights: heads.weights, bias: heads.bias, ..heads.vanilla },
            None => PolicyHead {
                weights: take(&mut weights.policy_weights),
                bias: take(&mut weights.policy_bias),
                query_weights: take(&mut weights.policy_query_weights),
                query_bias: take(&mut weights.policy_query_bias),
                key_weights: take(&mut weights.policy_key_weights),
                key_bias: take(&mut weights.policy_key_bias),
                promotion: take(&mut weights.policy_promotion),
                encoders: take(&mut weights.policy_encoders),
                encoder_heads: weights.policy_encoder_heads,
                hidden: take(&mut weights.policy_hidden),
                convolution: take(&mut weights.policy_convolution),
            },
        };
        let value = weights.value_heads.take().map(|heads| heads.winner).unwrap_or_else(|| ScalarHead {
            embedding_weights: take(&mut weights.value_embedding_weights),
            embedding_bias: take(&mut weights.value_embedding_bias),
            hidden_weights: take(&mut weights.value_hidden_weights),
            hidden_bias: take(&mut weights.value_hidden_bias),
            weights: take(&mut weights.value_weights),
            bias: take(&mut weights.value_bias),
            convolution: take(&mut weights.value_convolution),
        });
        let moves_left = ScalarHead {
            embedding_weights: take(&mut weights.moves_embedding_weights),
            embedding_bias: take(&mut weights.moves_embedding_bias),
            hidden_weights: take(&mut weights.moves_hidden_weights),
            hidden_bias: take(&mut weights.moves_hidden_bias),
            weights: take(&mut weights.moves_weights),
            bias: take(&mut weights.moves_bias),
            convolution: take(&mut weights.moves_convolution),
        };
        Self { policy, value, moves_left }
    }
}

impl Builder<'_> {
    pub fn heads(&mut self, x: Value, heads: &Heads) -> Result<Vec<Value>> {
        let policy = self.part("policy head", |net| net.policy(x, &heads.policy))?;
        let value = self.part("value head", |net| match net.header.has_wdl {
            true => net.scalars(x, &heads.value, 3, Activation::None).and_then(|wdl| net.graph.softmax(wdl, 1)),
            false => net.scalars(x, &heads.value, 1, Activation::Plain(Unary::Tanh)),
        })?;
        let mut outputs = vec![policy, value];
        if self.header.has_moves_left {
            outputs.push(self.part("moves-left head", |net| net.scalars(x, &heads.moves_left, 1, Activation::Relu))?);
        }
        Ok(outputs)
    }

    fn scalars(&mut self, x: Value, head: &ScalarHead, count: usize, last: Activation) -> Result<Value> {
        let (activation, hidden) = (self.header.activation, [&head.hidden_weights, &head.hidden_bias]);
        let x = if self.header.has_attention_body {
            let x = self.dense(x, [&head.embedding_weights, &head.embedding_bias], activation)?;
            flatten_from(self.graph, x, 1).and_then(|x| self.dense(x, hidden, activation))?
        } else {
            let x = self.convolve(x, &head.convolution, 1, activation)?;
            self.dense_by_channel(x, hidden, activation)?
        };
        self.dense(x, [&head.weights, &head.bias], last).and_then(|y| self.expect(y, count))
    }

    fn expect(&self, x: Value, count: usize) -> Result<Value> {
        ensure!(self.channels(x).is(count as i64), Model, "it gives {:?} numbers, not {count}", self.channels(x));
        Ok(x)
    }

    fn policy(&mut self, x: Value, head: &PolicyHead) -> Result<Value> {
        let activation = self.header.activation;
        match self.header.policy {
            Policy::Dense => {
                let x = self.convolve(x, &head.convolution, 1, activation)?;
                let logits = self.dense_by_channel(x, [&head.weights, &head.bias], Activation::None)?;
                self.expect(logits, MOVES)
            }
            Policy::Convolution => {
                let x = self.convolve(x, &head.hidden, 3, activation)?;
                let x = self.convolve(x, &head.convolution, 3, Activation::None)?;
                let planes = self.graph.guards.pin(&self.channels(x)) as usize;
                ensure!(planes >= POLICY_PLANES, Model, "it gives {planes} planes, which cannot hold every move");
                self.pick(x, moves::ALL.iter().filter_map(|step| Some(step.from * planes + step.plane()?)))
            }
            Policy::Attention => self.attention_policy(x, head),
        }
    }

    fn attention_policy(&mut self, x: Value, head: &PolicyHead) -> Result<Value> {
        let activation = if self.header.has_attention_body { self.header.activation } else { Activation::Selu };
        let mut x = self.dense(x, [&head.weights, &head.bias], activation)?;
        for layer in &head.encoders {
            x = self.encode(x, layer, head.encoder_heads, 1.0, activation)?;
        }
        let queries = self.dense(x, [&head.query_weights, &head.query_bias], Activation::None)?;
        let keys = self.dense(x, [&head.key_weights, &head.key_bias], Activation::None)?;
        let depth = self.graph.guards.pin(&self.channels(keys)) as f64;
        let pairs = transpose_matrices(self.graph, keys).and_then(|keys| self.graph.matmul(queries, keys))?;
        let pairs = self.graph.compute(pairs * depth.sqrt().recip())?;

        // Each square of the last rank adds a number for the new piece, and one for promoting at all.
        let extras = self.graph.slice(keys, 1, 56, 8, 1).and_then(|keys| self.project(keys, &head.promotion))?;
        let extras = self.expect(extras, 4)?;
        let (plain, promotions) = moves::ALL.split_at(moves::ALL.partition_point(|step| step.promotion.is_none()));
        let pair = |step: &Move| step.from * 64 + step.to;
        let by_piece =
            self.pick(extras, promotions.iter().filter_map(|m| Some(m.to % 8 * 4 + m.promotion? as usize)))?;
        let by_square = self.pick(extras, promotions.iter().map(|step| step.to % 8 * 4 + 3))?;
        let (plain, steps) =
            (self.pick(pairs, plain.iter().map(pair))?, self.pick(pairs, promotions.iter().map(pair))?);
        let promotions = self.graph.compute(steps + (by_piece + by_square))?;
        self.graph.concat(&[plain, promotions], 1)
    }

    /// The elements at these row-major `positions` of each of the batch's entries.
    fn pick(&mut self, x: Value, positions: impl Iterator<Item = usize>) -> Result<Value> {
        let positions: Vec<i64> = positions.map(|position| position as i64).collect();
        let positions = self.graph.constant(Tensor::new(&[positions.len()], positions)?);
        flatten_from(self.graph, x, 1).and_then(|all| self.graph.gather(all, positions, 1))
    }
}
