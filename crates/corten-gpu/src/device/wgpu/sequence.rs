//! Records launches as one compute pass.

use std::sync::Arc;
use std::time::Instant;

use corten_ir::Result;
use wgpu::util::{BufferInitDescriptor, DeviceExt};
use wgpu::{Buffer, BufferUsages, CommandEncoder, Features};

use super::{Function, Wgpu, buffer, checked};
use crate::device::{Argument, Device, Fault, Launch, Place, Resource, Sequence, own};

struct Dispatch {
    launch: Launch,
    /// Its part of the sequence's buffer of sizes.
    sizes: std::ops::Range<u64>,
    /// The buffers of the latest run with their bindings, and the group that holds them.
    bound: Option<(Vec<(u32, Buffer)>, wgpu::BindGroup)>,
}

pub struct Dispatches {
    wgpu: Arc<Wgpu>,
    dispatches: Vec<Dispatch>,
    sizes: Buffer,
    fault: Option<Resource>,
    /// The most blocks in a row.
    widest: u32,
}

impl Dispatches {
    pub(super) fn new(wgpu: Arc<Wgpu>, launches: Vec<Launch>) -> Result<Self> {
        let (mut words, mut dispatches) = (Vec::new(), Vec::new());
        let alignment = (wgpu.device.limits().min_uniform_buffer_offset_alignment as usize / 4).max(4);
        let fault = launches.iter().any(Launch::can_fault).then(|| wgpu.allocate(16)).transpose()?;
        for launch in launches {
            let size = |argument: &Argument| if let Argument::Size(size) = argument { *size } else { 0 };
            let start = words.len();
            words.extend([launch.blocks as u32].into_iter().chain(launch.arguments.iter().map(size)));
            words.resize(words.len().next_multiple_of(alignment), 0);
            dispatches.push(Dispatch { launch, sizes: 4 * start as u64..4 * words.len() as u64, bound: None });
        }
        let contents =
            BufferInitDescriptor { label: None, contents: bytemuck::cast_slice(&words), usage: BufferUsages::UNIFORM };
        let sizes = checked(&wgpu.device, || wgpu.device.create_buffer_init(&contents))?;
        let widest = wgpu.device.limits().max_compute_workgroups_per_dimension;
        Ok(Self { wgpu, dispatches, sizes, fault, widest })
    }

    fn bind(&mut self, ports: &[Place]) -> Result<()> {
        let Self { wgpu, dispatches, sizes, fault, .. } = self;
        let device = &wgpu.device;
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
    fn run(&mut self, ports: &[Place], _: bool) -> Result<Option<Fault>> {
        self.bind(ports)?;
        let (mut words, fault) = ([0; 4], self.fault.as_ref().map(own::<Buffer>));
        self.wgpu.submit(|encoder| {
            fault.into_iter().for_each(|fault| encoder.clear_buffer(fault, 0, None));
            self.record(encoder, &self.dispatches, None);
        })?;
        fault.map_or(Ok(()), |fault| self.wgpu.download(fault, bytemuck::bytes_of_mut(&mut words)))?;
        Ok(Fault::read(words))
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
