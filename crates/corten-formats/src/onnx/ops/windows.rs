//! The attributes that convolutions and pools share.

use corten_ir::{Graph, Result, Value, Window, bail, dims};

use super::Call;
use crate::layers::windows;

/// The window that the attributes describe, without automatic padding.
pub(super) fn stated_window(op: &Call, kernel: &[i64]) -> Window {
    let unsigned = |values: &[i64]| values.iter().map(|&value| value as usize).collect::<Vec<_>>();
    let given = |name| op.ints(name).filter(|values| !values.is_empty());
    let mut window = Window::new(&unsigned(kernel));
    window.strides = given("strides").map_or(window.strides, unsigned);
    window.dilations = given("dilations").map_or(window.dilations, unsigned);
    if let Some(pads) = given("pads").filter(|_| op.text("auto_pad") != Some("VALID")) {
        let (before, after) = pads.split_at(pads.len() / 2);
        (window.before, window.after) = (dims(before), dims(after));
    }
    window
}

/// Whether an odd unit of padding goes first, if the padding is automatic.
pub(super) fn automatic_padding(op: &Call) -> Result<Option<bool>> {
    match op.text("auto_pad").unwrap_or_default() {
        "NOTSET" | "VALID" | "" => Ok(None),
        "SAME_UPPER" => Ok(Some(false)),
        "SAME_LOWER" => Ok(Some(true)),
        other => bail!(Model, "there is no auto_pad {other:?}"),
    }
}

/// The window that the attributes describe, over an image that is already channels last.
pub(super) fn window(graph: &Graph, op: &Call, image: Value, kernel: &[i64]) -> Result<Window> {
    let mut window = stated_window(op, kernel);
    windows::space(graph, image, &window)?;
    if let Some(odd_first) = automatic_padding(op)? {
        windows::pad_same(graph, image, &mut window, odd_first)?;
    }
    Ok(window)
}
