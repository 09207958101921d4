//! Evaluates chess positions with a network of Leela Chess Zero's.
//!
//! ```no_run
//! use corten::chess::Evaluator;
//!
//! let evaluator = Evaluator::load("network.pb.gz", &corten::Options::default())?;
//! let results = evaluator.evaluate(&["startpos moves e2e4 c7c5".parse()?])?;
//! println!("Q is {}, and the best move is {:?}", results[0].q, results[0].policy[0]);
//! # Ok::<(), corten::Error>(())
//! ```

mod planes;
mod position;
mod symmetry;

use std::borrow::Borrow;
use std::path::Path;

use corten_formats::lc0::{self, MOVES, Output, PLANES};
use corten_ir::{Result, Tensor, bail};

use crate::{Model, Options};
use planes::{InputFormat, policy_index};
pub use position::Position;

/// What a network thinks of a position, for the side to move.
#[derive(Clone, Debug)]
pub struct Evaluation {
    /// The expected score, from -1 to 1.
    pub q: f32,
    /// The chances of a win, a draw and a loss, if the network gives them.
    pub wdl: Option<[f32; 3]>,
    /// The plies that the game is expected to last, if the network gives them.
    pub moves_left: Option<f32>,
    /// Every legal move in UCI's form with its probability, likeliest first.
    pub policy: Vec<(String, f32)>,
}

/// A network, owned or borrowed, with the way it takes positions. Any number of threads may use it at once.
pub struct Evaluator<M = Model> {
    model: M,
    format: InputFormat,
}

impl Evaluator {
    /// Longer lists of positions are run in parts, which bounds the memory.
    pub const LARGEST_BATCH: usize = 1024;

    pub fn load(path: impl AsRef<Path>, options: &Options) -> Result<Self> {
        Self::new(Model::load(path, options)?)
    }
}

impl<M: Borrow<Model>> Evaluator<M> {
    pub fn new(model: M) -> Result<Self> {
        let (kind, metadata) = (model.borrow().format(), model.borrow().metadata());
        match metadata.iter().find(|(key, _)| kind == lc0::FORMAT && key == lc0::INPUT_FORMAT) {
            Some((_, code)) => Ok(Self { format: InputFormat::numbered(code)?, model }),
            None => bail!(Model, "evaluating chess positions needs an Lc0 network, but this model is {kind}"),
        }
    }

    pub fn model(&self) -> &Model {
        self.model.borrow()
    }

    /// The network's input for these positions: `float32 [positions, 112, 8, 8]`.
    pub fn planes(&self, positions: &[Position]) -> Result<Tensor> {
        let mut planes = vec![[0.0; 64]; positions.len() * PLANES];
        positions.iter().zip(planes.chunks_mut(PLANES)).for_each(|(position, own)| self.format.encode(position, own));
        Tensor::new(&[positions.len(), PLANES, 8, 8], planes.into_flattened())
    }

    pub fn evaluate(&self, positions: &[Position]) -> Result<Vec<Evaluation>> {
        let mut evaluations = Vec::with_capacity(positions.len());
        for batch in positions.chunks(Evaluator::LARGEST_BATCH) {
            let planes = self.planes(batch)?;
            let results = self.model().run(self.model().inputs().iter().map(|port| (&port.name, planes.clone())))?;
            let read = |output: Output| {
                let whole = results.get(output.name()).filter(|result| result.len() == batch.len() * output.width());
                whole.map(Tensor::values::<f32>).transpose()
            };
            let (wdl, moves_left) = (read(Output::Wdl)?, read(Output::MovesLeft)?);
            let (Some(logits), Some(values)) = (read(Output::Policy)?, wdl.clone().or(read(Output::Value)?)) else {
                bail!(Model, "the model's results are not those of an Lc0 network")
            };
            for (row, position) in batch.iter().enumerate() {
                let wdl = wdl.as_ref().map(|all| all.as_chunks().0[row]);
                evaluations.push(Evaluation {
                    q: wdl.map_or_else(|| values[row], |[win, _, loss]| win - loss),
                    wdl,
                    moves_left: moves_left.as_ref().map(|all| all[row]),
                    policy: self.policy(position, &logits[row * MOVES..]),
                });
            }
        }
        Ok(evaluations)
    }

    /// The softmax of the legal moves' logits.
    fn policy(&self, position: &Position, logits: &[f32]) -> Vec<(String, f32)> {
        let symmetry = self.format.symmetry(position).for_moves();
        let scored = |step| (position.name(step), logits[policy_index(step, symmetry)]);
        let mut policy: Vec<(String, f32)> = position.moves().into_iter().map(scored).collect();
        policy.sort_by(|a, b| b.1.total_cmp(&a.1));
        let best = policy.first().map_or(0.0, |&(_, logit)| logit);
        policy.iter_mut().for_each(|(_, weight)| *weight = (*weight - best).exp());
        let total: f32 = policy.iter().map(|(_, weight)| weight).sum();
        policy.iter_mut().for_each(|(_, weight)| *weight /= total);
        policy
    }
}
