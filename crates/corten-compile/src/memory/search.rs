//! Tries orders of placing blocks. Every new input size pays for this, so it is kept short.

use std::cmp::Reverse;

use super::{Arena, Block, loads};

const MOST_MIDDLES: usize = 32;
const MOST_ROUNDS: usize = 48;
const MOST_RIVALRIES: usize = 1 << 18;

/// A second search goes on from what the first has worked out.
pub(super) struct Search<'a> {
    pub blocks: &'a [Block],
    pub alignment: usize,
    sizes: Vec<usize>,
    loads: Vec<usize>,
    /// Made by the first search, as are the orders that it gets to.
    rivals: Option<Option<Vec<Vec<usize>>>>,
    orders: Vec<Vec<usize>>,
}

impl<'a> Search<'a> {
    pub fn new(blocks: &'a [Block], alignment: usize) -> Self {
        let sizes = blocks.iter().map(|block| block.bytes.next_multiple_of(alignment)).collect();
        Self { blocks, alignment, sizes, loads: loads(blocks, alignment), rivals: None, orders: Vec::new() }
    }

    /// The lower bound, and one part in `slack` of it.
    pub fn bound_and(&self, slack: usize) -> usize {
        let bound = self.loads.iter().copied().max().unwrap_or(0);
        bound.saturating_add(bound / slack)
    }

    /// With blocks around a few middles, where that leaves the arena small `enough`.
    pub fn centered(&mut self, enough: usize) -> Option<Arena> {
        self.smallest(enough, MOST_MIDDLES)
    }

    /// With each block in the lowest gap.
    pub fn lowest(&mut self, enough: usize) -> Option<Arena> {
        self.smallest(enough, 0)
    }

    /// The smallest arena of a few tries, which stop at one that is small `enough`. `None` if there are too many rivals.
    fn smallest(&mut self, enough: usize, most_middles: usize) -> Option<Arena> {
        self.rivals.get_or_insert_with(|| rivals(self.blocks));
        let (rivals, mut best) = (self.rivals.as_ref()?.as_ref()?, None::<Arena>);
        for kind in (0..3).cycle().take(MOST_ROUNDS) {
            if kind == self.orders.len() {
                self.orders.push(self.first_order(kind));
            }
            let arena = self.place(&self.orders[kind], rivals, enough, most_middles);
            if arena.bytes <= enough {
                return Some(arena);
            }
            // Whatever sticks out moves half way to the front.
            let fits = |block: usize| arena.offsets[block].saturating_add(self.sizes[block]) <= enough;
            let rank = |(place, &block): (usize, &usize)| (if fits(block) { 2 * place + 1 } else { place }, block);
            let mut ranked = Vec::from_iter(self.orders[kind].iter().enumerate().map(rank));
            ranked.sort_by_key(|&(rank, _)| rank);
            self.orders[kind] = ranked.into_iter().map(|(_, block)| block).collect();
            best = best.into_iter().chain([arena]).min_by_key(|arena| arena.bytes);
        }
        best
    }

    /// The hardest to fit go first: the largest, or the longest-lived of the busiest steps, or the earliest.
    fn first_order(&self, kind: usize) -> Vec<usize> {
        let mut order = Vec::from_iter(0..self.blocks.len());
        let busiest = |Block { first, last, .. }| (self.loads[first..=last].iter().max(), last - first);
        match kind {
            0 => order.sort_by_key(|&block| Reverse(self.sizes[block])),
            1 => order.sort_by_cached_key(|&block| Reverse(busiest(self.blocks[block]))),
            _ => {}
        }
        order
    }

    /// Puts each block around one of the first few middles if it then ends by `enough`, and else in the lowest gap,
    /// among those of its `rivals` that are placed already.
    fn place(&self, order: &[usize], rivals: &[Vec<usize>], enough: usize, most_middles: usize) -> Arena {
        let mut arena = Arena { offsets: vec![0; order.len()], bytes: 0 };
        let (mut ends, mut taken, mut middles) = (vec![0; order.len()], Vec::new(), Vec::<usize>::new());
        for &block in order {
            let (size, half) = (self.sizes[block], self.sizes[block] / 2 / self.alignment * self.alignment);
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
                let lowest = next_gap(0);
                middles.extend((middles.len() < most_middles).then(|| lowest.saturating_add(half)));
                lowest
            });
            (arena.offsets[block], ends[block]) = (start, start.saturating_add(size));
            arena.bytes = arena.bytes.max(ends[block]);
        }
        arena
    }
}

/// For each block, those that are live at the same time.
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
