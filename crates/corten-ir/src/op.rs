//! The primitives. Every operator of every format is built from these, and a backend needs to know no others.

use alloc::boxed::Box;
use alloc::vec;
use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use crate::{Binary, DType, Dim, Expr, Layout, Real, Result, Sampling, Scalar, Tensor, ensure, limits};

/// What a node computes. Every node has one dense result, whose type and shape the node holds.
///
/// Images are channels last: `[batch, space.., channels]`.
#[derive(Clone, Debug, Hash, Serialize, Deserialize)]
pub enum Op {
    /// The graph's input with this number.
    Input(usize),
    Constant(#[serde(skip, default = "crate::record::kept_elsewhere")] Tensor),
    /// A small integer tensor of formulas, such as a shape.
    Sizes(Vec<Dim>),
    /// `0, 1, 2, ..` as a vector of `int64`.
    Iota,
    /// Reads the input through a layout.
    View(Layout),
    /// Evaluates an expression per element. Every input has the result's shape.
    Map(Expr),
    /// The input's bytes under the node's type.
    Reinterpret,
    Concat {
        axis: usize,
    },
    /// Grows each axis to the node's shape, with `before` elements ahead of the input's.
    Pad {
        before: Vec<Dim>,
        mode: PadMode,
    },
    /// `(data, indices)`: the indices' axes replace `axis`. Negative indices count from the end.
    Gather {
        axis: usize,
    },
    /// `(data [rows, ..], indices [n], updates [n, ..])`: replaces the indexed rows in order, or combines with them.
    Scatter {
        combine: Option<Binary>,
    },
    /// Folds the sorted `axes`, which stay with size one.
    Reduce {
        reduction: Reduction,
        axes: Vec<usize>,
    },
    /// `(a [.., m, k], b [.., k, n])`, with equal leading axes.
    MatMul,
    /// `(image, weights [kernel.., channels / groups, filters])`.
    Conv {
        window: Window,
        groups: usize,
    },
    /// `(a, b, a's zero points, b's)`, of 8 bits, or 16 for `a`: the [`MatMul`](Self::MatMul) or [`Conv`](Self::Conv) of `a` and
    /// `b` less their zero points, which have their shapes. Sums are `int32`, and then cast to the node's type.
    ///
    /// `b` is one constant matrix, or a kernel of at most two axes, with a zero point per column. `a` has one zero
    /// point, or in a matmul one per row. If `a` has 16 bits, all zero points are zero and there are no groups.
    IntegerProduct(#[serde(with = "crate::record::product")] Box<Op>),
    /// The sum or maximum of each window, padding left out.
    Pool {
        reduction: Reduction,
        window: Window,
    },
    /// Divides the last axis by `sqrt(mean(x²) + epsilon)`, after subtracting its mean if `centered`.
    Norm {
        centered: bool,
        epsilon: Real,
    },
    /// Along the last axis.
    Softmax,
    /// `softmax(scale * q·kᵀ + bias)·v` per head, giving `[batch, queries, heads, value depth]`.
    ///
    /// `q` is `[batch, queries, heads, depth]`; `k` and `v` are `[batch, keys, groups, _]`, each group serving
    /// consecutive heads; the optional bias is `[batch, heads, queries, keys]`. With `nan_is_zero`, weights that
    /// would be NaN, as in a fully masked row, are zero.
    Attention {
        scale: Real,
        nan_is_zero: bool,
    },
    /// Resamples each axis that has a sampling to the node's size. Mixed integers round to even and saturate.
    Resize {
        axes: Vec<Option<Sampling>>,
    },
    /// The running sum, product, minimum or maximum along `axis`, the element itself included.
    Accumulate {
        combine: Binary,
        axis: usize,
    },
    /// The `int64` positions of the largest or smallest elements of the last axis, best first, as many as the node's
    /// shape holds. Equal elements keep their order, and NaN is above every number.
    Rank {
        largest: bool,
    },
    /// `(sequence [steps, batch, given, width], state [batch, states, width], weights..)`: runs `cell` once per step,
    /// and gives the states after each as `[steps, batch, states, width]`.
    Recurrent {
        cell: Vec<CellStep>,
    },
    /// `(boxes [batch, n, 4], scores [batch, classes, n], overlap [], least score [])`: non-maximum suppression of
    /// boxes given by opposite corners. Gives `int64 [batch, classes, most]`: the survivors, best first, then -1.
    Suppress,
    /// `(packed uint8 [.., bytes], scales [..], zero points [..])`: `(code - zero point) * scale` for each code of
    /// `bits` bits, lowest bits first. A product with its result is how weight-only quantisation reaches a backend.
    Unpack {
        bits: usize,
    },
}

/// One step of a recurrent cell, which works on lanes of one width: the sequence's, the states, then the products.
#[derive(Clone, Debug, Hash, Serialize, Deserialize)]
pub enum CellStep {
    /// Multiplies the state with this number by the node's next weights `[width, products, width]`.
    Multiply(usize),
    /// Replaces the state with this number by an expression whose inputs are the lanes.
    Update(usize, Expr),
}

impl Op {
    /// The most products in a sum of an [`IntegerProduct`](Self::IntegerProduct). More could overflow `int32`.
    pub const DEEPEST_INTEGER_SUM: i64 = i32::MAX as i64 / (255 * 255);

    pub fn name(&self) -> &'static str {
        match self {
            Self::Input(_) => "input",
            Self::Constant(_) => "constant",
            Self::Sizes(_) => "sizes",
            Self::Iota => "iota",
            Self::View(_) => "view",
            Self::Map(_) => "map",
            Self::Reinterpret => "reinterpret",
            Self::Concat { .. } => "concat",
            Self::Pad { .. } => "pad",
            Self::Gather { .. } => "gather",
            Self::Scatter { .. } => "scatter",
            Self::Reduce { .. } => "reduce",
            Self::MatMul => "matmul",
            Self::Conv { .. } => "conv",
            Self::IntegerProduct(_) => "integer product",
            Self::Pool { .. } => "pool",
            Self::Norm { centered: true, .. } => "layer norm",
            Self::Norm { centered: false, .. } => "rms norm",
            Self::Softmax => "softmax",
            Self::Attention { .. } => "attention",
            Self::Resize { .. } => "resize",
            Self::Accumulate { .. } => "accumulate",
            Self::Rank { .. } => "rank",
            Self::Recurrent { .. } => "recurrent",
            Self::Suppress => "suppress",
            Self::Unpack { .. } => "unpack",
        }
    }

    /// Whether it multiplies matrices, and so does most of a model's work.
    pub fn is_heavy(&self) -> bool {
        use Op::{Attention, Conv, IntegerProduct, MatMul, Recurrent};
        matches!(self, MatMul | Conv { .. } | IntegerProduct(_) | Attention { .. } | Recurrent { .. })
    }

    /// Whether the operation is the same in every call, given the same inputs and result shape.
    pub(crate) fn is_fixed(&self) -> bool {
        let fixed = |dims: &[Dim]| dims.iter().all(|dim| dim.as_fixed().is_some());
        match self {
            Self::Input(_) => false,
            Self::Sizes(dims) | Self::Pad { before: dims, .. } => fixed(dims),
            Self::View(layout) => fixed(&layout.strides) && layout.offset.as_fixed().is_some(),
            Self::Conv { window, .. } | Self::Pool { window, .. } => fixed(&window.before) && fixed(&window.after),
            Self::IntegerProduct(product) => product.is_fixed(),
            _ => true,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum PadMode {
    Constant(Scalar),
    /// Repeats the border element.
    Edge,
    /// Mirrors about the border element.
    Reflect,
    /// Mirrors about the border, so that the border element appears twice.
    Symmetric,
    Wrap,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Reduction {
    Sum,
    Mean,
    Product,
    Min,
    Max,
}

impl Reduction {
    /// How two partial results join.
    pub fn combine(self) -> Binary {
        match self {
            Self::Sum | Self::Mean => Binary::Add,
            Self::Product => Binary::Mul,
            Self::Min => Binary::Min,
            Self::Max => Binary::Max,
        }
    }

    /// The partial result of no elements.
    pub fn identity(self, dtype: DType) -> Scalar {
        match (self, dtype.is_float()) {
            (Self::Sum | Self::Mean, _) => Scalar::Int(0).cast(dtype),
            (Self::Product, _) => Scalar::Int(1).cast(dtype),
            (Self::Min, true) => f64::INFINITY.into(),
            (Self::Max, true) => f64::NEG_INFINITY.into(),
            (Self::Min, false) => Scalar::Int(*dtype.range().end()),
            (Self::Max, false) => Scalar::Int(*dtype.range().start()),
        }
    }
}

/// Padding that no tensor could have might overflow when it is added to a size.
pub(crate) fn check_padding(before: &[Dim], after: &[Dim]) -> Result<()> {
    let is_sane = |amount: &Dim| amount.value.unsigned_abs() <= limits::ELEMENTS.most;
    ensure!(before.iter().chain(after).all(is_sane), Model, "padding {before:?}, {after:?} is out of range");
    Ok(())
}

/// A window that slides over an image's spatial axes. Each field has one entry per axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Window {
    pub kernel: Vec<usize>,
    pub strides: Vec<usize>,
    pub dilations: Vec<usize>,
    pub before: Vec<Dim>,
    pub after: Vec<Dim>,
}

impl Window {
    /// No stride, dilation or padding.
    pub fn new(kernel: &[usize]) -> Self {
        let (ones, zeros) = (vec![1; kernel.len()], vec![Dim::ZERO; kernel.len()]);
        Self { kernel: kernel.to_vec(), strides: ones.clone(), dilations: ones, before: zeros.clone(), after: zeros }
    }

    /// Fails unless the window suits an image of this rank, and arithmetic on it is far from overflow.
    pub fn check(&self, rank: usize) -> Result<()> {
        let Self { kernel, strides, dilations, before, after } = self;
        let ranks = [kernel.len(), strides.len(), dilations.len(), before.len(), after.len()];
        ensure!(
            ranks.iter().all(|own| own + 2 == rank),
            Model,
            "a window of size {kernel:?} does not fit an input of rank {rank}"
        );
        let sane = [kernel, strides, dilations].into_iter().flatten().all(|size| (1..1 << 30).contains(size));
        ensure!(sane, Model, "kernel {kernel:?}, strides {strides:?} or dilations {dilations:?} are out of range");
        limits::WINDOW_TAPS.check(kernel.iter().fold(1usize, |taps, &size| taps.saturating_mul(size)))?;
        check_padding(before, after)
    }

    /// The window along some of its axes.
    pub fn axes(&self, axes: core::ops::Range<usize>) -> Self {
        Self {
            kernel: self.kernel[axes.clone()].to_vec(),
            strides: self.strides[axes.clone()].to_vec(),
            dilations: self.dilations[axes.clone()].to_vec(),
            before: self.before[axes.clone()].to_vec(),
            after: self.after[axes].to_vec(),
        }
    }

    /// How many input positions the window covers along `axis`, gaps included.
    pub fn span(&self, axis: usize) -> usize {
        (self.kernel[axis] - 1) * self.dilations[axis] + 1
    }

    pub fn is_padded(&self) -> bool {
        self.before.iter().chain(&self.after).any(|padding| !padding.is(0))
    }
}
