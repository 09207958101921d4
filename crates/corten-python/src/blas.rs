//! The native half of `corten.gemm`.

use corten::{Blas, Gemm, Matrix, Options, Order};
use pyo3::prelude::*;

use crate::arrays;
use crate::errors::detached;
use crate::model::Delivery;

#[pyclass(frozen, module = "corten._core")]
pub(crate) struct NativeBlas(Blas);

/// A buffer, whether it holds transposes, their leading dimension, and their stride.
type Operand<'py> = (Bound<'py, PyAny>, bool, usize, usize);

#[pymethods]
impl NativeBlas {
    #[new]
    fn new(py: Python, backend: String, threads: Option<usize>) -> PyResult<Self> {
        let mut options = Options::default().with_backends([backend]);
        options.threads = threads;
        detached(py, || Blas::open(&options)).map(Self)
    }

    /// The operands are A, B and perhaps C. The result is `[batch, m, n]`, or `[batch, n, m]` if C is transposed.
    fn product<'py>(
        &self,
        py: Python<'py>,
        sizes: [usize; 4],
        operands: Vec<Operand<'py>>,
        factors: [f64; 2],
        is_batch: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (mut buffers, mut matrices) = ([None, None, None], [Matrix::default(); 3]);
        for (at, (name, (buffer, transposed, leading, stride))) in ["a", "b", "c"].into_iter().zip(operands).enumerate()
        {
            buffers[at] = Some(arrays::to_tensor(name, &buffer, &[])?);
            matrices[at] = Matrix { transposed, offset: 0, leading: Some(leading), stride: Some(stride) };
        }
        let ([batch, m, n, k], [a, b, c], [alpha, beta]) = (sizes, matrices, factors);
        let gemm = Gemm { m, n, k, batch, order: Order::RowMajor, a, b, c, alpha, beta };
        let [Some(a), Some(b), c] = &buffers else {
            return Err(crate::errors::InputError::new_err("expected two factors"));
        };
        let result = detached(py, || {
            let result = self.0.product(&gemm, a, b, c.as_ref())?;
            let shaped = result.reinterpret(result.dtype(), &result.shape()[usize::from(!is_batch)..])?;
            // Only a tensor that alone holds its bytes gives them up without a copy.
            drop(result);
            Delivery::new(shaped)
        })?;
        result.into_object(py)
    }
}
