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

    /// Reaching this limit takes seconds, and a fuzzer would do little else.
    const fn lower_for_fuzzing(self) -> Self {
        Self { most: if cfg!(fuzzing) { self.most / 128 } else { self.most }, ..self }
    }

    /// Fails if `amount` is past the limit, or negative.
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

/// Each takes two bytes in the file, and up to 250 once it is decoded.
pub const FIELDS: Limit = Limit::new(1 << 23, "names and messages in an ONNX file", ErrorKind::Unsupported);

/// Each takes two bytes in the file, and up to 400 once it is decoded. The largest models have about a tenth of this.
pub const PADDLE_FIELDS: Limit =
    Limit::new(1 << 21, "variables, operators and attributes in a .pdmodel", ErrorKind::Unsupported)
        .lower_for_fuzzing();

/// Each takes about 3 once it is parsed, and up to 30. PaddleOCR's server models have under half a megabyte.
pub const PIR_BYTES: Limit = Limit::new(1 << 26, "bytes in Paddle's JSON graph", ErrorKind::Unsupported);

/// Each takes two bytes in the file, and up to 3 KB once it is decoded.
pub const LC0_FIELDS: Limit = Limit::new(1 << 12, "blocks and layers in an Lc0 network", ErrorKind::Unsupported);

/// What inlining adds to a file's own size.
pub const INLINED_BYTES: Limit =
    Limit::new(1 << 28, "bytes of inlined functions", ErrorKind::Unsupported).lower_for_fuzzing();

/// For what a file holds in a form far smaller than its contents.
pub const UNPACKED_BYTES: Limit = Limit::new(1 << 31, "bytes of compressed or sparse data", ErrorKind::Memory);

/// Both in the file, once functions are inlined, and in one call, once loops are unrolled.
pub const OPERATORS: Limit =
    Limit::new(1 << 20, "operators, with loops unrolled", ErrorKind::Unsupported).lower_for_fuzzing();

/// One operator may make any number of these.
pub const NODES: Limit = Limit::new(1 << 21, "primitives in one graph", ErrorKind::Unsupported).lower_for_fuzzing();

/// Equal primitives are shared, so an importer can ask for any number without adding one.
pub const BUILDING_STEPS: Limit =
    Limit::new(1 << 24, "steps to build one graph", ErrorKind::Unsupported).lower_for_fuzzing();

/// Each is a piece of the plan that is compiled by itself.
pub const PAUSES: Limit =
    Limit::new(1 << 16, "conditions and shapes that one call reads from data", ErrorKind::Unsupported)
        .lower_for_fuzzing();

/// In one tensor, or read from data in one call.
pub const SIZES: Limit =
    Limit::new(1 << 20, "numbers that are used as sizes", ErrorKind::Unsupported).lower_for_fuzzing();

/// For one plan. Stored weights add to it: see [`Graph::afford_folding`](crate::Graph::afford_folding).
pub const FOLDED_BYTES: Limit =
    Limit::new(1 << 32, "bytes of computed constants", ErrorKind::Memory).lower_for_fuzzing();

/// As in NumPy.
pub const RANK: Limit = Limit::new(64, "axes in one tensor", ErrorKind::Model);

/// Sizes of zero count as one. This keeps all size arithmetic far from overflow.
pub const ELEMENTS: Limit = Limit::new(1 << 40, "elements in one tensor", ErrorKind::Memory);

/// Backends keep a table with an entry for each.
pub const WINDOW_TAPS: Limit =
    Limit::new(1 << 24, "positions in one window", ErrorKind::Unsupported).lower_for_fuzzing();

/// Backends keep a table that is a few times as long.
pub const RESIZED_AXIS: Limit =
    Limit::new(1 << 26, "positions on a resized axis", ErrorKind::Unsupported).lower_for_fuzzing();

/// Fails if a tensor with these sizes is past [`RANK`] or [`ELEMENTS`].
#[inline]
pub fn check_shape(sizes: impl ExactSizeIterator<Item = usize> + Clone) -> Result<()> {
    RANK.check(sizes.len())?;
    let count = sizes.clone().fold(1u64, |count, size| count.saturating_mul(size.max(1) as u64));
    let shape = || alloc::format!("shape {:?} is too large", alloc::vec::Vec::from_iter(sizes));
    ELEMENTS.check(count).map_err(|error| error.within(shape()))
}
