//! `corten_model_run`, and its results.

use std::ffi::{CString, c_char, c_void};
use std::ptr;

use corten::{Buffer, Cancel, Result, Tensor};
use corten_compat::ffi::{self, Array, Borrowed, Count, In, Out, Text, c_string, dtype_code};
use corten_ir::ensure;

use crate::cancel;
use crate::errors::{Outcome, attempt};
use crate::model::Loaded;

/// A `corten_tensor` of the caller's
#[repr(C)]
struct Input {
    name: Text,
    dtype: i32,
    rank: Count,
    shape: Array<i64>,
    data: *const c_void,
    len: usize,
}

impl Input {
    fn tensor(&self) -> Result<Tensor> {
        let (dtype, shape) = (ffi::dtype(self.dtype)?, ffi::shape(self.shape.get(self.rank)?)?);
        let (needed, len) = (Tensor::byte_len(dtype, &shape)?, self.len);
        ensure!(len == needed, Input, "{dtype} {shape:?} needs {needed} bytes, but has {len}");
        // SAFETY: the header has the caller keep them during the call, and neither results nor state point into them.
        Tensor::from_memory(dtype, &shape, unsafe { Borrowed::memory(self.data, len) }, 0)
    }
}

/// A `corten_tensor` of ours, then what that points into.
#[repr(C)]
struct Output {
    name: *const c_char,
    dtype: i32,
    rank: usize,
    shape: *const i64,
    data: *const u8,
    len: usize,
    kept: (CString, Vec<i64>, Buffer),
}

impl Output {
    fn new(name: CString, tensor: Tensor) -> Result<Self> {
        let (dtype, shape) = (dtype_code(tensor.dtype()), ffi::sizes(&tensor));
        let bytes = tensor.into_buffer()?;
        let (rank, data, len) = (shape.len(), bytes.as_ptr(), bytes.len());
        Ok(Self { name: name.as_ptr(), dtype, rank, shape: shape.as_ptr(), data, len, kept: (name, shape, bytes) })
    }
}

type Results = Vec<Output>;

#[unsafe(no_mangle)]
extern "C" fn corten_model_run(
    loaded: In<Loaded>,
    inputs: Array<Input>,
    count: Count,
    out: Out<Option<Box<Results>>>,
) -> Outcome {
    run(loaded, inputs, count, None, out)
}

#[unsafe(no_mangle)]
extern "C" fn corten_model_run_until(
    loaded: In<Loaded>,
    inputs: Array<Input>,
    count: Count,
    cancel: In<Cancel>,
    out: Out<Option<Box<Results>>>,
) -> Outcome {
    run(loaded, inputs, count, cancel.optional(), out)
}

fn run(
    loaded: In<Loaded>,
    inputs: Array<Input>,
    count: Count,
    cancel: Option<&Cancel>,
    out: Out<Option<Box<Results>>>,
) -> Outcome {
    let run = || {
        let mut tensors = Vec::new();
        for input in inputs.get(count)? {
            let name = input.name.get().map_err(|error| error.within("an input's name"))?;
            tensors.push((name, input.tensor().map_err(|error| error.within(format_args!("input {name:?}")))?));
        }
        let outputs = loaded.get()?.model.run(tensors)?;
        let names = Vec::from_iter(outputs.iter().map(|(name, _)| c_string(name)));
        names.into_iter().zip(outputs.into_tensors()).map(|(name, tensor)| Output::new(name, tensor)).collect()
    };
    attempt(|| out.give(|| cancel::during(cancel, run)))
}

#[unsafe(no_mangle)]
extern "C" fn corten_results_count(results: In<Results>) -> usize {
    results.optional().map_or(0, Vec::len)
}

#[unsafe(no_mangle)]
extern "C" fn corten_results_get(results: In<Results>, index: usize) -> *const Output {
    results.optional().and_then(|results| results.get(index)).map_or(ptr::null(), ptr::from_ref)
}

#[unsafe(no_mangle)]
extern "C" fn corten_results_find(results: In<Results>, name: Text) -> *const Output {
    let found = || results.optional()?.iter().find(|output| name.raw().is_ok_and(|name| *output.kept.0 == *name));
    found().map_or(ptr::null(), ptr::from_ref)
}

#[unsafe(no_mangle)]
extern "C" fn corten_results_free(_results: Option<Box<Results>>) {}
