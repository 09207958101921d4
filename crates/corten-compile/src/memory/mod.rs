//! Lays a program's temporary tensors out in one arena, and checks the result independently.

use std::cmp::Reverse;

use corten_ir::{Result, ensure, error};

/// An arena is good enough if it is over its lower bound by no more than one part in so many.
const SLACK: usize = 20;
const CENTERED_SLACK: usize = 11;
const MOST_MIDDLES: usize = 32;
/// Every new input size pays for the search, so it is kept short.
const MOST_ROUNDS: usize = 48;
const MOST_RIVALRIES: usize = 1 << 18;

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
        match Arena::centered(&blocks, alignment) {
            Some(arena) => Self::checked(blocks, arena, alignment),
            None => Self::of(blocks, alignment),
        }
    }

    fn checked(blocks: Vec<Block>, arena: Arena, alignment: usize) -> Result<Self> {
        arena.check(&blocks)?;
        Ok(Self { blocks, arena, alignment, scratch_bytes: 0 })
    }

    /// The most bytes that are live at once, which no arena can beat.
    pub fn lower_bound(&self) -> usize {
        lower_bound(&self.blocks, self.alignment)
    }
}

impl Arena {
    /// Places `blocks`, which are sorted by their first step, as near to the lower bound as a short search gets.
    pub fn plan(blocks: &[Block], alignment: usize) -> Result<Self> {
        let best = Self::in_step_order(blocks, alignment)?;
        let bound = lower_bound(blocks, alignment);
        let enough = bound.saturating_add(bound / SLACK);
        let searched = (best.bytes > enough).then(|| Self::search(blocks, alignment, enough, 0)).flatten();
        Ok(searched.filter(|searched| searched.bytes < best.bytes).unwrap_or(best))
    }

    fn centered(blocks: &[Block], alignment: usize) -> Option<Self> {
        let bound = lower_bound(blocks, alignment);
        let enough = bound.saturating_add(bound / CENTERED_SLACK);
        Self::search(blocks, alignment, enough, MOST_MIDDLES).filter(|arena| arena.bytes <= enough)
    }

    /// The smallest arena of a few tries, which stop at one that is small `enough`.
    fn search(blocks: &[Block], alignment: usize, enough: usize, middles: usize) -> Option<Self> {
        let (rivals, mut best) = (rivals(blocks)?, None::<Self>);
        let sizes = Vec::from_iter(blocks.iter().map(|block| block.bytes.next_multiple_of(alignment)));
        let loads = loads(blocks, alignment);
        // The hardest to fit go first: the largest, or the longest-lived of the busiest steps, or the earliest.
        let busiest = |block: &Block| loads[block.first..=block.last].iter().copied().max().unwrap_or(0);
        let mut orders = [(); 3].map(|()| Vec::from_iter(0..blocks.len()));
        orders[0].sort_by_key(|&block| Reverse(sizes[block]));
        orders[1].sort_by_cached_key(|&at| Reverse((busiest(&blocks[at]), blocks[at].last - blocks[at].first)));
        for round in 0..MOST_ROUNDS {
            let order = &mut orders[round % 3];
            let arena = Self::in_order(order, &sizes, &rivals, (middles, alignment, enough));
            if arena.bytes <= enough {
                return Some(arena);
            }
            // Whatever sticks out moves half way to the front.
            let fits = |block: usize| arena.offsets[block].saturating_add(sizes[block]) <= enough;
            let rank = |(place, &block): (usize, &usize)| (if fits(block) { 2 * place + 1 } else { place }, block);
            let mut ranked = Vec::from_iter(order.iter().enumerate().map(rank));
            ranked.sort_by_key(|&(rank, _)| rank);
            *order = ranked.into_iter().map(|(_, block)| block).collect();
            best = best.into_iter().chain([arena]).min_by_key(|arena| arena.bytes);
        }
        best
    }

    /// Puts each block around one of the first few `middles` if it then ends by `enough`, and else in the lowest gap,
    /// among those of its `rivals` that are placed already.
    fn in_order(
        order: &[usize],
        sizes: &[usize],
        rivals: &[Vec<usize>],
        (most_middles, alignment, enough): (usize, usize, usize),
    ) -> Self {
        let mut arena = Self { offsets: vec![0; sizes.len()], bytes: 0 };
        let (mut ends, mut taken, mut middles) = (vec![0; sizes.len()], Vec::new(), Vec::<usize>::new());
        for &block in order {
            let (size, half) = (sizes[block], sizes[block] / 2 / alignment * alignment);
            taken.clear();
            taken.extend(rivals[block].iter().map(|&rival| (arena.offsets[rival], ends[rival])));
            taken.sort_unstable();
            let next_gap = |start: usize| {
                let pass =
                    |start: usize, &(from, to)| if from < start.saturating_add(size) { start.max(to) } else { start };
                taken.iter().fold(start, pass)
            };
            let mut centered = middles.iter().filter_map(|middle| middle.checked_sub(half));
            let start = centered.find(|&start| start.saturating_add(size) <= enough && next_gap(start) == start);
            let start = start.unwrap_or_else(|| {
                middles.extend((middles.len() < most_middles).then(|| next_gap(0).saturating_add(half)));
                next_gap(0)
            });
            (arena.offsets[block], ends[block]) = (start, start.saturating_add(size));
            arena.bytes = arena.bytes.max(ends[block]);
        }
        arena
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
        for (position, &a) in order.iter().enumerate() {
            ensure!(span(a).end <= self.bytes, Backend, "memory block {a} lies outside the arena");
            for &b in order[position + 1..].iter().take_while(|&&b| blocks[b].first <= blocks[a].last) {
                let apart = span(a).end <= span(b).start || span(b).end <= span(a).start;
                ensure!(apart, Backend, "memory blocks {a} and {b} overlap while both are live");
            }
        }
        Ok(())
    }
}

/// For each block, those that are live at the same time. `None` if there are too many to search among.
fn rivals(blocks: &[Block]) -> Option<Vec<Vec<usize>>> {
    let (mut rivals, mut budget) = (vec![Vec::new(); blocks.len()], MOST_RIVALRIES);
    for (a, block) in blocks.iter().enumerate() {
        for b in (a + 1..blocks.len()).take_while(|&b| blocks[b].first <= block.last) {
            budget = budget.checked_sub(1)?;
            rivals[a].push(b);
            rivals[b].push(a);
        }
    }
    Some(rivals)
}

fn lower_bound(blocks: &[Block], alignment: usize) -> usize {
    loads(blocks, alignment).into_iter().max().unwrap_or(0)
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
            let map = MemoryMap::of(blocks, 64).unwrap();
            assert_eq!(map.lower_bound(), bound);
            assert!(map.arena.bytes * 10 <= bound * 11, "{} bytes for a bound of {bound}", map.arena.bytes);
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
