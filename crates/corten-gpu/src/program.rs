//! A lowered graph: binds its steps to the sizes of a call, and runs them.

use std::ops::RangeInclusive;
use std::sync::Arc;

use corten_compile::{Block, MemoryMap, Program, Stopwatch, Work};
use corten_ir::{DType, Dim, ErrorKind, Result, Sampling, Tensor, bail, evaluate_shape};
use parking_lot::Mutex;

use crate::Gpu;
use crate::device::{Device, Fault, Launch, Lease, Local, Location, Place, Pool, Resource, Sequence};
use crate::kernels::kept;
use crate::limits::Shapes;
use crate::scratch::Scratch;
use crate::step::{Slot, Step};
use crate::tuner::Tuner;

const BINDINGS_KEPT: usize = 16;
/// Smaller weights take no time to fetch, and larger ones would push each other out of the cache.
const WORTH_PREFETCHING: RangeInclusive<usize> = 96 << 10..=10 << 20;

pub struct Steps {
    device: Arc<dyn Device>,
    pool: Arc<Pool>,
    tuner: Arc<Tuner>,
    slots: Vec<Slot>,
    steps: Vec<Step>,
    outputs: Vec<(DType, Vec<Dim>)>,
    shapes: Shapes,
    bound: Mutex<Bound>,
}

/// The symbols of a call, and the launches for it.
type Binding = (Vec<i64>, Local<Box<dyn Sequence>>);

/// The steps as they were bound for recent calls, latest first, and the scratch buffers that those share.
#[derive(Default)]
struct Bound {
    sequences: Vec<Binding>,
    buffers: Vec<(Resource, usize)>,
}

impl Steps {
    pub fn new(gpu: &Gpu, slots: Vec<Slot>, steps: Vec<Step>, outputs: Vec<(DType, Vec<Dim>)>, shapes: Shapes) -> Self {
        let (device, pool, tuner) = (gpu.device.clone(), gpu.pool.clone(), gpu.tuner.clone());
        Self { device, pool, tuner, slots, steps, outputs, shapes, bound: Mutex::default() }
    }

    /// Whether every kernel has compiled.
    pub fn is_loaded(&self) -> bool {
        self.steps.iter().flat_map(|step| &step.variants).all(|variant| variant.kernel.get().is_some())
    }

    /// Starts the steps, which check no indices, on memory that is on the device.
    pub fn enqueue(&self, symbols: &[i64], ports: &[Place]) -> Result<()> {
        self.with_sequence(symbols, |sequence| sequence.run(ports, true).map(drop))
    }

    fn sequence<'a>(&self, bound: &'a mut Bound, symbols: &[i64]) -> Result<&'a mut dyn Sequence> {
        match bound.sequences.iter().position(|(known, _)| known == symbols) {
            Some(position) => bound.sequences[..=position].rotate_right(1),
            None => {
                let sequence = self.bind(bound, symbols)?;
                bound.sequences.truncate(BINDINGS_KEPT - 1);
                bound.sequences.insert(0, (symbols.to_vec(), Local::new(sequence)));
            }
        }
        Ok(&mut **bound.sequences[0].1)
    }

    /// The block of each temporary slot, and where the blocks lie.
    fn plan_memory(&self, symbols: &[i64]) -> Result<(Vec<Option<usize>>, Scratch)> {
        let (mut blocks, mut numbers) = (Vec::<Block>::new(), vec![None; self.slots.len()]);
        for (time, step) in self.steps.iter().enumerate() {
            for &slot in &step.operands {
                let Slot::Temporary(bytes) = &self.slots[slot] else { continue };
                let number = *numbers[slot].get_or_insert_with(|| {
                    blocks.push(Block { bytes: bytes.evaluate(symbols) as usize, first: time, last: time });
                    blocks.len() - 1
                });
                blocks[number].last = time;
            }
        }
        Ok((numbers, Scratch::plan(blocks, self.device.target())?))
    }

    fn bind(&self, bound: &mut Bound, symbols: &[i64]) -> Result<Box<dyn Sequence>> {
        self.shapes.check(symbols)?;
        self.steps.iter().try_for_each(|step| step.check(symbols))?;
        let (blocks, Scratch { buffers, places, .. }) = self.plan_memory(symbols)?;
        let has_room =
            |(number, bytes): (usize, &usize)| bound.buffers.get(number).is_some_and(|(_, size)| size >= bytes);
        if !buffers.iter().enumerate().all(has_room) {
            let outgrown: Vec<usize> = std::mem::take(bound).buffers.into_iter().map(|(_, size)| size).collect();
            // Sizes that grow once tend to grow again.
            let roomy = |(number, &bytes): (usize, &usize)| match outgrown.get(number) {
                None => bytes,
                Some(&old) if old >= bytes => old,
                Some(_) => (bytes + bytes / 8).min(self.device.target().buffer_bytes).max(bytes),
            };
            let allocate = |bytes: usize| Ok((self.pool.allocate(bytes)?, bytes));
            bound.buffers = buffers.iter().enumerate().map(roomy).map(allocate).collect::<Result<_>>()?;
        }
        let locate = |(slot, block): (&Slot, Option<usize>)| {
            Ok(match slot {
                Slot::Port(number) => Location::Port(*number),
                Slot::Temporary(_) => {
                    let (buffer, offset) = places[block.expect("a temporary tensor has a step that writes it")];
                    Location::Fixed(Place { buffer: bound.buffers[buffer].0.clone(), offset })
                }
                Slot::Weights(weights) => Location::Fixed(kept(weights).0.clone().into()),
                Slot::Taps(sampling, sizes) => {
                    Location::Fixed(self.upload_taps(sampling, &evaluate_shape(sizes, symbols))?)
                }
            })
        };
        let locations: Vec<Location> = self.slots.iter().zip(blocks).map(locate).collect::<Result<_>>()?;
        let (mut launches, mut first_check) = (Vec::new(), 1);
        for step in &self.steps {
            launches.push(step.launch(&locations, symbols, first_check));
            first_check += step.checks.len();
        }
        self.announce_weights(&mut launches);
        self.device.clone().sequence(launches)
    }

    /// Has each step that reads large weights fetch those of the next such step, so that memory is never idle.
    fn announce_weights(&self, launches: &mut [Launch]) {
        let weights =
            |&slot: &usize| if let Slot::Weights(weights) = &self.slots[slot] { Some(kept(weights)) } else { None };
        let mut previous = 0;
        for (number, step) in self.steps.iter().enumerate().skip(1) {
            let largest = step.operands.iter().filter_map(weights).max_by_key(|(_, bytes)| bytes);
            if let Some((buffer, bytes)) = largest.filter(|(_, bytes)| WORTH_PREFETCHING.contains(bytes)) {
                launches[previous].upcoming = Some((buffer.clone().into(), *bytes));
                previous = number;
            }
        }
    }

    fn upload_taps(&self, sampling: &Sampling, sizes: &[usize]) -> Result<Place> {
        let taps = sampling.taps(sizes[0], sizes[1])?;
        let entry = |(&source, &weight): (&usize, &f64)| [source as u32, (weight as f32).to_bits()];
        let table: Vec<[u32; 2]> = taps.sources.iter().zip(&taps.weights).map(entry).collect();
        self.pool.upload(bytemuck::cast_slice(&table)).map(Place::from)
    }

    /// Where an input lies on the device, and what holds it there if it had to be copied.
    fn admit(&self, input: &Tensor) -> Result<(Place, Option<Lease>)> {
        if let Some(resident) = self.device.find(input, &self.pool)? {
            return Ok(resident);
        }
        input.memory().fetch()?;
        let lease = self.pool.lease(input.bytes().len())?;
        self.device.write(&lease.place(), input.bytes())?;
        Ok((lease.place(), Some(lease)))
    }

    /// Does `work` on the steps as they are bound to these sizes.
    fn with_sequence<T>(&self, symbols: &[i64], work: impl FnOnce(&mut dyn Sequence) -> Result<T>) -> Result<T> {
        let mut bound = self.pool.device().map(|_| self.bound.lock())?;
        let done = self.sequence(&mut bound, symbols).and_then(work);
        // Some drivers allocate only when a buffer is first used. The host may need the memory, too.
        if done.as_ref().is_err_and(|error| matches!(error.kind(), ErrorKind::Memory | ErrorKind::Backend)) {
            *bound = Bound::default();
            self.pool.clear();
        }
        done
    }

    fn execute(&self, symbols: &[i64], inputs: &[Tensor], watch: Option<&mut dyn Stopwatch>) -> Result<Vec<Tensor>> {
        let shapes: Vec<Vec<usize>> = self.outputs.iter().map(|(_, shape)| evaluate_shape(shape, symbols)).collect();
        let types = || self.outputs.iter().map(|&(dtype, _)| dtype).zip(&shapes);
        let stays_on_device = inputs.iter().any(|input| input.cuda_address().is_some());
        let results = self.with_sequence(symbols, |sequence| {
            let (mut ports, _copies): (Vec<Place>, Vec<Option<Lease>>) =
                inputs.iter().map(|input| self.admit(input)).collect::<Result<_>>()?;
            let results = types().map(|(dtype, shape)| self.pool.lease(Tensor::byte_len(dtype, shape)?));
            let results: Vec<Lease> = results.collect::<Result<_>>()?;
            ports.extend(results.iter().map(Lease::place));
            if let Some(Fault { check, size, index }) = sequence.run(&ports, stays_on_device)? {
                let operator = self.steps.iter().flat_map(|step| &step.checks).nth(check - 1);
                bail!(
                    Input,
                    "{}: index {index} is outside an axis of size {size}",
                    operator.map_or("the model", |name| name)
                );
            }
            if self.tuner.is_searching() {
                let choices = self.steps.iter().map(|step| step.variant(symbols).choice);
                self.tuner.observe(choices.zip(sequence.time(&ports)?));
            }
            if let Some(watch) = watch {
                // The rest of the run itself is part of the call's time.
                self.device.finish()?;
                watch.on_device(&mut || sequence.time(&ports))?;
            }
            Ok(results)
        })?;
        let deliver = |(lease, (dtype, shape)): (Lease, (DType, &Vec<usize>))| match if stays_on_device {
            self.device.lend(lease)
        } else {
            Err(lease)
        } {
            Ok(memory) => Tensor::from_memory(dtype, shape, memory, 0),
            Err(lease) => Tensor::filled(dtype, shape, |bytes| self.device.read(&lease.place(), bytes)),
        };
        results.into_iter().zip(types()).map(deliver).collect()
    }
}

impl Program for Steps {
    fn run(&self, symbols: &[i64], inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.execute(symbols, inputs, None)
    }

    fn run_timed(&self, symbols: &[i64], inputs: &[Tensor], watch: &mut dyn Stopwatch) -> Result<Vec<Tensor>> {
        self.execute(symbols, inputs, Some(watch))
    }

    fn work(&self) -> Vec<&Work> {
        self.steps.iter().map(|step| &step.work).collect()
    }

    fn memory(&self, symbols: &[i64]) -> Result<Option<MemoryMap>> {
        self.plan_memory(symbols).map(|(_, scratch)| Some(scratch.map))
    }

    fn steps(&self) -> Vec<String> {
        self.steps.iter().map(|step| step.description.clone()).collect()
    }
}
