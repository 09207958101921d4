//! Reads a result as scores, and ranks its classes.

use std::fmt;
use std::path::Path;

use corten::{Result, Tensor};
use corten_ir::{ensure, error};
use serde::Serialize;

use crate::summary::Number;
use crate::text::table;

/// One label a line, the first being class 0.
pub(crate) fn read_labels(path: &Path) -> Result<Vec<String>> {
    let text = std::fs::read_to_string(path).map_err(|cause| error!(Io, "cannot read {}: {cause}", path.display()))?;
    let lines = text.trim_start_matches('\u{feff}').trim_end().lines().flat_map(|line| line.split('\r'));
    let labels: Vec<String> = lines.map(|line| line.trim().to_owned()).collect();
    ensure!(!labels.is_empty(), Input, "{} holds no labels", path.display());
    Ok(labels)
}

/// The number of classes: the size of the last axis that has more than one, which lets `[1, 1000, 1, 1]` pass.
pub(crate) fn count(scores: &Tensor) -> Option<usize> {
    let after_batch = &scores.shape()[usize::from(scores.shape().len() > 1)..];
    after_batch.iter().copied().rfind(|&size| size > 1).filter(|_| !scores.is_empty())
}

#[derive(Serialize)]
struct Class {
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    label: Option<String>,
    score: Number,
    /// The score itself if the scores are probabilities already, else their softmax. Integer scores have none.
    #[serde(skip_serializing_if = "Option::is_none")]
    probability: Option<f32>,
}

/// The best classes of one row of scores, best first.
#[derive(Serialize)]
pub(crate) struct Ranking(Vec<Class>);

/// A ranking of the `top` classes for each row of `classes` scores.
pub(crate) fn rank(scores: &Tensor, classes: usize, top: usize, labels: Option<&[String]>) -> Vec<Ranking> {
    let ranking = |(row, values): (usize, &[f64])| {
        let key = |index: usize| if values[index].is_nan() { f64::NEG_INFINITY } else { values[index] };
        let mut order: Vec<usize> = (0..classes).collect();
        order.sort_by(|&a, &b| key(b).total_cmp(&key(a)));
        let probabilities = scores.dtype().is_float().then(|| probabilities(values));
        let class = |&index: &usize| Class {
            index,
            label: labels.map(|labels| labels[index].clone()),
            score: Number(scores.get(row * classes + index), scores.dtype()),
            probability: probabilities.as_ref().map(|all| all[index] as f32).filter(|value| value.is_finite()),
        };
        Ranking(order.iter().take(top).map(class).collect())
    };
    scores.to_floats().chunks_exact(classes).enumerate().map(ranking).collect()
}

fn probabilities(scores: &[f64]) -> Vec<f64> {
    if scores.iter().all(|&score| score >= 0.0) && (scores.iter().sum::<f64>() - 1.0).abs() < 1e-2 {
        return scores.to_vec();
    }
    let most = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let total: f64 = scores.iter().map(|score| (score - most).exp()).sum();
    scores.iter().map(|score| (score - most).exp() / total).collect()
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
