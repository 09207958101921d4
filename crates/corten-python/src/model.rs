//! The base class of `corten.Model`. It has `run`, so that a call passes through no Python frame.

use std::path::PathBuf;

use corten::{Extent, Item, Memory, Model, Options, Port, Tensor};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::pybacked::{PyBackedBytes, PyBackedStr};
use pyo3::types::{PyBytes, PyDict, PyList, PyMapping, PyString, PyTuple};

use crate::arrays::{self, Owned};
use crate::dlpack::DeviceArray;
use crate::errors::{InputError, detached};
use crate::stopping::Stops;

#[pyclass(frozen, subclass, module = "corten._core")]
pub(crate) struct NativeModel {
    pub(crate) model: Model,
    /// Made once, as a decoder has dozens and a string remembers its hash.
    output_names: Vec<Py<PyString>>,
}

#[derive(FromPyObject)]
enum Origin {
    Bytes(PyBackedBytes),
    Path(PathBuf),
    Signature(Py<NativeModel>, String),
}

struct BytesMemory(PyBackedBytes);

impl Memory for BytesMemory {
    fn bytes(&self) -> &[u8] {
        &self.0
    }
}

/// A result that belongs to the caller alone.
pub(crate) enum Delivery {
    OnHost(Owned),
    OnCard(DeviceArray),
}

impl Delivery {
    pub(crate) fn new(tensor: Tensor) -> corten::Result<Self> {
        match tensor.cuda_address() {
            Some(_) => DeviceArray::new(tensor).map(Self::OnCard),
            None => Owned::new(tensor).map(Self::OnHost),
        }
    }

    pub(crate) fn into_object(self, py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        match self {
            Self::OnHost(array) => array.into_array(py),
            Self::OnCard(array) => array.into_bound_py_any(py),
        }
    }
}

/// A name, the name of a type, a shape, and a scale and zero point.
type PortFields<'a, 'py> = (&'a str, &'static str, Option<Bound<'py, PyTuple>>, Option<(f64, i64)>);

/// The backends, the threads, the precision and the memory limit.
type OptionFields = (Vec<String>, Option<usize>, String, Option<String>);

/// An argument that is checked here, to raise Corten's own error.
type Given<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

#[pymethods]
impl NativeModel {
    #[new]
    #[pyo3(signature = (origin, options, timeout=None, cancel=None))]
    fn new(py: Python, origin: Origin, options: OptionFields, timeout: Given, cancel: Given) -> PyResult<Self> {
        let ((backends, threads, precision, memory_limit), stops) = (options, Stops::new(timeout, cancel)?);
        let model = detached(py, || {
            let mut options = Options::default().with_backends(backends).with_precision(precision.parse()?);
            options.threads = threads;
            options.memory_limit = memory_limit.as_deref().map(Options::parse_size).transpose()?;
            stops.during(|| match origin {
                Origin::Bytes(bytes) => Model::from_bytes(BytesMemory(bytes), &options),
                Origin::Signature(whole, name) => whole.get().model.signature(&name),
                Origin::Path(path) => Model::load(path, &options),
            })
        })?;
        let output_names = model.outputs().iter().map(|port| PyString::intern(py, &port.name).unbind()).collect();
        Ok(Self { model, output_names })
    }

    /// Runs the model on a mapping of input names to arrays.
    ///
    /// Returns a dict in the model's output order. Its arrays are writable and belong to the caller. A sequence is a
    /// list of arrays, and an absent optional is None. The call stops after `timeout` seconds, or when `cancel` says so.
    #[pyo3(signature = (inputs, *, timeout=None, cancel=None))]
    fn run<'py>(&self, inputs: &Bound<'py, PyAny>, timeout: Given, cancel: Given) -> PyResult<Bound<'py, PyDict>> {
        self.call(inputs, None, &Stops::new(timeout, cancel)?)
    }

    /// As `run`, but returns the tensors with these names, which may be any that the model's operators compute.
    #[pyo3(signature = (names, inputs, *, timeout=None, cancel=None))]
    fn run_to<'py>(
        &self,
        names: Vec<String>,
        inputs: &Bound<'py, PyAny>,
        timeout: Given,
        cancel: Given,
    ) -> PyResult<Bound<'py, PyDict>> {
        self.call(inputs, Some(&names), &Stops::new(timeout, cancel)?)
    }

    /// Makes a stateful model forget its earlier calls.
    fn reset(&self) {
        self.model.reset();
    }

    /// Whether the model remembers anything from one call to the next.
    #[getter]
    fn is_stateful(&self) -> bool {
        self.model.is_stateful()
    }

    /// The names that `signature` takes.
    #[getter]
    fn signatures(&self) -> Vec<String> {
        self.model.signatures()
    }

    /// The name of the file's format.
    #[getter]
    fn format(&self) -> &'static str {
        self.model.format()
    }

    fn _save(&self, py: Python, path: PathBuf) -> PyResult<()> {
        detached(py, || self.model.save(path))
    }

    /// What `save` would write, which `corten.load` takes.
    fn to_bytes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        Ok(PyBytes::new(py, &detached(py, || self.model.to_bytes())?))
    }

    fn _inputs<'py>(&self, py: Python<'py>) -> PyResult<Vec<PortFields<'_, 'py>>> {
        self.model.inputs().iter().map(|port| fields(py, port)).collect()
    }

    fn _outputs<'py>(&self, py: Python<'py>) -> PyResult<Vec<PortFields<'_, 'py>>> {
        self.model.outputs().iter().map(|port| fields(py, port)).collect()
    }

    fn _metadata(&self) -> Vec<(String, String)> {
        self.model.metadata()
    }

    fn _operators(&self) -> Vec<(String, usize)> {
        self.model.operators()
    }

    fn _steps(&self) -> Vec<(String, String)> {
        self.model.steps().into_iter().map(|step| (step.backend, step.description)).collect()
    }
}

impl NativeModel {
    fn call<'py>(
        &self,
        inputs: &Bound<'py, PyAny>,
        wanted: Option<&[String]>,
        stops: &Stops,
    ) -> PyResult<Bound<'py, PyDict>> {
        let (py, inputs) = (inputs.py(), self.as_dict(inputs)?);
        let mut tensors = Vec::with_capacity(inputs.len());
        for (name, value) in inputs {
            let not_text = |_| InputError::new_err(format!("an input's name must be a str, not {name:?}"));
            let name: PyBackedStr = name.extract().map_err(not_text)?;
            let item = arrays::to_item(&name, &value, self.model.inputs())?;
            tensors.push((name, item));
        }
        // The last reference to each array stays here: dropped without the GIL, it would go through a locked queue.
        let results: Vec<Item<Delivery>> = detached(py, || {
            let named = tensors.iter().map(|(name, tensor)| (&**name, tensor.clone()));
            let outputs = stops.during(|| match wanted {
                Some(names) => self.model.run_to(names, named),
                None => self.model.run(named),
            })?;
            outputs.into_items().into_iter().map(|item| item.try_map(Delivery::new)).collect()
        })?;
        let named = PyDict::new(py);
        let wanted = wanted.map(|names| Vec::from_iter(names.iter().map(|name| PyString::new(py, name).unbind())));
        for (name, result) in wanted.as_ref().unwrap_or(&self.output_names).iter().zip(results) {
            match result.try_map(|delivery| delivery.into_object(py))? {
                Item::Tensor(array) => named.set_item(name, array)?,
                Item::Sequence(arrays) => named.set_item(name, PyList::new(py, arrays)?)?,
                Item::Absent => named.set_item(name, py.None())?,
            }
        }
        Ok(named)
    }

    fn as_dict<'py>(&self, inputs: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyDict>> {
        if let Ok(dict) = inputs.cast::<PyDict>() {
            // Converting an array can let another thread in, and a dict must not change while it is walked.
            return dict.copy();
        }
        let Ok(mapping) = inputs.cast::<PyMapping>() else {
            let names: Vec<&str> = self.model.inputs().iter().map(|port| port.name.as_str()).collect();
            let found = inputs.get_type().name()?;
            return Err(InputError::new_err(format!("expected a dict with the keys {names:?}, got {found}")));
        };
        let dict = PyDict::new(inputs.py());
        dict.update(mapping)?;
        Ok(dict)
    }
}

fn fields<'a, 'py>(py: Python<'py>, port: &'a Port) -> PyResult<PortFields<'a, 'py>> {
    let extent = |extent: &Extent| match extent {
        Extent::Fixed(size) => size.into_py_any(py),
        Extent::Named(name) => name.into_py_any(py),
        Extent::Unknown => Ok(py.None()),
    };
    let shape = |extents: &Vec<Extent>| PyTuple::new(py, extents.iter().map(extent).collect::<PyResult<Vec<_>>>()?);
    let quantization = port.quantization.map(|own| (own.scale.0, own.zero_point));
    Ok((&port.name, port.dtype.name(), port.shape.as_ref().map(shape).transpose()?, quantization))
}
