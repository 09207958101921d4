//! Searches for the fastest way to compute one product.
//!
//! Each round compiles some candidates side by side. Half are the neighbours of the best so far, and half come from the
//! list that the estimates rank, so that the search is not caught where it began.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use corten_compile::Gemm;
use corten_ir::{DType, Result, ensure};

use super::Multiplier;
use super::bench::Bench;
use super::choice::Choice;
use super::problem::Problem;
use crate::kernels::cores;
use crate::templates::product::Tiling;
use crate::tuner::WORTHWHILE;

/// So many of the fastest candidates are timed again, for longer.
const FINALISTS: usize = 3;

#[derive(Clone, Debug)]
pub struct GemmTrial {
    /// The tiling and the number of parts, as JSON.
    pub kernel: String,
    pub seconds: f64,
}

#[derive(Clone, Debug)]
pub struct TunedGemm {
    /// What served the shape until now, and what does from now on.
    pub before: GemmTrial,
    pub after: GemmTrial,
    /// The candidates that gave the right result.
    pub trials: Vec<GemmTrial>,
    /// Those that did not compile or run, and those whose result was wrong.
    pub failed: usize,
    pub wrong: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct GemmProgress {
    /// The fraction of the budget that is spent.
    pub done: f64,
    pub trials: usize,
    pub best_seconds: f64,
}

impl Choice {
    fn neighbours(self) -> Vec<Self> {
        let Tiling::Plain(tiling) = self.tiling else { return Vec::new() };
        let splits =
            [self.parts + 1, self.parts - 1, self.parts * 2, self.parts / 2].map(|parts| Self { parts, ..self });
        splits
            .into_iter()
            .chain(tiling.neighbours().into_iter().map(|tiling| Self { tiling: Tiling::Plain(tiling), ..self }))
            .collect()
    }

    fn timed(&self, seconds: f64) -> GemmTrial {
        GemmTrial { kernel: serde_json::to_string(self).expect("a choice's keys are strings"), seconds }
    }
}

impl Multiplier {
    /// Tries kernels for about `budget`, and saves the best in the cache, where it serves this shape and those near it.
    /// With no budget, it only checks and times the kernel that serves the shape now.
    pub fn tune(
        &self,
        gemm: &Gemm,
        dtype: DType,
        budget: Duration,
        mut progress: impl FnMut(GemmProgress),
    ) -> Result<TunedGemm> {
        const BRIEF: Duration = Duration::from_micros(500);
        const LONG: Duration = Duration::from_millis(10);
        if !budget.is_zero() {
            self.records.read().shelf.check_writable()?;
        }
        let (problem, start) = (Problem::dense(gemm, dtype, false, &self.gpu.target())?, Instant::now());
        let (prepared, present, bench) =
            (self.prepare(&problem)?, self.choose(&problem)?, Bench::new(&self.gpu, &problem)?);
        ensure!(bench.is_right(&prepared.steps, present.parts)?, Backend, "the device computes this product wrongly");

        let (target, mut tried) = (self.gpu.target(), HashSet::from([present]));
        let mut timed = vec![(present, bench.time(&prepared.steps, present.parts, BRIEF)?)];
        let (mut ranked, mut failed, mut wrong, mut round) = (None, 0, 0, 2);
        while start.elapsed() < budget {
            let (done, begun) = (start.elapsed().div_duration_f64(budget), Instant::now());
            progress(GemmProgress { done, trials: timed.len(), best_seconds: timed[0].1 });
            let near = timed.iter().flat_map(|(choice, _)| choice.neighbours());
            let is_new = |choice: &Choice| tried.insert(*choice) && problem.admits(choice, &target);
            let mut choices: Vec<Choice> = near.filter(is_new).take(round / 2).collect();
            let ranked = ranked.get_or_insert_with(|| problem.choices(&target).into_iter());
            choices.extend(ranked.filter(|choice| tried.insert(*choice)).take(round - choices.len()));
            if choices.is_empty() {
                break;
            }
            let compiled = bench.compile(&choices)?;
            failed += choices.len() - compiled.len();
            for (choice, steps) in &compiled {
                let seconds =
                    || bench.is_right(steps, choice.parts)?.then(|| bench.time(steps, choice.parts, BRIEF)).transpose();
                match seconds() {
                    Ok(Some(seconds)) => timed.push((*choice, seconds)),
                    Ok(None) => wrong += 1,
                    Err(_) => failed += 1,
                }
            }
            timed.sort_by(|a, b| a.1.total_cmp(&b.1));
            // Some drivers compile one kernel at a time, and a long round would leave no time to climb.
            round = if begun.elapsed() < budget / 32 { 2 * round } else { round / 2 }.min(cores()).max(2);
        }

        let before = bench.time(&prepared.steps, present.parts, LONG)?;
        let finalists: Vec<Choice> =
            timed.iter().map(|trial| trial.0).take(FINALISTS).filter(|&choice| choice != present).collect();
        let mut best = (present, before);
        for (choice, steps) in bench.compile(&finalists)? {
            let seconds = bench.time(&steps, choice.parts, LONG)?;
            if seconds < best.1.min(before / WORTHWHILE) {
                best = (choice, seconds);
            }
        }
        if !budget.is_zero() {
            self.records.write().keep(&problem, best.0, best.1)?;
            self.prepared.take();
        }
        let trials = timed.iter().map(|(choice, seconds)| choice.timed(*seconds)).collect();
        Ok(TunedGemm { before: present.timed(before), after: best.0.timed(best.1), trials, failed, wrong })
    }
}
