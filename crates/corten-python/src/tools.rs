//! The native half of `corten.tools`. Options arrive as the command's flags, so that each is defined once.

use std::ffi::OsString;
use std::fmt::Display;
use std::path::PathBuf;

use clap::{Args, Command, FromArgMatches};
use corten::{Model, Options, Tensor};
use corten_tools::accuracy::AccuracyArgs;
use corten_tools::classes::Labels;
use corten_tools::compare::{Against, CompareArgs, Expected};
use corten_tools::inputs::{FileArgs, Input, SizeArgs};
use corten_tools::inspect::{InspectArgs, Inspection};
use corten_tools::profile::Profile;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use serde::Serialize;

use crate::arrays::{self, Owned};
use crate::errors::{InputError, detached, raise};
use crate::model::NativeModel;

/// A report as JSON and as text.
type Report = (String, String);

fn report(report: &(impl Serialize + Display)) -> Report {
    (serde_json::to_string(report).expect("a report's keys are strings"), report.to_string())
}

fn parse<T: Args + FromArgMatches>(flags: Vec<OsString>) -> PyResult<T> {
    let command = T::augment_args(Command::new("corten").no_binary_name(true).disable_help_flag(true));
    command.try_get_matches_from(flags).and_then(|matches| T::from_arg_matches(&matches)).map_err(|usage| {
        let text = usage.to_string();
        let cause = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
        InputError::new_err(cause.to_owned())
    })
}

/// A tool's own options, and those for its inputs.
#[derive(Args)]
struct WithInputs<T: Args> {
    #[command(flatten)]
    own: T,
    #[command(flatten)]
    sizes: SizeArgs,
    #[command(flatten)]
    files: FileArgs,
}

#[derive(Args)]
struct Nothing {}

impl<T: Args> WithInputs<T> {
    /// The arrays, what the files hold, and generated inputs for the rest.
    fn inputs(&self, model: &Model, arrays: &[(String, Tensor)]) -> corten::Result<Vec<Input>> {
        let mut given = self.files.read(model, &self.sizes)?;
        given.extend(arrays.iter().map(|(name, tensor)| Input::new(name, tensor.clone())));
        self.sizes.complete(model.inputs(), given)
    }
}

fn tensors(model: &Model, arrays: &Bound<PyDict>) -> PyResult<Vec<(String, Tensor)>> {
    let tensor = |(name, value): (Bound<PyAny>, Bound<PyAny>)| {
        let name: String = name.extract()?;
        let tensor = arrays::to_item(&name, &value, model.inputs())?.into_tensor();
        tensor.map_err(|error| raise(error.within(&name))).map(|tensor| (name, tensor))
    };
    arrays.iter().map(tensor).collect()
}

/// Does long `work`, which calls back now and then. An exception there, such as from Ctrl-C, ends the work.
fn interruptible<T: Send>(
    py: Python,
    work: impl FnOnce(&mut dyn FnMut(&dyn Fn(Python) -> PyResult<()>) -> corten::Result<()>) -> corten::Result<T> + Send,
) -> PyResult<T> {
    let mut raised = None;
    let outcome = detached(py, || {
        work(&mut |callback| {
            raised = Python::attach(|py| py.check_signals().and_then(|()| callback(py))).err();
            raised.as_ref().map_or(Ok(()), |_| Err(corten::Error::new(corten::ErrorKind::Input, "interrupted")))
        })
    });
    raised.map_or(outcome, Err)
}

#[pyclass(frozen, module = "corten._core")]
pub(crate) struct NativeProfile(Profile);

#[pymethods]
impl NativeProfile {
    fn report(&self) -> Report {
        report(&self.0)
    }

    fn html(&self) -> String {
        self.0.html()
    }

    fn trace(&self, py: Python) -> String {
        py.detach(|| self.0.trace())
    }
}

#[pyfunction]
pub(crate) fn profile(
    model: &NativeModel,
    arrays: &Bound<PyDict>,
    flags: Vec<OsString>,
    runs: Option<usize>,
) -> PyResult<NativeProfile> {
    let (model, py) = (&model.model, arrays.py());
    let (args, arrays): (WithInputs<Nothing>, _) = (parse(flags)?, tensors(model, arrays)?);
    detached(py, || corten_tools::profile::profile(model, &args.inputs(model, &arrays)?, runs)).map(NativeProfile)
}

#[pyfunction]
pub(crate) fn start_profiling(model: &NativeModel) {
    model.model.start_recording();
}

#[pyfunction]
pub(crate) fn stop_profiling(py: Python, model: &NativeModel) -> PyResult<NativeProfile> {
    let model = &model.model;
    detached(py, || Profile::new(model, model.stop_recording()?)).map(NativeProfile)
}

#[derive(FromPyObject)]
pub(crate) enum Baseline<'py> {
    Arrays(Bound<'py, PyDict>),
    /// Backends or a file, and the backends' precision.
    Named(PathBuf, String),
}

#[pyfunction]
pub(crate) fn compare(
    model: &NativeModel,
    arrays: &Bound<PyDict>,
    flags: Vec<OsString>,
    against: Baseline,
) -> PyResult<Report> {
    let (model, py) = (&model.model, arrays.py());
    let (args, arrays): (WithInputs<CompareArgs>, _) = (parse(flags)?, tensors(model, arrays)?);
    let against = match against {
        Baseline::Arrays(expected) => Against::Saved(Expected::new(tensors(model, &expected)?)),
        Baseline::Named(name, precision) => {
            detached(py, || Against::named(&name, Options::default().with_precision(precision.parse()?)))?
        }
    };
    interruptible(py, |call| {
        let inputs = args.inputs(model, &arrays)?;
        let comparison =
            corten_tools::compare::compare(model, &against, &inputs, &args.own, &mut |_| call(&|_| Ok(())));
        comparison.map(|comparison| report(&comparison))
    })
}

#[pyfunction]
pub(crate) fn accuracy(
    py: Python,
    model: &NativeModel,
    folder: PathBuf,
    flags: Vec<OsString>,
    progress: Option<Py<PyAny>>,
) -> PyResult<Report> {
    let (model, args): (_, AccuracyArgs) = (&model.model, parse(flags)?);
    interruptible(py, |call| {
        let mut tell =
            |done, total| call(&|py| progress.iter().try_for_each(|it| it.call1(py, (done, total)).map(drop)));
        corten_tools::accuracy::accuracy(model, folder, &args, &mut tell).map(|accuracy| report(&accuracy))
    })
}

/// The report, and the drawing if there is one.
#[pyfunction]
pub(crate) fn inspect(
    model: &NativeModel,
    arrays: &Bound<PyDict>,
    flags: Vec<OsString>,
) -> PyResult<(Report, Option<String>)> {
    let (model, py) = (&model.model, arrays.py());
    let (args, arrays): (WithInputs<InspectArgs>, _) = (parse(flags)?, tensors(model, arrays)?);
    let inspection = detached(py, || corten_tools::inspect::inspect(model, &args.inputs(model, &arrays)?, &args.own))?;
    Ok((report(&inspection), inspection.dot))
}

#[pyfunction]
pub(crate) fn survey(py: Python, path: PathBuf, refusal: String) -> PyResult<Report> {
    let refusal = corten::Error::new(corten::ErrorKind::Unsupported, refusal);
    detached(py, || Inspection::of_refused(path, refusal).map(|inspection| report(&inspection)))
}

#[pyfunction]
pub(crate) fn doctor(py: Python) -> PyResult<Report> {
    detached(py, || corten_tools::doctor::doctor().map(|diagnosis| report(&diagnosis)))
}

#[pyfunction]
pub(crate) fn make_inputs<'py>(
    py: Python<'py>,
    model: &NativeModel,
    flags: Vec<OsString>,
) -> PyResult<Bound<'py, PyDict>> {
    let (model, args, named): (_, WithInputs<Nothing>, _) = (&model.model, parse(flags)?, PyDict::new(py));
    for Input { name, tensor, .. } in detached(py, || args.inputs(model, &[]))? {
        named.set_item(name, Owned::new(tensor).map_err(raise)?.into_array(py)?)?;
    }
    Ok(named)
}

#[pyfunction]
pub(crate) fn read_labels(py: Python, path: PathBuf, classes: usize) -> PyResult<Vec<String>> {
    detached(py, || Labels::read(path)?.fitted(classes))
}
