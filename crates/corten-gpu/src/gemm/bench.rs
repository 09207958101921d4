//! Checks and times the kernels for one product.

use std::time::{Duration, Instant};

use corten_compile::Lines;
use corten_ir::{DType, Result, Scalar, Tensor};

use super::choice::Choice;
use super::problem::Problem;
use crate::Gpu;
use crate::device::Place;
use crate::kernels::Jobs;
use crate::program::Steps;

/// Random factors on the device, and what their product must be.
pub struct Bench<'a> {
    gpu: &'a Gpu,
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
    pub fn new(gpu: &'a Gpu, problem: &'a Problem) -> Result<Self> {
        let ([batch, rows, columns, depth], lines, dtype) =
            (problem.sizes(), problem.gemm.matrices, problem.class.dtype);
        let buffer = |lines: &Lines| gpu.pool.allocate(lines.end * dtype.size()).map(Place::from);
        let (ports, mut rng) = (lines.iter().map(buffer).collect::<Result<Vec<_>>>()?, fastrand::Rng::with_seed(0));
        let signs: Vec<f64> = (0..batch * columns).map(|_| if rng.bool() { 1.0 } else { -1.0 }).collect();
        let mut expected = signs.clone();
        for (factor, shape) in [(1, [batch, depth, columns]), (0, [batch, rows, depth])] {
            let matrices = Tensor::from_fn(dtype, &shape, |_| (2.0 * rng.f64_inclusive() - 1.0).into())?;
            gpu.device.write(&ports[factor], matrices.bytes())?;
            expected = times_vectors(&matrices, lines[factor], shape, &expected);
        }
        Ok(Self { gpu, problem, ports, signs, expected, poison: vec![0xff; lines[2].end * dtype.size()] })
    }

    /// The steps of each choice whose kernels compile.
    pub fn compile(&self, choices: &[Choice]) -> Result<Vec<(Choice, Steps)>> {
        let gpu = self.gpu;
        gpu.fitted(|_| {
            let mut jobs = Jobs::new(gpu);
            let steps = |choice: &Choice| Ok((*choice, self.problem.steps(gpu, &mut jobs, choice)?));
            let all: Vec<(Choice, Steps)> = choices.iter().map(steps).collect::<Result<_>>()?;
            jobs.attempt();
            Ok(all.into_iter().filter(|(_, steps)| steps.is_loaded()).collect())
        })
    }

    pub fn is_right(&self, steps: &Steps, parts: usize) -> Result<bool> {
        let (device, gemm, dtype) = (&self.gpu.device, &self.problem.gemm, self.problem.class.dtype);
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
    pub fn time(&self, steps: &Steps, parts: usize, span: Duration) -> Result<f64> {
        let (symbols, device) = (self.problem.symbols(parts), &self.gpu.device);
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
