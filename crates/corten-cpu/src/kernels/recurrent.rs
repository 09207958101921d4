//! Recurrent cells: each step is a product with packed weights, then the map interpreter on its result.

use std::ops::Range;
use std::sync::Arc;

use corten_ir::{CellStep, DType, Graph, Layout, Result, Strided, Value};

use super::fits::{contiguous_as, with_adjacent_columns};
use super::map::{Code, Plane};
use super::pack::Packed;
use super::sink::Sink;
use super::tile::{self, Left, Prefetch};
use super::{Frame, Kernel};
use crate::axes::Split;
use crate::lowering::Lowering;
use crate::pool::Team;
use crate::ptr::Rows;
use crate::simd::Simd;

/// This many entries of a batch go through all steps together.
const BAND: usize = 48;
/// With this many sequences to itself, a thread does not wait for the weights.
const OWN_ROWS: usize = 3;
/// The cycles that it takes to pass a state between cores and back.
const EXCHANGE: usize = 6_000;

pub(super) fn supports(graph: &Graph, value: Value, cell: &[CellStep]) -> bool {
    let compiles =
        |step: &CellStep| if let CellStep::Update(_, expr) = step { Code::compile(expr).is_some() } else { true };
    let is_packable = |&weights: &Value| graph[weights].is_constant;
    graph.dtype(value) == DType::F32 && graph[value].inputs[2..].iter().all(is_packable) && cell.iter().all(compiles)
}

pub(super) fn lower<S: Simd>(lowering: &mut Lowering<S>, value: Value, cell: &[CellStep]) -> Result<()> {
    let graph = lowering.graph;
    let (mut weights, mut steps, mut products) = (graph[value].inputs[2..].iter(), Vec::new(), 0);
    for step in cell {
        steps.push(match step {
            CellStep::Multiply(state) => {
                let weights = *weights.next().expect("the builder counted the weights");
                let shape = graph.shape(weights);
                let (matrix, (root, layout)) = ([shape[0].clone(), &shape[1] * &shape[2]], graph.viewed(weights));
                let viewed = layout.reshape(&matrix, &graph.guards).map(|layout| (root, layout));
                let (root, layout) = viewed.unwrap_or((weights, Layout::dense(&matrix)));
                let columns = products..products + graph.guards.pin(&matrix[1]) as usize;
                products = columns.end;
                Step::Multiply {
                    state: *state,
                    weights: Packed::of_constant(lowering, root, &layout, 0, None)?,
                    columns,
                }
            }
            CellStep::Update(state, expr) => Step::Update(*state, Code::compile(expr).expect("it compiled before")),
        });
    }
    let sequence = lowering.operand_fitting(graph[value].inputs[0], with_adjacent_columns)?;
    let first = lowering.operand_fitting(graph[value].inputs[1], contiguous_as(graph.shape(graph[value].inputs[1])))?;
    let history = lowering.target(value, contiguous_as(graph.shape(value)));
    lowering.emit(Some(value), vec![history, sequence, first], Recurrent { simd: lowering.simd, steps, products });
    Ok(())
}

enum Step {
    Multiply { state: usize, weights: Arc<Packed>, columns: Range<usize> },
    Update(usize, Code),
}

/// Operands: the history `[steps, batch, states, width]`, the sequence `[steps, batch, given, width]` and the first
/// states `[batch, states, width]`.
struct Recurrent<S> {
    simd: S,
    steps: Vec<Step>,
    /// The width of all products together.
    products: usize,
}

impl<S: Simd> Recurrent<S> {
    /// Runs some sequences of the batch from their first step to their last.
    unsafe fn run_band(&self, frame: &Frame, band: Range<usize>) {
        let ([steps, batch, states, width], [per_step, per_entry]) = (frame.shape(0), frame.strides(1));
        let kept = states * width;
        let mut before = frame.first::<f32>(2).add(band.start * kept);
        for step in (0..steps).take_while(|step| step % 64 < 63 || corten_host::check().is_ok()) {
            let now = frame.first::<f32>(0).add((step * batch + band.start) * kept);
            let given = Rows { start: frame.first::<f32>(1).offset(step as isize * per_step), stride: per_entry };
            // SAFETY: the caller's promise; these are the band's rows at this step and the one before.
            unsafe {
                now.copy_from(before, band.len() * kept);
                self.advance(frame, given.from(band.start, 0), Rows::dense(now, kept), band.len());
            }
            before = now;
        }
    }

    /// Runs the cell once on `rows` rows of `states`, in place. `given` is the sequence's first lane for those rows.
    unsafe fn advance(&self, frame: &Frame, given: Rows, states: Rows, rows: usize) {
        let ([_, batch, state_count, width], [_, _, given_count, _]) = (frame.shape(0), frame.shape(1));
        let (products, [_, _, per_lane]) = (Rows::dense(frame.scratch(0), self.products), frame.strides(1));
        let lane = |lane: usize| match lane.checked_sub(given_count) {
            None => Plane::of(given).moved(lane as isize * per_lane),
            Some(state) if state < state_count => Plane::of(states.from(0, state * width)),
            Some(later) => Plane::of(products.from(0, (later - state_count) * width)),
        };
        for step in &self.steps {
            match step {
                // SAFETY: the caller's promise; the result is one of the lanes, which do not overlap.
                Step::Update(state, code) => unsafe {
                    code.run(self.simd, lane, states.from(0, state * width), rows, width)
                },
                Step::Multiply { state, weights, columns } => {
                    let offsets: [isize; BAND] = std::array::from_fn(|row| row as isize * states.stride);
                    let start = states.at(0, state * width);
                    let left = Left { is_lone: batch == 1, ..Left::of_runs(start, &offsets[..rows], width) };
                    let cycles = ((rows + 1) * width * columns.len() / S::LANES).saturating_sub(EXCHANGE);
                    frame.team.share(columns.len().div_ceil(S::PANEL), cycles, &|tasks| {
                        for index in tasks {
                            let panel = weights.panel::<S>(0, index);
                            let sink = Sink::plain(products.from(0, columns.start + index * S::PANEL));
                            // SAFETY: the caller's promise; each task has its own columns of the products.
                            unsafe { tile::multiply(self.simd, &left, panel, &sink, &mut Prefetch::nothing(panel)) };
                        }
                    });
                }
            }
        }
    }
}

impl<S: Simd> Kernel for Recurrent<S> {
    fn describe(&self) -> String {
        "recurrent".to_owned()
    }

    fn scratch(&self, layouts: &[Strided]) -> usize {
        layouts[0].shape[1].min(BAND) * self.products
    }

    unsafe fn run(&self, frame: &Frame) -> Result<()> {
        let ([steps, batch, _, width], threads) = (frame.shape(0), frame.team.size());
        // Threads that have sequences of their own need not meet at every step.
        let is_apart = batch >= OWN_ROWS * threads;
        let bands = Split::at_most(batch, 1, BAND).evened(if is_apart { threads } else { 1 });
        if !is_apart {
            // SAFETY: the caller's promise.
            bands.iter().for_each(|band| unsafe { self.run_band(frame, band) });
            return Ok(());
        }
        frame.team.share(bands.parts, steps * batch * width * self.products / S::LANES / 2, &|tasks| {
            let frame = Frame { team: &Team::for_run(1), scratch: frame.scratch(tasks.worker).cast(), ..*frame };
            // SAFETY: the caller's promise; each task has its own sequences.
            tasks.for_each(|task| unsafe { self.run_band(&frame, bands.part(task)) });
        });
        Ok(())
    }
}
