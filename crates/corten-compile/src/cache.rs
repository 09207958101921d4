//! The two kinds of cache, both bounded.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Weak};

use corten_host::Lock;
use corten_ir::{Fingerprint, Result};

/// Prepared weights that a model's plans share. An entry lives as long as some plan uses it.
#[derive(Default)]
pub struct WeightCache(Lock<HashMap<Fingerprint, Weak<dyn Any + Send + Sync>>>);

impl WeightCache {
    /// `key` names the constant, by its node's fingerprint, and whatever else shapes the prepared form.
    pub fn get_or_prepare<T: Any + Send + Sync>(
        &self,
        key: impl Hash,
        prepare: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        let key = Fingerprint::of(&(TypeId::of::<T>(), key));
        let known = self.0.lock().get(&key).and_then(Weak::upgrade);
        if let Some(prepared) = known.and_then(|entry| entry.downcast().ok()) {
            return Ok(prepared);
        }
        corten_host::check()?;
        let prepared = Arc::new(prepare()?);
        let mut entries = self.0.lock();
        if entries.len() == entries.capacity() {
            entries.retain(|_, entry| entry.strong_count() > 0);
        }
        entries.insert(key, Arc::downgrade(&prepared) as _);
        Ok(prepared)
    }
}

/// The few most recently used items, newest first.
pub struct Recent<T> {
    items: Lock<Vec<Arc<T>>>,
    capacity: usize,
}

impl<T> Recent<T> {
    pub fn new(capacity: usize) -> Self {
        Self { items: Lock::default(), capacity }
    }

    /// The newest item that is `wanted`. Finding it counts as using it.
    pub fn find(&self, wanted: impl Fn(&Arc<T>) -> bool) -> Option<Arc<T>> {
        let mut items = self.items.lock();
        let position = items.iter().position(wanted)?;
        items[..=position].rotate_right(1);
        Some(items[0].clone())
    }

    pub fn all(&self) -> Vec<Arc<T>> {
        self.items.lock().clone()
    }

    /// Removes all items.
    pub fn take(&self) -> Vec<Arc<T>> {
        std::mem::take(&mut self.items.lock())
    }

    pub fn insert(&self, item: T) -> Arc<T> {
        let (item, mut items) = (Arc::new(item), self.items.lock());
        items.truncate(self.capacity - 1);
        items.insert(0, item.clone());
        item
    }
}
