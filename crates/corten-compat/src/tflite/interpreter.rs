//! What the delegate needs of the interpreter, and the C types that both ABIs share.
//!
//! All pointers here come from TFLite, which keeps them valid during a call to the delegate.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::NonNull;
use std::slice;

use corten::Result;
use corten_formats::tflite::live::{self, Description, Level, LiveNode, Quantization, Sparsity};
use corten_ir::{bail, ensure, error};

use crate::ffi::{Borrowed, Text, c_string, guarded};

/// `TfLiteStatus`
pub type Status = c_int;

/// Values of `TfLiteAllocationType`.
pub mod allocation {
    pub const CONSTANT: i32 = 1;
    pub const DYNAMIC: i32 = 4;
    /// On the heap, and filled while the graph is prepared.
    pub const PRECOMPUTED: i32 = 5;
}

pub trait Interpreter {
    /// The nodes, in the order in which they run.
    fn plan(&self) -> Result<Vec<i32>>;

    fn node(&self, index: i32) -> Result<LiveNode<'_>>;

    fn storage(&self, tensor: i32) -> Storage;

    fn declaration(&self, tensor: i32) -> Declaration<'_>;

    /// Takes `sizes` over.
    fn resize(&self, tensor: i32, sizes: List<i32>) -> Status;

    /// Says that the tensor's size is known only once it is computed.
    fn make_dynamic(&self, tensor: i32);

    fn report(&self, message: &CStr);

    /// Does `work`, and reports its error or panic.
    fn attempt(&self, work: impl FnOnce() -> Result<()>) -> Status {
        guarded(work).inspect_err(|error| self.report(&c_string(format_args!("Corten: {error}")))).is_err().into()
    }

    fn is_constant(&self, tensor: i32) -> bool {
        self.storage(tensor).allocation == allocation::CONSTANT
    }

    fn describe(&self, tensor: i32) -> Result<Description> {
        let (Storage { sizes, data, len, allocation }, declared) = (self.storage(tensor), self.declaration(tensor));
        let len = if allocation == allocation::CONSTANT && !data.is_null() { len } else { 0 };
        Ok(Description {
            name: declared.name,
            type_code: live::type_code(declared.type_code)?,
            sizes,
            signature: declared.signature,
            quantization: declared.quantization.read()?,
            sparsity: declared.sparsity.map(RawSparsity::read),
            // SAFETY: constants lie in the model, which must outlive the interpreter and so its delegated kernels.
            stored: (unsafe { Borrowed::memory(data, len) }, 0..len),
            is_variable: declared.is_variable,
        })
    }
}

pub fn check(status: Status, what: &str) -> Result<()> {
    ensure!(status == 0, Backend, "TFLite failed to {what}");
    Ok(())
}

/// # Safety
/// `start` is null, or points to `len` elements that last as long as the result.
pub unsafe fn elements<'a, T>(start: *const T, len: impl TryInto<usize>) -> &'a [T] {
    // SAFETY: the caller's promise.
    if start.is_null() { &[] } else { unsafe { slice::from_raw_parts(start, len.try_into().unwrap_or(0)) } }
}

/// # Safety
/// The pointers are those of one of the interpreter's nodes, whose operator is `code`.
pub unsafe fn node<'a>(
    (code, custom_name): (i32, &Text),
    [inputs, outputs]: [&'a [i32]; 2],
    params: *const u8,
    (custom_options, custom_len): (*const u8, c_int),
) -> LiveNode<'a> {
    let custom_name = custom_name.optional().unwrap_or_default().into_owned();
    // SAFETY: the caller's promise; and an operator's struct is at least as long as `params_len` says.
    let (params, custom_options) =
        unsafe { (elements(params, live::params_len(code)), elements(custom_options, custom_len)) };
    LiveNode { code, custom_name, inputs, outputs, params, custom_options }
}

/// What changes about a tensor from call to call.
pub struct Storage {
    pub sizes: Vec<i32>,
    pub data: *mut c_void,
    pub len: usize,
    pub allocation: i32,
}

/// What does not.
pub struct Declaration<'a> {
    pub name: String,
    pub type_code: i32,
    pub signature: Vec<i32>,
    pub quantization: RawQuantization,
    pub sparsity: Option<&'a RawSparsity>,
    pub is_variable: bool,
}

/// `TfLiteIntArray *` or `TfLiteFloatArray *`: a length, then the elements. Null is empty.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct List<T>(Option<NonNull<T>>);

impl<T> List<T> {
    pub const EMPTY: Self = Self(None);

    pub fn get(&self) -> &[T] {
        let Some(len) = self.0.map(NonNull::cast::<c_int>) else { return &[] };
        // SAFETY: both element types take four bytes, so they follow the length directly.
        unsafe { elements(len.add(1).cast().as_ptr(), len.read()) }
    }
}

impl List<i32> {
    /// On C's heap, where TFLite can free it.
    pub fn new(values: &[i32]) -> Result<Self> {
        // SAFETY: the allocation has room for the length and the values.
        unsafe {
            let start = NonNull::new(libc::malloc(4 + size_of_val(values)).cast::<c_int>());
            let start = start.ok_or_else(|| error!(Memory, "cannot allocate {} integers", values.len()))?;
            start.write(values.len() as c_int);
            start.add(1).as_ptr().copy_from(values.as_ptr(), values.len());
            Ok(Self(Some(start.cast())))
        }
    }

    /// Lends `values` to TFLite as a list.
    pub fn lend<R>(values: &[i32], borrower: impl FnOnce(Self) -> R) -> R {
        let mut whole = [&[values.len() as c_int], values].concat();
        borrower(Self(NonNull::new(whole.as_mut_ptr().cast())))
    }

    fn positions(&self) -> Vec<usize> {
        self.get().iter().map(|&position| position as usize).collect()
    }
}

/// `TfLiteQuantization`
#[repr(C)]
#[derive(Clone, Copy)]
pub struct RawQuantization {
    kind: c_int,
    params: *const Affine,
}

/// `TfLiteAffineQuantization`
#[repr(C)]
struct Affine {
    scales: List<f32>,
    zero_points: List<i32>,
    axis: i32,
}

impl RawQuantization {
    fn read(&self) -> Result<Option<Quantization>> {
        let affine = match self.kind {
            0 => None,
            // SAFETY: this kind has these parameters.
            1 => unsafe { self.params.as_ref() },
            _ => bail!(Unsupported, "quantisation by blocks is not supported"),
        };
        Ok(affine.map(|own| Quantization {
            scales: own.scales.get().to_vec(),
            zero_points: own.zero_points.get().iter().copied().map(i64::from).collect(),
            axis: own.axis as usize,
        }))
    }
}

/// `TfLiteSparsity`
#[repr(C)]
pub struct RawSparsity {
    order: List<i32>,
    blocked: List<i32>,
    levels: *const RawLevel,
    level_count: c_int,
}

/// `TfLiteDimensionMetadata`
#[repr(C)]
struct RawLevel {
    format: c_int,
    size: c_int,
    segments: List<i32>,
    listed: List<i32>,
}

impl RawSparsity {
    fn read(&self) -> Sparsity {
        let level = |own: &RawLevel| match own.format {
            0 => Level { is_dense: true, size: own.size as usize, segments: Vec::new(), listed: Vec::new() },
            _ => Level { is_dense: false, size: 0, segments: own.segments.positions(), listed: own.listed.positions() },
        };
        // SAFETY: the count is that of the levels.
        let levels = unsafe { elements(self.levels, self.level_count) }.iter().map(level).collect();
        Sparsity { order: self.order.positions(), blocked: self.blocked.positions(), levels }
    }
}
