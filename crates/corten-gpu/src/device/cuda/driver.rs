//! NVIDIA's driver, loaded when first needed, and the objects that must be given back to it.

use std::ffi::{CStr, c_void};
use std::ptr;

use corten_ir::{Result, ensure, error};
use cudarc::driver::DriverError;
use cudarc::driver::sys::{self, CUdevice_attribute, CUresult};
use parking_lot::Mutex;

use crate::device::fork::{Process, Started};

const OLDEST_DRIVER: i32 = 12_010;

pub fn check(status: CUresult) -> Result<()> {
    let cause = DriverError(status);
    let meaning = || cause.error_string().map_or("no description".into(), CStr::to_string_lossy);
    match status {
        CUresult::CUDA_SUCCESS => Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(error!(Memory, "the GPU is out of memory")),
        _ => Err(error!(Backend, "NVIDIA's driver reports {status:?}: {}", meaning())),
    }
}

/// Calls a function of the driver that returns its result through its first argument.
pub fn output<T>(empty: T, call: impl FnOnce(&mut T) -> CUresult) -> Result<T> {
    let mut result = empty;
    check(call(&mut result))?;
    Ok(result)
}

/// Waits for all work in a stream of the current context. Null is the default stream.
pub fn synchronize(stream: sys::CUstream) -> Result<()> {
    // SAFETY: callers pass null, or a stream that they own.
    check(unsafe { sys::cuStreamSynchronize(stream) })
}

/// The CUDA version of the driver, such as 12040, and its number of cards.
pub fn start() -> Result<(i32, usize)> {
    static STARTED: Started<(i32, usize)> = Started::new();
    // SAFETY: the library is NVIDIA's, it is called only if present, and the pointers are to live integers.
    let start = || unsafe {
        ensure!(sys::is_culib_present(), Backend, "NVIDIA's driver (libcuda) is not installed, or not visible here");
        let version = output(0, |version| sys::cuDriverGetVersion(version))?;
        let (major, minor) = (version / 1000, version % 1000 / 10);
        ensure!(version >= OLDEST_DRIVER, Backend, "NVIDIA's driver offers CUDA {major}.{minor}, and 12.1 is needed");
        let status = sys::cuInit(0);
        let is_forked = status == CUresult::CUDA_ERROR_NOT_INITIALIZED;
        ensure!(
            !is_forked,
            Backend,
            "NVIDIA's driver did not start. It cannot if this process was forked from one that has used it: spawn instead"
        );
        check(status)?;
        Ok((version, output(0, |count| sys::cuDeviceGetCount(count))? as usize))
    };
    STARTED.get(start).copied()
}

/// A card's primary context, which other libraries share. It stays for as long as the process.
#[derive(Clone, Copy)]
pub struct Card {
    pub ordinal: usize,
    device: sys::CUdevice,
    context: usize,
    process: Process,
}

impl Card {
    pub fn open(ordinal: usize) -> Result<Self> {
        static OPENED: Mutex<Vec<Card>> = Mutex::new(Vec::new());
        let (_, count) = start()?;
        ensure!(ordinal < count, Backend, "NVIDIA's driver sees only {count} card(s)");
        let mut opened = OPENED.lock();
        if let Some(card) = opened.iter().find(|card| card.ordinal == ordinal) {
            return Ok(*card);
        }
        // SAFETY: the driver has started, and the pointers are to live values.
        let card = unsafe {
            let device = output(0, |device| sys::cuDeviceGet(device, ordinal as i32))?;
            let context = output(ptr::null_mut(), |context| sys::cuDevicePrimaryCtxRetain(context, device))?;
            Self { ordinal, device, context: context as usize, process: Process::current() }
        };
        opened.push(card);
        Ok(card)
    }

    /// Does `work` in the card's context, and leaves the thread's own as it was.
    pub fn enter<T>(self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.process.ensure_current()?;
        let _visit = Visit::to(self.context)?;
        work()
    }

    pub fn attribute(self, attribute: CUdevice_attribute) -> Result<usize> {
        // SAFETY: the pointer is to a live integer.
        output(0, |value| unsafe { sys::cuDeviceGetAttribute(value, attribute, self.device) })
            .map(|value| value as usize)
    }

    pub fn name(self) -> Result<String> {
        // SAFETY: the driver writes no more than the length that it is given.
        let name =
            output([0u8; 256], |name| unsafe { sys::cuDeviceGetName(name.as_mut_ptr().cast(), 255, self.device) })?;
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
    }
}

/// While it lasts, the thread is in another context. Its capture mode is relaxed too: in the default one, allocating or
/// freeing would spoil a graph that the host is capturing.
struct Visit(sys::CUstreamCaptureMode);

impl Visit {
    fn to(context: usize) -> Result<Self> {
        // SAFETY: the context is never released, and the pointer is to a live mode.
        unsafe {
            check(sys::cuCtxPushCurrent_v2(context as _))?;
            let mut visit = Self(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED);
            check(sys::cuThreadExchangeStreamCaptureMode(&mut visit.0)).map(|()| visit)
        }
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        // SAFETY: this undoes what `to` did on this thread.
        unsafe {
            sys::cuThreadExchangeStreamCaptureMode(&mut self.0);
            sys::cuCtxPopCurrent_v2(&mut ptr::null_mut());
        }
    }
}

/// An object of the driver's, and the function that destroys it. The driver lets any thread use it.
pub struct Owned {
    pub card: Card,
    pub handle: u64,
    destroy: unsafe fn(u64) -> CUresult,
}

impl Owned {
    /// # Safety
    ///
    /// `create` must write a handle that `destroy` takes.
    pub unsafe fn new<T>(
        card: Card,
        create: impl FnOnce(*mut T) -> CUresult,
        destroy: unsafe fn(u64) -> CUresult,
    ) -> Result<Self> {
        const { assert!(size_of::<T>() == size_of::<u64>()) };
        let handle = card.enter(|| output(0u64, |handle| create(ptr::from_mut(handle).cast())))?;
        Ok(Self { card, handle, destroy })
    }

    pub fn pointer<T>(&self) -> *mut T {
        self.handle as _
    }

    pub fn device_memory(card: Card, bytes: usize) -> Result<Self> {
        // SAFETY: the functions are a pair.
        let memory = unsafe { Self::new(card, |address| sys::cuMemAlloc_v2(address, bytes), sys::cuMemFree_v2) };
        memory.map_err(|error| error.within(format_args!("allocating {bytes} bytes")))
    }

    /// Host memory that the card reaches at the same address. It starts as zeros.
    pub fn pinned_memory(card: Card, bytes: usize) -> Result<Self> {
        let create = |address: *mut *mut c_void| {
            // SAFETY: the pointer is to a live word.
            unsafe { sys::cuMemHostAlloc(address, bytes, sys::CU_MEMHOSTALLOC_DEVICEMAP) }
        };
        // SAFETY: the functions are a pair, and the allocation has this many bytes.
        unsafe {
            let memory = Self::new(card, create, |address| sys::cuMemFreeHost(address as _))?;
            memory.pointer::<u8>().write_bytes(0, bytes);
            Ok(memory)
        }
    }

    pub fn event(card: Card) -> Result<Self> {
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the functions are a pair.
        unsafe { Self::new(card, |event| sys::cuEventCreate(event, flags), |event| sys::cuEventDestroy_v2(event as _)) }
    }

    /// With `is_ordered`, its work waits for that of the default stream, and the other way round.
    pub fn stream(card: Card, is_ordered: bool) -> Result<Self> {
        // SAFETY: the functions are a pair.
        unsafe {
            Self::new(
                card,
                |stream| sys::cuStreamCreate(stream, u32::from(!is_ordered)),
                |stream| sys::cuStreamDestroy_v2(stream as _),
            )
        }
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: `new` was given this function for this handle. After a fault nothing can be given back.
        let _ = self.card.enter(|| check(unsafe { (self.destroy)(self.handle) }));
    }
}
