//! Where a model's time goes, step by step, against the most that the machine can do.

mod table;
mod trace;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use corten::{Model, RecordedCall, Recording, Result, Span};
use corten_ir::error;
use serde::Serialize;
use serde_json::json;

use crate::inputs::{Input, SizeArgs};
pub use crate::limits::{Bandwidth, Limits};
use crate::steps::{Arena, Step};

/// Enough calls for a steady median, and few enough for a trace that opens at once.
const MOST_RUNS: usize = 50;
const WARM_UP_RUNS: usize = 3;

#[derive(Serialize)]
pub struct Profile {
    /// What to call the model.
    pub title: String,
    pub inputs: Vec<Input>,
    /// Loading the model and making its plans.
    pub phases: Vec<Phase>,
    /// How many calls the figures are the medians of.
    pub calls: usize,
    /// Calls that ran other steps, or that were too old to keep.
    pub other_calls: usize,
    pub call_ms: f64,
    pub limits: Vec<Limits>,
    pub arenas: Vec<Arena>,
    /// In the order in which they run.
    pub steps: Vec<TimedStep>,
    /// The table lists at most this many of the slowest steps.
    #[serde(skip)]
    pub most_listed: usize,
    #[serde(skip)]
    recording: Recording,
}

#[derive(Serialize)]
pub struct Phase {
    pub name: &'static str,
    pub ms: f64,
}

#[derive(Serialize)]
pub struct TimedStep {
    #[serde(flatten)]
    pub step: Step,
    /// The kernel's name without its sizes and epilogues, by which like steps are summed.
    pub kind: String,
    /// On a GPU, by the device's own clock.
    pub ms: f64,
    pub gflops: f64,
    pub gb_per_s: f64,
    /// The time that it would take at the measured limit, over the time that it takes.
    pub share_of_limit: Option<f64>,
    /// Which limit that is: `compute` or `memory`.
    pub bound_by: Option<&'static str>,
}

/// Runs a model `runs` times, or else for about a second, and profiles those calls.
pub fn profile(model: &Model, inputs: &[Input], runs: Option<usize>) -> Result<Profile> {
    // What the caller's model remembers is left as it is.
    let fork = model.is_stateful().then(|| model.fork());
    let model = fork.as_ref().unwrap_or(model);
    let run = || model.run(inputs.iter().map(Input::named)).map(drop).map_err(|error| SizeArgs::advise(error, inputs));
    let repeat = |more: &dyn Fn(usize, bool) -> bool| {
        let start = Instant::now();
        (0..).take_while(|&done| more(done, start.elapsed() < Duration::from_secs(1))).try_for_each(|_| run())
    };
    repeat(&|done, is_early| done == 0 || (done < WARM_UP_RUNS && is_early))?;
    model.start_recording();
    let outcome = repeat(&|done, is_early| runs.map_or(done < 3 || (done < MOST_RUNS && is_early), |runs| done < runs));
    let recording = model.stop_recording();
    outcome?;
    Ok(Profile { inputs: inputs.to_vec(), ..Profile::new(model, recording?)? })
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    let middle = values.len() / 2;
    *values.select_nth_unstable_by(middle, f64::total_cmp).1
}

fn ms(span: &Span) -> f64 {
    span.duration.as_secs_f64() * 1e3
}

impl Profile {
    /// Profiles the calls of the plan that took the most time. It measures the machine's limits, which keeps the
    /// model's backends busy for up to a second.
    pub fn new(model: &Model, recording: Recording) -> Result<Self> {
        let mut totals: BTreeMap<usize, Duration> = BTreeMap::new();
        recording.calls.iter().for_each(|call| *totals.entry(call.plan).or_default() += call.span.duration);
        let plan = totals.iter().max_by_key(|&(_, total)| total);
        let (&plan, _) = plan.ok_or_else(|| error!(Input, "the model was not run while it was being profiled"))?;
        let calls: Vec<&RecordedCall> = recording.calls.iter().filter(|call| call.plan == plan).collect();
        let steps = typical_steps(model, &calls);

        let mut limits = BTreeMap::new();
        for (rank, backend) in model.backends().iter().enumerate() {
            let own = Vec::from_iter(steps.iter().filter(|step| step.rank == rank));
            // The reference loops are no measure of a machine, and a plug-in may have no kernel for the probes.
            if !own.is_empty() && backend.name() != corten_compile::Reference::NAME {
                limits.extend(Limits::measure(backend, &own).ok().map(|measured| (rank, measured)));
            }
        }
        let timed = |(number, step): (usize, Step)| {
            let ms = median(calls.iter().map(|call| ms(&call.steps[number])));
            let per_second = |amount: f64| if ms > 0.0 { amount / ms * 1e3 } else { 0.0 };
            let floors = limits.get(&step.rank).map(|limits| limits.floors(&step));
            TimedStep {
                kind: step.kind(),
                ms,
                gflops: per_second(step.flops) / 1e9,
                gb_per_s: per_second(step.bytes) / 1e9,
                share_of_limit: floors.map(|[compute, memory]| per_second(compute.max(memory))),
                bound_by: floors.map(|[compute, memory]| if compute > memory { "compute" } else { "memory" }),
                step,
            }
        };
        let mut phases: Vec<Phase> = Vec::new();
        for (name, span) in &recording.phases.0 {
            match phases.iter_mut().find(|phase| phase.name == *name) {
                Some(phase) => phase.ms += ms(span),
                None => phases.push(Phase { name, ms: ms(span) }),
            }
        }
        Ok(Self {
            title: format!("{} model", model.format()),
            inputs: Vec::new(),
            phases,
            calls: calls.len(),
            other_calls: recording.calls.len() - calls.len() + recording.forgotten,
            call_ms: median(calls.iter().map(|call| ms(&call.span))),
            arenas: Arena::all(&calls[calls.len() - 1].accounts),
            steps: steps.into_iter().enumerate().map(timed).collect(),
            limits: limits.into_values().collect(),
            most_listed: 30,
            recording,
        })
    }

    /// One page that needs nothing else, with a timeline, a roofline plot, the arena's map and the steps.
    pub fn html(&self) -> String {
        let blocks = Vec::from_iter(self.arenas.iter().map(|arena| &arena.blocks));
        // Names are the file's own text, and must not end the element that holds them.
        let data = json!({ "profile": self, "blocks": blocks }).to_string().replace('<', "\\u003c");
        let (style, script) = (include_str!("page.css"), include_str!("page.js"));
        format!(include_str!("page.html"), style = style, script = script, data = data)
    }
}

/// The steps of calls that share a plan, with the median of each figure that depends on sizes.
fn typical_steps(model: &Model, calls: &[&RecordedCall]) -> Vec<Step> {
    let costs: Vec<Vec<&corten::Cost>> = calls
        .iter()
        .map(|call| call.accounts.iter().flat_map(|account| &account.steps).map(|(_, cost)| cost).collect())
        .collect();
    let mut steps = Step::all(model, &calls[0].accounts);
    for (number, step) in steps.iter_mut().enumerate() {
        step.flops = median(costs.iter().map(|costs| costs[number].flops));
        step.bytes = step.weight_bytes + median(costs.iter().map(|costs| costs[number].activation_bytes));
    }
    steps
}
