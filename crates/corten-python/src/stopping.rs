//! What can stop a call: Ctrl-C and other signals, a `corten.Cancel`, and a timeout.

use std::cell::Cell;
use std::time::{Duration, Instant};

use corten_host::Refusal;
use pyo3::exceptions::PyKeyError;
use pyo3::prelude::*;

use crate::errors::InputError;

/// Taking the GIL can mean a wait of milliseconds, so a call looks for signals no more often than this.
const BETWEEN_LOOKS: Duration = Duration::from_millis(100);

/// Stops the loads and runs that it is given to, from any thread.
#[pyclass(frozen, module = "corten")]
pub(crate) struct Cancel(corten::Cancel);

#[pymethods]
impl Cancel {
    #[new]
    fn new() -> Self {
        Self(corten::Cancel::new())
    }

    /// Stops the calls that are under way, and all later ones.
    fn cancel(&self) {
        self.0.cancel();
    }
}

/// A call's `timeout` and `cancel`.
pub(crate) struct Stops([Option<corten::Cancel>; 2]);

impl Stops {
    pub fn new(timeout: Option<&Bound<PyAny>>, cancel: Option<&Bound<PyAny>>) -> PyResult<Self> {
        let after = |timeout: &Bound<PyAny>| match timeout.extract::<f64>() {
            // A deadline that has passed gives a negative time.
            Ok(seconds) if !seconds.is_nan() => {
                Ok(corten::Cancel::after(Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX)))
            }
            _ => Err(InputError::new_err(format!("timeout must be a number of seconds or None, not {timeout:?}"))),
        };
        let given = |cancel: &Bound<PyAny>| match cancel.cast::<Cancel>() {
            Ok(cancel) => Ok(cancel.get().0.clone()),
            Err(_) => Err(InputError::new_err(format!("cancel must be a corten.Cancel or None, not {cancel:?}"))),
        };
        Ok(Self([timeout.map(after).transpose()?, cancel.map(given).transpose()?]))
    }

    pub fn during<T>(&self, work: impl FnOnce() -> T) -> T {
        match &self.0 {
            [None, None] => work(),
            [Some(one), None] | [None, Some(one)] => one.during(work),
            [Some(timeout), Some(cancel)] => timeout.during(|| cancel.during(work)),
        }
    }
}

/// Whether this is the thread on which Python handles signals. In a forked child, another may be.
pub(crate) fn handles_signals(py: Python) -> PyResult<bool> {
    thread_local!(static KNOWN: Cell<Option<(u32, bool)>> = const { Cell::new(None) });
    let ask = || -> PyResult<bool> {
        // It is not imported for this, as that would slow the start of a program that has one thread.
        let threading = py.import("sys")?.getattr("modules")?.get_item("threading")?;
        threading.call_method0("main_thread")?.getattr("ident")?.eq(threading.call_method0("get_ident")?)
    };
    let generation = corten_host::generation();
    if KNOWN.get().is_none_or(|(then, _)| then != generation) {
        let is_main = match ask() {
            Err(error) if error.is_instance_of::<PyKeyError>(py) => true,
            answer => answer?,
        };
        KNOWN.set(Some((generation, is_main)));
    }
    Ok(KNOWN.get() == Some((generation, true)))
}

/// Runs `work` without the GIL, and signals' handlers now and then. If one raises, that stops the work.
pub(crate) fn with_signals<T>(work: impl FnOnce() -> T) -> PyResult<T> {
    let (due, raised) = (Cell::new(None), Cell::new(None));
    let look = || {
        let now = Instant::now();
        due.set(due.get().or(Some(now + BETWEEN_LOOKS)));
        if Some(now) < due.get() {
            return None;
        }
        let outcome = corten_host::aside(|| Python::attach(|py| py.check_signals()));
        // Waiting for other threads to give up the GIL then costs about a hundredth of the time.
        due.set(Some(Instant::now() + (100 * now.elapsed()).clamp(BETWEEN_LOOKS, 5 * BETWEEN_LOOKS)));
        raised.set(Some(outcome.err()?));
        Some(Refusal::Cancelled)
    };
    let result = corten_host::watched(&look, work);
    raised.take().map_or(Ok(result), Err)
}
