//! From a graph to something that runs: rewrites, partitioning among backends, and what backends share.

#![forbid(unsafe_code)]

mod backend;
mod cache;
mod memory;
mod partition;
mod plan;
mod reference;
mod rewrite;
mod spares;
mod uses;

pub use backend::{Backend, Precision, Program};
pub use cache::{Recent, WeightCache};
pub use memory::{Arena, Block};
pub use partition::extract;
pub use plan::{Diverged, Plan, PlannedStep};
pub use reference::Reference;
pub use rewrite::{merge_siblings, optimize, rewrite, use_integers, widen_halves};
pub use spares::Spares;
pub use uses::Uses;
