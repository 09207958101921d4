//! Lowers matmuls and convolutions, and finds the gates among them.

use corten_compile::unreshaped;
use corten_ir::{DType, Dim, Layout, Op, Result, Value};

use super::storage::{Range, sole_reader};
use super::weights::Packing;
use super::{Held, Lowering, Operands};
use crate::templates::Source;
use crate::templates::gate::{self, Gate};
use crate::templates::product::{Product, Right};

/// Up to this many columns, computing the left operand again for each tile is cheaper than storing it.
const MOST_COLUMNS_TO_RECOMPUTE: i64 = 320;
/// Every block of a gate reads all weights of its first layer.
const MOST_GATE_WEIGHTS: i64 = 1 << 17;
const WIDEST_GATE: i64 = 4096;
/// Floats of shared memory that a gate needs beside its input and its hidden layer.
const GATE_OVERHEAD: usize = 2560;

/// The stored values of a gate before its last, and the products that give `hidden` and the last.
pub struct Found {
    pub mean: Value,
    pub hidden: Value,
    layers: [Value; 2],
}

impl Lowering<'_> {
    /// The type in which tensor cores may multiply the operands of `product`.
    pub(super) fn half_for(&self, product: Value) -> Option<DType> {
        let narrow = self.narrow.filter(|_| self.storage.range(product) == Range::Activation);
        let dtype = narrow.unwrap_or(self.graph.dtype(product));
        (dtype.is_half() && self.target.has_mma()).then_some(dtype)
    }

    /// If `product` multiplies rows by one constant matrix: that constant, and its layout as `[columns, depth..]`.
    fn matrix(&self, product: Value) -> Option<(Value, Layout)> {
        let rank = match self.graph[product].op {
            Op::MatMul => 2,
            Op::Conv { groups: 1, .. } => self.graph.rank(product),
            _ => return None,
        };
        let (root, layout) = self.constant(self.graph[product].inputs[1], rank)?;
        Some((root, layout.permute(&[rank - 1].into_iter().chain(0..rank - 1).collect::<Vec<_>>())))
    }

    /// Whether each row of the product depends on one row of its input.
    fn is_pointwise(&self, product: Value) -> bool {
        match &self.graph[product].op {
            Op::Conv { window, groups } => {
                *groups == 1
                    && !window.is_padded()
                    && window.kernel.iter().chain(&window.strides).all(|&size| size == 1)
            }
            _ => true,
        }
    }

    pub(super) fn product(&mut self, value: Value, to: Held) -> Result<()> {
        if let Some(found) = self.gate(value) {
            return self.fuse_gate(value, &found, to);
        }
        let (graph, host, mut operands) = (self.graph, self.storage.host(value), Operands::default());
        let (&[left, right], shape) = (&graph[host].inputs[..], graph.shape(host)) else {
            unreachable!("a product has two operands")
        };
        let (last, half, matrix) = (shape.len() - 1, self.half_for(host), self.matrix(host));
        let all_rows: Dim = shape[..last].iter().product();
        let (batch, rows, columns, depth) = match &graph[host].op {
            Op::Conv { groups, .. } => {
                (Dim::from(*groups), all_rows, &shape[last] / *groups, graph.shape(right)[..last].iter().product())
            }
            _ if matrix.is_some() => (Dim::ONE, all_rows, shape[last].clone(), graph.shape(left)[last].clone()),
            _ => (
                shape[..last - 1].iter().product(),
                shape[last - 1].clone(),
                shape[last].clone(),
                graph.shape(left)[last].clone(),
            ),
        };

        let is_narrow = columns.as_fixed().is_some_and(|columns| columns <= MOST_COLUMNS_TO_RECOMPUTE);
        let is_scaled = matches!(&graph[unreshaped(graph, left)].op, Op::Map(expr) if expr.terms().len() <= 3);
        let is_few = rows.as_fixed().is_some_and(|rows| rows <= 64) && self.storage.is_stored(unreshaped(graph, left));
        let mut a = match half {
            _ if self.is_pointwise(host)
                && ((is_scaled && is_narrow && self.storage.range(left) == Range::Activation) || is_few) =>
            {
                self.source(&mut operands, left)?
            }
            Some(half) => self.in_rows(&mut operands, left, half)?,
            None => self.stored(&mut operands, left)?,
        };
        let mut runs_deep = [!graph.viewed(left).1.strides[last - 1].is(1), false];
        if let Op::Conv { window, groups } = &graph[host].op
            && !self.is_pointwise(host)
        {
            let (image, output) = (graph.shape(left).to_vec(), shape.to_vec());
            (a, runs_deep[0]) =
                (Source::Patches { of: a.into(), image, output, window: window.clone(), groups: *groups }, true);
        }

        let b = match (matrix, half) {
            (Some((root, layout)), Some(half)) => {
                let held = Held { slot: self.pack(root, &layout, half, Packing::Swizzled)?, dtype: half };
                Right::Packed(self.operand(&mut operands, held, false))
            }
            _ => {
                let is_conv = matches!(graph[host].op, Op::Conv { .. });
                let mut b = match self.constant(right, if is_conv { shape.len() } else { 2 }) {
                    Some((root, layout)) => {
                        let dtype = self
                            .narrow
                            .filter(|_| self.storage.range(host) == Range::Activation)
                            .unwrap_or(graph.dtype(right));
                        let held = Held { slot: self.pack(root, &layout, dtype, Packing::Dense)?, dtype };
                        Source::Stored(self.operand(&mut operands, held, false))
                    }
                    None => {
                        runs_deep[1] = !is_conv && graph.viewed(right).1.strides[last - 1].is(1);
                        self.stored(&mut operands, right)?
                    }
                };
                if is_conv {
                    b = b.view(
                        &Layout::dense(&[depth.clone(), batch.clone(), columns.clone()]).permute(&[1, 0, 2]),
                        graph.count(right),
                    );
                }
                Right::Source(b)
            }
        };
        let (batch_is_inner, sink) = (matches!(graph[host].op, Op::Conv { .. }), self.sink(&mut operands, value, to)?);
        let task = Product {
            batch,
            rows,
            columns,
            depth,
            parts: Dim::ONE,
            dtype: graph.dtype(host),
            half,
            a,
            b,
            runs_deep,
            batch_is_inner,
            sink,
        };
        self.push(task, operands).map(drop)
    }

    /// If `value` ends a gate: a mean over pixels that only two small dense layers read.
    pub(super) fn gate(&self, value: Value) -> Option<Found> {
        let graph = self.graph;
        let layer = |end: Value| {
            let product = self.storage.host(end);
            let (_, layout) =
                self.matrix(product).filter(|_| self.storage.is_stored(end) && self.is_pointwise(product))?;
            let input = unreshaped(graph, graph[product].inputs[0]);
            let is_small = layout.shape.iter().product::<Dim>().as_fixed()? <= MOST_GATE_WEIGHTS;
            let fits = is_small && layout.shape.iter().all(|size| size.as_fixed() <= Some(WIDEST_GATE));
            (fits && sole_reader(graph, &self.uses, input) == Some(product)).then_some((product, input))
        };
        let (second, hidden) = layer(value)?;
        let (first, mean) = layer(hidden)?;
        let channels = graph.shape(mean).last()?;
        let is_aligned = channels.as_fixed()? % gate::LANES as i64 == 0
            && graph.shape(graph[first].inputs[0]).last() == Some(channels);
        let is_chained = graph.shape(graph[second].inputs[0]).last() == graph.shape(first).last();
        let widths = graph.shape(first).last()?.as_fixed()? + channels.as_fixed()?;
        let has_room = 4 * (widths as usize + GATE_OVERHEAD) <= self.target.shared_bytes;
        let is_float = [first, second].iter().all(|&layer| graph.dtype(layer).accumulator() == DType::F32);
        (self.is_mean_of_pixels(mean) && is_aligned && is_chained && is_float && has_room).then_some(Found {
            mean,
            hidden,
            layers: [first, second],
        })
    }

    fn fuse_gate(&mut self, value: Value, &Found { mean, hidden, layers }: &Found, to: Held) -> Result<()> {
        let (graph, mut operands) = (self.graph, Operands::default());
        let (sums, parts, pixels) = match self.partial_sums.get(&mean).cloned() {
            Some((sums, parts)) => (sums, parts, graph.count(graph[mean].inputs[0]) / graph.count(mean)),
            None => (self.hold(mean)?, Dim::ONE, Dim::ONE),
        };
        let mut weights = |layer: Value| -> Result<Source> {
            let (root, layout) = self.matrix(layer).expect("the gate was found");
            let dtype = self.half_for(layer).unwrap_or(graph.dtype(layer));
            let held = Held { slot: self.pack(root, &layout, dtype, Packing::Dense)?, dtype };
            Ok(Source::Stored(self.operand(&mut operands, held, false)))
        };
        let task = Gate {
            images: graph.shape(mean)[0].clone(),
            parts,
            pixels,
            widths: [mean, layers[0], layers[1]]
                .map(|value| graph.guards.pin(&graph.shape(value)[graph.rank(value) - 1]) as usize),
            weights: [weights(layers[0])?, weights(layers[1])?],
            sums: Source::Stored(self.operand(&mut operands, sums, false)),
            activation: self.epilogue(&mut operands, hidden)?,
            sink: self.sink(&mut operands, value, to)?,
        };
        self.push(task, operands).map(drop)
    }
}
