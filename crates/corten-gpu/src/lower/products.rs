//! Lowers matmuls and convolutions.

use corten_compile::unreshaped;
use corten_ir::{DType, Dim, Layout, Op, Result, Value};

use super::storage::Range;
use super::weights::Packing;
use super::{Held, Lowering, Operands};
use crate::limits::MOST_ELEMENTS;
use crate::templates::Source;
use crate::templates::product::{Product, Right, packed_len};

/// Up to this many columns, computing the left operand again for each tile is cheaper than storing it.
const MOST_COLUMNS_TO_RECOMPUTE: i64 = 320;

impl Lowering<'_> {
    /// The type in which tensor cores may multiply the operands of `product`.
    pub(super) fn half_for(&self, product: Value) -> Option<DType> {
        let narrow = self.narrow.filter(|_| self.storage.range(product) == Range::Activation);
        let dtype = narrow.unwrap_or(self.graph.dtype(product));
        (dtype.is_half() && self.target.has_mma()).then_some(dtype)
    }

    /// If `product` multiplies rows by one constant matrix: that constant, and its layout as `[columns, depth..]`.
    pub(super) fn matrix(&self, product: Value) -> Option<(Value, Layout)> {
        let rank = match self.graph[product].op {
            Op::MatMul => 2,
            Op::Conv { groups: 1, .. } => self.graph.rank(product),
            _ => return None,
        };
        let (root, layout) = self.constant(self.graph[product].inputs[1], rank)?;
        Some((root, layout.permute(&[rank - 1].into_iter().chain(0..rank - 1).collect::<Vec<_>>())))
    }

    /// Whether each row of the product depends on one row of its input.
    pub(super) fn is_pointwise(&self, product: Value) -> bool {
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
            (Some((root, layout)), Some(half)) if packed_len(&columns, &depth).evaluate(&[]) <= MOST_ELEMENTS => {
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
}
