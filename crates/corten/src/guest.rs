//! The way in for every load and call.

use std::sync::Arc;

use corten_host::{Budget, Depth, Floats, with_stack};
use corten_ir::Result;

/// Runs `work` with the standard floating-point mode, enough stack, and a memory limit.
pub(crate) fn enter<T>(budget: &Arc<Budget>, depth: Depth, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let _floats = Floats::standard();
    corten_host::check()?;
    // Work that was cut short may fail in any way, so the reason for that goes first.
    with_stack(depth, || budget.during(work))
        .map_err(|error| corten_host::stopped().map_or_else(Into::into, |()| error))
}
