//! Chooses each kernel's tiling: the template's favourite, unless a search has found a better one.
//!
//! A search times kernels where they run, between their neighbours and with the cache as those leave it. It goes in
//! rounds, in each of which every kernel of the model tries its next tiling.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use corten_compile::Precision;
use corten_ir::{DType, Fingerprint, Result, Tensor, ensure};
use parking_lot::Mutex;

use crate::Gpu;
use crate::disk::Shelf;
use crate::templates::Template;

/// A tiling must beat the default by this factor, so that noise is not taken for a gain.
pub const WORTHWHILE: f64 = 1.03;

/// A problem, and the number of the tiling with which a kernel solves it.
#[derive(Clone, Copy, Debug)]
pub struct Choice {
    pub problem: Fingerprint,
    pub tiling: usize,
}

/// What a search found for one kernel, which several steps may share.
#[derive(Clone, Debug, Default)]
pub struct TunedKernel {
    pub description: String,
    pub steps: usize,
    /// Each tiling on offer, the default first, and its seconds per step if it was tried and gave the right results.
    pub tilings: Vec<(String, Option<f64>)>,
    /// The number of the tiling that will be used.
    pub best: usize,
    tried: usize,
}

#[derive(Clone, Debug)]
pub struct Tuned {
    /// In the order of their first steps.
    pub kernels: Vec<TunedKernel>,
    pub rounds: usize,
    /// Rounds that failed or changed the model's results, and of which nothing was kept.
    pub rejected: usize,
    /// The seconds that all kernels take together, by default and from now on.
    pub before: f64,
    pub after: f64,
}

#[derive(Default)]
struct Search {
    kernels: BTreeMap<Fingerprint, TunedKernel>,
    /// Every kernel is to use its best tiling so far.
    settled: bool,
    /// The steps of this round, and their seconds.
    timed: Vec<(Choice, f64)>,
}

pub struct Tuner {
    results: Shelf,
    search: Mutex<Option<Search>>,
}

impl Tuner {
    pub fn new(results: Shelf) -> Self {
        Self { results, search: Mutex::new(None) }
    }

    pub fn choose<T: Template>(&self, problem: Fingerprint, task: &T, tilings: &[T::Tiling]) -> Choice {
        let names = || tilings.iter().map(|tiling| format!("{tiling:?}"));
        let tiling = match &mut *self.search.lock() {
            None => self
                .results
                .get(&problem)
                .and_then(|best| names().position(|name| name.as_bytes() == best))
                .unwrap_or(0),
            Some(search) => {
                let tilings = || names().map(|name| (name, None)).collect();
                let new = || TunedKernel { description: task.describe(), tilings: tilings(), ..TunedKernel::default() };
                let kernel = search.kernels.entry(problem).or_insert_with(new);
                if search.settled || kernel.tried == kernel.tilings.len() { kernel.best } else { kernel.tried }
            }
        };
        Choice { problem, tiling }
    }

    pub fn is_searching(&self) -> bool {
        self.search.lock().is_some()
    }

    /// Notes how many seconds each step took.
    pub fn observe(&self, steps: impl Iterator<Item = (Choice, f64)>) {
        self.with_search(|search| search.timed.extend(steps));
    }

    fn with_search<T>(&self, action: impl FnOnce(&mut Search) -> T) -> T {
        action(self.search.lock().get_or_insert_default())
    }
}

impl Search {
    /// Ends a round, and returns its steps.
    fn conclude(&mut self, is_right: bool) -> Vec<(Choice, f64)> {
        let timed = std::mem::take(&mut self.timed);
        for (problem, kernel) in self.kernels.iter_mut().filter(|(_, kernel)| kernel.tried < kernel.tilings.len()) {
            let own: Vec<f64> =
                timed.iter().filter(|(choice, _)| choice.problem == *problem).map(|step| step.1).collect();
            if is_right && !own.is_empty() {
                let seconds = own.iter().sum::<f64>() / own.len() as f64;
                (kernel.steps, kernel.tilings[kernel.tried].1) = (own.len(), Some(seconds));
                let margin = if kernel.best == 0 { WORTHWHILE } else { 1.0 };
                if kernel.tilings[kernel.best].1.is_some_and(|best| seconds * margin < best) {
                    kernel.best = kernel.tried;
                }
            }
            kernel.tried += usize::from(!own.is_empty() || (!is_right && kernel.tried > 0));
        }
        timed
    }
}

/// Whether results differ by no more than `tolerance` of their norm.
fn agree(results: &[Tensor], expected: &[Tensor], tolerance: f64) -> bool {
    results.iter().zip(expected).all(|(result, expected)| {
        let (mut error, mut norm) = (0.0, 0.0);
        for (a, b) in result.scalars().zip(expected.scalars()).map(|(a, b)| (a.float(), b.float())) {
            error += if a == b || (a.is_nan() && b.is_nan()) { 0.0 } else { (a - b) * (a - b) };
            norm += if b.is_finite() { b * b } else { 0.0 };
        }
        result.shape() == expected.shape() && error <= norm * tolerance * tolerance
    })
}

impl Gpu {
    /// Searches for better tilings for about `budget`, and saves them for later loads.
    ///
    /// `run` must make a new plan on this backend and run it, always on the same inputs. `progress` is told the
    /// fraction that is done.
    pub fn tune(
        &self,
        budget: Duration,
        mut run: impl FnMut() -> Result<Vec<Tensor>>,
        mut progress: impl FnMut(f64),
    ) -> Result<Tuned> {
        let (tuner, start) = (&self.tuner, Instant::now());
        tuner.results.check_writable()?;
        let total = |steps: &[(Choice, f64)]| steps.iter().map(|step| step.1).sum::<f64>();
        let mut search = || {
            tuner.with_search(|_| ());
            let expected = run()?;
            let first = tuner.with_search(|search| search.conclude(true));
            let has =
                |precision, dtype| self.precision == precision || expected.iter().any(|result| result.dtype() == dtype);
            let tolerance = match (has(Precision::BF16, DType::BF16), has(Precision::F16, DType::F16)) {
                (true, _) => 8e-2,
                (_, true) => 1e-2,
                _ => 1e-4,
            };
            let (mut rounds, mut rejected) = (1, 0);
            loop {
                let left = |kernel: &TunedKernel| kernel.tilings.len() - kernel.tried;
                let left =
                    tuner.with_search(|search| first.iter().map(|step| left(&search.kernels[&step.0.problem])).max());
                let by_rounds = rounds as f64 / (rounds + left.unwrap_or(0)) as f64;
                let done = by_rounds.max(start.elapsed().as_secs_f64() / budget.as_secs_f64());
                progress(done.min(1.0));
                if done >= 1.0 {
                    break;
                }
                let is_right = run().is_ok_and(|results| agree(&results, &expected, tolerance));
                tuner.with_search(|search| search.conclude(is_right));
                (rounds, rejected) = (rounds + 1, rejected + usize::from(!is_right));
            }
            tuner.with_search(|search| search.settled = true);
            ensure!(
                agree(&run()?, &expected, tolerance),
                Backend,
                "the best kernels together change the model's results"
            );
            let Search { mut kernels, timed, .. } = tuner.with_search(std::mem::take);
            let (before, after) = (total(&first), total(&timed));
            let steps = if after < before { timed } else { first };
            let mut tuned = Tuned { kernels: Vec::new(), rounds, rejected, before, after: after.min(before) };
            for (choice, _) in steps {
                let Some(kernel) = kernels.remove(&choice.problem) else { continue };
                tuner.results.put(&choice.problem, kernel.tilings[choice.tiling].0.as_bytes())?;
                tuned.kernels.push(TunedKernel { best: choice.tiling, ..kernel });
            }
            Ok(tuned)
        };
        let tuned = search();
        *tuner.search.lock() = None;
        tuned
    }
}
