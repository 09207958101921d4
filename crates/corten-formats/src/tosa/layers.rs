//! The primitives that are neither maps, views nor windows.

use corten_ir::{DType, Math, Op, PadMode, Reduction, Result, Sampling, Tensor, Unary, Value, bail, ensure};

use super::program::{Action, Code, Id, PROPAGATE, Setting};
use super::{Exporter, held, held_scalar};
use crate::layers::shapes::repeat;

impl Exporter {
    pub fn layer(&mut self, value: Value) -> Result<Id> {
        let (node, shape) = (self.graph[value].clone(), self.shape(value));
        let (x, dtype, last) = (node.inputs[0], node.ty.dtype, shape.len().saturating_sub(1));
        match node.op {
            Op::Concat { axis } => {
                let parts: Vec<Id> = node.inputs.iter().map(|&part| self.id(part)).collect::<Result<_>>()?;
                Ok(self.program.run(Code::Concat, &[Setting::Int(axis as i32)], &parts, &shape))
            }
            Op::Pad { before, mode } => self.pad(x, &corten_ir::evaluate_shape(&before, &[]), &shape, mode),
            Op::Gather { axis } => self.gather(value, [x, node.inputs[1]], axis),
            Op::Reduce { reduction, axes } => self.reduce(reduction, x, &axes),
            Op::Norm { centered, epsilon } => {
                let mean = if centered {
                    self.graph.reduce(Reduction::Mean, x, &[last])?
                } else {
                    self.graph.scalar(dtype, 0.0)?
                };
                let squares = self.graph.compute((x - mean) * (x - mean))?;
                let variance = self.graph.reduce(Reduction::Mean, squares, &[last])?;
                let inverse = self.graph.compute(1.0 / (variance + epsilon.0).apply(Unary::Sqrt))?;
                self.compute((x - mean) * inverse)
            }
            Op::Softmax => {
                let peak = self.graph.reduce(Reduction::Max, x, &[last])?;
                let powers = self.graph.compute((x - peak).apply(Unary::Exp))?;
                self.graph.reduce(Reduction::Sum, powers, &[last]).and_then(|total| self.compute(powers / total))
            }
            Op::Attention { scale, nan_is_zero } => self.attention(&node.inputs, scale.0, nan_is_zero),
            Op::Resize { axes } => {
                let mut changes = axes.iter().enumerate().filter_map(|(axis, sampling)| Some((axis, (*sampling)?)));
                let resized =
                    changes.try_fold(x, |x, (axis, sampling)| self.resample(x, axis, shape[axis], sampling))?;
                self.id(resized)
            }
            Op::Rank { largest } if shape[last] == 1 => {
                let own = self.graph.dtype(x);
                ensure!(own.is_float() || own.size() <= 2, Unsupported, "the position of an extreme of {own}");
                let keys = self.compute(if largest {
                    x.into()
                } else if own.is_float() {
                    -x
                } else {
                    !x
                })?;
                let action = Action::Run(Code::Argmax, vec![Setting::Int(last as i32), PROPAGATE]);
                let best = self.program.push(action, &[keys], DType::I32, &shape[..last]);
                Ok(self.program.reshape(best, &shape))
            }
            Op::Rank { .. } => bail!(Unsupported, "sorting, or picking several extremes"),
            Op::Suppress => bail!(Unsupported, "non-maximum suppression"),
            Op::Accumulate { .. } => bail!(Unsupported, "running totals"),
            Op::Recurrent { .. } => bail!(Unsupported, "recurrent layers"),
            other => bail!(Unsupported, "{}", other.name()),
        }
    }

    fn pad(&mut self, x: Value, before: &[usize], shape: &[usize], mode: PadMode) -> Result<Id> {
        let (dtype, own) = (self.graph.dtype(x), self.shape(x));
        let amounts =
            Vec::from_iter((0..shape.len()).map(|axis| [before[axis], shape[axis] - own[axis] - before[axis]]));
        if let PadMode::Constant(fill) = mode {
            let fill = self.program.numbers(held(dtype), &[held_scalar(fill, dtype)])?;
            let inputs = [self.id(x)?, self.program.sizes(amounts.as_flattened()), fill];
            return Ok(self.program.run(Code::Pad, &[], &inputs, shape));
        }
        let mut padded = x;
        for (axis, [before, after]) in amounts.into_iter().enumerate().filter(|(_, amounts)| *amounts != [0, 0]) {
            let sources = self
                .graph
                .iota(own[axis])
                .and_then(|all| self.graph.pad(all, &[before.into()], &[after.into()], mode))?;
            padded = self.graph.gather(padded, sources, axis)?;
        }
        self.id(padded)
    }

    fn gather(&mut self, value: Value, [data, indices]: [Value; 2], axis: usize) -> Result<Id> {
        if axis > 0 {
            let rows = self.graph.move_axis(data, axis, 0).and_then(|rows| self.graph.gather(rows, indices, 0))?;
            let (picked, rank) = (self.graph.rank(indices), self.graph.rank(value));
            let order = Vec::from_iter((picked..picked + axis).chain(0..picked).chain(picked + axis..rank));
            return self.graph.transpose(rows, &order).and_then(|ordered| self.id(ordered));
        }
        let (source, count) = (self.shape(data), self.shape(indices).iter().product());
        let positions = self.graph.compute(indices.below(0).pick(indices + source[0] as i64, indices))?;
        let (table, positions) =
            (self.shaped(data, &[1, source[0], source[1..].iter().product()])?, self.shaped(positions, &[1, count])?);
        let (rows, shape) = (self.gather_rows(table, positions)?, self.shape(value));
        Ok(self.program.reshape(rows, &shape))
    }

    fn reduce(&mut self, reduction: Reduction, x: Value, axes: &[usize]) -> Result<Id> {
        let (dtype, mut shape) = (self.graph.dtype(x), self.shape(x));
        let code = match reduction {
            Reduction::Min if dtype == DType::Bool => Code::ReduceAll,
            Reduction::Max if dtype == DType::Bool => Code::ReduceAny,
            Reduction::Min => Code::ReduceMin,
            Reduction::Max => Code::ReduceMax,
            Reduction::Sum if dtype.is_float() || held(dtype) == DType::I32 => Code::ReduceSum,
            Reduction::Product if dtype.is_float() => Code::ReduceProduct,
            Reduction::Mean => {
                let count = axes.iter().map(|&axis| shape[axis]).product::<usize>() as i64;
                return self.graph.reduce(Reduction::Sum, x, axes).and_then(|total| self.compute(total / count));
            }
            _ => bail!(Unsupported, "{reduction:?} of {dtype}"),
        };
        let mut id = self.id(x)?;
        for &axis in axes {
            shape[axis] = 1;
            let nan_rule = matches!(code, Code::ReduceMin | Code::ReduceMax).then_some(PROPAGATE);
            id = self.program.run(
                code,
                &Vec::from_iter([Setting::Int(axis as i32)].into_iter().chain(nan_rule)),
                &[id],
                &shape,
            );
        }
        Ok(id)
    }

    fn attention(&mut self, inputs: &[Value], scale: f64, nan_is_zero: bool) -> Result<Id> {
        let graph = &mut self.graph;
        let sharing = &graph.shape(inputs[0])[2] / &graph.shape(inputs[1])[2];
        let (k, v) = (repeat(graph, inputs[1], 2, &sharing)?, repeat(graph, inputs[2], 2, &sharing)?);
        let [q, k, v] = [(inputs[0], [0, 2, 1, 3]), (k, [0, 2, 3, 1]), (v, [0, 2, 1, 3])]
            .map(|(x, order)| graph.transpose(x, &order));
        let scores = graph.matmul(q?, k?)? * scale;
        let scores = graph.compute(inputs.get(3).map_or(scores.clone(), |&bias| scores + bias))?;
        let mut weights = graph.softmax(scores, 3)?;
        if nan_is_zero {
            weights = graph.compute(weights.equals(weights).pick(weights, 0.0))?;
        }
        graph
            .matmul(weights, v?)
            .and_then(|mixed| graph.transpose(mixed, &[0, 2, 1, 3]))
            .and_then(|mixed| self.id(mixed))
    }

    /// Resizes one axis as a weighted sum of gathers, which serves every filter and alignment.
    fn resample(&mut self, x: Value, axis: usize, size: usize, sampling: Sampling) -> Result<Value> {
        let (taps, dtype) = (sampling.taps(self.shape(x)[axis], size)?, self.graph.dtype(x));
        ensure!(taps.width == 1 || dtype.is_float(), Unsupported, "interpolating integers");
        let graph = &mut self.graph;
        let sources = Tensor::from_fn(DType::I64, &[size, taps.width], |at| (taps.sources[at] as i64).into())?;
        let sources = graph.constant(sources);
        let mut picked = graph.gather(x, sources, axis)?;
        if taps.width > 1 {
            let mut shape = vec![1; graph.rank(picked) - axis];
            shape[..2].copy_from_slice(&[size, taps.width]);
            let weights = graph.constant(Tensor::from_fn(dtype, &shape, |at| taps.weights[at].into())?);
            picked =
                graph.compute(picked * weights).and_then(|parts| graph.reduce(Reduction::Sum, parts, &[axis + 1]))?;
        }
        graph.squeeze(picked, &[axis + 1])
    }
}
