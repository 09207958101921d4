//! OpenCL 1.2 and later, through the loader that the system has.

mod sequence;

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use corten_ir::{Error, Result, ensure, error};
use opencl3::command_queue::{self, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE, CommandQueue};
use opencl3::context::Context;
use opencl3::device::{
    CL_DEVICE_TYPE_ALL, CL_DEVICE_TYPE_CPU, CL_DEVICE_TYPE_GPU, CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT, CL_LOCAL,
};
use opencl3::error_codes::{CL_INVALID_BUFFER_SIZE, CL_MEM_OBJECT_ALLOCATION_FAILURE, CL_OUT_OF_HOST_MEMORY, ClError};
use opencl3::event::Event;
use opencl3::memory::{self, CL_MEM_READ_WRITE, ClMem};
use opencl3::program::Program;
use opencl3::types::CL_BLOCKING;
use parking_lot::Mutex;

use super::fork::Started;
use super::{Device, Launch, Place, Resource, Sequence, own, resource};
use crate::lang::Kernel;
use crate::print::opencl::Shuffles;
use crate::target::Target;

type Buffer = memory::Buffer<u8>;
/// The arguments of a kernel are part of its state, so launches take turns.
type Function = Mutex<opencl3::kernel::Kernel>;

fn failed(cause: impl Into<ClError>) -> Error {
    let cause = cause.into();
    match cause.0 {
        CL_INVALID_BUFFER_SIZE | CL_MEM_OBJECT_ALLOCATION_FAILURE | CL_OUT_OF_HOST_MEMORY => {
            error!(Memory, "the OpenCL device is out of memory ({cause})")
        }
        _ => error!(Backend, "OpenCL failed with {cause}"),
    }
}

/// The devices of all platforms: cards, then GPUs that share the host's memory, then the rest.
fn devices() -> Result<&'static Vec<opencl3::device::Device>> {
    static DEVICES: Started<Vec<opencl3::device::Device>> = Started::new();
    DEVICES.get(|| {
        let platforms = opencl3::platform::get_platforms().unwrap_or_default();
        let ids = platforms.iter().flat_map(|platform| platform.get_devices(CL_DEVICE_TYPE_ALL).unwrap_or_default());
        let mut devices: Vec<_> = ids.map(opencl3::device::Device::new).collect();
        devices.retain(|device| device.available().unwrap_or(false) && device.compiler_available().unwrap_or(false));
        devices.sort_by_key(|device| {
            let is_gpu = device.dev_type().is_ok_and(|kind| kind & CL_DEVICE_TYPE_GPU != 0);
            (!is_gpu, device.host_unified_memory().unwrap_or(true))
        });
        super::found(devices, "OpenCL")
    })
}

pub fn count() -> usize {
    devices().map_or(0, Vec::len)
}

/// A context takes long to make and much of a card's memory, so all models share one for each device.
pub fn open(number: usize) -> Result<Arc<dyn Device>> {
    static CONTEXTS: Mutex<BTreeMap<usize, Arc<Context>>> = Mutex::new(BTreeMap::new());
    let (device, mut contexts) = (super::pick(devices()?, number)?, CONTEXTS.lock());
    let context = contexts.get(&number).cloned().map_or_else(|| Context::from_device(device).map(Arc::new), Ok);
    let context = contexts.entry(number).or_insert(context.map_err(failed)?).clone();
    let queue = CommandQueue::create_default(&context, 0).map_err(failed)?;
    Ok(Arc::new(OpenCl::new(context, queue).map_err(failed)?))
}

pub struct OpenCl {
    context: Arc<Context>,
    queue: CommandQueue,
    is_out_of_order: bool,
    target: Target,
    identity: String,
    shuffles: Option<Shuffles>,
    options: String,
}

impl OpenCl {
    fn new(context: Arc<Context>, queue: CommandQueue) -> Result<Self, ClError> {
        let device = opencl3::device::Device::new(queue.device()?);
        let (extensions, version) = (device.extensions()?, device.version()?);
        let has = |wanted: &str| extensions.split_whitespace().any(|extension| extension == wanted);
        // The size of a subgroup may depend on the kernel, so these are the least that each maker has.
        let (shuffles, subgroup) = match () {
            // A CPU has no warps, and its drivers make a barrier of each shuffle.
            _ if device.dev_type()? & CL_DEVICE_TYPE_CPU != 0 => (None, 1),
            _ if has("cl_nv_device_attribute_query") => (Some(Shuffles::Nvidia), 32),
            _ if has("cl_intel_subgroups") => (Some(Shuffles::Intel), 8),
            _ if has("cl_khr_subgroup_shuffle") && !version.starts_with("OpenCL 1") => (Some(Shuffles::Khronos), 4),
            _ => (None, 1),
        };
        let mut options = "-w".to_owned();
        if shuffles == Some(Shuffles::Khronos) {
            options += if version.starts_with("OpenCL 2") { " -cl-std=CL2.0" } else { " -cl-std=CL3.0" };
        }
        if device.single_fp_config()? & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT != 0 {
            options += " -cl-fp32-correctly-rounded-divide-sqrt";
        }
        let threads = device.max_work_group_size()?.min(device.max_work_item_sizes()?[0]);
        let target = Target {
            units: device.max_compute_units()? as usize,
            threads: 1 << threads.clamp(1, 256).ilog2(),
            subgroup,
            // Some drivers keep a little for themselves.
            shared_bytes: (device.local_mem_size()? as usize).saturating_sub(256).min(48 << 10),
            emulates_shared: device.local_mem_type()? != CL_LOCAL,
            buffer_bytes: device.max_mem_alloc_size()? as usize,
            // Half of the room for parameters is left for sizes.
            operands: device.max_parameter_size()? / 16,
            capability: None,
            has_f64: has("cl_khr_fp64"),
            has_i64: device.profile()? == "FULL_PROFILE" || has("cles_khr_int64"),
        };
        let identity = format!("{}, {version}, driver {}", device.name()?, device.driver_version()?);
        let is_out_of_order = queue.properties()? & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE != 0;
        Ok(Self { context, queue, is_out_of_order, target, identity, shuffles, options })
    }

    /// # Safety
    ///
    /// `queue` must be a `cl_command_queue`.
    pub unsafe fn on_queue(queue: *mut c_void) -> Result<Self> {
        ensure!(!queue.is_null(), Input, "the OpenCL queue is null");
        // SAFETY: each object is retained once, and its wrapper releases it once.
        let open = || unsafe {
            command_queue::retain_command_queue(queue)?;
            let queue = CommandQueue::new(queue, 1);
            let (context, device) = (queue.context()?, queue.device()?);
            cl3::context::retain_context(context)?;
            Self::new(Arc::new(Context::new(context, &[device])), queue)
        };
        open().map_err(failed)
    }

    /// A caller's buffer, and its size.
    ///
    /// # Safety
    ///
    /// `buffer` must be a `cl_mem`.
    pub unsafe fn adopt(&self, buffer: *mut c_void) -> Result<(Place, usize)> {
        ensure!(!buffer.is_null(), Input, "the buffer is null");
        // SAFETY: the wrapper releases it once.
        let buffer = unsafe { memory::retain_mem_object(buffer) }.map(|()| Buffer::new(buffer)).map_err(failed)?;
        let is_own = buffer.context().map_err(failed)? == self.context.get();
        ensure!(is_own, Input, "the buffer belongs to another context than the queue");
        let is_aligned = buffer.host_ptr().map_err(failed)? % 16 == 0;
        ensure!(is_aligned, Input, "the host memory behind the buffer is not aligned to 16 bytes");
        let size = buffer.size().map_err(failed)?;
        Ok((resource(buffer).into(), size))
    }

    fn function(&self, program: &Program) -> Result<Resource> {
        Ok(resource(Function::new(opencl3::kernel::Kernel::create(program, Kernel::NAME).map_err(failed)?)))
    }

    /// Keeps what is enqueued next from starting before the rest has ended.
    fn keep_order(&self) -> Result<()> {
        if self.is_out_of_order {
            // SAFETY: there is no event to wait for.
            unsafe { self.queue.enqueue_barrier_with_wait_list(&[]) }.map_err(failed)?;
        }
        Ok(())
    }
}

impl Device for OpenCl {
    fn target(&self) -> &Target {
        &self.target
    }

    fn identity(&self) -> &str {
        &self.identity
    }

    fn print(&self, kernel: &Kernel) -> String {
        crate::print::opencl::print(kernel, self.shuffles)
    }

    fn compile(&self, source: &str, _: &Kernel) -> Result<(Resource, Vec<u8>)> {
        let program = Program::create_and_build_from_source(&self.context, source, &self.options);
        let program = program.map_err(|log| error!(Backend, "OpenCL cannot compile a kernel: {log}"))?;
        // A caller's context may have other devices, for which nothing was built.
        let binary = program.get_binaries().map_err(failed)?.into_iter().find(|binary| !binary.is_empty());
        Ok((self.function(&program)?, binary.unwrap_or_default()))
    }

    fn load(&self, binary: &[u8], _: &str, _: &Kernel) -> Result<Resource> {
        self.function(&Program::create_and_build_from_binary(&self.context, &[binary], &self.options).map_err(failed)?)
    }

    fn most_threads(&self, function: &Resource) -> usize {
        own::<Function>(function).lock().get_work_group_size(self.context.default_device()).unwrap_or(usize::MAX)
    }

    fn allocate(&self, bytes: usize) -> Result<Resource> {
        // SAFETY: no host memory is involved.
        unsafe { Buffer::create(&self.context, CL_MEM_READ_WRITE, bytes, ptr::null_mut()) }
            .map(resource)
            .map_err(failed)
    }

    fn write(&self, to: &Place, bytes: &[u8]) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        let (queue, buffer, from) = (self.queue.get(), own::<Buffer>(&to.buffer).get(), bytes.as_ptr().cast());
        // SAFETY: the call blocks until it has read `bytes`, and the driver checks the buffer's bounds.
        unsafe { command_queue::enqueue_write_buffer(queue, buffer, CL_BLOCKING, 0, bytes.len(), from, 0, ptr::null()) }
            .map(|event| drop(Event::new(event)))
            .map_err(failed)
    }

    fn read(&self, from: &Place, bytes: &mut [u8]) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        // SAFETY: the call blocks until it has written `bytes`, and the driver checks the buffer's bounds.
        unsafe { self.queue.enqueue_read_buffer(own::<Buffer>(&from.buffer), CL_BLOCKING, 0, bytes, &[]) }
            .map(drop)
            .map_err(failed)
    }

    fn finish(&self) -> Result<()> {
        self.queue.finish().map_err(failed)
    }

    fn sequence(self: Arc<Self>, launches: Vec<Launch>) -> Result<Box<dyn Sequence>> {
        Ok(Box::new(sequence::Launches::new(self, launches)?))
    }
}
