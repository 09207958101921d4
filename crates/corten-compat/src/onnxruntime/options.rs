//! The environment, and a session's options.

use std::collections::HashMap;
use std::ffi::c_int;

use corten::{Options, Result};
use corten_ir::{ensure, error};

use super::{Status, release, status, without_effect};
use crate::ffi::{Array, Count, In, Mut, Out, Text, Unused};

/// `OrtEnv` and `OrtThreadingOptions`. All sessions share one pool, so only its size is left to choose.
#[derive(Clone, Default)]
pub struct Environment {
    threads: Option<usize>,
}

/// `OrtSessionOptions`
#[derive(Clone, Default)]
pub struct SessionOptions {
    /// The providers' backends, in the order in which they were appended.
    pub backends: Vec<String>,
    /// Sizes for named axes.
    pub overrides: HashMap<String, i64>,
    threads: Option<usize>,
    entries: HashMap<String, String>,
}

impl SessionOptions {
    pub fn resolve(&self, environment: &Environment) -> Options {
        let falls_back = self.entries.get("session.disable_cpu_ep_fallback").is_none_or(|value| value != "1");
        let mut options = Options::default().with_backends(self.backends.clone());
        if (falls_back || self.backends.is_empty()) && !self.backends.iter().any(|name| name == "cpu") {
            options.backends.push("cpu".to_owned());
        }
        options.threads = self.threads.or(environment.threads);
        options
    }
}

/// Zero asks for the default.
fn thread_count(threads: c_int) -> Option<usize> {
    usize::try_from(threads).ok().filter(|&threads| threads > 0)
}

type NewEnvironment = Out<Option<Box<Environment>>>;

extern "C" fn CreateThreadingOptions(out: NewEnvironment) -> Status {
    status(|| out.give(|| Ok(Environment::default())))
}

extern "C" fn SetGlobalIntraOpNumThreads(mut threading: Mut<Environment>, threads: c_int) -> Status {
    status(|| threading.get().map(|threading| threading.threads = thread_count(threads)))
}

extern "C" fn CreateEnv(_severity: c_int, _name: Text, out: NewEnvironment) -> Status {
    CreateThreadingOptions(out)
}

extern "C" fn CreateEnvWithCustomLogger(
    _: Unused,
    _: Unused,
    _severity: c_int,
    _name: Text,
    out: NewEnvironment,
) -> Status {
    CreateThreadingOptions(out)
}

extern "C" fn CreateEnvWithGlobalThreadPools(
    _severity: c_int,
    _name: Text,
    threading: In<Environment>,
    out: NewEnvironment,
) -> Status {
    status(|| out.give(|| threading.get().cloned()))
}

extern "C" fn CreateEnvWithCustomLoggerAndGlobalThreadPools(
    _: Unused,
    _: Unused,
    severity: c_int,
    name: Text,
    threading: In<Environment>,
    out: NewEnvironment,
) -> Status {
    CreateEnvWithGlobalThreadPools(severity, name, threading, out)
}

/// An object that only tunes ONNX Runtime, and so holds nothing.
type Token = u8;

extern "C" fn CreatePrepackedWeightsContainer(out: Out<Option<Box<Token>>>) -> Status {
    status(|| out.give(|| Ok(0)))
}

extern "C" fn CreateArenaCfg(_: usize, _: c_int, _: c_int, _: c_int, out: Out<Option<Box<Token>>>) -> Status {
    CreatePrepackedWeightsContainer(out)
}

extern "C" fn CreateArenaCfgV2(_: Unused, _: Unused, _: usize, out: Out<Option<Box<Token>>>) -> Status {
    CreatePrepackedWeightsContainer(out)
}

extern "C" fn CreateSessionOptions(out: Out<Option<Box<SessionOptions>>>) -> Status {
    status(|| out.give(|| Ok(SessionOptions::default())))
}

extern "C" fn CloneSessionOptions(options: In<SessionOptions>, out: Out<Option<Box<SessionOptions>>>) -> Status {
    status(|| out.give(|| options.get().cloned()))
}

extern "C" fn SetIntraOpNumThreads(mut options: Mut<SessionOptions>, threads: c_int) -> Status {
    status(|| options.get().map(|options| options.threads = thread_count(threads)))
}

extern "C" fn AddFreeDimensionOverrideByName(mut options: Mut<SessionOptions>, name: Text, size: i64) -> Status {
    status(|| {
        options.get()?.overrides.insert(name.get()?.to_owned(), size);
        Ok(())
    })
}

/// Fails for an entry of a session's configuration that Corten can neither follow nor safely pass over.
pub fn check_config_entry(key: &str, value: &str) -> Result<()> {
    let writes_files = ["ep.context_enable", "session.debug_layout_transformation"].contains(&key) && value == "1";
    ensure!(!writes_files, Unsupported, "Corten does not write the files that {key} asks for");
    let moves_weights = key == "session.model_external_initializers_file_folder_path" && !value.is_empty();
    ensure!(!moves_weights, Unsupported, "Corten lacks {key}: load the model by its path, with its weights beside it");
    Ok(())
}

extern "C" fn AddSessionConfigEntry(mut options: Mut<SessionOptions>, key: Text, value: Text) -> Status {
    status(|| {
        check_config_entry(key.get()?, value.get()?)?;
        options.get()?.entries.insert(key.get()?.to_owned(), value.get()?.to_owned());
        Ok(())
    })
}

extern "C" fn HasSessionConfigEntry(options: In<SessionOptions>, key: Text, out: Out<c_int>) -> Status {
    status(|| out.set(options.get()?.entries.contains_key(key.get()?).into()))
}

/// With no `out`, it gives only the length.
extern "C" fn GetSessionConfigEntry(
    options: In<SessionOptions>,
    key: Text,
    out: Array<u8>,
    mut len: Mut<Count>,
) -> Status {
    status(|| {
        let (key, room) = (key.get()?, *len.get()?);
        let value = options.get()?.entries.get(key).ok_or_else(|| error!(Input, "there is no entry {key:?}"))?;
        len.get()?.set(value.len() + 1);
        if out.as_ptr().is_null() {
            return Ok(());
        }
        ensure!(room.get() > value.len(), Input, "the entry {key:?} needs {} bytes", value.len() + 1);
        out.fill(room, value.bytes().chain([0]))
    })
}

slots! {
    CreateEnv,
    CreateEnvWithCustomLogger,
    CreateEnvWithGlobalThreadPools,
    CreateEnvWithCustomLoggerAndGlobalThreadPools,
    ReleaseEnv = release::<Environment>,
    CreateThreadingOptions,
    SetGlobalIntraOpNumThreads,
    ReleaseThreadingOptions = release::<Environment>,
    CreateSessionOptions,
    CloneSessionOptions,
    SetIntraOpNumThreads,
    AddFreeDimensionOverrideByName,
    AddSessionConfigEntry,
    HasSessionConfigEntry,
    GetSessionConfigEntry,
    ReleaseSessionOptions = release::<SessionOptions>,
    CreatePrepackedWeightsContainer,
    ReleasePrepackedWeightsContainer = release::<Token>,
    CreateArenaCfg,
    CreateArenaCfgV2,
    ReleaseArenaCfg = release::<Token>,
    CreateAndRegisterAllocator = without_effect,
    DisableCpuMemArena = without_effect,
    DisableMemPattern = without_effect,
    DisablePerSessionThreads = without_effect,
    DisableProfiling = without_effect,
    DisableTelemetryEvents = without_effect,
    EnableCpuMemArena = without_effect,
    EnableMemPattern = without_effect,
    EnableTelemetryEvents = without_effect,
    SetDeterministicCompute = without_effect,
    SetGlobalDenormalAsZero = without_effect,
    SetGlobalInterOpNumThreads = without_effect,
    SetGlobalSpinControl = without_effect,
    SetInterOpNumThreads = without_effect,
    SetLanguageProjection = without_effect,
    SetSessionExecutionMode = without_effect,
    SetSessionGraphOptimizationLevel = without_effect,
    SetSessionLogId = without_effect,
    SetSessionLogSeverityLevel = without_effect,
    SetSessionLogVerbosityLevel = without_effect,
    SetUserLoggingFunction = without_effect,
    UpdateEnvWithCustomLogLevel = without_effect,
}
