//! Execution providers. The CPU's and CUDA's are Corten's backends of those names.

use std::ffi::{c_char, c_int};

use corten::{Options, Result};
use corten_ir::{bail, error};

use super::options::SessionOptions;
use super::{Status, release, status, without_effect};
use crate::ffi::{Array, Count, In, Mut, Out, Text};

/// `OrtCUDAProviderOptionsV2`, and the start of `OrtCUDAProviderOptions`. The other options tune cuDNN and memory.
#[repr(C)]
#[derive(Default)]
struct Cuda {
    card: c_int,
}

fn append(options: &mut SessionOptions, backend: String) -> Result<()> {
    Options::default().with_backends([&backend]).check()?;
    options.backends.push(backend);
    Ok(())
}

extern "C" fn GetAvailableProviders(out: Out<*const *const c_char>, count: Out<c_int>) -> Status {
    const PROVIDERS: &[*const c_char] = &[c"CUDAExecutionProvider".as_ptr(), c"CPUExecutionProvider".as_ptr()];
    status(|| {
        let available = &PROVIDERS[usize::from(!corten::backends().iter().any(|name| name == "cuda"))..];
        out.set(available.as_ptr())?;
        count.set(available.len() as c_int)
    })
}

#[unsafe(no_mangle)]
extern "C" fn OrtSessionOptionsAppendExecutionProvider_CPU(mut options: Mut<SessionOptions>, _arena: c_int) -> Status {
    status(|| append(options.get()?, "cpu".to_owned()))
}

#[unsafe(no_mangle)]
extern "C" fn OrtSessionOptionsAppendExecutionProvider_CUDA(mut options: Mut<SessionOptions>, card: c_int) -> Status {
    status(|| append(options.get()?, format!("cuda:{card}")))
}

extern "C" fn append_cuda(mut options: Mut<SessionOptions>, cuda: In<Cuda>) -> Status {
    status(|| append(options.get()?, format!("cuda:{}", cuda.get()?.card)))
}

extern "C" fn SessionOptionsAppendExecutionProvider(
    mut options: Mut<SessionOptions>,
    name: Text,
    _keys: Array<Text>,
    _values: Array<Text>,
    _count: Count,
) -> Status {
    status(|| match name.get()? {
        "CPU" | "CPUExecutionProvider" => append(options.get()?, "cpu".to_owned()),
        name => bail!(Unsupported, "Corten has no execution provider {name:?}"),
    })
}

extern "C" fn CreateCUDAProviderOptions(out: Out<Option<Box<Cuda>>>) -> Status {
    status(|| out.give(|| Ok(Cuda::default())))
}

extern "C" fn UpdateCUDAProviderOptions(
    mut cuda: Mut<Cuda>,
    keys: Array<Text>,
    values: Array<Text>,
    count: Count,
) -> Status {
    status(|| {
        for (key, value) in keys.get(count)?.iter().zip(values.get(count)?) {
            if let ("device_id", card) = (key.get()?, value.get()?) {
                cuda.get()?.card = card.parse().map_err(|_| error!(Input, "device_id is {card:?}, not a number"))?;
            }
        }
        Ok(())
    })
}

slots! {
    GetAvailableProviders,
    ReleaseAvailableProviders = without_effect,
    SessionOptionsAppendExecutionProvider,
    SessionOptionsAppendExecutionProvider_CUDA = append_cuda,
    SessionOptionsAppendExecutionProvider_CUDA_V2 = append_cuda,
    CreateCUDAProviderOptions,
    UpdateCUDAProviderOptions,
    ReleaseCUDAProviderOptions = release::<Cuda>,
}
