//! OpenCL 1.2 and later, through the loader that the system has.

use std::ptr;
use std::sync::Arc;

use corten_ir::{Error, Result, error};
use opencl3::command_queue::{CL_QUEUE_PROFILING_ENABLE, CommandQueue};
use opencl3::context::Context;
use opencl3::device::{CL_DEVICE_TYPE_ALL, CL_DEVICE_TYPE_GPU};
use opencl3::error_codes::{CL_INVALID_BUFFER_SIZE, CL_MEM_OBJECT_ALLOCATION_FAILURE, CL_OUT_OF_HOST_MEMORY, ClError};
use opencl3::event::Event;
use opencl3::memory::{Buffer, CL_MEM_READ_WRITE, ClMem};
use opencl3::program::Program;
use opencl3::types::CL_BLOCKING;
use parking_lot::Mutex;

use super::{Argument, Device, Launch, Place, Resource, Sequence, own};
use crate::lang::Kernel;
use crate::target::Target;

/// The arguments of a kernel are part of its state, so launches take turns.
type Function = Mutex<opencl3::kernel::Kernel>;

fn failed(cause: ClError) -> Error {
    match cause.0 {
        CL_INVALID_BUFFER_SIZE | CL_MEM_OBJECT_ALLOCATION_FAILURE | CL_OUT_OF_HOST_MEMORY => {
            error!(Memory, "the OpenCL device is out of memory ({cause})")
        }
        _ => error!(Backend, "OpenCL failed with {cause}"),
    }
}

/// The devices of all platforms, GPUs first.
fn devices() -> Vec<opencl3::device::Device> {
    // Some drivers are not ready for threads until their devices have been listed once.
    static LISTING: Mutex<()> = Mutex::new(());
    let _alone = LISTING.lock();
    let platforms = opencl3::platform::get_platforms().unwrap_or_default();
    let ids = platforms.iter().flat_map(|platform| platform.get_devices(CL_DEVICE_TYPE_ALL).unwrap_or_default());
    let mut devices: Vec<_> = ids.map(opencl3::device::Device::new).collect();
    devices.sort_by_key(|device| !device.dev_type().is_ok_and(|kind| kind & CL_DEVICE_TYPE_GPU != 0));
    devices
}

pub fn count() -> usize {
    devices().len()
}

pub struct OpenCl {
    context: Context,
    queue: Arc<CommandQueue>,
    target: Target,
    identity: String,
}

impl OpenCl {
    pub fn open(number: usize) -> Result<Self> {
        let devices = devices();
        let device = devices.get(number).ok_or_else(|| match devices.len() {
            0 => error!(Backend, "no OpenCL driver with a device was found"),
            count => error!(Backend, "OpenCL has only {count} device(s)"),
        })?;
        let open = || {
            let context = Context::from_device(device)?;
            let target = Target {
                units: device.max_compute_units()? as usize,
                // Kernels that use many registers get fewer threads than the device's maximum.
                threads: 1 << device.max_work_group_size()?.clamp(1, 256).ilog2(),
                shared_bytes: (device.local_mem_size()? as usize).min(47 << 10),
                capability: None,
                has_f64: device.extensions()?.contains("cl_khr_fp64"),
            };
            let identity = format!("{}, {}, driver {}", device.name()?, device.version()?, device.driver_version()?);
            let queue = Arc::new(CommandQueue::create_default(&context, CL_QUEUE_PROFILING_ENABLE)?);
            Ok(Self { context, queue, target, identity })
        };
        open().map_err(failed)
    }

    fn buffer(&self, bytes: usize) -> Result<Buffer<u8>> {
        // SAFETY: no host memory is involved.
        unsafe { Buffer::create(&self.context, CL_MEM_READ_WRITE, bytes, ptr::null_mut()) }.map_err(failed)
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
        crate::print::opencl::print(kernel)
    }

    fn assemble(&self, source: &str) -> Result<Vec<u8>> {
        let program = Program::create_and_build_from_source(&self.context, source, "-w");
        let program = program.map_err(|log| error!(Backend, "OpenCL cannot compile a kernel: {log}"))?;
        Ok(program.get_binaries().map_err(failed)?.pop().unwrap_or_default())
    }

    fn load(&self, binary: &[u8], _: &Kernel) -> Result<Resource> {
        let program = Program::create_and_build_from_binary(&self.context, &[binary], "").map_err(failed)?;
        Ok(Arc::new(Function::new(opencl3::kernel::Kernel::create(&program, Kernel::NAME).map_err(failed)?)))
    }

    fn allocate(&self, bytes: usize) -> Result<Resource> {
        Ok(Arc::new(Mutex::new(self.buffer(bytes)?)))
    }

    fn write(&self, to: &Place, bytes: &[u8]) -> Result<()> {
        let mut buffer = own::<Mutex<Buffer<u8>>>(&to.buffer).lock();
        if !bytes.is_empty() {
            // SAFETY: the call blocks until it has read `bytes`, and the driver checks the buffer's bounds.
            unsafe { self.queue.enqueue_write_buffer(&mut buffer, CL_BLOCKING, to.offset, bytes, &[]) }
                .map_err(failed)?;
        }
        Ok(())
    }

    fn read(&self, from: &Place, bytes: &mut [u8]) -> Result<()> {
        let buffer = own::<Mutex<Buffer<u8>>>(&from.buffer).lock();
        if !bytes.is_empty() {
            // SAFETY: the call blocks until it has written `bytes`, and the driver checks the buffer's bounds.
            unsafe { self.queue.enqueue_read_buffer(&buffer, CL_BLOCKING, from.offset, bytes, &[]) }.map_err(failed)?;
        }
        Ok(())
    }

    fn sequence(&self, launches: Vec<Launch>) -> Result<Box<dyn Sequence>> {
        Ok(Box::new(Launches { queue: self.queue.clone(), launches, fault: self.buffer(16)? }))
    }
}

struct Launches {
    queue: Arc<CommandQueue>,
    launches: Vec<Launch>,
    fault: Buffer<u8>,
}

impl Launches {
    fn enqueue(&self, launch: &Launch, ports: &[Place]) -> Result<Event, ClError> {
        let (kernel, mut numbers) = (own::<Function>(&launch.function).lock(), 0..);
        let mut next = || numbers.next().unwrap_or_default();
        // SAFETY: the arguments are those for which the kernel was printed, and it stays within their sizes.
        unsafe {
            for argument in &launch.arguments {
                let (buffer, offset) = match argument {
                    Argument::Size(size) => {
                        kernel.set_arg(next(), size)?;
                        continue;
                    }
                    Argument::Fault => (self.fault.get(), 0),
                    Argument::Memory(location) | Argument::TensorMap(location, _) => {
                        let place = location.resolve(ports);
                        (own::<Mutex<Buffer<u8>>>(&place.buffer).lock().get(), place.offset as u64)
                    }
                };
                kernel.set_arg(next(), &buffer)?;
                kernel.set_arg(next(), &offset)?;
            }
            let all = launch.blocks * launch.threads;
            self.queue.enqueue_nd_range_kernel(kernel.get(), 1, ptr::null(), &all, &launch.threads, &[])
        }
    }
}

impl Sequence for Launches {
    fn run(&mut self, ports: &[Place], _: bool) -> Result<[u32; 4]> {
        let mut fault = [0; 4];
        let mut run = || {
            // SAFETY: the pattern is copied before the call returns.
            unsafe { self.queue.enqueue_fill_buffer(&mut self.fault, &[0], 0, 16, &[]) }?;
            self.launches.iter().try_for_each(|launch| self.enqueue(launch, ports).map(drop))?;
            // SAFETY: the call blocks until it has written the words.
            unsafe {
                self.queue.enqueue_read_buffer(&self.fault, CL_BLOCKING, 0, bytemuck::bytes_of_mut(&mut fault), &[])
            }
        };
        run().map_err(failed)?;
        Ok(fault)
    }

    fn time(&mut self, ports: &[Place]) -> Result<Vec<f64>> {
        let time = || {
            let events: Vec<Event> =
                self.launches.iter().map(|launch| self.enqueue(launch, ports)).collect::<Result<_, _>>()?;
            self.queue.finish()?;
            let seconds =
                |event: &Event| Ok((event.profiling_command_end()? - event.profiling_command_start()?) as f64 * 1e-9);
            events.iter().map(seconds).collect::<Result<_, ClError>>()
        };
        time().map_err(failed)
    }
}
