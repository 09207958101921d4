//! What `corten.onnxruntime` shares with ONNX Runtime's C API. Linking that crate also makes this library the delegate.

use std::collections::BTreeMap;

use corten_compat::onnxruntime::{self, Metadata};
use pyo3::prelude::*;

use crate::errors::raise;
use crate::model::NativeModel;

#[pyfunction]
pub(crate) fn onnxruntime_version() -> String {
    onnxruntime::VERSION.to_string_lossy().into_owned()
}

#[pyfunction]
pub(crate) fn onnxruntime_metadata(model: &NativeModel) -> ([String; 5], i64, BTreeMap<String, String>) {
    let Metadata { texts, version, custom } = Metadata::of(&model.model);
    (texts, version, custom)
}

#[pyfunction]
pub(crate) fn check_config_entry(key: &str, value: &str) -> PyResult<()> {
    onnxruntime::check_config_entry(key, value).map_err(raise)
}

/// For the inputs and for the outputs: whether each is a sequence, and whether it is optional.
#[pyfunction]
pub(crate) fn port_forms(model: &NativeModel) -> [Vec<(bool, bool)>; 2] {
    let sides = [model.model.inputs(), model.model.outputs()];
    sides.map(|ports| ports.iter().map(|port| (port.is_sequence, port.is_optional)).collect())
}
