//! Matrix products, and convolutions as products of their patches.

mod fragments;
mod mma;
mod plain;
mod wgmma;

use corten_ir::{DType, Dim};

pub use fragments::{PACKED_DEPTH, PACKED_SLACK, interleave, packed_columns};

use super::position::Digit;
use super::{Context, Sink, Source, Stored, Template, ranked};
use crate::lang::Geometry;
use crate::target::Target;

/// `[batch, rows, depth] × [batch, depth, columns]`.
#[derive(Hash)]
pub struct Product {
    pub batch: Dim,
    pub rows: Dim,
    pub columns: Dim,
    pub depth: Dim,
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

#[derive(Clone, Debug)]
pub enum Tiling {
    Plain(plain::Tiling),
    Mma(mma::Tiling),
    Wgmma(wgmma::Tiling),
}

/// A product's sizes in one call.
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

impl Product {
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
        let [batch, rows, columns, depth] =
            [&self.batch, &self.rows, &self.columns, &self.depth].map(|size| context.size(size));
        let (sizes, target) = (Sizes { batch, rows: context.decisive.unwrap_or(rows), columns, depth }, context.target);
        let tilings: Vec<Tiling> = match self.half {
            None => plain::tilings(self, sizes, target).into_iter().map(Tiling::Plain).collect(),
            Some(_) => {
                let direct = mma::tilings(sizes).into_iter().map(Tiling::Mma);
                direct.chain(wgmma::tilings(self, sizes, target).into_iter().map(Tiling::Wgmma)).collect()
            }
        };
        ranked(tilings, |tiling| match tiling {
            Tiling::Plain(tiling) => tiling.cycles(sizes, target),
            Tiling::Mma(tiling) => tiling.cycles(self, sizes, target),
            Tiling::Wgmma(tiling) => tiling.cycles(self, sizes, target),
        })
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
