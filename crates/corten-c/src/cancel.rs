//! `corten_cancel`

use std::time::Duration;

use corten::Cancel;
use corten_compat::ffi::In;

/// Runs `work`, which `cancel` can stop unless it is null.
pub fn during<T>(cancel: Option<&Cancel>, work: impl FnOnce() -> T) -> T {
    match cancel {
        Some(cancel) => cancel.during(work),
        None => work(),
    }
}

#[unsafe(no_mangle)]
extern "C" fn corten_cancel_new(seconds: f64) -> Box<Cancel> {
    // A deadline that has passed gives a negative time.
    Box::new(Duration::try_from_secs_f64(seconds.max(0.0)).map_or_else(|_| Cancel::new(), Cancel::after))
}

#[unsafe(no_mangle)]
extern "C" fn corten_cancel_request(cancel: In<Cancel>) {
    cancel.optional().into_iter().for_each(Cancel::cancel);
}

#[unsafe(no_mangle)]
extern "C" fn corten_cancel_free(_cancel: Option<Box<Cancel>>) {}
