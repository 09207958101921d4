//! What Corten refuses, so that a small file cannot ask for endless time or memory. `docs/limits.md` lists them.

use crate::{Error, ErrorKind, Result};

/// The most of something that a model may have.
#[derive(Clone, Copy, Debug)]
pub struct Limit {
    pub most: u64,
    what: &'static str,
    kind: ErrorKind,
}

impl Limit {
    const fn new(most: u64, what: &'static str, kind: ErrorKind) -> Self {
        Self { most, what, kind }
    }

    /// Fails if `amount` is past the limit.
    #[inline]
    pub fn check(self, amount: impl TryInto<u64>) -> Result<()> {
        if amount.try_into().is_ok_and(|amount| amount <= self.most) { Ok(()) } else { Err(self.refusal()) }
    }

    #[cold]
    pub fn refusal(self) -> Error {
        Error::new(self.kind, alloc::format!("the model is past Corten's limit of {} {}", self.most, self.what))
    }
}

/// Importers recurse this deep.
pub const NESTING: Limit = Limit::new(64, "levels of subgraphs and functions", ErrorKind::Model);

/// Both in the file, once functions are inlined, and in one call, once loops are unrolled.
pub const OPERATORS: Limit = Limit::new(1 << 20, "operators, with loops unrolled", ErrorKind::Unsupported);

/// One operator may make any number of these.
pub const NODES: Limit = Limit::new(1 << 21, "primitives in one graph", ErrorKind::Unsupported);

/// As in NumPy.
pub const RANK: Limit = Limit::new(64, "axes in one tensor", ErrorKind::Model);

/// Sizes of zero count as one. This keeps all size arithmetic far from overflow.
pub const ELEMENTS: Limit = Limit::new(1 << 40, "elements in one tensor", ErrorKind::Memory);

/// For what a file holds in a form far smaller than its contents: compressed, or sparse.
pub const UNPACKED_BYTES: Limit = Limit::new(1 << 31, "bytes of compressed or sparse data", ErrorKind::Memory);
