//! What Corten needs to be a good guest in another program's process.
//!
//! A call's memory limit and its reasons to stop belong to the thread that makes the call. So any loop or allocation,
//! however deep, can consult them, and nothing in between has to pass them on.

mod cancel;
mod descriptors;
mod floats;
mod fork;
pub mod guards;
mod memory;
mod refusal;
mod room;
mod scoped;
mod stack;
mod stop;
mod threads;

pub use cancel::Cancel;
pub use descriptors::Descriptor;
pub use floats::Floats;
pub use fork::{Lazy, Lock, Slot, generation};
pub use memory::{Budget, Claim, afford, allocating, freed};
pub use refusal::Refusal;
pub use stack::{Depth, with_stack};
pub use stop::{aside, check, stopped, tick, watched};
pub use threads::spawn;
