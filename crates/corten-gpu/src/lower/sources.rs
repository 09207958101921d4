//! How a step reads a value: from memory if it is there, and otherwise by computing it.

use corten_compile::{repeated_constant, unreshaped};
use corten_ir::{DType, Dim, Layout, Op, Result, Sampling, Value, bail};

use super::storage::is_weights;
use super::weights::Packing;
use super::{Held, Lowering, Operands, storable};
use crate::step::Slot;
use crate::templates::map::Map;
use crate::templates::{Sink, Source};

/// The sizes before `axis` multiplied, its own, and those after it multiplied.
pub fn around(shape: &[Dim], axis: usize) -> [Dim; 3] {
    [shape[..axis].iter().product(), shape[axis].clone(), shape[axis + 1..].iter().product()]
}

impl Lowering<'_> {
    /// Has `value` in memory, adding the steps that it takes.
    pub(super) fn hold(&mut self, value: Value) -> Result<Held> {
        if let Some(&held) = self.held.get(&value) {
            return Ok(held);
        }
        let (graph, dtype) = (self.graph, storable(self.graph.dtype(value)));
        let held = match graph[value].op {
            Op::Input(number) => Held { slot: self.slot(Slot::Port(number)), dtype },
            _ if is_weights(graph, value) => {
                self.pack(value, &Layout::dense(&[graph.count(value)]), graph.dtype(value), Packing::Dense)?
            }
            Op::Reinterpret => {
                Held { dtype, ..self.dense(graph[value].inputs[0], graph.dtype(graph[value].inputs[0]))? }
            }
            _ => {
                let to = self.place(value);
                self.compute(value, to)
                    .map_err(|error| error.within(graph[value].origin.as_deref().unwrap_or("the model")))?;
                to
            }
        };
        self.held.insert(value, held);
        Ok(held)
    }

    pub(super) fn is_in_memory(&self, value: Value) -> bool {
        let is_given = matches!(self.graph[value].op, Op::Input(_)) || is_weights(self.graph, value);
        is_given || self.storage.is_stored(value) || self.held.contains_key(&value)
    }

    /// Has `value` in memory, dense and as `dtype`.
    pub(super) fn dense(&mut self, value: Value, dtype: DType) -> Result<Held> {
        let value = unreshaped(self.graph, value);
        if let Some(held) =
            self.is_in_memory(value).then(|| self.hold(value)).transpose()?.filter(|held| held.dtype == dtype)
        {
            return Ok(held);
        }
        if let Some(&copy) = self.copies.get(&(value, dtype)) {
            return Ok(copy);
        }
        let copy = self.temporary(dtype, self.graph.count(value));
        self.copy(value, copy)?;
        self.copies.insert((value, dtype), copy);
        Ok(copy)
    }

    /// Adds a step that writes all of `value`.
    pub(super) fn copy(&mut self, value: Value, to: Held) -> Result<()> {
        let mut operands = Operands::default();
        let source = self.source(&mut operands, value)?;
        self.write(value, source, operands, to, None)
    }

    /// Adds a step that writes `source`, which has the shape of `value`, to all or a `part` of a tensor.
    pub(super) fn write(
        &mut self,
        value: Value,
        source: Source,
        mut operands: Operands,
        to: Held,
        part: Option<(Layout, Dim)>,
    ) -> Result<()> {
        let sink = Sink { part, ..Sink::plain(operands.written(to)) };
        let task = Map { name: self.graph[value].op.name(), shape: self.graph.shape(value).to_vec(), source, sink };
        self.tally.stores(value);
        self.push(task, operands)
    }

    /// For a reader that needs each element once.
    pub(super) fn source(&mut self, operands: &mut Operands, value: Value) -> Result<Source> {
        if !self.is_in_memory(value) {
            return self.recipe(operands, value);
        }
        let held = self.hold(value)?;
        Ok(self.read(operands, held))
    }

    /// For a reader that needs elements many times, so that nothing should be computed on the way.
    pub(super) fn stored(&mut self, operands: &mut Operands, value: Value) -> Result<Source> {
        let (root, layout) = self.graph.viewed(value);
        let held = self.hold(unreshaped(self.graph, root))?;
        Ok(self.read(operands, held).view(&layout, self.graph.count(root)))
    }

    /// As [`stored`](Self::stored). If `value` repeats a constant of this `rank`, it is that alone, dense and as `dtype`.
    pub(super) fn weights(
        &mut self,
        operands: &mut Operands,
        value: Value,
        rank: usize,
        dtype: DType,
    ) -> Result<Source> {
        let Some((root, layout)) = repeated_constant(self.graph, value, rank) else {
            return self.stored(operands, value);
        };
        let held = self.pack(root, &layout, dtype, Packing::Dense)?;
        Ok(self.read(operands, held))
    }

    /// As [`stored`](Self::stored), with elements of `dtype` that are consecutive along the last axis.
    pub(super) fn in_rows(&mut self, operands: &mut Operands, value: Value, dtype: DType) -> Result<Source> {
        let (root, layout) = match self.graph.viewed(value) {
            (root, layout) if layout.strides.last().is_some_and(|stride| stride.is(1)) => (root, layout),
            _ => (value, Layout::dense(self.graph.shape(value))),
        };
        let held = self.dense(root, dtype)?;
        Ok(self.read(operands, held).view(&layout, self.graph.count(root)))
    }

    /// Where the kernel of `value`'s host writes, with `value` as its epilogue if they differ.
    pub(super) fn sink(&mut self, operands: &mut Operands, value: Value, to: Held) -> Result<Sink> {
        let epilogue = self.epilogue(operands, value)?;
        self.tally.stores(value);
        Ok(Sink { epilogue, ..Sink::plain(operands.written(to)) })
    }

    pub(super) fn epilogue(&mut self, operands: &mut Operands, value: Value) -> Result<Source> {
        let (graph, host) = (self.graph, self.storage.host(value));
        let Op::Map(expr) = &graph[value].op else { return Ok(Source::Computed) };
        let input = |&input: &Value| {
            if unreshaped(graph, input) == host { Ok(Source::Computed) } else { self.source(operands, input) }
        };
        Ok(Source::Map(expr.clone(), graph[value].inputs.iter().map(input).collect::<Result<_>>()?))
    }

    /// Computes a light node from its inputs.
    pub(super) fn recipe(&mut self, operands: &mut Operands, value: Value) -> Result<Source> {
        let graph = self.graph;
        let (node, shape, inputs) = (&graph[value], graph.shape(value), &graph[value].inputs);
        Ok(match &node.op {
            Op::Iota => Source::Iota,
            Op::Sizes(sizes) => Source::Sizes(sizes.clone(), node.ty.dtype),
            Op::View(layout) => self.view(operands, inputs[0], layout)?,
            Op::Map(expr) => Source::Map(
                expr.clone(),
                inputs.iter().map(|&input| self.source(operands, input)).collect::<Result<_>>()?,
            ),
            Op::Pad { before, mode } => Source::Pad {
                of: self.source(operands, inputs[0])?.into(),
                inner: graph.shape(inputs[0]).to_vec(),
                outer: shape.to_vec(),
                before: before.clone(),
                mode: *mode,
            },
            Op::Concat { axis } => {
                let part =
                    |&input: &Value| Ok((graph.shape(input)[*axis..].iter().product(), self.source(operands, input)?));
                Source::Concat {
                    rows: shape[..*axis].iter().product(),
                    parts: inputs.iter().map(part).collect::<Result<_>>()?,
                }
            }
            Op::Gather { axis } => Source::Gather {
                of: self.source(operands, inputs[0])?.into(),
                shape: around(graph.shape(inputs[0]), *axis),
                indices: self.source(operands, inputs[1])?.into(),
                count: graph.count(inputs[1]),
                check: operands.check(node),
            },
            Op::Resize { axes } => self.resize(operands, inputs[0], axes, shape)?,
            op => bail!(Unsupported, "a GPU cannot run {}", op.name()),
        })
    }

    /// A constant that would be read across its rows is packed in the order in which it is read.
    fn view(&mut self, operands: &mut Operands, of: Value, layout: &Layout) -> Result<Source> {
        let (graph, Layout { shape, strides, offset }) = (self.graph, layout.clone());
        let once = |axis: usize| if layout.repeats(axis) { Dim::ONE } else { shape[axis].clone() };
        let distinct = Layout::new((0..shape.len()).map(once).collect(), strides, offset);
        let count: Dim = distinct.shape.iter().product();
        let is_across = layout.strides.last().is_some_and(|step| !step.is(0) && !step.is(1));
        let is_fixed = distinct.strides.iter().chain([&distinct.offset, &count]).all(|dim| dim.as_fixed().is_some());
        if !(is_across && is_fixed && is_weights(graph, of) && count.as_fixed() <= graph.count(of).as_fixed()) {
            return Ok(self.source(operands, of)?.view(layout, graph.count(of)));
        }
        let held = self.pack(of, &distinct, graph.dtype(of), Packing::Dense)?;
        Ok(self.read(operands, held).view(&Layout { shape, ..Layout::dense(&distinct.shape) }, count))
    }

    fn resize(
        &mut self,
        operands: &mut Operands,
        input: Value,
        axes: &[Option<Sampling>],
        output: &[Dim],
    ) -> Result<Source> {
        let (mut source, mut shape) = (self.stored(operands, input)?, self.graph.shape(input).to_vec());
        for (axis, sampling) in axes.iter().enumerate().filter_map(|(axis, sampling)| Some((axis, (*sampling)?))) {
            let sizes = [shape[axis].clone(), output[axis].clone()];
            // Only antialiasing makes the number of taps depend on the sizes.
            let [from, to] =
                sizes.each_ref().map(|size| if sampling.antialias { self.graph.guards.pin(size) as usize } else { 2 });
            let table = Held { slot: self.slot(Slot::Taps(sampling, sizes)), dtype: DType::U32 };
            let (taps, width) = (self.readable(operands, table), sampling.taps(from, to)?.width);
            source = Source::Resample {
                of: source.into(),
                shape: around(&shape, axis),
                taps,
                width,
                count: output[axis].clone(),
            };
            shape[axis] = output[axis].clone();
        }
        Ok(source)
    }
}
