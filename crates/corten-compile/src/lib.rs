//! From a graph to something that runs: rewrites, partitioning among backends, and what backends share.

#![forbid(unsafe_code)]

mod backend;
mod cache;
mod gemm;
mod memory;
mod partition;
mod plan;
mod reference;
mod rewrite;
mod spares;
mod steps;
mod uses;
mod work;

pub use backend::{Backend, Precision, Program, Stopwatch};
pub use cache::{Recent, WeightCache};
pub use gemm::{Gemm, Lines, Matrix, Order, RowGemm};
pub use memory::{Arena, Block, MemoryMap};
pub use partition::{extract, is_free};
pub use plan::{Account, Diverged, Plan, PlannedStep};
pub use reference::Reference;
pub use rewrite::{
    drop_unread_rows, memory_order, merge_siblings, one_entry, optimize, repeated_constant, rewrite,
    split_strided_norms, unreshaped, use_integers, widen_halves,
};
pub use spares::Spares;
pub use steps::StepList;
pub use uses::Uses;
pub use work::{Cost, Tally, Work};
