//! Finds or makes the plan for a call, and runs it.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use corten_compile::Diverged;
use corten_host::{Depth, with_stack};
use corten_ir::{Error, ErrorKind, Extent, Item, Port, Result, Tensor, error};

use super::state::Turn;
use super::{Model, PLANS_KEPT};
use crate::planner::{self, Planned};
use crate::{Outputs, guest, inputs};

/// A call tries each kept plan at most once; a new plan stops only if rounding changes a size that it reads.
const MOST_ATTEMPTS: usize = 4 * PLANS_KEPT;

/// A call as plans take it.
pub(super) struct Call<'a> {
    /// The inputs, then the state.
    pub items: Vec<Item<Tensor>>,
    pub symbols: Vec<i64>,
    pub tensors: Vec<Tensor>,
    turn: Option<Turn<'a>>,
}

impl Model {
    /// Runs the model on named tensors, or on [`Item`]s where it takes sequences. An optional input may be left out.
    pub fn run<S: AsRef<str>, T: Into<Item<Tensor>>>(
        &self,
        inputs: impl IntoIterator<Item = (S, T)>,
    ) -> Result<Outputs> {
        self.call(inputs::arrange(self.inputs(), inputs)?, None)
    }

    /// The results are the tensors that are `wanted`, or else the model's outputs.
    pub(super) fn call(&self, inputs: Vec<Item<Tensor>>, wanted: Option<&[String]>) -> Result<Outputs> {
        guest::enter(&self.budget, Depth::Running, || {
            let mut call = self.begin(inputs, || self.calls.fetch_add(1, Ordering::Relaxed))?;
            let (planned, results) = match self.compute(&mut call, wanted) {
                // What earlier calls left may be all that stands in the way.
                Err(error) if error.kind() == ErrorKind::Memory && self.free_idle_memory() => {
                    self.compute(&mut call, wanted)
                }
                outcome => outcome,
            }?;
            call.finish(&planned, results)
        })
    }

    fn compute(&self, call: &mut Call, wanted: Option<&[String]>) -> Result<(Arc<Planned>, Vec<Tensor>)> {
        for _ in 0..MOST_ATTEMPTS {
            let blame = |error| if wanted.is_none() { self.blame_shapes(error, &call.items) } else { error };
            let planned = self.plan_for(&call.symbols, &call.tensors, wanted).map_err(blame)?;
            match self.recorder.run(&planned, &call.symbols, &call.tensors)? {
                Ok(results) => return Ok((planned, results)),
                // What it read before it stopped tells which plan to take, and need not be worked out again.
                Err(Diverged(read)) => call.symbols = read,
            }
        }
        Err(error!(Backend, "the sizes that this model computes from data differ each time that they are computed"))
    }

    fn free_idle_memory(&self) -> bool {
        self.backends.iter().filter(|backend| backend.free_idle_memory()).count() > 0
    }

    /// `number` seeds a model that draws random numbers.
    pub(super) fn begin(&self, mut items: Vec<Item<Tensor>>, number: impl FnOnce() -> u32) -> Result<Call<'_>> {
        let turn = self.is_stateful().then(|| self.state.turn()).transpose()?;
        turn.iter().for_each(|turn| turn.recall(self.source.state().len(), &mut items));
        let mut tensors: Vec<Tensor> = items.iter().flat_map(Item::tensors).cloned().collect();
        if self.source.is_random() {
            tensors.push(Tensor::new(&[2], vec![number(), self.entropy])?);
        }
        Ok(Call { symbols: planner::symbols_of(&items, Tensor::shape), items, tensors, turn })
    }

    /// Plans the model at once, if all the sizes of its inputs are fixed.
    pub(super) fn planned_if_fixed(self) -> Result<Self> {
        let unset = self.source.state().iter().map(|_| Some(Item::Absent));
        if let Some(shapes) = self.inputs().iter().map(fixed_shape).chain(unset).collect::<Option<Vec<_>>>() {
            match self.add_plan(&planner::symbols_of(&shapes, Vec::as_slice), None, None) {
                Err(error) if error.kind() == ErrorKind::NeedsData => {}
                // Another signature may have to set a variable first.
                Err(error) if error.kind() == ErrorKind::Input && self.is_stateful() => {}
                outcome => drop(outcome?),
            }
        }
        Ok(self)
    }

    /// Makes the next run plan anew. Until the result is dropped, the old plans keep their weights for it.
    #[cfg(feature = "gpu")]
    pub(crate) fn retire_plans(&self) -> impl Sized + use<> {
        self.plans.take()
    }

    fn plan_for(&self, symbols: &[i64], inputs: &[Tensor], wanted: Option<&[String]>) -> Result<Arc<Planned>> {
        let known = || self.plans.find(|planned| planned.wanted.as_deref() == wanted && planned.accepts(symbols));
        known().map(Ok).unwrap_or_else(|| {
            let _planning = self.planning.wait()?;
            known().map_or_else(|| with_stack(Depth::Planning, || self.add_plan(symbols, Some(inputs), wanted)), Ok)
        })
    }

    fn add_plan(&self, symbols: &[i64], inputs: Option<&[Tensor]>, wanted: Option<&[String]>) -> Result<Arc<Planned>> {
        let planned = self.reading_files(|| self.plan(symbols, inputs, wanted))?;
        corten_host::stopped()?;
        Ok(self.plans.insert(planned))
    }

    /// For work that may read any part of the model's mapped files. It counts only if they were whole throughout.
    pub(super) fn reading_files<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.provenance.check_unchanged()?;
        let outcome = work();
        self.provenance.check_unchanged().and(outcome)
    }

    fn plan(&self, symbols: &[i64], inputs: Option<&[Tensor]>, wanted: Option<&[String]>) -> Result<Planned> {
        if wanted.is_none()
            && let Some(planned) = self.provenance.plan(&*self.source, &self.backends, symbols)?
        {
            return Ok(planned);
        }
        if self.provenance.yield_to_source() {
            self.plans.take();
        }
        planner::plan(&*self.source, &self.backends, symbols, inputs, wanted)
    }

    /// Shapes that do not fit each other inside a model mostly come from the open sizes of its inputs.
    pub(super) fn blame_shapes(&self, error: Error, inputs: &[Item<Tensor>]) -> Error {
        let open = self.inputs().iter().zip(inputs).filter(|(port, _)| fixed_shape(port).is_none());
        let tensors = open.flat_map(|(port, item)| item.tensors().iter().map(move |tensor| (port, tensor)));
        let shapes: Vec<String> =
            tensors.map(|(port, tensor)| format!("{:?} {:?} for {port}", port.name, tensor.shape())).collect();
        match error.kind() {
            ErrorKind::Model | ErrorKind::Input if !shapes.is_empty() => {
                error!(Input, "the model cannot run on these shapes: {}\n{error}", shapes.join(", "))
            }
            _ => error,
        }
    }
}

impl Call<'_> {
    /// `tensors` are the outputs, then the next state.
    fn finish(self, planned: &Planned, mut tensors: Vec<Tensor>) -> Result<Outputs> {
        if let Some(turn) = self.turn {
            let next = tensors.split_off(tensors.len() - planned.state.iter().flat_map(Item::tensors).count());
            // A result may be one of the caller's own arrays, which it is free to change.
            let mut next = next.iter().map(Tensor::duplicate).collect::<Result<Vec<_>>>()?.into_iter();
            turn.remember(planned.state.iter().map(|item| item.refill(&mut next)).collect());
        }
        Ok(Outputs { arrangement: planned.outputs.clone(), tensors })
    }
}

fn fixed_shape(port: &Port) -> Option<Item<Vec<usize>>> {
    let shape = port.shape.as_ref().filter(|_| !port.is_sequence && !port.is_optional)?;
    shape.iter().map(Extent::as_fixed).collect::<Option<_>>().map(Item::Tensor)
}
