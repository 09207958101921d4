//! ONNX Runtime's C API: one table of functions, which `OrtGetApiBase` leads to.
//!
//! `slots.txt` names the table's slots in order. Each file here fills some by name, and the rest say that they are not
//! implemented. A function's arguments are those of its namesake in ONNX Runtime's header.

#![allow(non_snake_case)]

/// Declares which slots a file fills. One without `= function` is filled by the function of its own name.
macro_rules! slots {
    ($($name:ident $(= $function:expr)?,)+) => {
        pub(super) const SLOTS: &[(&str, *const ())] = &[$((stringify!($name), slots!(@filler $name $($function)?)),)+];
    };
    (@filler $name:ident) => { $name as *const () };
    (@filler $name:ident $function:expr) => { $function as *const () };
}

mod binding;
mod memory;
mod metadata;
mod options;
mod providers;
mod run;
mod session;
mod types;
mod values;

use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr;
use std::sync::LazyLock;

use corten::{ErrorKind, Result};
use corten_ir::error;
pub use metadata::Metadata;
pub use options::check_config_entry;

use crate::ffi::{In, Text, c_string, guarded, log, release};

/// The newest release whose table this one stands in for.
pub const VERSION: &CStr = c"1.32.0";
const API_VERSION: u32 = 32;
const SLOT_NAMES: &str = include_str!("slots.txt");

/// `OrtStatus`
pub struct Failure {
    code: c_int,
    message: CString,
}

/// Null is success.
type Status = Option<Box<Failure>>;

fn status(work: impl FnOnce() -> Result<()>) -> Status {
    let error = guarded(work).err()?;
    let code = match error.kind() {
        ErrorKind::Input => 2,
        ErrorKind::Io => 3,
        ErrorKind::Model => 7,
        ErrorKind::Unsupported => 9,
        _ => 1,
    };
    Some(Box::new(Failure { code, message: c_string(error) }))
}

extern "C" fn CreateStatus(code: c_int, message: Text) -> Status {
    Some(Box::new(Failure { code, message: message.raw().unwrap_or_default().into() }))
}

extern "C" fn GetErrorCode(status: In<Failure>) -> c_int {
    status.optional().map_or(0, |failure| failure.code)
}

extern "C" fn GetErrorMessage(status: In<Failure>) -> *const c_char {
    status.optional().map_or(c"", |failure| &failure.message).as_ptr()
}

extern "C" fn GetBuildInfoString() -> *const c_char {
    concat!("Corten ", env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

// The caller clears its own arguments away, so these three can stand in for a function that takes any.

/// For a setting that tunes ONNX Runtime or its log, and changes no result.
extern "C" fn without_effect() -> Status {
    None
}

/// For a function that cannot return a status. Each needs an object that no slot here makes.
extern "C" fn nothing() -> usize {
    0
}

extern "C" fn lacking<const ROW: usize, const COLUMN: usize>() -> Status {
    refuse(16 * ROW + COLUMN)
}

#[inline(never)]
fn refuse(slot: usize) -> Status {
    let name = SLOT_NAMES.split_whitespace().nth(slot).map_or_else(|| format!("function {slot}"), str::to_owned);
    status(|| Err(error!(Unsupported, "Corten does not implement ONNX Runtime's {name}")))
}

slots! {
    CreateStatus,
    GetErrorCode,
    GetErrorMessage,
    ReleaseStatus = release::<Failure>,
    GetBuildInfoString,
}

/// Whether a slot that no file fills returns something other than a status.
fn returns_no_status(name: &str) -> bool {
    let families = ["HardwareDevice_", "EpDevice_", "ExternalInitializerInfo_", "SyncStream_"];
    let others = ["GetExperimentalFunction", "RunOptionsSetSyncStream"];
    families.iter().any(|family| name.starts_with(family))
        || others.contains(&name)
        || name.contains("KeyValue")
        || name.starts_with("Release") && name != "ReleaseSharedAllocator"
        || name.ends_with("Api") && name != "GetExecutionProviderApi"
}

/// Each slot's address. It has more slots than names, for those of the newest release.
static TABLE: LazyLock<Vec<usize>> = LazyLock::new(|| {
    macro_rules! stubs {
        ($($row:literal)+) => { [$(stubs!(@row $row: 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15),)+] };
        (@row $row:literal: $($column:literal)+) => { [$(lacking::<$row, $column> as *const (),)+] };
    }
    let mut table = stubs!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27).concat();
    let names = Vec::from_iter(SLOT_NAMES.split_whitespace());
    for (slot, _) in table.iter_mut().zip(&names).filter(|(_, name)| returns_no_status(name)) {
        *slot = nothing as *const ();
    }
    let files = [
        SLOTS,
        binding::SLOTS,
        memory::SLOTS,
        metadata::SLOTS,
        options::SLOTS,
        providers::SLOTS,
        run::SLOTS,
        session::SLOTS,
        types::SLOTS,
        values::SLOTS,
    ];
    for (name, function) in files.concat() {
        table[names.iter().position(|&own| own == name).expect("each function has a slot")] = function;
    }
    table.into_iter().map(<*const ()>::expose_provenance).collect()
});

/// `OrtApiBase`
#[repr(C)]
struct Base {
    api: extern "C" fn(u32) -> *const usize,
    version: extern "C" fn() -> *const c_char,
}

extern "C" fn api(version: u32) -> *const usize {
    if (1..=API_VERSION).contains(&version) {
        return TABLE.as_ptr();
    }
    log(format_args!("there are versions 1 to {API_VERSION} of ONNX Runtime's API, and not {version}"));
    ptr::null()
}

extern "C" fn version() -> *const c_char {
    VERSION.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn OrtGetApiBase() -> &'static Base {
    &Base { api, version }
}
