//! A lowered graph: binds its steps to a call's sizes, and runs them.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use corten_compile::{Block, MemoryMap, Program, Recent, Spares, Stopwatch, Work};
use corten_ir::{Buffer, DType, Dim, Layout, Result, Strided, Tensor, Type, ensure, evaluate_shape};
use parking_lot::Mutex;

use crate::Shared;
use crate::kernels::{Frame, Kernel};
use crate::lowering::Fit;
use crate::pages::Pages;
use crate::pool::Team;
use crate::ptr::Ptr;

const BINDINGS_KEPT: usize = 8;

pub(crate) enum Storage {
    Input(usize),
    Weight(Arc<Pages>),
    Arena,
    /// Never whole in memory: a chain keeps a few lines of it per thread.
    Windows,
    Output(usize),
}

/// A run of elements that steps read or write.
pub(crate) struct Store {
    pub storage: Storage,
    pub dtype: DType,
    pub count: Dim,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Operand {
    pub store: usize,
    pub layout: Layout,
}

impl Operand {
    pub fn fitted(self, fit: impl Fit) -> Self {
        Self { layout: fit(&self.layout).expect("the layout is dense, or was seen to fit"), ..self }
    }
}

pub(crate) struct Step {
    pub kernel: Box<dyn Kernel>,
    pub operands: Vec<Operand>,
    pub origin: Option<Arc<str>>,
    pub work: Work,
}

pub(crate) struct CpuProgram {
    stores: Vec<Store>,
    steps: Vec<Step>,
    /// The arena's stores with their first and last steps, in the order of the first.
    lifetimes: Vec<(usize, usize, usize)>,
    /// For each step, the first whose operands have the same layouts. Repeated layers then bind once.
    twins: Vec<usize>,
    outputs: Vec<Type>,
    /// The steps run this many times, each on its own equal part of every input and output.
    entries: Dim,
    bindings: Recent<Binding>,
    spares: Arc<Spares>,
    shared: Arc<Shared>,
}

/// Every size and offset of one call.
struct Binding {
    symbols: Vec<i64>,
    /// Each store's offset, if it is in the arena, and its length in bytes.
    extents: Vec<(usize, usize)>,
    layouts: Vec<Arc<[Strided]>>,
    memory: MemoryMap,
    /// The threads' scratch memory comes after the stores.
    scratch_each: usize,
    output_shapes: Vec<Vec<usize>>,
}

impl CpuProgram {
    pub fn new(stores: Vec<Store>, mut steps: Vec<Step>, outputs: Vec<Type>, shared: Arc<Shared>) -> Self {
        reuse_in_place(&stores, &mut steps);
        let spans = spans(stores.len(), &steps).into_iter().enumerate();
        let in_arena = spans.filter(|(store, _)| matches!(stores[*store].storage, Storage::Arena));
        let mut lifetimes: Vec<_> =
            in_arena.filter_map(|(store, span)| span.map(|(first, last)| (store, first, last))).collect();
        lifetimes.sort_by_key(|&(_, first, _)| first);
        let mut firsts: HashMap<Vec<&Layout>, usize> = HashMap::new();
        let layouts = steps.iter().map(|step| step.operands.iter().map(|operand| &operand.layout).collect());
        let twins = layouts.enumerate().map(|(index, layouts)| *firsts.entry(layouts).or_insert(index)).collect();
        Self {
            stores,
            steps,
            lifetimes,
            twins,
            outputs,
            entries: Dim::ONE,
            bindings: Recent::new(BINDINGS_KEPT),
            spares: Arc::default(),
            shared,
        }
    }

    /// The program for a batch of so many `entries`, of which this one took one.
    pub fn for_each_of(mut self, entries: Dim) -> Self {
        self.outputs.iter_mut().for_each(|ty| ty.shape[0] = &ty.shape[0] * &entries);
        self.steps.iter_mut().for_each(|step| step.work.repeat(&entries));
        Self { entries, ..self }
    }

    /// Evaluates the sizes, and checks what the kernels' `unsafe` rests on: that every operand lies inside its store,
    /// and that no two live stores overlap.
    fn bind(&self, symbols: &[i64]) -> Result<Binding> {
        let counts: Vec<usize> = self.stores.iter().map(|store| store.count.evaluate(symbols) as usize).collect();
        let sizes =
            self.stores.iter().zip(&counts).map(|(store, &count)| Ok((0, Tensor::byte_len(store.dtype, &[count])?)));
        let mut extents: Vec<(usize, usize)> = sizes.collect::<Result<_>>()?;
        let blocks: Vec<Block> =
            self.lifetimes.iter().map(|&(store, first, last)| Block { bytes: extents[store].1, first, last }).collect();
        let plan = if self.shared.threads > 1 { MemoryMap::for_threads } else { MemoryMap::of };
        let memory = plan(blocks, Buffer::ALIGNMENT)?;
        self.lifetimes.iter().zip(&memory.arena.offsets).for_each(|(&(store, ..), &offset)| extents[store].0 = offset);

        let (mut layouts, mut scratch) = (Vec::with_capacity(self.steps.len()), 0);
        for (step, &twin) in self.steps.iter().zip(&self.twins) {
            let evaluate = || step.operands.iter().map(|operand| operand.layout.evaluate(symbols)).collect();
            let own: Arc<[Strided]> = layouts.get(twin).map_or_else(evaluate, Arc::clone);
            let fits = |number: usize| own[number].fits(counts[step.operands[number].store]);
            let inside = (0..own.len()).all(|number| fits(number) || step.kernel.overhangs(number));
            ensure!(inside, Backend, "an operand of {} lies outside its tensor", step.kernel.describe());
            scratch = step.kernel.scratch(&own).max(scratch);
            layouts.push(own);
        }
        Ok(Binding {
            symbols: symbols.to_vec(),
            extents,
            layouts,
            memory,
            scratch_each: (scratch * size_of::<f32>()).next_multiple_of(2 * Buffer::ALIGNMENT),
            output_shapes: self.outputs.iter().map(|ty| evaluate_shape(&ty.shape, symbols)).collect(),
        })
    }

    fn arena_of(&self, bytes: usize) -> Result<Pages> {
        if let Some(arena) = self.shared.idle_arenas.lock().pop().filter(|arena| arena.len() >= bytes) {
            return Ok(arena);
        }
        // Untouched pages cost nothing, and spare the next longer input a new arena.
        let arena = Pages::new(bytes.saturating_mul(2)).or_else(|_| Pages::new(bytes))?;
        self.shared.slab.promote_later(arena.first(bytes));
        Ok(arena)
    }

    /// `boundary` is as for [`Call::run`], for the entries in which the calling thread has a part.
    fn execute(&self, symbols: &[i64], inputs: &[Tensor], boundary: impl FnMut(usize) + Send) -> Result<Vec<Tensor>> {
        let known = self.bindings.find(|binding| binding.symbols == symbols);
        let binding = known.map_or_else(|| self.bind(symbols).map(|binding| self.bindings.insert(binding)), Ok)?;
        let (team, entries) = (Team::gather(self.shared.threads), self.entries.evaluate(symbols) as usize);
        // Threads take whole entries, except for a last few that would leave most of them idle.
        let left_over = if entries % team.size() * 2 > team.size() { 0 } else { entries % team.size() };
        let apart = if entries > 1 { entries - left_over } else { 0 };
        let own_bytes = binding.memory.arena.bytes + binding.scratch_each;
        let shared_bytes = binding.memory.arena.bytes + binding.scratch_each * team.size();
        let arena = self.arena_of(shared_bytes.max(own_bytes.saturating_mul(team.size().min(apart))))?;
        let shapes = self.outputs.iter().zip(&binding.output_shapes);
        let mut results = self.spares.results(shapes.clone().map(|(ty, shape)| Tensor::byte_len(ty.dtype, shape)))?;
        let outputs = Vec::from_iter(results.iter_mut().map(|result| Ptr::of_mut(result)));
        let call = Call { program: self, binding: &binding, inputs, outputs, entries };

        let (failure, boundary) = (Mutex::new(Ok(())), Mutex::new(boundary));
        team.share(apart, usize::MAX, &|tasks| {
            let (alone, own) = (Team::gather(1), arena.start::<u8>().add(tasks.worker * own_bytes));
            let mut boundary = (tasks.worker == 0).then(|| boundary.lock());
            let mut mark = |step: usize| boundary.iter_mut().for_each(|boundary| boundary(step));
            // SAFETY: each entry is drawn once, and each thread has its own part of the arena.
            if let Err(error) = tasks.try_for_each(|entry| unsafe { call.run(entry, &alone, own, &mut mark) }) {
                *failure.lock() = Err(error);
            }
        });
        let mut boundary = boundary.into_inner();
        // SAFETY: this run holds the arena and the results alone.
        let rest =
            |()| (apart..entries).try_for_each(|entry| unsafe { call.run(entry, &team, arena.start(), &mut boundary) });
        let outcome = failure.into_inner().and_then(rest);
        self.shared.idle_arenas.lock().push(arena);
        self.shared.slab.count_run();
        outcome?;
        shapes
            .zip(results)
            .map(|((ty, shape), bytes)| Tensor::from_memory(ty.dtype, shape, Arc::new(bytes), 0))
            .collect()
    }
}

/// One call's operands.
struct Call<'a> {
    program: &'a CpuProgram,
    binding: &'a Binding,
    inputs: &'a [Tensor],
    outputs: Vec<Ptr<u8>>,
    entries: usize,
}

impl Call<'_> {
    /// Runs every step on one entry. Calls `boundary` with the number of each before it, and of all after the last.
    ///
    /// # Safety
    /// Nothing else uses this entry's part of the outputs, or `arena`, which has room for the team's scratch memory too.
    unsafe fn run(&self, entry: usize, team: &Team, arena: Ptr<u8>, boundary: &mut dyn FnMut(usize)) -> Result<()> {
        let (CpuProgram { stores, steps, .. }, binding) = (self.program, self.binding);
        let mut starts: Vec<Ptr<u8>> = Vec::with_capacity(stores.len());
        for (store, &(offset, len)) in stores.iter().zip(&binding.extents) {
            let part = |whole: Ptr<u8>, offset: usize| Ptr::new(whole.add(offset).span(len), len);
            starts.push(match &store.storage {
                Storage::Input(number) => {
                    let (bytes, all) = (self.inputs[*number].bytes(), len * self.entries);
                    ensure!(bytes.len() == all, Backend, "input {number} has {} bytes, not {all}", bytes.len());
                    part(Ptr::of(bytes), entry * len)
                }
                Storage::Weight(pages) => pages.start(),
                Storage::Arena => Ptr::new(arena.add(offset).span(0), len),
                Storage::Windows => Ptr::of(&[]),
                Storage::Output(number) => part(self.outputs[*number], entry * len),
            });
        }
        for (index, (step, layouts)) in steps.iter().zip(&binding.layouts).enumerate() {
            boundary(index);
            let frame = Frame {
                team,
                symbols: &binding.symbols,
                layouts,
                operands: &step.operands,
                starts: &starts,
                scratch: arena.add(binding.memory.arena.bytes),
                scratch_each: binding.scratch_each,
                later: (&steps[index + 1..], &binding.layouts[index + 1..]),
                windows: [None; 2],
            };
            // SAFETY: `bind` checked the operands against their stores, and the stores against each other. Steps write
            // only to the arena and the results, for which the caller answers.
            unsafe { step.kernel.run(&frame) }.map_err(|error| {
                error.within(step.origin.as_deref().map_or_else(|| step.kernel.describe().into(), Cow::Borrowed))
            })?;
        }
        boundary(steps.len());
        Ok(())
    }
}

impl Program for CpuProgram {
    fn run(&self, symbols: &[i64], inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.execute(symbols, inputs, |_| {})
    }

    fn run_timed(&self, symbols: &[i64], inputs: &[Tensor], watch: &mut dyn Stopwatch) -> Result<Vec<Tensor>> {
        if self.entries.is(1) {
            return self.execute(symbols, inputs, |step| if step == 0 { watch.start() } else { watch.lap() });
        }
        // The calling thread's entries stand for those that others run at the same time.
        let results = self.run(symbols, inputs)?;
        watch.on_device(&mut || {
            let (mut seconds, mut latest) = (vec![0.0; self.steps.len()], Instant::now());
            self.execute(symbols, inputs, |step| {
                let began = std::mem::replace(&mut latest, Instant::now());
                step.checked_sub(1).into_iter().for_each(|ended| seconds[ended] += (latest - began).as_secs_f64());
            })?;
            Ok(seconds)
        })?;
        Ok(results)
    }

    fn work(&self) -> Vec<&Work> {
        self.steps.iter().map(|step| &step.work).collect()
    }

    fn memory(&self, symbols: &[i64]) -> Result<Option<MemoryMap>> {
        let Binding { memory, scratch_each, .. } = self.bind(symbols)?;
        Ok(Some(MemoryMap { scratch_bytes: scratch_each * self.shared.threads, ..memory }))
    }

    fn steps(&self) -> Vec<String> {
        self.steps.iter().map(|step| step.kernel.describe()).collect()
    }
}

/// The first and last step that touch each store.
fn spans(stores: usize, steps: &[Step]) -> Vec<Option<(usize, usize)>> {
    let mut spans = vec![None; stores];
    for (index, step) in steps.iter().enumerate() {
        step.operands.iter().for_each(|operand| spans[operand.store].get_or_insert((index, index)).1 = index);
    }
    spans
}

/// Lets a step write over an operand that nothing reads afterwards, which keeps the working set small.
fn reuse_in_place(stores: &[Store], steps: &mut [Step]) {
    let mut spans = spans(stores.len(), steps);
    let mut heirs: Vec<usize> = (0..stores.len()).collect();
    for (index, step) in steps.iter_mut().enumerate() {
        step.operands.iter_mut().for_each(|operand| operand.store = heirs[operand.store]);
        let result = step.operands[0].clone();
        let alike = |a: &Store, b: &Store| {
            matches!((&a.storage, &b.storage), (Storage::Arena, Storage::Arena))
                && (a.dtype, &a.count) == (b.dtype, &b.count)
        };
        let spent = |store: usize| {
            let mut reads = step.operands.iter().enumerate().filter(|(_, operand)| operand.store == store);
            spans[store].is_some_and(|(_, last)| last == index)
                && alike(&stores[store], &stores[result.store])
                && reads.all(|(number, operand)| step.kernel.may_overwrite(number) && operand.layout == result.layout)
        };
        let donor = step.operands[1..].iter().map(|operand| operand.store).find(|&store| spent(store));
        if let (Some(donor), Some((first, last))) = (donor, spans[result.store])
            && first == index
        {
            (heirs[result.store], step.operands[0].store) = (donor, donor);
            spans[donor] = Some((index, last));
        }
    }
}
