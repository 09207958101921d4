//! Matrix products, and convolutions as products of their patches.

mod fragments;
mod mma;
mod plain;
mod wgmma;

use corten_ir::{DType, Dim};
use serde::{Deserialize, Serialize};

pub use fragments::{GROUP, PACKED_DEPTH, interleave, packed_len};

use super::position::Digit;
use super::{Context, Sink, Source, Stored, Template, ranked};
use crate::lang::{Geometry, Val};
use crate::target::Target;

/// `[batch, rows, depth] × [batch, depth, columns]`.
#[derive(Hash)]
pub struct Product {
    pub batch: Dim,
    pub rows: Dim,
    pub columns: Dim,
    pub depth: Dim,
    /// Blocks share out the depth in so many parts, whose sums lie side by side in each row of the result. Tensor cores
    /// take only one.
    pub parts: Dim,
    pub dtype: DType,
    /// The type in which tensor cores are to multiply.
    pub half: Option<DType>,
    pub a: Source,
    pub b: Right,
    /// For `a` and `b`, whether neighbours in memory are neighbours in depth.
    pub runs_deep: [bool; 2],
    /// The result is `[rows, batch, columns]`, as that of a grouped convolution is.
    pub batch_is_inner: bool,
    pub sink: Sink,
}

#[derive(Hash)]
pub enum Right {
    Source(Source),
    /// Weights for tensor cores, in the order that [`fragments`] describes.
    Packed(Stored),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Tiling {
    Plain(plain::Tiling),
    Mma(mma::Tiling),
    Wgmma(wgmma::Tiling),
}

/// A product's sizes in one call. Each part of the depth counts as a product of the batch.
#[derive(Clone, Copy)]
struct Sizes {
    batch: usize,
    rows: usize,
    columns: usize,
    depth: usize,
}

/// The time of several things that happen at once, and get in each other's way a little.
///
/// The constants in the tensor cores' estimates are fitted to timings on an H100.
fn overlapped(cycles: &[f64]) -> f64 {
    cycles.iter().map(|cycles| cycles.powi(3)).sum::<f64>().cbrt()
}

/// The elementwise sum of some vectors.
fn total(vectors: impl Iterator<Item = Vec<Val>>) -> Vec<Val> {
    vectors.reduce(|a, b| a.into_iter().zip(b).map(|(a, b)| a + b).collect()).unwrap_or_default()
}

impl Product {
    fn sizes(&self, context: &Context) -> Sizes {
        let [batch, rows, columns, depth, parts] =
            [&self.batch, &self.rows, &self.columns, &self.depth, &self.parts].map(|size| context.size(size));
        Sizes { batch: batch * parts, rows: context.decisive.unwrap_or(rows), columns, depth: depth.div_ceil(parts) }
    }

    /// The tilings worth trying, and the cycles that each is likely to take.
    pub fn priced_tilings(&self, context: &Context) -> Vec<(Tiling, f64)> {
        let (sizes, target) = (self.sizes(context), context.target);
        if self.half.is_none() {
            let price = |tiling: plain::Tiling| (Tiling::Plain(tiling), tiling.cycles(self, sizes, target));
            return plain::tilings(self, sizes, target).into_iter().map(price).collect();
        }
        let fed = wgmma::tilings(self, sizes, context);
        // Loading straight from a concatenation tries each of its parts.
        let is_worse = matches!(self.a, Source::Concat { .. }) && !fed.is_empty();
        let direct = mma::tilings(sizes).into_iter().filter(|_| !is_worse);
        let direct = direct.map(|tiling| (Tiling::Mma(tiling), tiling.cycles(self, sizes, target)));
        direct
            .chain(fed.into_iter().map(|tiling| (Tiling::Wgmma(tiling), tiling.cycles(self, sizes, target))))
            .collect()
    }

    /// Whether a kernel can be made of a tiling that comes from elsewhere.
    pub fn admits(&self, tiling: &Tiling, context: &Context) -> bool {
        match tiling {
            Tiling::Plain(tiling) => self.half.is_none() && tiling.fits(self, context.target),
            _ => self.tilings(context).contains(tiling),
        }
    }

    fn has_residual(&self) -> bool {
        self.sink.epilogue.bytes_read() > 0 && !self.rows.is(1)
    }

    /// A floor for any tiling.
    fn memory_cycles(&self, sizes: Sizes, target: &Target) -> f64 {
        let inputs = if matches!(self.a, Source::Patches { .. }) { 0 } else { sizes.depth };
        let per_row = inputs + sizes.columns * (1 + usize::from(self.has_residual()));
        0.06 * (sizes.batch * sizes.rows * per_row) as f64 / target.units as f64
    }

    fn result_at(&self, batch: &Digit, row: Digit, column: Digit) -> [Digit; 3] {
        if self.batch_is_inner { [row, batch.clone(), column] } else { [batch.clone(), row, column] }
    }
}

impl Template for Product {
    type Tiling = Tiling;

    fn tilings(&self, context: &Context) -> Vec<Tiling> {
        ranked(self.priced_tilings(context), |&(_, cycles)| cycles).into_iter().map(|(tiling, _)| tiling).collect()
    }

    fn trace(&self, tiling: &Tiling) -> Geometry {
        match tiling {
            Tiling::Plain(tiling) => plain::trace(self, tiling),
            Tiling::Mma(tiling) => mma::trace(self, tiling),
            Tiling::Wgmma(tiling) => wgmma::trace(self, tiling),
        }
    }

    fn sink(&self) -> &Sink {
        &self.sink
    }

    fn describe(&self) -> String {
        let name = match &self.a {
            Source::Patches { window, .. } => format!("conv {:?} by {:?}", window.kernel, window.strides),
            Source::Map(..) => "map and matmul".to_owned(),
            Source::Concat { .. } => "concat and matmul".to_owned(),
            _ => "matmul".to_owned(),
        };
        let batch = if self.batch.is(1) { String::new() } else { format!("{:?} of ", self.batch) };
        let residual = if self.has_residual() { ", residual" } else { "" };
        format!("{name} {batch}{:?} × {:?} × {:?}{residual}", self.rows, self.columns, self.depth)
    }

    fn decisive_size(&self) -> Option<&Dim> {
        self.rows.as_fixed().is_none().then_some(&self.rows)
    }
}
