//! A mean over pixels and two small dense layers in one kernel, as in squeeze-and-excitation.

use corten_ir::{Binary, DType, Dim};

use super::across::Team;
use super::position::Digit;
use super::{Context, Sink, Source, Template, octaves, ranked};
use crate::lang::{
    Array, Geometry, Operand, Val, Var, await_inputs, barrier, block, hoist_loads, index, repeat, thread, when,
};

/// Consecutive weights for each thread.
pub const LANES: usize = 8;

#[derive(Hash)]
pub struct Gate {
    pub images: Dim,
    pub parts: Dim,
    pub pixels: Dim,
    /// The widths of the input, the hidden layer and the result. The first is a multiple of [`LANES`].
    pub widths: [usize; 3],
    /// `[images, parts, input width]`: sums that together cover all pixels.
    pub sums: Source,
    /// `[outputs, inputs]` for each layer.
    pub weights: [Source; 2],
    pub activation: Source,
    pub sink: Sink,
}

#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    threads: usize,
    /// Blocks for each image. Each computes all of the hidden layer, and a slice of the result.
    slices: usize,
}

impl Gate {
    /// Leaves the sums over all parts at the start of the array.
    fn total(&self, image: &Digit, threads: usize) -> Array {
        let (width, vectors) = (self.widths[0], self.widths[0] / 4);
        let rows = (threads / vectors).clamp(1, self.parts.as_fixed().map_or(32, |parts| parts.min(32) as usize));
        let shared = Array::shared(DType::F32, rows * width);
        repeat(thread(), rows * vectors, threads, |task| {
            const UNROLL: usize = 8;
            let ((row, vector), sums) = (task.div_rem(vectors), [(); 4].map(|()| Var::new(Val::float(0.0))));
            let unroll = self.parts.as_fixed().map_or(UNROLL, |parts| (parts as usize).div_ceil(rows).min(2 * UNROLL));
            repeat(0, &self.parts, rows * unroll, |first| {
                for (step, (lane, sum)) in
                    (0..unroll).flat_map(|step| sums.iter().enumerate().map(move |sum| (step, sum)))
                {
                    let part = Digit::checked(first + step * rows + row, &self.parts);
                    let at = [image.clone(), part, Digit::new(vector * 4 + lane, width)];
                    sum.update(|sum| sum + self.sums.read_or_zero(&at, Val::TRUE));
                }
            });
            shared.store(task * 4, &sums.map(Var::get));
        });
        barrier();
        if rows > 1 {
            repeat(thread(), width, threads, |column| {
                let of = |row: usize| shared.load_run(column + row * width, 1)[0];
                shared.store(column, &[(1..rows).fold(of(0), |sum, row| sum + of(row))]);
            });
            barrier();
        }
        shared
    }

    /// Gives `finish` the `count` outputs of a layer from `first` on. `inputs` is padded with zeros to whole vectors.
    fn layer(
        &self,
        layer: usize,
        inputs: Array,
        threads: usize,
        first: Val,
        count: usize,
        finish: impl Fn(Digit, Val),
    ) {
        let (depth, outputs) = (self.widths[layer], self.widths[layer + 1]);
        let members = (1 << (threads / count).max(1).ilog2()).min(depth.div_ceil(LANES).next_power_of_two()).min(32);
        let team = Team { members, stride: 1, block: threads };
        for start in (0..count).step_by(threads / members) {
            let own = thread() / members + start;
            let output =
                Digit { inside: own.below(count) & (first + own).below(outputs), ..Digit::new(first + own, outputs) };
            let mut sums = [Val::float(0.0); 2];
            for start in (0..depth).step_by(members * LANES) {
                let input = Digit::tiled(team.member() * LANES + start, depth, members * LANES);
                let values = inputs.load_run(input.inside.select(input.value / LANES, 0) * LANES, LANES);
                for (lane, value) in values.into_iter().enumerate() {
                    let weight = self.weights[layer].read_or_zero(&[output.clone(), input.step(lane)], Val::TRUE);
                    sums[lane % 2] = value.mul_add(weight, sums[lane % 2]);
                }
            }
            let sum = team.combine(Binary::Add, &[sums[0] + sums[1]])[0];
            finish(Digit { inside: output.inside & team.member().equals(0), ..output }, sum);
        }
    }
}

impl Template for Gate {
    type Tiling = Tiling;

    fn tilings(&self, context: &Context) -> Vec<Tiling> {
        let sizes = [128, 256, 512, 1024].into_iter().map(|threads: usize| threads.min(context.target.threads));
        let tilings = sizes.flat_map(|threads| [1, 2, 4, 8].map(|slices| Tiling { threads, slices }));
        // Many parts to add up call for many threads; many weights, for many registers.
        let threads = if context.size(&self.parts) > 16 { 512 } else { 256 };
        let slices = (context.target.units / context.size(&self.images)).min(self.widths[2] / 128).max(1);
        ranked(tilings, |tiling| octaves(tiling.threads, threads) + octaves(tiling.slices, slices))
    }

    fn trace(&self, &Tiling { threads, slices }: &Tiling) -> Geometry {
        let ([_, hidden, width], image) = (self.widths, Digit::new(block() / slices, &self.images));
        let (padded, count) = (hidden.next_multiple_of(LANES), width.div_ceil(slices));
        let (activations, share) =
            (Array::shared(DType::F32, padded), Val::float(1.0) / (&self.pixels).typed(DType::F32));
        when((thread() + hidden).below(padded), || activations.store(thread() + hidden, &[Val::float(0.0)]));
        let first = |totals: Array| {
            self.layer(0, totals, threads, index(0), hidden, |unit, sum| {
                let active = self.activation.finish(&[image.clone(), unit.clone()], sum * share);
                activations.store_guarded(unit.value, &[active], &[unit.inside]);
            });
        };
        let second = || {
            self.layer(1, activations, threads, block() % slices * count, count, |column, sum| {
                self.sink.write(&[image.clone(), column], &[sum]);
            });
        };
        hoist_loads(|| (first(activations), second()));
        await_inputs();
        first(self.total(&image, threads));
        barrier();
        second();
        Geometry::new(threads, &self.images * slices)
    }

    fn sink(&self) -> &Sink {
        &self.sink
    }

    fn describe(&self) -> String {
        format!("gate {:?} × {:?}", self.images, self.widths)
    }
}
