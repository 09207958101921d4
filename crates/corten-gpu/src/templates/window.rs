//! Depthwise convolution and pooling: each thread slides a window over a few channels of a few pixels.

use corten_ir::{DType, Dim, Reduction, Window, dims};

use super::position::{Digit, all_inside, along_last, regroup};
use super::scalar::binary;
use super::source::slide;
use super::{Context, Sink, Source, Stored, Template, lanes_dividing, octaves, ranked};
use crate::lang::{Array, Geometry, Val, Var, await_inputs, barrier, block, computed_as, hoist_loads, index};
use crate::lang::{repeat, thread, when};

/// Up to this many taps are straight code, in which neighbouring outputs share their loads.
const MOST_UNROLLED: usize = 49;

#[derive(Hash)]
pub struct Slide {
    pub reduction: Reduction,
    pub dtype: DType,
    pub window: Window,
    pub image: Vec<Dim>,
    pub output: Vec<Dim>,
    pub source: Source,
    /// `[taps, channels]`, for a convolution.
    pub weights: Option<Source>,
    pub sink: Sink,
    /// Receives the sum of the results over each block's pixels, as `[images, parts, channels]`.
    pub sums: Option<Stored>,
}

#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    /// Channels for each thread.
    lanes: usize,
    /// Outputs for each thread along the last two spatial axes.
    tile: [usize; 2],
    /// A block's threads: across channels, and across tiles.
    across: usize,
    along: usize,
    /// Tiles that each thread computes one after the other.
    rounds: usize,
}

impl Tiling {
    /// The outputs for each thread along each spatial axis.
    fn extents(&self, output: &[Dim]) -> Vec<usize> {
        (0..output.len() - 2).rev().map(|from_last| self.tile.into_iter().rev().nth(from_last).unwrap_or(1)).collect()
    }

    /// How many tiles cover each spatial axis.
    fn tiles(&self, output: &[Dim]) -> Vec<Dim> {
        self.extents(output).into_iter().zip(&output[1..]).map(|(tile, size)| size.ceil_div(tile)).collect()
    }

    /// How many blocks share an image's pixels.
    pub fn parts(&self, output: &[Dim]) -> Dim {
        self.tiles(output).into_iter().product::<Dim>().ceil_div(self.along * self.rounds)
    }
}

impl Slide {
    fn channels(&self) -> &Dim {
        &self.output[self.output.len() - 1]
    }

    fn blocks(&self, tiling: &Tiling) -> [Dim; 3] {
        [self.output[0].clone(), tiling.parts(&self.output), self.channels().ceil_div(tiling.across * tiling.lanes)]
    }

    fn each_tap(&self, earlier: &[Val], visit: &dyn Fn(&[Val])) {
        let rest = &self.window.kernel[earlier.len()..];
        let next = |tap: Val| self.each_tap(&[earlier, &[tap]].concat(), visit);
        match rest {
            [] => visit(earlier),
            _ if rest.iter().product::<usize>() > MOST_UNROLLED => repeat(0, rest[0], 1, next),
            _ => (0..rest[0]).map(index).for_each(next),
        }
    }

    /// Computes and writes tile `number`, and returns the sums of its results.
    fn compute(&self, tiling: &Tiling, image: &Digit, number: Digit, channel: &Digit) -> Vec<Val> {
        let (tile, lanes) = (tiling.extents(&self.output), tiling.lanes);
        let corner = regroup(std::slice::from_ref(&number), &tiling.tiles(&self.output));
        let pixel = |within: usize| -> Vec<Digit> {
            let within = regroup(&[Digit::new(index(within), tile.iter().product::<usize>())], &dims(&tile));
            let digit = |axis: usize| {
                let value = corner[axis].value * tile[axis] + within[axis].value;
                let digit = Digit::tiled(value, &self.output[1 + axis], tile[axis]);
                Digit { inside: digit.inside & number.inside, ..digit }
            };
            [image.clone()].into_iter().chain((0..tile.len()).map(digit)).chain([channel.clone()]).collect()
        };
        let pixels: Vec<Vec<Digit>> = (0..tile.iter().product()).map(pixel).collect();
        let neutral = Val::constant(computed_as(self.dtype), self.reduction.identity(self.dtype));
        let totals: Vec<Vec<Var>> = pixels.iter().map(|_| (0..lanes).map(|_| Var::new(neutral)).collect()).collect();
        self.each_tap(&[], &|taps| {
            for (pixel, totals) in pixels.iter().zip(&totals) {
                let mut first = pixel.clone();
                for (axis, &tap) in taps.iter().enumerate() {
                    let input = slide(&self.window, axis, pixel[1 + axis].value, tap, &self.image[1 + axis]);
                    let overhangs = pixel[1 + axis].inside != Val::TRUE;
                    first[1 + axis] = if overhangs { Digit::checked(input.value, input.size) } else { input };
                }
                for (lane, total) in totals.iter().enumerate() {
                    let at = along_last(&first, lane);
                    let value = self.source.read_or_zero(&at, Val::TRUE);
                    total.update(|total| match self.weight(taps, channel.step(lane)) {
                        Some(weight) => value.mul_add(weight, total),
                        None => binary(self.reduction.combine(), total, all_inside(&at).select(value, neutral)),
                    });
                }
            }
        });
        let mut sums = vec![Val::float(0.0); lanes];
        for (pixel, totals) in pixels.iter().zip(totals) {
            let results = self.sink.write(pixel, &totals.into_iter().map(Var::get).collect::<Vec<_>>());
            for (sum, result) in sums.iter_mut().zip(results).filter(|_| self.sums.is_some()) {
                *sum = *sum + all_inside(pixel).select(result, 0.0);
            }
        }
        sums
    }

    fn weight(&self, taps: &[Val], channel: Digit) -> Option<Val> {
        let taps = taps.iter().zip(&self.window.kernel).map(|(&tap, &size)| Digit::new(tap, size));
        Some(self.weights.as_ref()?.read(&taps.chain([channel]).collect::<Vec<_>>()))
    }

    /// Adds up what the block's threads hold for each channel.
    fn write_sums(&self, to: Stored, tiling: &Tiling, [image, part, slice]: [Digit; 3], sums: &[Val]) {
        let (width, threads) = (tiling.across * tiling.lanes, tiling.across * tiling.along);
        let shared = Array::shared(DType::F32, threads * tiling.lanes);
        shared.store(thread() * tiling.lanes, sums);
        barrier();
        repeat(thread(), width, threads, |column| {
            let of = |row: usize| shared.load_run(column + row * width, 1)[0];
            let channel = Digit::tiled(slice.value * width + column, self.channels(), width);
            Sink::plain(to).write(&[image, part, channel], &[(1..tiling.along).fold(of(0), |sum, row| sum + of(row))]);
        });
    }
}

impl Template for Slide {
    type Tiling = Tiling;

    fn tilings(&self, context: &Context) -> Vec<Tiling> {
        let (channels, kernel) = (context.size(self.channels()), &self.window.kernel);
        let (taps, outputs) = (kernel.iter().product::<usize>(), context.size(&self.output.iter().product()));
        let widest = lanes_dividing(self.channels(), 8);
        let mut tilings = Vec::new();
        for lanes in [8, 4, 2, 1].into_iter().filter(|&lanes| lanes <= widest && 4 * lanes >= widest) {
            let groups = channels / lanes;
            let dividing =
                (1..=groups.min(128 / lanes).min(context.block())).rfind(|&across| groups.is_multiple_of(across));
            let across = dividing.filter(|&across| across >= groups.min(4)).unwrap_or(16);
            for tile in [[1, 1], [1, 2], [2, 2], [1, 4], [2, 4], [4, 4], [1, 7], [2, 7]] {
                let fits = tile[0] * tile[1] * lanes <= 64 && (tile[0] == 1 || kernel.len() > 1);
                for (threads, rounds) in [(128, 1), (256, 1), (128, 4)].into_iter().filter(|_| fits) {
                    let most = (threads.min(context.block()) / across).max(1);
                    let tiling = Tiling { lanes, tile, across, along: most, rounds };
                    // Blocks of equal length, as few as these threads allow.
                    let tiles = context.size(&tiling.tiles(&self.output).into_iter().product());
                    let along = if self.output.iter().all(|size| size.as_fixed().is_some()) {
                        tiles.div_ceil(tiles.div_ceil(most * rounds) * rounds)
                    } else {
                        most
                    };
                    tilings.push(Tiling { along, ..tiling });
                }
            }
        }
        // More work for a thread saves loads, once there are threads enough to hide their latency.
        let share = (outputs / (context.target.units * 320)).clamp(if taps > 9 { 8 } else { 4 }, 24);
        ranked(tilings, |tiling| {
            let (threads, work) = (tiling.across * tiling.along, tiling.tile[0] * tiling.tile[1] * tiling.lanes);
            let started = context.size(&self.blocks(tiling).into_iter().product()) * threads.next_multiple_of(32);
            let waste = (started * work * tiling.rounds) as f64 / outputs as f64;
            // A square tile shares the most loads.
            let flatness = f64::from(tiling.tile[0] == 1 && share > 4);

            octaves(work, share)
                + 4.0 * waste.log2()
                + octaves(tiling.lanes, 2)
                + 0.5 * flatness
                + 0.5 * octaves(threads, 128)
                + 0.2 * octaves(tiling.rounds, if share == 24 && taps > 9 { 4 } else { 1 })
        })
    }

    fn trace(&self, tiling: &Tiling) -> Geometry {
        let (&Tiling { lanes, across, along, rounds, .. }, blocks) = (tiling, self.blocks(tiling));
        let [image, part, slice] = [0, 1, 2]
            .map(|axis| regroup(&[Digit::new(block(), blocks.iter().product::<Dim>())], &blocks).swap_remove(axis));
        let (row, column) = thread().div_rem(across);
        let channel = Digit::tiled((slice.value * across + column) * lanes, self.channels(), across * lanes);
        let tiles: Dim = tiling.tiles(&self.output).into_iter().product();
        let number = |round: Val| Digit::tiled((part.value * rounds + round) * along + row, &tiles, along * rounds);
        if self.window.kernel.iter().product::<usize>() * lanes <= 72 {
            hoist_loads(|| self.compute(tiling, &image, number(index(0)), &channel));
        }
        await_inputs();
        let sums: Vec<Var> = (0..lanes).map(|_| Var::new(Val::float(0.0))).collect();
        repeat(0, rounds, 1, |round| {
            when(number(round).inside, || {
                let more = self.compute(tiling, &image, Digit::new(number(round).value, &tiles), &channel);
                sums.iter().zip(more).for_each(|(sum, more)| sum.update(|sum| sum + more));
            });
        });
        if let Some(to) = self.sums {
            self.write_sums(to, tiling, [image, part, slice], &sums.into_iter().map(Var::get).collect::<Vec<_>>());
        }
        let threads = across * along;
        Geometry {
            resident: (384 / threads.next_multiple_of(32)).max(1),
            ..Geometry::new(threads, blocks.into_iter().product())
        }
    }

    fn sink(&self) -> &Sink {
        &self.sink
    }

    fn describe(&self) -> String {
        let name = if self.weights.is_some() { "depthwise conv" } else { "pool" };
        let sums = if self.sums.is_some() { ", summed" } else { "" };
        format!("{name} {:?} by {:?} to {:?}{sums}", self.window.kernel, self.window.strides, self.output)
    }
}
