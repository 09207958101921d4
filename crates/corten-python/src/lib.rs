//! `corten._core`: the part of the Python package that must be native. The rest is in `python/corten`.

#![deny(unsafe_code)]

#[allow(unsafe_code)]
mod arrays;
mod blas;
mod chess;
mod compat;
#[allow(unsafe_code)]
mod dlpack;
mod errors;
mod model;
mod stopping;
mod tools;

#[pyo3::pymodule]
mod _core {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::blas::NativeBlas;
    #[pymodule_export]
    use crate::chess::{encode_positions, evaluate_positions};
    #[pymodule_export]
    use crate::compat::{check_config_entry, onnxruntime_metadata, onnxruntime_version, port_forms};
    #[pymodule_export]
    use crate::dlpack::DeviceArray;
    #[pymodule_export]
    use crate::model::NativeModel;
    #[pymodule_export]
    use crate::stopping::Cancel;
    #[pymodule_export]
    use crate::tools::{
        NativeProfile, accuracy, compare, doctor, inspect, make_inputs, profile, read_labels, start_profiling,
        stop_profiling, survey,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// The names of the backends that work on this machine.
    #[pyfunction]
    fn backends(py: Python) -> PyResult<Vec<String>> {
        crate::errors::detached(py, || Ok(corten::backends()))
    }

    /// Carries out the `corten` command, and returns its exit status.
    #[pyfunction]
    fn command(py: Python, arguments: Vec<std::ffi::OsString>) -> u8 {
        py.detach(|| corten_cli::main(arguments))
    }
}
