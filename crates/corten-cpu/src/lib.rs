//! The CPU backend: kernels written once over a thin SIMD layer, run on one thread pool in one planned arena.

mod axes;
mod batching;
mod cores;
mod folding;
mod kernels;
mod lowering;
mod pages;
mod placement;
mod pool;
mod prepare;
mod program;
mod ptr;
mod recast;
mod simd;
mod subnormals;
mod table;

use std::sync::Arc;

use corten_compile::{Backend, Precision, Program, WeightCache};
use corten_host::{Claim, Lock};
use corten_ir::{Graph, Result, Value, error};

use crate::lowering::Lowering;
use crate::pages::{Pages, Slab};
use crate::ptr::Ptr;
use crate::simd::Simd;
use crate::simd::integers::IntegerSet;

pub const NAME: &str = "cpu";

/// An instruction set that there are kernels for, and that this machine has.
#[derive(Clone, Copy)]
pub struct InstructionSet {
    pub name: &'static str,
    open: fn(Shared) -> Option<Arc<dyn Backend>>,
    pairs: bool,
    vnni: bool,
    precision: Precision,
}

impl InstructionSet {
    /// The fastest comes first. The last is always there.
    pub fn available() -> Vec<Self> {
        fn entry<S: Simd>(name: &'static str, pairs: bool) -> Option<InstructionSet> {
            let open = |shared: Shared| {
                let simd = S::detect()?;
                let shared = Arc::new(Shared { rounds: shared.rounds && simd.multiplies_16_bits(), ..shared });
                Some(Arc::new(Cpu { simd, shared }) as _)
            };
            S::detect().map(|_| InstructionSet { name, open, pairs, vnni: true, precision: Precision::Exact })
        }
        let entries = [
            #[cfg(target_arch = "x86_64")]
            entry::<simd::avx512::Avx512>("avx512-paired", true).filter(|_| simd::has_spare_adders()),
            #[cfg(target_arch = "x86_64")]
            entry::<simd::avx512::Avx512>("avx512", false),
            #[cfg(target_arch = "x86_64")]
            entry::<simd::avx2::Avx2>("avx2", false),
            #[cfg(target_arch = "aarch64")]
            entry::<simd::neon::Neon>("neon", false),
            #[cfg(not(target_arch = "aarch64"))]
            entry::<simd::portable::Portable>("portable", false),
        ];
        entries.into_iter().flatten().collect()
    }

    /// The one with this name, or else the fastest.
    pub fn named(name: Option<&str>) -> Result<Self> {
        let available = Self::available();
        available.iter().copied().find(|set| name.is_none_or(|name| name == set.name)).ok_or_else(|| {
            let names: Vec<&str> = available.iter().map(|set| set.name).collect();
            error!(
                Backend,
                "this CPU has no instruction set {:?}; it has {}",
                name.unwrap_or_default(),
                names.join(", ")
            )
        })
    }

    /// The same as on a processor that lacks VNNI or Arm's dot products, to test or measure the kernels for those.
    pub fn without_vnni(self) -> Self {
        Self { vnni: false, ..self }
    }

    /// With [`Precision::BF16`], products round their operands if the processor is then faster.
    pub fn with_precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// A backend for one model, which runs on up to `threads` threads.
    pub fn backend(self, threads: usize) -> Arc<dyn Backend> {
        let rounds = self.precision == Precision::BF16;
        let shared = Shared { threads, pairs: self.pairs, rounds, vnni: self.vnni, ..Shared::default() };
        (self.open)(shared).expect("only detected instruction sets are listed")
    }
}

/// What one model's programs share.
#[derive(Default)]
struct Shared {
    threads: usize,
    /// Whether products may trade multiplies for additions.
    pairs: bool,
    /// Whether products may round their operands to `bfloat16`. If so, the processor multiplies those.
    rounds: bool,
    /// Whether integer kernels may use VNNI or Arm's dot products.
    vnni: bool,
    weights: WeightCache,
    slab: Slab,
    /// Arenas that no run is using. There are as many as runs have overlapped.
    idle_arenas: Lock<Vec<Pages>>,
}

impl Shared {
    /// Lends `work` an arena of at least so many bytes.
    fn with_arena(&self, bytes: usize, work: impl FnOnce(Ptr<u8>) -> Result<()>) -> Result<()> {
        let idle = self.idle_arenas.lock().pop().filter(|arena| arena.len() >= bytes);
        let arena = idle.map_or_else(|| self.new_arena(bytes), Ok)?;
        let outcome = arena.claim_first(bytes).and_then(|()| work(arena.start()));
        self.idle_arenas.lock().push(arena);
        self.slab.count_run();
        outcome
    }

    fn new_arena(&self, bytes: usize) -> Result<Pages> {
        let claim = Claim::new(bytes)?;
        // Untouched pages cost nothing, and spare the next longer input a new arena.
        let arena = Pages::reserve(bytes.saturating_mul(2)).or_else(|_| Pages::reserve(bytes))?.with_claim(claim);
        self.slab.promote_later(&arena, bytes);
        Ok(arena)
    }
}

struct Cpu<S> {
    simd: S,
    shared: Arc<Shared>,
}

impl<S: Simd> Backend for Cpu<S> {
    fn name(&self) -> &str {
        NAME
    }

    fn precision(&self) -> Precision {
        if self.shared.rounds { Precision::BF16 } else { Precision::Exact }
    }

    fn supports(&self, graph: &Graph, value: Value) -> bool {
        kernels::supports(graph, value)
    }

    fn lacks_halves(&self) -> bool {
        true
    }

    /// Without a vector instruction that multiplies and adds pairs, bytes are four times slower than floats.
    fn multiplies_integers(&self) -> bool {
        !IntegerSet::best(S::LANES, false).is_portable()
    }

    fn free_idle_memory(&self) -> bool {
        !std::mem::take(&mut *self.shared.idle_arenas.lock()).is_empty()
    }

    fn compile(&self, graph: &Graph) -> Result<Box<dyn Program>> {
        let lower =
            |graph: &Graph| Lowering::new(self.simd, &prepare::prepare(self.simd, graph)?, &self.shared).finish();
        Ok(Box::new(match batching::by_entry(graph) {
            Some((entry, entries)) => lower(&entry)?.for_each_of(entries),
            None => lower(graph)?,
        }))
    }
}
