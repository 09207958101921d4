//! Enqueues launches one by one.

use std::ptr;
use std::sync::Arc;

use corten_ir::Result;
use opencl3::command_queue::{CL_QUEUE_PROFILING_ENABLE, CommandQueue};
use opencl3::error_codes::ClError;
use opencl3::event::Event;
use opencl3::memory::ClMem;
use opencl3::types::cl_event;

use super::{Buffer, Function, OpenCl, failed};
use crate::device::{Argument, Device, Fault, Launch, Place, Sequence, own};

pub struct Launches {
    device: Arc<OpenCl>,
    launches: Vec<Launch>,
    fault: Option<Place>,
}

impl Launches {
    pub fn new(device: Arc<OpenCl>, launches: Vec<Launch>) -> Result<Self> {
        let fault = launches.iter().any(Launch::can_fault).then(|| device.allocate(16).map(Place::from)).transpose()?;
        fault.iter().try_for_each(|fault| device.write(fault, &[0; 16]))?;
        Ok(Self { device, launches, fault })
    }

    /// An event costs about as much as a short kernel, so there is one only if it is asked for.
    fn enqueue(
        &self,
        queue: &CommandQueue,
        launch: &Launch,
        ports: &[Place],
        event: Option<&mut cl_event>,
    ) -> Result<()> {
        let (kernel, fault) =
            (own::<Function>(&launch.function).lock(), self.fault.as_ref().map(|fault| &fault.buffer));
        for (number, argument) in (0..).zip(&launch.arguments) {
            // SAFETY: the arguments are those for which the kernel was printed, and it stays within their sizes.
            let set = unsafe {
                match (argument, argument.buffer(ports, fault)) {
                    (Argument::Size(size), _) => kernel.set_arg(number, size),
                    (_, buffer) => {
                        kernel.set_arg(number, &buffer.map_or(ptr::null_mut(), |buffer| own::<Buffer>(buffer).get()))
                    }
                }
            };
            set.map_err(failed)?;
        }
        let (all, event) = (launch.blocks * launch.threads, event.map_or(ptr::null_mut(), ptr::from_mut));
        let (queue, kernel, threads) = (queue.get(), kernel.get(), &launch.threads);
        let status = cl3::load_library().as_ref().ok().and_then(|driver| {
            driver.clEnqueueNDRangeKernel(queue, kernel, 1, ptr::null(), &all, threads, 0, ptr::null(), event)
        });
        match status.unwrap_or(cl3::error_codes::DLOPEN_FUNCTION_NOT_AVAILABLE) {
            0 => Ok(()),
            code => Err(failed(code)),
        }
    }
}

impl Sequence for Launches {
    fn run(&mut self, ports: &[Place], _: bool) -> Result<Option<Fault>> {
        let (device, mut words) = (&self.device, [0; 4]);
        for launch in &self.launches {
            device.keep_order()?;
            self.enqueue(&device.queue, launch, ports, None)?;
        }
        device.keep_order()?;
        if let Some(fault) = &self.fault {
            device.read(fault, bytemuck::bytes_of_mut(&mut words))?;
            if words != [0; 4] {
                device.write(fault, &[0; 16])?;
            }
        }
        Ok(Fault::read(words))
    }

    /// In a queue of its own, since one that keeps times is slower.
    fn time(&mut self, ports: &[Place]) -> Result<Vec<f64>> {
        self.device.finish()?;
        let queue = CommandQueue::create_default(&self.device.context, CL_QUEUE_PROFILING_ENABLE).map_err(failed)?;
        let start = |launch: &Launch| {
            let mut event = ptr::null_mut();
            self.enqueue(&queue, launch, ports, Some(&mut event)).map(|()| Event::new(event))
        };
        let events: Result<Vec<Event>> = self.launches.iter().map(start).collect();
        queue.finish().map_err(failed)?;
        let seconds = |event: &Event| {
            Ok(event.profiling_command_end()?.saturating_sub(event.profiling_command_start()?) as f64 * 1e-9)
        };
        events?.iter().map(seconds).collect::<Result<_, ClError>>().map_err(failed)
    }
}
