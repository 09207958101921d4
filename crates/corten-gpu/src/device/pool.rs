//! Device memory for inputs and results, which is reused because allocating it takes longer than many a model.

use std::sync::{Arc, Weak};

use corten_ir::{ErrorKind, Result, ensure};
use parking_lot::Mutex;

use super::{Device, Local, Place, Resource};

const MOST_IDLE_BYTES: usize = 1 << 30;
const MOST_IDLE_BUFFERS: usize = 512;

pub struct Pool {
    device: Local<Arc<dyn Device>>,
    /// Buffers and their sizes, the latest last.
    idle: Mutex<Vec<(Resource, usize)>>,
}

/// A buffer that goes back to its pool when dropped.
pub struct Lease {
    pool: Weak<Pool>,
    buffer: Resource,
    pub bytes: usize,
}

impl Pool {
    pub fn new(device: Arc<dyn Device>) -> Arc<Self> {
        Arc::new(Self { device: Local::new(device), idle: Mutex::default() })
    }

    /// Fails in a forked child.
    pub fn device(&self) -> Result<&Arc<dyn Device>> {
        self.device.process.ensure_current().map(|()| &*self.device)
    }

    /// Frees the idle buffers, and returns whether there were any.
    pub fn clear(&self) -> bool {
        !std::mem::take(&mut *self.idle.lock()).is_empty()
    }

    /// A buffer that does not come back.
    pub fn allocate(&self, bytes: usize) -> Result<Resource> {
        let most = self.device.target().buffer_bytes;
        ensure!(bytes <= most, Memory, "a tensor takes {bytes} bytes, and the device's buffers hold at most {most}");
        self.device()?.allocate(bytes.max(1)).or_else(|error| match error.kind() {
            ErrorKind::Memory if self.clear() => self.allocate(bytes),
            _ => Err(error),
        })
    }

    /// Sizes are rounded up by at most an eighth, so that a tensor which grows slowly finds its old buffer.
    fn capacity(&self, bytes: usize) -> usize {
        let rounded = bytes.next_multiple_of((bytes.next_power_of_two() / 16).max(512));
        rounded.min(self.device.target().buffer_bytes).max(bytes)
    }

    pub fn upload(&self, bytes: &[u8]) -> Result<Resource> {
        let buffer = self.allocate(bytes.len())?;
        self.device.write(&buffer.clone().into(), bytes)?;
        Ok(buffer)
    }

    pub fn lease(self: &Arc<Self>, bytes: usize) -> Result<Lease> {
        let found = {
            let mut idle = self.idle.lock();
            idle.iter().rposition(|&(_, size)| size == self.capacity(bytes)).map(|position| idle.remove(position).0)
        };
        let buffer = found.map_or_else(|| self.allocate(self.capacity(bytes)), Ok)?;
        Ok(Lease { pool: Arc::downgrade(self), buffer, bytes })
    }
}

impl Lease {
    pub fn place(&self) -> Place {
        self.buffer.clone().into()
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Some(pool) = self.pool.upgrade().filter(|pool| pool.device().is_ok()) else { return };
        let mut idle = pool.idle.lock();
        idle.push((self.buffer.clone(), pool.capacity(self.bytes)));
        while idle.len() > MOST_IDLE_BUFFERS || idle.iter().map(|&(_, size)| size).sum::<usize>() > MOST_IDLE_BYTES {
            idle.remove(0);
        }
    }
}
