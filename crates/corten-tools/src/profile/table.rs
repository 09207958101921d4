//! A profile as text.

use std::fmt;

use super::{Limits, Profile, TimedStep};
use crate::inputs::Input;
use crate::steps::Arena;
use crate::text::{clipped, counted, headed, printable, quantity, rounded, section};

const KINDS_LISTED: usize = 10;

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

impl Profile {
    /// The time of some steps, its share of all steps', and their GFLOP/s, GB/s and share of the limit.
    fn figures(&self, steps: &[&TimedStep], total_ms: f64) -> [String; 5] {
        let sum = |figure: &dyn Fn(&TimedStep) -> f64| steps.iter().map(|step| figure(step)).sum::<f64>();
        let ms = sum(&|step| step.ms);
        let rate =
            |amount: f64| if amount > 0.0 && ms > 0.0 { format!("{:.1}", amount / ms / 1e6) } else { "-".into() };
        let at_limit: Option<f64> = steps.iter().map(|step| Some(step.share_of_limit? * step.ms)).sum();
        [
            format!("{ms:.*}", if self.call_ms < 1.0 { 4 } else { 3 }),
            percent(ms / total_ms.max(1e-9)),
            rate(sum(&|step| step.step.flops)),
            rate(sum(&|step| step.step.bytes)),
            at_limit.map_or_else(String::new, |least| format!("{:.0}%", 100.0 * least / ms.max(1e-9))),
        ]
    }

    fn show_kinds(&self, f: &mut fmt::Formatter, total_ms: f64) -> fmt::Result {
        let mut kinds: Vec<((&str, String), Vec<&TimedStep>)> = Vec::new();
        for step in &self.steps {
            let key = (step.step.backend.as_str(), step.kind.clone());
            match kinds.iter_mut().find(|(other, _)| *other == key) {
                Some((_, steps)) => steps.push(step),
                None => kinds.push((key, vec![step])),
            }
        }
        let time = |steps: &[&TimedStep]| steps.iter().map(|step| step.ms).sum::<f64>();
        kinds.sort_by(|a, b| time(&b.1).total_cmp(&time(&a.1)));
        let rest: Vec<_> = kinds.drain(KINDS_LISTED.min(kinds.len())..).flat_map(|(_, steps)| steps).collect();
        kinds.extend((!rest.is_empty()).then(|| (("", "others".to_owned()), rest)));
        kinds.extend((kinds.len() > 1).then(|| (("", "all".to_owned()), self.steps.iter().collect())));
        let row = |((backend, kind), steps): &((&str, String), Vec<&TimedStep>)| {
            let [ms, share, gflops, gbs, limit] = self.figures(steps, total_ms);
            [steps.len().to_string(), ms, share, gflops, gbs, limit, backend.to_string(), clipped(kind, 80)]
        };
        let heads = [">steps", ">ms", ">share", ">GFLOP/s", ">GB/s", ">of limit", "backend", "kernel"];
        headed(f, "Time by kernel", heads, kinds.iter().map(row))
    }

    fn show_steps(&self, f: &mut fmt::Formatter, total_ms: f64) -> fmt::Result {
        let (mut steps, count) = (Vec::from_iter(self.steps.iter().enumerate()), self.steps.len());
        let mut title = "Steps, in order".to_owned();
        if count > self.most_listed {
            steps.sort_by(|a, b| b.1.ms.total_cmp(&a.1.ms));
            steps.truncate(self.most_listed);
            title = format!("The slowest {} of {count} steps (--all lists every step, in order)", self.most_listed);
        }
        let row = |(number, step): (usize, &TimedStep)| {
            let ([ms, share, gflops, gbs, limit], [kernel, sources]) =
                (self.figures(&[step], total_ms), step.step.cells());
            let (bound, backend) = (step.bound_by.unwrap_or_default().to_owned(), step.step.backend.clone());
            [number.to_string(), ms, share, gflops, gbs, limit, bound, backend, kernel, sources]
        };
        let heads = [">step", ">ms", ">share", ">GFLOP/s", ">GB/s", ">of limit", "", "backend", "kernel", "from"];
        headed(f, &title, heads, steps.into_iter().map(row))
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let total_ms = self.steps.iter().map(|step| step.ms).sum::<f64>();
        let (title, call_ms, calls) = (printable(&self.title), rounded(self.call_ms), counted(self.calls, "call"));
        writeln!(f, "{title}: {call_ms} ms a call, {} ms of it in steps (medians of {calls})", rounded(total_ms))?;
        if self.other_calls > 0 {
            writeln!(f, "Left out: {} that ran other steps or came too early", counted(self.other_calls, "call"))?;
        }
        Input::show(f, "Inputs", &self.inputs)?;
        section(f, "Loading", self.phases.iter().map(|phase| [phase.name.into(), format!("{:.2} ms", phase.ms)]))?;
        let limit = |Limits { backend, gflops, bandwidths, .. }: &Limits| {
            let peaks = gflops.iter().map(|(dtype, peak)| format!("{} in {dtype}", quantity(peak * 1e9, "FLOP/s")));
            let rates =
                bandwidths.iter().map(|it| format!("{:.0} GB/s over {} MiB", it.gb_per_s, it.working_set_bytes >> 20));
            [[backend.clone(), Vec::from_iter(peaks).join(", ")], [String::new(), Vec::from_iter(rates).join(", ")]]
        };
        section(f, "Limits, as just measured", self.limits.iter().flat_map(limit))?;
        Arena::show(f, &self.arenas)?;
        self.show_kinds(f, total_ms)?;
        self.show_steps(f, total_ms)?;
        if self.steps.iter().any(|step| step.share_of_limit > Some(1.1)) {
            writeln!(f, "Over 100%, a kernel does fewer FLOPs than are counted (Winograd), or the machine was busy.")?;
        }
        Ok(())
    }
}
