//! Attention in tiles with a running softmax, so that the scores never leave the first cache.
//!
//! Scores are computed transposed, a key per row and a query per lane. The softmax then runs down the columns with no
//! work across lanes, and only the queries need packing. For a query or two, as in decoding, that would leave most
//! lanes idle, so those take dot products instead.

use std::ops::Range;

use corten_ir::{Result, Strided, Value};

use super::fits::{contiguous_as, with_adjacent_columns};
use super::pack::Matrix;
use super::rows::{exponentiate, fold};
use super::sink::Sink;
use super::tile::{self, Left, Panel, Prefetch, WIDEST_PANEL};
use super::{Frame, Kernel};
use crate::axes::{Axes, Split, chunks};
use crate::lowering::Lowering;
use crate::ptr::{Ptr, Rows};
use crate::simd::{MOST_LANES, Quad, Simd, Vector, math};

/// Keys per tile, a multiple of four.
const KEYS: usize = 96;
/// Rows of a head are too far apart for the processor to foresee, so they are asked for this many early.
const AHEAD: usize = 16;
const BIAS: usize = 4;

pub(super) fn lower<S: Simd>(lowering: &mut Lowering<S>, value: Value, scale: f32, nan_is_zero: bool) -> Result<()> {
    let node = &lowering.graph[value];
    let mut operands = Vec::new();
    for (number, &input) in node.inputs.iter().enumerate() {
        operands.push(if number < 3 {
            lowering.operand_fitting(input, with_adjacent_columns)
        } else {
            lowering.operand(input)
        }?);
    }
    operands.insert(0, lowering.target(value, contiguous_as(&node.ty.shape)));
    lowering.emit(
        Some(value),
        operands,
        Attention { simd: lowering.simd, scale, nan_is_zero, rounds: lowering.shared.rounds },
    );
    Ok(())
}

/// Operands: the result, then those of [`corten_ir::Op::Attention`].
struct Attention<S> {
    simd: S,
    scale: f32,
    nan_is_zero: bool,
    /// Whether the operands of both products are rounded to [`tile::Format::Pairs`].
    rounds: bool,
}

/// One head of one batch entry.
#[derive(Clone, Copy)]
struct Head {
    result: Rows,
    q: Rows,
    k: Rows,
    v: Rows,
    /// The bias, with its strides per query and per key.
    bias: Option<(Ptr<f32>, isize, isize)>,
    keys: usize,
    depth: usize,
    width: usize,
}

/// Where a thread keeps things, in floats from the start of its scratch memory.
struct Scratch {
    k: usize,
    v: usize,
    q: usize,
    scores: usize,
    sums: usize,
    end: usize,
}

impl Scratch {
    fn new<S: Simd>(keys: usize, depth: usize, width: usize) -> Self {
        let (mut end, width) = (0, width.next_multiple_of(S::PANEL));
        let sizes = [keys * depth + S::LANES, keys * width, depth * S::PANEL, KEYS * S::PANEL, S::PANEL * width];
        let [k, v, q, scores, sums] = sizes.map(|size| {
            let start = end;
            end += size.next_multiple_of(MOST_LANES);
            start
        });
        Self { k, v, q, scores, sums, end }
    }
}

impl<S: Simd> Attention<S> {
    fn takes_dot_products(queries: usize) -> bool {
        queries <= S::LANES / 4
    }

    fn head(frame: &Frame, batch: usize, head: usize) -> Head {
        let ([_, _, heads, width], [_, keys, groups, depth]) = (frame.shape(0), frame.shape(2));
        let rows = |operand: usize, head: usize| {
            let [per_batch, stride, per_head] = frame.strides(operand);
            Rows {
                start: frame.first::<f32>(operand).offset(batch as isize * per_batch + head as isize * per_head),
                stride,
            }
        };
        let bias = (frame.layouts.len() > BIAS).then(|| {
            let [per_batch, per_head, per_query, per_key] = frame.strides(BIAS);
            (frame.first::<f32>(BIAS).offset(batch as isize * per_batch + head as isize * per_head), per_query, per_key)
        });
        let group = head / (heads / groups);
        Head { result: rows(0, head), q: rows(1, head), k: rows(2, group), v: rows(3, group), bias, keys, depth, width }
    }

    /// Copies a head's keys and values together, since their rows in the operands compete for few cache sets.
    unsafe fn gather(&self, head: &Head, at: &Scratch, scratch: Ptr<f32>) {
        let values =
            Matrix { start: head.v.start, rows: Axes { shape: &[head.keys], strides: &[head.v.stride] }, across: 1 };
        let (simd, keys) = (self.simd, Rows::dense(scratch.add(at.k), self.floats_for(head.depth)));
        simd.enter(
            #[inline(always)]
            // SAFETY: the caller's promise; `Scratch` has room for both, and for a whole vector after the last key.
            || unsafe {
                for key in 0..head.keys {
                    for lanes in chunks(0..head.depth, S::LANES) {
                        head.k.at(key + AHEAD, lanes.start).prefetch();
                        let vector = simd.load_first(head.k.at(key, lanes.start), lanes.len());
                        match self.rounds {
                            true => simd.store_bf16(vector, keys.at(key, lanes.start / 2).cast()),
                            false => vector.store(keys.at(key, lanes.start)),
                        }
                    }
                }
                for columns in chunks(0..head.width, S::PANEL) {
                    let to = scratch.add(at.v + columns.start * head.keys);
                    self.narrowed(values.pack(simd, 0..head.keys, columns, to), head.keys);
                }
            },
        );
    }

    /// How many floats this many steps of a sum take.
    #[inline(always)]
    fn floats_for(&self, steps: usize) -> usize {
        if self.rounds { steps.div_ceil(2) } else { steps }
    }

    #[inline(always)]
    unsafe fn narrowed(&self, panel: Panel, rows: usize) -> Panel {
        // SAFETY: the caller's promise that the panel is this thread's; `rounds` is set only where the processor can.
        if self.rounds { unsafe { panel.rounded(self.simd, rows) } } else { panel }
    }

    /// Attends up to a panel of queries to the gathered keys and values.
    #[inline(always)]
    unsafe fn attend_panel(&self, head: &Head, queries: Range<usize>, at: &Scratch, scratch: Ptr<f32>) {
        let (simd, count, padded) = (self.simd, queries.len(), queries.len().next_multiple_of(S::LANES));
        let (scores, sums) = (
            Rows::dense(scratch.add(at.scores), padded),
            Rows::dense(scratch.add(at.sums), head.width.next_multiple_of(S::PANEL)),
        );
        let depth = self.floats_for(head.depth);
        let key_rows: [isize; KEYS] = std::array::from_fn(|key| (key * depth) as isize);
        let query_rows: [isize; WIDEST_PANEL] = std::array::from_fn(|query| query as isize);
        let (mut peaks, mut totals, mut fades) = ([f32::MIN; WIDEST_PANEL], [0.0; WIDEST_PANEL], [0.0; WIDEST_PANEL]);
        // SAFETY: the caller's promise; `Scratch` has room for a panel of queries, a tile of scores and their sums.
        unsafe {
            let transposed = Matrix {
                start: head.q.start,
                rows: Axes { shape: &[head.depth], strides: &[1] },
                across: head.q.stride,
            };
            let q =
                Panel { columns: padded, ..transposed.pack(simd, 0..head.depth, queries.clone(), scratch.add(at.q)) };
            for vector in (0..head.depth * padded).step_by(S::LANES).map(|index| scratch.add(at.q + index)) {
                (simd.load(vector) * simd.splat(self.scale)).store(vector);
            }
            let q = self.narrowed(q, head.depth);
            for keys in Split::at_most(head.keys, tile::TILE_ROWS, KEYS).iter() {
                let mut sink = Sink::plain(scores);
                // The next panel's queries and this one's results, a few with each tile.
                for query in keys.start * count / head.keys..keys.end * count / head.keys {
                    for (rows, row, len) in
                        [(head.q, queries.end, head.depth), (head.result, queries.start, head.width)]
                    {
                        chunks(0..len, MOST_LANES).for_each(|line| rows.at(row + query, line.start).prefetch());
                    }
                }
                if let Some((start, per_query, per_key)) = head.bias {
                    let bias =
                        Matrix { start, rows: Axes { shape: &[head.keys], strides: &[per_key] }, across: per_query };
                    bias.pack(simd, keys.clone(), queries.clone(), scores.start);
                    if keys.start > 0 && is_masked_out(simd, scores, keys.len(), &peaks[..count]) {
                        continue;
                    }
                    sink.addend = Some(scores);
                }
                let start = scratch.add(at.k + keys.start * depth);
                let left = Left::of_runs(start, &key_rows[..keys.len()], depth);
                tile::multiply(simd, &left, q, &sink, &mut Prefetch::nothing(q));

                for lane in (0..padded).step_by(S::LANES) {
                    let state = [&mut peaks, &mut totals, &mut fades].map(|array| Ptr::of_mut(array).add(lane));
                    advance_softmax(simd, scores.from(0, lane), keys.len(), self.rounds, state);
                }
                if keys.start > 0 {
                    for (query, &fade) in fades[..count].iter().enumerate().filter(|(_, fade)| **fade != 1.0) {
                        for vector in (0..head.width).step_by(S::LANES).map(|column| sums.at(query, column)) {
                            (simd.load(vector) * simd.splat(fade)).store(vector);
                        }
                    }
                }
                let left = Left::of_runs(scores.start, &query_rows[..count], self.floats_for(keys.len()));
                let left = Left { stride: scores.stride, ..left };
                for columns in chunks(0..head.width, S::PANEL) {
                    let start = scratch.add(at.v + columns.start * head.keys).cast();
                    let values = Panel { start, format: q.format, columns: columns.len() }
                        .skip::<S>(self.floats_for(keys.start));
                    let sums = sums.from(0, columns.start);
                    let sink = Sink { addend: (keys.start > 0).then_some(sums), ..Sink::plain(sums) };
                    tile::multiply(simd, &left, values, &sink, &mut Prefetch::nothing(values));
                }
            }
            for (slot, query) in queries.enumerate() {
                for lanes in chunks(0..head.width, S::LANES) {
                    let sum = simd.load(sums.at(slot, lanes.start));
                    self.normalize(sum, totals[slot]).store_first(head.result.at(query, lanes.start), lanes.len());
                }
            }
        }
    }

    #[inline(always)]
    fn normalize(&self, sum: S::V, total: f32) -> S::V {
        if self.nan_is_zero && (total == 0.0 || total.is_nan()) { sum.like(0.0) } else { sum * sum.like(1.0 / total) }
    }

    /// Attends one query to the keys and values where they lie.
    #[inline(always)]
    unsafe fn attend_one(&self, head: &Head, query: usize, scores: Ptr<f32>) {
        let (simd, q) = (self.simd, head.q.at(query, 0));
        // SAFETY: the caller's promise; the scratch memory holds a score for each key.
        unsafe {
            for key in 0..head.keys {
                let k = (head.k.at(key, 0), head.depth);
                let products = fold(
                    simd,
                    k,
                    0.0,
                    #[inline(always)]
                    |at, lanes, k| k * simd.load_first(q.add(at), lanes),
                    std::ops::Add::add,
                );
                let bias = head.bias.map_or(0.0, |(bias, per_query, per_key)| {
                    bias.offset(query as isize * per_query + key as isize * per_key).read()
                });
                scores.add(key).write(products.sum() * self.scale + bias);
            }
            let total = exponentiate(simd, scores, scores, head.keys);
            for columns in chunks(0..head.width, 4 * S::LANES) {
                let mut sums = [simd.splat(0.0); 4];
                let lanes = |vector: usize| columns.len().saturating_sub(vector * S::LANES).min(S::LANES);
                let column = |vector: usize| (columns.start + vector * S::LANES).min(head.width);
                for key in 0..head.keys {
                    let weight = simd.splat(scores.add(key).read());
                    for (vector, sum) in sums.iter_mut().enumerate() {
                        *sum = simd.load_first(head.v.at(key, column(vector)), lanes(vector)).mul_add(weight, *sum);
                    }
                }
                for (vector, &sum) in sums.iter().enumerate() {
                    self.normalize(sum, total).store_first(head.result.at(query, column(vector)), lanes(vector));
                }
            }
        }
    }
}

/// Whether a tile with these rows of `biases` would add nothing to queries that have these `peaks`, as under a causal mask.
#[inline(always)]
unsafe fn is_masked_out<S: Simd>(simd: S, biases: Rows, keys: usize, peaks: &[f32]) -> bool {
    const MASKED: f32 = -1e30;
    // The last query sees the most under a causal mask, and so settles most tiles at once.
    // SAFETY: the caller's promise that the biases may be read.
    unsafe {
        if !(biases.at(0, peaks.len() - 1).read() <= MASKED && peaks.iter().all(|&peak| peak > MASKED / 1e10)) {
            return false;
        }
        let mut unmasked = simd.splat(0.0);
        for lanes in chunks(0..peaks.len(), S::LANES) {
            for row in 0..keys {
                let bias = simd.load_first(biases.at(row, lanes.start), lanes.len());
                let ones = simd.load_first(Ptr::of(&[1.0; MOST_LANES]), lanes.len());
                unmasked = unmasked + S::V::select(bias.less_or_equal(simd.splat(MASKED)), simd.splat(0.0), ones);
            }
        }
        unmasked.sum() == 0.0
    }
}

/// Turns one vector's width of `keys` scores into weights relative to the highest score so far.
///
/// Updates that peak and the total weight, and leaves in `fade` how much the earlier weights have shrunk. If it
/// `rounds`, the weights of two keys share a row.
#[inline(always)]
unsafe fn advance_softmax<S: Simd>(
    simd: S,
    scores: Rows,
    keys: usize,
    rounds: bool,
    [peak, total, fade]: [Ptr<f32>; 3],
) {
    // SAFETY: the caller's promise.
    unsafe {
        let earlier = simd.load(peak);
        let (mut even, mut odd) = (earlier, simd.load(scores.at(keys - 1, 0)).max(earlier));
        for pair in 0..keys / 2 {
            (even, odd) = (simd.load(scores.at(2 * pair, 0)).max(even), simd.load(scores.at(2 * pair + 1, 0)).max(odd));
        }
        let highest = even.max(odd);
        let shrink = math::exp_negative(earlier - highest);
        let mut sum = simd.load(total) * shrink;
        for first in (0..keys.div_ceil(4)).map(|four| 4 * four) {
            let mut excess = [simd.splat(f32::NEG_INFINITY); 4];
            for (key, excess) in (first..).zip(&mut excess) {
                if key < keys {
                    *excess = simd.load(scores.at(key, 0)) - highest;
                }
            }
            let [a, b, c, d] = math::exp_negative_to(Quad::of(excess), rounds).split();
            if rounds {
                simd.pair_bf16(a, b).store(scores.at(first / 2, 0));
                simd.pair_bf16(c, d).store(scores.at(first / 2 + 1, 0));
            } else {
                for (key, weight) in (first..).zip([a, b, c, d]) {
                    weight.store(scores.at(key, 0));
                }
            }
            sum = sum + ((a + b) + (c + d));
        }
        highest.store(peak);
        sum.store(total);
        shrink.store(fade);
    }
}

impl<S: Simd> Kernel for Attention<S> {
    fn describe(&self) -> String {
        if self.rounds { "attention bf16" } else { "attention" }.to_owned()
    }

    fn scratch(&self, layouts: &[Strided]) -> usize {
        let (result, k) = (&layouts[0].shape, &layouts[2].shape);
        if Self::takes_dot_products(result[1]) { k[1] } else { Scratch::new::<S>(k[1], k[3], result[3]).end }
    }

    unsafe fn run(&self, frame: &Frame) -> Result<()> {
        let ([batch, queries, heads, width], [_, keys, groups, depth]) = (frame.shape(0), frame.shape(2));
        let (at, panels) = (Scratch::new::<S>(keys, depth, width), queries.div_ceil(S::PANEL));
        let cycles = batch * heads * queries.max(4) * keys * (depth + width + 16) / S::LANES / 2;
        frame.team.share(batch * heads * panels, cycles, &|tasks| {
            let (scratch, mut gathered) = (frame.scratch(tasks.worker), None);
            for task in tasks {
                let (index, first) = (task / panels, task % panels * S::PANEL);
                let (head, group) = (Self::head(frame, index / heads, index % heads), index / (heads / groups));
                // SAFETY: the caller's promise; each task has its own queries of its own head.
                unsafe {
                    if Self::takes_dot_products(queries) {
                        (0..queries).for_each(|query| {
                            self.simd.enter(
                                #[inline(always)]
                                || self.attend_one(&head, query, scratch),
                            )
                        });
                        continue;
                    }
                    if gathered.replace(group) != Some(group) {
                        self.gather(&head, &at, scratch);
                    }
                    self.simd.enter(
                        #[inline(always)]
                        || self.attend_panel(&head, first..queries.min(first + S::PANEL), &at, scratch),
                    );
                }
            }
        });
        Ok(())
    }
}
