//! Gives each stored value to its template.

use corten_ir::{DType, Dim, Layout, Op, PadMode, Real, Reduction, Result, Value, Window};

use super::sources::around;
use super::storage::MOST_PARTS;
use super::{Held, Lowering, Operands};
use crate::lang::computed_as;
use crate::step::Slot;
use crate::templates::attention::Attention;
use crate::templates::normalize::{self, Normalize};
use crate::templates::rank::Rank;
use crate::templates::reduce::Reduce;
use crate::templates::walk::{self, Walk};
use crate::templates::window::Slide;
use crate::templates::{Sink, Source};

impl Lowering<'_> {
    /// Adds the steps that write `value` to `to`.
    pub(super) fn compute(&mut self, value: Value, to: Held) -> Result<()> {
        let (graph, host) = (self.graph, self.storage.host(value));
        let (inputs, shape, mut operands) = (&graph[host].inputs, graph.shape(host), Operands::default());
        let has_channels = |image: Value, count: usize| graph.shape(image)[shape.len() - 1].is(count as i64);
        match &graph[host].op {
            Op::Conv { window, groups }
                if *groups > 1 && has_channels(inputs[0], *groups) && has_channels(host, *groups) =>
            {
                self.slide(value, Reduction::Sum, window, to)
            }
            Op::Pool { reduction, window } => self.slide(value, *reduction, window, to),
            Op::MatMul | Op::Conv { .. } => self.product(value, to),
            Op::Norm { centered, epsilon } => {
                self.normalize(value, normalize::Kind::Norm { centered: *centered, epsilon: *epsilon }, to)
            }
            Op::Softmax => self.normalize(value, normalize::Kind::Softmax, to),
            Op::Reduce { reduction, axes } => self.reduce(value, *reduction, axes, to),
            Op::Attention { scale, nan_is_zero } => self.attention(value, *scale, *nan_is_zero, to),
            Op::Accumulate { combine, axis } => {
                let (source, sink) = (self.source(&mut operands, inputs[0])?, self.sink(&mut operands, value, to)?);
                let kind = walk::Kind::Accumulate(*combine);
                self.push(Walk { kind, shape: around(shape, *axis), source, sink }, operands)
            }
            Op::Scatter { combine } => {
                self.copy(inputs[0], to)?;
                let (indices, source) =
                    (self.source(&mut operands, inputs[1])?, self.source(&mut operands, inputs[2])?);
                let (rows, check) = (shape[0].clone(), operands.check(&graph[host]));
                let kind = walk::Kind::Scatter { indices: indices.into(), rows, combine: *combine, check };
                let sink = self.sink(&mut operands, value, to)?;
                self.push(Walk { kind, shape: around(graph.shape(inputs[2]), 0), source, sink }, operands)
            }
            Op::Rank { largest } => {
                let ([rows, width, _], count) =
                    (around(graph.shape(inputs[0]), shape.len() - 1), shape[shape.len() - 1].clone());
                let (source, sink) = (self.stored(&mut operands, inputs[0])?, self.sink(&mut operands, value, to)?);
                self.push(Rank { largest: *largest, rows, width, count, source, sink }, operands)
            }
            Op::Concat { axis } if inputs.len() > MOST_PARTS => {
                let mut part = Layout::dense(shape);
                for &input in inputs {
                    let mut operands = Operands::default();
                    let source = self.source(&mut operands, input)?;
                    part.shape[*axis] = graph.shape(input)[*axis].clone();
                    self.write(input, source, operands, to, Some((part.clone(), graph.count(value))))?;
                    part.offset = part.offset + &part.shape[*axis] * &part.strides[*axis];
                }
                Ok(())
            }
            _ => self.recipe(&mut operands, value).and_then(|source| self.write(value, source, operands, to, None)),
        }
    }

    fn normalize(&mut self, value: Value, kind: normalize::Kind, to: Held) -> Result<()> {
        let (input, mut operands) = (self.graph[self.storage.host(value)].inputs[0], Operands::default());
        let [rows, width, _] = around(self.graph.shape(input), self.graph.rank(input) - 1);
        let (source, sink) = (self.source(&mut operands, input)?, self.sink(&mut operands, value, to)?);
        self.push(Normalize { kind, rows, width, source, sink }, operands)
    }

    fn reduce(&mut self, value: Value, reduction: Reduction, axes: &[usize], to: Held) -> Result<()> {
        let (graph, mut operands) = (self.graph, Operands::default());
        let (input, last) = (graph[value].inputs[0], axes[axes.len() - 1]);
        // The kept axes before the last folded one move to the front.
        let kept = (0..last).filter(|axis| !axes.contains(axis));
        let order: Vec<usize> = kept.chain(axes.iter().copied()).chain(last + 1..graph.rank(input)).collect();
        let count: Dim = axes.iter().map(|&axis| &graph.shape(input)[axis]).product();
        let [outer, _, inner] = around(graph.shape(value), last);
        let (source, folded) = match self.partial_sums.get(&value).cloned() {
            Some((sums, parts)) => (self.read(&mut operands, sums), parts),
            None => {
                let moved = Layout::dense(graph.shape(input)).permute(&order);
                let source = self.source(&mut operands, input)?.view(&moved, graph.count(input));
                let shape = [outer.clone(), count.clone(), inner.clone()];
                self.fold_in_parts(&mut operands, source, reduction, graph.dtype(value), shape)?
            }
        };
        let (dtype, sink) = (graph.dtype(value), self.sink(&mut operands, value, to)?);
        self.push(Reduce { reduction, dtype, shape: [outer, folded, inner], count, source, sink }, operands)
    }

    /// If there are too few results to keep the device busy, adds a step that folds parts of the middle axis. Returns
    /// what is left to fold, and its length.
    fn fold_in_parts(
        &mut self,
        operands: &mut Operands,
        source: Source,
        reduction: Reduction,
        dtype: DType,
        shape: [Dim; 3],
    ) -> Result<(Source, Dim)> {
        let (parts, [outer, folded, inner]) = (Reduce::parts(&shape, &self.context(None)), shape.clone());
        if parts == 1 {
            return Ok((source, folded));
        }
        let (share, sums) = (folded.ceil_div(parts), self.temporary(computed_as(dtype), &outer * parts * &inner));
        let source = Source::Pad {
            of: source.into(),
            inner: shape.into(),
            outer: vec![outer.clone(), &share * parts, inner.clone()],
            before: vec![Dim::ZERO; 3],
            mode: PadMode::Constant(reduction.identity(dtype)),
        };
        let reduction = if reduction == Reduction::Mean { Reduction::Sum } else { reduction };
        let (shape, sink) = ([outer * parts, share, inner], Sink::plain(operands.written(sums)));
        self.push(Reduce { reduction, dtype, shape, count: Dim::ONE, source, sink }, std::mem::take(operands))?;
        Ok((self.read(operands, sums), parts.into()))
    }

    /// Whether `value` is the mean of each channel of each image.
    pub(super) fn is_mean_of_pixels(&self, value: Value) -> bool {
        let node = &self.graph[value];
        let Op::Reduce { reduction: Reduction::Mean, axes } = &node.op else { return false };
        let is_spatial = |axis: usize| axis > 0 && axis < node.ty.shape.len() - 1;
        let folds_all = (0..node.ty.shape.len()).all(|axis| !is_spatial(axis) || node.ty.shape[axis].is(1));
        folds_all && axes.iter().all(|&axis| is_spatial(axis)) && node.ty.dtype.accumulator() == DType::F32
    }

    fn slide(&mut self, value: Value, reduction: Reduction, window: &Window, to: Held) -> Result<()> {
        let (graph, host, mut operands) = (self.graph, self.storage.host(value), Operands::default());
        let (inputs, output) = (&graph[host].inputs, graph.shape(host));
        let source = self.stored(&mut operands, inputs[0])?;
        let weights = |&weights: &Value| self.weights(&mut operands, weights, output.len(), graph.dtype(weights));
        let weights = inputs.get(1).map(weights).transpose()?;
        let sink = self.sink(&mut operands, value, to)?;
        let is_own_mean = |&&user: &&Value| self.is_mean_of_pixels(user) && graph.shape(value) == output;
        let mean = self.uses.users(value).iter().find(is_own_mean).copied();
        // How many partial sums there are depends on the tiling.
        let sums = mean.map(|_| self.temporary(DType::F32, Dim::ZERO));
        let task = Slide {
            reduction,
            dtype: graph.dtype(host),
            window: window.clone(),
            image: graph.shape(inputs[0]).to_vec(),
            output: output.to_vec(),
            source,
            weights,
            sink,
            sums: sums.map(|sums| operands.written(sums)),
        };
        let tiling = self.push_tiled(task, operands)?;
        if let Some((mean, sums)) = mean.zip(sums) {
            let parts = tiling.parts(output);
            self.slots[sums.slot] = Slot::Temporary(graph.count(mean) * &parts * DType::F32.size());
            self.partial_sums.insert(mean, (sums, parts));
        }
        Ok(())
    }

    fn attention(&mut self, value: Value, scale: Real, nan_is_zero: bool, to: Held) -> Result<()> {
        let (graph, inputs, mut operands) = (self.graph, &self.graph[value].inputs, Operands::default());
        let ([batch, queries, heads, depth], [_, keys, groups, width]) =
            (graph.shape(inputs[0]), graph.shape(inputs[2]))
        else {
            unreachable!("attention has operands of rank four")
        };
        let half = self.half_for(value);
        let q = self.stored(&mut operands, inputs[0])?;
        let mut streamed = |input: Value| match half {
            Some(half) => self.in_rows(&mut operands, input, half),
            None => self.stored(&mut operands, input),
        };
        let task = Attention {
            batch: batch.clone(),
            queries: queries.clone(),
            keys: keys.clone(),
            heads: heads.clone(),
            groups: groups.clone(),
            depth: graph.guards.pin(depth) as usize,
            width: graph.guards.pin(width) as usize,
            q,
            k: streamed(inputs[1])?,
            v: streamed(inputs[2])?,
            bias: inputs.get(3).map(|&bias| self.source(&mut operands, bias)).transpose()?,
            scale,
            nan_is_zero,
            half,
            sink: Sink::plain(operands.written(to)),
        };
        self.tally.stores(value);
        self.push(task, operands)
    }
}
