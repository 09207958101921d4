//! A classifier's labels, and the ranking of its scores.

use std::collections::BTreeMap;
use std::path::Path;

use corten::{Result, Tensor};
use corten_ir::{ensure, error};

use crate::text_file::read_lines;

/// A file with one name a line, perhaps after its index.
pub struct Labels {
    lines: Vec<String>,
    /// If every line starts with a number of its own.
    numbered: Option<BTreeMap<usize, String>>,
}

impl Labels {
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let lines = read_lines(path.as_ref())?;
        ensure!(!lines.is_empty(), Input, "{} holds no labels", path.as_ref().display());
        let filled = lines.iter().filter(|line| !matches!(line.as_str(), "" | "{" | "}"));
        let numbered: Option<BTreeMap<_, _>> = filled.clone().map(|line| split_index(line)).collect();
        Ok(Self { numbered: numbered.filter(|numbered| numbered.len() == filled.count()), lines })
    }

    pub fn count(&self) -> usize {
        self.numbered.as_ref().map_or(self.lines.len(), BTreeMap::len)
    }

    /// As [`for_classes`](Self::for_classes), with an error that says why not.
    pub fn fitted(&self, classes: usize) -> Result<Vec<String>> {
        let (count, advice) = (self.count(), self.advice(classes));
        let unfit = || error!(Input, "there are {count} labels, but the model has {classes} classes{advice}");
        self.for_classes(classes).ok_or_else(unfit)
    }

    /// What to add to the message that the labels do not suit so many classes.
    pub fn advice(&self, classes: usize) -> &'static str {
        if self.count() + 1 == classes { "\nIf its class 0 is a background, add a first line for that." } else { "" }
    }

    /// A name for each of so many classes, if the labels can be meant for them.
    pub fn for_classes(&self, classes: usize) -> Option<Vec<String>> {
        let Some(numbered) = &self.numbered else { return in_order(&self.lines, classes) };
        let (first, last) = (*numbered.first_key_value()?.0, *numbered.last_key_value()?.0);
        if last.checked_add(1) == Some(classes) {
            return Some((0..classes).map(|class| numbered.get(&class).cloned().unwrap_or_default()).collect());
        }
        match first <= 1 && last - first == numbered.len() - 1 {
            true => in_order(&Vec::from_iter(numbered.values().cloned()), classes),
            // The numbers are part of the names, as in "90 degrees".
            false => in_order(&self.lines, classes),
        }
    }
}

/// TensorFlow's lists start with a class that other models lack.
fn in_order(names: &[String], classes: usize) -> Option<Vec<String>> {
    let surplus =
        names.len().checked_sub(classes).filter(|&surplus| surplus <= usize::from(is_background(&names[0])))?;
    Some(names[surplus..].to_vec())
}

pub(crate) fn is_background(name: &str) -> bool {
    ["background", "dummy", "???"].contains(&name.trim_matches('_').to_lowercase().as_str())
}

/// Splits `3 cat`, `3: cat`, `3,cat` and a line of Python's `{3: 'cat',`.
fn split_index(line: &str) -> Option<(usize, String)> {
    let (index, name) = line.trim_start_matches('{').split_once([' ', '\t', ':', ','])?;
    let name = name.trim_start_matches([' ', '\t', ':']);
    let unquoted = |quote: char| name.trim_end_matches([',', '}']).strip_prefix(quote)?.strip_suffix(quote);
    let name = unquoted('\'').or_else(|| unquoted('"')).unwrap_or(name);
    Some((index.trim_matches('"').trim_end_matches('.').parse().ok()?, name.to_owned())).filter(|_| !name.is_empty())
}

/// The number of classes: the size of the last axis that has more than one, which lets `[1, 1000, 1, 1]` pass.
pub fn count(scores: &Tensor) -> Option<usize> {
    let after_batch = &scores.shape()[usize::from(scores.shape().len() > 1)..];
    after_batch.iter().copied().rfind(|&size| size > 1).filter(|_| !scores.is_empty())
}

/// The `top` classes of one row of scores, best first. Of equals the lower class wins, and NaN comes last.
pub fn best(scores: &[f64], top: usize) -> Vec<usize> {
    let key = |class: usize| if scores[class].is_nan() { f64::NEG_INFINITY } else { scores[class] + 0.0 };
    let order = |&a: &usize, &b: &usize| key(b).total_cmp(&key(a)).then(a.cmp(&b));
    let mut classes = Vec::from_iter(0..scores.len());
    if top < classes.len() {
        classes.select_nth_unstable_by(top, order);
        classes.truncate(top);
    }
    classes.sort_by(order);
    classes
}

/// The scores themselves if they add up to one within `slack`, else their softmax.
pub fn probabilities(scores: &[f64], slack: f64) -> Vec<f64> {
    if scores.iter().all(|&score| score >= 0.0) && (scores.iter().sum::<f64>() - 1.0).abs() < slack {
        return scores.to_vec();
    }
    let most = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let total: f64 = scores.iter().map(|score| (score - most).exp()).sum();
    scores.iter().map(|score| (score - most).exp() / total).collect()
}
