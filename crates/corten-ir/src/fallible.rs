//! Vectors whose length a model decides. Running out of memory for one is an error, where `Vec` would abort.

use alloc::vec::Vec;

use crate::{Result, error, host};

/// An empty vector with room for `len` items.
pub fn with_room<T>(len: usize) -> Result<Vec<T>> {
    // They are not counted while they last, and an operator holds a few at once.
    host::afford(len.saturating_mul(3 * size_of::<T>()))?;
    let mut items = Vec::new();
    let refused = |_| error!(Memory, "cannot allocate {} bytes", len.saturating_mul(size_of::<T>()));
    items.try_reserve_exact(len).map_err(refused)?;
    Ok(items)
}

pub fn collect<T>(items: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>> {
    let mut collected = with_room(items.len())?;
    collected.extend(items);
    Ok(collected)
}

pub fn repeat<T: Clone>(item: T, len: usize) -> Result<Vec<T>> {
    collect(core::iter::repeat_n(item, len))
}
