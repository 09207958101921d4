//! Kernels for whole families of operations. Each reads [`Source`]s and writes a [`Sink`], which is how views, maps,
//! padding and the like fuse into it, and each offers tilings: ways to share out the work.

mod across;
pub mod attention;
mod flash;
pub mod gate;
pub mod map;
pub mod normalize;
mod position;
pub mod product;
pub mod rank;
pub mod reduce;
mod rows;
mod scalar;
mod sink;
mod source;
pub mod walk;
pub mod window;

use std::fmt::Debug;
use std::hash::Hash;

use corten_ir::Dim;

pub use scalar::can_compute;
pub use sink::Sink;
pub use source::{Source, Stored};

use crate::lang::Geometry;
use crate::target::Target;

pub trait Template: Hash + Send + Sync + 'static {
    type Tiling: Clone + Debug + Send + Sync;

    /// The tilings worth trying, the most promising first. Each is right for all sizes.
    fn tilings(&self, context: &Context) -> Vec<Self::Tiling>;

    fn trace(&self, tiling: &Self::Tiling) -> Geometry;

    fn sink(&self) -> &Sink;

    /// A few words for people.
    fn describe(&self) -> String;

    /// An open size that the best tiling depends on so much that a plan should hold kernels for several of its values.
    fn decisive_size(&self) -> Option<&Dim> {
        None
    }
}

/// The device and the sizes that a tiling should suit.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub target: &'a Target,
    pub symbols: &'a [i64],
    /// A value to assume for the template's decisive size.
    pub decisive: Option<usize>,
}

impl Context<'_> {
    pub fn size(&self, dim: &Dim) -> usize {
        dim.evaluate(self.symbols) as usize
    }

    /// The threads in a block of ordinary size.
    fn block(&self) -> usize {
        self.target.threads.min(256)
    }
}

/// `tilings` from the lowest estimated `cost` up.
pub fn ranked<T>(tilings: impl IntoIterator<Item = T>, cost: impl Fn(&T) -> f64) -> Vec<T> {
    let mut priced: Vec<(f64, T)> = tilings.into_iter().map(|tiling| (cost(&tiling), tiling)).collect();
    priced.sort_by(|a, b| a.0.total_cmp(&b.0));
    priced.into_iter().map(|(_, tiling)| tiling).collect()
}

/// How many times two sizes differ by a factor of two.
pub fn octaves(a: usize, b: usize) -> f64 {
    (a as f64 / b.max(1) as f64).log2().abs()
}

/// The largest power of two up to `most` that divides `size` in every call.
fn lanes_dividing(size: &Dim, most: usize) -> usize {
    most.min(1 << size.known_factor().trailing_zeros().min(8))
}
