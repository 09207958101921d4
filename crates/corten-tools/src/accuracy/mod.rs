//! How often a classifier is right on a set of pictures, and what it confuses.

mod batches;
mod dataset;

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Instant;

use clap::Args;
use corten::{Model, Result};
use corten_ir::{bail, ensure};
use serde::Serialize;

use self::batches::Batcher;
use self::dataset::Dataset;
use crate::classes::{self, Labels};
use crate::inputs::PictureArgs;
use crate::text::{clipped, counted, headed, printable, section, some_of};

const MOST_LISTED: usize = 10;

#[derive(Args, Clone, Default)]
pub struct AccuracyArgs {
    /// The model's classes' names, one a line, which the folders' names are looked up in
    #[arg(short, long, value_name = "FILE")]
    pub labels: Option<PathBuf>,

    /// In place of class folders: lines such as `cat/1.jpg 281` or `1.jpg,cat`, or one class a line for the pictures in
    /// the order of their names
    #[arg(long, value_name = "FILE")]
    pub list: Option<PathBuf>,

    /// Added to the data set's class numbers, such as 1 for a model whose class 0 is a background
    #[arg(long, value_name = "N", default_value_t = 0, allow_negative_numbers = true)]
    pub offset: i64,

    /// Pictures in each call, if the model leaves that open [default: 16]
    #[arg(long, value_name = "N")]
    pub batch: Option<NonZeroUsize>,

    /// Try only this many pictures, spread evenly over the set
    #[arg(long, value_name = "N")]
    pub limit: Option<NonZeroUsize>,

    /// The output that holds the scores, if the model has several
    #[arg(long, value_name = "NAME")]
    pub scores: Option<String>,

    #[command(flatten)]
    pub picture: PictureArgs,
}

#[derive(Serialize)]
pub struct Accuracy {
    /// Those that were classified. Unreadable ones count in no figure.
    pub pictures: usize,
    pub top1: f64,
    pub top5: f64,
    pub top1_correct: usize,
    pub top5_correct: usize,
    pub batch: usize,
    pub seconds: f64,
    /// How the first picture was prepared.
    pub preparation: String,
    /// How the data set's classes were matched with the model's.
    pub matching: String,
    /// A hint, if the model mostly answers with the class next to the right one.
    pub likely_offset: Option<i64>,
    /// Every mistake that was made, the most frequent first.
    pub confusions: Vec<Confusion>,
    pub unreadable: Vec<Unreadable>,
    /// Files that are no pictures, or that lie in no class's folder.
    pub skipped: Vec<String>,
}

#[derive(Serialize)]
pub struct Confusion {
    pub truth: Class,
    pub answer: Class,
    pub count: usize,
    /// How many pictures the true class has.
    pub of: usize,
    pub example: String,
}

#[derive(Serialize)]
pub struct Class {
    pub index: usize,
    pub label: Option<String>,
}

#[derive(Serialize)]
pub struct Unreadable {
    pub file: String,
    pub problem: String,
}

/// Classifies the pictures under `folder`, which may also be a list that lies beside them. `progress` is told how many
/// are done and how many there are, and may stop the work by failing.
pub fn accuracy(
    model: &Model,
    folder: impl AsRef<Path>,
    args: &AccuracyArgs,
    progress: &mut dyn FnMut(usize, usize) -> Result<()>,
) -> Result<Accuracy> {
    let (start, folder) = (Instant::now(), folder.as_ref());
    let (list, labels) = match (args.list.as_deref(), args.labels.as_deref()) {
        (None, Some(list)) if Dataset::is_list(list) => (Some(list), None),
        given => given,
    };
    let labels = labels.map(Labels::read).transpose()?;
    let dataset = match list {
        _ if list.is_none() && Dataset::is_list(folder) => Dataset::of_list(&folder.with_file_name(""), folder)?,
        _ if !folder.is_dir() => bail!(Io, "{} is neither a folder of pictures nor a list of them", folder.display()),
        Some(list) => Dataset::of_list(folder, list)?,
        None => Dataset::of_folders(folder)?,
    };
    let total = args.limit.map_or(usize::MAX, NonZeroUsize::get).min(dataset.samples.len());
    let samples = Vec::from_iter((0..total).map(|number| &dataset.samples[number * dataset.samples.len() / total]));

    let (mut key, mut unreadable) = (None, Vec::new());
    let (mut top1_correct, mut top5_correct, mut pictures) = (0, 0, 0);
    // For each true class and answer: how often, and the first such picture.
    let mut answers: BTreeMap<(usize, usize), (usize, &Path)> = BTreeMap::new();
    let mut batcher = Batcher::new(model, args)?;
    progress(0, total)?;
    batcher.run(&Vec::from_iter(samples.iter().map(|(path, _)| path.as_path())), |number, scores| {
        let (path, spelling) = samples[number];
        match scores {
            Err(problem) => {
                unreadable.push(Unreadable { file: path.display().to_string(), problem: problem.to_string() })
            }
            Ok(scores) => {
                // Only the model's first answer tells how many classes it has.
                let (_, (truths, _)) = match &mut key {
                    Some(key) => key,
                    None => {
                        let names = labels.as_ref().map(|labels| labels.fitted(scores.len())).transpose()?;
                        let truths = dataset.classes(scores.len(), names.as_deref(), args.offset)?;
                        key.insert((names, truths))
                    }
                };
                let (truth, best) = (truths[spelling.as_str()], classes::best(scores, 5));
                ensure!(!scores[best[0]].is_nan(), Input, "the model's scores for {} are NaN", path.display());
                pictures += 1;
                top1_correct += usize::from(best[0] == truth);
                top5_correct += usize::from(best.contains(&truth));
                answers.entry((truth, best[0])).or_insert((0, path)).0 += 1;
            }
        }
        progress(pictures + unreadable.len(), total)
    })?;
    let Some((names, (truths, matching))) = key else {
        let Unreadable { file, problem } = &unreadable[0];
        bail!(Input, "none of the {} can be read; for one, {file}: {problem}", counted(total, "picture"));
    };

    let class = |index: usize| {
        let spelling = || truths.iter().filter(|&(_, &class)| class == index).map(|(it, _)| it.to_string()).min();
        Class { index, label: names.as_ref().and_then(|names| names.get(index).cloned()).or_else(spelling) }
    };
    let confusion = |(&(truth, answer), &(count, example)): (_, &(usize, &Path))| Confusion {
        truth: class(truth),
        answer: class(answer),
        count,
        of: answers.range((truth, 0)..(truth + 1, 0)).map(|(_, (count, _))| count).sum(),
        example: example.display().to_string(),
    };
    let mut confusions = Vec::from_iter(answers.iter().filter(|((truth, answer), _)| truth != answer).map(confusion));
    confusions.sort_by_key(|confusion| std::cmp::Reverse(confusion.count));
    let is_mostly_off_by = |shift: &i64| {
        let near = confusions.iter().filter(|it| it.answer.index as i64 - it.truth.index as i64 == *shift);
        near.clone().count() > 1 && near.map(|it| it.count).sum::<usize>() > top1_correct.max(pictures / 3)
    };
    Ok(Accuracy {
        pictures,
        top1: top1_correct as f64 / pictures as f64,
        top5: top5_correct as f64 / pictures as f64,
        top1_correct,
        top5_correct,
        batch: batcher.size,
        seconds: start.elapsed().as_secs_f64(),
        preparation: batcher.preparation.unwrap_or_default(),
        likely_offset: [1, -1].into_iter().find(is_mostly_off_by).map(|shift| args.offset + shift),
        matching,
        confusions,
        unreadable,
        skipped: dataset.skipped.iter().map(|path| path.display().to_string()).collect(),
    })
}

impl fmt::Display for Class {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.label.as_deref().filter(|label| !label.is_empty() && *label != self.index.to_string()) {
            Some(label) => write!(f, "{} ({})", clipped(label, 30), self.index),
            None => write!(f, "class {}", self.index),
        }
    }
}

impl fmt::Display for Accuracy {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { pictures, batch, seconds, preparation, matching, .. } = self;
        let (count, rate) = (counted(*pictures, "picture"), *pictures as f64 / seconds);
        writeln!(f, "{count} in {seconds:.2} s, {rate:.0} a second, in batches of {batch}")?;
        writeln!(f, "  prepared as the first was: {preparation}\n  classes matched {matching}")?;
        for (name, share, correct) in [("top-1", self.top1, self.top1_correct), ("top-5", self.top5, self.top5_correct)]
        {
            writeln!(f, "{name} {:6.2}%  {correct} of {pictures}", 100.0 * share)?;
        }
        if let Some(offset) = self.likely_offset {
            writeln!(f, "The answers are mostly one class off: try --offset {offset}, or check the labels")?;
        }
        let row = |Confusion { truth, answer, count, of, example }: &Confusion| {
            [format!("{count} of {of}"), truth.to_string(), answer.to_string(), example.clone()]
        };
        let heads = [">pictures", "true class", "taken for", "such as"];
        headed(f, "Most confused", heads, self.confusions.iter().take(MOST_LISTED).map(row))?;
        let title = format!("Unreadable, and left out of the figures: {}", counted(self.unreadable.len(), "picture"));
        section(
            f,
            &title,
            self.unreadable.iter().take(MOST_LISTED).map(|it| [format!("{}: {}", it.file, it.problem)]),
        )?;
        if self.unreadable.len() > MOST_LISTED {
            writeln!(f, "  and {} more, which --json lists", self.unreadable.len() - MOST_LISTED)?;
        }
        if !self.skipped.is_empty() {
            writeln!(f, "Skipped, as no picture of a class: {}", printable(&some_of(&self.skipped, 3)))?;
        }
        Ok(())
    }
}
