//! Searches for the fastest way to compute one product.
//!
//! Each round compiles some candidates side by side. Half are the neighbours of the best so far, and half come from the
//! list that the estimates rank, so that the search is not caught where it began.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use corten_compile::{Gemm, Lines, Matrix};
use corten_ir::{DType, Result, Scalar, Tensor, ensure};

use super::Multiplier;
use super::choice::Choice;
use super::problem::Problem;
use crate::device::Place;
use crate::kernels::{Jobs, cores};
use crate::program::Steps;
use crate::templates::product::Tiling;
use crate::tuner::WORTHWHILE;

/// So many of the fastest candidates are timed again, for longer.
const FINALISTS: usize = 3;

#[derive(Clone, Debug)]
pub struct GemmTrial {
    /// The tiling and the number of parts, as JSON.
    pub kernel: String,
    pub seconds: f64,
}

#[derive(Clone, Debug)]
pub struct TunedGemm {
    /// What served the shape until now, and what does from now on.
    pub before: GemmTrial,
    pub after: GemmTrial,
    /// The candidates that gave the right result.
    pub trials: Vec<GemmTrial>,
    /// Those that did not compile or run, and those whose result was wrong.
    pub failed: usize,
    pub wrong: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct GemmProgress {
    /// The fraction of the budget that is spent.
    pub done: f64,
    pub trials: usize,
    pub best_seconds: f64,
}

/// Random factors on the device, and what their product must be.
struct Bench<'a> {
    multiplier: &'a Multiplier,
    problem: &'a Problem,
    ports: Vec<Place>,
    /// Freivalds' check: the result times these signs must be the left factor times the right one times the signs.
    signs: Vec<f64>,
    expected: Vec<f64>,
    /// What the result's buffer holds before each check, so that an element which is not written is noticed.
    poison: Vec<u8>,
}

/// Multiplies each of some dense matrices of this `shape` by its part of `vectors`.
fn times_vectors(matrices: &Tensor, lines: Lines, [batch, rows, columns]: [usize; 3], vectors: &[f64]) -> Vec<f64> {
    let (mut products, mut elements) = (vec![0.0; batch * rows], matrices.scalars().map(Scalar::float));
    for (product, vector) in products.chunks_mut(rows).zip(vectors.chunks(columns)) {
        if lines.are_columns {
            vector
                .iter()
                .for_each(|x| product.iter_mut().zip(&mut elements).for_each(|(sum, element)| *sum += element * x));
        } else {
            product
                .iter_mut()
                .for_each(|sum| *sum = vector.iter().zip(&mut elements).map(|(x, element)| element * x).sum());
        }
    }
    products
}

impl<'a> Bench<'a> {
    fn new(multiplier: &'a Multiplier, problem: &'a Problem) -> Result<Self> {
        let ([batch, rows, columns, depth], lines, dtype) =
            (problem.sizes(), problem.gemm.matrices, problem.class.dtype);
        let buffer = |lines: &Lines| multiplier.gpu.pool.allocate(lines.end * dtype.size()).map(Place::from);
        let (ports, mut rng) = (lines.iter().map(buffer).collect::<Result<Vec<_>>>()?, fastrand::Rng::with_seed(0));
        let signs: Vec<f64> = (0..batch * columns).map(|_| if rng.bool() { 1.0 } else { -1.0 }).collect();
        let mut expected = signs.clone();
        for (factor, shape) in [(1, [batch, depth, columns]), (0, [batch, rows, depth])] {
            let matrices = Tensor::from_fn(dtype, &shape, |_| (2.0 * rng.f64_inclusive() - 1.0).into())?;
            multiplier.gpu.device.write(&ports[factor], matrices.bytes())?;
            expected = times_vectors(&matrices, lines[factor], shape, &expected);
        }
        Ok(Self { multiplier, problem, ports, signs, expected, poison: vec![0xff; lines[2].end * dtype.size()] })
    }

    /// The steps of each choice whose kernels compile.
    fn compile(&self, choices: &[Choice]) -> Result<Vec<(Choice, Steps)>> {
        let gpu = &self.multiplier.gpu;
        gpu.fitted(|_| {
            let mut jobs = Jobs::new(gpu);
            let steps = |choice: &Choice| Ok((*choice, self.problem.steps(gpu, &mut jobs, choice)?));
            let all: Vec<(Choice, Steps)> = choices.iter().map(steps).collect::<Result<_>>()?;
            jobs.attempt();
            Ok(all.into_iter().filter(|(_, steps)| steps.is_loaded()).collect())
        })
    }

    fn is_right(&self, steps: &Steps, parts: usize) -> Result<bool> {
        let (device, gemm, dtype) = (&self.multiplier.gpu.device, &self.problem.gemm, self.problem.class.dtype);
        device.write(&self.ports[2], &self.poison)?;
        steps.enqueue(&self.problem.symbols(parts), &self.ports)?;
        let result = Tensor::filled(dtype, &gemm.shape(), |bytes| device.read(&self.ports[2], bytes))?;
        let epsilon = |dtype: DType| match dtype {
            DType::F64 => f64::EPSILON,
            DType::F32 => f32::EPSILON.into(),
            _ => half::f16::EPSILON.into(),
        };
        // The norm of a typical row, by the rounding of a long sum and then of the result.
        let (depth, columns) = (gemm.depth as f64, gemm.columns as f64);
        let tolerance = (depth * columns).sqrt()
            * (8.0 * epsilon(dtype.accumulator()) * (depth + columns).sqrt() + 2.0 * epsilon(dtype));
        let found = times_vectors(&result, gemm.matrices[2], gemm.shape(), &self.signs);
        Ok(found.iter().zip(&self.expected).all(|(found, expected)| (found - expected).abs() <= tolerance))
    }

    /// The seconds for each of many products that follow each other: the median of five runs of about `span`.
    fn time(&self, steps: &Steps, parts: usize, span: Duration) -> Result<f64> {
        let (symbols, device) = (self.problem.symbols(parts), &self.multiplier.gpu.device);
        let each = |count: usize| -> Result<f64> {
            let start = Instant::now();
            (0..count).try_for_each(|_| steps.enqueue(&symbols, &self.ports))?;
            device.finish().map(|()| start.elapsed().as_secs_f64() / count as f64)
        };
        let count = |seconds: f64| (span.as_secs_f64() / seconds).ceil() as usize;
        let rough = each(1).and_then(|first| each(count(4.0 * first)))?;
        if rough > 20.0 * span.as_secs_f64() {
            return Ok(rough);
        }
        let mut samples: Vec<f64> = (0..5).map(|_| each(count(rough))).collect::<Result<_>>()?;
        Ok(*samples.select_nth_unstable_by(2, f64::total_cmp).1)
    }
}

impl Choice {
    fn neighbours(self) -> Vec<Self> {
        let Tiling::Plain(tiling) = self.tiling else { return Vec::new() };
        let splits =
            [self.parts + 1, self.parts - 1, self.parts * 2, self.parts / 2].map(|parts| Self { parts, ..self });
        splits
            .into_iter()
            .chain(tiling.neighbours().into_iter().map(|tiling| Self { tiling: Tiling::Plain(tiling), ..self }))
            .collect()
    }

    fn timed(&self, seconds: f64) -> GemmTrial {
        GemmTrial { kernel: serde_json::to_string(self).expect("a choice's keys are strings"), seconds }
    }
}

impl Multiplier {
    /// The dense product of the same shape.
    pub(super) fn dense(&self, gemm: &Gemm, dtype: DType, beta: f64, is_in_place: bool) -> Result<Problem> {
        ensure!(
            ![gemm.batch, gemm.m, gemm.n, gemm.k].contains(&0),
            Input,
            "a product with a size of zero needs no kernel"
        );
        let [a, b, c] =
            [gemm.a, gemm.b, gemm.c].map(|Matrix { transposed, .. }| Matrix { transposed, ..Matrix::default() });
        Problem::new(
            &Gemm { a, b, c, alpha: 1.0, beta, ..*gemm }.by_rows()?,
            dtype,
            is_in_place,
            self.gpu.device.target(),
        )
    }

    /// Tries kernels for about `budget`, and saves the best in the cache, where it serves this shape and those near it.
    /// With no budget, it only checks and times the kernel that serves the shape now.
    pub fn tune(
        &self,
        gemm: &Gemm,
        dtype: DType,
        budget: Duration,
        mut progress: impl FnMut(GemmProgress),
    ) -> Result<TunedGemm> {
        const BRIEF: Duration = Duration::from_micros(500);
        const LONG: Duration = Duration::from_millis(10);
        if !budget.is_zero() {
            self.records.read().shelf.check_writable()?;
        }
        let (problem, start) = (self.dense(gemm, dtype, 0.0, false)?, Instant::now());
        let (prepared, present, bench) = (self.prepare(&problem)?, self.choose(&problem)?, Bench::new(self, &problem)?);
        ensure!(bench.is_right(&prepared.steps, present.parts)?, Backend, "the device computes this product wrongly");

        let (target, mut tried) = (self.gpu.target(), HashSet::from([present]));
        let mut timed = vec![(present, bench.time(&prepared.steps, present.parts, BRIEF)?)];
        let (mut ranked, mut failed, mut wrong, mut round) = (None, 0, 0, 2);
        while start.elapsed() < budget {
            let (done, begun) = (start.elapsed().div_duration_f64(budget), Instant::now());
            progress(GemmProgress { done, trials: timed.len(), best_seconds: timed[0].1 });
            let near = timed.iter().flat_map(|(choice, _)| choice.neighbours());
            let is_new = |choice: &Choice| tried.insert(*choice) && problem.admits(choice, &target);
            let mut choices: Vec<Choice> = near.filter(is_new).take(round / 2).collect();
            let ranked = ranked.get_or_insert_with(|| problem.choices(&target).into_iter());
            choices.extend(ranked.filter(|choice| tried.insert(*choice)).take(round - choices.len()));
            if choices.is_empty() {
                break;
            }
            let compiled = bench.compile(&choices)?;
            failed += choices.len() - compiled.len();
            for (choice, steps) in &compiled {
                let seconds =
                    || bench.is_right(steps, choice.parts)?.then(|| bench.time(steps, choice.parts, BRIEF)).transpose();
                match seconds() {
                    Ok(Some(seconds)) => timed.push((*choice, seconds)),
                    Ok(None) => wrong += 1,
                    Err(_) => failed += 1,
                }
            }
            timed.sort_by(|a, b| a.1.total_cmp(&b.1));
            // Some drivers compile one kernel at a time, and a long round would leave no time to climb.
            round = if begun.elapsed() < budget / 32 { 2 * round } else { round / 2 }.min(cores()).max(2);
        }

        let before = bench.time(&prepared.steps, present.parts, LONG)?;
        let finalists: Vec<Choice> =
            timed.iter().map(|trial| trial.0).take(FINALISTS).filter(|&choice| choice != present).collect();
        let mut best = (present, before);
        for (choice, steps) in bench.compile(&finalists)? {
            let seconds = bench.time(&steps, choice.parts, LONG)?;
            if seconds < best.1.min(before / WORTHWHILE) {
                best = (choice, seconds);
            }
        }
        if !budget.is_zero() {
            self.records.write().keep(&problem, best.0, best.1)?;
            self.prepared.take();
        }
        let trials = timed.iter().map(|(choice, seconds)| choice.timed(*seconds)).collect();
        Ok(TunedGemm { before: present.timed(before), after: best.0.timed(best.1), trials, failed, wrong })
    }
}
