//! One delegated partition, through TFLite's three stages: made, prepared for some shapes, and invoked.

use corten::{ErrorKind, Model, Options, Result, Tensor};
use corten_formats::tflite::live::{Edge, Partition};
use corten_ir::{ensure, error};

use super::interpreter::{List, Status, Storage, allocation, check};
use super::{Interpreter, selection};
use crate::ffi::{self, Borrowed, guarded};

/// A node's `user_data`. TFLite takes no error while it makes a kernel, so that waits for the next stage.
pub struct Handle(Result<Kernel>);

struct Kernel {
    partition: Partition,
    options: Options,
    prepared: Option<Prepared>,
}

struct Prepared {
    model: Model,
    input_shapes: Vec<Vec<usize>>,
    /// `None` if they depend on data.
    output_shapes: Option<Vec<Vec<usize>>>,
}

impl Handle {
    pub fn new(interpreter: &impl Interpreter, nodes: &[i32], results: &[i32], options: Options) -> Box<Self> {
        Box::new(Self(guarded(|| {
            let nodes = selection::with_unpackers(interpreter, nodes)?;
            let partition = Partition::new(&nodes, results, &|tensor| interpreter.describe(tensor))?;
            Ok(Kernel { partition, options, prepared: None })
        })))
    }

    fn kernel(&mut self) -> Result<&mut Kernel> {
        self.0.as_mut().map_err(|error| error.clone())
    }

    pub fn prepare(&mut self, interpreter: &impl Interpreter) -> Status {
        interpreter.attempt(|| self.kernel()?.prepare(interpreter))
    }

    pub fn invoke(&mut self, interpreter: &impl Interpreter) -> Status {
        interpreter.attempt(|| self.kernel()?.invoke(interpreter))
    }
}

impl Kernel {
    fn prepare(&mut self, interpreter: &impl Interpreter) -> Result<()> {
        let shapes = input_shapes(interpreter, &self.partition)?;
        if self.prepared.as_ref().is_none_or(|prepared| prepared.input_shapes != shapes) {
            self.prepared = Some(self.prepare_for(shapes)?);
        }
        let known = self.prepared.as_ref().and_then(|prepared| prepared.output_shapes.as_ref());
        for (number, edge) in self.partition.writes.iter().enumerate().filter(|(_, edge)| !edge.is_variable) {
            // Later nodes would take a tensor that TFLite once precomputed to be filled already.
            if known.is_none() || interpreter.storage(edge.index).allocation == allocation::PRECOMPUTED {
                interpreter.make_dynamic(edge.index);
            }
            known.map_or(Ok(()), |shapes| resize(interpreter, edge, &shapes[number]))?;
        }
        Ok(())
    }

    /// An axis is fixed until it is first resized. From then on, one model serves all its sizes.
    fn prepare_for(&mut self, input_shapes: Vec<Vec<usize>>) -> Result<Prepared> {
        let output_shapes = match self.partition.output_shapes(&input_shapes) {
            Err(error) if error.kind() == ErrorKind::NeedsData => None,
            shapes => Some(shapes?),
        };
        if self.prepared.is_none() {
            self.partition.fix_inputs(&input_shapes);
        }
        let model = match self.prepared.take() {
            Some(earlier) if !self.partition.open_inputs(&input_shapes) => earlier.model,
            _ => Model::from_source(Box::new(self.partition.clone()), &self.options)?,
        };
        Ok(Prepared { model, input_shapes, output_shapes })
    }

    fn invoke(&self, interpreter: &impl Interpreter) -> Result<()> {
        let Prepared { model, .. } = self.prepared.as_ref().ok_or_else(|| error!(Input, "the node is not prepared"))?;
        let mut inputs = Vec::with_capacity(self.partition.reads.len());
        for (edge, port) in self.partition.reads.iter().zip(model.inputs()) {
            let Storage { sizes, data, len, .. } = interpreter.storage(edge.index);
            // SAFETY: the tensor holds these bytes for the whole call, and only `deliver` writes to a variable.
            let memory = unsafe { Borrowed::memory(data, len) };
            inputs.push((&port.name, Tensor::from_memory(port.dtype, &shape(edge, &sizes)?, memory, 0)?));
        }
        let results = model.run(inputs)?.into_tensors();
        self.partition.writes.iter().zip(results).try_for_each(|(edge, result)| deliver(interpreter, edge, result))
    }
}

pub fn input_shapes(interpreter: &impl Interpreter, partition: &Partition) -> Result<Vec<Vec<usize>>> {
    partition.reads.iter().map(|edge| shape(edge, &interpreter.storage(edge.index).sizes)).collect()
}

fn shape(edge: &Edge, sizes: &[i32]) -> Result<Vec<usize>> {
    let mut shape = ffi::shape(sizes)?;
    shape.extend(edge.is_complex.then_some(2));
    Ok(shape)
}

fn resize(interpreter: &impl Interpreter, edge: &Edge, shape: &[usize]) -> Result<()> {
    let size =
        |&size: &usize| i32::try_from(size).map_err(|_| error!(Memory, "shape {shape:?} is too large for TFLite"));
    let sizes: Vec<i32> =
        shape[..shape.len().saturating_sub(edge.is_complex.into())].iter().map(size).collect::<Result<_>>()?;
    check(interpreter.resize(edge.index, List::new(&sizes)?), "resize a tensor")
}

fn deliver(interpreter: &impl Interpreter, edge: &Edge, result: Tensor) -> Result<()> {
    let mut storage = interpreter.storage(edge.index);
    if storage.allocation == allocation::DYNAMIC {
        resize(interpreter, edge, result.shape())?;
        storage = interpreter.storage(edge.index);
    }
    // A result may be a view of the very variable that it is about to replace.
    let bytes = result.into_buffer()?;
    let room = if storage.data.is_null() { 0 } else { storage.len };
    ensure!(room == bytes.len(), Input, "tensor {} has {room} bytes, but its result has {}", edge.index, bytes.len());
    if room > 0 {
        // SAFETY: the tensor has that many bytes, which are this node's to write.
        unsafe { storage.data.cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), room) };
    }
    Ok(())
}
