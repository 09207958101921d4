//! What a stateful model remembers between calls.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, MutexGuard};

use corten_host::{Lock, Slot};
use corten_ir::{Item, Result, Tensor};

type Items = Arc<[Item<Tensor>]>;

/// It changes in one step, when a call has succeeded. So no failure, stop or fork leaves it half written.
#[derive(Default)]
pub(super) struct State {
    turn: Lock<()>,
    /// With the number of resets before the call that left them.
    latest: Slot<(u64, Items)>,
    resets: AtomicU64,
}

/// One call's hold on the state, from start to end.
pub(super) struct Turn<'a> {
    state: &'a State,
    resets: u64,
    _alone: MutexGuard<'a, ()>,
}

impl State {
    pub fn turn(&self) -> Result<Turn<'_>> {
        let _alone = self.turn.wait()?;
        Ok(Turn { state: self, resets: self.resets.load(Ordering::Relaxed), _alone })
    }

    /// It need not wait for a call that is under way, as what that leaves is then forgotten too.
    pub fn reset(&self) {
        self.resets.fetch_add(1, Ordering::Relaxed);
    }
}

impl Turn<'_> {
    /// Appends the `count` items, which are absent before the first call.
    pub fn recall(&self, count: usize, items: &mut Vec<Item<Tensor>>) {
        match self.state.latest.get() {
            Some((resets, latest)) if resets == self.resets => items.extend_from_slice(&latest),
            _ => items.resize(items.len() + count, Item::Absent),
        }
    }

    pub fn remember(self, items: Items) {
        self.state.latest.set((self.resets, items));
    }
}
