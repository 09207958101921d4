//! A matrix product as BLAS describes it, and the one form of it that backends see.

use corten_ir::{DType, Dim, Layout, Result, ensure, error};

/// `C = alpha · A · B + beta · C`, for each of `batch` sets of matrices. `A` is `m × k` and `B` is `k × n`.
///
/// As in BLAS, `C` is not read if `beta` is zero, nor are `A` and `B` if `alpha` is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gemm {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub batch: usize,
    pub order: Order,
    pub a: Matrix,
    pub b: Matrix,
    pub c: Matrix,
    pub alpha: f64,
    pub beta: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Order {
    #[default]
    RowMajor,
    ColumnMajor,
}

/// Where in its buffer a matrix lies, in elements. By default it is dense and at the start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Matrix {
    /// The buffer holds its transpose.
    pub transposed: bool,
    pub offset: usize,
    /// The leading dimension: how far one stored row or column is from the next.
    pub leading: Option<usize>,
    /// How far one matrix of the batch is from the next. With zero, all use the same.
    pub stride: Option<usize>,
}

/// A checked [`Gemm`] whose result is stored by rows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RowGemm {
    pub batch: usize,
    pub rows: usize,
    pub columns: usize,
    /// Zero if the factors must not be read.
    pub depth: usize,
    /// The left factor, the right one and the result.
    pub matrices: [Lines; 3],
    /// It is the transpose of what was asked for, so `B` is on the left.
    pub is_swapped: bool,
    pub alpha: f64,
    pub beta: f64,
}

/// Where the rows or the columns of some matrices lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lines {
    pub are_columns: bool,
    pub offset: usize,
    pub leading: usize,
    pub stride: usize,
    /// How many elements the buffer must have.
    pub end: usize,
}

impl Gemm {
    /// `C = A · B` on dense, row-major matrices.
    pub fn new(m: usize, n: usize, k: usize) -> Self {
        let (dense, order) = (Matrix::default(), Order::RowMajor);
        Self { m, n, k, batch: 1, order, a: dense, b: dense, c: dense, alpha: 1.0, beta: 0.0 }
    }

    pub fn by_rows(&self) -> Result<RowGemm> {
        let Self { m, n, batch, beta, .. } = *self;
        let (a, b, c) =
            (self.lines("A", self.a, m, self.k)?, self.lines("B", self.b, self.k, n)?, self.lines("C", self.c, m, n)?);
        let (count, len) = if c.are_columns { (n, m) } else { (m, n) };
        let are_apart = || c.stride >= (count - 1) * c.leading + len;
        let are_interleaved = || c.stride >= len && c.leading >= (batch - 1) * c.stride + len;
        ensure!(batch < 2 || c.end == 0 || are_apart() || are_interleaved(), Input, "the matrices of C overlap");

        let flipped = |lines: Lines| Lines { are_columns: !lines.are_columns, ..lines };
        let [a, b, c] = if c.are_columns { [b, a, c].map(flipped) } else { [a, b, c] };
        // A dense vector is one long line, whichever way it was said to lie.
        let straight = |lines: Lines, rows: usize, columns: usize| match lines.leading {
            1 if rows.min(columns) == 1 => Lines { are_columns: columns < rows, leading: rows * columns, ..lines },
            _ => lines,
        };
        let (alpha, depth) = if self.alpha == 0.0 || self.k == 0 { (0.0, 0) } else { (self.alpha, self.k) };
        let matrices = [straight(a, count, self.k), straight(b, self.k, len), c];
        let is_swapped = self.is_by_columns(self.c);
        Ok(RowGemm { batch, rows: count, columns: len, depth, matrices, is_swapped, alpha, beta })
    }

    fn is_by_columns(&self, matrix: Matrix) -> bool {
        matrix.transposed != (self.order == Order::ColumnMajor)
    }

    fn lines(&self, name: &str, matrix: Matrix, rows: usize, columns: usize) -> Result<Lines> {
        let are_columns = self.is_by_columns(matrix);
        let (count, len) = if are_columns { (columns, rows) } else { (rows, columns) };
        let (offset, leading) = (matrix.offset, matrix.leading.unwrap_or(len));
        ensure!(leading >= len, Input, "the leading dimension of {name} is {leading}, and must be at least {len}");
        let stride = matrix.stride.unwrap_or(count.saturating_mul(leading));
        let end = || {
            let last = (count - 1).checked_mul(leading)?.checked_add((self.batch - 1).checked_mul(stride)?)?;
            last.checked_add(len)?.checked_add(offset).filter(|&end| end <= isize::MAX as usize / 8)
        };
        let end = if [self.batch, count, len].contains(&0) { Some(0) } else { end() };
        let end = end.ok_or_else(|| error!(Input, "{name} is larger than any memory"))?;
        Ok(Lines { are_columns, offset, leading, stride, end })
    }
}

impl RowGemm {
    pub fn check_type(dtype: DType) -> Result<()> {
        let is_known = matches!(dtype, DType::F32 | DType::F64 | DType::F16);
        ensure!(is_known, Input, "the matrices hold {dtype}, not float32, float64 or float16");
        Ok(())
    }

    /// Things that belong to `A`, `B` and `C`, in the order of [`matrices`](Self::matrices).
    pub fn arrange<T>(&self, [a, b, c]: [T; 3]) -> [T; 3] {
        if self.is_swapped { [b, a, c] } else { [a, b, c] }
    }

    /// Refuses buffers for `A`, `B` and `C` that are too short, of those that are given.
    pub fn check_lengths(&self, lengths: [Option<usize>; 3]) -> Result<()> {
        for ((name, length), Lines { end, .. }) in ["A", "B", "C"].iter().zip(lengths).zip(self.arrange(self.matrices))
        {
            let length = length.unwrap_or(end);
            ensure!(length >= end, Input, "{name} needs a buffer of {end} elements, and has one of {length}");
        }
        Ok(())
    }

    pub fn shape(&self) -> [usize; 3] {
        [self.batch, self.rows, self.columns]
    }

    /// The layouts of the matrices, in which `dim` stands for the one of [`numbers`](Self::numbers) at a position.
    pub fn layouts(&self, dim: impl Fn(usize) -> Dim) -> [Layout; 3] {
        let shapes = [[0, 1, 3], [0, 3, 2], [0, 1, 2]];
        std::array::from_fn(|matrix| {
            let [offset, leading, stride] = [4, 5, 6].map(|first| dim(first + 3 * matrix));
            let strides = if self.matrices[matrix].are_columns {
                [stride, Dim::ONE, leading]
            } else {
                [stride, leading, Dim::ONE]
            };
            Layout::new(shapes[matrix].map(&dim).into(), strides.into(), offset)
        })
    }

    /// The batch, rows, columns and depth, then the offset, leading dimension and stride of each matrix.
    pub fn numbers(&self) -> [usize; 13] {
        let mut numbers = [0; 13];
        let places = self.matrices.iter().flat_map(|lines| [lines.offset, lines.leading, lines.stride]);
        numbers
            .iter_mut()
            .zip(self.shape().into_iter().chain([self.depth]).chain(places))
            .for_each(|(to, from)| *to = from);
        numbers
    }
}
