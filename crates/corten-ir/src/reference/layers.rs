//! The meaning of reductions, matrix products, norms, softmax and attention.

use alloc::vec::Vec;

use super::{binary, floats};
use crate::{Binary, Reduction, Result, Scalar, Strided, Tensor, fallible};

pub(super) fn reduce(reduction: Reduction, x: &Tensor, axes: &[usize], shape: &[usize]) -> Result<Tensor> {
    let strides = Strided::dense(x.shape()).strides;
    let starts = Strided { shape: shape.to_vec(), strides: strides.clone(), offset: 0 };
    let (sizes, steps) = axes.iter().map(|&axis| (x.shape()[axis], strides[axis])).unzip();
    let folded = Strided { shape: sizes, strides: steps, offset: 0 };
    Tensor::from_fn(x.dtype(), shape, |index| {
        let start = starts.position(index);
        let elements = (0..folded.count()).map(|at| x.get((start + folded.position(at)) as usize));
        let total =
            elements.fold(reduction.identity(x.dtype()), |total, next| binary(reduction.combine(), total, next));
        match reduction {
            Reduction::Mean => binary(Binary::Div, total, Scalar::Int(folded.count() as i128)),
            _ => total,
        }
    })
}

/// Two tensors whose elements are multiplied in pairs and summed: exactly for integers, in `f64` for floats.
pub(super) enum Factors {
    Floats(Vec<f64>, Vec<f64>),
    Integers(Vec<i128>, Vec<i128>),
}

impl Factors {
    pub fn new(a: &Tensor, b: &Tensor) -> Result<Self> {
        let integers = |x: &Tensor| fallible::collect(x.scalars().map(Scalar::int));
        Ok(match a.dtype().is_float() {
            true => Self::Floats(floats(a)?, floats(b)?),
            false => Self::Integers(integers(a)?, integers(b)?),
        })
    }

    pub fn dot(&self, pairs: impl Iterator<Item = (usize, usize)>) -> Scalar {
        match self {
            Self::Floats(a, b) => pairs.fold(0.0, |sum, (i, j)| sum + a[i] * b[j]).into(),
            Self::Integers(a, b) => Scalar::Int(pairs.fold(0, |sum, (i, j)| a[i].wrapping_mul(b[j]).wrapping_add(sum))),
        }
    }

    /// The [`dot`](Self::dot) of `pairs`, and of those moved along the second tensor, one for each of `results`. Going
    /// through memory in order lets a real model be checked in seconds.
    pub fn dots(&self, pairs: impl Iterator<Item = (usize, usize)> + Clone, results: &mut [Scalar]) {
        fn sums<T: Copy + Default>(
            (a, b): (&[T], &[T]),
            pairs: impl Iterator<Item = (usize, usize)>,
            count: usize,
            add_product: impl Fn(T, T, T) -> T,
        ) -> impl Iterator<Item = T> {
            let mut sums = alloc::vec![T::default(); count];
            for (left, rights) in pairs.map(|(i, j)| (a[i], &b[j..j + count])) {
                sums.iter_mut().zip(rights).for_each(|(sum, &right)| *sum = add_product(*sum, left, right));
            }
            sums.into_iter()
        }
        const RUN: usize = 1 << 12;
        for (start, results) in (0..).step_by(RUN).zip(results.chunks_mut(RUN)) {
            let (pairs, count) = (pairs.clone().map(|(i, j)| (i, j + start)), results.len());
            match self {
                Self::Floats(a, b) => sums((a, b), pairs, count, |sum, a, b| sum + a * b)
                    .zip(results)
                    .for_each(|(sum, result)| *result = sum.into()),
                Self::Integers(a, b) => sums((a, b), pairs, count, |sum, a, b| a.wrapping_mul(b).wrapping_add(sum))
                    .zip(results)
                    .for_each(|(sum, result)| *result = Scalar::Int(sum)),
            }
        }
    }
}

pub(super) fn matmul(a: &Tensor, b: &Tensor, shape: &[usize]) -> Result<Tensor> {
    let last = shape.len() - 1;
    let (m, k, n) = (shape[last - 1], a.shape()[last], shape[last]);
    let (factors, mut sums) = (Factors::new(a, b)?, fallible::repeat(Scalar::Int(0), n)?);
    Tensor::from_fn(a.dtype(), shape, |index| {
        let (row, column) = (index / n, index % n);
        if column == 0 {
            factors.dots((0..k).map(|at| (row * k + at, (row / m * k + at) * n)), &mut sums);
        }
        sums[column]
    })
}

fn along_rows(x: &Tensor, change: impl Fn(&mut [f64])) -> Result<Tensor> {
    let mut values = floats(x)?;
    values.chunks_mut(x.shape()[x.shape().len() - 1]).for_each(change);
    Tensor::from_fn(x.dtype(), x.shape(), |index| values[index].into())
}

pub(super) fn norm(x: &Tensor, centered: bool, epsilon: f64) -> Result<Tensor> {
    along_rows(x, |row| {
        let count = row.len() as f64;
        let mean = if centered { row.iter().sum::<f64>() / count } else { 0.0 };
        let spread = libm::sqrt(row.iter().map(|x| (x - mean) * (x - mean)).sum::<f64>() / count + epsilon);
        row.iter_mut().for_each(|x| *x = (*x - mean) / spread);
    })
}

fn softmax_row(row: &mut [f64]) {
    let peak = row.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    row.iter_mut().for_each(|x| *x = libm::exp(*x - peak));
    let total: f64 = row.iter().sum();
    row.iter_mut().for_each(|x| *x /= total);
}

pub(super) fn softmax(x: &Tensor) -> Result<Tensor> {
    along_rows(x, softmax_row)
}

pub(super) fn attention(inputs: &[Tensor], scale: f64, nan_is_zero: bool, shape: &[usize]) -> Result<Tensor> {
    let (queries, heads, width) = (shape[1], shape[2], shape[3]);
    let (keys, groups, depth) = (inputs[1].shape()[1], inputs[1].shape()[2], inputs[1].shape()[3]);
    let (factors, v) = (Factors::new(&inputs[0], &inputs[1])?, floats(&inputs[2])?);
    let mut weights = fallible::with_room(keys)?;
    Tensor::from_fn(inputs[0].dtype(), shape, |index| {
        let (row, column) = (index / width, index % width);
        let (batch, query, head) = (row / heads / queries, row / heads % queries, row % heads);
        let key_row = |key: usize| (batch * keys + key) * groups + head / (heads / groups);
        if column == 0 {
            let score = |key: usize| {
                let product = factors.dot((0..depth).map(|at| (row * depth + at, key_row(key) * depth + at))).float();
                let bias = inputs.get(3).map(|bias| bias.get(((batch * heads + head) * queries + query) * keys + key));
                // Rounded as in the unfused graph, where a huge finite mask swallows the product.
                Scalar::from(scale * product + bias.map_or(0.0, Scalar::float)).cast(inputs[0].dtype()).float()
            };
            weights.clear();
            weights.extend((0..keys).map(score));
            softmax_row(&mut weights);
            weights.iter_mut().filter(|weight| nan_is_zero && weight.is_nan()).for_each(|weight| *weight = 0.0);
        }
        (0..keys).map(|key| weights[key] * v[key_row(key) * width + column]).sum::<f64>().into()
    })
}
