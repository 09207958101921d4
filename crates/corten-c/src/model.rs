//! `corten_model`: loading, and what a model declares.

use std::ffi::{CString, c_char};
use std::ptr;

use corten::{Buffer, Cancel, Model, Options, Port, Result};
use corten_compat::ffi::{Array, Count, In, Out, Text, axes, c_string, dtype_code, release};

use crate::cancel;
use crate::errors::{Outcome, attempt};

#[repr(C)]
struct RawOptions {
    backends: Text,
    threads: usize,
    precision: Text,
    memory_limit: usize,
    cancel: In<Cancel>,
}

fn with_options(given: &In<RawOptions>, load: impl FnOnce(&Options) -> Result<Model>) -> Result<Model> {
    let mut options = Options::default();
    let Some(given) = given.optional() else { return load(&options) };
    if let Some(names) = given.backends.optional() {
        options = options.with_backends(names.split(',').map(str::trim));
    }
    if let Some(precision) = given.precision.optional() {
        options.precision = precision.parse()?;
    }
    options.threads = Some(given.threads).filter(|&threads| threads > 0);
    options.memory_limit = Some(given.memory_limit).filter(|&bytes| bytes > 0);
    cancel::during(given.cancel.optional(), || load(&options))
}

/// `corten_port`, then what that points into.
#[repr(C)]
struct RawPort {
    name: *const c_char,
    dtype: i32,
    rank: usize,
    shape: *const i64,
    axis_names: *const *const c_char,
    scale: f64,
    zero_point: i64,
    has_shape: bool,
    is_optional: bool,
    is_sequence: bool,
    _kept: (CString, Vec<i64>, Vec<CString>, Vec<*const c_char>),
}

impl RawPort {
    fn new(port: &Port) -> Self {
        let (sizes, names): (Vec<i64>, Vec<CString>) = axes(port).unzip();
        let (name, pointers) = (c_string(&port.name), Vec::from_iter(names.iter().map(|name| name.as_ptr())));
        let (scale, zero_point) = port.quantization.map_or((0.0, 0), |own| (own.scale.0, own.zero_point));
        Self {
            name: name.as_ptr(),
            dtype: dtype_code(port.dtype),
            rank: sizes.len(),
            shape: sizes.as_ptr(),
            axis_names: pointers.as_ptr(),
            scale,
            zero_point,
            has_shape: port.shape.is_some(),
            is_optional: port.is_optional,
            is_sequence: port.is_sequence,
            _kept: (name, sizes, names, pointers),
        }
    }
}

pub struct Loaded {
    pub model: Model,
    inputs: Vec<RawPort>,
    outputs: Vec<RawPort>,
    metadata: Vec<(String, CString)>,
}

fn give(out: Out<Option<Box<Loaded>>>, open: impl FnOnce() -> Result<Model>) -> Outcome {
    let describe = |model: Model| {
        let [inputs, outputs] = [model.inputs(), model.outputs()].map(|ports| ports.iter().map(RawPort::new).collect());
        let metadata = model.metadata().into_iter().map(|(key, value)| (key, c_string(value))).collect();
        Loaded { model, inputs, outputs, metadata }
    };
    attempt(|| out.give(|| open().map(describe)))
}

#[unsafe(no_mangle)]
extern "C" fn corten_model_load(path: Text, given: In<RawOptions>, out: Out<Option<Box<Loaded>>>) -> Outcome {
    give(out, || with_options(&given, |options| Model::load(path.path()?, options)))
}

#[unsafe(no_mangle)]
extern "C" fn corten_model_load_bytes(
    data: Array<u8>,
    len: Count,
    given: In<RawOptions>,
    out: Out<Option<Box<Loaded>>>,
) -> Outcome {
    give(out, || with_options(&given, |options| Model::from_bytes(Buffer::copy_of(data.get(len)?)?, options)))
}

#[unsafe(no_mangle)]
extern "C" fn corten_model_signature(loaded: In<Loaded>, name: Text, out: Out<Option<Box<Loaded>>>) -> Outcome {
    give(out, || loaded.get()?.model.signature(name.get()?))
}

#[unsafe(no_mangle)]
extern "C" fn corten_model_save(loaded: In<Loaded>, path: Text) -> Outcome {
    attempt(|| loaded.get()?.model.save(path.path()?))
}

#[unsafe(no_mangle)]
extern "C" fn corten_model_reset(loaded: In<Loaded>) -> Outcome {
    attempt(|| loaded.get().map(|loaded| loaded.model.reset()))
}

#[unsafe(no_mangle)]
extern "C" fn corten_model_free(loaded: Option<Box<Loaded>>) {
    release(loaded);
}

#[unsafe(no_mangle)]
extern "C" fn corten_model_input_count(loaded: In<Loaded>) -> usize {
    loaded.optional().map_or(0, |loaded| loaded.inputs.len())
}

#[unsafe(no_mangle)]
extern "C" fn corten_model_output_count(loaded: In<Loaded>) -> usize {
    loaded.optional().map_or(0, |loaded| loaded.outputs.len())
}

#[unsafe(no_mangle)]
extern "C" fn corten_model_input(loaded: In<Loaded>, index: usize) -> *const RawPort {
    loaded.optional().and_then(|loaded| loaded.inputs.get(index)).map_or(ptr::null(), ptr::from_ref)
}

#[unsafe(no_mangle)]
extern "C" fn corten_model_output(loaded: In<Loaded>, index: usize) -> *const RawPort {
    loaded.optional().and_then(|loaded| loaded.outputs.get(index)).map_or(ptr::null(), ptr::from_ref)
}

#[unsafe(no_mangle)]
extern "C" fn corten_model_metadata(loaded: In<Loaded>, key: Text) -> *const c_char {
    let entry = || loaded.optional()?.metadata.iter().rfind(|(own, _)| key.get().is_ok_and(|key| own == key));
    entry().map_or(ptr::null(), |(_, value)| value.as_ptr())
}
