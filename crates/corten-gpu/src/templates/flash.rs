//! Attention on tensor cores. Each warp holds 16 queries, and the block streams keys and values through shared memory.

use corten_ir::{Binary, DType, Dim, Layout};

use super::across::Team;
use super::attention::{Attention, Head, Running};
use super::position::Digit;
use super::product::interleave;
use super::{Context, Source, Stored, octaves, ranked};
use crate::lang::nvidia::{self, Left, Tile, WARP};
use crate::lang::{Array, Geometry, Val, Var, await_inputs, barrier, block, hoist_loads, index, repeat, thread, when};

const QUERIES: usize = 16;
/// The halves in a swizzled row.
const PANEL: usize = 64;
/// The halves in one asynchronous copy, and the padding that keeps rows in different banks.
const CHUNK: usize = 8;

#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    warps: usize,
    /// The keys in each stage of the ring.
    keys: usize,
    stages: usize,
    /// Four warps multiply together by `wgmma`, from swizzled panels, instead of each by `mma` from padded rows.
    in_groups: bool,
}

impl Tiling {
    /// The room for a row of `len` halves in the ring.
    fn pitch(&self, len: usize) -> usize {
        if self.in_groups { len } else { padded(len) }
    }

    fn stage_len(&self, task: &Attention) -> usize {
        self.keys * (self.pitch(task.depth) + self.pitch(task.width))
    }

    /// Where a chunk lies in a stage's keys or values.
    fn place(&self, row: Val, chunk: Val, len: usize) -> Val {
        match self.in_groups {
            true => (chunk / 8 * self.keys + row) * PANEL + ((chunk ^ row) % 8) * CHUNK,
            false => row * padded(len) + chunk * CHUNK,
        }
    }

    fn registers(&self, task: &Attention) -> usize {
        self.keys / 2 + task.width / 2 + task.depth / 4 + 40 + if task.bias.is_some() { self.keys / 2 } else { 0 }
    }
}

/// Keys come in runs of this many. With a bias they are interleaved, so that each thread loads it for eight in a row.
fn granule(task: &Attention) -> usize {
    if task.bias.is_some() { 32 } else { 16 }
}

/// The keys or values, if their rows can be copied in aligned chunks.
fn rows_of(task: &Attention, source: &Source, len: usize) -> Option<(Stored, Layout)> {
    let shape = [task.batch.clone(), task.keys.clone(), task.groups.clone(), len.into()];
    let (stored, layout) = source.as_strided(&shape)?;
    let in_chunks = |step: &Dim| step.known_factor().is_multiple_of(CHUNK as u64);
    let is_aligned =
        layout.strides[3].is(1) && layout.strides[..3].iter().chain([&layout.offset, &shape[3]]).all(in_chunks);
    (is_aligned && Some(stored.dtype) == task.half && len <= 256).then_some((stored, layout))
}

fn padded(len: usize) -> usize {
    len.next_multiple_of(16) + CHUNK
}

pub fn tilings(task: &Attention, context: &Context) -> Vec<Tiling> {
    if rows_of(task, &task.k, task.depth).and(rows_of(task, &task.v, task.width)).is_none() {
        return Vec::new();
    }
    let (heads, rows) = (context.size(&(&task.batch * &task.heads)), context.size(&task.queries).div_ceil(QUERIES));
    let can_group = context.target.has_wgmma() && [task.depth, task.width].iter().all(|len| len.is_multiple_of(PANEL));
    let all_keys = task.keys.as_fixed().map(|keys| keys as usize);
    let mut lengths = match all_keys.filter(|&keys| keys <= 256) {
        Some(keys) => (1..=4).map(|rounds| keys.div_ceil(rounds).next_multiple_of(granule(task))).collect(),
        None => vec![128, 64, 32],
    };
    lengths.dedup();
    let crews = [(4, true), (8, true), (16, true), (1, false), (2, false), (4, false), (8, false)];
    let mut tilings = Vec::new();
    for ((warps, in_groups), &keys) in crews.into_iter().flat_map(|crew| lengths.iter().map(move |keys| (crew, keys))) {
        let most = all_keys.map_or(3, |all| all.div_ceil(keys).min(4));
        tilings.extend((most.min(2)..=most).map(|stages| Tiling { warps, keys, stages, in_groups }));
    }
    tilings.retain(|tiling| {
        let has_registers = tiling.registers(task) <= (2048 / tiling.warps).min(255) || tiling.keys <= 32;
        let has_room = 2 * tiling.stages * tiling.stage_len(task) <= context.target.shared_bytes;
        has_registers && has_room && (can_group || !tiling.in_groups) && tiling.warps < 2 * rows.max(4)
    });
    let is_crowded = heads * rows > 8 * context.target.units;
    ranked(tilings, |tiling| {
        let (warps, keys) = (4, if !is_crowded { 128 } else { 72 });
        let stalls = if is_crowded { tiling.stages != 2 } else { all_keys > Some(tiling.keys * tiling.stages) };
        octaves(tiling.warps, warps)
            + octaves(tiling.keys, keys)
            + f64::from(stalls)
            + 4.0 * f64::from(!tiling.in_groups)
    })
}

struct Block<'a> {
    task: &'a Attention,
    half: DType,
    head: Head,
    tiling: Tiling,
    ring: Array,
    /// The two queries whose scores this thread holds.
    queries: [Digit; 2],
    running: [Running; 2],
    /// Four sums for each eight columns.
    sums: Vec<Var>,
}

impl Block<'_> {
    const QUAD: Team = Team { members: 4, stride: 1, block: WARP };

    /// Where the keys and the values of a round lie in the ring.
    fn stage(&self, round: Val) -> [Val; 2] {
        let start = round % self.tiling.stages * self.tiling.stage_len(self.task);
        [start, start + self.tiling.keys * self.tiling.pitch(self.task.depth)]
    }

    /// The key in a row of a stage.
    fn key(&self, round: Val, row: Val) -> Val {
        round * self.tiling.keys + if self.task.bias.is_some() { interleave(row) } else { row }
    }

    fn fetch(&self, round: Val) {
        let (task, keys, threads) = (self.task, self.tiling.keys, self.tiling.warps * WARP);
        when((round * keys).below(&task.keys), || {
            for ((source, len), start) in
                [(&task.k, task.depth), (&task.v, task.width)].into_iter().zip(self.stage(round))
            {
                let (stored, Layout { strides, offset, .. }) =
                    rows_of(task, source, len).expect("the tiling was offered");
                let (chunks, head) = (
                    len.next_multiple_of(16) / CHUNK,
                    self.head.batch.value * &strides[0] + self.head.group.value * &strides[2],
                );
                let copy = |number: Val| {
                    let (row, chunk) = number.div_rem(chunks);
                    let key = Digit::tiled(self.key(round, row), &task.keys, keys);
                    let inside = key.inside & Digit::tiled(chunk * CHUNK, len, 16).inside;
                    let element = inside.select(head + key.value * &strides[1] + chunk * CHUNK + &offset, 0);
                    let to = nvidia::shared_address(self.ring, start + self.tiling.place(row, chunk, len));
                    nvidia::copy_async(to, nvidia::global_address(stored.array(), element), inside);
                };
                let step = 4 * threads;
                repeat(0, keys * chunks / step * step, step, |first| {
                    (0..4).for_each(|at| copy(thread() + first + at * threads))
                });
                for first in (keys * chunks / step * step..keys * chunks).step_by(threads) {
                    let exists = if first + threads <= keys * chunks {
                        Val::TRUE
                    } else {
                        (thread() + first).below(keys * chunks)
                    };
                    when(exists, || copy(thread() + first));
                }
            }
        });
        nvidia::commit_copies();
    }

    /// The warp's queries, as the left operand of `mma` for each 16 of their depth.
    fn load_queries(&self) -> Vec<[Val; 4]> {
        let word = |step: usize, part: usize| {
            let first = Digit::tiled(Self::QUAD.member() * 2 + step + part / 2 * 8, self.task.depth, 16);
            let at = |lane| {
                [self.head.batch.clone(), self.queries[part % 2].clone(), self.head.head.clone(), first.step(lane)]
            };
            nvidia::words(self.half, &[0, 1].map(|lane| self.task.q.read_or_zero(&at(lane), Val::TRUE)))[0]
        };
        (0..self.task.depth).step_by(16).map(|step| [0, 1, 2, 3].map(|part| word(step, part))).collect()
    }

    /// The products of the queries with the first `count` keys at `start`.
    fn multiply_keys(&self, q: &[[Val; 4]], start: Val, count: usize) -> Vec<Var> {
        let (lane, address) = (thread() % WARP, |place: Val| nvidia::shared_address(self.ring, start + place));
        if self.tiling.in_groups {
            let products: Vec<Var> = (0..count / 2).map(|_| Var::unset(DType::F32)).collect();
            nvidia::wgmma_group(|| {
                for (step, &q) in q.iter().enumerate() {
                    let keys = Tile::Deep(address(index(step / 4 * self.tiling.keys * PANEL + step % 4 * 16)));
                    nvidia::wgmma(self.half, &products, Left::Held(q), keys, index(0).below(step));
                }
            });
            nvidia::await_wgmma(0);
            return products;
        }
        let products: Vec<Var> = (0..count / 2).map(|_| Var::new(Val::float(0.0))).collect();
        for (step, &q) in q.iter().enumerate() {
            for (pair, products) in products.chunks(8).enumerate() {
                let place =
                    self.tiling.place(lane / 16 * 8 + lane % 8 + pair * 16, lane / 8 % 2 + step * 2, self.task.depth);
                let k = nvidia::load_matrices(address(place), false);
                nvidia::mma(self.half, &products[..4], q, [k[0], k[1]]);
                nvidia::mma(self.half, &products[4..], q, [k[2], k[3]]);
            }
        }
        products
    }

    /// Adds the values at `start` to the sums, by the `weights` for each 16 of them.
    fn multiply_values(&self, weights: &[[Val; 4]], start: Val) {
        let (lane, address) = (thread() % WARP, |place: Val| nvidia::shared_address(self.ring, start + place));
        if self.tiling.in_groups {
            nvidia::wgmma_group(|| {
                for (step, &weights) in weights.iter().enumerate() {
                    for (panel, sums) in self.sums.chunks(PANEL / 2).enumerate() {
                        let values = Tile::Flat(address(index((panel * self.tiling.keys + step * 16) * PANEL)));
                        nvidia::wgmma(self.half, sums, Left::Held(weights), values, Val::TRUE);
                    }
                }
            });
            return nvidia::await_wgmma(0);
        }
        for (step, &weights) in weights.iter().enumerate() {
            for (pair, sums) in self.sums.chunks(8).enumerate() {
                let place = self.tiling.place(lane % 16 + step * 16, lane / 16 + pair * 2, self.task.width);
                let v = nvidia::load_matrices(address(place), true);
                nvidia::mma(self.half, &sums[..4], weights, [v[0], v[1]]);
                nvidia::mma(self.half, &sums[4..], weights, [v[2], v[3]]);
            }
        }
    }

    /// Attends to the first `count` rows of a round's stage. With `is_full`, all of them hold keys.
    fn attend(&self, q: &[[Val; 4]], round: Val, count: usize, is_full: bool) {
        let (task, first_key, [keys, values]) = (self.task, round * self.tiling.keys, self.stage(round));
        let products = self.multiply_keys(q, keys, count);
        let weights = [0, 1].map(|which| {
            let score = |at: usize| {
                let key = match task.bias {
                    Some(_) => first_key + Self::QUAD.member() * 8 + at / 8 * 32 + at % 8,
                    None => first_key + Self::QUAD.member() * 2 + at / 2 * 8 + at % 2,
                };
                let is_last_run = task.keys.as_fixed().is_none() || 4 * at + granule(task) >= count;
                let key =
                    if is_full || !is_last_run { Digit::new(key, &task.keys) } else { Digit::checked(key, &task.keys) };
                task.score(&self.head, &self.queries[which], &key, products[at / 2 * 4 + which * 2 + at % 2].get())
            };
            let mut scores: Vec<Val> = (0..count / 4).map(score).collect();
            let factor = self.running[which].absorb(&mut scores, task.late_scale(), Self::QUAD);
            if round != index(0) {
                self.sums.chunks(2).skip(which).step_by(2).flatten().for_each(|sum| sum.update(|sum| sum * factor));
            }
            nvidia::words(self.half, &scores)
        });
        let step = |step: usize| [0, 1, 2, 3].map(|part| weights[part % 2][2 * step + part / 2]);
        self.multiply_values(&(0..count / 16).map(step).collect::<Vec<_>>(), values);
    }

    /// Passes the results through the ring, so that each thread stores whole vectors.
    fn write(&self, first_query: Val) {
        let (task, lane, pitch) = (self.task, thread() % WARP, padded(self.task.width));
        let start = thread() / WARP * (QUERIES * pitch);
        for (which, running) in self.running.iter().enumerate() {
            let total = Self::QUAD.combine(Binary::Add, &[running.total.get()])[0];
            for (group, sums) in self.sums.chunks(2).skip(which).step_by(2).enumerate() {
                let place = start + (lane / 4 + which * 8) * pitch + group * 8 + lane % 4 * 2;
                self.ring.store(place, &[sums[0], sums[1]].map(|sum| task.normalized(sum.get(), total)));
            }
        }
        nvidia::sync_warp();
        let chunks = task.width / CHUNK;
        for first in (0..QUERIES * chunks).step_by(WARP) {
            let (row, chunk) = (lane + first).div_rem(chunks);
            when(Digit::tiled(lane + first, QUERIES * chunks, WARP).inside, || {
                let query = Digit::checked(first_query + row, &task.queries);
                let at =
                    [self.head.batch.clone(), query, self.head.head.clone(), Digit::new(chunk * CHUNK, task.width)];
                task.sink.write(&at, &self.ring.load_run(start + row * pitch + chunk * CHUNK, CHUNK));
            });
        }
    }
}

pub fn trace(task: &Attention, &tiling: &Tiling) -> Geometry {
    let Tiling { warps, keys, stages, in_groups } = tiling;
    let (half, head) = (task.half.expect("the tiling was offered"), task.head(block(), warps * QUERIES));
    let first_query = head.first_query + nvidia::warp() * QUERIES;
    let query = |below: usize| Digit::tiled(first_query + thread() % WARP / 4 + below, &task.queries, warps * QUERIES);
    let ring_len = (stages * tiling.stage_len(task)).max(warps * QUERIES * padded(task.width));
    let block = Block {
        task,
        half,
        head,
        tiling,
        ring: Array::shared(half, ring_len),
        queries: [query(0), query(8)],
        running: [Running::new(), Running::new()],
        sums: (0..task.width.next_multiple_of(16) / 2).map(|_| Var::new(Val::float(0.0))).collect(),
    };
    await_inputs();
    (0..stages).for_each(|round| block.fetch(index(round)));
    let q = block.load_queries();
    let fits_ring = task.keys.as_fixed().is_some_and(|all| all as usize <= stages * keys);
    let crew = if in_groups { 4 } else { 1 };
    let crew_start = block.head.first_query + nvidia::warp() / crew * (crew * QUERIES);
    let has_queries =
        if crew == warps { Val::TRUE } else { Digit::tiled(crew_start, &task.queries, warps * QUERIES).inside };
    let round = |round: Val, count: usize, is_full: bool| {
        hoist_loads(|| block.attend(&q, round, count, is_full));
        nvidia::await_copies(stages - 1);
        if in_groups {
            nvidia::publish_to_wgmma();
        }
        barrier();
        when(has_queries, || block.attend(&q, round, count, is_full));
        if fits_ring || !is_full {
            return nvidia::commit_copies();
        }
        barrier();
        block.fetch(round + stages);
    };
    let full_rounds: Dim = &task.keys / keys;
    repeat(0, &full_rounds, 1, |number| round(number, keys, true));
    let rest = &task.keys - &full_rounds * keys;
    let count = rest.as_fixed().map_or(keys, |rest| (rest as usize).next_multiple_of(granule(task)));
    when(index(0).below(&rest), || round(index(&full_rounds), count, false));
    barrier();
    block.write(first_query);
    let resident = (2048 / warps / tiling.registers(task)).clamp(1, 4);
    Geometry { resident, spares_l1: true, ..Geometry::new(warps * WARP, task.blocks(warps * QUERIES)) }
}
