//! Vulkan, Metal and DirectX 12, through wgpu.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Instant;

use corten_ir::{Result, error};
use parking_lot::Mutex;
use pollster::block_on;
use wgpu::util::{BufferInitDescriptor, DeviceExt};
use wgpu::{Buffer, BufferUsages, CommandEncoder, DeviceType, ErrorFilter, Features};

use super::{Argument, Device, Launch, Place, Process, Resource, Sequence, own};
use crate::lang::{Kernel, Parameter};
use crate::target::Target;

/// Transfers pass through this much memory at a time.
const STAGING_BYTES: usize = 16 << 20;

/// The adapters of all three interfaces, the fastest kinds first.
fn adapters() -> Result<&'static [wgpu::Adapter]> {
    static ADAPTERS: OnceLock<(Process, Vec<wgpu::Adapter>)> = OnceLock::new();
    let (process, adapters) = ADAPTERS.get_or_init(|| {
        let plain = wgpu::InstanceDescriptor::new_without_display_handle();
        let descriptor = wgpu::InstanceDescriptor { flags: wgpu::InstanceFlags::empty(), ..plain }.with_env();
        let mut adapters = block_on(wgpu::Instance::new(descriptor).enumerate_adapters(wgpu::Backends::all()));
        adapters.sort_by_key(|adapter| match adapter.get_info().device_type {
            DeviceType::DiscreteGpu => 0,
            DeviceType::Cpu => 2,
            _ => 1,
        });
        (Process::current(), adapters)
    });
    if !adapters.is_empty() {
        process.ensure_current()?;
    }
    Ok(adapters)
}

pub fn count() -> usize {
    adapters().map_or(0, <[_]>::len)
}

/// Opening a device is slow, and drivers allow few, so all models share one for each adapter.
pub fn open(number: usize) -> Result<Arc<dyn Device>> {
    static OPENED: Mutex<BTreeMap<usize, Wgpu>> = Mutex::new(BTreeMap::new());
    let adapter = super::pick(adapters()?, number, "Vulkan, Metal or DirectX 12")?;
    let mut opened = OPENED.lock();
    let device = opened.get(&number).cloned().map_or_else(|| Wgpu::open(adapter), Ok)?;
    opened.insert(number, device.clone());
    Ok(Arc::new(device))
}

#[derive(Clone)]
struct Wgpu {
    device: wgpu::Device,
    queue: wgpu::Queue,
    target: Target,
    identity: String,
    staging: Arc<Mutex<Buffer>>,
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
        let staging =
            checked(&device, || buffer(&device, STAGING_BYTES, BufferUsages::MAP_READ | BufferUsages::COPY_DST))?;
        let identity = format!("{}, {}, driver {} {}", info.name, info.backend, info.driver, info.driver_info);
        Ok(Self { device, queue, target, identity, staging: Arc::new(Mutex::new(staging)) })
    }

    fn submit(&self, record: impl FnOnce(&mut CommandEncoder)) -> Result<()> {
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
        let memories = kernel.parameters.iter().enumerate().filter(|(_, kind)| !matches!(kind, Parameter::Size(_)));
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
            (Arc::new(Function { pipeline, layout }) as Resource, binary)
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
        checked(&self.device, || Arc::new(buffer(&self.device, bytes, usage)) as Resource)
    }

    fn write(&self, to: &Place, bytes: &[u8]) -> Result<()> {
        let (to, (words, tail)) = (own::<Buffer>(&to.buffer), bytes.as_chunks::<4>());
        for (chunk, start) in words.as_flattened().chunks(STAGING_BYTES).zip((0..).step_by(STAGING_BYTES)) {
            checked(&self.device, || self.queue.write_buffer(to, start, chunk))?;
            // Until they have been sent, all weights would otherwise be held twice.
            if chunk.len() >= STAGING_BYTES / 8 {
                self.submit(|_| ())?;
                self.device.poll(wgpu::PollType::Poll).map_err(failed)?;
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
        self.device.poll(wgpu::PollType::wait_indefinitely()).map(drop).map_err(failed)
    }

    fn sequence(&self, launches: Vec<Launch>) -> Result<Box<dyn Sequence>> {
        let (mut words, mut dispatches) = (Vec::new(), Vec::new());
        let alignment = (self.device.limits().min_uniform_buffer_offset_alignment as usize / 4).max(4);
        let fault = launches.iter().any(Launch::can_fault).then(|| self.allocate(16)).transpose()?;
        for launch in launches {
            let size = |argument: &Argument| if let Argument::Size(size) = argument { *size } else { 0 };
            let start = words.len();
            words.extend([launch.blocks as u32].into_iter().chain(launch.arguments.iter().map(size)));
            words.resize(words.len().next_multiple_of(alignment), 0);
            dispatches.push(Dispatch { launch, sizes: 4 * start as u64..4 * words.len() as u64, bound: None });
        }
        let contents =
            BufferInitDescriptor { label: None, contents: bytemuck::cast_slice(&words), usage: BufferUsages::UNIFORM };
        let sizes = checked(&self.device, || self.device.create_buffer_init(&contents))?;
        let widest = self.device.limits().max_compute_workgroups_per_dimension;
        Ok(Box::new(Dispatches { wgpu: self.clone(), dispatches, sizes, fault, widest }))
    }
}

struct Dispatch {
    launch: Launch,
    /// Its part of the sequence's buffer of sizes.
    sizes: std::ops::Range<u64>,
    /// The buffers of the latest run with their bindings, and the group that holds them.
    bound: Option<(Vec<(u32, Buffer)>, wgpu::BindGroup)>,
}

struct Dispatches {
    wgpu: Wgpu,
    dispatches: Vec<Dispatch>,
    sizes: Buffer,
    fault: Option<Resource>,
    /// The most blocks in a row.
    widest: u32,
}

impl Dispatches {
    fn bind(&mut self, ports: &[Place]) -> Result<()> {
        let Self { wgpu: Wgpu { device, .. }, dispatches, sizes, fault, .. } = self;
        let bind = |Dispatch { launch, sizes: range, bound }: &mut Dispatch| {
            let buffers = (1..).zip(&launch.arguments).filter_map(|(binding, argument)| {
                Some((binding, own::<Buffer>(argument.buffer(ports, fault.as_ref())?)))
            });
            if bound.as_ref().is_some_and(|(known, _)| buffers.clone().eq(known.iter().map(|(at, own)| (*at, own)))) {
                return;
            }
            let sizes = wgpu::BufferBinding {
                buffer: sizes,
                offset: range.start,
                size: (range.end - range.start).try_into().ok(),
            };
            let resources = buffers.clone().map(|(binding, buffer)| (binding, buffer.as_entire_binding()));
            let resources = resources.chain([(0, wgpu::BindingResource::Buffer(sizes))]);
            let entries: Vec<_> =
                resources.map(|(binding, resource)| wgpu::BindGroupEntry { binding, resource }).collect();
            let layout = &own::<Function>(&launch.function).layout;
            let group = device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries: &entries });
            *bound = Some((buffers.map(|(binding, buffer)| (binding, buffer.clone())).collect(), group));
        };
        checked(device, || dispatches.iter_mut().for_each(bind))
    }

    fn record(
        &self,
        encoder: &mut CommandEncoder,
        dispatches: &[Dispatch],
        clock: Option<wgpu::ComputePassTimestampWrites>,
    ) {
        let mut pass =
            encoder.begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes: clock });
        for Dispatch { launch, bound, .. } in dispatches {
            let rows = (launch.blocks as u32).div_ceil(self.widest).max(1);
            pass.set_pipeline(&own::<Function>(&launch.function).pipeline);
            pass.set_bind_group(0, bound.as_ref().map(|(_, group)| group), &[]);
            pass.dispatch_workgroups((launch.blocks as u32).div_ceil(rows), rows, 1);
        }
    }

    /// By the device's clock, in a pass for each.
    fn stamp(&self, dispatches: &[Dispatch]) -> Result<Vec<f64>> {
        let (device, count) = (&self.wgpu.device, 2 * dispatches.len() as u32);
        let usage = BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC;
        let resolved = checked(device, || buffer(device, 8 * count as usize, usage))?;
        self.wgpu.submit(|encoder| {
            let query_set = &device.create_query_set(&wgpu::QuerySetDescriptor {
                label: None,
                ty: wgpu::QueryType::Timestamp,
                count,
            });
            for (dispatch, first) in dispatches.chunks(1).zip((0..).step_by(2)) {
                let (beginning_of_pass_write_index, end_of_pass_write_index) = (Some(first), Some(first + 1));
                let clock = wgpu::ComputePassTimestampWrites {
                    query_set,
                    beginning_of_pass_write_index,
                    end_of_pass_write_index,
                };
                self.record(encoder, dispatch, Some(clock));
            }
            encoder.resolve_query_set(query_set, 0..count, &resolved, 0);
        })?;
        let (mut ticks, tick) =
            (vec![[0u64; 2]; dispatches.len()], f64::from(self.wgpu.queue.get_timestamp_period()) * 1e-9);
        self.wgpu.download(&resolved, bytemuck::cast_slice_mut(&mut ticks))?;
        Ok(ticks.into_iter().map(|[start, end]| end.saturating_sub(start) as f64 * tick).collect())
    }
}

impl Sequence for Dispatches {
    fn run(&mut self, ports: &[Place], _: bool) -> Result<[u32; 4]> {
        self.bind(ports)?;
        let (mut words, fault) = ([0; 4], self.fault.as_ref().map(own::<Buffer>));
        self.wgpu.submit(|encoder| {
            fault.into_iter().for_each(|fault| encoder.clear_buffer(fault, 0, None));
            self.record(encoder, &self.dispatches, None);
        })?;
        fault.map_or(Ok(()), |fault| self.wgpu.download(fault, bytemuck::bytes_of_mut(&mut words)))?;
        Ok(words)
    }

    fn time(&mut self, ports: &[Place]) -> Result<Vec<f64>> {
        self.bind(ports)?;
        if self.wgpu.device.features().contains(Features::TIMESTAMP_QUERY) {
            let parts = self.dispatches.chunks(wgpu::QUERY_SET_MAX_QUERIES as usize / 2);
            return Ok(parts.map(|part| self.stamp(part)).collect::<Result<Vec<_>>>()?.concat());
        }
        let alone = |dispatch: &[Dispatch]| {
            let start = self.wgpu.finish().map(|()| Instant::now())?;
            self.wgpu.submit(|encoder| self.record(encoder, dispatch, None))?;
            self.wgpu.finish().map(|()| start.elapsed().as_secs_f64())
        };
        self.dispatches.chunks(1).map(alone).collect()
    }
}
