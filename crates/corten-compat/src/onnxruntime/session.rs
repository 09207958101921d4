//! Opening a model, and asking about its inputs and outputs.

use std::collections::HashMap;
use std::ffi::c_char;
use std::iter::repeat;
use std::sync::Arc;

use corten::{Buffer, Model, Options, Port, Result};
use corten_ir::error;

use super::memory::{Allocator, HOST, Place};
use super::options::{Environment, SessionOptions};
use super::types::Type;
use super::{Status, release, status};
use crate::ffi::{Array, Count, In, Out, Unused};

/// `OrtSession`
pub struct Session {
    pub model: Arc<Model>,
    overrides: HashMap<String, i64>,
}

type NewSession = Out<Option<Box<Session>>>;

fn open(
    environment: In<Environment>,
    options: In<SessionOptions>,
    out: NewSession,
    load: impl FnOnce(&Options) -> Result<Model>,
) -> Status {
    let make = || {
        let options = options.optional().cloned().unwrap_or_default();
        Ok(Session { model: Arc::new(load(&options.resolve(environment.get()?))?), overrides: options.overrides })
    };
    status(|| out.give(make))
}

#[cfg(not(windows))]
type NativePath = crate::ffi::Text;
#[cfg(windows)]
type NativePath = crate::ffi::WideText;

extern "C" fn CreateSession(
    environment: In<Environment>,
    path: NativePath,
    options: In<SessionOptions>,
    out: NewSession,
) -> Status {
    open(environment, options, out, |options| Model::load(path.path()?, options))
}

extern "C" fn CreateSessionFromArray(
    environment: In<Environment>,
    bytes: Array<u8>,
    len: Count,
    options: In<SessionOptions>,
    out: NewSession,
) -> Status {
    // The caller may free its bytes at once, and a later plan reads them again.
    open(environment, options, out, |options| Model::from_bytes(Buffer::copy_of(bytes.get(len)?)?, options))
}

extern "C" fn CreateSessionWithPrepackedWeightsContainer(
    environment: In<Environment>,
    path: NativePath,
    options: In<SessionOptions>,
    _container: Unused,
    out: NewSession,
) -> Status {
    CreateSession(environment, path, options, out)
}

extern "C" fn CreateSessionFromArrayWithPrepackedWeightsContainer(
    environment: In<Environment>,
    bytes: Array<u8>,
    len: Count,
    options: In<SessionOptions>,
    _container: Unused,
    out: NewSession,
) -> Status {
    CreateSessionFromArray(environment, bytes, len, options, out)
}

const INPUTS: bool = true;
const OUTPUTS: bool = false;

fn ports<const SIDE: bool>(session: &In<Session>) -> Result<&[Port]> {
    session.get().map(|session| if SIDE == INPUTS { session.model.inputs() } else { session.model.outputs() })
}

fn port<const SIDE: bool>(session: &In<Session>, index: usize) -> Result<&Port> {
    let (ports, side) = (ports::<SIDE>(session)?, if SIDE == INPUTS { "input" } else { "output" });
    ports.get(index).ok_or_else(|| error!(Input, "there is no {side} {index}: the model has {}", ports.len()))
}

extern "C" fn count<const SIDE: bool>(session: In<Session>, out: Out<usize>) -> Status {
    status(|| out.set(ports::<SIDE>(&session)?.len()))
}

extern "C" fn name<const SIDE: bool>(
    session: In<Session>,
    index: usize,
    allocator: In<Allocator>,
    out: Out<*mut c_char>,
) -> Status {
    status(|| out.set(allocator.get()?.text(&port::<SIDE>(&session, index)?.name)?))
}

extern "C" fn type_of<const SIDE: bool>(session: In<Session>, index: usize, out: Out<Option<Box<Type>>>) -> Status {
    status(|| out.give(|| Ok(Type::of(port::<SIDE>(&session, index)?, &session.get()?.overrides))))
}

extern "C" fn places(_session: In<Session>, out: Array<&Place>, count: Count) -> Status {
    status(|| out.fill(count, repeat(&*HOST)))
}

/// Corten takes all weights as constants.
extern "C" fn SessionGetOverridableInitializerCount(_session: In<Session>, out: Out<usize>) -> Status {
    status(|| out.set(0))
}

slots! {
    CreateSession,
    CreateSessionFromArray,
    CreateSessionWithPrepackedWeightsContainer,
    CreateSessionFromArrayWithPrepackedWeightsContainer,
    ReleaseSession = release::<Session>,
    SessionGetInputCount = count::<INPUTS>,
    SessionGetOutputCount = count::<OUTPUTS>,
    SessionGetInputName = name::<INPUTS>,
    SessionGetOutputName = name::<OUTPUTS>,
    SessionGetInputTypeInfo = type_of::<INPUTS>,
    SessionGetOutputTypeInfo = type_of::<OUTPUTS>,
    SessionGetMemoryInfoForInputs = places,
    SessionGetMemoryInfoForOutputs = places,
    SessionGetOverridableInitializerCount,
}
