//! Lays a program's temporary tensors out in one arena, and checks the result independently.

mod search;

use std::collections::BTreeMap;

use corten_ir::{Result, ensure, error};

use self::search::Search;

/// An arena is good enough if it is over its lower bound by no more than one part in so many.
const SLACK: usize = 20;
const CENTERED_SLACK: usize = 11;
/// Finding a gap looks at each live block. Past so many, neighbours count as one that lives as long as either.
const MOST_LIVE: usize = 1024;

/// Memory that is needed from the step that first writes it to the step that last reads it.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    pub bytes: usize,
    pub first: usize,
    pub last: usize,
}

/// Where each block starts, and the size of the whole.
#[derive(Clone, Debug, Default)]
pub struct Arena {
    pub offsets: Vec<usize>,
    pub bytes: usize,
}

/// One call's use of an arena, for people.
#[derive(Clone, Debug)]
pub struct MemoryMap {
    pub blocks: Vec<Block>,
    pub arena: Arena,
    pub alignment: usize,
    /// What the kernels take beside the arena, on all threads together.
    pub scratch_bytes: usize,
}

impl MemoryMap {
    /// Plans `blocks`, and checks the plan.
    pub fn of(blocks: Vec<Block>, alignment: usize) -> Result<Self> {
        Arena::plan(&blocks, alignment).and_then(|arena| Self::checked(blocks, arena, alignment))
    }

    /// As [`Self::of`], for threads that each take a share of every block, in order.
    ///
    /// Writing a line that a distant core has touched is many times slower than writing one's own. So blocks that reuse
    /// memory have their middles in the same place where there is room, and each half stays with its cores.
    pub fn for_threads(blocks: Vec<Block>, alignment: usize) -> Result<Self> {
        let mut search = Search::new(&blocks, alignment);
        let enough = search.bound_and(CENTERED_SLACK);
        let arena = match search.centered(enough) {
            Some(centered) if centered.bytes <= enough => centered,
            _ => Arena::compact(&mut search, enough)?,
        };
        Self::checked(blocks, arena, alignment)
    }

    fn checked(blocks: Vec<Block>, arena: Arena, alignment: usize) -> Result<Self> {
        arena.check(&blocks)?;
        Ok(Self { blocks, arena, alignment, scratch_bytes: 0 })
    }

    /// The most bytes that are live at once, which no arena can beat.
    pub fn lower_bound(&self) -> usize {
        loads(&self.blocks, self.alignment).into_iter().max().unwrap_or(0)
    }
}

impl Arena {
    /// Places `blocks`, which are sorted by their first step, as near to the lower bound as a short search gets.
    pub fn plan(blocks: &[Block], alignment: usize) -> Result<Self> {
        let mut search = Search::new(blocks, alignment);
        let enough = search.bound_and(SLACK);
        Self::compact(&mut search, enough)
    }

    /// The order of the steps if that is small `enough`, and else the smallest that the search finds.
    fn compact(search: &mut Search, enough: usize) -> Result<Self> {
        let best = Self::in_step_order(search.blocks, search.alignment)?;
        let searched = (best.bytes > enough).then(|| search.lowest(enough)).flatten();
        Ok(searched.filter(|searched| searched.bytes < best.bytes).unwrap_or(best))
    }

    /// Puts each block in the lowest gap that is free when it starts.
    ///
    /// Low gaps were used last, so a step tends to write to memory that is still in cache.
    fn in_step_order(blocks: &[Block], alignment: usize) -> Result<Self> {
        let mut arena = Self::default();
        // The start, end and last step of each live block, by address.
        let mut live: Vec<(usize, usize, usize)> = Vec::new();
        for block in blocks {
            live.retain(|&(_, _, last)| last >= block.first);
            if live.len() >= MOST_LIVE {
                let join = |pair: &[(usize, usize, usize)]| pair.iter().fold(pair[0], |a, b| (a.0, b.1, a.2.max(b.2)));
                live = live.chunks(2).map(join).collect();
            }
            let bytes = block.bytes.next_multiple_of(alignment);
            let gap_start = |gap: usize| gap.checked_sub(1).map_or(0, |below| live[below].1);
            let gap = (0..live.len()).find(|&gap| live[gap].0 - gap_start(gap) >= bytes).unwrap_or(live.len());
            let start = gap_start(gap);
            let end = start
                .checked_add(bytes)
                .ok_or_else(|| error!(Memory, "the model's tensors exceed the address space"))?;
            live.insert(gap, (start, end, block.last));
            arena.offsets.push(start);
            arena.bytes = arena.bytes.max(end);
        }
        Ok(arena)
    }

    /// Proves that every block lies inside the arena, and that no two which are live at once overlap.
    pub fn check(&self, blocks: &[Block]) -> Result<()> {
        let span = |index: usize| self.offsets[index]..self.offsets[index] + blocks[index].bytes;
        let mut order: Vec<usize> = (0..blocks.len()).filter(|&index| blocks[index].bytes > 0).collect();
        order.sort_by_key(|&index| blocks[index].first);
        // The blocks that nothing has been written over, by their starts. They are apart, and include all live ones.
        let mut intact: BTreeMap<usize, usize> = BTreeMap::new();
        for b in order {
            ensure!(span(b).end <= self.bytes, Backend, "memory block {b} lies outside the arena");
            while let Some((&start, &a)) = intact.range(..span(b).end).next_back()
                && span(a).end > span(b).start
            {
                ensure!(
                    blocks[a].last < blocks[b].first,
                    Backend,
                    "memory blocks {a} and {b} overlap while both are live"
                );
                intact.remove(&start);
            }
            intact.insert(span(b).start, b);
        }
        Ok(())
    }
}

/// The bytes that are live in each step.
fn loads(blocks: &[Block], alignment: usize) -> Vec<usize> {
    let mut changes = vec![0i128; blocks.iter().map(|block| block.last + 2).max().unwrap_or(0)];
    for block in blocks {
        let bytes = block.bytes.next_multiple_of(alignment) as i128;
        changes[block.first] += bytes;
        changes[block.last + 1] -= bytes;
    }
    let live = |live: &mut i128, change: &i128| {
        *live += change;
        Some(*live as usize)
    };
    changes.iter().scan(0, live).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn random_lifetimes_never_overlap() {
        let mut rng = fastrand::Rng::with_seed(2);
        for _ in 0..200 {
            let block =
                |first: usize| Block { bytes: rng.usize(..1000), first: first / 2, last: first / 2 + rng.usize(..6) };
            let blocks: Vec<Block> = (0..40).map(block).collect();
            let arena = Arena::plan(&blocks, 64).unwrap();
            arena.check(&blocks).unwrap();
            assert!(arena.offsets.iter().all(|offset| offset % 64 == 0));
        }
    }

    #[test]
    fn networks_of_random_layers_come_near_the_lower_bound() {
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..200 {
            // Most tensors feed the next step alone, and some a residual connection too.
            let reach = |rng: &mut fastrand::Rng| if rng.u8(..4) == 0 { rng.usize(2..8) } else { 1 };
            let block = |first| Block { bytes: 1024 << rng.u32(..6), first, last: first + reach(&mut rng) };
            let blocks: Vec<Block> = (0..60).map(block).collect();
            let live = |step| blocks.iter().filter(|it| (it.first..=it.last).contains(&step)).map(|it| it.bytes).sum();
            let bound: usize = (0..70).map(live).max().unwrap();
            for map in [MemoryMap::of, MemoryMap::for_threads].map(|plan| plan(blocks.clone(), 64).unwrap()) {
                assert_eq!(map.lower_bound(), bound);
                assert!(map.arena.bytes * 10 <= bound * 11, "{} bytes for a bound of {bound}", map.arena.bytes);
            }
        }
    }

    #[test]
    fn threads_keep_their_halves_of_a_shrinking_chain() {
        let blocks = Vec::from_iter((0..8).map(|first| Block { bytes: 1 << (16 - first), first, last: first + 1 }));
        let MemoryMap { blocks, arena, .. } = MemoryMap::for_threads(blocks, 64).unwrap();
        let middles = Vec::from_iter(blocks.iter().zip(&arena.offsets).map(|(block, start)| start + block.bytes / 2));
        assert_eq!((arena.bytes, &middles[2..]), (3 << 15, &middles[..6]));
    }

    #[test]
    fn thousands_of_live_blocks_are_placed_and_their_memory_is_used_again() {
        let block = |first: usize| Block { bytes: 64, first, last: (first + 1).next_multiple_of(3000) - 1 };
        assert_eq!(MemoryMap::of((0..9000).map(block).collect(), 64).unwrap().arena.bytes, 3000 * 64);
    }

    #[test]
    fn a_chain_needs_room_for_two_tensors() {
        let blocks: Vec<Block> = (0..10).map(|first| Block { bytes: 128, first, last: first + 1 }).collect();
        assert_eq!(Arena::plan(&blocks, 64).unwrap().bytes, 256);
    }

    #[test]
    fn the_checker_finds_an_overlap() {
        let blocks = [Block { bytes: 100, first: 0, last: 1 }, Block { bytes: 100, first: 1, last: 2 }];
        let error = Arena { offsets: vec![0, 64], bytes: 200 }.check(&blocks).unwrap_err();
        assert!(error.to_string().contains("overlap"));
    }
}
