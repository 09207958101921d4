//! Vulkan, Metal and DirectX 12, through wgpu.

mod adapters;
mod sequence;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, mpsc};

use corten_ir::{Result, error};
use parking_lot::Mutex;
use pollster::block_on;
use wgpu::{Buffer, BufferUsages, CommandEncoder, DeviceType, ErrorFilter, Features};

pub use self::adapters::count;

use super::{Device, Launch, Place, Resource, Sequence, own, resource};
use crate::lang::Kernel;
use crate::target::Target;

/// Transfers pass through this much memory at a time.
const STAGING_BYTES: usize = 16 << 20;

/// Opening a device is slow, and drivers allow few, so all models share one for each adapter, until it is lost.
pub fn open(number: usize) -> Result<Arc<dyn Device>> {
    static OPENED: Mutex<BTreeMap<usize, Arc<Wgpu>>> = Mutex::new(BTreeMap::new());
    let (adapter, mut opened) = (adapters::adapter(number)?, OPENED.lock());
    let working = opened.get(&number).filter(|wgpu| wgpu.ensure_working().is_ok());
    let wgpu = working.cloned().map_or_else(|| Wgpu::open(adapter).map(Arc::new), Ok)?;
    opened.insert(number, wgpu.clone());
    Ok(wgpu)
}

struct Wgpu {
    device: wgpu::Device,
    queue: wgpu::Queue,
    target: Target,
    identity: String,
    /// Results come through this.
    staging: Mutex<Buffer>,
    /// The bytes that wait in wgpu's own staging memory for the next submission.
    unsent: AtomicUsize,
    /// Why the device was lost. From then on, wgpu reports no other error.
    loss: Arc<OnceLock<String>>,
}

struct Function {
    pipeline: wgpu::ComputePipeline,
    layout: wgpu::BindGroupLayout,
}

fn buffer(device: &wgpu::Device, bytes: usize, usage: BufferUsages) -> Buffer {
    // An array of vectors must hold its last element whole.
    let size = bytes.next_multiple_of(16) as u64;
    device.create_buffer(&wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false })
}

/// Does `work`, and reports what wgpu found wrong on this thread meanwhile.
fn checked<T>(device: &wgpu::Device, work: impl FnOnce() -> T) -> Result<T> {
    let filters = [ErrorFilter::Validation, ErrorFilter::Internal, ErrorFilter::OutOfMemory];
    let scopes = filters.map(|filter| device.push_error_scope(filter));
    let result = work();
    let errors: Vec<wgpu::Error> = scopes.into_iter().rev().filter_map(|scope| block_on(scope.pop())).collect();
    match errors.first() {
        None => Ok(result),
        Some(wgpu::Error::OutOfMemory { .. }) => Err(error!(Memory, "the GPU is out of memory")),
        Some(cause) => Err(failed(cause)),
    }
}

fn failed(cause: impl std::fmt::Display) -> corten_ir::Error {
    error!(Backend, "wgpu failed: {cause}")
}

impl Wgpu {
    fn open(adapter: &wgpu::Adapter) -> Result<Self> {
        let useful = Features::SHADER_INT64
            | Features::SHADER_F64
            | Features::SUBGROUP
            | Features::PIPELINE_CACHE
            | Features::TIMESTAMP_QUERY;
        let (info, limits, features) = (adapter.get_info(), adapter.limits(), adapter.features() & useful);
        let threads = limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x);
        let target = Target {
            // No interface tells, so these are typical.
            units: match info.device_type {
                DeviceType::DiscreteGpu => 96,
                DeviceType::Cpu => crate::kernels::cores(),
                _ => 16,
            },
            threads: 1 << threads.clamp(1, 256).ilog2(),
            subgroup: if features.contains(Features::SUBGROUP) { info.subgroup_min_size as usize } else { 1 },
            shared_bytes: limits.max_compute_workgroup_storage_size as usize,
            emulates_shared: info.name.contains("Mali"),
            buffer_bytes: limits.max_buffer_size.min(limits.max_storage_buffer_binding_size) as usize / 16 * 16,
            operands: limits.max_storage_buffers_per_shader_stage as usize,
            capability: None,
            // Doubles reach memory as integers.
            has_f64: features.contains(Features::SHADER_F64 | Features::SHADER_INT64),
            has_i64: features.contains(Features::SHADER_INT64),
        };
        let wanted =
            wgpu::DeviceDescriptor { required_features: features, required_limits: limits, ..Default::default() };
        let (device, queue) = block_on(adapter.request_device(&wanted)).map_err(failed)?;
        // Mesa registers its exit handler only now.
        super::fork::skip_exit_handlers_in_children();
        let staging =
            checked(&device, || buffer(&device, STAGING_BYTES, BufferUsages::MAP_READ | BufferUsages::COPY_DST))?;
        let identity = format!("{}, {}, driver {} {}", info.name, info.backend, info.driver, info.driver_info);
        let loss = Arc::new(OnceLock::new());
        let note = loss.clone();
        device.set_device_lost_callback(move |_, cause| drop(note.set(cause)));
        Ok(Self { device, queue, target, identity, staging: Mutex::new(staging), unsent: AtomicUsize::new(0), loss })
    }

    fn ensure_working(&self) -> Result<()> {
        self.loss.get().map_or(Ok(()), |cause| Err(error!(Backend, "the GPU was lost ({cause}): load the model again")))
    }

    /// wgpu panics if the device is lost meanwhile.
    fn poll(&self, how: wgpu::PollType) -> Result<()> {
        let polled = catch_unwind(AssertUnwindSafe(|| self.device.poll(how)));
        self.ensure_working()?;
        polled.map_err(|_| failed("the driver stopped answering"))?.map(drop).map_err(failed)
    }

    fn submit(&self, record: impl FnOnce(&mut CommandEncoder)) -> Result<()> {
        self.ensure_working()?;
        self.unsent.store(0, Ordering::Relaxed);
        checked(&self.device, || {
            let mut encoder = self.device.create_command_encoder(&Default::default());
            record(&mut encoder);
            self.queue.submit([encoder.finish()]);
        })
    }

    fn download(&self, from: &Buffer, bytes: &mut [u8]) -> Result<()> {
        let staging = self.staging.lock();
        for (chunk, start) in bytes.chunks_mut(STAGING_BYTES).zip((0..).step_by(STAGING_BYTES)) {
            let (size, (sender, receiver)) = (chunk.len().next_multiple_of(4) as u64, mpsc::channel());
            self.submit(|encoder| encoder.copy_buffer_to_buffer(from, start, &staging, 0, size))?;
            checked(&self.device, || {
                staging.map_async(wgpu::MapMode::Read, ..size, move |done| drop(sender.send(done)))
            })?;
            self.finish()?;
            receiver.recv().map_err(failed)?.map_err(failed)?;
            let copied = staging.get_mapped_range(..size).map(|mapped| chunk.copy_from_slice(&mapped[..chunk.len()]));
            staging.unmap();
            copied.map_err(failed)?;
        }
        Ok(())
    }

    /// Only Vulkan has a cache of the application's. Metal and DirectX keep their own.
    fn build(&self, source: &str, kernel: &Kernel, data: Option<&[u8]>) -> Result<(Resource, Vec<u8>)> {
        let entry = |binding: usize, ty| wgpu::BindGroupLayoutEntry {
            binding: binding as u32,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
            count: None,
        };
        let memories = kernel.parameters.iter().enumerate().filter(|(_, kind)| !kind.is_word());
        let memories =
            memories.map(|(at, _)| entry(at + 1, wgpu::BufferBindingType::Storage { read_only: !kernel.writes(at) }));
        let entries: Vec<_> = memories.chain([entry(0, wgpu::BufferBindingType::Uniform)]).collect();
        let (device, mut complaints) = (&self.device, String::new());
        let built = checked(device, || {
            let text = wgpu::ShaderModuleDescriptor { label: None, source: wgpu::ShaderSource::Wgsl(source.into()) };
            // SAFETY: a kernel stays within its operands, divides by no zero and ends its loops.
            let module = unsafe { device.create_shader_module_trusted(text, wgpu::ShaderRuntimeChecks::unchecked()) };
            complaints.extend(block_on(module.get_compilation_info()).messages.into_iter().map(|one| one.message));
            let saved = wgpu::PipelineCacheDescriptor { label: None, data, fallback: true };
            let has_cache = device.features().contains(Features::PIPELINE_CACHE);
            // SAFETY: the data is what a cache gave for this device and driver, and its checksum has been verified.
            let cache = has_cache.then(|| unsafe { device.create_pipeline_cache(&saved) });
            let layout =
                device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries: &entries });
            let layouts = wgpu::PipelineLayoutDescriptor { bind_group_layouts: &[Some(&layout)], ..Default::default() };
            let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: None,
                layout: Some(&device.create_pipeline_layout(&layouts)),
                module: &module,
                entry_point: Some(Kernel::NAME),
                compilation_options: wgpu::PipelineCompilationOptions {
                    constants: &[],
                    zero_initialize_workgroup_memory: false,
                },
                cache: cache.as_ref(),
            });
            let binary = cache.filter(|_| data.is_none()).and_then(|cache| cache.get_data()).unwrap_or_default();
            (resource(Function { pipeline, layout }), binary)
        });
        built.map_err(|error| corten_ir::Error::new(error.kind(), format!("{error}{complaints}")))
    }
}

impl Device for Wgpu {
    fn target(&self) -> &Target {
        &self.target
    }

    fn identity(&self) -> &str {
        &self.identity
    }

    fn print(&self, kernel: &Kernel) -> String {
        crate::print::wgsl::print(kernel)
    }

    fn compile(&self, source: &str, kernel: &Kernel) -> Result<(Resource, Vec<u8>)> {
        self.build(source, kernel, None)
    }

    fn load(&self, binary: &[u8], source: &str, kernel: &Kernel) -> Result<Resource> {
        Ok(self.build(source, kernel, Some(binary))?.0)
    }

    fn allocate(&self, bytes: usize) -> Result<Resource> {
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        checked(&self.device, || resource(buffer(&self.device, bytes, usage)))
    }

    fn write(&self, to: &Place, bytes: &[u8]) -> Result<()> {
        let (to, (words, tail)) = (own::<Buffer>(&to.buffer), bytes.as_chunks::<4>());
        for (chunk, start) in words.as_flattened().chunks(STAGING_BYTES).zip((0..).step_by(STAGING_BYTES)) {
            checked(&self.device, || self.queue.write_buffer(to, start, chunk))?;
            // Until they have been sent, weights are held twice, even those of a model that was dropped.
            if self.unsent.fetch_add(chunk.len(), Ordering::Relaxed) + chunk.len() >= STAGING_BYTES / 8 {
                self.submit(|_| ())?;
                self.poll(wgpu::PollType::Poll)?;
            }
        }
        if !tail.is_empty() {
            let last = [tail, &[0; 4]].concat();
            checked(&self.device, || self.queue.write_buffer(to, 4 * words.len() as u64, &last[..4]))?;
        }
        Ok(())
    }

    fn read(&self, from: &Place, bytes: &mut [u8]) -> Result<()> {
        self.download(own(&from.buffer), bytes)
    }

    fn finish(&self) -> Result<()> {
        self.poll(wgpu::PollType::wait_indefinitely())
    }

    fn sequence(self: Arc<Self>, launches: Vec<Launch>) -> Result<Box<dyn Sequence>> {
        Ok(Box::new(sequence::Dispatches::new(self, launches)?))
    }
}
