//! Running a session.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};

use corten::{ErrorKind, Item, Model, Result};
use corten_host::Refusal;
use corten_ir::{bail, ensure, error};

use super::session::Session;
use super::values::{Dense, Value};
use super::{Status, release, status, without_effect};
use crate::ffi::{Array, Count, In, Mut, Out, Text};

/// `OrtRunOptions`. Only `is_terminated` has an effect; the rest is kept for the caller to read back.
#[derive(Default)]
pub struct RunOptions {
    is_terminated: AtomicBool,
    tag: CString,
    levels: [c_int; 2],
    entries: Vec<(CString, CString)>,
}

/// Runs `work`, which the options' terminate flag stops.
pub fn unless_terminated(options: &In<RunOptions>, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let Some(RunOptions { is_terminated, .. }) = options.optional() else { return work() };
    let outcome = corten_host::watched(&|| is_terminated.load(Ordering::Relaxed).then_some(Refusal::Cancelled), work);
    outcome.map_err(|error| match error.kind() {
        ErrorKind::Cancelled => error.within("the run options have their terminate flag set"),
        _ => error,
    })
}

/// Each output comes with a value to write it to, or with a place for a new one.
pub fn run<'a>(
    model: &Model,
    inputs: impl Iterator<Item = Result<(&'a str, &'a Value)>>,
    outputs: &mut [(&str, &mut Option<Box<Value>>)],
) -> Result<()> {
    let position = |(name, _): &(&str, _)| {
        let found = model.outputs().iter().position(|port| port.name == *name);
        found.ok_or_else(|| error!(Input, "the model has no output {name:?}"))
    };
    let positions: Vec<usize> = outputs.iter().map(position).collect::<Result<_>>()?;
    ensure!(!positions.is_empty(), Input, "no output is asked for");
    let tensors =
        inputs.map(|input| input.and_then(|(name, value)| Ok((name, value.clone().try_map(Dense::into_tensor)?))));
    let mut items = model.run(tensors.collect::<Result<Vec<_>>>()?)?.into_items();

    // All are made before any is written, as a result may be a view of an input that is also an output's value.
    let mut results = Vec::new();
    for (number, &at) in positions.iter().enumerate() {
        let item =
            if positions[number + 1..].contains(&at) { items[at].clone() } else { std::mem::take(&mut items[at]) };
        results.push(item.try_map(Dense::from_tensor)?);
    }
    for ((name, place), result) in outputs.iter().zip(&results) {
        match (place.as_deref(), result) {
            (None, _) => {}
            (Some(Item::Tensor(given)), Item::Tensor(result)) => {
                given.overwrite(result).map_err(|error| error.within(format_args!("output {name:?}")))?;
            }
            _ => bail!(Unsupported, "output {name:?}: only a tensor can be written to the caller's value"),
        }
    }
    outputs.iter_mut().zip(results).for_each(|((_, place), result)| _ = place.get_or_insert_with(|| Box::new(result)));
    Ok(())
}

#[allow(clippy::too_many_arguments)]
extern "C" fn Run(
    session: In<Session>,
    options: In<RunOptions>,
    input_names: Array<Text>,
    inputs: Array<In<Value>>,
    input_count: Count,
    output_names: Array<Text>,
    output_count: Count,
    mut outputs: Array<Option<Box<Value>>>,
) -> Status {
    status(|| {
        let inputs = input_names.get(input_count)?.iter().zip(inputs.get(input_count)?);
        let outputs = output_names.get(output_count)?.iter().zip(outputs.get_mut(output_count)?);
        let mut outputs: Vec<_> = outputs.map(|(name, place)| Ok((name.get()?, place))).collect::<Result<_>>()?;
        let inputs = inputs.map(|(name, value)| Ok((name.get()?, value.get()?)));
        unless_terminated(&options, || run(&session.get()?.model, inputs, &mut outputs))
    })
}

/// What a caller leaves alone until it is called back.
struct Lent<T>(T);

// SAFETY: the API has the caller keep all of a run's arguments until the callback, which may come on any thread.
unsafe impl<T> Send for Lent<T> {}

impl<F: FnOnce()> Lent<F> {
    fn call(self) {
        self.0();
    }
}

#[allow(clippy::too_many_arguments)]
extern "C" fn RunAsync(
    session: In<Session>,
    options: In<RunOptions>,
    input_names: Array<Text>,
    inputs: Array<In<Value>>,
    input_count: Count,
    output_names: Array<Text>,
    output_count: Count,
    outputs: Array<Option<Box<Value>>>,
    callback: Option<extern "C" fn(*mut c_void, *mut Option<Box<Value>>, usize, Status)>,
    context: *mut c_void,
) -> Status {
    status(|| {
        let (callback, results) = (callback.ok_or_else(|| error!(Input, "the callback is null"))?, outputs.as_ptr());
        let work = Lent(move || {
            let outcome = Run(session, options, input_names, inputs, input_count, output_names, output_count, outputs);
            callback(context, results, if outcome.is_none() { output_count.get() } else { 0 }, outcome);
        });
        let started = std::thread::Builder::new().spawn(move || work.call());
        started.map(drop).map_err(|cause| error!(Backend, "cannot start a thread: {cause}"))
    })
}

extern "C" fn CreateRunOptions(out: Out<Option<Box<RunOptions>>>) -> Status {
    status(|| out.give(|| Ok(RunOptions::default())))
}

/// Another thread may call it during a run.
extern "C" fn terminate<const IS_TERMINATED: bool>(options: In<RunOptions>) -> Status {
    status(|| options.get().map(|options| options.is_terminated.store(IS_TERMINATED, Ordering::Relaxed)))
}

extern "C" fn set_level<const WHICH: usize>(mut options: Mut<RunOptions>, level: c_int) -> Status {
    status(|| options.get().map(|options| options.levels[WHICH] = level))
}

extern "C" fn level<const WHICH: usize>(options: In<RunOptions>, out: Out<c_int>) -> Status {
    status(|| out.set(options.get()?.levels[WHICH]))
}

extern "C" fn RunOptionsSetRunTag(mut options: Mut<RunOptions>, tag: Text) -> Status {
    status(|| options.get().map(|options| options.tag = tag.raw().unwrap_or_default().into()))
}

extern "C" fn RunOptionsGetRunTag(options: In<RunOptions>, out: Out<*const c_char>) -> Status {
    status(|| out.set(options.get()?.tag.as_ptr()))
}

extern "C" fn AddRunConfigEntry(mut options: Mut<RunOptions>, key: Text, value: Text) -> Status {
    status(|| {
        options.get()?.entries.push((key.raw()?.into(), value.raw()?.into()));
        Ok(())
    })
}

extern "C" fn GetRunConfigEntry(options: In<RunOptions>, key: Text) -> *const c_char {
    let entry = || options.optional()?.entries.iter().rfind(|(own, _)| key.raw().is_ok_and(|key| **own == *key));
    entry().map_or(ptr::null(), |(_, value)| value.as_ptr())
}

slots! {
    Run,
    RunAsync,
    CreateRunOptions,
    RunOptionsSetTerminate = terminate::<true>,
    RunOptionsUnsetTerminate = terminate::<false>,
    RunOptionsSetRunLogSeverityLevel = set_level::<0>,
    RunOptionsGetRunLogSeverityLevel = level::<0>,
    RunOptionsSetRunLogVerbosityLevel = set_level::<1>,
    RunOptionsGetRunLogVerbosityLevel = level::<1>,
    RunOptionsSetRunTag,
    RunOptionsGetRunTag,
    AddRunConfigEntry,
    GetRunConfigEntry,
    RunOptionsDisableProfiling = without_effect,
    ReleaseRunOptions = release::<RunOptions>,
}
