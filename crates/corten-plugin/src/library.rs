//! Loads a plug-in and calls it. Naming its path is the user's word that it keeps to the header.

use std::error::Error as _;
use std::ffi::{CStr, c_char};
use std::path::Path;
use std::ptr::{null, null_mut};
use std::sync::{Arc, Mutex};

use corten_ir::{Buffer, Result, Tensor, bail, ensure, error};

use crate::abi::{self, ENTRY, Opaque, VERSION};
use crate::offer::Offer;

/// Held during `open` and `close`, which the header promises never overlap.
static TURN: Mutex<()> = Mutex::new(());

/// A plug-in, opened for one model.
pub(crate) struct Library {
    pub name: String,
    table: abi::Table,
    supports: abi::Supports,
    run: abi::Run,
    state: Opaque,
}

// SAFETY: the header allows every function to be called on any thread, and all but the first and last at once.
unsafe impl Send for Library {}
// SAFETY: as for `Send`.
unsafe impl Sync for Library {}

/// Calls a function that may fail and leave a message.
fn attempt(function: impl FnOnce(*mut c_char) -> bool) -> Result<()> {
    // The extra zero ends even a message that fills its room.
    let mut message = [0u8; abi::MESSAGE_SIZE + 1];
    if function(message.as_mut_ptr().cast()) {
        return Ok(());
    }
    let cause = CStr::from_bytes_until_nul(&message).unwrap_or_default().to_string_lossy();
    bail!(Backend, "{}", if cause.is_empty() { "it gave no cause" } else { &cause })
}

fn load(path: &Path) -> Result<libloading::Library> {
    // Given a bare name, the system would look for it in its own folders.
    let path = std::path::absolute(path).map_err(|cause| error!(Backend, "{cause}"))?;
    let file = std::fs::metadata(&path).map_err(|cause| error!(Backend, "{cause}"))?;
    ensure!(file.is_file(), Backend, "it is not a file");
    // SAFETY: the user asked for this library's code to run.
    let loaded = unsafe {
        std::cfg_select! {
            // Bound lazily, a function that the library needs and lacks would end the process in the middle of a run.
            unix => libloading::os::unix::Library::open(Some(&path), libloading::os::unix::RTLD_NOW | libloading::os::unix::RTLD_LOCAL),
            // This finds the libraries that lie beside it.
            _ => libloading::os::windows::Library::load_with_flags(&path, libloading::os::windows::LOAD_WITH_ALTERED_SEARCH_PATH),
        }
    };
    loaded.map(Into::into).map_err(|cause| error!(Backend, "{}", cause.source().unwrap_or(&cause)))
}

impl Library {
    /// `taken` are the names that Corten's own backends have.
    pub fn open(path: &Path, threads: usize, taken: &[&str]) -> Result<Self> {
        let library = load(path)?;
        // SAFETY: the header gives the function its type, and every version of the table starts with its number.
        let table = unsafe {
            let entry = library.get::<abi::Entry>(ENTRY);
            let table = entry.map_err(|_| error!(Backend, "it is no plug-in, as it has no function {ENTRY}"))?(VERSION);
            ensure!(!table.is_null(), Backend, "it has no table for version {VERSION} of the plug-in interface");
            let own = table.cast::<u32>().read();
            ensure!(
                own == VERSION,
                Backend,
                "it is for version {own} of the plug-in interface, and this Corten has version {VERSION}; build it with this release's corten_plugin.h"
            );
            table.read()
        };
        let lacks = |what: &str| error!(Backend, "its table has no {what}");
        let supports = table.supports.ok_or_else(|| lacks("function `supports`"))?;
        let run = table.run.ok_or_else(|| lacks("function `run`"))?;
        // SAFETY: the header makes the name a C string.
        let name =
            (!table.name.is_null()).then(|| unsafe { CStr::from_ptr(table.name) }.to_string_lossy().into_owned());
        let name = name.filter(|name| !name.is_empty()).ok_or_else(|| lacks("name"))?;
        ensure!(!taken.contains(&&*name), Backend, "its name, {name:?}, is that of one of Corten's own backends");

        // It is never unloaded, since libraries such as OpenBLAS leave threads running in their code.
        std::mem::forget(library);
        let mut state = null_mut();
        if let Some(open) = table.open {
            let _turn = TURN.lock();
            // SAFETY: the arguments are as the header says.
            attempt(|message| unsafe { open(threads, &mut state, message) })
                .map_err(|cause| cause.within("it failed to open"))?;
        }
        Ok(Self { name, table, supports, run, state })
    }

    pub fn supports(&self, offer: &Offer, symbols: &[i64]) -> bool {
        // SAFETY: the arguments are as the header says.
        offer.in_c(symbols, |_| null(), null_mut(), |operation| unsafe { (self.supports)(self.state, operation) })
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        if let Some(close) = self.table.close {
            let _turn = TURN.lock();
            // SAFETY: it was opened, and whatever it prepared held it until released.
            unsafe { close(self.state) };
        }
    }
}

/// An operation that the plug-in has taken and prepared.
pub(crate) struct Prepared {
    library: Arc<Library>,
    pub offer: Offer,
    /// For each input that is constant, its elements.
    constants: Vec<Option<Arc<Tensor>>>,
    own: Opaque,
}

// SAFETY: as for `Library`.
unsafe impl Send for Prepared {}
// SAFETY: as for `Library`.
unsafe impl Sync for Prepared {}

impl Prepared {
    /// Each constant is aligned, and is the dense copy that the offer asks for.
    pub fn new(
        library: Arc<Library>,
        offer: Offer,
        constants: Vec<Option<Arc<Tensor>>>,
        symbols: &[i64],
    ) -> Result<Self> {
        let mut own = null_mut();
        if let Some(prepare) = library.table.prepare {
            let start = |number: usize| constants[number].as_ref().map_or(null(), |tensor| tensor.bytes().as_ptr());
            let outcome = offer.in_c(symbols, start, null_mut(), |operation| {
                // SAFETY: the arguments are as the header says, and the constants are kept until the release.
                attempt(|message| unsafe { prepare(library.state, operation, &mut own, message) })
            });
            outcome.map_err(|cause| {
                cause.within(format_args!("plug-in {} failed to prepare {}", library.name, offer.name()))
            })?;
        }
        Ok(Self { library, offer, constants, own })
    }

    /// `given` are the tensors behind the inputs that are not constant.
    pub fn run(&self, symbols: &[i64], given: Vec<Tensor>, result: &mut Buffer) -> Result<()> {
        let (Self { library, offer, .. }, mut given) = (self, given.into_iter());
        let mut tensors = Vec::new();
        for (input, constant) in offer.inputs.iter().zip(&self.constants) {
            let tensor = constant.as_deref().cloned().or_else(|| given.next()).expect("each input has a tensor");
            let fits = tensor.dtype() == input.dtype && input.layout.evaluate(symbols).fits(tensor.len());
            ensure!(fits, Backend, "an operand of {} lies outside its tensor", offer.name());
            let is_aligned = tensor.bytes().as_ptr().addr().is_multiple_of(input.dtype.size());
            tensors.push(if is_aligned { tensor } else { tensor.duplicate()? });
        }
        assert_eq!(result.len(), offer.result.layout.evaluate(symbols).count() * offer.result.dtype.size());
        let start = |number: usize| tensors[number].bytes().as_ptr();
        let outcome = offer.in_c(symbols, start, result.as_mut_ptr(), |operation| {
            // SAFETY: every operand was just checked against its memory.
            attempt(|message| unsafe { (library.run)(library.state, self.own, operation, message) })
        });
        outcome.map_err(|cause| cause.within(format_args!("plug-in {} failed to run {}", library.name, offer.name())))
    }
}

impl Drop for Prepared {
    fn drop(&mut self) {
        if let (Some(_), Some(release)) = (self.library.table.prepare, self.library.table.release) {
            // SAFETY: it was prepared, and no run can be using it.
            unsafe { release(self.library.state, self.own) };
        }
    }
}
