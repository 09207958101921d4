//! A lowered graph: binds its steps to the sizes of a call, and runs them.

use std::ops::RangeInclusive;
use std::sync::Arc;

use corten_compile::{Block, MemoryMap, Program, Stopwatch, Work};
use corten_ir::{DType, Dim, Fingerprint, Result, Sampling, Tensor, bail, ensure, evaluate_shape};
use parking_lot::Mutex;

use crate::Gpu;
use crate::device::{Argument, Device, Launch, Lease, Location, Place, Pool, Resource, Sequence};
use crate::kernels::{Loaded, Promise, kept};
use crate::lang::Parameter;
use crate::lang::nvidia::TensorMap;
use crate::scratch::Scratch;
use crate::tuner::{Choice, Tuner};

const BINDINGS_KEPT: usize = 16;
/// Smaller weights take no time to fetch, and larger ones would push each other out of the cache.
const WORTH_PREFETCHING: RangeInclusive<usize> = 96 << 10..=10 << 20;
/// Kernels compute with 32-bit indices, and their tiles may overhang.
pub const MOST_ELEMENTS: i64 = (1 << 31) - (1 << 20);

/// Memory that steps read and write.
pub enum Slot {
    /// The program's inputs, then its outputs.
    Port(usize),
    /// So many bytes of scratch memory.
    Temporary(Dim),
    /// A buffer and its size.
    Weights(Promise<(Resource, usize)>),
    /// The positions and weights by which an axis is resampled from one size to another.
    Taps(Sampling, [Dim; 2]),
}

pub struct Variant {
    /// It serves calls in which the step's decisive size is at most this.
    pub up_to: usize,
    pub choice: Choice,
    pub kernel: Promise<Loaded>,
}

pub struct Step {
    pub description: String,
    pub work: Work,
    /// The slot behind each of the kernel's operands.
    pub operands: Vec<usize>,
    pub decisive_size: Dim,
    pub variants: Vec<Variant>,
}

impl Step {
    /// A step that is no part of a model.
    pub fn new(operands: Vec<usize>, kernel: Promise<Loaded>) -> Self {
        let variant =
            Variant { up_to: usize::MAX, choice: Choice { problem: Fingerprint::of(&()), tiling: 0 }, kernel };
        Self {
            description: String::new(),
            work: Work::default(),
            operands,
            decisive_size: Dim::ZERO,
            variants: vec![variant],
        }
    }

    fn variant(&self, symbols: &[i64]) -> &Variant {
        let size = self.decisive_size.evaluate(symbols) as usize;
        self.variants.iter().find(|variant| size <= variant.up_to).expect("the last variant has no bound")
    }
}

pub struct Steps {
    device: Arc<dyn Device>,
    pool: Arc<Pool>,
    tuner: Arc<Tuner>,
    slots: Vec<Slot>,
    steps: Vec<Step>,
    outputs: Vec<(DType, Vec<Dim>)>,
    /// The number of elements in each tensor that kernels index.
    counts: Vec<Dim>,
    bound: Mutex<Bound>,
}

/// The steps as they were bound for recent calls, latest first, and the scratch buffers that those share.
#[derive(Default)]
struct Bound {
    sequences: Vec<(Vec<i64>, Box<dyn Sequence>)>,
    buffers: Vec<(Resource, usize)>,
}

impl Steps {
    pub fn new(
        gpu: &Gpu,
        slots: Vec<Slot>,
        steps: Vec<Step>,
        outputs: Vec<(DType, Vec<Dim>)>,
        counts: Vec<Dim>,
    ) -> Self {
        let (device, pool, tuner) = (gpu.device.clone(), gpu.pool.clone(), gpu.tuner.clone());
        Self { device, pool, tuner, slots, steps, outputs, counts, bound: Mutex::default() }
    }

    /// Whether every kernel has compiled.
    pub fn is_loaded(&self) -> bool {
        self.steps.iter().flat_map(|step| &step.variants).all(|variant| variant.kernel.get().is_some())
    }

    /// Starts the steps, which cannot fault, on memory that is on the device.
    pub fn enqueue(&self, symbols: &[i64], ports: &[Place]) -> Result<()> {
        self.sequence(&mut self.bound.lock(), symbols)?.run(ports, true).map(drop)
    }

    fn sequence<'a>(&self, bound: &'a mut Bound, symbols: &[i64]) -> Result<&'a mut dyn Sequence> {
        match bound.sequences.iter().position(|(known, _)| known == symbols) {
            Some(position) => bound.sequences[..=position].rotate_right(1),
            None => {
                let sequence = self.bind(bound, symbols)?;
                bound.sequences.truncate(BINDINGS_KEPT - 1);
                bound.sequences.insert(0, (symbols.to_vec(), sequence));
            }
        }
        Ok(&mut *bound.sequences[0].1)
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
        for count in self.counts.iter().map(|count| count.evaluate(symbols)) {
            ensure!(
                count <= MOST_ELEMENTS,
                Unsupported,
                "a tensor has {count} elements; on a GPU it may have {MOST_ELEMENTS}"
            );
        }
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
        let mut launches: Vec<Launch> = self.steps.iter().map(|step| launch(step, &locations, symbols)).collect();
        self.announce_weights(&mut launches);
        self.device.sequence(launches)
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

    fn execute(&self, symbols: &[i64], inputs: &[Tensor], watch: Option<&mut dyn Stopwatch>) -> Result<Vec<Tensor>> {
        let (mut ports, _copies): (Vec<Place>, Vec<Option<Lease>>) =
            inputs.iter().map(|input| self.admit(input)).collect::<Result<_>>()?;
        let shapes: Vec<Vec<usize>> = self.outputs.iter().map(|(_, shape)| evaluate_shape(shape, symbols)).collect();
        let lease = |((dtype, _), shape): (&(DType, _), &Vec<usize>)| self.pool.lease(Tensor::byte_len(*dtype, shape)?);
        let results: Vec<Lease> = self.outputs.iter().zip(&shapes).map(lease).collect::<Result<_>>()?;
        ports.extend(results.iter().map(Lease::place));

        let stay_on_device = inputs.iter().any(|input| input.cuda_address().is_some());
        let mut bound = self.bound.lock();
        let sequence = self.sequence(&mut bound, symbols)?;
        if let [1, size, low, high] = sequence.run(&ports, stay_on_device)? {
            bail!(Input, "index {} is outside an axis of size {size}", i64::from(high) << 32 | i64::from(low));
        }
        if self.tuner.is_searching() {
            self.tuner.observe(self.steps.iter().map(|step| step.variant(symbols).choice).zip(sequence.time(&ports)?));
        }
        if let Some(watch) = watch {
            // The rest of the run itself is part of the call's time.
            self.device.finish()?;
            watch.on_device(&mut || sequence.time(&ports))?;
        }
        drop(bound);

        let deliver = |((lease, shape), (dtype, _)): ((Lease, &Vec<usize>), &(DType, _))| match if stay_on_device {
            self.device.lend(lease)
        } else {
            Err(lease)
        } {
            Ok(memory) => Tensor::from_memory(*dtype, shape, memory, 0),
            Err(lease) => Tensor::filled(*dtype, shape, |bytes| self.device.read(&lease.place(), bytes)),
        };
        results.into_iter().zip(&shapes).zip(&self.outputs).map(deliver).collect()
    }
}

fn launch(step: &Step, locations: &[Location], symbols: &[i64]) -> Launch {
    let Loaded { function, geometry, parameters, shared_bytes } = kept(&step.variant(symbols).kernel);
    let (size, locate) =
        (|dim: &Dim| dim.evaluate(symbols) as usize, |operand: usize| locations[step.operands[operand]].clone());
    let argument = |parameter: &Parameter| match parameter {
        Parameter::Operand(operand) => Argument::Memory(locate(*operand)),
        Parameter::Size(dim) => Argument::Size(size(dim) as u32),
        Parameter::Fault => Argument::Fault,
        Parameter::TensorMap(TensorMap { operand, offset, shape, strides, rows, window }) => {
            let [shape, strides] = [shape, strides].map(|dims| evaluate_shape(dims, symbols));
            let map = TensorMap {
                operand: *operand,
                offset: size(offset),
                shape,
                strides,
                rows: *rows,
                window: window.clone(),
            };
            Argument::TensorMap(locate(*operand), map)
        }
    };
    Launch {
        function: function.clone(),
        blocks: size(&geometry.blocks).min(geometry.most_blocks),
        threads: geometry.threads,
        cluster: geometry.cluster,
        shared_bytes: *shared_bytes,
        arguments: parameters.iter().map(argument).collect(),
        upcoming: None,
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
