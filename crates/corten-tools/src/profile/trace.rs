//! A profile in Chrome's trace format, which Perfetto opens.

use corten::Span;
use serde_json::{Value, json};

use super::Profile;

impl Profile {
    /// The phases of loading on one track, and every recorded call with its steps on a track for each calling thread.
    pub fn trace(&self) -> String {
        let (phases, calls) = (&self.recording.phases.0, &self.recording.calls);
        let starts = phases.iter().map(|(_, span)| span.start).chain(calls.iter().map(|call| call.span.start));
        let origin = starts.min().expect("a profile has a call");
        let event = |name: &str, category: &str, track: usize, span: &Span, args: Value| {
            let [ts, dur] = [span.start - origin, span.duration].map(|time| time.as_nanos() as f64 / 1e3);
            json!({ "name": name, "cat": category, "ph": "X", "ts": ts, "dur": dur, "pid": 1, "tid": track, "args": args })
        };
        let label = |what: &str, track: usize, name: &str| json!({ "name": what, "ph": "M", "ts": 0, "pid": 1, "tid": track, "args": { "name": name } });
        // Written one at a time, as a long recording has a million.
        let mut text =
            format!("{{\"displayTimeUnit\":\"ms\",\"traceEvents\":[\n{}", label("process_name", 1, &self.title));
        let mut push = |event: Value| text.extend([",\n", &event.to_string()]);
        push(label("thread_name", 1, "loading"));
        phases.iter().for_each(|(name, span)| push(event(name, "load", 1, span, json!({}))));

        let mut threads = Vec::new();
        for call in calls {
            let track = 2 + threads.iter().position(|&known| known == call.thread).unwrap_or_else(|| {
                threads.push(call.thread);
                push(label("thread_name", threads.len() + 1, &format!("caller {}", threads.len())));
                threads.len() - 1
            });
            push(event("call", "call", track, &call.span, json!({ "plan": call.plan })));
            let steps = call.accounts.iter().flat_map(|account| account.steps.iter().map(move |step| (account, step)));
            for (number, ((account, (kernel, cost)), span)) in steps.zip(&call.steps).enumerate() {
                let args = json!({
                    "step": number,
                    "backend": account.backend,
                    "sources": cost.sources.join(", "),
                    "flops": cost.flops,
                    "bytes": cost.activation_bytes + cost.weight_bytes,
                });
                push(event(kernel, "step", track, span, args));
            }
        }
        text + "\n]}\n"
    }
}
