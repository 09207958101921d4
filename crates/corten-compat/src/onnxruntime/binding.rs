//! `OrtIoBinding`: inputs and outputs that are named once and used by many runs.

use std::sync::Arc;

use corten::{Model, Port, Result};
use corten_ir::ensure;

use super::memory::{Allocator, Place};
use super::run::{RunOptions, run, unless_terminated};
use super::session::Session;
use super::values::Value;
use super::{Status, release, status, without_effect};
use crate::ffi::{In, Mut, Out, Text};

struct Binding {
    model: Arc<Model>,
    inputs: Vec<(String, Value)>,
    outputs: Vec<(String, Output)>,
}

struct Output {
    value: Option<Box<Value>>,
    /// Else each run makes a new value, whose shape may differ.
    is_callers: bool,
}

/// A name that is bound again keeps its position.
fn bind<T>(bound: &mut Vec<(String, T)>, ports: &[Port], name: &str, value: T) -> Result<()> {
    let names = || Vec::from_iter(ports.iter().map(|port| &port.name));
    ensure!(ports.iter().any(|port| port.name == name), Input, "{name:?} is none of the model's {:?}", names());
    match bound.iter_mut().find(|(own, _)| own == name) {
        Some((_, earlier)) => *earlier = value,
        None => bound.push((name.to_owned(), value)),
    }
    Ok(())
}

extern "C" fn CreateIoBinding(session: In<Session>, out: Out<Option<Box<Binding>>>) -> Status {
    status(|| out.give(|| Ok(Binding { model: session.get()?.model.clone(), inputs: Vec::new(), outputs: Vec::new() })))
}

extern "C" fn BindInput(mut binding: Mut<Binding>, name: Text, value: In<Value>) -> Status {
    status(|| {
        let Binding { model, inputs, .. } = binding.get()?;
        bind(inputs, model.inputs(), name.get()?, value.get()?.clone())
    })
}

extern "C" fn BindOutput(mut binding: Mut<Binding>, name: Text, value: In<Value>) -> Status {
    status(|| {
        let Binding { model, outputs, .. } = binding.get()?;
        bind(
            outputs,
            model.outputs(),
            name.get()?,
            Output { value: Some(value.get()?.clone().into()), is_callers: true },
        )
    })
}

extern "C" fn BindOutputToDevice(mut binding: Mut<Binding>, name: Text, place: In<Place>) -> Status {
    status(|| {
        place.get()?.check_is_host()?;
        let Binding { model, outputs, .. } = binding.get()?;
        bind(outputs, model.outputs(), name.get()?, Output { value: None, is_callers: false })
    })
}

extern "C" fn ClearBoundInputs(mut binding: Mut<Binding>) {
    _ = binding.get().map(|binding| binding.inputs.clear());
}

extern "C" fn ClearBoundOutputs(mut binding: Mut<Binding>) {
    _ = binding.get().map(|binding| binding.outputs.clear());
}

extern "C" fn RunWithBinding(session: In<Session>, options: In<RunOptions>, mut binding: Mut<Binding>) -> Status {
    status(|| {
        let Binding { inputs, outputs, .. } = binding.get()?;
        outputs.iter_mut().filter(|(_, output)| !output.is_callers).for_each(|(_, output)| output.value = None);
        let mut outputs = Vec::from_iter(outputs.iter_mut().map(|(name, output)| (&**name, &mut output.value)));
        let inputs = inputs.iter().map(|(name, value)| Ok((&**name, value)));
        unless_terminated(&options, || run(&session.get()?.model, inputs, &mut outputs))
    })
}

/// The names run together, with no zero bytes.
extern "C" fn GetBoundOutputNames(
    binding: In<Binding>,
    allocator: In<Allocator>,
    text: Out<*mut u8>,
    lens: Out<*mut usize>,
    count: Out<usize>,
) -> Status {
    status(|| {
        let (names, allocator) = (binding.get()?.outputs.iter().map(|(name, _)| name), allocator.get()?);
        text.set(allocator.array(names.clone().flat_map(|name| name.bytes()).collect())?)?;
        count.set(names.len())?;
        lens.set(allocator.array(names.map(String::len).collect())?)
    })
}

extern "C" fn GetBoundOutputValues(
    binding: In<Binding>,
    allocator: In<Allocator>,
    out: Out<*mut Box<Value>>,
    count: Out<usize>,
) -> Status {
    status(|| {
        let values =
            Vec::from_iter(binding.get()?.outputs.iter().map(|(_, output)| output.value.clone().unwrap_or_default()));
        count.set(values.len())?;
        out.set(allocator.get()?.array(values)?)
    })
}

slots! {
    CreateIoBinding,
    BindInput,
    BindOutput,
    BindOutputToDevice,
    ClearBoundInputs,
    ClearBoundOutputs,
    SynchronizeBoundInputs = without_effect,
    SynchronizeBoundOutputs = without_effect,
    RunWithBinding,
    GetBoundOutputNames,
    GetBoundOutputValues,
    ReleaseIoBinding = release::<Binding>,
}
