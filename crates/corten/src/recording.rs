//! Times a model's loading and, while asked to, every step of its calls.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use corten_compile::{Account, Diverged, Stopwatch};
use corten_host::Lock;
use corten_ir::{Result, Tensor};

use crate::planner::Planned;

/// Past either bound, the oldest calls are forgotten.
const MOST_CALLS: usize = 1000;
const MOST_STEPS: usize = 1 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub start: Instant,
    pub duration: Duration,
}

impl Span {
    fn since(start: Instant) -> Self {
        Self { start, duration: start.elapsed() }
    }
}

/// The parts of loading a model or of making a plan, by name.
#[derive(Clone, Debug, Default)]
pub struct Phases(pub Vec<(&'static str, Span)>);

impl Phases {
    pub(crate) fn time<T>(&mut self, name: &'static str, work: impl FnOnce() -> T) -> T {
        let (start, result) = (Instant::now(), work());
        self.0.push((name, Span::since(start)));
        result
    }
}

/// What a model did between [`start_recording`](crate::Model::start_recording) and its stop.
#[derive(Clone, Debug, Default)]
pub struct Recording {
    /// Loading the model, and making each plan that the calls used.
    pub phases: Phases,
    /// At most the latest thousand, oldest first.
    pub calls: Vec<RecordedCall>,
    /// How many earlier calls were forgotten.
    pub forgotten: usize,
}

#[derive(Clone, Debug)]
pub struct RecordedCall {
    /// Calls that have the same number here ran the same steps, perhaps on other sizes.
    pub plan: usize,
    pub thread: ThreadId,
    pub span: Span,
    pub accounts: Arc<[Account]>,
    /// When each step of the accounts ran. A device's steps have its own durations, laid end to end.
    pub steps: Vec<Span>,
}

#[derive(Default)]
pub(crate) struct Recorder {
    is_on: AtomicBool,
    tape: Lock<Tape>,
}

#[derive(Default)]
struct Tape {
    takes: VecDeque<Take>,
    steps: usize,
    forgotten: usize,
}

/// A call as it was timed. Accounts are drawn up only when the recording stops.
struct Take {
    planned: Arc<Planned>,
    symbols: Vec<i64>,
    thread: ThreadId,
    span: Span,
    /// Each program as a whole, and its steps.
    programs: Vec<(Span, Vec<Span>)>,
}

impl Recorder {
    pub fn start(&self) {
        *self.tape.lock() = Tape::default();
        self.is_on.store(true, Ordering::Relaxed);
    }

    pub fn run(
        &self,
        planned: &Arc<Planned>,
        symbols: &[i64],
        inputs: &[Tensor],
    ) -> Result<Result<Vec<Tensor>, Diverged>> {
        if !self.is_on.load(Ordering::Relaxed) {
            return planned.plan.run(symbols, inputs);
        }
        let (start, mut programs, mut longest) = (Instant::now(), Vec::new(), Vec::new());
        let mut watch = Watch { latest: start, laps: Vec::new(), lost: Duration::ZERO };
        let outcome = planned.plan.run_with(symbols, inputs, |program, symbols, inputs| {
            longest.extend(symbols.iter().skip(longest.len()));
            watch.start();
            let (start, results) = (watch.latest, program.run_timed(symbols, inputs, &mut watch));
            programs.push((Span { start, duration: watch.now() - start }, std::mem::take(&mut watch.laps)));
            results
        })?;
        let span = Span { start, duration: watch.now() - start };
        let (thread, mut tape) = (thread::current().id(), self.tape.lock());
        if outcome.is_ok() && self.is_on.load(Ordering::Relaxed) {
            tape.push(Take { planned: planned.clone(), symbols: longest, thread, span, programs });
        }
        Ok(outcome)
    }

    /// `complete` is given the accounts of each plan's first call, to name more of their sources.
    pub fn stop(&self, loading: &Phases, complete: impl Fn(&Planned, &mut [Account])) -> Result<Recording> {
        self.is_on.store(false, Ordering::Relaxed);
        let Tape { takes, forgotten, .. } = std::mem::take(&mut *self.tape.lock());
        let mut recording = Recording { phases: loading.clone(), calls: Vec::new(), forgotten };
        // The latest call of each plan.
        let mut plans: Vec<(&Take, Arc<[Account]>)> = Vec::new();
        for take in &takes {
            let plan = plans.iter().position(|(other, _)| Arc::ptr_eq(&other.planned, &take.planned));
            let plan = plan.unwrap_or(plans.len());
            if plans.get(plan).is_none_or(|(other, _)| other.symbols != take.symbols) {
                let mut accounts = take.planned.plan.accounts(&take.symbols)?;
                if let Some(earlier) = plans.get_mut(plan) {
                    let named = earlier.1.iter().flat_map(|account| &account.steps);
                    let own = accounts.iter_mut().flat_map(|account| &mut account.steps);
                    own.zip(named).for_each(|(own, named)| own.1.sources.clone_from(&named.1.sources));
                    *earlier = (take, accounts.into());
                } else {
                    complete(&take.planned, &mut accounts);
                    recording.phases.0.extend(&take.planned.phases.0);
                    plans.push((take, accounts.into()));
                }
            }
            let accounts = plans[plan].1.clone();
            let steps = accounts.iter().zip(&take.programs).flat_map(|(account, (whole, laps))| {
                if laps.len() == account.steps.len() { laps.clone() } else { share(*whole, account.steps.len()) }
            });
            let steps = steps.collect();
            recording.calls.push(RecordedCall { plan, thread: take.thread, span: take.span, accounts, steps });
        }
        Ok(recording)
    }
}

/// The steps of a program that timed none: one as a rule, which takes the whole.
fn share(whole: Span, steps: usize) -> Vec<Span> {
    let duration = whole.duration / steps.max(1) as u32;
    (0..steps as u32).map(|step| Span { start: whole.start + duration * step, duration }).collect()
}

impl Tape {
    fn push(&mut self, take: Take) {
        let steps = |take: &Take| take.programs.iter().map(|(_, laps)| laps.len()).sum::<usize>();
        self.steps += steps(&take);
        while let Some(old) =
            (self.takes.len() >= MOST_CALLS || self.steps > MOST_STEPS).then(|| self.takes.pop_front()).flatten()
        {
            self.steps -= steps(&old);
            self.forgotten += 1;
        }
        self.takes.push_back(take);
    }
}

struct Watch {
    latest: Instant,
    laps: Vec<Span>,
    /// What devices spent on measuring, for which the clock stands still.
    lost: Duration,
}

impl Watch {
    fn now(&self) -> Instant {
        Instant::now() - self.lost
    }
}

impl Stopwatch for Watch {
    fn start(&mut self) {
        self.latest = self.now();
    }

    fn lap(&mut self) {
        let (start, end) = (self.latest, self.now());
        self.laps.push(Span { start, duration: end - start });
        self.latest = end;
    }

    fn on_device(&mut self, measure: &mut dyn FnMut() -> Result<Vec<f64>>) -> Result<()> {
        let (start, seconds) = (Instant::now(), measure()?);
        self.lost += start.elapsed();
        for duration in seconds.into_iter().map(|seconds| Duration::try_from_secs_f64(seconds).unwrap_or_default()) {
            self.laps.push(Span { start: self.latest, duration });
            self.latest += duration;
        }
        Ok(())
    }
}
