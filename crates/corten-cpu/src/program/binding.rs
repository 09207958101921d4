//! Fits a program to the sizes of one call.

use std::sync::Arc;

use corten_compile::{Block, MemoryMap};
use corten_host::guards;
use corten_ir::{Buffer, Result, Strided, Tensor, bail, evaluate_shape};

use super::CpuProgram;

const BYTES_BETWEEN_CHECKS: usize = 8 << 20;

/// Every size and offset of one call.
pub(super) struct Binding {
    pub symbols: Vec<i64>,
    /// Each store's offset, if it is in the arena, and its length in bytes.
    pub extents: Vec<(usize, usize)>,
    pub layouts: Vec<Arc<[Strided]>>,
    pub memory: MemoryMap,
    /// The threads' scratch memory comes after the stores.
    pub scratch_each: usize,
    pub output_shapes: Vec<Vec<usize>>,
    /// After so many steps, a run checks whether it should stop.
    pub checks_every: usize,
}

impl Binding {
    /// The bytes of an arena in which so many threads work on one entry.
    pub fn room(&self, threads: usize) -> usize {
        self.memory.arena.bytes.saturating_add(self.scratch_each.saturating_mul(threads))
    }
}

impl CpuProgram {
    /// Evaluates the sizes, and checks what the kernels' `unsafe` rests on: that every operand lies inside its store,
    /// and that no two live stores overlap.
    pub(super) fn bind(&self, symbols: &[i64]) -> Result<Binding> {
        let counts = Vec::from_iter(self.stores.iter().map(|store| store.count.evaluate_size(symbols)));
        let sizes =
            self.stores.iter().zip(&counts).map(|(store, &count)| Ok((0, Tensor::byte_len(store.dtype, &[count])?)));
        let mut extents: Vec<(usize, usize)> = sizes.collect::<Result<_>>()?;
        let blocks: Vec<Block> = self
            .lifetimes
            .iter()
            .map(|&(store, first, last)| Block { bytes: extents[store].1 + guards::GAP, first, last })
            .collect();
        let plan = if self.shared.threads > 1 { MemoryMap::for_threads } else { MemoryMap::of };
        let memory = plan(blocks, Buffer::ALIGNMENT)?;
        self.lifetimes.iter().zip(&memory.arena.offsets).for_each(|(&(store, ..), &offset)| extents[store].0 = offset);

        let (mut layouts, mut scratch) = (Vec::with_capacity(self.steps.len()), 0);
        for (step, &twin) in self.steps.iter().zip(&self.twins) {
            let evaluate = || step.operands.iter().map(|operand| operand.layout.evaluate(symbols)).collect();
            let own: Arc<[Strided]> = layouts.get(twin).map_or_else(evaluate, Arc::clone);
            let fits = |number: usize| own[number].fits(counts[step.operands[number].store]);
            let inside = (0..own.len()).all(|number| fits(number) || step.kernel.overhangs(number));
            if !inside {
                own.iter().try_for_each(Strided::check)?;
                bail!(Backend, "an operand of {} lies outside its tensor", step.kernel.describe());
            }
            scratch = step.kernel.scratch(&own).max(scratch);
            layouts.push(own);
        }
        // Reading the clock would show in the time of a model whose steps take under a microsecond.
        let bytes = extents.iter().fold(1, |bytes: usize, &(_, len)| bytes.saturating_add(len));
        Ok(Binding {
            checks_every: (self.steps.len() * BYTES_BETWEEN_CHECKS / bytes).clamp(1, 256),
            symbols: symbols.to_vec(),
            extents,
            layouts,
            memory,
            scratch_each: (scratch * size_of::<f32>() + guards::GAP).next_multiple_of(2 * Buffer::ALIGNMENT),
            output_shapes: self.outputs.iter().map(|ty| evaluate_shape(&ty.shape, symbols)).collect(),
        })
    }
}
