//! Shows a result as a ranking of classes.

use std::fmt;

use corten::{Quantization, Tensor};
use corten_tools::classes::{best, probabilities};
use corten_tools::text::table;
use serde::Serialize;

use crate::summary::Number;

#[derive(Serialize)]
struct Class {
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    label: Option<String>,
    score: Number,
    /// The score itself if the scores are probabilities already, else their softmax. Plain integers have none.
    #[serde(skip_serializing_if = "Option::is_none")]
    probability: Option<f32>,
}

/// The best classes of one row of scores, best first.
#[derive(Serialize)]
pub(crate) struct Ranking(Vec<Class>);

/// A ranking of the `top` classes for each row of `classes` scores.
pub(crate) fn rank(
    (scores, quantization): (&Tensor, Option<Quantization>),
    classes: usize,
    top: usize,
    labels: Option<&[String]>,
) -> Vec<Ranking> {
    let mut reals = scores.to_floats();
    if let Some(Quantization { scale, zero_point }) = quantization {
        reals.iter_mut().for_each(|score| *score = (*score - zero_point as f64) * scale.0);
    }
    // Quantised shares that are under half a step are lost.
    let slack = quantization.map_or(0.01, |own| (own.scale.0 * classes as f64 / 2.0).clamp(0.01, 0.9));
    let ranking = |(row, reals): (usize, &[f64])| {
        let probabilities = (scores.dtype().is_float() || quantization.is_some()).then(|| probabilities(reals, slack));
        let class = |index: usize| Class {
            index,
            label: labels.map(|labels| labels[index].clone()),
            score: Number(scores.get(row * classes + index), scores.dtype()),
            probability: probabilities.as_ref().map(|all| all[index] as f32).filter(|value| value.is_finite()),
        };
        Ranking(best(reals, top).into_iter().map(class).collect())
    };
    reals.chunks_exact(classes).enumerate().map(ranking).collect()
}

impl fmt::Display for Ranking {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let row = |class: &Class| {
            [
                class.probability.map_or_else(String::new, |probability| format!("{:5.1}%", 100.0 * probability)),
                class.label.clone().unwrap_or_default(),
                format!("class {}", class.index),
                format!("score {}", class.score),
            ]
        };
        table(f, self.0.iter().map(row))
    }
}
