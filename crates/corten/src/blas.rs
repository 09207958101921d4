//! Matrix products on any backend.

use std::sync::Arc;

use corten_compile::{Backend, Gemm, Plan, Precision, Recent, RowGemm};
#[cfg(feature = "gpu")]
use corten_gpu::{Gpu, gemm::Multiplier};
use corten_host::{Budget, Depth, with_stack};
use corten_ir::{DType, Dim, Element, Formula, Graph, Result, Tensor, Type, dims, ensure, error};

use crate::{Options, guest, planner};

const PLANS_KEPT: usize = 32;

/// Multiplies matrices of `float32`, `float64` or `float16`. It keeps its kernels, and threads may share it.
pub struct Blas(Engine, Arc<Budget>);

/// A product, its type and the lengths of its buffers.
type Key = (RowGemm, DType, Vec<usize>);

enum Engine {
    /// Each product is a small model.
    Planned(Vec<Arc<dyn Backend>>, Recent<(Key, Plan)>),
    #[cfg(feature = "gpu")]
    Gpu(Box<Multiplier>),
}

impl Blas {
    /// On the first of the backends. The precision plays no part: that of the matrices holds.
    pub fn open(options: &Options) -> Result<Self> {
        #[cfg(feature = "gpu")]
        if let Some(name) = options.backends.first().filter(|name| Gpu::is_named(name)) {
            return Ok(Self(Engine::Gpu(Box::new(Multiplier::open(name)?)), options.budget()?));
        }
        Ok(Self(
            Engine::Planned(options.clone().with_precision(Precision::Exact).open_backends()?, Recent::new(PLANS_KEPT)),
            options.budget()?,
        ))
    }

    /// Changes the matrices in `c`, and nothing between them. The tensors are buffers, whose shapes play no part.
    pub fn gemm<T: Element>(&self, gemm: &Gemm, a: &Tensor, b: &Tensor, c: &mut [T]) -> Result<()> {
        let by_rows = gemm.by_rows()?;
        by_rows.check_lengths([None, None, Some(c.len())])?;
        ensure!(T::DTYPE == a.dtype(), Input, "A holds {}, but C holds {}", a.dtype(), T::DTYPE);
        let (lines, old) = (by_rows.matrices[2], (gemm.beta != 0.0).then(|| Tensor::new(&[c.len()], c.to_vec())));
        let result = self.product(gemm, a, b, old.transpose()?.as_ref())?;
        for (number, line) in result.values::<T>()?.chunks(by_rows.columns.max(1)).enumerate() {
            let start = lines.offset + number / by_rows.rows * lines.stride + number % by_rows.rows * lines.leading;
            c[start..][..line.len()].copy_from_slice(line);
        }
        Ok(())
    }

    /// As [`gemm`](Self::gemm), into a new tensor: `[batch, m, n]`, or `[batch, n, m]` if `C` is stored by columns. With
    /// operands on a card, it stays there. `c` is needed unless `beta` is zero.
    pub fn product(&self, gemm: &Gemm, a: &Tensor, b: &Tensor, c: Option<&Tensor>) -> Result<Tensor> {
        let (gemm, dtype, c) = (gemm.by_rows()?, a.dtype(), c.filter(|_| gemm.beta != 0.0));
        ensure!(c.is_some() || gemm.beta == 0.0, Input, "beta is {}, but there is no C", gemm.beta);
        RowGemm::check_type(dtype)?;
        for (name, other) in [("B", b), ("C", c.unwrap_or(a))] {
            ensure!(other.dtype() == dtype, Input, "A holds {dtype}, but {name} holds {}", other.dtype());
        }
        gemm.check_lengths([Some(a), Some(b), c].map(|buffer| buffer.map(Tensor::len)))?;
        if gemm.shape().contains(&0) {
            return Tensor::filled(dtype, &gemm.shape(), |_| Ok(()));
        }
        let buffers = gemm.arrange([Some(a), Some(b), c]).into_iter().flatten();
        let buffers: Vec<Tensor> =
            buffers.map(|buffer| buffer.reinterpret(dtype, &[buffer.len()])).collect::<Result<_>>()?;
        guest::enter(&self.1, Depth::Running, || match &self.0 {
            #[cfg(feature = "gpu")]
            Engine::Gpu(multiplier) => multiplier.product(&gemm, &buffers),
            Engine::Planned(backends, plans) => {
                let key = (gemm, dtype, buffers.iter().map(Tensor::len).collect());
                let compile = || planner::compile(&graph(&gemm, &buffers)?, buffers.len(), backends);
                let new = || with_stack(Depth::Planning, compile).map(|plan| plans.insert((key.clone(), plan)));
                let plan = plans.find(|known| known.0 == key).map_or_else(new, Ok)?;
                let results = plan.1.run(&[], &buffers)?.ok().and_then(|mut results| results.pop());
                results.ok_or_else(|| error!(Backend, "the product has no result"))
            }
        })
    }
}

fn graph(gemm: &RowGemm, buffers: &[Tensor]) -> Result<Graph> {
    let (mut graph, numbers, mut matrices) = (Graph::new(Vec::new(), None), gemm.numbers(), Vec::new());
    for (number, (buffer, layout)) in buffers.iter().zip(gemm.layouts(|at| Dim::from(numbers[at]))).enumerate() {
        let input = graph.input(number, Type::new(buffer.dtype(), dims(buffer.shape())));
        matrices.push(graph.view(input, layout)?);
    }
    let mut result = Formula::from(graph.matmul(matrices[0], matrices[1])?);
    if gemm.alpha != 1.0 {
        result = result * gemm.alpha;
    }
    if let Some(&c) = matrices.get(2) {
        result = result + c * gemm.beta;
    }
    graph.outputs = vec![graph.compute(result)?];
    Ok(graph)
}

#[cfg(all(test, feature = "cpu"))]
mod tests {
    use corten_compile::{Matrix, Order};

    use super::*;

    #[test]
    fn column_major_with_gaps() {
        // A is [[1, 2], [3, 4]], B is [[1, 0, 2], [0, 1, 3]] and stored transposed, and the nines lie between.
        let a = Tensor::new(&[6], vec![9f32, 1., 3., 9., 2., 4.]).unwrap();
        let b = Tensor::new(&[6], vec![1f32, 0., 2., 0., 1., 3.]).unwrap();
        let mut gemm = Gemm { order: Order::ColumnMajor, alpha: 2.0, beta: -1.0, ..Gemm::new(2, 3, 2) };
        gemm.a = Matrix { offset: 1, leading: Some(3), ..gemm.a };
        (gemm.b.transposed, gemm.c.leading) = (true, Some(3));
        let (blas, mut c) = (Blas::open(&Options::default()).unwrap(), [1f32, 1., 9., 1., 1., 9., 1., 1.]);
        blas.gemm(&gemm, &a, &b, &mut c).unwrap();
        assert_eq!(c, [1., 5., 9., 3., 7., 9., 15., 35.]);

        let mut refusal = |gemm: Gemm| blas.gemm(&gemm, &a, &b, &mut c).unwrap_err().to_string();
        assert!(refusal(Gemm { k: 3, ..gemm }).contains("A needs a buffer of 9 elements"));
        assert!(refusal(Gemm { m: 4, ..gemm }).contains("leading dimension of A is 3"));
        assert!(refusal(Gemm { k: usize::MAX, ..gemm }).contains("larger than any memory"));
        assert!(refusal(Gemm { batch: 2, c: Matrix { stride: Some(1), ..gemm.c }, ..gemm }).contains("overlap"));
    }
}
