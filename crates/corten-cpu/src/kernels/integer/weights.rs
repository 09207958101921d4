//! Packs 8-bit weights for the dot product, four steps of depth to each lane.

use std::hash::Hash;
use std::sync::Arc;

use corten_ir::{Result, Strided, Tensor, Value};

use super::flip;
use crate::axes::Axes;
use crate::lowering::Lowering;
use crate::pages::Pages;
use crate::pool::Team;
use crate::ptr::Ptr;
use crate::simd::{MOST_LANES, Simd};

pub(super) struct Packed {
    pub pages: Pages,
    /// For each column, the sum of its weights less their zero point. A register may be read from any of them.
    pub totals: Vec<i32>,
    /// For each column, what must still be added to each of its packed weights, unless that is zero for all.
    pub shifts: Option<Vec<i32>>,
}

/// A product's weights as a matrix of signed bytes.
pub(super) struct Matrix {
    tensor: Tensor,
    flip: u8,
    /// Where each row starts.
    rows: Vec<isize>,
    across: isize,
    zero_points: Vec<i32>,
}

/// Packs the weights of an integer product, once for all plans. Their rows lie along `depth_rank` axes.
pub(super) fn prepare<S: Simd, T: Send + Sync + 'static>(
    lowering: &Lowering<S>,
    product: Value,
    depth_rank: usize,
    key: impl Hash,
    pack: impl FnOnce(&Matrix) -> Result<T>,
) -> Result<Arc<T>> {
    let graph = lowering.graph;
    let parts = [1, 3].map(|number| {
        let (root, layout) = graph.viewed(graph[product].inputs[number]);
        let (layout, first) = (layout.evaluate(graph.call_symbols()), layout.rank() - 1 - depth_rank);
        (root, Strided { shape: layout.shape[first..].to_vec(), strides: layout.strides[first..].to_vec(), ..layout })
    });
    let identity = parts
        .each_ref()
        .map(|(root, layout)| (graph[*root].fingerprint, &layout.shape, &layout.strides, layout.offset));
    lowering.shared.weights.get_or_prepare((identity, key), || {
        let [(codes, layout), (zeros, along)] = &parts;
        let (tensor, zeros, depth) = (graph.fold(*codes)?, graph.fold(*zeros)?, Axes::of(layout, ..depth_rank));
        let flip = flip(tensor.dtype()) ^ 0x80;
        let zero_point = |column: usize| i32::from((zeros.bytes()[along.position(column) as usize] ^ flip) as i8);
        let zero_points = (0..layout.shape[depth_rank]).map(zero_point).collect();
        let rows = (0..depth.count()).map(|row| layout.offset + depth.offset(row)).collect();
        let matrix = Matrix { tensor, flip, rows, across: layout.strides[depth_rank], zero_points };
        pack(&matrix).inspect(|_| matrix.tensor.release())
    })
}

impl Matrix {
    pub fn columns(&self) -> usize {
        self.zero_points.len()
    }

    /// A weight less its zero point.
    pub fn centered(&self, row: usize, column: usize) -> i32 {
        let byte = self.tensor.bytes()[(self.rows[row] + column as isize * self.across) as usize];
        i32::from((byte ^ self.flip) as i8) - self.zero_points[column]
    }

    /// Each group's columns as panels of `[depth / 4, columns, 4]`, one after the other, with whole vectors of columns.
    pub fn panels<S: Simd>(&self, lowering: &Lowering<S>, groups: usize) -> Result<Packed> {
        let (set, each, depth) =
            (super::set_of(lowering), self.columns() / groups, self.rows.len().next_multiple_of(4));
        let (panels, padded) = (each.div_ceil(set.panel()), each.next_multiple_of(set.lanes()));
        let pages = lowering.shared.slab.take(groups * padded * depth)?;
        let mut totals = vec![0; self.columns() + MOST_LANES];
        let (all_totals, bytes) = (Ptr::of_mut(&mut totals), self.tensor.bytes());
        Team::gather(lowering.shared.threads).share(groups * panels, pages.len(), &|tasks| {
            for (group, first) in tasks.map(|task| (task / panels, task % panels * set.panel())) {
                let (width, count) = (set.panel().min(padded - first), set.panel().min(each - first));
                let start = pages.start::<u8>().add((group * padded + first) * depth);
                // SAFETY: the panel lies inside the pages, and is this task's alone.
                let panel = unsafe { std::slice::from_raw_parts_mut(start.span(width * depth), width * depth) };
                let (first, mut sums) = (group * each + first, [0; 4 * MOST_LANES]);
                for (rows, quads) in self.rows.chunks(4).zip(panel.chunks_mut(4 * width)) {
                    for ((quad, sum), column) in
                        quads.as_chunks_mut::<4>().0.iter_mut().zip(&mut sums).zip(first..first + count)
                    {
                        let read = |at: usize| {
                            rows.get(at)
                                .map_or(0, |row| bytes[(row + column as isize * self.across) as usize] ^ self.flip)
                        };
                        *quad = std::array::from_fn(read);
                        *sum += quad.iter().map(|&byte| i32::from(byte as i8)).sum::<i32>();
                    }
                }
                for (column, sum) in (first..first + count).zip(sums) {
                    // SAFETY: the column is this task's alone.
                    unsafe { all_totals.add(column).write(sum - self.rows.len() as i32 * self.zero_points[column]) };
                }
            }
        });
        let shifts = self.zero_points.iter().map(|zero_point| -zero_point).chain([0; MOST_LANES]);
        Ok(Packed { pages, totals, shifts: self.zero_points.iter().any(|&zero| zero != 0).then(|| shifts.collect()) })
    }
}
