//! NVIDIA's cards, through the driver alone.

mod driver;
mod memory;
mod sequence;
mod tensor_map;

use std::ffi::{CStr, CString, c_void};
use std::ptr;
use std::sync::Arc;

use corten_ir::{Memory, Result, Tensor, ensure, error};
use cudarc::driver::sys::{self, CUdevice_attribute::*, CUfunction_attribute::*, CUjit_option::*};
use parking_lot::Mutex;

pub use memory::CudaMemory;

use self::driver::{Card, Owned, check, output, synchronize};
use super::{Device, Launch, Lease, Place, Pool, Resource, Sequence, own, resource};
use crate::lang::Kernel;
use crate::print::ptx;
use crate::target::Target;

/// Host transfers pass through this much pinned memory, in chunks, so that copying in and sending overlap.
const STAGING_BYTES: usize = 8 << 20;
const CHUNK_BYTES: usize = 1 << 20;

pub fn count() -> usize {
    driver::start().map_or(0, |(_, count)| count)
}

pub fn open(ordinal: usize) -> Result<Arc<dyn Device>> {
    Ok(Arc::new(Cuda::open(ordinal)?))
}

/// Memory on the card: Corten's own, or a caller's.
struct Buffer {
    address: u64,
    _allocation: Option<Owned>,
}

fn address(place: &Place) -> u64 {
    own::<Buffer>(&place.buffer).address + place.offset as u64
}

struct Function {
    handle: usize,
    _module: Owned,
}

struct Cuda {
    card: Card,
    driver_version: i32,
    target: Target,
    identity: String,
    stream: Owned,
    /// The pinned memory, and how much of it transfers under way may still read.
    staging: Mutex<(Owned, usize)>,
}

impl Cuda {
    fn open(ordinal: usize) -> Result<Self> {
        let (card, (driver_version, _)) = (Card::open(ordinal)?, driver::start()?);
        let major = card.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let capability = (10 * major + card.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?) as u32;
        ensure!(capability >= 50, Backend, "{} is too old: compute capability 5.0 is needed", card.name()?);
        // Lets a new card run the kernels of older ones, to test them.
        let ceiling = std::env::var("CORTEN_CUDA_CAPABILITY").ok().filter(|text| !text.is_empty());
        let ceiling = ceiling.map(|text| {
            text.parse().map_err(|_| error!(Input, "CORTEN_CUDA_CAPABILITY is {text:?}, not a number such as 80"))
        });
        let capability = capability.min(ceiling.transpose()?.unwrap_or(u32::MAX));
        let units = card.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        let target =
            Target::nvidia(capability, units, card.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?);
        let (major, minor) = (driver_version / 1000, driver_version % 1000 / 10);
        let identity = format!("{}, sm_{capability}, driver for CUDA {major}.{minor}", card.name()?);
        let (stream, staging) = (Owned::stream(card, true)?, Owned::pinned_memory(card, STAGING_BYTES)?);
        Ok(Self { card, driver_version, target, identity, stream, staging: Mutex::new((staging, 0)) })
    }

    fn assemble(&self, source: &str) -> Result<Vec<u8>> {
        let (source, mut log) = (CString::new(source).expect("PTX has no null bytes"), [0u8; 2048]);
        let mut options = [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
        let mut values: [*mut c_void; 2] = [log.as_mut_ptr().cast(), ptr::without_provenance_mut(log.len() - 1)];
        // SAFETY: the options and the log outlive the linker, and its result is copied while it lives.
        let assembled = self.card.enter(|| unsafe {
            let create = |linker| sys::cuLinkCreate_v2(2, options.as_mut_ptr(), values.as_mut_ptr(), linker);
            let linker = Owned::new(self.card, create, |linker| sys::cuLinkDestroy(linker as _))?;
            let (text, len) = (source.as_ptr() as _, source.count_bytes() + 1);
            let (kind, name, none) = (sys::CUjitInputType::CU_JIT_INPUT_PTX, c"kernel".as_ptr(), ptr::null_mut());
            check(sys::cuLinkAddData_v2(linker.pointer(), kind, text, len, name, 0, none, none.cast()))?;
            let (start, len) =
                output((ptr::null_mut(), 0), |(start, len)| sys::cuLinkComplete(linker.pointer(), start, len))?;
            Ok(std::slice::from_raw_parts(start.cast::<u8>(), len).to_vec())
        });
        let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
        assembled.map_err(|error| error.within(format_args!("assembling a kernel {log}")))
    }
}

impl Device for Cuda {
    fn target(&self) -> &Target {
        &self.target
    }

    fn identity(&self) -> &str {
        &self.identity
    }

    fn print(&self, kernel: &Kernel) -> String {
        ptx::print(kernel, &self.target)
    }

    fn compile(&self, source: &str, kernel: &Kernel) -> Result<(Resource, Vec<u8>)> {
        let binary = self.assemble(source)?;
        Ok((self.load(&binary, source, kernel)?, binary))
    }

    fn load(&self, binary: &[u8], _: &str, kernel: &Kernel) -> Result<Resource> {
        let name = CString::new(Kernel::NAME).expect("the name has no null bytes");
        // SAFETY: the binary comes from `assemble`, and if it was cached, its checksum has been verified.
        self.card.enter(|| unsafe {
            let create = |module| sys::cuModuleLoadData(module, binary.as_ptr().cast());
            let module = Owned::new(self.card, create, |module| sys::cuModuleUnload(module as _))?;
            let function = output(ptr::null_mut(), |function| {
                sys::cuModuleGetFunction(function, module.pointer(), name.as_ptr())
            })?;
            check(sys::cuFuncSetAttribute(
                function,
                CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                kernel.shared_bytes as i32,
            ))?;
            if kernel.geometry.spares_l1 {
                check(sys::cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100))?;
            }
            Ok(resource(Function { handle: function as usize, _module: module }))
        })
    }

    fn allocate(&self, bytes: usize) -> Result<Resource> {
        let allocation = Owned::device_memory(self.card, bytes)?;
        Ok(resource(Buffer { address: allocation.handle, _allocation: Some(allocation) }))
    }

    fn write(&self, to: &Place, bytes: &[u8]) -> Result<()> {
        let (pinned, used) = &mut *self.staging.lock();
        self.card.enter(|| {
            for (chunk, target) in bytes.chunks(CHUNK_BYTES).zip((address(to)..).step_by(CHUNK_BYTES)) {
                if *used + chunk.len() > STAGING_BYTES {
                    synchronize(self.stream.pointer())?;
                    *used = 0;
                }
                // SAFETY: this part of the pinned memory is in bounds, and no transfer under way reads it.
                unsafe {
                    let staged = pinned.pointer::<u8>().add(*used);
                    staged.copy_from_nonoverlapping(chunk.as_ptr(), chunk.len());
                    check(sys::cuMemcpyHtoDAsync_v2(target, staged.cast(), chunk.len(), self.stream.pointer()))?;
                }
                *used += chunk.len().next_multiple_of(256);
            }
            Ok(())
        })
    }

    fn read(&self, from: &Place, bytes: &mut [u8]) -> Result<()> {
        let (pinned, used) = &mut *self.staging.lock();
        self.card.enter(|| {
            for (chunk, source) in bytes.chunks_mut(STAGING_BYTES).zip((address(from)..).step_by(STAGING_BYTES)) {
                // SAFETY: the chunk fits the pinned memory, and the stream writes it only after earlier transfers.
                unsafe {
                    check(sys::cuMemcpyDtoHAsync_v2(pinned.pointer(), source, chunk.len(), self.stream.pointer()))?;
                    synchronize(self.stream.pointer())?;
                    pinned.pointer::<u8>().copy_to_nonoverlapping(chunk.as_mut_ptr(), chunk.len());
                }
                *used = 0;
            }
            Ok(())
        })
    }

    fn finish(&self) -> Result<()> {
        // This model's stream is ordered with the default one.
        self.card.enter(|| synchronize(ptr::null_mut()))
    }

    fn sequence(self: Arc<Self>, launches: Vec<Launch>) -> Result<Box<dyn Sequence>> {
        Ok(Box::new(sequence::Replay::new(self, launches)?))
    }

    fn find(&self, tensor: &Tensor, pool: &Arc<Pool>) -> Result<Option<(Place, Option<Lease>)>> {
        let Some((_, start)) = tensor.cuda_address().filter(|&(card, _)| card == self.card.ordinal) else {
            return Ok(None);
        };
        if start.is_multiple_of(16) {
            return Ok(Some((resource(Buffer { address: start, _allocation: None }).into(), None)));
        }
        let aligned = pool.lease(tensor.len() * tensor.dtype().size())?;
        // SAFETY: both ranges have the tensor's length.
        let copy_bytes = || unsafe {
            sys::cuMemcpyDtoDAsync_v2(address(&aligned.place()), start, aligned.bytes, self.stream.pointer())
        };
        self.card.enter(|| check(copy_bytes()))?;
        Ok(Some((aligned.place(), Some(aligned))))
    }

    fn lend(&self, lease: Lease) -> Result<Arc<dyn Memory>, Lease> {
        Ok(Arc::new(CudaMemory::on(self.card, address(&lease.place()), lease.bytes, Box::new(lease))))
    }
}
