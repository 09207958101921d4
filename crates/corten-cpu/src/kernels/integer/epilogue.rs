//! The maps that an integer product applies to its sums.
//!
//! A leading scale and offset, and mostly all of requantising, are applied in registers. Whatever follows runs on each
//! block just after, from scratch memory.

use std::ops::Range;

use corten_ir::{DType, Expr, Graph, Layout, Op, Result, Term, Value};

use super::elementwise::Elementwise;
use super::line::{self, Known, Line};
use super::sink::{Form, Narrowing, Sink};
use crate::kernels::Frame;
use crate::kernels::fits::with_adjacent_columns;
use crate::kernels::map::MOST_INPUTS;
use crate::kernels::map::Plane;
use crate::lowering::Lowering;
use crate::program::Operand;
use crate::ptr::{Ptr, Rows};
use crate::simd::integers::IntegerSet;
use crate::simd::{MOST_LANES, Simd};

pub(super) struct Epilogue {
    set: IntegerSet,
    form: Form,
    scales: Vec<f32>,
    offsets: Vec<f32>,
    /// The numbers of the step's operands that multiply the scales, and that are added to real results.
    factors: Option<usize>,
    addend: Option<usize>,
    stages: Vec<Stage>,
}

struct Stage {
    map: Elementwise,
    /// The operand and type of each input. `None` is the block so far.
    inputs: Vec<Option<(usize, DType)>>,
    dtype: DType,
}

/// A map's expression from some term on, which takes the place of the input `own`.
fn rest_of(expr: &Expr, cut: usize, own: usize) -> Option<Expr> {
    let (mut rest, mut moved): (_, Vec<Option<usize>>) = (Expr::default(), Vec::new());
    for (position, &(term, dtype)) in expr.terms().iter().enumerate() {
        let is_known = term != Term::Input(own) && term.operands().all(|operand| moved[operand].is_some());
        moved.push(match position == cut {
            true => Some(rest.push(Term::Input(own), dtype)),
            false => is_known.then(|| rest.push(term.map_operands(|operand| moved[operand].unwrap_or(0)), dtype)),
        });
    }
    Some(rest.ending_at(moved[expr.result()]?))
}

fn expr_of(graph: &Graph, map: Value) -> &Expr {
    let Op::Map(expr) = &graph[map].op else { unreachable!("only maps are fused") };
    expr
}

impl Epilogue {
    /// Puts the result, as `[rows, columns]`, before `operands`, and after them those of the `maps` that it takes on.
    /// No sum is larger than `reach`.
    pub fn fuse<S: Simd>(
        lowering: &mut Lowering<S>,
        product: Value,
        maps: &[Value],
        reach: f64,
        operands: &mut Vec<Operand>,
    ) -> Result<Self> {
        let graph = lowering.graph;
        let (columns, outer) = graph.shape(product).split_last().expect("a product has columns");
        let arrange = |layout: &Layout| layout.reshape(&[outer.iter().product(), columns.clone()], &graph.guards);
        let padded = graph.guards.pin(columns) as usize + MOST_LANES;
        let form = if graph.dtype(product).is_float() { Form::Floats } else { Form::Sums };
        let (set, scales, offsets) = (super::set_of(lowering), vec![1.0; padded], vec![0.0; padded]);
        let (mut epilogue, mut computed) =
            (Self { set, form, scales, offsets, factors: None, addend: None, stages: Vec::new() }, product);
        for &map in maps {
            let (node, mut expr) = (&graph[map], Some(expr_of(graph, map).clone()));
            let layouts: Option<Vec<Layout>> =
                node.inputs.iter().map(|&input| arrange(&graph.viewed(input).1)).collect();
            let Some(layouts) = layouts.filter(|layouts| layouts.len() <= MOST_INPUTS) else { break };
            let own = node.inputs.iter().position(|&input| input == computed).expect("each map reads the one before");
            let mut typed = Vec::from_iter(node.inputs.iter().map(|&input| graph.dtype(input)).zip(&layouts));
            let mut leading = None;
            if computed == product {
                let Some((line, form, rest)) = split(graph, map, &layouts, own, reach)? else { break };
                (leading, expr, typed[own].0) = (Some((line, form)), rest, DType::F32);
            }
            let compiled = expr.as_ref().map(|expr| Elementwise::compile(expr, &typed));
            if let Some(None) = compiled {
                break;
            }
            let mut operand = |number: usize| -> Result<usize> {
                operands.push(lowering.dense_operand(node.inputs[number])?.fitted(arrange));
                Ok(operands.len())
            };
            if let Some((line, form)) = leading {
                let (weights, addend) = line.parts(own).expect("the line was chosen for its parts");
                epilogue.addend = addend.map(&mut operand).transpose()?;
                let shift = if let Form::Bytes(narrowing) = form { f64::from(narrowing.flip) } else { 0.0 };
                epilogue.scales = (0..padded).map(|column| line::at(weights, column) as f32).collect();
                epilogue.offsets = (0..padded).map(|column| (line::at(&line.offset, column) + shift) as f32).collect();
                (epilogue.form, epilogue.factors) = (form, line.factor.map(&mut operand).transpose()?);
            }
            if let (Some(expr), Some(Some(compiled))) = (expr, compiled) {
                let is_read =
                    |number: usize| number != own && expr.terms().iter().any(|&(term, _)| term == Term::Input(number));
                let input =
                    |number: usize| is_read(number).then(|| Ok((operand(number)?, typed[number].0))).transpose();
                let inputs = (0..node.inputs.len()).map(input).collect::<Result<_>>()?;
                epilogue.stages.push(Stage { map: compiled, inputs, dtype: node.ty.dtype });
            }
            computed = map;
        }
        operands.insert(0, lowering.target(computed, |layout| with_adjacent_columns(&arrange(layout)?)));
        Ok(epilogue)
    }

    pub fn describe(&self, kernel: impl std::fmt::Display) -> String {
        let stages: String = self.stages.iter().map(|stage| format!(" + {}", stage.map.name())).collect();
        format!("integer {kernel} to {}{stages}", self.form.dtype())
    }

    /// A rough cost per vector.
    pub fn cycles(&self) -> usize {
        2 + self.stages.iter().map(|stage| stage.map.cycles()).sum::<usize>()
    }

    pub fn has_stages(&self) -> bool {
        !self.stages.is_empty()
    }

    /// Each element of such an operand is read just before the result's is written, and by nothing later.
    pub fn may_overwrite(&self, operand: usize) -> bool {
        self.addend == Some(operand)
            || self.stages.iter().flat_map(|stage| stage.inputs.iter().flatten()).any(|&(own, _)| own == operand)
    }

    /// The bytes of scratch memory that a block of this many elements needs.
    pub fn scratch(&self, elements: usize) -> usize {
        self.stages.len() * 4 * elements.next_multiple_of(MOST_LANES)
    }

    /// Has `compute` store the sums of one block of the result, and finishes them.
    ///
    /// # Safety
    /// The block lies inside the step's result. It and `scratch` are this thread's alone.
    #[inline]
    pub unsafe fn block(
        &self,
        frame: &Frame,
        rows: Range<usize>,
        columns: Range<usize>,
        scratch: Ptr<u8>,
        compute: impl FnOnce(&Sink),
    ) {
        let plane = |operand: usize, dtype: DType| {
            let [down, across] = frame.strides(operand);
            Plane { start: frame.first_byte(operand, dtype.size()), dtype, down, across }
                .from(rows.start, columns.start)
        };
        let place = |stage: usize, dtype: DType| match stage == self.stages.len() {
            true => Plane { across: 1, ..plane(0, dtype) },
            false => {
                let start = scratch.add(stage * 4 * (rows.len() * columns.len()).next_multiple_of(MOST_LANES));
                Plane { start, dtype, down: columns.len() as isize, across: 1 }
            }
        };
        // A panel's part of a residual is a line from each row, which the processor does not foresee.
        let residuals = self.stages.iter().flat_map(|stage| stage.inputs.iter().flatten());
        for residual in residuals.map(|&(operand, dtype)| plane(operand, dtype)).filter(|plane| plane.dtype.is_byte()) {
            (0..rows.len() as isize).for_each(|row| residual.start.offset(row * residual.down).prefetch());
        }
        let mut block = place(0, self.form.dtype());
        let factors = self.factors.map(|operand| plane(operand, DType::F32));
        compute(&Sink {
            result: Rows { start: block.start, stride: block.down * block.dtype.size() as isize },
            form: self.form,
            scales: Ptr::of(&self.scales).add(columns.start),
            offsets: Ptr::of(&self.offsets).add(columns.start),
            addend: self
                .addend
                .map(|operand| plane(operand, DType::F32))
                .map(|plane| Rows { start: plane.start.cast(), stride: plane.down }),
            factors: factors.map(|plane| (plane.start.cast(), plane.across != 0)),
        });
        for (number, stage) in self.stages.iter().enumerate() {
            let mut inputs = [block; MOST_INPUTS];
            for (slot, input) in inputs.iter_mut().zip(&stage.inputs) {
                *slot = input.map_or(block, |(operand, dtype)| plane(operand, dtype));
            }
            block = place(number + 1, stage.dtype);
            // SAFETY: the caller's promise; every operand has the result's shape.
            unsafe { stage.map.run(self.set, &inputs[..stage.inputs.len()], block, rows.len(), columns.len()) };
        }
    }
}

/// The most of `map` that a sink can apply to its input `own`, and what is left of it.
fn split(
    graph: &Graph,
    map: Value,
    layouts: &[Layout],
    own: usize,
    reach: f64,
) -> Result<Option<(Line, Form, Option<Expr>)>> {
    let (expr, mut known) = (expr_of(graph, map), Vec::new());
    for (number, (&input, layout)) in graph[map].inputs.iter().zip(layouts).enumerate() {
        let root = graph.root(input);
        let fixed = [&layout.shape[1], &layout.strides[1], &layout.offset].map(corten_ir::Dim::as_fixed);
        known.push(match fixed {
            _ if number == own || !layout.strides[0].is(0) => Known::Nothing,
            [Some(columns), Some(step), Some(first)] if graph[root].is_constant => {
                let tensor = graph.fold(root)?;
                Known::Constant(
                    (0..columns).map(|column| tensor.get((first + column * step) as usize).float()).collect(),
                )
            }
            [_, Some(0 | 1), _] if graph.dtype(input) == DType::F32 => Known::Shared,
            _ => Known::Nothing,
        });
    }
    let lines = Line::of_terms(expr, &known);
    if let Some((line, narrowing)) = Narrowing::of(expr, &lines, reach)
        && let Some((_, None)) = line.parts(own)
    {
        return Ok(Some((line.clone(), Form::Bytes(narrowing), None)));
    }
    let is_addable =
        |other: usize| graph.dtype(graph[map].inputs[other]) == DType::F32 && layouts[other].strides[1].is(1);
    let is_own = |line: &Line| line.parts(own).is_some_and(|(_, addend)| addend.is_none_or(is_addable));
    Ok(lines.into_iter().enumerate().rev().find_map(|(cut, line)| {
        let line = line.filter(|line| is_own(line) && line.is_plain() && expr.dtype(cut) == DType::F32)?;
        Some((line, Form::Floats, if cut == expr.result() { None } else { Some(rest_of(expr, cut, own)?) }))
    }))
}
