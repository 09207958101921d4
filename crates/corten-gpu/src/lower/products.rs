//! Lowers matmuls and convolutions.

use corten_compile::{repeated_constant, unreshaped};
use corten_ir::{DType, Dim, Layout, Op, Result, Value};

use super::storage::Range;
use super::weights::Packing;
use super::{Held, Lowering, Operands};
use crate::limits::MOST_ELEMENTS;
use crate::templates::Source;
use crate::templates::product::{PACKED_DEPTH, Product, Right, packed_len};

/// Up to this many columns, computing the left operand again for each tile is cheaper than storing it. The second
/// is for an operand so small that a kernel of its own would cost more than its work.
const MOST_COLUMNS_TO_RECOMPUTE: [i64; 2] = [96, 320];
const MOST_ELEMENTS_OF_A_SHORT_MAP: i64 = 1 << 21;

impl Lowering<'_> {
    /// The type in which `product` takes its operands.
    fn operand_type(&self, product: Value) -> DType {
        let narrow = self.narrow.filter(|_| self.storage.range(product) == Range::Activation);
        narrow.unwrap_or(self.graph.dtype(product))
    }

    /// That type, if tensor cores can multiply it.
    pub(super) fn half_for(&self, product: Value) -> Option<DType> {
        let dtype = self.operand_type(product);
        (dtype.is_half() && self.target.has_mma()).then_some(dtype)
    }

    /// If `product` multiplies rows by one constant matrix: that constant, and its layout as `[columns, depth..]`.
    pub(super) fn matrix(&self, product: Value) -> Option<(Value, Layout)> {
        let rank = match self.graph[product].op {
            Op::MatMul => 2,
            Op::Conv { groups: 1, .. } => self.graph.rank(product),
            _ => return None,
        };
        let (root, layout) = repeated_constant(self.graph, self.graph[product].inputs[1], rank)?;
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
        let (last, is_conv) = (shape.len() - 1, matches!(graph[host].op, Op::Conv { .. }));
        let (all_rows, width): (Dim, _) = (shape[..last].iter().product(), shape[last].clone());
        let [batch, rows, columns, depth] = match &graph[host].op {
            Op::Conv { groups, .. } => {
                [Dim::from(*groups), all_rows, width / *groups, graph.shape(right)[..last].iter().product()]
            }
            _ if self.matrix(host).is_some() => [Dim::ONE, all_rows, width, graph.shape(left)[last].clone()],
            _ => [shape[..last - 1].iter().product(), shape[last - 1].clone(), width, graph.shape(left)[last].clone()],
        };
        let a = self.left_factor(&mut operands, host, &rows, &columns)?;
        let b = self.right_factor(&mut operands, host, [&batch, &depth, &columns])?;
        let is_transposed = |factor: Value| graph.viewed(factor).1.strides[last - 1].is(1);
        let runs_deep = [
            !self.is_pointwise(host) || !is_transposed(left),
            !is_conv && self.matrix(host).is_none() && is_transposed(right),
        ];
        let task = Product {
            batch,
            rows,
            columns,
            depth,
            parts: Dim::ONE,
            dtype: graph.dtype(host),
            half: self.half_for(host),
            a,
            b,
            runs_deep,
            batch_is_inner: is_conv,
            sink: self.sink(&mut operands, value, to)?,
        };
        self.push(task, operands)
    }

    fn left_factor(&mut self, operands: &mut Operands, product: Value, rows: &Dim, columns: &Dim) -> Result<Source> {
        let (graph, left, is_pointwise) = (self.graph, self.graph[product].inputs[0], self.is_pointwise(product));
        let is_short = graph.count(left).evaluate(graph.call_symbols()) < MOST_ELEMENTS_OF_A_SHORT_MAP;
        let most_columns = MOST_COLUMNS_TO_RECOMPUTE[usize::from(is_short)];
        let is_narrow = columns.as_fixed().is_some_and(|columns| columns <= most_columns);
        let is_scaled = matches!(&graph[unreshaped(graph, left)].op, Op::Map(expr) if expr.terms().len() <= 3);
        let is_few = rows.as_fixed().is_some_and(|rows| rows <= 64) && self.storage.is_stored(unreshaped(graph, left));
        if is_pointwise && ((is_scaled && is_narrow && self.storage.range(left) == Range::Activation) || is_few) {
            return self.source(operands, left);
        }
        let source = match self.half_for(product) {
            Some(half) if self.reads_in_parts(product) => {
                let width = |part: Value| graph.shape(part)[graph.rank(part) - 1].clone();
                let part = |&part: &Value| Ok((width(part), self.in_rows(operands, part, half)?));
                Source::Concat {
                    rows: rows.clone(),
                    parts: graph[left].inputs.iter().map(part).collect::<Result<_>>()?,
                }
            }
            Some(half) => self.in_rows(operands, left, half)?,
            None => self.stored(operands, left)?,
        };
        Ok(match &graph[product].op {
            Op::Conv { window, groups } if !is_pointwise => {
                let (image, output) = (graph.shape(left).to_vec(), graph.shape(product).to_vec());
                Source::Patches { of: source.into(), image, output, window: window.clone(), groups: *groups }
            }
            _ => source,
        })
    }

    /// Whether the left factor is a concatenation whose parts the copy engine can fetch from where they lie.
    fn reads_in_parts(&self, product: Value) -> bool {
        let (graph, left) = (self.graph, self.graph[product].inputs[0]);
        let last = graph.rank(left) - 1;
        let is_whole = |&part: &Value| graph.shape(part)[last].known_factor().is_multiple_of(PACKED_DEPTH as u64);
        let has_parts =
            matches!(graph[left].op, Op::Concat { axis } if axis == last) && graph[left].inputs.iter().all(is_whole);
        let is_by_weights = self.is_pointwise(product) && self.matrix(product).is_some();
        has_parts && is_by_weights && self.target.has_wgmma() && !self.is_in_memory(left)
    }

    fn right_factor(&mut self, operands: &mut Operands, product: Value, shape: [&Dim; 3]) -> Result<Right> {
        let (graph, right, [batch, depth, columns]) = (self.graph, self.graph[product].inputs[1], shape);
        if let Some(((root, layout), half)) = self.matrix(product).zip(self.half_for(product))
            && packed_len(columns, depth).evaluate(&[]) <= MOST_ELEMENTS
        {
            let held = self.pack(root, &layout, half, Packing::Swizzled)?;
            return Ok(Right::Packed(self.readable(operands, held)));
        }
        let dtype = self.operand_type(product);
        if matches!(graph[product].op, Op::MatMul) {
            return self.weights(operands, right, 2, dtype).map(Right::Source);
        }
        let by_groups = Layout::dense(&[depth, batch, columns].map(Dim::clone)).permute(&[1, 0, 2]);
        Ok(Right::Source(self.weights(operands, right, graph.rank(right), dtype)?.view(&by_groups, graph.count(right))))
    }
}
