//! Attention with a running softmax, so that the scores never reach memory.

use corten_ir::{Binary, DType, Dim, Real};

use super::across::Team;
use super::position::Digit;
use super::{Context, Sink, Source, Template, flash};
use crate::lang::{Array, Geometry, Val, Var, await_inputs, barrier, block, math, repeat, thread};

/// See [`corten_ir::Op::Attention`] for the shapes.
#[derive(Hash)]
pub struct Attention {
    pub batch: Dim,
    pub queries: Dim,
    pub keys: Dim,
    pub heads: Dim,
    pub groups: Dim,
    pub depth: usize,
    pub width: usize,
    pub q: Source,
    pub k: Source,
    pub v: Source,
    pub bias: Option<Source>,
    pub scale: Real,
    pub nan_is_zero: bool,
    /// The type in which tensor cores may multiply.
    pub half: Option<DType>,
    pub sink: Sink,
}

#[derive(Clone, Debug)]
pub enum Tiling {
    Plain { threads: usize },
    Flash(flash::Tiling),
}

/// What a block works on.
pub(super) struct Head {
    pub batch: Digit,
    pub head: Digit,
    pub group: Digit,
    pub first_query: Val,
}

/// The running maximum and sum of one query's softmax.
pub(super) struct Running {
    peak: Var,
    pub total: Var,
}

impl Running {
    pub fn new() -> Self {
        Self { peak: Var::new(Val::float(f64::NEG_INFINITY)), total: Var::new(Val::float(0.0)) }
    }

    /// Turns more `scores`, which are still to be multiplied by the positive `scale`, into weights. Returns the factor
    /// for all that was summed before. Each of `team` has other scores, and keeps its own total.
    pub fn absorb(&self, scores: &mut [Val], scale: Option<f64>, team: Team) -> Val {
        let old = self.peak.get();
        let peak = team.combine(Binary::Max, &[scores.iter().fold(old, |peak, &score| peak.max(score))])[0];
        self.peak.set(peak);
        let peak = peak.equals(f64::NEG_INFINITY).select(Val::float(0.0), peak);
        let log2_e = std::f64::consts::LOG2_E;
        // A mask near the lowest float would overflow if it were scaled before the peak is taken off.
        let weight = |score: Val| match scale {
            Some(scale) => math::exp2(score.mul_add(scale * log2_e, peak * (-scale * log2_e))),
            None => math::exp2((score - peak) * log2_e),
        };
        scores.iter_mut().for_each(|score| *score = weight(*score));
        self.total.update(|total| scores.iter().fold(total * weight(old), |total, &weight| total + weight));
        weight(old)
    }
}

impl Attention {
    pub(super) fn blocks(&self, queries_per_block: usize) -> Dim {
        &self.batch * &self.heads * self.queries.ceil_div(queries_per_block)
    }

    /// For the one of [`blocks`](Self::blocks) with this `number`.
    pub(super) fn head(&self, number: Val, queries_per_block: usize) -> Head {
        let (rest, tile) = number.div_rem(&self.queries.ceil_div(queries_per_block));
        let (batch, head) = rest.div_rem(&self.heads);
        Head {
            batch: Digit::new(batch, &self.batch),
            head: Digit::new(head, &self.heads),
            group: Digit::new(head / &(&self.heads / &self.groups), &self.groups),
            first_query: tile * queries_per_block,
        }
    }

    /// The scale, if [`Running::absorb`] can apply it.
    pub(super) fn late_scale(&self) -> Option<f64> {
        (self.bias.is_none() && self.scale.0 > 0.0).then_some(self.scale.0)
    }

    pub(super) fn score(&self, head: &Head, query: &Digit, key: &Digit, product: Val) -> Val {
        let score = match &self.bias {
            Some(bias) => {
                let at = [&head.batch, &head.head, query, key].map(Digit::clone);
                product.mul_add(self.scale.0, bias.read(&at))
            }
            None if self.late_scale().is_some() => product,
            None => product * self.scale.0,
        };
        key.inside.select(score, f64::NEG_INFINITY)
    }

    pub(super) fn normalized(&self, sum: Val, total: Val) -> Val {
        let result = sum * math::reciprocal(total);
        if self.nan_is_zero { Val::float(0.0).below(total).select(result, 0.0) } else { result }
    }

    /// Eight threads share a query: first each takes other keys, then other columns of the values.
    fn trace_plain(&self, threads: usize) -> Geometry {
        const TEAM: usize = 8;
        const LANES: usize = 4;
        const KEYS: usize = TEAM * LANES;
        // Values wider than a team's registers are shared out among blocks, each of which computes all the scores.
        let span = self.width.next_multiple_of(KEYS).min(16 * KEYS);
        let (number, part) = block().div_rem(self.width.div_ceil(span));
        let (team, head) = (Team { members: TEAM, stride: 1, block: threads }, self.head(number, threads / TEAM));
        let query = Digit::tiled(head.first_query + thread() / TEAM, &self.queries, threads / TEAM);
        let of_query = |last: Digit| [head.batch.clone(), query.clone(), head.head.clone(), last];
        let of_key =
            |key: Val, last: Digit| [head.batch.clone(), Digit::tiled(key, &self.keys, KEYS), head.group.clone(), last];
        let column = |run: usize| Digit::tiled(part * span + team.member() * LANES + run * KEYS, self.width, span);
        let zeros = || [(); LANES].map(|()| Var::new(Val::float(0.0)));
        let sums: Vec<[Var; LANES]> = (0..span / KEYS).map(|_| zeros()).collect();
        let (weights, running) = (Array::shared(DType::F32, threads * LANES), Running::new());
        await_inputs();
        repeat(0, &self.keys, KEYS, |first_key| {
            let (own_key, products) = (first_key + team.member() * LANES, zeros());
            repeat(0, self.depth, 2 * LANES, |start| {
                for along in (0..2 * LANES).map(|lane| Digit::tiled(start + lane, self.depth, 2 * LANES)) {
                    let q = self.q.read_or_zero(&of_query(along.clone()), Val::TRUE);
                    for (lane, product) in products.iter().enumerate() {
                        let k = self.k.read_or_zero(&of_key(own_key + lane, along.clone()), Val::TRUE);
                        product.update(|product| q.mul_add(k, product));
                    }
                }
            });
            let mut scores: [Val; LANES] = std::array::from_fn(|lane| {
                self.score(&head, &query, &Digit::tiled(own_key + lane, &self.keys, KEYS), products[lane].get())
            });
            let factor = running.absorb(&mut scores, self.late_scale(), team);
            sums.iter().flatten().for_each(|sum| sum.update(|sum| sum * factor));
            weights.store(thread() * LANES, &scores);
            barrier();
            repeat(0, KEYS, LANES, |start| {
                for (step, weight) in weights.load_run(thread() / TEAM * KEYS + start, LANES).into_iter().enumerate() {
                    for (at, sum) in sums.iter().flatten().enumerate() {
                        let at = of_key(first_key + start + step, column(at / LANES).step(at % LANES));
                        sum.update(|sum| weight.mul_add(self.v.read_or_zero(&at, Val::TRUE), sum));
                    }
                }
            });
            barrier();
        });
        let total = team.combine(Binary::Add, &[running.total.get()])[0];
        for (run, sums) in sums.iter().enumerate() {
            self.sink.write(&of_query(column(run)), &sums.map(|sum| self.normalized(sum.get(), total)));
        }
        Geometry::new(threads, self.blocks(threads / TEAM) * self.width.div_ceil(span))
    }
}

impl Template for Attention {
    type Tiling = Tiling;

    fn tilings(&self, context: &Context) -> Vec<Tiling> {
        let flash: Vec<Tiling> = flash::tilings(self, context).into_iter().map(Tiling::Flash).collect();
        let threads = (8 * context.size(&self.queries)).next_power_of_two().clamp(32, 128).min(context.block());
        if flash.is_empty() { vec![Tiling::Plain { threads }] } else { flash }
    }

    fn trace(&self, tiling: &Tiling) -> Geometry {
        match tiling {
            Tiling::Plain { threads } => self.trace_plain(*threads),
            Tiling::Flash(tiling) => flash::trace(self, tiling),
        }
    }

    fn sink(&self) -> &Sink {
        &self.sink
    }

    fn describe(&self) -> String {
        format!(
            "attention {:?} × {:?} heads, {:?} × {:?} × {}",
            self.batch, self.heads, self.queries, self.keys, self.depth
        )
    }
}
